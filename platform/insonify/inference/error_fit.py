"""`fit_errors`: the sizes of an instrument's model errors, from scans of known phantoms."""

from __future__ import annotations  # Otherwise inspect.signature fails on the lazy imports.

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Unpack

import numpy as np

from insonify.core.config import Settings
from insonify.inference.predictive_check import get_predictor
from insonify.io.measurement_sources import Measurement, load_source
from insonify.modalities.option_parsing import parse_options, require_known_options
from insonify.modalities.options import COVARIATE_OPTIONS, OptionArguments
from insonify.modalities.preprocessing import preprocess_measurement
from insonify.simulation.catalog import ProblemLike, resolve_problem
from insonify_sims.io.api import ArraySpec
from insonify_sims.problem import (
    Array,
    Description,
    ModelError,
    Quantity,
    SolveError,
    require,
    translate_user_errors,
)

MAX_SCANS = 32
SMOOTH_LENGTH_FRACTION = 1 / 8
"""Of each side of y's grid, for the default correlated residual."""


@dataclass(frozen=True)
class ErrorFit:
    """The result of `fit_errors`."""

    model_errors: tuple[ModelError, ...]
    """Each has the 90% interval of its size as its range, at most tenfold."""
    sizes: tuple[float, ...]
    """The most likely size of each."""
    noise_std: float
    """The standard deviation of the white noise that remains, in y's first unit."""

    def to_toml(self) -> str:
        """Return `model_errors` as a setting for `--config`."""
        lines = []
        for error in self.model_errors:
            values = {
                field.name: getattr(error, field.name)
                for field in fields(error)
                if getattr(error, field.name) != field.default
            }
            entries = (f"{name} = {json.dumps(value)}" for name, value in values.items())
            lines.append(f"  {{ {', '.join(entries)} }},")
        return "\n".join(["model_errors = [", *lines, "]"])


def fit_errors(
    problem: ProblemLike | Description,
    scans: Sequence[Measurement],
    *,
    x: Sequence[Measurement] = (),
    y_clean: Sequence[Measurement] = (),
    errors: Sequence[ModelError] | None = None,
    settings: Settings = None,
    **options: Unpack[OptionArguments],
) -> ErrorFit:
    """Fit the sizes of model errors to scans of specimens that are known.

    Args:
        problem: A built-in problem's name, a problem's file, a `Problem`, or a `Description`.
        scans: Up to 32 measurements, each an array or a file, of separate acquisitions.
        x: The specimen of each scan, or one for all. The problem solves for it, and fits its
            nuisance parameters to the scan, as in the predictive check.
        y_clean: Instead of `x`: the simulated, noise-free measurement of each, or one for all.
        errors: The errors whose sizes are fitted. By default the problem's own or, if it declares
            none, an overall gain, phase and offset and a correlated residual.
        settings: The problem's settings that differ from its defaults.
        **options: Preprocessing options of the scans, such as `scale`, `pixel` or `mask`.

    Returns:
        The errors with their fitted ranges, for `Description` or the setting `model_errors`.

    Raises:
        InputError: If an argument or a scan is invalid.
        SolveError: If a solve for `x` fails.
    """
    require_known_options(options, ("x", "y_clean", "errors", "settings"))
    for name in (*COVARIATE_OPTIONS, "reference"):
        require(options.get(name) is None, f"{name} does not apply to fit_errors.")
    for name, sources in (("scans", scans), ("x", x), ("y_clean", y_clean)):
        require(not isinstance(sources, str), f"{name} must be a list, got {sources!r}.")
    require(
        1 <= len(scans) <= MAX_SCANS,
        f"scans must list 1 to {MAX_SCANS} measurements, got {len(scans)}.",
    )
    require(
        bool(len(x)) != bool(len(y_clean)) and len(x) + len(y_clean) in (1, len(scans)),
        f"Give either x or y_clean, once or for each of the {len(scans)} scans; got {len(x)} x and "
        f"{len(y_clean)} y_clean.",
    )
    simulator = None if isinstance(problem, Description) else resolve_problem(problem, settings)
    description = simulator.description if simulator else problem
    assert isinstance(description, Description)
    errors = errors or description.model_errors or _list_default_errors(description)
    description = replace(description, model_errors=tuple(errors))
    parsed_options = parse_options(options, description)
    batches = [
        description.to_batch(
            preprocess_measurement(scan, description, parsed_options).values
        ).values
        for scan in scans
    ]
    require(max(map(len, batches)) == 1, "Each of scans must be one measurement, and not a batch.")
    measured = np.concatenate(batches)
    if len(x):
        require(simulator, "A Description has no solver: give y_clean in place of x.")
        assert simulator
        predict = get_predictor(simulator, {})
        specimens = _load_reference_arrays(x, description.x, "x", len(scans))
        with translate_user_errors("Predicting y", SolveError):
            predicted = np.array([*map(predict, specimens, measured, strict=True)])
    else:
        predicted = _load_reference_arrays(y_clean, description.y, "y_clean", len(scans))
    require(
        np.nan_to_num(measured - predicted).any(),
        "The scans equal their predictions, so they show neither noise nor model error.",
    )
    from insonify_sims.baselines.variance_components import fit_error_sizes

    sizes, noise_std = fit_error_sizes(description, measured, predicted)
    fitted = []
    for error, (low, best, high) in zip(errors, sizes, strict=True):
        require(
            best <= error.max_size,
            f"The scans differ from their predictions by a {error.kind} error of {best:.3g}: check "
            "their unit, their sign and their order.",
        )
        low, high = (float(f"{min(size, error.max_size):.2g}") for size in (low, high))
        fitted.append(replace(error, size=(low, high)))
    return ErrorFit(tuple(fitted), tuple(sizes[:, 1].tolist()), noise_std)


def _load_reference_arrays(
    sources: Sequence[Measurement], quantity: Quantity, name: str, count: int
) -> Array:
    arrays = [load_source(source, ArraySpec(quantity, name)).values for source in sources]
    for values in arrays:
        require(
            values.shape == quantity.shape
            and values.dtype.kind in "biufc"
            and np.isfinite(values).all(),
            f"Each {name} must be finite numbers of shape {quantity.shape}, got {values.shape}.",
        )
    return np.broadcast_to(arrays, (count, *quantity.shape))


def _list_default_errors(description: Description) -> list[ModelError]:
    y = description.y
    lengths = tuple(SMOOTH_LENGTH_FRACTION * size for size in y.grid)
    if y.wrapped:
        return [ModelError("phase", 1), ModelError("phase", 1, length=lengths)]
    errors = [ModelError("gain", 1), *[ModelError("phase", 1)] * y.is_complex]
    if not y.grid:
        return [*errors, ModelError("gain", 1, per="channel")]
    return errors + [
        ModelError("offset", 1, length=length, relative=True) for length in ((), lengths)
    ]
