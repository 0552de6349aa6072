"""The convex baseline of Ko et al. (Eq. 7), for spectra at any frequencies."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from insonify_sims.baselines.square_root_ridge import SquareRootRidge
from insonify_sims.problem import Array, BubbleCloud, Estimate, require

LOG_FREQUENCY_STEP = 0.01
"""Less than half the relative width of a resonance."""


def estimate_density(
    cloud: BubbleCloud, weight: float, frequencies: Array, spectra: Array
) -> Estimate:
    """Invert `spectra` [batch, frequency] at increasing `frequencies`. NaN marks missing values."""
    density = np.empty((len(spectra), cloud.radius_count))
    masks, mask_indices = np.unique(~np.isnan(spectra), axis=0, return_inverse=True)
    for index, measured_mask in enumerate(masks):
        group = mask_indices == index
        density[group] = _invert_complete_spectra(
            cloud, weight, frequencies[measured_mask], spectra[group][:, measured_mask]
        )
    return Estimate(density)


def _invert_complete_spectra(
    cloud: BubbleCloud, weight: float, frequencies: Array, spectra: Array
) -> Array:
    require(
        len(frequencies) >= 2,
        f"The convex method needs at least two frequencies, got {len(frequencies)}.",
    )
    # Eq. 7 assigns zero density to radii that resonate between frequencies, so interpolate there.
    dense_grid = _build_dense_grid(cloud)
    is_uncovered = _compute_grid_distances(dense_grid, frequencies) > 0.5 * np.gradient(dense_grid)
    grid = np.union1d(frequencies, dense_grid[is_uncovered])
    in_band = np.flatnonzero((grid >= frequencies[0]) & (grid <= frequencies[-1]))
    if len(in_band) > len(frequencies):
        from scipy.interpolate import PchipInterpolator

        spectra = PchipInterpolator(np.log(frequencies), spectra, axis=1)(np.log(grid[in_band]))
    resampled_cloud = replace(cloud, frequencies=tuple(grid))
    solver, column_norms = _get_solver(resampled_cloud, weight, in_band[0], len(in_band))
    # Radii that resonate outside the band absorb their tails' contribution, but are not identified.
    resonates_in_band = cloud.is_resonant_between(frequencies[0], frequencies[-1])
    return solver.solve(spectra) / column_norms * resonates_in_band


def _build_dense_grid(cloud: BubbleCloud) -> Array:
    """Return the cloud's frequencies, with more added wherever they would skip a resonance."""
    frequencies = np.array(cloud.frequencies)
    log_low, log_high = np.log(cloud.resonances[[-1, 0]])
    candidates = np.exp(np.arange(log_low, log_high, LOG_FREQUENCY_STEP))
    distances = _compute_grid_distances(candidates, frequencies)
    return np.union1d(frequencies, candidates[distances > 2 * LOG_FREQUENCY_STEP * candidates])


def _compute_grid_distances(points: Array, grid: Array) -> Array:
    """Return the distance from each point to the nearest value of the sorted `grid`."""
    upper_indices = np.searchsorted(grid, points).clip(1, len(grid) - 1)
    return np.abs(grid[[upper_indices - 1, upper_indices]] - points).min(axis=0)


@lru_cache(maxsize=2)
def _get_solver(
    cloud: BubbleCloud, weight: float, first_row: int, row_count: int
) -> tuple[SquareRootRidge, Array]:
    """Return the solver for these rows of the column-normalized matrix, and the column norms."""
    # Norms over only the measured rows would inflate the density of weakly observed radii.
    column_norms = np.linalg.norm(cloud.matrix, axis=0)
    matrix = cloud.matrix[first_row : first_row + row_count] / column_norms
    return SquareRootRidge(matrix, weight), column_norms
