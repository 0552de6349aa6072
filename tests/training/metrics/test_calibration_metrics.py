import numpy as np
import pytest

from insonify_sims.problem import Quantity
from insonify_training.engine.calibration import compute_max_dispersion_ratio
from insonify_training.metrics.calibration import MetricAccumulator
from toys import SHAPE, Squares


def evaluate_gaussian_sampler(sample):
    """Evaluate `sample(y, z)`, where z is standard normal.

    x is standard normal, and y is x plus noise of standard deviation 0.5: x | y is N(0.8 y, 0.2).
    """
    rng = np.random.default_rng(0)
    truths = rng.normal(size=(400, *SHAPE))
    accumulator = MetricAccumulator(Quantity("x", "m", SHAPE), truths, 0)
    for index, truth in enumerate(truths):
        y = truth + 0.5 * rng.normal(size=SHAPE)
        samples = sample(y, rng.normal(size=(50, *SHAPE)))
        accumulator.add(accumulator.evaluator.evaluate_case(samples, truth, index))
    return accumulator.compute_report()


def test_exact_posterior_passes_with_analytic_metrics():
    report = evaluate_gaussian_sampler(lambda y, z: 0.8 * y + 0.2**0.5 * z)
    assert report.failures == []
    expected = {
        "rmse": 0.2**0.5,
        "spread": 0.2**0.5,
        "contraction": 0.8,
        "crps": (0.2 / np.pi) ** 0.5,
        "crps_skill": 1 - 0.2**0.5,
        "coverage_90/pixel": 0.9,
        "coverage_50/pixel": 0.5,
    }
    assert {name: report.metrics[name] for name in expected} == pytest.approx(expected, rel=0.025)


def test_prior_fails_only_the_skill_check():
    report = evaluate_gaussian_sampler(lambda y, z: z)
    assert report.failures == ["The posterior is no more informative than the prior."]
    assert str(report.diagnosis) == "uninformative"


@pytest.mark.parametrize("width_factor", [0.5, 3])
def test_wrong_width_fails_coverage_and_tarp(width_factor):
    report = evaluate_gaussian_sampler(lambda y, z: 0.8 * y + width_factor * 0.2**0.5 * z)
    failures = " ".join(report.failures)
    assert "intervals of pixel" in failures
    assert "TARP" in failures
    assert str(report.diagnosis) == ("too narrow" if width_factor < 1 else "too wide")


@pytest.mark.parametrize(("inverse_temperature", "passes"), [(1, True), (8, False), (0.25, False)])
def test_binary_fields_are_evaluated_despite_ties(inverse_temperature, passes):
    rng = np.random.default_rng(0)
    fields = Squares.fields
    truths = rng.choice(fields, 200)
    accumulator = MetricAccumulator(Squares.create_problem().description.x, truths, 0)
    for index, truth in enumerate(truths):
        y = truth / 3 + rng.normal(size=SHAPE)
        misfits = ((y - fields / 3) ** 2).sum(axis=(1, 2)) / 2
        weights = np.exp(inverse_temperature * (misfits.min() - misfits))
        samples = rng.choice(fields, 50, p=weights / weights.sum())
        accumulator.add(accumulator.evaluator.evaluate_case(samples, truth, index))
    assert (accumulator.compute_report().failures == []) == passes


def test_widening_detects_rare_large_errors_that_ranks_miss():
    fields = np.random.default_rng(0).normal(size=(200, 17, 100))
    line = Quantity("x", "", (100,))
    ratio = compute_max_dispersion_ratio(fields, line, use_squared_error=True)
    assert ratio == pytest.approx(1, abs=0.03)
    fields[:, 0, :2] += [7.3, -7.3]
    ratio = compute_max_dispersion_ratio(fields, line, use_squared_error=True)
    assert ratio == pytest.approx(2**0.5, abs=0.05)
