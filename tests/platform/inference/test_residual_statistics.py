"""The false alarms, the power and the verdicts of the predictive check's statistics."""

import numpy as np
import pytest

from insonify import Quantity
from insonify.inference.predictive_check import PredictiveCheck
from insonify.inference.residual_statistics import compare_residuals

IMAGE = Quantity("y", "", (48, 48))
MISFIT = np.exp(-np.square(np.indices(IMAGE.shape) - 20).sum(axis=0) / 100)


def check_residual(rng, y, misfit=0.0, network_error=0.0):
    """The residual of an exact posterior's sample is distributed as the noise."""
    measured, replicas, noise = (rng.normal(size=(count, *y.shape)) for count in (1, 8, 64))
    scale = np.hypot(1, network_error)
    statistics = compare_residuals(scale * measured + misfit, scale * replicas, noise, y)
    return PredictiveCheck(noise[:1], noise[:1], [statistics])


@pytest.mark.parametrize("y", [Quantity.scalars(a="", b=""), Quantity("y", "", (75,))])
def test_true_measurements_rarely_fail(y):
    rng = np.random.default_rng(0)
    assert sum(check_residual(rng, y).outcome != "consistent" for _ in range(500)) <= 2


def test_misfit_of_a_fifth_of_the_noise_is_found_in_an_image():
    rng = np.random.default_rng(0)
    assert check_residual(rng, IMAGE).outcome == "consistent"
    check = check_residual(rng, IMAGE, 0.2 * MISFIT / np.sqrt(np.mean(MISFIT**2)))
    assert check.ratio < check.max_ratio < 1.1
    assert (check.outcome, check.passed) == ("mismatch", False)
    assert "In its cosine modes 5 to 16" in check.verdict


def test_imprecise_model_is_inconclusive_unless_the_misfit_is_larger_still():
    rng = np.random.default_rng(0)
    check = check_residual(rng, IMAGE, network_error=15)
    assert (check.outcome, check.passed) == ("inconclusive", True)
    assert "Train it for longer" in check.verdict
    assert check_residual(rng, IMAGE, 100 * MISFIT, network_error=15).outcome == "mismatch"
