"""Tests on a row or column of numbers that was written with limited precision."""

from decimal import Decimal

import numpy as np

from insonify_sims.problem import Array

SAMPLED_VALUES = 16


def is_monotonic(values: Array) -> bool:
    """Whether at least three finite real values strictly rise or strictly fall."""
    if len(values) < 3 or not np.isfinite(values).all() or values.imag.any():
        return False
    steps = np.diff(values.real)
    return bool((steps > 0).all() or (steps < 0).all())


def is_count(values: Array) -> bool:
    """Whether they are 0, 1, 2... or 1, 2, 3..."""
    return bool(len(values) and values[0] in (0, 1) and (np.diff(values) == 1).all())


def is_evenly_spaced(values: Array) -> bool:
    """Whether the steps are equal but for rounding. A measured ramp has noise beyond that."""
    if not is_monotonic(values):
        return False
    values = values.real
    steps = np.diff(values)
    if np.abs(steps - steps.mean()).max() > 0.02 * abs(steps.mean()):
        return False
    error = np.abs(values - np.linspace(values[0], values[-1], len(values))).max()
    return bool(error <= max(estimate_resolution(values), 1e-5 * np.abs(values).max()))


def get_last_digit_value(value: float) -> float:
    """Return 0.01 for 1.25, and 100 for 300."""
    return 10.0 ** int(Decimal(repr(float(value))).normalize().as_tuple().exponent)


def estimate_resolution(values: Array) -> float:
    """Return the typical value of the last written digit of finite values."""
    sample = values[:: 1 + len(values) // SAMPLED_VALUES]
    resolutions = sorted(get_last_digit_value(value) for value in sample if value)
    return resolutions[(len(resolutions) - 1) // 2] if resolutions else 1.0
