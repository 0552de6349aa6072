"""Run a study's trials on Ray, checkpoint each result, and log it as a child run in MLflow."""

import json
from functools import partial
from pathlib import Path

import numpy as np

from insonify.cluster.tasks import map_unordered
from insonify.core.logs import get_logger
from insonify.core.progress import show_progress
from insonify.structural_design.result import summarize_trial
from insonify.structural_design.worker import run_trial_task
from insonify.tracking.runs import Run
from insonify_sims.design.study import HistoryEntry, Study, Trial, TrialResult
from insonify_sims.design.terms import Design
from insonify_sims.problem import Schema, map_names
from insonify_training.storage.paths import write_atomically

logger = get_logger(__name__)

MAX_LOGGED_ITERATIONS = 300

# fmt: off
TRIAL_RESULT = Schema(TrialResult, "Outcome", map_names(
    "trial", "design", "initial", "final", "verified", "degree", "unknowns", "holds", "history",
    ("metrics", "facts"), "seconds",
))
# fmt: on


def run_trials(
    study: Study, workers: int | None, checkpoint_directory: Path, run: Run
) -> list[TrialResult]:
    """Run the trials that have no checkpoint, and return the results of all trials in order."""
    trials = study.list_trials()
    paths = [checkpoint_directory / f"trial-{index}.npz" for index in range(len(trials))]
    pending_indices = [index for index, path in enumerate(paths) if not path.exists()]
    pending_trials = [trials[index] for index in pending_indices]
    finished_count = len(trials) - len(pending_trials)
    if finished_count:
        logger.info(f"Resuming: {finished_count} of {len(trials)} trials are done.")
    task = partial(run_trial_task, study)
    try:
        with show_progress("Designing", len(trials), finished_count) as update_progress:
            for index, result in map_unordered(task, pending_trials, workers):
                _save_trial_result(result, paths[pending_indices[index]])
                _log_trial_result(result, run)
                finished_count += 1
                update_progress(advance=1, note=f"{result.trial}: {result.reduction:,.3g}x")
                run.metric_logger.progress["progress"] = finished_count / len(trials)
    except KeyboardInterrupt:
        logger.info("Finished trials are kept; the same command resumes.")
        raise
    return [_load_trial_result(path) for path in paths]


def get_trial_metrics(result: TrialResult) -> dict[str, float]:
    return {name: float(value) for name, value in summarize_trial(result).items()}


def _log_trial_result(result: TrialResult, parent_run: Run) -> None:
    run = parent_run.start_child(str(result.trial))
    run.log_settings({"start": result.trial.start} | result.trial.hyperparameters)
    stride = 1 + len(result.history) // MAX_LOGGED_ITERATIONS
    steps = range(0, len(result.history), stride)
    history = [(step, {"objective": result.history[step].objective}) for step in steps]
    run.log_metrics(*history, (0, get_trial_metrics(result)))
    run.end()


def _save_trial_result(result: TrialResult, path: Path) -> None:
    """Store the design as arrays, and the other fields as JSON under the key "rest"."""
    record = TRIAL_RESULT.encode(result)
    design = record.pop("design")
    arrays = {"rest": json.dumps(record), "nodes": design.nodes, "stiffness": design.stiffness}
    write_atomically(path, lambda file: np.savez(file, **arrays))


def _load_trial_result(path: Path) -> TrialResult:
    with np.load(path) as arrays:
        record = json.loads(str(arrays["rest"]))
        design = Design(nodes=arrays["nodes"], stiffness=arrays["stiffness"])
    history = [HistoryEntry(*entry) for entry in record["history"]]
    return TRIAL_RESULT.decode(
        record, trial=Trial(*record["trial"]), design=design, history=history
    )
