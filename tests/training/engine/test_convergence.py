"""A run stops early only when its validation loss is shown to have stopped improving."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from insonify_training.data.loaders import InMemoryLoader
from insonify_training.engine import convergence, loop
from insonify_training.engine.checkpoint import Checkpoint
from insonify_training.engine.convergence import Validation, has_converged, has_loss_risen
from insonify_training.engine.loop import run_training
from insonify_training.engine.optimizers import compute_learning_rate
from insonify_training.engine.trainer import Trainer, restart_schedule
from insonify_training.settings import Budget, TrainingSettings
from insonify_training.storage.paths import Location
from toys import Waves, simulate_rows

BATCH_SIZE = 64
ROW_COUNT = 312
STEPS = np.geomspace(250, 20_000, 45).astype(int)


def find_convergence_step(curve, seed, noise_std, scale=1.0, offset=0.0):
    """The examples' losses have a std of 1 around `curve`, and drift by `noise_std` a doubling."""
    rng = np.random.default_rng(seed)
    rows = rng.integers(ROW_COUNT, size=(16, BATCH_SIZE))
    row_losses, row_drifts = rng.normal(size=(2, ROW_COUNT))
    history = []
    for step in STEPS:
        noise = noise_std * (row_drifts * np.log2(step) + rng.normal(size=ROW_COUNT))
        noise -= noise_std * row_drifts * np.log2(STEPS[22])
        losses = curve(step) + (row_losses + noise)[rows].mean(axis=1)
        history.append(Validation(step, (scale * losses + offset).tolist()))
        if has_converged(history, BATCH_SIZE, ROW_COUNT):
            return step
    return None


def compute_plateau(step):
    return np.exp(-step / 300)


@pytest.mark.parametrize("curve", [compute_plateau, lambda step: abs(np.log(step / 1500))])
def test_plateau_or_rise_is_detected_at_any_scale_and_offset(curve):
    step = find_convergence_step(curve, 0, 0.03)
    assert convergence.MIN_STEPS <= step < 6000
    for scale, offset in [(1e-4, 0), (1, -3), (1e3, 1e6)]:
        assert find_convergence_step(curve, 0, 0.03, scale, offset) == step


@pytest.mark.parametrize("noise_std", [0.01, 0.1, 0.5])
def test_noise_does_not_stop_a_slowly_improving_loss(noise_std):
    def compute_slow_decline(step):
        return -0.03 * np.log2(step)

    steps = [find_convergence_step(compute_slow_decline, seed, noise_std) for seed in range(20)]
    assert sum(step is not None for step in steps) <= 1


def test_loss_spike_is_not_convergence():
    def compute_spiked_decline(step):
        return -0.03 * np.log2(step) + 10 * (step == STEPS[30])

    assert find_convergence_step(compute_spiked_decline, 0, 0.01) is None


@pytest.mark.parametrize("offset", [-5.0, 0.0, 100.0])
def test_rise_must_exceed_chance_and_tolerance_at_any_offset(offset):
    losses, noise = np.random.default_rng(0).normal(size=(2, 16)) / BATCH_SIZE**0.5
    losses += offset
    noise -= noise.mean()
    assert has_loss_risen(losses, losses + 0.03 + 0.1 * noise, BATCH_SIZE)
    assert not has_loss_risen(losses, losses + 0.03 + noise, BATCH_SIZE)
    assert not has_loss_risen(losses, losses + 0.001, BATCH_SIZE)


def shorten_intervals(patch):
    patch.setattr(convergence, "MIN_STEPS", 8)
    patch.setattr(loop, "VALIDATION_INTERVAL_STEPS", 2)


def make_trainer(checkpoint=None, learning_rate=1e-9, **values):
    """At the default rate the weights hardly change, so the loss is on a plateau."""
    problem = Waves.create_problem()
    settings = TrainingSettings(width=4, batch_size=8, learning_rate=learning_rate, **values)
    rows = simulate_rows(problem, 256)
    loader = InMemoryLoader.from_arrays(problem.description, *rows, settings, torch.device("cpu"))
    return Trainer(loader, settings, checkpoint)


@pytest.fixture
def short_intervals(monkeypatch):
    shorten_intervals(monkeypatch)
    monkeypatch.setattr("insonify_training.engine.trainer.VALIDATION_BATCHES", 4)
    monkeypatch.setattr(loop, "REPORT_INTERVAL_SECONDS", 0)


def record_rates(trainer, budget, **options):
    reports = []
    assert run_training(trainer, budget, reports.append, **options)
    return [report["learning_rate"] for report in reports if "learning_rate" in report]


@pytest.mark.usefixtures("short_intervals")
@pytest.mark.parametrize("schedule", ["decay", "constant"])
@pytest.mark.slow
def test_converged_run_cools_down_and_stops(schedule):
    trainer = make_trainer(schedule=schedule)
    rates = record_rates(trainer, Budget(steps=100), stop_at_convergence=True)
    assert (trainer.cooldown_step, trainer.steps) == (12, 36)
    assert trainer.build_model().training["converged"]
    budget_rates = [compute_learning_rate(trainer.settings, step / 100) for step in range(12, 37)]
    factors = np.linspace(1, 0, 25) if schedule == "decay" else np.ones(25)
    assert np.divide(rates[11:], budget_rates) == pytest.approx(factors)


@pytest.mark.usefixtures("short_intervals")
@pytest.mark.slow
def test_resumed_run_converges_at_the_same_step_unless_its_length_is_exact(tmp_path):
    budget, directory = Budget(steps=100), Location.parse(tmp_path)
    trainer = make_trainer()
    for until in (0.07, 0.15):
        assert not run_training(trainer, budget, until=until, stop_at_convergence=True)
        trainer.build_checkpoint().save(directory)
        trainer = make_trainer(Checkpoint.load(directory))
    assert run_training(trainer, budget, stop_at_convergence=True)
    assert trainer.steps == 36
    trainer = make_trainer(Checkpoint.load(directory))
    assert run_training(trainer, Budget(steps=38))
    assert (trainer.steps, trainer.build_model().training["converged"]) == (38, False)


@pytest.mark.usefixtures("short_intervals")
@pytest.mark.slow
def test_improving_run_is_unchanged():
    checkpoints = []
    for stop_at_convergence in (False, True):
        trainer = make_trainer(learning_rate=4e-3)
        run_training(trainer, Budget(steps=38), stop_at_convergence=stop_at_convergence)
        checkpoints.append(trainer.build_checkpoint().tensors)
    torch.testing.assert_close(*checkpoints, rtol=0, atol=0)


@pytest.mark.usefixtures("short_intervals")
def test_continued_run_warms_up_and_joins_the_longer_schedule():
    trainer = make_trainer()
    trainer.steps, trainer.cooldown_step = 200, 100
    trainer = make_trainer(restart_schedule(trainer.build_checkpoint()))
    rates = record_rates(trainer, Budget(steps=210))
    steps = np.arange(201, 211)
    longer_rates = [compute_learning_rate(trainer.settings, step / 210) for step in steps]
    warmup = np.minimum((steps - 199) / 6, 1)
    assert rates == pytest.approx(warmup * longer_rates, rel=1e-6, abs=0)


def run_converging_worker(rank, directory):
    torch.set_num_threads(1)
    shorten_intervals(pytest.MonkeyPatch())
    dist.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=2)
    trainer = make_trainer()
    assert run_training(trainer, Budget(steps=100), stop_at_convergence=True)
    assert (trainer.cooldown_step, trainer.steps) == (12, 36)
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_workers_stop_at_the_same_step(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_converging_worker, (tmp_path,), nprocs=2)
