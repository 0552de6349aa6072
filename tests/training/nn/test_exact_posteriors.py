"""Linear Gaussian problems of every layout, whose posteriors are known exactly."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from insonify_sims.problem import Description, GaussianNoise, InputError, Quantity
from insonify_sims.problem.modalities import base as modality_base
from insonify_training.data.loaders import InMemoryLoader
from insonify_training.data.noise import add_noise
from insonify_training.engine.loop import run_training
from insonify_training.engine.trainer import Trainer
from insonify_training.metrics.calibration import MetricAccumulator
from insonify_training.model import ScoreModel
from insonify_training.seeding import create_generator
from insonify_training.settings import Budget, TrainingSettings
from toys import Squares, compute_rms, simulate_measurements, simulate_rows

LINE = Quantity("line", "m", (13,))
IMAGE = Quantity("image", "Pa", (5, 7))
WAVE = Quantity("wave", "Pa", (3, 5), is_complex=True)
PAIR = Quantity("pair", "", (2, 3, 6), channels=("a", "b"), channel_units=("um", "GPa"))
SCALARS = Quantity.scalars(depth="mm", width="m", speed="m/s")
WHITE = GaussianNoise(0.5)


def reshape_rows(rows, quantity):
    """Channels get very different units."""
    count = max(1, len(quantity.channels))
    units = np.repeat(1e4 ** (np.arange(count) - (count - 1) / 2), quantity.float_count // count)
    values = np.ascontiguousarray(rows * (units if count > 1 else 1), np.float32)
    return values.view(quantity.dtype).reshape(-1, *quantity.shape), units


def flatten_rows(values):
    return np.ascontiguousarray(values).view(np.float32).reshape(len(values), -1)


def train_model(description, x, y, device, steps):
    settings = TrainingSettings(width=12, batch_size=32)
    trainer = Trainer(InMemoryLoader.from_arrays(description, x, y, settings, device), settings)
    run_training(trainer, Budget(steps=steps))
    return trainer.build_final_model()


@pytest.mark.parametrize(
    ("x", "y", "noise", "stored"),
    [
        (LINE, IMAGE, GaussianNoise.correlated(0.5, 2, 2), False),
        (IMAGE, Quantity("fine", "V", (9, 11)), WHITE, True),
        (WAVE, WAVE, WHITE, False),
        (PAIR, LINE, WHITE, False),
        (SCALARS, replace(LINE, is_complex=True), WHITE, True),
        (LINE, SCALARS, WHITE, True),
    ],
)
@pytest.mark.slow
def test_posterior_matches_closed_form(x, y, noise, stored, device, tmp_path):
    rng, rows = np.random.default_rng(0), 6000
    cholesky = np.linalg.cholesky(
        0.7 ** abs(np.subtract.outer(range(x.float_count), range(x.float_count)))
    )
    operator = rng.normal(size=(y.float_count, x.float_count)) / x.float_count**0.5
    truth = rng.normal(size=(rows + 3, x.float_count)) @ cholesky.T
    zeros = torch.as_tensor(np.zeros((40_000, *y.shape), y.dtype))
    errors = flatten_rows(add_noise(zeros, noise, create_generator("cpu", 1)).numpy())
    clean = truth @ operator.T
    noisy = clean + errors[: rows + 3]
    information = operator.T @ np.linalg.inv(np.cov(errors.T))
    covariance = np.linalg.inv(np.linalg.inv(cholesky @ cholesky.T) + information @ operator)

    fields, units = reshape_rows(truth + 5, x)
    description = Description("linear", x, y, None if stored else noise)
    y_training = reshape_rows(noisy if stored else clean, y)[0]
    train_model(description, fields[:rows], y_training[:rows], device, 150).save(tmp_path)
    model, y_test = ScoreModel.load(tmp_path, device), reshape_rows(noisy[rows:], y)[0]
    assert not model.ood_detector.compute_scores(torch.as_tensor(y_test)).is_outlier.any()
    assert model.ood_detector.compute_scores(torch.as_tensor(50 * y_test)).is_outlier.all()
    std = np.sqrt(covariance.diagonal())
    for samples, measured in zip(model.sample(y_test, 600, 0).numpy(), noisy[rows:], strict=True):
        assert (samples.shape[1:], samples.dtype) == (x.shape, x.dtype)
        actual = flatten_rows(samples) / units - 5
        assert compute_rms((actual.mean(axis=0) - covariance @ information @ measured) / std) < 0.3
        assert compute_rms(actual.std(axis=0) / std - 1) < 0.15
        assert compute_rms(np.corrcoef(actual.T) - covariance / np.outer(std, std)) < 0.1

    accumulator = MetricAccumulator(x, fields[:100], 0)
    for index, samples in enumerate(model.sample(reshape_rows(noisy[:100], y)[0], 20, 0).numpy()):
        accumulator.add(accumulator.evaluator.evaluate_case(samples, fields[index], index))
    assert accumulator.compute_report().failures == []


@pytest.mark.slow
def test_two_valued_field_with_missing_values_matches_exact_posterior(device):
    description = replace(Squares.create_problem().description, few_parameters=False, missing=0.3)
    model = train_model(description, *simulate_rows(Squares.create_problem(), 2000), device, 500)
    y = simulate_measurements(Squares, 12)
    y[:, 0, :5] = np.nan
    samples = model.sample(y, 200, 0).numpy()
    assert set(np.unique(samples)) == {2, 5}
    expected_means = [Squares.compute_posterior(measurement)[0] for measurement in y]
    assert compute_rms(samples.mean(axis=1) - expected_means) < 0.3


@pytest.mark.slow
def test_samples_of_positive_and_bounded_scalars_stay_in_support(device):
    rng = np.random.default_rng(0)
    x = np.stack([10 ** rng.uniform(-3, 3, 4000), rng.uniform(0, 1, 4000)], 1, dtype="f")
    y = np.stack([np.log10(x[:, 0]), x[:, 1]], axis=1)
    description = Description("a", Quantity.scalars(k="", ratio=""), replace(LINE, shape=2), WHITE)
    samples = train_model(description, x, y, device, 300).sample(np.float32([[-1, 1]]), 1000, 0)[0]
    assert np.log10(samples[:, 0].numpy()).std() == pytest.approx(0.5, rel=0.2)
    assert -0.01 < samples[:, 1].min() < samples[:, 1].max() < 1.02


def test_three_dimensional_fields_are_refused_by_name():
    with pytest.raises(InputError, match=r"x \(stiffness\) has shape \(8, 8, 8\), and 3-D fields"):
        Description("a", Quantity("stiffness", "", (8, 8, 8)), LINE, WHITE)


def test_denoised_state_is_clamped_to_the_priors_range(device):
    x = np.random.default_rng(0).random((200, *IMAGE.shape), np.float32)
    model = train_model(Description("stray", IMAGE, IMAGE, WHITE), x, x, device, steps=5)
    network, clean = model.network, torch.as_tensor(x[:4], device=device)
    with torch.no_grad():
        states = network.normalize(torch.as_tensor(x, device=device))
        denoised = network.denoise(1e4 * states[:4], clean.new_ones(1), network.encode(clean))
    assert denoised.abs().max() < 1.2 * states.abs().max()


@pytest.mark.parametrize("y_shape", [(5, 6, 7), (10, 12, 14)])
def test_grid_network_samples_a_volume(y_shape, device, monkeypatch):
    """Descriptions refuse volumes, which the readers and figures do not support."""
    monkeypatch.setattr(modality_base, "MAX_GRID_DIMENSIONS", 3)
    rng, noise_std = np.random.default_rng(0), 0.5
    x = rng.normal(size=(2000, 5, 6, 7)).astype(np.float32)
    repeats = y_shape[0] // 5
    y_clean = np.kron(x, np.ones((repeats,) * 3, np.float32))
    quantities = Quantity("x", "", x.shape[1:]), Quantity("y", "", y_shape)
    description = Description("volume", *quantities, GaussianNoise(noise_std))
    settings = TrainingSettings(width=4, batch_size=8)
    loader = InMemoryLoader.from_arrays(description, x, y_clean, settings, device)
    trainer = Trainer(loader, settings)
    run_training(trainer, Budget(steps=30))
    assert any(isinstance(module, torch.nn.Conv3d) for module in trainer.network.modules())
    samples = trainer.build_model().sample(y_clean[:1], 200, 0)[0].numpy()
    information = repeats**3 / noise_std**2
    std = (1 + information) ** -0.5
    assert compute_rms(samples.mean(axis=0) - x[0] * information * std**2) < 0.6 * std
    assert compute_rms(samples.std(axis=0)) == pytest.approx(std, rel=0.2)
