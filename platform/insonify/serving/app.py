"""The ASGI application of one replica: routes, static files and exception handlers."""

from collections.abc import Awaitable, Callable
from importlib import metadata

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from insonify.serving.errors import HTTPError, InvalidRequestError
from insonify.serving.handler import RequestHandler
from insonify.serving.routes import STATIC_DIRECTORY, router
from insonify.serving.schemas import ErrorResponse, format_validation_error


def build_app(
    handler: RequestHandler,
    token_digest: bytes | None,
    render_metrics: Callable[[], Awaitable[bytes]],
) -> FastAPI:
    """Build the application. The routes and dependencies read the arguments from its `state`."""
    app = FastAPIOffline(
        title="insonify",
        version=metadata.version("insonify"),
        redoc_url=None,
        # Swagger's badge would send this service's address to an external validator.
        swagger_ui_parameters={"validatorUrl": None},
        exception_handlers={
            HTTPError: _handle_http_error,
            RequestValidationError: _handle_validation_error,
            HTTPException: _handle_routing_error,
        },
    )
    app.state.handler = handler
    app.state.token_digest = token_digest
    app.state.render_metrics = render_metrics
    app.mount("/page", StaticFiles(directory=STATIC_DIRECTORY))
    app.include_router(router)
    return app


async def _handle_http_error(request: Request, error: HTTPError) -> Response:
    body = ErrorResponse(error=error.code, detail=str(error))
    return JSONResponse(body.model_dump(), error.status_code, error.headers)


async def _handle_validation_error(request: Request, error: RequestValidationError) -> Response:
    message = format_validation_error(error.errors()[0])
    return await _handle_http_error(request, InvalidRequestError(message))


async def _handle_routing_error(request: Request, error: HTTPException) -> Response:
    body = ErrorResponse(error="route", detail=f"{error.detail}: /docs lists the routes.")
    return JSONResponse(body.model_dump(), error.status_code, error.headers)
