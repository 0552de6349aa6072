"""Tests on paired validation losses, which depend on neither the loss's scale nor its offset."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

TOLERANCE_IN_STDS = 0.01
"""A change of the loss is negligible below this fraction of its std among examples."""
CRITICAL_VALUE = 2.0
STD_PER_MAD = 1.4826
MIN_STEPS = 2000
"""A loss may stall early on, before the network finds a feature."""

type Losses = Sequence[float]
"""The loss of each validation batch. The batches are the same in every validation."""


class Validation(NamedTuple):
    step: int
    losses: Losses


class LossChange(NamedTuple):
    mean: float
    standard_error: float
    """That of drawing the batches from the held-out rows."""
    tolerance: float


def compare_losses(before: Losses, after: Losses, batch_size: int) -> LossChange:
    differences = np.subtract(after, before)
    standard_error = differences.std(ddof=1) / math.sqrt(len(differences))
    # The median absolute deviation, since one outlying row must not raise the tolerance.
    batch_std = STD_PER_MAD * np.median(np.abs(np.subtract(before, np.median(before))))
    tolerance = TOLERANCE_IN_STDS * batch_std * math.sqrt(batch_size)
    return LossChange(float(differences.mean()), float(standard_error), float(tolerance))


def has_loss_risen(before: Losses, after: Losses, batch_size: int) -> bool:
    """Return whether the loss is higher, both beyond chance and by more than the tolerance."""
    change = compare_losses(before, after, batch_size)
    return change.mean > max(CRITICAL_VALUE * change.standard_error, change.tolerance)


def has_converged(history: Sequence[Validation], batch_size: int, row_count: int) -> bool:
    """Return whether the last doubling of the steps is shown to have gained under the tolerance.

    Noise widens the confidence bound on the gain, and so delays convergence. Medians over the
    second quarter and the second half of the steps ignore the weights' fluctuations.

    Args:
        history: The validations in order, at least of the last three quarters of the steps.
        batch_size: The number of examples in a validation batch.
        row_count: The number of held-out rows from which the batches are drawn.
    """
    last_step = history[-1].step
    earlier = [losses for step, losses in history if last_step / 4 < step <= last_step / 2]
    later = [losses for step, losses in history if step > last_step / 2]
    if last_step < MIN_STEPS or min(len(earlier), len(later)) < 2:
        return False
    before, after = (np.median(window, axis=0).tolist() for window in (earlier, later))
    change = compare_losses(before, after, batch_size)
    # The rows are a sample too. At worst, all examples of one row have the same difference.
    examples_per_row = batch_size * len(later[0]) / row_count
    standard_error = change.standard_error * math.sqrt(1 + examples_per_row)
    return CRITICAL_VALUE * standard_error - change.mean < change.tolerance
