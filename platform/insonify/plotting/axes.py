"""Helpers that the figures of images, profiles and scalars share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from insonify_sims.problem import Array, Estimate, Quantity

MAX_ROWS = 6
MAX_PARTS = 6
MAX_PLOTTED_SAMPLES = 3


@dataclass(frozen=True, kw_only=True)
class FigureRow:
    """The data that a figure shows for one measurement."""

    label: str
    estimates: Mapping[str, Estimate]
    """By legend label. If there are `samples`, the first entry summarizes them."""
    y: Array | None = None
    truth: Array | None = None
    samples: Array | None = None
    """Indexed [sample, *x.shape]."""
    summary: str = ""
    """The derived outputs as text, for a row without `samples` to compute them from."""
    shows_labels: bool = False
    """Whether an estimate holds the most probable phase, and the probability of any other."""


def create_figure(
    size: tuple[float, float],
    on_screen: bool = False,
    *,
    layout: Literal["constrained"] | None = None,
) -> Figure:
    """Create a figure of `size` inches. Only one that is `on_screen` is registered with pyplot."""
    if not on_screen:
        return Figure(size, layout=layout)
    from matplotlib import pyplot

    return pyplot.figure(figsize=size, layout=layout)


def escape_label(label: object) -> str:
    """Escape dollar signs, between which Matplotlib would parse a formula."""
    return str(label).replace("$", r"\$")


def describe_omitted_parts(x: Quantity, shown_count: int) -> str:
    """Return the caption of a figure that shows only the first parts of x, or else ""."""
    if shown_count >= len(x.parts):
        return ""
    if x.is_complex:
        noun = "parts"
    elif x.grid:
        noun = "channels"
    else:
        noun = "scalars"
    return f"The first {shown_count} of {len(x.parts)} {noun} are shown."


def get_axis_label(quantity: Quantity) -> str:
    if quantity.extent:
        return escape_label(quantity.length_unit)
    return "pixel" if len(quantity.grid) == 2 else "index"


def set_log_x_axis(ax: Axes) -> None:
    """Label the ticks with plain numbers, which render faster than powers of ten."""
    ax.set_xscale("log")
    ax.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    ax.xaxis.set_major_formatter("{x:g}")


def set_row_title(ax: Axes, row: FigureRow) -> None:
    default_title = "" if row.y is None else "measurement"
    ax.set_title(escape_label(row.label or default_title), fontsize=10)


def get_positions(quantity: Quantity) -> Array:
    """Return the coordinates of a 1-D quantity's values, or their indices without an extent."""
    return quantity.pixel_centres()[0] if quantity.extent else np.arange(quantity.shape[-1])


def select_part(estimate: Estimate, x: Quantity, part_index: int) -> Estimate:
    """Return the estimate of one of `x.parts`. A complex value's parts split its variance."""
    mean = x.as_parts(estimate.mean)[part_index]
    if estimate.std is None:
        return Estimate(mean)
    std = estimate.std * (1 + 1j) / np.sqrt(2) if x.is_complex else estimate.std
    return Estimate(mean, x.as_parts(std)[part_index])
