"""`Plotter`: the parts of a figure that depend on the kind of measurement."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from insonify.plotting.axes import FigureRow, escape_label, get_axis_label, get_positions
from insonify.plotting.corner import plot_corner
from insonify.plotting.images import plot_images
from insonify.plotting.profiles import plot_profiles
from insonify_sims.problem import Array, Description, Part

MAX_LEGEND_ENTRIES = 8
MAX_MARKED_POINTS = 64


class Plotter:
    """Draws a y that is an image, a line or a few scalars. A modality may subclass it.

    Args:
        description: The problem whose x and y are drawn.
    """

    colormap: ClassVar[str] = "cividis"
    """For images of y."""
    missing_color: ClassVar[str | None] = None
    """For the NaN pixels of y. None leaves them white."""
    image_title: ClassVar[str] = "measurement"
    index_labels: ClassVar[tuple[str, str] | None] = None
    """The labels of the row and column axes, if the image of y is a table and not a spatial map."""

    def __init__(self, description: Description) -> None:
        self.description = description

    @property
    def draws_image(self) -> bool:
        """Whether y is drawn as an image."""
        return len(self.description.y.grid) == 2

    @property
    def image_parts(self) -> list[Part]:
        """The name and unit of each image that `to_images` returns."""
        return self.description.y.parts

    def to_images(self, y: Array) -> Array:
        """Return one measurement as real images, indexed [part, row, column]."""
        return self.description.y.as_parts(y)

    def plot_rows(self, rows: Sequence[FigureRow], on_screen: bool = False) -> Figure:
        """Return the figure of posteriors or estimates, in the layout for x's number of axes."""
        plot = (plot_corner, plot_profiles, plot_images)[len(self.description.x.grid)]
        return plot(self, rows, on_screen)

    def draw_measurement(self, ax: Axes, y: Array) -> None:
        """Draw one measurement on `ax`."""
        quantity = self.description.y
        ax.tick_params(labelsize=8)
        if self.draws_image:
            self._draw_first_image(ax, y)
        elif quantity.grid:
            self._draw_lines(ax, y)
        else:
            ax.plot([escape_label(part) for part in quantity.parts], quantity.as_parts(y), "o")

    def _draw_first_image(self, ax: Axes, y: Array) -> None:
        extent = self.description.y.extent
        ax.imshow(self.to_images(y)[0], self.colormap, extent=extent, aspect="auto")  # type: ignore[arg-type]
        parts = self.image_parts
        if len(parts) > 1:
            label = f"{parts[0].name} (1 of {len(parts)})"
            ax.set_xlabel(escape_label(label), fontsize=9, labelpad=1)

    def _draw_lines(self, ax: Axes, y: Array) -> None:
        quantity = self.description.y
        positions = get_positions(quantity)
        marker = "." if len(positions) <= MAX_MARKED_POINTS else ""
        # Lines with different units can share an axis only if each is normalized.
        has_mixed_units = len(set(quantity.units)) > 1
        for values, part in zip(quantity.as_parts(y), quantity.parts, strict=True):
            scale = np.nanmax(np.abs(values), initial=1e-30) if has_mixed_units else 1
            ax.plot(positions, values / scale, marker=marker, lw=0.8, label=escape_label(part))
        ax.set_xlabel(get_axis_label(quantity), fontsize=9, labelpad=1)
        y_label = "share of the largest" if has_mixed_units else escape_label(quantity.units[0])
        ax.set_ylabel(y_label, fontsize=9)
        if 1 < len(quantity.parts) <= MAX_LEGEND_ENTRIES:
            ax.legend(fontsize=6)
