"""FastAPI dependencies of the routes.

All are coroutines, because FastAPI would run a plain function in its thread pool.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Request
from fastapi.exceptions import RequestValidationError

from insonify.inference.model import Model
from insonify.serving.errors import (
    AtypicalMeasurementError,
    ContentTooLargeError,
    HTTPError,
    InternalError,
    InvalidRequestError,
)
from insonify.serving.handler import RequestBody, RequestHandler
from insonify.serving.media_types import get_content_type, negotiate_response_type
from insonify.serving.metrics import SUCCESS, RequestRecord
from insonify.serving.schemas import format_validation_error
from insonify_sims.problem import AtypicalError, InputError

# Ray Serve writes this logger's records to the replica's log file.
logger = logging.getLogger("ray.serve")


def get_request_handler(request: Request) -> RequestHandler:
    return request.app.state.handler


async def track_request(request: Request) -> AsyncIterator[RequestRecord]:
    """Record the request's duration and outcome, and raise any failure as an `HTTPError`."""
    start_time = time.perf_counter()
    record = RequestRecord()
    try:
        yield record
        record.outcome = SUCCESS
    except asyncio.CancelledError:
        record.outcome = "cancelled"
        raise
    except Exception as error:
        http_error = _convert_to_http_error(error, record.model_label)
        record.outcome = http_error.code
        raise http_error from None
    finally:
        record.seconds = time.perf_counter() - start_time
        get_request_handler(request).recorder.record_request(record)


def _convert_to_http_error(error: Exception, model_label: str) -> HTTPError:
    match error:
        case HTTPError():
            return error
        case AtypicalError():
            return AtypicalMeasurementError(str(error))
        case InputError():
            return InvalidRequestError(str(error))
        case RequestValidationError():
            return InvalidRequestError(format_validation_error(error.errors()[0]))
    logger.error("A request to %s failed", model_label, exc_info=error)
    return InternalError(f"The service failed with {type(error).__name__}.")


async def get_served_model(name: str, request: Request) -> Model:
    return get_request_handler(request).model_cache.get_model(name)


async def read_request_body(request: Request) -> RequestBody:
    """Check the media types and the declared size, then read up to `max_body_bytes`."""
    content_type = get_content_type(request.headers)
    accept = ",".join(request.headers.getlist("accept"))
    response_type = negotiate_response_type(accept, content_type)
    max_bytes = get_request_handler(request).settings.max_body_bytes
    _require_size_within_limit(int(request.headers.get("content-length", 0)), max_bytes)
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        _require_size_within_limit(len(content), max_bytes)
    return RequestBody(bytes(content), content_type, response_type)


def _require_size_within_limit(byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise ContentTooLargeError(
            f"The request body is over the limit of {max_bytes:,} bytes (max_body_bytes)."
        )


# With this scope, the record is complete before the response is sent.
TRACK_REQUEST = Depends(track_request, scope="function")
TrackedRequest = Annotated[RequestRecord, TRACK_REQUEST]
ServedModel = Annotated[Model, Depends(get_served_model)]


async def get_tracked_model(model: ServedModel, record: TrackedRequest) -> Model:
    """Return the served model, and attribute the request's metrics to its version."""
    record.model_label = model.label
    return model
