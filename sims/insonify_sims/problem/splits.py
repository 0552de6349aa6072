"""The assignment of dataset rows to the validation and test splits.

It depends only on a hash of the row index, so extending a dataset reassigns no row.
"""

import numpy as np

from insonify_sims.problem.quantity import Array

VALIDATION_FRACTION = 1 / 32
TEST_FRACTION = 1 / 16
FIBONACCI_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def is_validation(indices: Array) -> Array:
    """Return a mask of the row `indices` that are in the validation split."""
    return _hash_indices(indices) < VALIDATION_FRACTION


def is_test(indices: Array) -> Array:
    """Return a mask of the row `indices` that replace new simulations in an imported dataset."""
    return _hash_indices(indices) >= 1 - TEST_FRACTION


def _hash_indices(indices: Array) -> Array:
    """Map `indices` to evenly distributed values in [0, 1]."""
    return indices.astype(np.uint64) * FIBONACCI_HASH_MULTIPLIER / 2.0**64
