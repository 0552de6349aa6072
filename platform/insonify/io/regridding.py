"""Resampling a scan on a model's grid.

Interpolation would smooth the noise, and a model that underestimates the noise is overconfident.
So each pixel of the scan is binned into exactly one cell, and a cell without pixels stays missing.
The local slope then extrapolates each cell's mean from its pixels' centroid to its center.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter

from insonify_sims.problem import Array, Quantity, require

WINDOW_WIDTHS = (3, 5, 9)
"""In cells. A slope is fitted in the narrowest window whose pixels are not collinear."""
MIN_POSITION_VARIANCE = 1e-5
MIN_COVERAGE = 0.4
"""As a fraction of a full cell's pixels. A cell with fewer would be far noisier than the others."""
MAX_VALUES = 2**26


def locate_pixels(grid: tuple[int, ...], edges: Array, target: Quantity) -> list[Array]:
    """Return the scan's pixel centers in cells of `target`, for each array axis. Rows run down."""
    assert target.extent
    scan_edges = edges.reshape(-1, 2)
    target_edges = np.reshape(target.extent, (-1, 2))
    positions = []
    for axis, pixel_count in enumerate(grid):
        direction = 1 if axis == len(grid) - 1 else -1
        scan_start, scan_stop = scan_edges[-1 - axis, ::direction]
        start, stop = target_edges[-1 - axis, ::direction]
        offsets = (np.arange(pixel_count) + 0.5) * (scan_stop - scan_start) / pixel_count
        positions.append((scan_start + offsets - start) / (stop - start) * target.grid[axis])
    model_span = f"{_format_edges(target_edges)} {target.length_unit}".rstrip()
    for position, cell_count in zip(positions, target.grid, strict=True):
        require(
            (position[1] - position[0]) * len(position) >= MIN_COVERAGE,
            f"The scan spans {_format_edges(edges)}, less than one cell of the model's "
            f"{model_span}: check the unit of its pixel or extent.",
        )
        require(
            ((position >= 0) & (position < cell_count)).sum() > 1,
            f"The scan spans {_format_edges(edges)}, and has fewer than two pixels within the "
            f"model's {model_span}: check the unit of its pixel or extent.",
        )
    return positions


def regrid_scan(
    scan: Array, edges: Array, target: Quantity, *, correct_slope: bool = True
) -> Array:
    """Bin `scan`, of shape [..., *grid] and with the extent `edges`, into [..., *target.grid]."""
    axis_count = len(target.grid)
    grid = scan.shape[-axis_count:]
    positions = locate_pixels(grid, edges, target)
    inside_masks = [
        (position >= 0) & (position < cell_count)
        for position, cell_count in zip(positions, target.grid, strict=True)
    ]
    fields = scan.reshape(-1, *grid)
    require(
        len(fields) * math.prod(target.grid) <= MAX_VALUES,
        f"On the model's grid the scans would have over {MAX_VALUES:,} values: split the batch.",
    )
    pixels_per_cell = math.prod(
        max(1, math.floor(1 / (position[1] - position[0]) + 1e-6)) for position in positions
    )
    inside_positions = [
        position[mask] for position, mask in zip(positions, inside_masks, strict=True)
    ]
    points = np.stack(np.meshgrid(*inside_positions, indexing="ij"))
    binned_fields = [
        _bin_field(
            field[np.ix_(*inside_masks)], points, target.grid, pixels_per_cell, correct_slope
        )
        for field in fields
    ]
    return np.reshape(binned_fields, (*scan.shape[:-axis_count], *target.grid))


class _SlopeFit(NamedTuple):
    slopes: Array
    """Indexed [axis, *grid]."""
    is_determined: Array
    """For each cell, whether the pixels in its window determine the slopes."""


@dataclass
class _BinnedPixels:
    """A field's measured pixels, each assigned to a cell of `grid`."""

    values: Array
    points: Array
    """Positions in cells, indexed [axis, pixel]."""
    grid: tuple[int, ...]

    def __post_init__(self) -> None:
        self.cell_indices = np.ravel_multi_index(tuple(self.points.astype(int)), self.grid)
        self.counts = self.sum_by_cell(np.ones(len(self.values)))

    def sum_by_cell(self, weights: Array) -> Array:
        return np.bincount(self.cell_indices, weights, math.prod(self.grid)).reshape(self.grid)

    def fit_slopes(self, width: int) -> _SlopeFit:
        """Fit a plane by least squares in a window of `width` cells around each cell."""
        window_counts = uniform_filter(self.counts, width, mode="constant").clip(1e-3)

        def average_in_window(weights: Array) -> Array:
            return uniform_filter(self.sum_by_cell(weights), width, mode="constant") / window_counts

        axis_count = len(self.grid)
        variables = (*self.points, self.values)
        means = [average_in_window(variable) for variable in variables]
        covariances = np.empty((*self.grid, axis_count, len(variables)))
        for i, j in np.ndindex(axis_count, len(variables)):
            second_moment = average_in_window(variables[i] * variables[j])
            covariances[..., i, j] = second_moment - means[i] * means[j]
        regularized = covariances[..., :-1] + 1e-6 * np.eye(axis_count)
        slopes = np.linalg.solve(regularized, covariances[..., -1:])[..., 0]
        is_determined = np.linalg.eigvalsh(regularized)[..., 0] > MIN_POSITION_VARIANCE
        return _SlopeFit(np.moveaxis(slopes, -1, 0), is_determined)


def _bin_field(
    values: Array, points: Array, grid: tuple[int, ...], pixels_per_cell: int, correct_slope: bool
) -> Array:
    if np.iscomplexobj(values):
        real = _bin_field(values.real, points, grid, pixels_per_cell, correct_slope)
        imaginary = _bin_field(values.imag, points, grid, pixels_per_cell, correct_slope)
        return real + 1j * imaginary
    require(not np.isinf(values).any(), "The scan has infinite values.")
    is_measured = ~np.isnan(values)
    pixels = _BinnedPixels(values[is_measured].astype(float), points[:, is_measured], grid)
    sums = pixels.sum_by_cell(pixels.values)
    valid_counts = np.where(pixels.counts >= MIN_COVERAGE * pixels_per_cell, pixels.counts, np.nan)
    if not correct_slope:
        return sums / valid_counts

    slopes, is_determined = pixels.fit_slopes(WINDOW_WIDTHS[0])
    for width in WINDOW_WIDTHS[1:]:
        if (is_determined | np.isnan(valid_counts)).all():
            break
        wider_fit = pixels.fit_slopes(width)
        slopes = np.where(is_determined, slopes, wider_fit.slopes)
        is_determined |= wider_fit.is_determined
    position_sums = [pixels.sum_by_cell(coordinates) for coordinates in pixels.points]
    offset_sums = (np.indices(grid) + 0.5) * pixels.counts - position_sums
    return (sums + (slopes * offset_sums).sum(axis=0)) / valid_counts


def _format_edges(edges: Array) -> str:
    return " by ".join(f"{low:.4g} to {high:.4g}" for low, high in edges.reshape(-1, 2))
