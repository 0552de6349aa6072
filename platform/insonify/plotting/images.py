"""The figure of a 2-D x: a block of panels for each of its parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.image import AxesImage
from matplotlib.ticker import LogLocator

from insonify.plotting.axes import (
    MAX_PARTS,
    MAX_ROWS,
    FigureRow,
    create_figure,
    describe_omitted_parts,
    escape_label,
    get_axis_label,
)
from insonify_sims.problem import Array, Part, Quantity

if TYPE_CHECKING:
    from insonify.plotting.plotter import Plotter

PANEL_INCHES = 2.1
CAPTION_INCHES = 0.4
MAX_ASPECT_RATIO = 3

type PanelGroup = Literal["y", "x", "std"]


class Panel(NamedTuple):
    title: str
    image: Array
    group: PanelGroup
    """The panels of a group share a color bar."""


@dataclass(frozen=True)
class _GroupStyle:
    quantity: Quantity
    colorbar_label: Part
    colormap: str
    is_logarithmic: bool = False
    is_std: bool = False
    missing_color: str | None = None
    index_labels: tuple[str, str] | None = None


def plot_images(plotter: Plotter, rows: Sequence[FigureRow], on_screen: bool) -> Figure:
    """Plot each row's measurement, truth, samples, means and standard deviations."""
    x = plotter.description.x
    part_count = min(len(x.parts), MAX_PARTS)
    rows = rows[: max(1, MAX_ROWS // part_count)]
    column_count = len(_build_panels(plotter, rows[0], 0))
    width = PANEL_INCHES * column_count + 1.4
    block_height = PANEL_INCHES * len(rows) + 1.65
    heights = [block_height] * part_count
    caption = describe_omitted_parts(x, part_count)
    if caption:
        heights.insert(0, CAPTION_INCHES)
    figure = create_figure((width, sum(heights)), on_screen)
    subfigures = list(figure.subfigures(len(heights), squeeze=False, height_ratios=heights).flat)
    if caption:
        subfigures.pop(0).suptitle(caption, y=0.5, va="center")
    for part_index, subfigure in enumerate(subfigures):
        _draw_block(subfigure, (width, block_height), plotter, part_index, rows)
    return figure


def _build_panels(plotter: Plotter, row: FigureRow, part_index: int) -> list[Panel]:
    x = plotter.description.x
    panels = []
    if row.y is not None:
        images = plotter.to_images(row.y) if plotter.draws_image else [row.y]
        panels.append(Panel(plotter.image_title, images[part_index % len(images)], "y"))
    fields = {} if row.truth is None else {"truth": row.truth}
    if row.samples is not None:
        for number, sample in enumerate(row.samples, 1):
            fields[f"sample {number}" if len(row.samples) > 1 else "one sample"] = sample
    # The real and imaginary parts of a channel have one standard deviation.
    channel_index = part_index // 2 if x.is_complex else part_index
    std_panels = []
    titles = ("most probable", "uncertainty") if row.shows_labels else ("mean", "deviation")
    for name, (mean, std) in row.estimates.items():
        if std is None:
            fields[name] = mean
            continue
        fields[f"{name}\n{titles[0]}"] = mean
        std_image = std.reshape(-1, *x.grid)[channel_index]
        std_panels.append(Panel(f"{name}\n{titles[1]}", std_image, "std"))
    panels += [Panel(title, x.as_parts(field)[part_index], "x") for title, field in fields.items()]
    return panels + std_panels


def _get_group_styles(
    plotter: Plotter, part_index: int, shows_labels: bool
) -> dict[PanelGroup, _GroupStyle]:
    x = plotter.description.x
    x_part = x.parts[part_index]
    std_part = Part("P(another phase)", "") if shows_labels else Part("deviation", x_part.unit)
    y_parts = plotter.image_parts
    return {
        "y": _GroupStyle(
            plotter.description.y,
            y_parts[part_index % len(y_parts)],
            plotter.colormap,
            missing_color=plotter.missing_color,
            index_labels=plotter.index_labels,
        ),
        "x": _GroupStyle(x, x_part, "viridis", is_logarithmic=x.log_scale),
        "std": _GroupStyle(x, std_part, "magma", is_std=True),
    }


def _draw_block(
    subfigure: SubFigure,
    size: tuple[float, float],
    plotter: Plotter,
    part_index: int,
    rows: Sequence[FigureRow],
) -> None:
    width, height = size
    panel_rows = [_build_panels(plotter, row, part_index) for row in rows]
    # Fixed margins, in inches: a layout engine would take longer than the sampling.
    layout = {
        "left": 0.8 / width,
        "right": 1 - 0.7 / width,
        "top": 1 - 0.5 / height,
        "bottom": 1.15 / height,
        "wspace": 0.1,
        "hspace": 0.1,
    }
    axes = subfigure.subplots(len(rows), len(panel_rows[0]), squeeze=False, gridspec_kw=layout)
    for ax, panel in zip(axes[0], panel_rows[0], strict=True):
        ax.set_title(escape_label(panel.title), fontsize=10)
    panel_groups = np.array([panel.group for panel in panel_rows[0]])
    for group, style in _get_group_styles(plotter, part_index, rows[0].shows_labels).items():
        columns = np.flatnonzero(panel_groups == group)
        if not len(columns):
            continue
        images = np.array([[panels[column].image for column in columns] for panels in panel_rows])
        if group == "y" and not plotter.draws_image:
            _draw_measurement_column(axes[:, 0], images[:, 0], plotter)
        else:
            mappable = _draw_images(axes[:, columns], images, style)
            _add_colorbar(subfigure, size, axes[-1, columns], mappable, style)
    for ax, row in zip(axes[:, 0], rows, strict=True):
        ax.set_ylabel(f"{escape_label(row.label)}\n{ax.get_ylabel()}".strip(), fontsize=9)


def _draw_measurement_column(axes: Array, measurements: Array, plotter: Plotter) -> None:
    for row_index, (ax, y) in enumerate(zip(axes, measurements, strict=True)):
        plotter.draw_measurement(ax, y)
        ax.set_box_aspect(1)
        ax.label_outer()
        legend = ax.get_legend()
        if legend and row_index > 0:
            legend.remove()


def _draw_images(axes: Array, images: Array, style: _GroupStyle) -> AxesImage:
    """Draw `images` with one color scale. Both arrays are indexed [figure row, figure column]."""
    vmin = np.nanmin(images, initial=np.inf)
    vmax = np.nanmax(images, initial=-np.inf)
    if style.is_std:
        vmin = 0
        vmax = max(vmax, 1e-30)
    extent = style.quantity.extent
    left, right, bottom, top = extent or (0, images.shape[3], 0, images.shape[2])
    is_elongated = not 1 / MAX_ASPECT_RATIO <= (right - left) / (top - bottom) <= MAX_ASPECT_RATIO
    is_stretched = is_elongated or style.index_labels is not None
    for (row_index, column_index), ax in np.ndenumerate(axes):
        mappable = ax.imshow(
            images[row_index, column_index],
            style.colormap,
            "log" if style.is_logarithmic else None,
            vmin=vmin,
            vmax=vmax,
            extent=extent,
            interpolation="nearest",
            aspect="auto" if is_stretched else "equal",
        )
        if style.missing_color:
            ax.set_facecolor(style.missing_color)
        if is_stretched:
            ax.set_box_aspect(1)
        _label_axes(ax, style, may_label_x=column_index == 0 and not style.is_std)
    return mappable


def _label_axes(ax: Axes, style: _GroupStyle, *, may_label_x: bool) -> None:
    """Keep ticks and labels only on the outer edges of the block."""
    if style.index_labels:
        y_label, x_label = style.index_labels
        ax.locator_params("y", integer=True, min_n_ticks=1)
    else:
        y_label = x_label = get_axis_label(style.quantity)
    ax.tick_params(labelsize=8)
    spec = ax.get_subplotspec()
    assert spec
    if spec.is_first_col() or spec.is_last_col():
        ax.set_ylabel(y_label, fontsize=9)
    else:
        ax.set_yticks([])
    if spec.is_last_col():
        ax.yaxis.set(ticks_position="right", label_position="right")
    if may_label_x and spec.is_last_row():
        ax.set_xlabel(x_label, fontsize=9, labelpad=1)
        # The last tick label would overlap the next panel's first.
        ax.locator_params("x", nbins=4, prune="upper")
    else:
        ax.set_xticks([])


def _add_colorbar(
    subfigure: SubFigure,
    size: tuple[float, float],
    bottom_axes: Array,
    mappable: AxesImage,
    style: _GroupStyle,
) -> None:
    width, height = size
    left = bottom_axes[0].get_position().x0
    right = bottom_axes[-1].get_position().x1
    inset = 0.15 / width
    ax = subfigure.add_axes((left + inset, 0.62 / height, right - left - 2 * inset, 0.13 / height))
    colorbar = subfigure.colorbar(mappable, ax, orientation="horizontal")
    colorbar.set_label(escape_label(style.colorbar_label).replace(" (", "\n(", 1), fontsize=9)
    ax.tick_params(labelsize=8, which="both")
    if style.is_logarithmic:
        ax.xaxis.set(major_formatter="{x:g}", minor_formatter="")
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
    else:
        ax.locator_params(nbins=3 * len(bottom_axes))
