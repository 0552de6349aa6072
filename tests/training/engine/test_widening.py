"""A widening is kept only where it improves a proper score, on posteriors of known width."""

import numpy as np
import pytest

from insonify_sims.problem import Quantity
from insonify_training.engine.calibration import MAX_WIDENING, SAMPLE_COUNT, select_widening
from insonify_training.metrics.tail_score import compute_gain_statistic, compute_tail_scores

LINE = Quantity("x", "", (12,))
CASE_COUNT = 128


def make_sampler(width, seed=0, transform=lambda fields: fields):
    """The truths are standard normal, and the samples' std is `width` times the widening."""
    noise = np.random.default_rng(seed).normal(size=(CASE_COUNT, 1 + SAMPLE_COUNT, *LINE.shape))

    def sample_fields(widening):
        return transform(np.concatenate([noise[:, :1], width * widening * noise[:, 1:]], axis=1))

    return sample_fields


def find_widening(sample_fields, x=LINE):
    return select_widening(sample_fields, x, CASE_COUNT, use_squared_error=True)[0]


def test_true_width_minimizes_the_score_despite_few_samples():
    baseline = np.random.default_rng(0).normal(size=(1 + SAMPLE_COUNT, 40_000, 1))
    baseline[1:] *= 0.8
    widths = np.array([0.8, 0.9, 1.0, 1.1, 1.2])
    scores = [
        compute_tail_scores(np.concatenate([baseline[:1], width / 0.8 * baseline[1:]]), baseline)
        for width in widths
    ]
    assert widths[np.mean(scores, axis=(1, 2)).argmin()] == 1


@pytest.mark.parametrize("width", [0.5, 0.7, 0.85])
def test_narrow_posterior_is_widened_however_its_cases_differ_in_scale(width):
    scales = np.geomspace(1, 1e6, CASE_COUNT)[:, None, None]
    sample_fields = make_sampler(width, transform=lambda fields: scales * fields)
    widening, _ = select_widening(sample_fields, LINE, CASE_COUNT, use_squared_error=False)
    assert widening == pytest.approx(min(1 / width, MAX_WIDENING), rel=0.06)


def test_exact_or_wide_posterior_is_not_widened():
    assert [find_widening(make_sampler(1.0, seed)) for seed in range(5)] == [1] * 5
    assert find_widening(make_sampler(1.3)) == 1


def test_widening_that_adds_bias_is_rejected():
    """The truths lie on a lower bound, at which wider samples are clipped."""

    def clip_to_background(fields):
        fields[:, 0] = 0
        return np.maximum(fields + 0.5 * (fields != 0), 0)

    sample_fields = make_sampler(1.0, transform=clip_to_background)
    tried = []
    assert find_widening(lambda widening: tried.append(widening) or sample_fields(widening)) == 1
    assert max(tried) == MAX_WIDENING


@pytest.mark.parametrize(
    ("x", "transform"),
    [
        (Quantity("x", "", (12,), phases=(0.0, 1.0, 2.0)), lambda z: np.round(1 + z).clip(0, 2)),
        (Quantity("x", "", (12,), background=0.0), lambda z: np.maximum(z, 0)),
    ],
)
def test_phases_and_background_are_widened_only_if_narrow(x, transform):
    assert find_widening(make_sampler(0.7, transform=transform), x) == pytest.approx(1.43, abs=0.18)
    # The test of the score is at the 10% level.
    widenings = [find_widening(make_sampler(1.0, seed, transform), x) for seed in range(10)]
    assert widenings.count(1) >= 8


def test_repeated_rows_add_no_evidence():
    gains = np.random.default_rng(0).normal(0.1, size=(20, 2))
    expected = compute_gain_statistic(gains, 20)
    assert compute_gain_statistic(np.tile(gains, (8, 1)), 20) == pytest.approx(expected)
