"""A default noise for pairs that have none, where a measurement's own would go unnoticed."""

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from insonify_sims.problem import Array, GaussianNoise
from insonify_sims.problem.adaptation import has_mixed_scales

DEFAULT_NOISE_FRACTIONS = (0.005, 0.05)
"""The range of the noise's standard deviation, relative to that of y."""
MAX_VALUE_COUNT = 256
MIN_COMPONENT_FRACTION = 5e-4
"""If y varies less than this in some direction, the detector refuses a noisy measurement."""
MAX_RESIDUAL_FRACTION = 1e-5
MAX_TAIL_RATIO = 5
"""Beyond this ratio of standard to median deviation, no one level suits all measurements."""
MAX_DEGREE = 10
ROWS_PER_FEATURE = 6


def infer_default_noise(x_rows: Array, y_rows: Array) -> GaussianNoise | None:
    """Return noise to train with, if y is shown to be an exact function of x and has full rank.

    A model of such pairs would take a measurement's noise for signal, and no test of one
    measurement could tell them apart.
    """
    x, y = (rows.reshape(len(rows), -1) for rows in (x_rows, y_rows))
    value_count = max(x.shape[1], y.shape[1])
    if value_count > min(MAX_VALUE_COUNT, len(x) // ROWS_PER_FEATURE) or x.dtype != y.dtype:
        return None
    stds = y.std(axis=0)
    deviations = np.median(np.abs(y - np.median(y, axis=0)), axis=0)
    if np.iscomplexobj(y) or not (stds < MAX_TAIL_RATIO * deviations).all():
        return None
    # One instrument has one noise level, but the columns of a table each have their own.
    is_table = y_rows.ndim == 2 and has_mixed_scales(y - y.mean(axis=0))
    scales = stds if is_table else np.median(stds)
    centered = y - y.mean(axis=0)
    min_component = np.linalg.svd(centered / scales, compute_uv=False)[-1] / np.sqrt(len(y))
    if min_component < MIN_COMPONENT_FRACTION:
        return None
    residuals = np.median(np.abs(_compute_residuals(x, centered)), axis=0)
    if (residuals > MAX_RESIDUAL_FRACTION * deviations).any():
        return None
    low, high = np.median(stds) * np.array(DEFAULT_NOISE_FRACTIONS)
    profiles = (tuple((stds / np.median(stds)).tolist()),) if is_table else ()
    return GaussianNoise((low, high), profiles=profiles)


def _compute_residuals(x: Array, y: Array) -> Array:
    """Regress y on a polynomial of each value of x, or of its logarithm if it is positive."""
    x = x[:, np.ptp(x, axis=0) > 0]
    degree = min(MAX_DEGREE, len(x) // (ROWS_PER_FEATURE * max(1, x.shape[1])) - 1)
    is_positive = x.min(axis=0) > 0
    logarithms = np.where(is_positive, np.log(np.where(is_positive, x, 1)), x)
    polynomials = chebvander(_map_to_unit_interval(logarithms), degree)[..., 1:]
    features = np.c_[np.ones(len(x)), _map_to_unit_interval(x), polynomials.reshape(len(x), -1)]
    return y - features @ np.linalg.lstsq(features, y)[0]


def _map_to_unit_interval(x: Array) -> Array:
    """Map each column onto [-1, 1]."""
    return 2 * (x - x.min(axis=0)) / np.ptp(x, axis=0).clip(min=np.finfo(float).tiny) - 1
