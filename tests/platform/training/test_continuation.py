"""`train` ends a converged run early, and a larger budget continues a finished one."""

import pytest

import insonify
from insonify_training.engine import convergence, loop
from insonify_training.engine.checkpoint import Checkpoint
from insonify_training.storage.paths import Location
from stored_files import STORED

DATASET = STORED / "datasets/scalars"
SETTINGS = {"width": 4, "batch_size": 8}


def load_finished_metadata(workspace, name):
    (directory,) = (workspace / "checkpoints/finished" / name).iterdir()
    return Checkpoint.load(Location.parse(directory)).metadata


@pytest.mark.slow
def test_only_a_larger_budget_with_the_same_settings_continues(workspace):
    runs = [(3, 0, None), (5, 0, 3), (5, 0, None), (8, 1, None)]
    for version, (steps, seed, restart_step) in enumerate(runs, start=1):
        model = insonify.train(DATASET, "longer", steps=steps, settings=SETTINGS | {"seed": seed})
        assert (model.label, model.core.training["steps"]) == (f"longer/{version}", steps)
        assert load_finished_metadata(workspace, "longer").get("restart_step") == restart_step


@pytest.mark.slow
def test_converged_run_ends_early_and_can_be_continued(workspace, monkeypatch):
    monkeypatch.setattr(convergence, "MIN_STEPS", 8)
    monkeypatch.setattr(loop, "VALIDATION_INTERVAL_STEPS", 2)
    monkeypatch.setattr(loop, "WARMUP_FRACTION", 0)
    settings = SETTINGS | {"learning_rate": 1e-9}
    record = insonify.train(DATASET, "plateau", settings=settings).core.training
    assert (record["converged"], record["steps"]) == (True, 36)
    record = insonify.train(DATASET, "plateau", steps=38, settings=settings).core.training
    assert (record["converged"], record["steps"]) == (False, 38)
    assert load_finished_metadata(workspace, "plateau")["restart_step"] == 36
