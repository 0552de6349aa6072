"""The figure of a size distribution: the spectrum and its fit, the density, and the gas volume."""

import textwrap
from collections.abc import Sequence
from typing import override

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from insonify.plotting.axes import (
    MAX_PLOTTED_SAMPLES,
    FigureRow,
    create_figure,
    escape_label,
    set_log_x_axis,
    set_row_title,
)
from insonify.plotting.plotter import MAX_MARKED_POINTS, Plotter
from insonify_sims.problem import Array, BubbleCloud, Description

MAX_BAND_SAMPLES = 2000
MAX_FIT_SAMPLES = 200
BAND_QUANTILES = (0.025, 0.5, 0.975)
Z_SCORE_95 = 1.96


class BubbleSpectrumPlotter(Plotter):
    """A band is an array [3, point] with the lower, central and upper curve."""

    def __init__(self, description: Description, cloud: BubbleCloud) -> None:
        super().__init__(description)
        self.cloud = cloud

    @override
    def draw_measurement(self, ax: Axes, y: Array, color: str | None = None) -> None:
        ax.tick_params(labelsize=8)
        marker_size = 6 if np.isfinite(y).sum() <= MAX_MARKED_POINTS else 2
        ax.plot(self.cloud.frequencies, y, ".", ms=marker_size, color=color)
        ax.set(xlabel="frequency (Hz)", ylabel=escape_label(self.description.y.parts[0]))
        set_log_x_axis(ax)

    @override
    def plot_rows(self, rows: Sequence[FigureRow], on_screen: bool = False) -> Figure:
        column_count = 2 if rows[0].y is None else 3
        size = (4.7 * column_count, 2.9 * len(rows) + 0.5)
        figure = create_figure(size, on_screen, layout="constrained")
        grid = figure.subplots(len(rows), column_count, squeeze=False)
        for axes, row in zip(grid, rows, strict=True):
            self._draw_row(axes, row)
        grid[0, -2].legend(fontsize=8)
        return figure

    def _draw_row(self, axes: Array, row: FigureRow) -> None:
        density_ax, volume_ax = axes[-2:]
        volume_per_log_radius = self.cloud.volumes * self.cloud.radii / self.cloud.radius_step
        bands = _compute_bands(row)
        self._draw_distribution(density_ax, row, bands, 1.0)
        self._draw_distribution(volume_ax, row, bands, volume_per_log_radius)
        curves = np.vstack(list(bands.values()))
        central_curve = curves[1]
        if row.truth is not None:
            curves = np.vstack([curves, row.truth])
        if central_curve.any():
            density_at_peak_volume = central_curve[(central_curve * volume_per_log_radius).argmax()]
            density_ax.set(yscale="log", ylim=(density_at_peak_volume / 1000, 2 * curves.max()))
            volume_ax.set_ylim(0, 1.1 * (curves * volume_per_log_radius).max())
        density_ax.set_ylabel(escape_label(self.description.x.parts[0]))
        volume_ax.set_ylabel("void fraction per e-fold of radius")
        set_row_title(axes[0], row)
        if row.y is not None:
            densities = central_curve[None] if row.samples is None else row.samples
            self._draw_fit(axes[0], row.y, densities[:MAX_FIT_SAMPLES])
            summary = row.summary or str(self.cloud.compute_void_fraction(densities))
            volume_ax.set_title(textwrap.fill(summary, 60), fontsize=8)

    def _draw_distribution(
        self, ax: Axes, row: FigureRow, bands: dict[str, Array], weights: Array | float
    ) -> None:
        radii = self.cloud.radii
        for index, (label, band) in enumerate(bands.items()):
            _draw_band(ax, radii, band * weights, f"C{index}", label)
        if row.samples is not None:
            samples = row.samples[:MAX_PLOTTED_SAMPLES] * weights
            ax.plot(radii, samples.T, "C0", lw=0.4, alpha=0.6)
        if row.truth is not None:
            ax.plot(radii, row.truth * weights, "k--", lw=1, label="truth")
        if row.y is not None:
            self._shade_unmeasured_radii(ax, row.y)
        ax.set(xlabel="radius (um)", xlim=self.cloud.radius_range)
        set_log_x_axis(ax)

    def _draw_fit(self, ax: Axes, y: Array, densities: Array) -> None:
        self.draw_measurement(ax, y, color="0.35")
        band = np.quantile(densities @ self.cloud.matrix.T, BAND_QUANTILES, axis=0)
        _draw_band(ax, np.array(self.cloud.frequencies), band, "C0", "fit")

    def _shade_unmeasured_radii(self, ax: Axes, y: Array) -> None:
        frequencies = np.array(self.cloud.frequencies)[~np.isnan(y)]
        is_unmeasured = ~self.cloud.is_resonant_between(frequencies[0], frequencies[-1])
        if is_unmeasured.any():
            ax.fill_between(
                self.cloud.radii,
                0,
                1,
                is_unmeasured.tolist(),
                transform=ax.get_xaxis_transform(),
                color="0.92",
                lw=0,
                zorder=0,
                label="resonance not measured",
            )


def _compute_bands(row: FigureRow) -> dict[str, Array]:
    """Return each estimate's 95% band by its legend label."""
    bands = {}
    for index, (name, (mean, std)) in enumerate(row.estimates.items()):
        if row.samples is not None and index == 0:
            # The median: a few samples with many small bubbles would put the mean above the band.
            samples = row.samples[:MAX_BAND_SAMPLES]
            bands[f"{name}: median and 95%"] = np.quantile(samples, BAND_QUANTILES, axis=0)
        else:
            half_width = 0 if std is None else Z_SCORE_95 * std
            bands[name] = np.stack([mean - half_width, mean, mean + half_width]).clip(0)
    return bands


def _draw_band(ax: Axes, positions: Array, band: Array, color: str, label: str) -> None:
    lower, central, upper = band
    ax.plot(positions, central, color, label=escape_label(label))
    ax.fill_between(positions, lower, upper, color=color, alpha=0.25, lw=0)
