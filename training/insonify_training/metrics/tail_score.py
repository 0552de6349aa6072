"""A proper score that is sensitive to a posterior's tails, for paired comparisons of its width."""

import math

import numpy as np

from insonify_sims.problem import Array
from insonify_training.metrics.scores import compute_half_mean_differences

MIN_THRESHOLD = 1.0
MAX_THRESHOLD = 5.0
"""The scored thresholds lie between these many stds from the mean, on either side."""


def compute_tail_scores(values: Array, baseline: Array) -> Array:
    """Return the threshold-weighted CRPS [case, statistic] of `values`. Lower is better.

    Both arrays are [truth and then samples, case, statistic]. One half of the baseline's samples
    sets the thresholds and the other half of the samples is scored, so the score stays proper. It
    is bounded and free of units: a plain CRPS would be dominated by the few widest cases.
    """
    odd, even = slice(1, None, 2), slice(2, None, 2)
    scores = np.zeros(values.shape[1:])
    for fitted, scored in ((odd, even), (even, odd)):
        std = baseline[fitted].std(axis=0, ddof=1)
        z = (values - baseline[fitted].mean(axis=0)) / np.maximum(std, 1e-100)
        tails = z.clip(-MAX_THRESHOLD, MAX_THRESHOLD) - z.clip(-MIN_THRESHOLD, MIN_THRESHOLD)
        scores += np.abs(tails[scored] - tails[0]).mean(axis=0)
        scores -= compute_half_mean_differences(tails[scored]).reshape(scores.shape)
    return scores / 2


def compute_gain_statistic(gains: Array, row_count: int) -> float:
    """Return the t statistic of the paired `gains` [case, term], with equal weights for the terms.

    Case i is a measurement of row i modulo `row_count`, and only rows are independent.
    """
    row_count = min(row_count, len(gains))
    row_gains = np.stack([gains[row::row_count].mean(axis=0) for row in range(row_count)])
    # In units of its RMS, a precise term is not masked by a noisy one (O'Brien's test).
    scales = np.sqrt(np.square(row_gains).mean(axis=0))
    totals = (row_gains / np.where(scales > 0, scales, 1)).sum(axis=1)
    if not np.ptp(totals):
        return 0.0
    return float(totals.mean() / totals.std(ddof=1)) * math.sqrt(row_count)
