"""The network for scalars on posteriors that are far from Gaussian, and known exactly."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from insonify_sims.problem import Description, GaussianNoise, Quantity
from insonify_training.data.loaders import InMemoryLoader
from insonify_training.engine.loop import run_training
from insonify_training.engine.trainer import Trainer
from insonify_training.model import ScoreModel
from insonify_training.settings import Budget, TrainingSettings

ROW_COUNT = 6000


def train_model(x, y, device, steps, **fields):
    scalars = Quantity.scalars(**{f"x{index}": "" for index in range(x.shape[1])})
    description = Description("scalars", scalars, Quantity("y", "", y.shape[1:]), **fields)
    settings = TrainingSettings(width=16, batch_size=256)
    loader = InMemoryLoader.from_arrays(description, np.float32(x), np.float32(y), settings, device)
    trainer = Trainer(loader, settings)
    run_training(trainer, Budget(steps=steps))
    return trainer.build_final_model()


def sample_posterior(model, y, sampler=None):
    settings = replace(model.sampler, sampler=sampler or model.sampler.sampler)
    return model.sample(np.float32([y]), 2000, 0, settings)[0].numpy()


@pytest.mark.slow
def test_two_moons_have_two_thin_crescents_under_every_sampler(device):
    rng = np.random.default_rng(0)

    def compute_centers(x):
        return np.stack([0.25 - abs(x.sum(axis=1)) / 2**0.5, (x[:, 1] - x[:, 0]) / 2**0.5], axis=1)

    x = rng.uniform(-1, 1, (ROW_COUNT, 2))
    angles = rng.uniform(-np.pi / 2, np.pi / 2, ROW_COUNT)
    offsets = rng.normal(0.1, 0.01, ROW_COUNT) * [np.cos(angles), np.sin(angles)]
    model = train_model(x, compute_centers(x) + offsets.T, device, 400)
    y = np.array([-0.2, 0.2])
    for sampler in (None, "ode", "ald"):
        samples = sample_posterior(model, y, sampler)
        radii = np.linalg.norm(y - compute_centers(samples), axis=1)
        assert np.mean(samples.sum(axis=1) > 0) == pytest.approx(0.5, abs=0.06)
        assert np.mean(abs(radii - 0.1) < 0.03) > 0.93


@pytest.mark.slow
def test_cauchy_noise_and_counts_over_six_decades_match_the_exact_posterior(device, tmp_path):
    rng = np.random.default_rng(0)
    x = np.stack([rng.uniform(size=ROW_COUNT), 10 ** rng.uniform(0, 6, ROW_COUNT)], axis=1)
    readings = x[:, :1] + 0.05 * rng.standard_cauchy((ROW_COUNT, 5))
    train_model(x, np.c_[readings, rng.poisson(x[:, 1])], device, 400).save(tmp_path)
    model = ScoreModel.load(tmp_path, device)
    assert model.sampler.sampler == "importance"
    y = [0.42, 0.47, 7.0, 0.4, 0.5, 1000]
    samples = sample_posterior(model, y)
    grid = np.linspace(0, 1, 2001)
    cdf = stats.cauchy(grid[:, None], 0.05).pdf(y[:5]).prod(axis=1).cumsum()
    assert stats.kstest(samples[:, 0], lambda v: np.interp(v, grid, cdf / cdf[-1])).statistic < 0.1
    assert stats.kstest(samples[:, 1], stats.gamma(1000).cdf).statistic < 0.15


@pytest.mark.slow
def test_constants_orders_integers_and_mass_on_a_bound_keep_their_support(device):
    rng = np.random.default_rng(0)
    ordered = np.sort(rng.uniform(size=(ROW_COUNT, 2)), axis=1)
    clipped = rng.normal(size=ROW_COUNT).clip(0)
    x = np.c_[ordered, clipped, rng.integers(1, 6, ROW_COUNT), np.full(ROW_COUNT, 3.3)]
    y_clean = np.c_[5 * ordered, clipped, x[:, 3], np.zeros(ROW_COUNT)]
    model = train_model(x, y_clean, device, 300, noise=GaussianNoise(0.5), missing=0.3)
    atom_mass = 0.5 * stats.norm(0, 0.5).pdf(0.2)
    slab_mass = stats.norm(0, 1.25**0.5).pdf(0.2) * stats.norm(0.16, 0.2**0.5).sf(0)
    for y in ([2.5, 2.5, 0.2, 2.5, 0], [2.5, 2.5, 0.2, 2.5, np.nan]):
        smaller, larger, clipped, integer, constant = sample_posterior(model, y).T
        assert (smaller <= larger).all()
        assert np.mean(larger - smaller) == pytest.approx(0.2 / np.pi**0.5, rel=0.2)
        assert np.mean(clipped == 0) == pytest.approx(atom_mass / (atom_mass + slab_mass), abs=0.1)
        assert set(integer) <= {1, 2, 3, 4, 5}
        assert np.mean(integer <= 2) == pytest.approx(0.5, abs=0.12)
        assert (constant == np.float32(3.3)).all()
