"""Estimate a Gaussian noise model from repeated scans.

A few scans of a large image identify only a stationary correlation, and a standard deviation that
varies along each axis. A short measurement also gets a shrinkage estimate of its full covariance.
"""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np

from insonify_sims.problem.quantity import Array
from insonify_sims.problem.validation import require

MIN_SCAN_COUNT = 3
MAX_DENSE_SIZE = 256
"""The largest scan, in values, for which the full covariance is estimated."""
MAX_LAG = 128


class NoiseEstimate(NamedTuple):
    std: float
    profiles: list[Array]
    """The relative standard deviation along each axis."""
    kernel: Array
    """The unit-norm filter that gives white noise the stationary correlation."""
    offset_std: float
    """The standard deviation of a shift of the whole scan."""
    covariance: Array | None
    """The covariance of the flattened scan, if it has at most `MAX_DENSE_SIZE` values."""


def estimate_noise(scans: Array) -> NoiseEstimate:
    """Fit a noise model to `scans` [scan, ...] of one unchanged specimen."""
    require(
        scans.ndim > 1 and len(scans) >= MIN_SCAN_COUNT and np.isfinite(scans).all(),
        f"Fitting noise needs at least {MIN_SCAN_COUNT} repeat scans, with no NaN; got shape "
        f"{scans.shape}.",
    )
    residuals, degrees_of_freedom = _compute_residuals(scans)
    scan_shape = residuals.shape[1:]
    scan_size = math.prod(scan_shape)
    # Drift between scans is too weak to detect at any one lag, but it shifts their means.
    scan_means = residuals.mean(axis=tuple(range(1, residuals.ndim)), keepdims=True)
    centered = residuals - scan_means if scan_size > 1 else residuals
    std = math.sqrt(np.mean(centered**2))
    require(std > 0, "The repeat scans are all the same, so they show no noise.")

    standardized = centered / std
    profiles = []
    for axis in range(1, residuals.ndim):
        profile = _estimate_profile(standardized, axis)
        standardized = standardized / profile.reshape(-1, *[1] * (residuals.ndim - 1 - axis))
        profiles.append(profile)
    spectrum = _estimate_power_spectrum(standardized, degrees_of_freedom)
    kernel = np.fft.fftshift(np.fft.ifftn(np.sqrt(spectrum)).real)
    std *= math.sqrt(np.mean(standardized**2))

    element_stds = std * reduce(np.multiply.outer, profiles).ravel()
    explained_variance = spectrum.flat[0] * np.mean(element_stds**2) / element_stds.size
    offset_std = math.sqrt(max(0, np.mean(scan_means**2) - explained_variance))
    covariance = None
    if scan_size <= MAX_DENSE_SIZE:
        scales = np.outer(element_stds, element_stds)
        target = _build_correlation_matrix(kernel, scan_shape) + offset_std**2 / scales
        observations = residuals.reshape(len(residuals), -1) / element_stds
        covariance = scales * _shrink_covariance(observations, degrees_of_freedom, target)
    return NoiseEstimate(std, profiles, kernel / np.linalg.norm(kernel), offset_std, covariance)


def _compute_residuals(scans: Array) -> tuple[Array, int]:
    """Return real residuals with the noise's variance, and their degrees of freedom per value."""
    scan_count = len(scans)
    mean = scans.mean(axis=0, dtype=np.result_type(scans, float))
    residuals = (scans - mean) / math.sqrt(1 - 1 / scan_count)
    if np.iscomplexobj(residuals):
        return np.concatenate([residuals.real, residuals.imag]), 2 * (scan_count - 1)
    return residuals, scan_count - 1


def _estimate_profile(noise: Array, axis: int) -> Array:
    """Return the relative standard deviation along `axis`, shrunk by its sampling variance."""
    squares = np.moveaxis(noise**2, axis, 1).reshape(len(noise), noise.shape[axis], -1)
    scan_powers = squares.mean(axis=2)
    power = scan_powers.mean(axis=0).clip(1e-24)
    log_power = np.log(power)
    sampling_variance = (scan_powers / power).var(axis=0, ddof=1).mean() / (len(noise) - 1)
    weight = max(0.0, 1 - sampling_variance / (log_power.var() + 1e-12))
    return np.exp((weight * log_power + (1 - weight) * np.log(power.mean())) / 2)


def _estimate_power_spectrum(noise: Array, degrees_of_freedom: int) -> Array:
    """Return the unit-mean spectrum over the last two axes, from a flat-top lag window."""
    shape = noise.shape[1:][-2:]
    pair_counts = _sum_lagged_products(np.ones((1, *shape)))
    correlation = _sum_lagged_products(noise.reshape(-1, *shape)) / pair_counts.clip(1)
    correlation /= correlation.flat[0]
    significance_threshold = 2 / math.sqrt(degrees_of_freedom * noise[0].size)

    lags = []
    windows = []
    for axis, length in enumerate(shape):
        axis_correlation = np.moveaxis(correlation, axis, 0).reshape(2 * length, -1)[:length, 0]
        is_insignificant = np.abs(np.append(axis_correlation, [0, 0])) < significance_threshold
        cutoff_lag = int(np.argmax(is_insignificant[:-1] & is_insignificant[1:]))
        max_lag = min(2 * cutoff_lag - 1, length - 1, MAX_LAG)
        axis_lags = np.fft.ifftshift(np.arange(-max_lag, max_lag + 1))
        lags.append(axis_lags)
        windows.append(np.minimum(1, 2 - 2 * np.abs(axis_lags) / (max_lag + 1)))
    windowed = correlation[np.ix_(*lags)] * reduce(np.multiply.outer, windows)
    spectrum = np.fft.fftn(windowed).real
    # A frequency with zero noise would get infinite weight.
    spectrum = spectrum.clip(max(1e-3, -spectrum.min()))
    return spectrum / spectrum.mean()


def _sum_lagged_products(fields: Array) -> Array:
    """Return the sum of the zero-padded autocorrelations of `fields` [field, *shape]."""
    padded_shape = [2 * length for length in fields.shape[1:]]
    axes = tuple(range(-len(padded_shape), 0))
    power = sum(np.abs(np.fft.rfftn(field, padded_shape, axes)) ** 2 for field in fields)
    return np.fft.irfftn(power, padded_shape, axes)


def _build_correlation_matrix(kernel: Array, shape: tuple[int, ...]) -> Array:
    """Return the covariance of flattened white noise of `shape` after convolution with `kernel`."""
    grid = shape[-kernel.ndim :]
    shifted_kernels = []
    for index in np.ndindex(grid):
        padding = [(shift, length - 1 - shift) for shift, length in zip(index, grid, strict=True)]
        shifted_kernels.append(np.pad(kernel, padding).ravel())
    convolution = np.stack(shifted_kernels)
    return np.kron(np.eye(math.prod(shape) // math.prod(grid)), convolution @ convolution.T)


def _shrink_covariance(observations: Array, degrees_of_freedom: int, target: Array) -> Array:
    """Shrink the sample covariance toward `target` by its sampling error (Ledoit and Wolf)."""
    sample = observations.T @ observations / len(observations)
    sampling_variance = (sample.trace() ** 2 + np.sum(sample**2)) / degrees_of_freedom
    shrinkage = np.clip(sampling_variance / (np.sum((sample - target) ** 2) + 1e-12), 1e-4, 1)
    return shrinkage * target + (1 - shrinkage) * sample
