"""The figure of a posterior predictive check."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from insonify.plotting.axes import MAX_ROWS, escape_label
from insonify.plotting.plotter import Plotter
from insonify_sims.problem import Array, Quantity

TITLES = ("measurement", "solved from a sample", "residual", "noise alone", "in noise deviations")
DIVERGING_COLORMAP = "RdBu_r"


def plot_residuals(plotter: Plotter, batch: Array, predictions: Array, noise: Array) -> Figure:
    """Plot a row per measurement. The three arrays are indexed [measurement, *y.shape].

    If the model fits, the residual resembles the noise.
    """
    quantity = plotter.description.y
    row_count = min(len(batch), MAX_ROWS)
    figure = Figure((15, 2.7 * row_count + 0.3), layout="constrained")
    grid = figure.subplots(row_count, len(TITLES), squeeze=False)
    for axes, y, prediction, noise_draw in zip(grid, batch, predictions, noise, strict=False):
        residual = quantity.subtract(y, prediction)
        _draw_pair(figure, axes[:2], plotter, (y, prediction), is_centered=False)
        _draw_pair(figure, axes[2:4], plotter, (residual, noise_draw), is_centered=True)
        _draw_histograms(axes[4], quantity, residual, noise_draw)
    for ax, title in zip(grid[0], TITLES, strict=True):
        ax.set_title(title, fontsize=10)
    return figure


def _draw_pair(
    figure: Figure, axes: Array, plotter: Plotter, fields: Sequence[Array], *, is_centered: bool
) -> None:
    """Draw two arrays of y's shape on one scale. With `is_centered`, colors diverge from zero."""
    if not plotter.draws_image:
        axes[1].sharey(axes[0])
        for ax, field in zip(axes, fields, strict=True):
            plotter.draw_measurement(ax, field)
        return
    quantity = plotter.description.y
    images = np.array([plotter.to_images(field)[-1] for field in fields])
    if is_centered:
        colormap = DIVERGING_COLORMAP
        vmax = np.nanquantile(np.abs(images), 0.99)
        vmin = -vmax
    else:
        colormap = plotter.colormap
        vmax = np.nanmax(images)
        vmin = np.nanmin(images)
    for ax, image in zip(axes, images, strict=True):
        mappable = ax.imshow(
            image, colormap, vmin=vmin, vmax=vmax, extent=quantity.extent, aspect="auto"
        )
    figure.colorbar(mappable, ax=axes[1], label=escape_label(quantity.parts[-1]))


def _draw_histograms(ax: Axes, quantity: Quantity, residual: Array, noise: Array) -> None:
    """Draw both in units of the noise's RMS: for each part of a field, or over all scalars."""
    group_count = len(quantity.parts) if quantity.grid else 1
    parts = quantity.as_parts(np.stack([residual, noise])).astype(float)
    scores = np.ma.masked_invalid(parts.reshape(2, group_count, -1))
    scores /= np.sqrt((scores[1] ** 2).mean(axis=1, keepdims=True))
    residual_scores = scores[0].compressed()
    noise_scores = scores[1].compressed()
    limit = max(4, float(np.abs(scores).max()))
    bins_per_side = round(min(25, len(residual_scores) ** 0.5))
    edges = np.linspace(-limit, limit, 2 * bins_per_side + 2).tolist()
    ax.hist(noise_scores, edges, color="0.8", label="noise")
    ax.hist(residual_scores, edges, histtype="step", lw=1.5, label="residual")
    ax.legend(fontsize=8)
