"""The service's routes. Docstrings appear in the OpenAPI document, and names in operation IDs."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import FileResponse
from prometheus_client import CONTENT_TYPE_LATEST

from insonify.inference.http_protocol import JSON_MEDIA_TYPE, MODELS_ROUTE, NUMPY_MEDIA_TYPE
from insonify.inference.model import Model
from insonify.serving import errors
from insonify.serving.auth import require_access
from insonify.serving.dependencies import (
    TRACK_REQUEST,
    ServedModel,
    TrackedRequest,
    get_request_handler,
    get_tracked_model,
    read_request_body,
)
from insonify.serving.handler import RequestBody
from insonify.serving.schemas import ErrorResponse, JsonRequest, PosteriorResponse, RequestOptions
from insonify.serving.serialization import encode_npz, get_encoded_description, summarize_model
from insonify_training.data.units import to_physical_units

STATIC_DIRECTORY = Path(__file__).parent / "static"
CONTENT_SECURITY_POLICY = "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'"
REQUIRE_ACCESS = Depends(require_access)

BINARY_CONTENT = {NUMPY_MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}
POSTERIOR_ERRORS = (
    errors.UnauthorizedError,
    errors.UnknownModelError,
    errors.NotAcceptableError,
    errors.DescriptionConflictError,
    errors.ContentTooLargeError,
    errors.UnsupportedMediaTypeError,
    errors.InvalidRequestError,
    errors.QueueFullError,
)
POSTERIOR_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"model": PosteriorResponse, "content": BINARY_CONTENT},
    **{
        error.status_code: {"model": ErrorResponse, "description": error.__doc__}
        for error in POSTERIOR_ERRORS
    },
}
# Not a body parameter: FastAPI would read that in full before checking the token and the size.
POSTERIOR_REQUEST_BODY = {
    "required": True,
    "content": {JSON_MEDIA_TYPE: {"schema": JsonRequest.model_json_schema()}, **BINARY_CONTENT},
}

router = APIRouter()


# FastAPI resolves dependencies in order, so the metrics count rejected requests too.
@router.post(
    MODELS_ROUTE + "/{name:path}/posterior",
    name="posterior",
    dependencies=[TRACK_REQUEST, REQUIRE_ACCESS],
    responses=POSTERIOR_RESPONSES,
    openapi_extra={"requestBody": POSTERIOR_REQUEST_BODY},
)
async def sample_posterior(
    request: Request,
    record: TrackedRequest,
    model: Annotated[Model, Depends(get_tracked_model)],
    body: Annotated[RequestBody, Depends(read_request_body)],
    options: Annotated[RequestOptions, Query()],
) -> Response:
    """Sample the posterior of a measurement, or of each of a batch. The body is JSON, or an
    npy, npz, mat, HDF5, TIFF or CSV file with the options in the query. The response is JSON for
    JSON and npz for a file, unless `Accept` names the other."""
    response = await get_request_handler(request).sample_posterior(model, body, options, record)
    return Response(response.body, media_type=response.content_type)


@router.get(MODELS_ROUTE, name="models", dependencies=[REQUIRE_ACCESS])
async def list_models(request: Request) -> dict[str, Any]:
    """The served models, with their versions, shapes and units, and the limits."""
    handler = get_request_handler(request)
    cache = handler.model_cache
    return {
        "models": [
            summarize_model(source.name, cache.models[source.name]) for source in cache.sources
        ],
        "limits": {
            "max_body_bytes": handler.settings.max_body_bytes,
            "max_samples": handler.settings.max_samples,
        },
    }


@router.get(
    MODELS_ROUTE + "/{name:path}/example",
    name="example",
    dependencies=[REQUIRE_ACCESS],
    response_class=Response,
    responses={200: {"content": BINARY_CONTENT}},
)
async def get_example(model: ServedModel, number: int = 0) -> Response:
    """An npz file with `y`, one of a few measurements that were held out of training."""
    y = to_physical_units(model.ood_detector.get_example(number), model.description.y)
    return Response(encode_npz({"y": y.numpy()}), media_type=NUMPY_MEDIA_TYPE)


@router.get(
    MODELS_ROUTE + "/{name:path}/description", name="description", dependencies=[REQUIRE_ACCESS]
)
async def get_description(model: ServedModel) -> Response:
    """The full description of the model's problem, with which a client preprocesses a scan."""
    description = await asyncio.to_thread(get_encoded_description, model)
    return Response(description.body, media_type=JSON_MEDIA_TYPE)


@router.get("/metrics", name="metrics", dependencies=[REQUIRE_ACCESS], response_class=Response)
async def get_metrics(request: Request) -> Response:
    """Prometheus metrics, summed over all replicas."""
    return Response(await request.app.state.render_metrics(), media_type=CONTENT_TYPE_LATEST)


@router.get("/healthz", name="healthz")
async def get_health() -> dict[str, str]:
    """Returns 200 once a replica has loaded every model."""
    return {"status": "ok"}


@router.get("/", include_in_schema=False)
async def get_web_page() -> Response:
    headers = {"Content-Security-Policy": CONTENT_SECURITY_POLICY}
    return FileResponse(STATIC_DIRECTORY / "index.html", headers=headers)
