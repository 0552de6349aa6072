"""Encoding of responses as JSON, npz and multipart forms."""

import io
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import orjson
import urllib3
from torch import nn

from insonify.inference.http_protocol import (
    JSON_MEDIA_TYPE,
    NUMPY_MEDIA_TYPE,
    compute_description_digest,
)
from insonify.inference.model import Model
from insonify.inference.posterior import Posterior
from insonify.io.result_files import to_stored_values
from insonify.modalities.registry import get_handler
from insonify_sims.problem import Description, GaussianNoise, encode_description

ARRAY_KEYS = ("samples", "mean", "std")
"""The large entries of a posterior, which the JSON metadata under `about` omits."""
FIGURE_DPI = 130


class EncodedResponse(NamedTuple):
    body: bytes
    content_type: str


class EncodedDescription(NamedTuple):
    body: bytes
    digest: str


_description_cache: WeakKeyDictionary[nn.Module, EncodedDescription] = WeakKeyDictionary()


def get_encoded_description(model: Model) -> EncodedDescription:
    """Return the description as JSON, cached because a fitted noise can have a million numbers."""
    network = model.core.network
    if network not in _description_cache:
        body = encode_json(encode_description(model.description))
        _description_cache[network] = EncodedDescription(body, compute_description_digest(body))
    return _description_cache[network]


def summarize_model(name: str, model: Model) -> dict[str, Any]:
    """Return the model's entry in `GET /v1/models`."""
    description = encode_description(model.description)
    return {
        "name": name,
        "model": model.label,
        "problem": description["name"],
        "takes_tables": get_handler(model.description).accepts_tables,
        "sampler": model.core.sampler.sampler,
        **{key: description[key] for key in ("x", "y", "view", "missing")},
        "nuisances": [nuisance.name for nuisance in model.description.covariates.nuisances],
        "max_repeats": model.description.covariates.max_repeats,
    }


def encode_json(values: Mapping[str, Any]) -> bytes:
    """Encode values as JSON, with each complex array as `{"real": ..., "imag": ...}`."""
    complex_arrays = {
        # orjson encodes only contiguous arrays.
        key: {"real": value.real.copy(), "imag": value.imag.copy()}
        for key, value in values.items()
        if isinstance(value, np.ndarray) and value.dtype.kind == "c"
    }
    return orjson.dumps({**values, **complex_arrays}, option=orjson.OPT_SERIALIZE_NUMPY)


def encode_npz(values: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **to_stored_values(values))
    return buffer.getvalue()


def encode_posterior(
    posterior: Posterior, response_type: str, include_samples: bool
) -> EncodedResponse:
    """Encode a posterior as JSON, npz or a multipart form. A form always includes the samples."""
    if response_type == JSON_MEDIA_TYPE:
        return EncodedResponse(encode_json(posterior.to_dict(include_samples)), JSON_MEDIA_TYPE)
    if response_type == NUMPY_MEDIA_TYPE:
        return EncodedResponse(_encode_posterior_npz(posterior, include_samples), NUMPY_MEDIA_TYPE)
    return _encode_posterior_form(posterior)


def _encode_posterior_npz(posterior: Posterior, include_samples: bool) -> bytes:
    contents = posterior.to_dict(include_samples)
    metadata = _select_metadata(contents)
    metadata["description"] = encode_description(_drop_fitted_noise(posterior.description))
    return encode_npz(contents | {"about": np.bytes_(encode_json(metadata))})


def _encode_posterior_form(posterior: Posterior) -> EncodedResponse:
    contents = posterior.to_dict()
    metadata = _select_metadata(contents)
    metadata["finding"] = posterior.derived.summary
    body, content_type = urllib3.encode_multipart_formdata(
        {
            "about": encode_json(metadata),
            "picture": ("posterior.png", _render_figure(posterior), "image/png"),
            "file": ("posterior.npz", encode_npz(contents), NUMPY_MEDIA_TYPE),
        }
    )
    return EncodedResponse(body, content_type)


def _render_figure(posterior: Posterior) -> bytes:
    # Matplotlib is slow to import, and only the web page requests figures.
    from insonify.modalities.figures import plot_posterior

    figure = plot_posterior(posterior.description, posterior.measurement, posterior.samples)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=FIGURE_DPI)
    return buffer.getvalue()


def _select_metadata(contents: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in contents.items() if key not in ARRAY_KEYS}


def _drop_fitted_noise(description: Description) -> Description:
    """Omit noise arrays, which can be larger than the posterior. The description route has them."""
    is_fitted = isinstance(description.noise, GaussianNoise) and not description.noise.is_white
    return replace(description, noise=None) if is_fitted else description
