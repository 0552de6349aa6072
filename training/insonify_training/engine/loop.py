"""The training loop: it spends a budget, with periodic reports, validations and checkpoints."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from insonify_sims.problem import InsonifyError
from insonify_training.engine.optimizers import CONVERGED_LENGTH_RATIO, WARMUP_FRACTION
from insonify_training.engine.trainer import Trainer
from insonify_training.settings import Budget

REPORT_INTERVAL_SECONDS = 1.0
VALIDATION_INTERVAL_STEPS = 250
CHECKPOINT_INTERVAL_SECONDS = 60.0
CHECKPOINT_INTERVAL_FRACTION = 0.1
MAX_CHECKPOINT_OVERHEAD = 0.03
"""The largest fraction of the time that validating and saving may take."""
MAX_CHECKPOINT_DELAY_SECONDS = 600.0
"""One slow save, as during a storage outage, must not postpone the next for longer."""


class Progress(NamedTuple):
    steps: int
    seconds: float


class LoopStatus(NamedTuple):
    seconds: float
    should_stop: bool
    should_save: bool
    cooldown_step: int


def run_training(
    trainer: Trainer,
    budget: Budget,
    report: Callable[[dict[str, float]], object] = lambda metrics: False,
    save_checkpoint: Callable[[], None] = lambda: None,
    until: float = 1.0,
    stop_at_convergence: bool = False,
) -> bool:
    """Train until the fraction `until` of the budget is spent, or until `report` returns true.

    With `stop_at_convergence`, a run whose validation loss has stopped improving lowers its rate
    to zero before the budget's end. Only worker 0 reports, validates and keeps the time. Every
    worker calls `save_checkpoint`, periodically and at the end.

    Returns:
        Whether the run is finished.
    """
    if not stop_at_convergence:
        trainer.cooldown_step = 0
    start_time = time.perf_counter() - trainer.seconds
    last_report = last_save = Progress(trainer.steps, trainer.seconds)
    save_seconds = 0.0
    should_stop = False
    loss_sum = torch.zeros((), device=trainer.device)
    is_main = trainer.rank == 0

    def report_validation() -> bool:
        return bool(report({"validation_loss": _require_finite(trainer.validate(), trainer)}))

    while not should_stop and _compute_progress(trainer, budget) < until:
        loss_sum += trainer.step(budget.compute_progress(trainer.steps + 0.5, trainer.seconds))
        trainer.seconds = time.perf_counter() - start_time
        fraction = budget.compute_progress(trainer.steps, trainer.seconds)

        is_report_due = trainer.seconds - last_report.seconds >= REPORT_INTERVAL_SECONDS
        progress = _compute_progress(trainer, budget)
        if is_main and (is_report_due or progress >= 1):
            step_count = trainer.steps - last_report.steps
            loss = _require_finite(float(loss_sum) / step_count, trainer)
            # Reading the loss synchronizes with a GPU.
            trainer.seconds = time.perf_counter() - start_time
            example_count = step_count * trainer.settings.batch_size
            metrics = {
                "loss": loss,
                "examples_per_second": example_count / (trainer.seconds - last_report.seconds),
                "learning_rate": trainer.compute_learning_rate(fraction),
                "progress": min(progress, 1),
                "seconds_left": trainer.seconds * max(0, 1 / progress - 1),
            }
            should_stop = bool(report(metrics))
            loss_sum.zero_()
            last_report = Progress(trainer.steps, trainer.seconds)

        # A small dataset overfits long before the next checkpoint.
        if is_main and _is_validation_due(trainer):
            should_stop |= report_validation()
            # A rising rate would mask a gain, and a later cooldown would outlast the budget.
            can_cool_down = 2 * WARMUP_FRACTION <= fraction < 1 / CONVERGED_LENGTH_RATIO
            if trainer.track_convergence() and stop_at_convergence and can_cool_down:
                trainer.cooldown_step = trainer.cooldown_step or trainer.steps

        should_save = _is_checkpoint_due(
            trainer.seconds - last_save.seconds,
            fraction - budget.compute_progress(*last_save),
            save_seconds,
        )
        if trainer.worker_count > 1:
            trainer.seconds, should_stop, should_save, trainer.cooldown_step = _broadcast_status(
                trainer, should_stop, should_save
            )
        if should_save or should_stop or _compute_progress(trainer, budget) >= until:
            if is_main:
                should_stop |= report_validation()
            save_checkpoint()
            save_seconds = time.perf_counter() - start_time - trainer.seconds
            last_save = Progress(trainer.steps, trainer.seconds + save_seconds)
            if trainer.worker_count > 1:
                should_stop = _broadcast_status(trainer, should_stop, should_save).should_stop
    return _compute_progress(trainer, budget) >= 1


def _compute_progress(trainer: Trainer, budget: Budget) -> float:
    """Return the completed fraction of the run, which convergence may have shortened."""
    fraction = budget.compute_progress(trainer.steps, trainer.seconds)
    if not trainer.cooldown_step:
        return fraction
    return max(fraction, trainer.steps / (CONVERGED_LENGTH_RATIO * trainer.cooldown_step))


def _is_validation_due(trainer: Trainer) -> bool:
    history = trainer.validation_history
    last_step = history[-1].step if history else trainer.restart_step
    return trainer.steps >= last_step + max(VALIDATION_INTERVAL_STEPS, last_step // 10)


def _is_checkpoint_due(
    elapsed_seconds: float, elapsed_fraction: float, save_seconds: float
) -> bool:
    min_interval = min(save_seconds / MAX_CHECKPOINT_OVERHEAD, MAX_CHECKPOINT_DELAY_SECONDS)
    return elapsed_seconds >= min_interval and (
        elapsed_seconds >= CHECKPOINT_INTERVAL_SECONDS
        or elapsed_fraction >= CHECKPOINT_INTERVAL_FRACTION
    )


def _require_finite(loss: float, trainer: Trainer) -> float:
    if not math.isfinite(loss):
        raise InsonifyError(
            f"Training diverged by step {trainer.steps}: the loss is {loss}. Lower learning_rate "
            f"from {trainer.settings.learning_rate:g}."
        )
    return loss


def _broadcast_status(trainer: Trainer, should_stop: bool, should_save: bool) -> LoopStatus:
    """Return worker 0's status."""
    values = [trainer.seconds, should_stop, should_save, trainer.cooldown_step]
    message = torch.tensor(values, dtype=torch.float64, device=trainer.device)
    dist.broadcast(message, src=0)
    seconds, stop_flag, save_flag, cooldown_step = message.tolist()
    return LoopStatus(seconds, bool(stop_flag), bool(save_flag), int(cooldown_step))
