"""A description as dataset format 1 and model format 1 store it. No stored key may change."""

from collections.abc import Iterable, Mapping
from typing import Any

from insonify_sims.problem.covariates import Covariates, Nuisance
from insonify_sims.problem.description import Description
from insonify_sims.problem.modalities.base import Modality
from insonify_sims.problem.modalities.bubble_cloud import BubbleCloud, Medium
from insonify_sims.problem.modalities.resolver import CUSTOM_MODALITIES
from insonify_sims.problem.modalities.sensor_array import SensorArray
from insonify_sims.problem.model_error import ModelError
from insonify_sims.problem.noise import GaussianNoise, Noise, PhaseNoise, RelativeNoise
from insonify_sims.problem.quantity import Quantity
from insonify_sims.problem.schema import Schema, convert_to_tuples, map_names
from insonify_sims.problem.validation import require
from insonify_sims.problem.views import Mirror, View

# fmt: off
DESCRIPTION = Schema(Description, "Description", map_names(
    "name", "x", "y", "noise", "symmetries", "settings", "presets", "array", "cloud", "views",
    "missing", "view", "full_shape", "few_parameters", "relative", "margin", "origin", "digest",
    "custom_modality", "nuisances", "covariates", "model_errors",
), added=["custom_modality", "nuisances", "covariates", "model_errors"])
MODEL_ERROR = Schema(ModelError, "ModelError", map_names(
    "kind", "size", "per", "length", "drift", "relative",
))
COVARIATES = Schema(Covariates, "Covariates", map_names("nuisances", "max_repeats", "has_scatter"))
NUISANCE = Schema(Nuisance, "Nuisance", map_names(
    "name", "choices", "bounds", "is_integer", "is_logarithmic", "center", "scale",
))
QUANTITY = Schema(Quantity, "Quantity", map_names(
    "name", "unit", "shape", "phases", "extent", "length_unit", "is_complex", "channels",
    "channel_units", "log_of", "log_scale", "wrapped", "total", "background",
    "bounds", "integers", "ordered", "simplex", "offsets", "scales",
), added=["background", "bounds", "integers", "ordered", "simplex", "offsets", "scales"])
MIRROR = Schema(Mirror, "Mirror", map_names("x_axis", "y_columns"))
VIEW = Schema(View, "View", map_names("rows", "columns", "shape"))
SENSOR_ARRAY = Schema(SensorArray, "SensorArray", map_names(
    "wavenumbers", "positions", "direction",
))
BUBBLE_CLOUD = Schema(BubbleCloud, "BubbleCloud", map_names(
    "frequencies", "radius_range", "radius_count", "medium",
))
MEDIUM = Schema(Medium, "Medium", map_names(
    "depth", "surface_pressure", "water_density", "sound_speed", "viscosity", "surface_tension",
    "gas_density", "gas_heat_capacity", "gas_conductivity", "gas_gamma",
))
GAUSSIAN_NOISE = Schema(GaussianNoise, "GaussianNoise", map_names(
    "level", "scale", "cut", "kernel", "factor", "profiles", "offset",
))
PHASE_NOISE = Schema(PhaseNoise, "PhaseNoise", map_names("level", "snr"))
RELATIVE_NOISE = Schema(RelativeNoise, "RelativeNoise", map_names("level"))
# fmt: on

NOISE_SCHEMAS: dict[str, Schema[Any]] = {
    "snr": PHASE_NOISE,
    "scale": GAUSSIAN_NOISE,
    "level": RELATIVE_NOISE,
}
"""A noise record has no type tag: the first of these keys that it holds gives its class."""


def encode_description(description: Description) -> dict[str, Any]:
    noise = description.noise
    array = description.array
    cloud = description.cloud
    modality = description.custom_modality
    return DESCRIPTION.encode(
        description,
        x=QUANTITY.encode(description.x),
        y=QUANTITY.encode(description.y),
        noise=noise and _encode_noise(noise),
        symmetries=[MIRROR.encode(mirror) for mirror in description.symmetries],
        settings=dict(description.settings),
        presets={name: dict(preset) for name, preset in description.presets.items()},
        array=array and SENSOR_ARRAY.encode(array),
        cloud=cloud and BUBBLE_CLOUD.encode(cloud, medium=MEDIUM.encode(cloud.medium)),
        views={name: VIEW.encode(view) for name, view in description.views.items()},
        custom_modality=modality and _encode_modality(modality),
        covariates=encode_covariates(description.covariates),
        model_errors=encode_model_errors(description.model_errors),
    )


def decode_description(stored: Mapping[str, Any]) -> Description:
    record = convert_to_tuples(dict(stored))
    noise = record["noise"]
    array = record["array"]
    cloud = record["cloud"]
    modality = record.get("custom_modality")
    return DESCRIPTION.decode(
        record,
        x=QUANTITY.decode(record["x"]),
        y=QUANTITY.decode(record["y"]),
        noise=noise and _decode_noise(noise),
        symmetries=tuple(MIRROR.decode(mirror) for mirror in record["symmetries"]),
        array=array and SENSOR_ARRAY.decode(array),
        cloud=cloud and BUBBLE_CLOUD.decode(cloud, medium=MEDIUM.decode(cloud["medium"])),
        views={name: VIEW.decode(view) for name, view in record["views"].items()},
        custom_modality=modality and _decode_modality(modality),
        covariates=decode_covariates(record.get("covariates")),
        model_errors=decode_model_errors(record.get("model_errors", ())),
    )


def encode_model_errors(errors: Iterable[ModelError]) -> list[dict[str, Any]]:
    return [*map(MODEL_ERROR.encode, errors)]


def decode_model_errors(stored: Iterable[Mapping[str, Any]]) -> tuple[ModelError, ...]:
    return tuple(map(MODEL_ERROR.decode, stored))


def encode_covariates(covariates: Covariates) -> dict[str, Any]:
    return COVARIATES.encode(covariates, nuisances=[*map(NUISANCE.encode, covariates.nuisances)])


def decode_covariates(stored: Mapping[str, Any] | None) -> Covariates:
    if stored is None:
        return Covariates()
    record = convert_to_tuples(dict(stored))
    return COVARIATES.decode(record, nuisances=tuple(map(NUISANCE.decode, record["nuisances"])))


def _encode_noise(noise: Noise) -> dict[str, Any]:
    (schema,) = [schema for schema in NOISE_SCHEMAS.values() if isinstance(noise, schema.cls)]
    return schema.encode(noise)


def _decode_noise(record: Mapping[str, Any]) -> Noise:
    for key, schema in NOISE_SCHEMAS.items():
        if key in record:
            return schema.decode(record)
    raise ValueError(f"the noise has none of the keys {list(NOISE_SCHEMAS)}")


def _encode_modality(modality: Modality) -> dict[str, Any]:
    # Fail before writing a file that no process could decode.
    registered_class = CUSTOM_MODALITIES.get(modality.name)
    require(
        type(modality) is registered_class,
        f"The modality {modality.name!r} is registered as {registered_class!r}, but "
        f"custom_modality is a {type(modality)!r}. Give each class its own name.",
    )
    return {"name": modality.name, "parameters": modality.get_parameters()}


def _decode_modality(record: Mapping[str, Any]) -> Modality:
    # The name is only a registry key: a stored file must not choose what is imported.
    return CUSTOM_MODALITIES.get(record["name"])(**record["parameters"])
