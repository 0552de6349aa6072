"""`invert`: estimating x with one of a problem's classical methods."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack, cast

import numpy as np

from insonify.core.config import Settings, require_known
from insonify.core.paths import PathLike
from insonify.core.progress import show_progress
from insonify.core.result_warnings import emit_warning
from insonify.io.measurement_sources import Measurement
from insonify.io.option_records import OptionRecord
from insonify.io.result_files import get_quantity_metadata, prepare_output_path, write_results
from insonify.modalities.base import InversionTask, ModalityHandler
from insonify.modalities.derived_outputs import DerivedOutputs
from insonify.modalities.option_parsing import parse_options, require_known_options
from insonify.modalities.options import COVARIATE_OPTIONS, OptionArguments
from insonify.modalities.preprocessing import record_preprocessing
from insonify.modalities.registry import get_handler
from insonify.simulation.catalog import ProblemLike, resolve_problem
from insonify_sims.problem import (
    Array,
    Description,
    Estimate,
    InputError,
    Quantity,
    VoidFraction,
    require,
    translate_user_errors,
)


@dataclass(frozen=True)
class Inversion:
    """The result of `invert`. For a batch of measurements, every array has a leading axis."""

    mean: Array
    """The estimate, in x's shape and unit."""
    std: Array | None
    """Its standard deviation, if the method provides one."""
    note: str
    """What the reader and the preprocessing chose, dropped or converted."""
    warning: str
    """Why the estimate may be misleading, or ""."""
    options: OptionRecord
    """The preprocessing options that were applied."""
    derived: DerivedOutputs = field(repr=False)
    """The outputs that the modality computes from the estimate. Most modalities have none."""

    @property
    def void_fraction(self) -> VoidFraction | None:
        """The derived output of that name, or None if the modality has none."""
        return cast("VoidFraction | None", self.derived.objects.get("void_fraction"))

    def get_metadata(self) -> dict[str, object]:
        """Collect what a result file and `--json` report in addition to the estimate.

        Returns:
            `options` and `note`. If there is a warning or a derived output, also `warning` and
            the derived outputs' arrays.
        """
        metadata: dict[str, object] = {"options": self.options, "note": self.note}
        if self.warning or self.derived.arrays:
            metadata |= {"warning": self.warning, **self.derived.arrays}
        return metadata


def invert(
    problem: ProblemLike,
    measurement: Measurement,
    *,
    method: str,
    out: PathLike | None = None,
    settings: Settings = None,
    warn: bool = True,
    **options: Unpack[OptionArguments],
) -> Inversion:
    """Estimate x with a classical method, which needs no trained model.

    Args:
        problem: A built-in problem's name, a problem's file, or a `Problem`.
        measurement: An array, or a file as `PATH` or `PATH:VARIABLE`. It has y's shape and unit
            unless `options` say otherwise, with a leading axis for a batch and NaN where missing.
        method: One of the problem's methods, as `problems()` lists them.
        out: A .npz, .mat, .h5, .hdf5 or .csv file to write, with a .png figure beside it.
        settings: The problem's settings that differ from its defaults.
        warn: Whether to issue the result's `warning` as a `PosteriorWarning`.
        **options: Preprocessing options, such as `scale`, `pixel`, `mask` or `reference`.

    Returns:
        The estimate, with its standard deviation if the method provides one.

    Raises:
        InputError: If an argument or the measurement is invalid, or the method fails.
    """
    require_known_options(options, ("method", "out", "settings"))
    for name in COVARIATE_OPTIONS:
        require(options.get(name) is None, f"{name} is for sample, and does not apply to invert.")
    resolved_problem = resolve_problem(problem, settings)
    require_known(method, resolved_problem.inversions, "method")
    handler = get_handler(resolved_problem.description)
    parsed_options = parse_options(options, handler.description)
    path = None
    if out is not None:
        path = prepare_output_path(out, measurement, parsed_options.mask, parsed_options.before)

    task = handler.prepare_inversion(resolved_problem, method, measurement, parsed_options)
    preprocessed = record_preprocessing(task.measurement, measurement, parsed_options)
    batch, is_batched = task.description.to_batch(preprocessed.values)
    estimates = _solve_batches(task, batch, method)
    task_handler = get_handler(task.description)
    warning = task_handler.diagnose_estimates(estimates.mean, batch)

    description = task.description
    if (reference := parsed_options.reference) is not None:
        estimates = _to_absolute_estimates(handler, estimates, reference)
        description = task_handler.get_absolute_description(reference)
        handler = get_handler(handler.get_absolute_description(reference))
    index = slice(None) if is_batched else 0
    result = Inversion(
        mean=estimates.mean[index],
        std=None if estimates.std is None else estimates.std[index],
        note=preprocessed.note,
        warning=warning,
        options=preprocessed.options,
        derived=handler.compute_derived_outputs(estimates.mean[:, None][index], batch[index]),
    )
    if path:
        _save_result(path, result, description.x)
        _save_figure(path.with_suffix(".png"), handler, description, batch, estimates, method)
    if warn:
        emit_warning(warning)
    return result


def _solve_batches(task: InversionTask, batch: Array, method: str) -> Estimate:
    estimates = []
    with show_progress("Inverting", len(batch)) as update_progress:
        for start in range(0, len(batch), task.batch_size):
            chunk = batch[start : start + task.batch_size]
            with translate_user_errors(f"The method {method}", InputError):
                estimates.append(task.solve(chunk))
            update_progress(advance=len(chunk))
    means = np.concatenate([estimate.mean for estimate in estimates])
    stds = [estimate.std for estimate in estimates if estimate.std is not None]
    return Estimate(means, np.concatenate(stds) if stds else None)


def _to_absolute_estimates(
    handler: ModalityHandler, estimates: Estimate, reference: float
) -> Estimate:
    """Apply `reference`, and propagate the standard deviation to first order."""
    means = handler.to_absolute(estimates.mean, reference)
    if estimates.std is None:
        return Estimate(means)
    return Estimate(means, math.log(10) * means * estimates.std)


def _save_result(path: Path, result: Inversion, x: Quantity) -> None:
    fields = {"mean": result.mean, "std": result.std}
    write_results(path, {**fields, **get_quantity_metadata(x), **result.get_metadata()}, x, fields)


def _save_figure(
    path: Path,
    handler: ModalityHandler,
    description: Description,
    batch: Array,
    estimates: Estimate,
    method: str,
) -> None:
    """`description` describes `batch`; `handler` is the problem's, as for the result's outputs."""
    from insonify.modalities.figures import plot_estimates
    from insonify.plotting.axes import MAX_ROWS

    summaries = [
        handler.compute_derived_outputs(mean[None], y).summary
        for mean, y in zip(estimates.mean[:MAX_ROWS], batch, strict=False)
    ]
    plot_estimates(description, batch, estimates, method, summaries).savefig(path)
