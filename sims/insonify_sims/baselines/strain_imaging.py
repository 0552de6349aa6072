"""Strain imaging, the algebraic method of elastography: under uniform stress, E ~ 1 / strain."""

import numpy as np
from scipy.ndimage import gaussian_filter

from insonify_sims.problem import Array, require

MIXED_DIFFERENCE_GAIN = 6
"""Factor by which second differences along both axes amplify the std of white noise."""
NORMAL_MEDIAN_DEVIATION = 0.6745
"""Median absolute deviation of the standard normal distribution."""


def compute_axial_strain(displacement: Array, smoothing: float) -> Array:
    """Return d displacement / d row from a local plane fit; NaN where too few pixels are measured.

    The fit is weighted by a Gaussian window whose std is `smoothing` pixels.
    """
    measured_mask = ~np.isnan(displacement)
    rows, columns = np.indices(displacement.shape, dtype=float)
    values = np.nan_to_num(displacement).astype(float)

    def sum_window(image: Array) -> Array:
        return gaussian_filter(image * measured_mask, smoothing, mode="constant", truncate=4)

    weight = sum_window(np.ones(rows.shape))
    with np.errstate(invalid="ignore", divide="ignore"):
        row_mean = sum_window(rows) / weight
        column_mean = sum_window(columns) / weight
        value_mean = sum_window(values) / weight
        row_variance = sum_window(rows * rows) / weight - row_mean * row_mean
        column_variance = sum_window(columns * columns) / weight - column_mean * column_mean
        row_column_cov = sum_window(rows * columns) / weight - row_mean * column_mean
        row_value_cov = sum_window(rows * values) / weight - row_mean * value_mean
        column_value_cov = sum_window(columns * values) / weight - column_mean * value_mean
        determinant = row_variance * column_variance - row_column_cov**2
        slope = (column_variance * row_value_cov - row_column_cov * column_value_cov) / determinant
    return np.where((weight > 0.1) & (determinant > 1e-4 * smoothing**4), slope, np.nan)


def estimate_noise_std(displacement: Array) -> float:
    """Estimate the std of white noise from mixed differences, which suppress a smooth field.

    If whole rows or columns are missing, return the equivalent std for a fully sampled image.
    """
    row_mask = ~np.isnan(displacement).all(axis=1)
    column_mask = ~np.isnan(displacement).all(axis=0)
    differences = np.diff(np.diff(displacement[row_mask][:, column_mask], 2, axis=0), 2, axis=1)
    require(
        np.isfinite(differences).any(),
        "The measurement has too many gaps to estimate its noise: at least one block of 3 x 3 "
        "values must be complete.",
    )
    sampled_fraction = np.prod(
        [mask.sum() / (1 + np.ptp(np.flatnonzero(mask))) for mask in (row_mask, column_mask)]
    )
    std = np.nanmedian(np.abs(differences)) / (MIXED_DIFFERENCE_GAIN * NORMAL_MEDIAN_DEVIATION)
    return float(std / np.sqrt(sampled_fraction))


def invert_strain(
    displacement: Array,
    uniform_displacement: Array,
    contrast_range: tuple[float, float],
    smoothing: float = 0.0,
    smoothing_scale: float = 4.0,
    min_strain_fraction: float = 0.0,
) -> Array:
    """Estimate log10 of the relative modulus as the reciprocal of the normalized axial strain.

    Args:
        displacement: Axial displacement [rows, columns], with NaN where missing.
        uniform_displacement: The displacement of a homogeneous specimen under the same load.
        contrast_range: Limits to which the relative modulus is clipped.
        smoothing: Std of the strain window in pixels; 0 chooses it from the noise.
        smoothing_scale: The chosen `smoothing` when the noise std equals the strain per pixel.
        min_strain_fraction: Where the homogeneous specimen strains less than this fraction of its
            median, the ratio is unstable, and the pixel counts as missing.

    Returns:
        An image [rows, columns] that is 0 in large missing regions.
    """
    median_strain = abs(np.nanmedian(compute_axial_strain(displacement, 3.0)))
    require(
        median_strain > 0,
        f"The measurement shows no compression: its median axial strain is {median_strain:g}.",
    )
    if not smoothing:
        relative_noise = estimate_noise_std(displacement) / median_strain
        smoothing = max(0.7, smoothing_scale * relative_noise**0.4)
    uniform_strain = compute_axial_strain(uniform_displacement, smoothing)
    magnitudes = np.abs(uniform_strain)
    uniform_strain[magnitudes < min_strain_fraction * np.nanmedian(magnitudes)] = np.nan
    strain = compute_axial_strain(displacement, smoothing) / uniform_strain
    low, high = contrast_range
    return np.nan_to_num(-np.log10(np.clip(strain / np.nanmedian(strain), 1 / high, 1 / low)))
