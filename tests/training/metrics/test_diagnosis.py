"""The evaluation passes exact posteriors, and names the defect of perturbed ones."""

import numpy as np
import pytest

import posteriors
from insonify_sims.problem import InputError, Quantity
from insonify_training.metrics.checks import check_support
from insonify_training.metrics.support import Support

STD = 0.2**0.5
"""The posterior deviation of `draw_gaussian`."""


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def get_diagnosis(draws, samples, prior_draws=None):
    return str(draws._replace(samples=samples).evaluate(prior_draws).diagnosis)


def scale_width(draws, factor):
    means = 0.8 * draws.measurements[:, None]
    return means + np.multiply(factor, draws.samples - means)


@pytest.mark.parametrize("name", posteriors.EXACT_POSTERIORS)
def test_exact_posterior_passes(name, rng):
    assert posteriors.EXACT_POSTERIORS[name](rng, 100, 40).evaluate().failures == []


@pytest.mark.slow
def test_classifier_ranks_are_uniform_and_few_small_evaluations_fail(rng):
    """With few cases, the tolerances add little to the significance level."""
    reports = [
        draw(rng, 20, 10).evaluate(seed=seed)
        for seed in range(4)
        for draw in posteriors.EXACT_POSTERIORS.values()
    ]
    assert np.mean([bool(report.failures) for report in reports]) <= 0.05
    ranks = np.sort(np.ravel([item.ranks for rep in reports for item in rep.classifiers.values()]))
    assert np.abs(ranks - np.linspace(0, 1, len(ranks))).max() < 1.63 / len(ranks) ** 0.5


@pytest.mark.slow
def test_small_errors_pass_with_many_cases(rng):
    draws = posteriors.draw_gaussian(rng, 1500, 20)
    assert get_diagnosis(draws, scale_width(draws, 1.05) + 0.1 * STD) == "None"


@pytest.mark.parametrize(
    ("x", "name"),
    [(Quantity.scalars(modulus="Pa", ratio="", gap="m"), "gap"), (Quantity("x", "", 3), "x[2]")],
)
def test_bias_in_the_smallest_parameter_is_named(x, name, rng):
    draws = posteriors.draw_gaussian(rng)
    scales = np.array([1e9, 1, 1e-3])
    samples = (draws.samples + np.array([0, 0, STD / 2])) * scales
    draws = draws._replace(x=x, truths=draws.truths * scales)
    assert get_diagnosis(draws, samples) == f"biased in {name}"


@pytest.mark.parametrize(
    ("factors", "expected"),
    [(0.6, "too narrow"), ((1, 2, 1), "too wide in p1"), ((0.5, 1, 2), "wrong shape")],
)
def test_width_has_one_diagnosis(factors, expected, rng):
    draws = posteriors.draw_gaussian(rng, sample_count=40)
    assert get_diagnosis(draws, scale_width(draws, factors)) == expected


def test_ignoring_part_of_y_fails_only_the_test_that_sees_y(rng):
    draws = posteriors.draw_gaussian(rng, sample_count=40)
    draws.samples[..., 2] = rng.normal(size=(200, 40))
    report = draws.evaluate()
    assert str(report.diagnosis) == "wrong dependence on y"
    assert len(report.failures) == 1


def test_one_informative_scalar_among_many_passes(rng):
    draws = posteriors.draw_gaussian(rng, 200, 20, size=20)
    draws.samples[..., 1:] = rng.normal(size=(200, 20, 19))
    report = draws._replace(measurements=draws.measurements[:, :1]).evaluate()
    assert report.metrics["crps_skill"] < 0.05
    assert report.failures == []


@pytest.mark.parametrize("draw", [posteriors.draw_two_moons, posteriors.draw_squares])
def test_right_marginals_with_wrong_dependence_have_the_wrong_shape(draw, rng):
    draws = draw(rng, sample_count=60)
    assert get_diagnosis(draws, rng.permuted(draws.samples, axis=1)) == "wrong shape"


def test_ragged_images_fail_but_faint_noise_passes(rng):
    draws = posteriors.draw_waves(rng, sample_count=30)
    noise = draws.samples.std(axis=1).mean() * rng.normal(size=draws.samples.shape)
    assert get_diagnosis(draws, draws.samples + 0.1 * noise) == "None"
    report = draws._replace(samples=draws.samples + 0.6 * noise).evaluate()
    assert str(report.diagnosis) == "wrong shape"
    assert "too rough" in " ".join(report.failures)


def test_images_between_two_modes_fail(rng):
    draws = posteriors.draw_unsigned_waves(rng, sample_count=60)
    amplitudes = np.minimum(rng.random((200, 60, 1, 1)) / 0.2, 1)
    report = draws._replace(samples=amplitudes * draws.samples).evaluate()
    assert str(report.diagnosis) == "wrong shape"
    assert "between two modes" in " ".join(report.failures)


@pytest.mark.parametrize(
    ("draw", "perturb", "violation"),
    [
        (posteriors.draw_bounded, lambda x: np.where([0, 1, 0], 1.01, x), "p1 > "),
        (posteriors.draw_ordered, lambda x: x[:, ::-1], "p0 > p1"),
        (posteriors.draw_integers, lambda x: np.abs(x - np.array([0, 0.3])), "a fractional p1"),
        (posteriors.draw_simplex, lambda x: 0.97 * x, "off their linear relation"),
    ],
)
def test_three_percent_of_samples_outside_the_support_fail(draw, perturb, violation, rng):
    draws = draw(rng, 200, 33)
    samples = draws.samples.astype(float)
    samples[:, 0] = perturb(samples[:, 0])
    report = draws._replace(samples=samples).evaluate(draw(rng, 2000, 1).truths)
    assert str(report.diagnosis) == "outside the support"
    assert violation in report.failures[0]


@pytest.mark.slow
def test_short_tails_of_many_scalars_are_not_taken_for_violated_bounds(rng):
    failure_count = 0
    for _ in range(40):
        x, truths, _, samples = posteriors.draw_gaussian(rng, 200, 20, size=64)
        support = Support.fit(truths, x, list(x.channels))
        fractions = support.measure_violations(samples.reshape(-1, 64))
        failure_count += len(list(check_support(support, fractions, 200)))
    assert failure_count <= 1


def test_pixels_off_the_phases_are_outside_the_support(rng):
    draws = posteriors.draw_squares(rng, 100, 20)
    draws.samples[:, :2, 0, :3] = 3.0
    assert get_diagnosis(draws, draws.samples) == "outside the support"


def test_samples_that_are_not_finite_are_refused(rng):
    draws = posteriors.draw_gaussian(rng, 10, 10)
    draws.samples[2, 0, 0] = np.nan
    with pytest.raises(InputError, match="samples of case 3 are not finite"):
        draws.evaluate()
