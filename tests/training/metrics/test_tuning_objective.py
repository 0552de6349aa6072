"""The tuning objective, on a Gaussian posterior that is known exactly."""

import numpy as np
import pytest

from insonify_sims.problem import Quantity
from insonify_training.metrics.tuning_objective import score_posteriors
from toys import SHAPE, Waves

X = Quantity("speed", "m/s", SHAPE)
CENTERS, ERRORS = np.random.default_rng(0).normal(size=(2, 2000, 4))
TRUTHS = np.tensordot(3 * CENTERS + ERRORS, Waves.modes, 1)


def score_gaussian(width_factor=1.0, bias=0.0, sample_count=16, seed=1, shuffle_pixels=False):
    """Score a perturbed posterior. With the default arguments it is exact."""
    rng = np.random.default_rng(seed)
    residuals = np.tensordot(rng.normal(size=(len(TRUTHS), sample_count, 4)), Waves.modes, 1)
    if shuffle_pixels:
        residuals = rng.permuted(residuals, axis=1)
    means = np.tensordot(3 * CENTERS + bias, Waves.modes, 1)
    return score_posteriors(means[:, None] + width_factor * residuals, TRUTHS, X)


def test_exact_posterior_scores_its_width_relative_to_the_prior():
    scores = score_gaussian()
    assert scores.terms[:, :2].mean(axis=0) == pytest.approx(10**-0.5, rel=0.05)
    assert scores.coverage == pytest.approx(0.9, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    "perturbation",
    [{"width_factor": 0.6}, {"width_factor": 1.6}, {"bias": 0.4}, {"shuffle_pixels": True}],
)
def test_wrong_width_bias_and_lost_correlation_raise_the_score(perturbation):
    change = score_gaussian(**perturbation, seed=2).compare_to(score_gaussian())
    assert change.mean > 3 * change.standard_error


@pytest.mark.slow
def test_score_is_unbiased_in_sample_count_within_its_standard_error():
    baseline = score_gaussian()
    changes = [
        score_gaussian(sample_count=4, seed=seed).compare_to(baseline) for seed in range(2, 8)
    ]
    assert max(abs(change.mean / change.standard_error) for change in changes) < 3
    assert np.std([change.mean for change in changes]) > 0.3 * changes[0].standard_error
