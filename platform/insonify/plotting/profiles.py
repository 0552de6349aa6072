"""The figure of a 1-D x: its mean and a 90% band."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from insonify.plotting.axes import (
    MAX_PARTS,
    MAX_PLOTTED_SAMPLES,
    FigureRow,
    create_figure,
    describe_omitted_parts,
    escape_label,
    get_axis_label,
    get_positions,
    select_part,
    set_row_title,
)
from insonify_sims.problem import Quantity

if TYPE_CHECKING:
    from insonify.plotting.plotter import Plotter

Z_SCORE_90 = 1.645


def plot_profiles(plotter: Plotter, rows: Sequence[FigureRow], on_screen: bool) -> Figure:
    """Plot each row's measurement, if it has one, and then each part of x."""
    x = plotter.description.x
    parts = x.parts[:MAX_PARTS]
    first_x_column = 0 if rows[0].y is None else 1
    size = (3.6 * first_x_column + 5.2 * len(parts), 2.7 * len(rows) + 0.4)
    figure = create_figure(size, on_screen, layout="constrained")
    widths = [2] * first_x_column + [3] * len(parts)
    grid = figure.subplots(len(rows), len(widths), squeeze=False, width_ratios=widths)
    for axes, row in zip(grid, rows, strict=True):
        if row.y is not None:
            plotter.draw_measurement(axes[0], row.y)
        set_row_title(axes[0], row)
        for part_index, ax in enumerate(axes[first_x_column:]):
            _draw_profile(ax, x, part_index, row)
            ax.set(xlabel=get_axis_label(x), ylabel=escape_label(parts[part_index]))
            ax.set_yscale("log" if x.log_scale else "linear")
    grid[0, first_x_column].legend(fontsize=8)
    if caption := describe_omitted_parts(x, len(parts)):
        figure.suptitle(caption)
    return figure


def _draw_profile(ax: Axes, x: Quantity, part_index: int, row: FigureRow) -> None:
    positions = get_positions(x)
    for index, (name, estimate) in enumerate(row.estimates.items()):
        mean, std = select_part(estimate, x, part_index)
        band = None if std is None else (mean - Z_SCORE_90 * std, mean + Z_SCORE_90 * std)
        if row.samples is not None and index == 0:
            samples = x.as_parts(row.samples)[:, part_index]
            band = tuple(np.quantile(samples, [0.05, 0.95], axis=0))
            ax.plot(positions, samples[:MAX_PLOTTED_SAMPLES].T, "C0", lw=0.5, alpha=0.6)
        label = (
            f"{name}: {'most probable' if row.shows_labels else 'mean'} and 90%" if band else name
        )
        ax.plot(positions, mean, f"C{index}", label=escape_label(label))
        if band:
            ax.fill_between(positions, band[0], band[1], color=f"C{index}", alpha=0.2, lw=0)
    if row.truth is not None:
        ax.plot(positions, x.as_parts(row.truth)[part_index], "k--", lw=1, label="truth")
