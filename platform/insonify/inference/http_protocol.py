"""What the client and the service agree on: routes, media types, error codes and the token."""

import hashlib
import os

MODELS_ROUTE = "/v1/models"
JSON_MEDIA_TYPE = "application/json"
NUMPY_MEDIA_TYPE = "application/octet-stream"
TOKEN_VARIABLE = "INSONIFY_TOKEN"

ATYPICAL = "atypical"
"""The error code for a measurement that is far outside the training data."""
BUSY = "busy"
"""The error code for a full queue. The request can be retried."""
STALE_DESCRIPTION = "stale_description"
"""The error code for a measurement that was preprocessed for another description."""


def compute_description_digest(body: bytes) -> str:
    """Return the value of `preprocessed_for` for this response body of the description route."""
    return hashlib.sha256(body).hexdigest()


def resolve_token(token: str | None) -> str:
    """Return `token`, or else the value of `TOKEN_VARIABLE`, or else ""."""
    return (token or os.environ.get(TOKEN_VARIABLE, "")).strip()
