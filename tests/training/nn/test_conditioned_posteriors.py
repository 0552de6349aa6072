"""Linear Gaussian problems with two nuisances, whose posteriors are known under any covariates."""

import numpy as np
import pytest
import torch

from insonify_sims.problem import Description, GaussianNoise, Quantity
from insonify_training.data.loaders import InMemoryLoader
from insonify_training.data.repeats import encode_measured_repeats
from insonify_training.engine.loop import run_training
from insonify_training.engine.trainer import Trainer
from insonify_training.settings import Budget, TrainingSettings
from toys import compute_rms

NOISE_STD = 0.7
NAMES = ("offset", "drift")
PATTERNS = 0.5 * np.stack([np.ones(8), np.linspace(-1.5, 1.5, 8)])
CASE_COUNT = 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "max_repeats"),
    [(Quantity.scalars(left="", right=""), None), (Quantity("line", "", (8,)), 8)],
    ids=["scalars", "line"],
)
def test_posterior_matches_closed_form_under_any_covariates(x, max_repeats, device):
    rng, size = np.random.default_rng(0), x.float_count
    prior = 0.6 ** abs(np.subtract.outer(range(size), range(size)))
    operator = np.repeat(np.eye(size), 8 // size, axis=0) * (size / 8) ** 0.5
    truth = rng.multivariate_normal(np.zeros(size), prior, 8000)
    nuisances = rng.normal(size=(8000, 2))
    y_clean = truth @ operator.T + nuisances @ PATTERNS
    params = [dict(zip(NAMES, row, strict=True)) for row in nuisances.tolist()]
    description = Description("linear", x, Quantity("y", "", (8,)), GaussianNoise(NOISE_STD))
    settings = TrainingSettings(width=12, max_repeats=max_repeats)
    arrays = (array[CASE_COUNT:].astype(np.float32) for array in (truth, y_clean))
    loader = InMemoryLoader.from_arrays(description, *arrays, settings, device, params[CASE_COUNT:])
    trainer = Trainer(loader, settings)
    run_training(trainer, Budget(steps=400))
    model = trainer.build_model()

    for known, repeat_count in [([], 1), ([0], 1), ([0, 1], 1), ([], 6), ([0, 1], 6)]:
        noise = NOISE_STD * rng.normal(size=(CASE_COUNT, repeat_count, 8))
        stacks = torch.as_tensor(y_clean[:CASE_COUNT, None] + noise, dtype=torch.float32)
        y = stacks.mean(dim=1).numpy()
        unknown = np.delete(PATTERNS, known, axis=0)
        errors = unknown.T @ unknown + np.eye(8) * NOISE_STD**2 / repeat_count
        information = operator.T @ np.linalg.inv(errors)
        covariance = np.linalg.inv(np.linalg.inv(prior) + information @ operator)
        means = (y - nuisances[:CASE_COUNT, known] @ PATTERNS[known]) @ information.T @ covariance
        std = np.sqrt(covariance.diagonal())

        conditions = [{NAMES[i]: row[NAMES[i]] for i in known} for row in params[:CASE_COUNT]]
        entries = [
            torch.as_tensor(model.description.covariates.encode_nuisances(conditions)),
            torch.cat([encode_measured_repeats(stack, model.description) for stack in stacks]),
        ]
        samples = model.sample(y, 300, 0, covariates=torch.cat(entries, dim=1)).numpy()
        deviations = (samples - samples.mean(axis=1, keepdims=True)).reshape(-1, size)
        assert compute_rms((samples.mean(axis=1) - means) / std) < 0.3
        assert compute_rms(deviations.std(axis=0) / std - 1) < 0.15
        assert compute_rms(np.corrcoef(deviations.T) - covariance / np.outer(std, std)) < 0.1
