"""The JSON records and detector tensors of model format 1. No stored key may change."""

from dataclasses import fields
from typing import Any

from insonify_sims.problem import Schema, decode_model_errors, encode_model_errors, map_names
from insonify_training.diffusion.schedules import NoiseSchedule
from insonify_training.modalities.wrapped_phase.ood import PhaseDetector
from insonify_training.ood.base import OODDetector
from insonify_training.ood.pca import PCADetector
from insonify_training.settings import Budget, SamplerSettings, TrainingSettings

# fmt: off
TRAINING_SETTINGS = Schema(TrainingSettings, "TrainingSettings", map_names(
    "method", "network", "width", "members", "layers", "rank", "supervision", "robustness",
    "physics", "noise", "view", "missing", "batch_size", "optimiser", "learning_rate", "schedule",
    "ema", "sigma_max", "sigma_min", "sigma_skew", "levels", "ald_step_size", "seed",
    "max_repeats", "model_errors",
), added=["max_repeats", "model_errors"])
SAMPLER_SETTINGS = Schema(SamplerSettings, "SamplerSettings", map_names(
    "sampler", "ode_sigma_max", "ode_sigma_min", "ode_steps", "ald_sigma_max", "ald_sigma_min",
    "ald_levels", "ald_steps", "ald_step_size", "ald_rescale", "ode_spacing", "ald_spacing",
    "widening",
))
BUDGET = Schema(Budget, "Budget", map_names("minutes", "steps"))
NOISE_SCHEDULE = Schema(NoiseSchedule, "Levels", map_names(
    "sigma_max", "sigma_min", "count", "skew",
))

DETECTOR_KEYS: dict[type, dict[str, str]] = {
    OODDetector: map_names("description", "references", "examples"),
    PCADetector: map_names(
        ("channel_scales", "units"), "noise_variances", "mean", "power", "basis", "variances",
        "bounds", ("packed_limits", "limits"), "value_moments", "whitening", "distance_limits",
    ),
    PhaseDetector: map_names(
        ("mean_slope", "usual_slope"), "background", ("max_topology", "layout"),
    ),
}
# fmt: on

TRAINER_COUNTERS = map_names("steps", "seconds", "best_loss", "latest_loss")
"""The attributes of a `Trainer` that a checkpoint holds."""
ADDED_TRAINER_STATE = map_names("restart_step", "cooldown_step", "validation_history")
"""Those that it holds only if they are not zero or empty."""


def get_detector_schema[T: OODDetector](cls: type[T]) -> Schema[T]:
    """Fields that another package's detector adds are stored under their own names."""
    keys = map_names(*(field.name for field in fields(cls)))
    for base in cls.__mro__:
        keys |= DETECTOR_KEYS.get(base, {})
    optional_names = [field.name for field in fields(cls) if field.default is None]
    return Schema(cls, cls.__name__, keys, added=optional_names)


def encode_training_settings(settings: TrainingSettings) -> dict[str, Any]:
    errors = encode_model_errors(settings.model_errors or ())
    return TRAINING_SETTINGS.encode(settings, model_errors=errors)


def decode_training_settings(record: dict[str, Any]) -> TrainingSettings:
    noise = record["noise"]
    errors = record.get("model_errors")
    return TRAINING_SETTINGS.decode(
        record,
        noise=tuple(noise) if isinstance(noise, list) else noise,
        model_errors=None if errors is None else decode_model_errors(errors),
    )
