"""`train`: validate the request, run the training, and register the model."""

from __future__ import annotations  # or inspect.signature fails on the lazy imports

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from insonify.cluster.connection import connect
from insonify.core.config import Settings, require_known, validate_settings
from insonify.core.logs import get_logger
from insonify.core.paths import PathLike
from insonify.core.startup import import_in_background
from insonify.core.workspace import get_shared_storage
from insonify.tracking.registry import register_model, require_model_name
from insonify_sims.problem import FULL_VIEW, Description, InputError, require
from insonify_training.data.dataset import Dataset
from insonify_training.presets import METHOD_DEFAULTS, PRESETS, SCALAR_DEFAULTS
from insonify_training.settings import ENSEMBLE_SETTINGS, SCORE_SETTINGS, Budget, TrainingSettings

if TYPE_CHECKING:
    from insonify.inference.encoders import EncoderLike
    from insonify.inference.model import Model
    from insonify_training.model import ScoreModel
    from insonify_training.nn.features.custom import CustomEncoder

logger = get_logger(__name__)

DEFAULT_MINUTES = 10
PRELOADED_MODULES = ("torch", "insonify.tracking.runs", "insonify.training.driver")
"""Slow imports, which are made while Ray starts."""


def train(
    dataset: Dataset | PathLike,
    name: str,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    workers: int | None = None,
    memory: float | None = None,
    preset: str | None = None,
    encoder: EncoderLike | None = None,
    settings: Settings = None,
) -> Model:
    """Train and register a new version of a model.

    An unfinished run with the same name, dataset and settings resumes from its last checkpoint.
    A larger budget continues the name's latest finished run, if it had the same dataset and
    settings. An interrupt saves a checkpoint before it propagates.

    Args:
        dataset: A finished dataset, or its directory or `s3://` URI.
        name: The name to register the model under: up to 100 letters, digits, `_`, `.` and `-`.
        minutes: The longest training time; a run that converges ends sooner. With neither `minutes`
            nor `steps`, the budget is the preset's number of steps, or else 10 minutes.
        steps: The exact number of optimizer steps, as an alternative to `minutes`.
        workers: The number of data-parallel workers. Default: one for each GPU of the cluster, or
            without GPUs one worker that uses a node's free cores.
        memory: The GB of rows that each worker may hold; a larger dataset is streamed. Default:
            half of a node's memory, divided among its workers.
        preset: The name of a set of default settings, such as "thesis". Default: the problem's own.
        encoder: `FILE.py:NAME`, or the class or function itself. `NAME(description)` returns a
            `torch.nn.Module` that maps a batch of y in physical units to `[batch, features]` or
            `[batch, channels, *x's grid]`. It replaces the built-in features of y.
        settings: Training settings by name, which override the preset's.

    Returns:
        The trained model. Its `label` is `name/N`, where N is the new version.

    Raises:
        InputError: If an argument or a setting is invalid, or if an unfinished run has already used
            more than the budget.
        StorageError: If the dataset is missing, damaged or unfinished, or the same run is active in
            another process.
        InsonifyError: If Ray or MLflow cannot be reached, or the workers fail repeatedly.
    """
    require(
        memory is None or 0 < memory < math.inf,
        f"memory must be a positive number of GB, got {memory}.",
    )
    require_model_name(name)
    dataset = Dataset.open(dataset)
    dataset.require_finished()
    defaults = _get_defaults(dataset.description, preset, settings)
    budget = _resolve_budget(minutes, steps, defaults.pop("steps", None))
    training_settings = _resolve_settings(dataset.description, {**defaults, **(settings or {})})
    custom_encoder = None
    if encoder is not None:
        custom_encoder = _load_checked_encoder(encoder, dataset.description, training_settings)
    with import_in_background(*PRELOADED_MODULES):
        connect()
    from insonify.inference.model import Model
    from insonify.training.driver import run_training

    with run_training(
        dataset, name, budget, training_settings, workers, memory, custom_encoder
    ) as result:
        label = register_model(result.run, name, result.model, get_shared_storage(dataset.folder))
    _log_outcome(result.model)
    return Model(result.model, label)


def _load_checked_encoder(
    encoder: EncoderLike, description: Description, settings: TrainingSettings
) -> CustomEncoder | None:
    """Report a mistake in the encoder before Ray starts."""
    from insonify.inference.encoders import load_encoder
    from insonify_training.serialization.architectures import validate_architecture

    custom_encoder = load_encoder(encoder)
    validate_architecture(settings.apply_to(description), settings.architecture, custom_encoder)
    return custom_encoder


def _get_defaults(
    description: Description, preset: str | None, settings: Settings
) -> dict[str, Any]:
    """Combine the defaults of the preset, or else of the problem, with those of the method."""
    overrides = settings or {}
    if preset is None:
        shape_defaults = {} if description.x.grid else SCALAR_DEFAULTS
        defaults = {**shape_defaults, **description.presets.get("default", {})}
    else:
        require_known(preset, PRESETS, "preset")
        defaults = {**PRESETS[preset], **description.presets.get(preset, {})}
    method = str(overrides.get("method", defaults.get("method", "score")))
    unsupported_keys = SCORE_SETTINGS if method == "ada-lista" else ENSEMBLE_SETTINGS
    for key in overrides:
        if key in unsupported_keys:
            raise InputError(f"{key} is no setting of the method {method}.")
    method_defaults = METHOD_DEFAULTS.get(method, {})
    # A named preset overrides the method's defaults, which override the problem's.
    return defaults | method_defaults if preset is None else method_defaults | defaults


def _resolve_budget(minutes: float | None, steps: int | None, preset_steps: int | None) -> Budget:
    if minutes is None and steps is None:
        if preset_steps:
            steps = preset_steps
        else:
            minutes = DEFAULT_MINUTES
    return validate_settings(Budget, {"minutes": minutes, "steps": steps})


def _resolve_settings(description: Description, values: Settings) -> TrainingSettings:
    """Validate `values`, and fill in the description's noise levels and missing fraction."""
    settings = validate_settings(TrainingSettings, values)
    require_known(settings.view, [FULL_VIEW, *description.views], "view")
    effective = settings.apply_to(description)
    noise_levels = effective.noise.levels if effective.noise else None
    return replace(settings, noise=noise_levels, missing=effective.missing)


def _log_outcome(model: ScoreModel) -> None:
    from insonify.training.continuation import format_elapsed

    if model.training["converged"]:
        logger.info(
            "Converged after %s: the validation loss had stopped improving.",
            format_elapsed(model.training),
        )
    if model.training["overfitted"]:
        logger.warning(
            "The validation loss rose before the end, so the model keeps its best earlier weights. "
            "More simulations would help, or more examples if the prior draws from some."
        )
    if diagnosis := model.training.get("diagnosis"):
        logger.warning(
            "The posterior fails a check on held-out rows: %s. Run `insonify evaluate` for the "
            "details and the next step.",
            diagnosis,
        )
