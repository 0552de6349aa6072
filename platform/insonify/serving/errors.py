"""Errors that the service returns as `{"error": CODE, "detail": MESSAGE}`."""

from collections.abc import Mapping
from typing import ClassVar

from insonify.inference.http_protocol import ATYPICAL, BUSY, STALE_DESCRIPTION


class HTTPError(Exception):
    """An error response. The exception's message is the response's `detail`."""

    status_code: ClassVar[int]
    code: ClassVar[str]
    """The response's `error`, and the `outcome` label of the request metrics."""
    headers: ClassVar[Mapping[str, str]] = {}


class UnauthorizedError(HTTPError):
    """The token is missing or wrong."""

    status_code = 401
    code = "token"
    headers: ClassVar = {"WWW-Authenticate": "Bearer"}


class ForbiddenHostError(HTTPError):
    """The service has no token, and the Host header is not a loopback address."""

    status_code = 403
    code = "host"


class UnknownModelError(HTTPError):
    """No such model is served."""

    status_code = 404
    code = "unknown_model"


class NotAcceptableError(HTTPError):
    """Accept excludes every format."""

    status_code = 406
    code = "accept"


class DescriptionConflictError(HTTPError):
    """The description has changed since the measurement was preprocessed."""

    status_code = 409
    code = STALE_DESCRIPTION


class ContentTooLargeError(HTTPError):
    """The request is too large."""

    status_code = 413
    code = "too_large"


class UnsupportedMediaTypeError(HTTPError):
    """The content type is neither JSON nor that of a file."""

    status_code = 415
    code = "content_type"


class InvalidRequestError(HTTPError):
    """The request is invalid, or its measurement is atypical."""

    status_code = 422
    code = "invalid"


class AtypicalMeasurementError(InvalidRequestError):
    """The measurement is out of the model's training distribution."""

    code = ATYPICAL


class InternalError(HTTPError):
    """The service raised an unexpected exception."""

    status_code = 500
    code = "failed"


class QueueFullError(HTTPError):
    """The queue is full."""

    status_code = 503
    code = BUSY
    headers: ClassVar = {"Retry-After": "1"}
