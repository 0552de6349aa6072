"""Pydantic models of the service's requests and responses."""

import reprlib
from collections.abc import Mapping
from dataclasses import Field as DataclassField, fields
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    WithJsonSchema,
    create_model,
    model_validator,
)

from insonify.core.config import require_known
from insonify.inference.posterior import DEFAULT_SAMPLES
from insonify.modalities.option_parsing import MAX_NAME_LENGTH
from insonify.modalities.options import ARRAY_OPTIONS, PreprocessingOptions

JSON_SCHEMA_BY_METAVAR = {
    "NUMBER": TypeAdapter(float | str | None).json_schema(),
    "NUMBERS": TypeAdapter(list[float] | float | str | None).json_schema(),
    "TEXT": TypeAdapter(str | None).json_schema(),
    "NAME=VALUE": TypeAdapter(list[str] | dict[str, Any] | None).json_schema(),
    "": TypeAdapter(bool | int | None).json_schema(),
}
JsonArray = list[Any] | dict[Literal["real", "imag"], list[Any]]


def _define_preprocessing_field(option: DataclassField[Any]) -> tuple[object, object]:
    """Return the annotation and field. They accept any value: `parse_options` validates it."""
    schema = WithJsonSchema(JSON_SCHEMA_BY_METAVAR[option.metadata["metavar"]])
    annotation: object = Annotated[Any, schema]
    if option.name == "condition":
        # Of a repeated query parameter, FastAPI keeps only the last value unless it may be a list.
        annotation = Annotated[list[Any] | Any, schema]
    return annotation, Field(None, description=option.metadata["help"])


PREPROCESSING_FIELDS = {
    option.name: _define_preprocessing_field(option)
    for option in fields(PreprocessingOptions)
    if option.name not in ARRAY_OPTIONS
}


class BaseRequestOptions(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    n: int = Field(DEFAULT_SAMPLES, ge=1, lt=2**31)
    """Samples for each measurement."""
    sampler: Literal["importance", "ald", "ode"] | None = None
    """Defaults to the model's sampler."""
    seed: int | None = Field(None, ge=0, lt=2**63)
    """Defaults to a random seed, which the response reports."""
    samples: bool = False
    """Whether the response includes the samples."""
    allow_atypical: bool = False
    """Sample a measurement that is far outside the training data."""
    variable: str | None = Field(None, max_length=1000)
    """The array or column to read from a file that has several."""
    preprocessed_for: str | None = Field(None, max_length=64)
    """The SHA-256 of the model's description, if the caller has preprocessed the file for it."""

    @model_validator(mode="before")
    @classmethod
    def reject_unknown_options(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Unlike `extra="forbid"`, this suggests the nearest name."""
        for name in values:
            require_known(name[:MAX_NAME_LENGTH], cls.model_fields, "option")
        return values

    def get_explicit_values(self) -> dict[str, Any]:
        """Return the options that the request sets, with their values not copied."""
        return {name: value for name, value in self if name in self.model_fields_set}


if TYPE_CHECKING:
    RequestOptions = BaseRequestOptions
else:
    RequestOptions = create_model(
        "RequestOptions", __base__=BaseRequestOptions, **PREPROCESSING_FIELDS
    )
    """All options of a request for a posterior, from its query or its JSON body."""


class JsonRequest(RequestOptions):
    measurement: JsonArray
    """Nested lists in the model's unit, with null where missing; complex values in two parts."""


class PosteriorResponse(BaseModel):
    """A posterior. Any additional keys are the derived outputs of the model's modality."""

    model_config = ConfigDict(extra="allow")

    mean: JsonArray
    std: list[Any]
    samples: JsonArray | None = Field(None, description="Only on request.")
    unit: str | list[str] = Field(description="One unit, or one for each channel.")
    channels: list[str] | None = None
    extent: list[float] | None = None
    length_unit: str | None = None
    model: str = Field(description="The model version that was sampled, such as inclusion/3.")
    sampler: str
    seed: int
    typicality: float | list[float] = Field(
        description="The fraction of in-distribution measurements that are at least as atypical."
    )
    warning: str = Field(description="Why the posterior may be unreliable, or empty.")
    options: dict[str, Any] = Field(description="The preprocessing options that were applied.")
    note: str = Field(description="What the reader selected, dropped or converted, or empty.")


class ErrorResponse(BaseModel):
    error: str = Field(description="A stable code for the type of error.")
    detail: str = Field(description="A human-readable message.")


def format_validation_error(error: Mapping[str, Any]) -> str:
    """Return a one-line message for an item of a pydantic or FastAPI error's `errors()`."""
    if cause := error.get("ctx", {}).get("error"):
        return str(cause)
    return f"{error['loc'][-1]}: {error['msg'].lower()}; got {reprlib.repr(error['input'])}."
