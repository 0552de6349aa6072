from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import kstest

from insonify_sims.problem import Description, GaussianNoise, Quantity
from insonify_training.data.batches import DatasetSplit
from insonify_training.data.masking import mask_randomly
from insonify_training.data.noise import add_noise
from insonify_training.modalities.base import get_training_modality
from toys import Echoes

SHAPE = (16, 16)
RAMPS = Description(
    "ramps",
    Quantity("modulus", "kPa", SHAPE),
    Quantity("displacement", "cm", SHAPE),
    GaussianNoise((0.025, 0.1)),
    missing=0.5,
)


def simulate_ramps(count, generator):
    """A compressed block with a bump somewhere."""
    rows, columns = torch.tensor(np.indices(SHAPE) / 15, dtype=torch.float32)
    row, column = torch.rand(2, count, 1, 1, generator=generator)
    return rows - 1 + 0.1 * (-((rows - row) ** 2 + (columns - column) ** 2) / 0.05).exp()


def fit_detector(description, y_clean, device="cpu"):
    y, rows = y_clean.to(device), torch.arange(len(y_clean), device=device)
    training, validation = (
        DatasetSplit(description, y, y, split_rows) for split_rows in (rows[8:], rows[:8])
    )
    detector_class = get_training_modality(description).ood_detector_class
    return detector_class.fit(training, validation, torch.Generator(device).manual_seed(0))


@pytest.fixture(scope="module")
def detector():
    return fit_detector(RAMPS, simulate_ramps(4000, torch.Generator().manual_seed(1)))


@pytest.fixture(scope="module")
def y():
    generator = torch.Generator().manual_seed(2)
    return add_noise(simulate_ramps(3000, generator), RAMPS.noise, generator)


def test_true_measurements_have_uniform_p_values_and_no_outliers(y, device):
    detector = fit_detector(RAMPS, simulate_ramps(4000, torch.Generator().manual_seed(1)), device)
    masked = mask_randomly(y, RAMPS, torch.Generator().manual_seed(3), complete_fraction=0)
    for batch in (y, masked):
        scores, is_outlier = detector.compute_scores(batch)
        assert not is_outlier.any()
        assert kstest(scores, "uniform").statistic < 0.05
        assert 0.003 < (scores < 0.01).float().mean() < 0.02


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda y: 10 * y, "its values are about 10 times too large (they must be in cm)"),
        (lambda y: 1.6 * y, "times too large"),
        (lambda y: y / 100, "its values are about 100 times too small"),
        (lambda y: y * 1e30, "too large"),
        (lambda y: -y, "its sign is reversed"),
        (lambda y: y.flip(1), "it is upside down"),
        (lambda y: y.mT, "its rows and columns are swapped"),
        (lambda y: -y.flip(1), "its sign is reversed and it is upside down"),
        (lambda y: -1e4 * y, "10,000 times too large (they must be in cm) and its sign"),
        (lambda y: y + 3, "it has a constant offset"),
        (lambda y: 0 * y, "only zeros"),
        (lambda y: y.flatten(1).sort().values.view(y.shape).roll(5, 1).mT, "another problem"),
    ],
)
def test_gross_mistake_is_an_outlier_with_its_cause(detector, y, mistake, cause):
    outliers = mistake(y[:200])
    assert detector.compute_scores(outliers).is_outlier.all()
    assert all(cause in detector.explain_outlier(measurement) for measurement in outliers[:5])


@pytest.mark.parametrize(
    "mismatch",
    [
        lambda y: 1.1 * y,
        lambda y: y + 0.06,
        lambda y: y + 0.12 * torch.randn(y.shape, generator=torch.Generator().manual_seed(4)),
    ],
)
def test_mild_mismatch_has_a_low_p_value_but_is_no_outlier(detector, y, mismatch):
    scores, is_outlier = detector.compute_scores(mismatch(y[:200]))
    assert not is_outlier.any()
    assert scores.median() < 0.02


def test_noise_free_measurement_is_no_outlier(detector):
    y_clean = simulate_ramps(200, torch.Generator().manual_seed(5))
    assert not detector.compute_scores(y_clean).is_outlier.any()


def test_conjugation_and_zeroed_sensor_are_named():
    description = replace(Echoes.create_problem().description, symmetries=()).with_noise(0.1)
    clean = torch.tensor(Echoes.echoes, dtype=torch.complex64).repeat(33, 1, 1)
    detector = fit_detector(
        description, clean[torch.randperm(len(clean), generator=torch.manual_seed(0))]
    )
    y = add_noise(clean[:64], description.noise, torch.Generator().manual_seed(6))
    assert not detector.compute_scores(y).is_outlier.any()
    assert detector.compute_scores(y.conj_physical()).is_outlier.all()
    assert "conjugated" in detector.explain_outlier(y[0].conj_physical())
    y[0, :, 3] = 0
    assert detector.compute_scores(y[:2]).is_outlier.tolist() == [True, False]
    assert "must be NaN" in detector.explain_outlier(y[0])
    assert detector.get_example(9).shape == (3, 8)


def test_relative_measurement_accepts_offsets_but_not_zeroed_values():
    ramp = torch.linspace(1, 2, 12)[:, None].expand(12, 9)
    y = torch.linspace(0.5, 2, 800)[:, None, None] * ramp
    image = Quantity("u", "mm", (12, 9))
    description = Description("a", image, image, GaussianNoise(0.01), missing=0.3, relative=True)
    detector = fit_detector(description, y)
    inlier = detector.get_example(3) + 40
    masked, zeroed = inlier.clone(), inlier.clone()
    masked[:3], zeroed[:2, :2], zeroed[5, 5] = torch.nan, 0, 0
    scores = detector.compute_scores(torch.stack([inlier, masked, zeroed]))
    assert scores.is_outlier.tolist() == [False, False, True]
    assert "exactly zero" in detector.explain_outlier(zeroed)
    assert "1,000 times too large" in detector.explain_outlier(1000 * ramp + 1e4)


def fit_to_pairs(draw_rows):
    """Fit to imported rows, which hold any noise that they have."""
    y = torch.tensor(draw_rows(np.random.default_rng(0), 4000), dtype=torch.float32)
    quantity = Quantity("y", "", y.shape[1:])
    return fit_detector(Description("a", quantity, quantity, origin="imported"), y)


def draw_measurements(draw_rows, count):
    return torch.tensor(draw_rows(np.random.default_rng(1), count), dtype=torch.float32)


def compute_outlier_rate(detector, y):
    return float(detector.compute_scores(y).is_outlier.float().mean())


def draw_cauchy(rng, count):
    return rng.normal(size=(count, 1)) + 0.1 * rng.standard_cauchy((count, 10))


def draw_counts(rng, count):
    return rng.poisson(10 ** rng.uniform(0, 6, (count, 1)), (count, 10))


def draw_mixed_units(rng, count):
    return rng.uniform(1, 2, (count, 3)) * [1e9, 0.3, 1e-3]


def draw_with_constant(rng, count):
    return np.c_[rng.normal(size=(count, 6)), np.full(count, 5)]


def draw_blurred(rng, count):
    distances = np.subtract.outer(np.arange(32), np.arange(32))
    return rng.normal(size=(count, 32)) @ np.exp(-(distances**2) / 18)


@pytest.mark.parametrize(
    ("draw_rows", "mistake", "min_rate", "cause"),
    [
        (draw_cauchy, lambda y: 1000 * y, 0.99, "times too large"),
        (draw_counts, lambda y: 1000 * y, 0.75, "times too large"),
        (draw_mixed_units, lambda y: y * torch.tensor([1, 1, 1e3]), 1, "value 3 of 3 is"),
        (draw_with_constant, lambda y: y + 0.1, 1, "value 7 of 7 was constant"),
        (draw_blurred, lambda y: y + 30 * (torch.arange(32) == 4), 1, "value 5 of 32 is"),
        (
            draw_blurred,
            lambda y: y + (-1) ** torch.arange(32) + 30 * (torch.arange(32) == 4),
            1,
            "noisier",
        ),
        (draw_blurred, lambda y: y + 0.01 * (-1) ** torch.arange(32), 1, "--set noise=STD"),
    ],
)
def test_distances_reveal_mistakes_with_few_false_alarms(draw_rows, mistake, min_rate, cause):
    detector = fit_to_pairs(draw_rows)
    y = draw_measurements(draw_rows, 2000)
    assert compute_outlier_rate(detector, y) < 0.01
    outliers = mistake(y[:300])
    assert compute_outlier_rate(detector, outliers) >= min_rate
    assert detector.compute_scores(outliers).p_value.median() < 0.003
    assert cause in detector.explain_outlier(outliers[0])


def test_origin_is_typical_of_two_centered_values():
    detector = fit_to_pairs(lambda rng, count: rng.normal(size=(count, 2)))
    p_values, is_outlier = detector.compute_scores(torch.zeros(1, 2))
    assert p_values > 0.1
    assert not is_outlier
