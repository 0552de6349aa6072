"""Estimate the sizes of model errors from residuals, by maximum likelihood.

To first order each error adds a Gaussian field of known covariance and unknown size to y.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve, eigh
from scipy.optimize import brentq

from insonify_sims.problem import Array, Description, ModelError, Pattern, Quantity

MAX_VALUES = 768
"""Of each scan. The covariance is dense, so a random subset stands for a larger scan."""
ITERATIONS = 30
MIN_VARIANCE_FRACTION = 1e-7
"""Of a residual's mean square. It keeps the covariance positive definite."""
DEVIANCE = 2.706
"""Twice the fall of the log-likelihood at the ends of a 90% interval."""
MAX_SIZE_RATIO = 10
SEARCH_FACTOR = 1000


class ComponentFit(NamedTuple):
    sizes: Array
    """[error, lowest or best or highest]."""
    noise_std: float
    """Of the white noise that remains. Channels in other units than the first scale it by RMS."""


class _Scan(NamedTuple):
    residual: Array
    kernels: Array
    """[component, value, value], at unit size. The last component is white noise."""


def fit_error_sizes(description: Description, measured: Array, predicted: Array) -> ComponentFit:
    """Fit `description.model_errors` to scans [scan, *y.shape], which may hold NaN."""
    rng = np.random.default_rng(0)
    scans = [_build_scan(description, *pair, rng) for pair in zip(measured, predicted, strict=True)]
    power = np.mean([np.mean(scan.residual**2) for scan in scans])
    kernel_powers = np.mean(
        [scan.kernels.trace(axis1=1, axis2=2) / len(scan.residual) for scan in scans], axis=0
    )
    scales = power / kernel_powers.clip(1e-300)
    variances = scales / len(scales)
    for _ in range(ITERATIONS):
        observed, expected = np.sum(
            [_compute_score_terms(scan, variances) for scan in scans], axis=0
        )
        variances = (variances * observed / expected.clip(1e-300)).clip(
            MIN_VARIANCE_FRACTION * scales
        )
    sizes = [
        _find_interval(scans, variances, index, scales[index]) for index in range(len(scales) - 1)
    ]
    return ComponentFit(np.array(sizes), float(np.sqrt(variances[-1])))


def _build_scan(
    description: Description, measured: Array, predicted: Array, rng: np.random.Generator
) -> _Scan:
    y = description.y
    residual = y.subtract(measured, predicted)
    part_count = 1 + y.is_complex
    indices = rng.permutation(np.flatnonzero(~np.isnan(residual)))[: MAX_VALUES // part_count]

    def to_real(values: Array) -> Array:
        selected = np.broadcast_to(values, y.shape).ravel()[indices]
        return np.concatenate([selected.real, selected.imag][:part_count]).astype(float)

    kernels = []
    positions = np.unravel_index(indices, y.shape)
    for error, pattern in zip(description.model_errors, description.error_patterns, strict=True):
        directions = np.array([*map(to_real, _list_directions(error, predicted, description))])
        correlation = _compute_correlation(pattern, positions, y.shape)
        kernels.append(np.tile(correlation, (part_count, part_count)) * (directions.T @ directions))
    noise_units = np.ones(())
    if len(set(y.units)) > 1:
        channel_rms = _compute_channel_rms(predicted, y)
        noise_units = channel_rms / channel_rms.flat[0]
    white = np.diag(to_real(noise_units * (1 + 1j if y.is_complex else 1)) ** 2)
    return _Scan(to_real(residual), np.array([*kernels, white]))


def _list_directions(error: ModelError, y: Array, description: Description) -> list[Array]:
    """Return the change of y for each independent unit of the error."""
    quantity = description.y
    if error.kind == "gain":
        return [y]
    if error.kind == "phase":
        return [np.ones(()) if quantity.wrapped else 1j * y]
    unit = np.ones(())
    if error.relative:
        unit = _compute_channel_rms(y, quantity, description.relative)
    return [unit, 1j * unit] if quantity.is_complex else [unit]


def _compute_channel_rms(values: Array, y: Quantity, is_centered: bool = False) -> Array:
    axes = tuple(range(-len(y.grid), 0))
    values = values - is_centered * values.mean(axis=axes, keepdims=True)
    return np.sqrt(np.mean(np.abs(values) ** 2, axis=axes, keepdims=True)).clip(1e-30)


def _compute_correlation(
    pattern: Pattern, positions: Sequence[Array], shape: tuple[int, ...]
) -> Array:
    factors = [np.ones((len(positions[0]),) * 2)]
    for indices, size, is_independent, length, is_linear in zip(
        positions, shape, *pattern, strict=True
    ):
        lags = np.subtract.outer(indices, indices)
        if is_independent:
            factors.append(lags == 0)
        if length:
            factors.append(np.exp(-((lags / length) ** 2).clip(max=200) / 2))
        if is_linear:
            ramp = np.linspace(-1, 1, size)[indices]
            factors.append(np.outer(ramp, ramp))
    return reduce(np.multiply, factors)


def _compute_score_terms(scan: _Scan, variances: Array) -> tuple[Array, Array]:
    """Return two terms for each component, which are equal at the likelihood's maximum."""
    factor = cho_factor(np.tensordot(variances, scan.kernels, 1))
    precision = cho_solve(factor, np.eye(len(scan.residual)))
    weights = precision @ scan.residual
    return scan.kernels @ weights @ weights, np.tensordot(scan.kernels, precision)


def _find_interval(scans: list[_Scan], variances: Array, index: int, scale: float) -> list[float]:
    """Return the lowest, best and highest size of one error, with the others at their best."""
    others = np.where(np.arange(len(variances)) == index, 0, variances)
    eigenvalues, squares = [], []
    for scan in scans:
        values, vectors = eigh(scan.kernels[index], np.tensordot(others, scan.kernels, 1))
        eigenvalues.append(values.clip(0))
        squares.append(np.square(scan.residual @ vectors))

    def compute_deviance(log_variance: float) -> float:
        totals = 1 + np.exp(log_variance) * np.concatenate(eigenvalues)
        return float(np.sum(np.log(totals) + np.concatenate(squares) / totals))

    best = np.log(variances[index])

    def compute_excess(log_variance: float) -> float:
        return compute_deviance(log_variance) - compute_deviance(best) - DEVIANCE

    def find_interval_bound(bound: float) -> float:
        return brentq(compute_excess, best, bound) if compute_excess(bound) > 0 else bound

    high = find_interval_bound(np.log(SEARCH_FACTOR * scale))
    floor = high - 2 * np.log(MAX_SIZE_RATIO)
    low = find_interval_bound(floor) if floor < best else floor
    return np.exp(np.array([low, best, high]) / 2).tolist()
