"""Fields on a coarse grid of windows: smoothing, interpolation, and the repair of outliers."""

import numpy as np
from scipy.ndimage import gaussian_filter

from insonify_sims.problem import Array

FILL_WIDTHS = (16.0, 4.0, 1.0)
"""In grid points. Wide averages fill large gaps, and narrow ones then follow the local field."""


def build_local_linear_matrix(positions: Array, targets: Array, width: float) -> Array:
    """Return [target, position]: a line fitted under a Gaussian window, which has no edge bias."""
    offsets = (positions - targets[:, None]) / width
    squares = offsets**2
    # Beyond the ends, the weights stay those of the nearest position.
    nearest = (positions - targets.clip(positions[0], positions[-1])[:, None]) / width
    weights = np.exp(-(nearest**2).clip(max=60) / 2)
    weights *= (weights * squares).sum(axis=1, keepdims=True) - offsets * (weights * offsets).sum(
        axis=1, keepdims=True
    )
    weights[np.abs(nearest) > 6] = 0
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def resample_field(field: Array, centers: list[Array], targets: list[Array], width: float) -> Array:
    """Smooth `field` [..., *grid] over `width` grid points, and evaluate it at `targets`."""
    axial, lateral = (
        build_local_linear_matrix(positions, points, width * (positions[1] - positions[0]))
        for positions, points in zip(centers, targets, strict=True)
    )
    return axial @ (field.astype(np.float32) @ lateral.T)


def fill_invalid(field: Array, is_valid: Array) -> Array:
    """Replace the invalid values of `field` [axis, *grid] with a plane plus local averages."""
    basis = np.stack([np.ones(is_valid.shape), *np.indices(is_valid.shape)], axis=-1)
    coefficients = np.linalg.lstsq(basis[is_valid], field[:, is_valid].T)[0]
    trend = np.moveaxis(basis @ coefficients, -1, 0)
    for width in FILL_WIDTHS:
        residuals = np.where(is_valid, field - trend, 0)
        weights = gaussian_filter(is_valid.astype(float), width, mode="constant")
        trend += gaussian_filter(residuals, width, mode="constant", axes=(1, 2)) / (weights + 0.01)
    return np.where(is_valid, field, trend)
