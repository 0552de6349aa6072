"""Figures of posteriors and estimates, drawn by the plotter of the description's modality."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib.figure import Figure

from insonify.modalities.phases import compute_phase_probabilities, find_most_probable
from insonify.modalities.registry import get_handler
from insonify.plotting.axes import MAX_PLOTTED_SAMPLES, MAX_ROWS, FigureRow
from insonify_sims.problem import Array, Description, Estimate


class EvaluatedCase(NamedTuple):
    """A test case with a model's posterior."""

    label: str
    x: Array
    y: Array
    samples: Array
    posterior: Estimate
    reference: Estimate | None
    """The exact posterior, if the problem has one."""


def plot_posterior(
    description: Description,
    y: Array,
    samples: Array,
    truth: Array | None = None,
    on_screen: bool = False,
) -> Figure:
    """Plot a row per measurement in `y`, up to `MAX_ROWS`."""
    x = description.x
    batch = y.reshape(-1, *description.y.shape)
    batch_samples = samples.reshape(len(batch), -1, *x.shape)
    # An image has a panel per sample; the other layouts compute quantiles from all samples.
    sample_limit = MAX_PLOTTED_SAMPLES if len(x.grid) == 2 else None
    rows = []
    for index, label in enumerate(_get_row_labels(len(batch))):
        row_samples = batch_samples[index]
        if x.has_labels:
            probabilities = compute_phase_probabilities(row_samples, x)
            estimate = Estimate(find_most_probable(probabilities, x), 1 - probabilities.max(axis=0))
        else:
            estimate = Estimate(row_samples.mean(axis=0), row_samples.std(axis=0))
        rows.append(
            FigureRow(
                label=label,
                y=batch[index],
                truth=truth,
                samples=row_samples[:sample_limit],
                estimates={"posterior": estimate},
                shows_labels=x.has_labels,
            )
        )
    return _plot_rows(description, rows, on_screen)


def plot_estimates(
    description: Description,
    batch: Array,
    estimates: Estimate,
    method: str,
    summaries: Sequence[str],
) -> Figure:
    """Plot a row per measurement, up to `MAX_ROWS`, each with its derived outputs' summary."""
    rows = []
    for index, label in enumerate(_get_row_labels(len(batch))):
        std = None if estimates.std is None else estimates.std[index]
        row_estimates = {method: Estimate(estimates.mean[index], std)}
        rows.append(
            FigureRow(
                label=label, y=batch[index], estimates=row_estimates, summary=summaries[index]
            )
        )
    return _plot_rows(description, rows)


def plot_evaluated_cases(
    description: Description, cases: Sequence[EvaluatedCase], method: str
) -> Figure:
    """Plot a row per case. `method` labels the exact posteriors."""
    rows = []
    for case in cases:
        estimates = {"model": case.posterior}
        if case.reference:
            estimates[method] = case.reference
        rows.append(
            FigureRow(
                label=case.label, y=case.y, truth=case.x, samples=case.samples, estimates=estimates
            )
        )
    return _plot_rows(description, rows)


def plot_model_comparison(
    description: Description, models: Mapping[str, Sequence[EvaluatedCase]]
) -> Figure:
    """Plot a row per case: its truth, then each model's mean, then each model's std."""
    rows = []
    for cases in zip(*models.values(), strict=True):
        estimates = {name: case.posterior for name, case in zip(models, cases, strict=True)}
        rows.append(FigureRow(label=cases[0].label, truth=cases[0].x, estimates=estimates))
    return _plot_rows(description, rows)


def _get_row_labels(batch_size: int) -> list[str]:
    if batch_size == 1:
        return [""]
    return [f"{index + 1} of {batch_size}" for index in range(min(batch_size, MAX_ROWS))]


def _plot_rows(
    description: Description, rows: Sequence[FigureRow], on_screen: bool = False
) -> Figure:
    return get_handler(description).create_plotter().plot_rows(rows, on_screen)
