"""The figure of a model's calibration."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure, SubFigure

from insonify_sims.problem import Array
from insonify_training.metrics.calibration import CalibrationReport, compute_coverage
from insonify_training.metrics.checks import Defect

RANK_BIN_COUNT = 10
MAX_HISTOGRAMS = 8


def plot_calibration(report: CalibrationReport) -> Figure:
    """Plot coverage, TARP and the joint test, ideally diagonal, and the ranks, ideally flat."""
    figure = Figure((11, 6.4), layout="constrained")
    grid = figure.add_gridspec(2, height_ratios=[3, 2])
    histograms = dict(list(report.histograms.items())[:MAX_HISTOGRAMS])
    _draw_coverage(figure.add_subfigure(grid[0]), histograms, report)
    _draw_rank_histograms(figure.add_subfigure(grid[1]), histograms)
    return figure


def _draw_coverage(
    subfigure: SubFigure, histograms: Mapping[str, Array], report: CalibrationReport
) -> None:
    interval_ax, tarp_ax, joint_ax = subfigure.subplots(1, 3)
    levels = np.linspace(0, 1, 101)
    for name, histogram in histograms.items():
        interval_ax.plot(levels, compute_coverage(histogram, levels), label=name.replace("_", " "))
    case_count = len(report.tarp)
    tarp_ax.plot(levels, np.searchsorted(report.tarp, levels) / case_count, label="all of x")
    for defect, (ranks,) in report.classifiers.items():
        label = "with y" if defect is Defect.DEPENDENCE else "with the samples"
        joint_ax.plot(levels, np.searchsorted(ranks, levels) / len(ranks), label=label)
    for ax, title, count in (
        (interval_ax, "Central intervals", case_count),
        (tarp_ax, "TARP", case_count),
        (joint_ax, "Classifiers of true pairs", len(report.classifiers[Defect.SHAPE].ranks)),
    ):
        margin = 2 * np.sqrt(levels * (1 - levels) / count)
        ax.fill_between(levels, levels - margin, levels + margin, color="0.88", label="chance")
        ax.plot(levels, levels, "k:", linewidth=1)
        ax.set(title=title, xlabel="promised coverage", ylabel="coverage", xlim=(0, 1), ylim=(0, 1))
        ax.legend(fontsize=8, loc="upper left", framealpha=0.5)


def _draw_rank_histograms(subfigure: SubFigure, histograms: Mapping[str, Array]) -> None:
    axes = subfigure.subplots(1, len(histograms), sharey=True, squeeze=False)[0]
    for ax, (name, histogram) in zip(axes, histograms.items(), strict=True):
        counts = histogram.reshape(RANK_BIN_COUNT, -1).sum(axis=1)
        density = counts * RANK_BIN_COUNT / histogram.sum()
        ax.stairs(density, np.linspace(0, 1, RANK_BIN_COUNT + 1), fill=True)
        ax.axhline(1, color="k", linestyle=":", linewidth=1)
        ax.set(title=name.replace("_", " "), xlabel="rank of the truth", xlim=(0, 1))
    axes[0].set_ylabel("density")
