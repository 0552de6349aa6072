"""Argument checks that raise `InputError`."""

import numpy as np

from insonify_sims.problem.errors import InputError

MAX_SEED = 2**63 - 1


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless `condition` is true."""
    if not condition:
        raise InputError(message)


def require_integer(name: str, value: object, low: int, high: int) -> None:
    """Raise `InputError` unless `value` is an integer in [low, high]."""
    require(
        isinstance(value, int | np.integer) and low <= value <= high,
        f"{name} must be a whole number from {low:,} to {high:,}; got {value!r}.",
    )


def require_seed(seed: int) -> None:
    """Raise `InputError` unless both NumPy and PyTorch accept `seed`."""
    require_integer("seed", seed, 0, MAX_SEED)
