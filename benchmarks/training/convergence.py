"""Compare a run that stops at convergence, and a continued run, with one that spends its budget.

    python benchmarks/training/convergence.py rod --rows 10000 --steps 30000

The budget is in steps, so that the result does not depend on the machine. Each run is scored on
the same unseen rows. It needs only the training core, and uses a GPU if there is one.
"""

import argparse

import numpy as np
import torch

from insonify_sims.problem import Array, Description, GaussianNoise, Quantity
from insonify_training.data.loaders import InMemoryLoader
from insonify_training.engine.loop import run_training
from insonify_training.engine.trainer import Trainer, restart_schedule
from insonify_training.metrics.tuning_objective import Cases, score_model
from insonify_training.model import get_default_device
from insonify_training.settings import Budget, TrainingSettings

TEST_CASES = 1000
SAMPLE_COUNT = 16
NOISE_STD = 0.05


def simulate_rod(row_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """A random modulus along a rod, and its displacement at ten points."""
    modulus = np.exp(0.1 * rng.normal(size=(row_count, 50)).cumsum(axis=1))
    return modulus, np.cumsum(0.2 / modulus, axis=1)[:, 4::5]


def simulate_discs(row_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """A disc of random position, radius and value, and its blurred image."""
    low, high = [4, 4, 2, 0.5], [12, 12, 4, 1.5]
    row, column, radius, value = rng.uniform(low, high, (row_count, 4)).T[..., None, None]
    pixels = np.arange(16)
    x = value * (np.hypot(pixels[:, None] - row, pixels - column) < radius)
    blur = np.exp(-(np.subtract.outer(pixels[::2], pixels) ** 2) / 8) / 5
    return x, blur @ x @ blur.T


SIMULATORS = {"rod": simulate_rod, "discs": simulate_discs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=SIMULATORS)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--runs", nargs="+", default=["converged", "continued"])
    arguments = parser.parse_args()

    rng = np.random.default_rng(0)
    simulate = SIMULATORS[arguments.problem]
    test_x, test_y = simulate(TEST_CASES, rng)
    test_y = test_y + NOISE_STD * rng.normal(size=test_y.shape)
    cases = Cases(test_x.astype(np.float32), test_y.astype(np.float32))
    x, y = (values.astype(np.float32) for values in simulate(arguments.rows, rng))
    quantities = Quantity("x", "", x.shape[1:]), Quantity("y", "", y.shape[1:])
    description = Description(arguments.problem, *quantities, GaussianNoise(NOISE_STD))
    settings = TrainingSettings(width=arguments.width)
    loader = InMemoryLoader.from_arrays(description, x, y, settings, get_default_device())

    baseline = None
    for run in ["whole", *arguments.runs]:
        trainer = Trainer(loader, settings)
        if run == "continued":
            run_training(trainer, Budget(steps=arguments.steps // 2))
            trainer = Trainer(loader, settings, restart_schedule(trainer.build_checkpoint()))
        run_training(trainer, Budget(steps=arguments.steps), stop_at_convergence=run == "converged")
        model = trainer.build_model()
        scores = score_model(model, model.sampler, cases, SAMPLE_COUNT, seed=0)
        baseline = baseline or scores
        change = scores.compare_to(baseline)
        print(
            f"{run}: {trainer.steps:,} steps, validation loss "
            f"{model.training['validation_loss']:.4f}, score {scores.value:.4f}, "
            f"{change.mean:+.2%} +- {change.standard_error:.2%}",
            flush=True,
        )


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    main()
