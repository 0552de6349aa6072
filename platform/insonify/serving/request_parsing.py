"""Decoding of a request's body into a preprocessed measurement and its options."""

import codecs
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson
from pydantic import ValidationError

from insonify.inference.http_protocol import JSON_MEDIA_TYPE
from insonify.inference.model import Model
from insonify.io.measurement_sources import MAX_AXES, Upload, load_source
from insonify.modalities.option_parsing import parse_covariate_options, parse_options
from insonify.modalities.options import COVARIATE_OPTIONS, PreprocessingOptions
from insonify.modalities.preprocessing import (
    PreprocessedMeasurement,
    combine_repeats,
    preprocess_measurement,
)
from insonify.serving.errors import DescriptionConflictError
from insonify.serving.schemas import PREPROCESSING_FIELDS, RequestOptions, format_validation_error
from insonify.serving.serialization import get_encoded_description
from insonify_sims.io.array_spec import ArraySpec
from insonify_sims.problem import Array, InputError, require


def parse_request(
    body: bytes, content_type: str, query_options: RequestOptions, model: Model, max_bytes: int
) -> tuple[PreprocessedMeasurement, RequestOptions]:
    """Return the measurement and the options. Those in a JSON body override the query's."""
    source: Array | Upload
    if content_type == JSON_MEDIA_TYPE:
        document = _parse_json_document(body)
        source = _parse_json_measurement(document.pop("measurement"))
        options = _validate_options(query_options.get_explicit_values() | document)
    else:
        options = query_options
        source = Upload(io.BytesIO(body), options.variable, max_bytes)
    return _load_measurement(source, options, model), options


def _load_measurement(
    source: Array | Upload, options: RequestOptions, model: Model
) -> PreprocessedMeasurement:
    preprocessing_values = {
        name: value
        for name, value in options.get_explicit_values().items()
        if name in PREPROCESSING_FIELDS
    }
    if options.preprocessed_for is None:
        preprocessing_options = parse_options(preprocessing_values, model.description)
        return preprocess_measurement(source, model.description, preprocessing_options)
    excluded_names = [name for name in preprocessing_values if name not in COVARIATE_OPTIONS]
    require(
        not excluded_names,
        f"preprocessed_for excludes {', '.join(excluded_names)}: send one or the other.",
    )
    if options.preprocessed_for != get_encoded_description(model).digest:
        raise DescriptionConflictError(
            f"preprocessed_for does not match: {model.label} has another description. "
            "Fetch it again."
        )
    covariate_options = PreprocessingOptions(
        **parse_covariate_options(preprocessing_values, model.description)
    )
    values = load_source(source, ArraySpec(None)).values
    measurement = PreprocessedMeasurement(values, covariate_options.to_record(), "")
    return combine_repeats(measurement, model.description, covariate_options)


def _validate_options(values: Mapping[str, Any]) -> RequestOptions:
    try:
        return RequestOptions.model_validate(values)
    except ValidationError as error:
        raise InputError(format_validation_error(error.errors()[0])) from None


def _parse_json_document(body: bytes) -> dict[str, Any]:
    try:
        document = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise InputError(
            f"The request is not valid JSON ({error}). A missing value is null, not NaN."
        ) from error
    require(
        isinstance(document, dict) and "measurement" in document,
        'The request must be a JSON object with the key "measurement".',
    )
    return document


def _parse_json_measurement(values: object) -> Array:
    if not isinstance(values, dict):
        return _parse_float_array(values)
    require(
        values.keys() == {"real", "imag"},
        'A complex measurement must have exactly the keys "real" and "imag".',
    )
    real = _parse_float_array(values["real"])
    imaginary = _parse_float_array(values["imag"])
    require(
        real.shape == imaginary.shape,
        f'"real" and "imag" must have the same shape, got {real.shape} and {imaginary.shape}.',
    )
    return real + 1j * imaginary


def _parse_float_array(values: object) -> Array:
    try:
        array = np.array(values, dtype=float)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"measurement must be lists of numbers, of equal length, at most {MAX_AXES} deep."
        ) from error
    require(
        array.ndim <= MAX_AXES,
        f"measurement is nested over {MAX_AXES} lists deep: it has {array.ndim} axes.",
    )
    return array
