"""The general network's options: sharp heads, separate modes, constants and heavy-tailed y."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from insonify_sims.problem import Covariates, Description, GaussianNoise, Quantity
from insonify_sims.problem.modalities import base as modality_base
from insonify_training.data.loaders import InMemoryLoader
from insonify_training.engine.loop import run_training
from insonify_training.engine.trainer import Trainer
from insonify_training.model import ScoreModel
from insonify_training.nn.features.custom import CustomEncoder
from insonify_training.nn.heads.background import BackgroundHead
from insonify_training.settings import Budget, TrainingSettings
from toys import Echoes, Squares, compute_rms, simulate_rows

POSITIONS = np.arange(16)
ROW_COUNT = 8000


def build_description(x, y, noise_std=None, **declarations):
    return Description(
        "field",
        Quantity("x", "", x.shape[1:], **declarations),
        Quantity("y", "", y.shape[1:]),
        noise_std and GaussianNoise(noise_std),
    )


def build_trainer(description, x, y, device="cpu", encoder=None):
    settings = TrainingSettings(width=8)
    x, y = x.astype(description.x.dtype), y.astype(description.y.dtype)
    loader = InMemoryLoader.from_arrays(description, x, y, settings, torch.device(device))
    return Trainer(loader, settings, encoder=encoder)


def train_model(description, x, y, steps, device="cpu", encoder=None):
    trainer = build_trainer(description, x, y, device, encoder)
    run_training(trainer, Budget(steps=steps))
    return trainer.build_model()


def draw_samples(model, y, count):
    return model.sample(np.float32(y), count, 0).numpy()


def build_bars(starts, values):
    """Return lines that are 0 but for five pixels from each start."""
    offsets = POSITIONS - np.reshape(starts, (-1, 1))
    return ((offsets >= 0) & (offsets < 5)) * np.reshape(values, (-1, 1)).astype(float)


def draw_bumps(rng, count):
    centers, heights = rng.uniform((4, 0.8), (12, 1.2), (count, 2)).T[..., None]
    return heights * np.exp(-((POSITIONS - centers) ** 2) / 8)


@pytest.mark.slow
def test_three_phases_match_the_exact_posterior(device):
    rng, noise_std = np.random.default_rng(0), 0.6
    fields = build_bars(*zip(*itertools.product(range(12), (1, 2)), strict=True))
    x = fields[rng.integers(len(fields), size=ROW_COUNT)]
    model = train_model(build_description(x, x, noise_std), x, x, 200, device)
    y = x[:20] + noise_std * rng.normal(size=(20, 16))
    samples = draw_samples(model, y, 100)
    weights = np.exp(-((y[:, None] - fields) ** 2).sum(axis=2) / (2 * noise_std**2))
    weights /= weights.sum(axis=1, keepdims=True)
    assert set(np.unique(samples)) == {0, 1, 2}
    for phase in (1, 2):
        assert compute_rms((samples == phase).mean(axis=1) - weights @ (fields == phase)) < 0.07
    assert (samples[:, :, None] == fields).all(axis=3).any(axis=2).mean() > 0.7


@pytest.mark.slow
def test_bodies_on_a_background_at_the_lower_bound_are_sharp(device):
    rng, noise_std = np.random.default_rng(0), 0.3
    x = build_bars(rng.integers(12, size=ROW_COUNT), rng.uniform(2, 4, ROW_COUNT))
    description = build_description(x, x, noise_std, background=0)
    model = train_model(description, x, x, 600, device)
    # Far from the prior's bounds, a body's posterior is normal around the mean of its five values.
    truth = build_bars(rng.integers(12, size=30), rng.uniform(2.5, 3.5, 30))
    y = truth + noise_std * rng.normal(size=truth.shape)
    samples = draw_samples(model, y, 100)
    is_body = truth != 0
    assert ((samples != 0) == is_body[:, None]).all(axis=2).mean() > 0.95
    bodies = samples.swapaxes(1, 2)[is_body].reshape(30, 5, -1)
    exact_means, exact_std = y[is_body].reshape(30, 5).mean(axis=1), noise_std / 5**0.5
    assert compute_rms(bodies.mean(axis=(1, 2)) - exact_means) < 0.4 * exact_std
    assert bodies.mean(axis=1).std(axis=1).mean() == pytest.approx(exact_std, rel=0.25)
    assert np.median(bodies.std(axis=1)) < 0.1 * exact_std


@pytest.mark.slow
def test_sign_ambiguity_gives_two_modes_with_their_weights(device):
    rng, positive_fraction = np.random.default_rng(0), 0.7
    signs = np.where(rng.random((ROW_COUNT, 1)) < positive_fraction, 1, -1)
    x = signs * draw_bumps(rng, ROW_COUNT)
    model = train_model(build_description(x, x, 0.05), x, x**2, 250, device)
    bumps = draw_bumps(rng, 4)[:, None]
    projections = (draw_samples(model, bumps[:, 0] ** 2, 400) * bumps).sum(2) / (bumps**2).sum(2)
    assert (projections > 0).mean(axis=1) == pytest.approx(positive_fraction, abs=0.1)
    assert (abs(abs(projections) - 1) < 0.5).mean() > 0.97


@pytest.mark.slow
def test_counts_over_six_decades_give_the_exact_posterior():
    rng = np.random.default_rng(0)
    x = 10 ** rng.uniform(0, 6, (ROW_COUNT, 8))
    y = rng.poisson(x)
    samples = draw_samples(
        train_model(build_description(x, y), x, y, 500), np.full((1, 8), 1000), 200
    )
    # Under a log-uniform prior, the posterior is a gamma distribution: 1000 +- 32.
    assert samples.mean() == pytest.approx(1000, abs=32)
    assert 25 < samples.std() < 100


@pytest.mark.slow
def test_cauchy_noise_gives_the_exact_posterior():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROW_COUNT, 1)) * np.ones(16)
    y = x + 0.3 * rng.standard_cauchy(x.shape)
    samples = draw_samples(train_model(build_description(x, y), x, y, 30), y[:20], 100).mean(axis=2)
    levels = np.linspace(-4, 4, 801)
    weights = np.exp(-(levels**2) / 2) / (0.09 + (y[:20, :, None] - levels) ** 2).prod(axis=1)
    weights /= weights.sum(axis=1, keepdims=True)
    mean = weights @ levels
    std = np.sqrt(weights @ levels**2 - mean**2)
    assert compute_rms((samples.mean(axis=1) - mean) / std) < 0.7
    assert np.median(samples.std(axis=1) / std) < 1.3


def test_constants_are_exact_in_samples_and_ignored_in_y(tmp_path):
    rng = np.random.default_rng(0)
    units = np.reshape([1e-12, 1e12, 0], (3, 1))
    x = units * rng.normal(size=(500, 3, 4))
    x[:, 0, 1], x[:, 2] = 3e-12, 0.1
    y = np.c_[x[:, 1] / 1e12 + 0.3 * rng.normal(size=(500, 4)), np.full(500, 0.7)]
    description = build_description(x, y, channels=("small", "large", "constant"))
    train_model(description, x, y, 10).save(tmp_path)
    model = ScoreModel.load(tmp_path, "cpu")
    samples = draw_samples(model, [[1, 1, 1, 1, 0.7]], 300)[0]
    assert (samples[:, 0, 1] == np.float32(3e-12)).all()
    assert (samples[:, 2] == np.float32(0.1)).all()
    assert np.std(samples[:, 0, 0] / 1e-12) == pytest.approx(1, rel=0.25)
    assert np.mean(samples[:, 1] / 1e12) == pytest.approx(1 / 1.09, abs=0.1)
    assert np.array_equal(draw_samples(model, [[1, 1, 1, 1, 9]], 300)[0], samples)


def test_smooth_unimodal_fields_keep_the_plain_network():
    rng = np.random.default_rng(0)
    # The tails of these bumps round to exactly 1, which is no background.
    bumps = 1 + draw_bumps(rng, ROW_COUNT) ** 4 * rng.normal(size=(ROW_COUNT, 1))
    for x in (rng.normal(size=(ROW_COUNT, 16)).cumsum(axis=1), bumps):
        assert "field" not in build_trainer(build_description(x, x, 0.3), x, x).architecture


@pytest.mark.parametrize(("toy", "recipe"), [(Squares, "latent"), (Echoes, "beamforming")])
def test_image_recipes_get_the_head_or_fall_back(toy, recipe):
    problem = toy.create_problem()
    description = replace(problem.description, x=replace(problem.description.x, phases=None))
    x, y = simulate_rows(problem, 100)
    model = train_model(description, x, y, 1)
    assert model.architecture["recipe"] == recipe
    assert np.isin(model.sample(y[:1], 8, 0), (2, 5)).all()
    for modulus, option in ((np.arange(100) % 2 + 5, "phases"), (np.arange(100) + 5, "background")):
        architecture = build_trainer(
            description, np.where(x == 2, 2, modulus[:, None, None]), y
        ).architecture
        assert (architecture["recipe"], architecture["field"][option][0]) == ("grid", 2)


@pytest.mark.parametrize(
    ("values", "has_encoder"), [((1, 2), True), (np.linspace(1, 2, 50), False)]
)
def test_signed_bodies_in_a_volume_are_saved_and_sampled(
    values, has_encoder, tmp_path, monkeypatch
):
    monkeypatch.setattr(modality_base, "MAX_GRID_DIMENSIONS", 3)
    rng = np.random.default_rng(0)
    x = np.zeros((400, 3, 4, 5))
    x[:, :2, :3, 1:4] = (rng.choice((-1, 1), 400) * rng.choice(values, 400)).reshape(-1, 1, 1, 1)
    x[::2] = np.roll(x[::2], 1, axis=3)
    encoder = CustomEncoder(lambda _: torch.nn.Flatten(), "flatten") if has_encoder else None
    model = train_model(build_description(x, x, 0.1), x, abs(x), 1, encoder=encoder)
    assert model.architecture["field"]["components"] > 1
    model.save(tmp_path)
    samples = draw_samples(ScoreModel.load(tmp_path, "cpu", lambda _: encoder), abs(x[:1]), 4)
    assert np.array_equal(samples, draw_samples(model, abs(x[:1]), 4))
    assert np.isin(samples, x).all() == (len(values) == 2)
    assert not samples[..., 2, :, :].any()


def test_background_head_extends_each_channel_and_inverts():
    x = torch.tensor([1500.0, 0.0]).view(1, 2, 1, 1).repeat(16, 1, 6, 7)
    x[1:, :, 1:3, 2:5] = 1 + torch.arange(30.0).view(15, 2, 1, 1)
    head = BackgroundHead(
        Quantity("x", "", (2, 6, 7), channels=("speed", "loss")), (1500, 0), Covariates()
    )
    head.fit(x)
    states = head.normalize(x)
    assert states[..., 2:].std(dim=(1, 2)).max() < 1e-5
    torch.testing.assert_close(head.denormalize(states), x)
