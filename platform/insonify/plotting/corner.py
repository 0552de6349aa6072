"""The figure of named scalars: a corner plot."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from insonify.core.numbers import format_to_resolution
from insonify.plotting.axes import (
    FigureRow,
    create_figure,
    describe_omitted_parts,
    escape_label,
    select_part,
)
from insonify_sims.problem import Quantity

if TYPE_CHECKING:
    from insonify.plotting.plotter import Plotter

MAX_SCALARS = 8
MAX_SCATTER_POINTS = 3000


def plot_corner(plotter: Plotter, rows: Sequence[FigureRow], on_screen: bool) -> Figure:
    """Plot only the first row: marginals on the diagonal, pairs below it, and y above it."""
    x = plotter.description.x
    row = rows[0]
    labels = [escape_label(part) for part in x.parts[:MAX_SCALARS]]
    scalar_count = len(labels)
    column_count = max(scalar_count, 2)
    size = (2.3 * column_count + 0.6, 2.3 * scalar_count + 0.6)
    figure = create_figure(size, on_screen, layout="constrained")
    grid = figure.add_gridspec(scalar_count, column_count)
    diagonal_axes: dict[int, Axes] = {}
    for i, j in np.transpose(np.tril_indices(scalar_count)).tolist():
        ax = figure.add_subplot(grid[i, j], sharex=diagonal_axes.get(j))
        if i == j:
            diagonal_axes[j] = ax
            _draw_marginal(ax, x, i, row)
        else:
            _draw_pair(ax, x, [j, i], row)
        has_x_label = i == scalar_count - 1
        has_y_label = j == 0 and i > 0
        ax.tick_params(labelsize=8, labelbottom=has_x_label, labelleft=has_y_label)
        ax.locator_params("x", nbins=4)
        # The padding leaves room for a common factor of the ticks.
        ax.set_xlabel(labels[j] if has_x_label else "", labelpad=14)
        ax.set_ylabel(labels[i] if has_y_label else "")
    if row.y is not None:
        span = column_count // 2
        ax = figure.add_subplot(grid[:span, column_count - span :])
        plotter.draw_measurement(ax, row.y)
        ax.set_title(escape_label(f"measurement {row.label}".strip()), fontsize=10)
    if caption := describe_omitted_parts(x, scalar_count):
        figure.suptitle(caption, fontsize=16)
    return figure


def _draw_pair(ax: Axes, x: Quantity, part_indices: list[int], row: FigureRow) -> None:
    """`part_indices` are those of the horizontal and the vertical axis."""
    if row.samples is None:
        for estimate in row.estimates.values():
            ax.plot(*x.as_parts(estimate.mean)[part_indices], "o")
    else:
        points = x.as_parts(row.samples[:MAX_SCATTER_POINTS])[:, part_indices]
        ax.plot(*points.T, ".", ms=2.5, alpha=min(0.8, 12 / len(points) ** 0.5))
    if row.truth is not None:
        ax.plot(*x.as_parts(row.truth)[part_indices], "k+", ms=12)


def _draw_marginal(ax: Axes, x: Quantity, part_index: int, row: FigureRow) -> None:
    for index, (name, estimate) in enumerate(row.estimates.items()):
        mean, std = select_part(estimate, x, part_index)
        if index == 0:
            title = (
                f"{mean:.4g}" if std is None else f"{format_to_resolution(mean, std)} ± {std:.2g}"
            )
            ax.set_title(title, fontsize=10)
        if index == 0 and row.samples is not None:
            values = x.as_parts(row.samples)[:, part_index].astype(float)
            bin_count = min(40, round(2 * len(values) ** 0.4))
            ax.hist(values, bin_count, density=True, alpha=0.7)
        elif std:
            z = np.linspace(-3.5, 3.5, 71)
            density = np.exp(-(z**2) / 2) / (std * np.sqrt(2 * np.pi))
            ax.plot(mean + std * z, density, f"C{index}", label=escape_label(name))
        else:
            ax.axvline(float(mean), color=f"C{index}", label=escape_label(name))
    if row.truth is not None:
        ax.axvline(x.as_parts(row.truth)[part_index], color="k", ls="--", lw=1, label="truth")
    _, legend_labels = ax.get_legend_handles_labels()
    if part_index == 0 and legend_labels:
        ax.legend(fontsize=7)
    ax.set_yticks([])
