"""The media type of a request, and content negotiation for its response (RFC 9110, 12.5.1)."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from insonify.inference.http_protocol import JSON_MEDIA_TYPE, NUMPY_MEDIA_TYPE
from insonify.serving.errors import NotAcceptableError, UnsupportedMediaTypeError

FORM_MEDIA_TYPE = "multipart/form-data"
NUMPY_ALIASES = ("application/x-npy", "application/x-npz")
FILE_TYPES = (
    NUMPY_MEDIA_TYPE,
    *NUMPY_ALIASES,
    "text/csv",
    "image/tiff",
    "application/x-hdf5",
    "application/x-matlab-data",
)
"""Excludes the types that a web site can post without a CORS preflight, such as text/plain."""
UNLISTED_WEIGHT = 1e-9
"""The weight of a format that `Accept` does not match, so that `text/html` gets the default."""


class Preference(NamedTuple):
    """The sort key of a response format. The greatest is selected."""

    weight: float
    precedence: int
    """Minus the format's index in `Accept`."""


def get_content_type(headers: Mapping[str, str]) -> str:
    content_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    if content_type != JSON_MEDIA_TYPE and content_type not in FILE_TYPES:
        raise UnsupportedMediaTypeError(
            f"Send the header Content-Type: {JSON_MEDIA_TYPE} or {NUMPY_MEDIA_TYPE}."
        )
    return content_type


def negotiate_response_type(accept: str, content_type: str) -> str:
    """Return the format of highest weight. Ties go to the first listed, then to the request's."""
    weights = _parse_accept(accept)
    candidates = (
        (JSON_MEDIA_TYPE, NUMPY_MEDIA_TYPE, FORM_MEDIA_TYPE)
        if content_type == JSON_MEDIA_TYPE
        else (NUMPY_MEDIA_TYPE, JSON_MEDIA_TYPE, FORM_MEDIA_TYPE)
    )
    best_type = max(candidates, key=lambda media_type: _compute_preference(media_type, weights))
    if _compute_preference(best_type, weights).weight == 0:
        raise NotAcceptableError(
            f"Accept must allow {JSON_MEDIA_TYPE}, {NUMPY_MEDIA_TYPE} or {FORM_MEDIA_TYPE}."
        )
    return best_type


def _compute_preference(media_type: str, weights: Mapping[str, float]) -> Preference:
    names = (media_type, *NUMPY_ALIASES) if media_type == NUMPY_MEDIA_TYPE else (media_type,)
    exact_matches = [
        Preference(weight, -index)
        for index, (name, weight) in enumerate(weights.items())
        if name in names
    ]
    if exact_matches and weights.get(media_type) != 0:
        return max(exact_matches)
    ranges = (media_type, f"{media_type.partition('/')[0]}/*", "*/*")
    weight = next((weights[name] for name in ranges if name in weights), UNLISTED_WEIGHT)
    return Preference(weight, -len(weights))


def _parse_accept(accept: str) -> dict[str, float]:
    """Return each media range's weight, in order. A malformed weight counts as 1."""
    weights: dict[str, float] = {}
    for entry in re.sub(r'"[^"]*"', "", accept.lower()).split(","):
        media_range = entry.partition(";")[0].strip()
        match = re.search(r";\s*q\s*=\s*(\d+\.?\d*|\.\d+)\s*(;|$)", entry)
        weights.setdefault(media_range, min(float(match[1]), 1) if match else 1)
    return weights
