"""A failure's message is one line, and names a log with the full cause."""

import re
from pathlib import Path

import pytest

import insonify
from in_process import run_single_worker
from insonify.core.failure_log import get_log_path
from insonify.tracking.runs import start_run
from insonify.tracking.store import MlflowException
from insonify.training import driver
from insonify.training.launcher import WorkerLostError
from insonify_sims.problem import summarize_error
from stored_files import STORED

FAILING_PROBLEM = """
from insonify import Description, GaussianNoise, Problem, Quantity

def assemble_matrix(x):
    raise ValueError("singular\\nin cell 7")

line = Quantity("line", "", 3)
description = Description("failing", line, line, GaussianNoise(0.1))
problem = Problem(description, lambda rng: rng.normal(size=3), lambda x: assemble_matrix(x))
"""
TINY_SETTINGS = {"width": 4, "batch_size": 8}


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError(), "RuntimeError"),
        (RuntimeError(" \n"), "RuntimeError"),
        (RuntimeError("Training failed:\nno space left."), "Training failed: no space left"),
        (RuntimeError('ray::f()\n  File "a.py", line 1\nKeyError: 3'), "KeyError: 3"),
    ],
)
def test_summary_is_one_line_with_cause(error, expected):
    assert summarize_error(error) == expected


@pytest.mark.ray
def test_solver_traceback_reaches_log_and_mlflow(failing_command, latest_run):
    Path("failing.py").write_text(FAILING_PROBLEM)
    message = failing_command("generate failing.py -n 10 -o data")
    assert "\n" not in message
    log = Path(re.search(r"Full log: (.*)", message)[1])
    assert "in assemble_matrix" in log.read_text()
    assert "===== raylet.out =====" in log.read_text()
    client, run = latest_run("generate failing")
    assert [file.path for file in client.list_artifacts(run.info.run_id)] == [log.name]


@pytest.mark.ray
@pytest.mark.slow
def test_training_worker_traceback_and_output_reach_log(monkeypatch):
    def fail_with_no_message(job, progress_actor, device):
        print("output of the worker", flush=True)
        raise RuntimeError

    monkeypatch.setattr(driver, "run_worker", fail_with_no_message)
    monkeypatch.setattr(driver, "MAX_FAILURES_PER_CHECKPOINT", 1)
    expected = r"Training failed \(RuntimeError\)"
    with pytest.raises(insonify.InsonifyError, match=expected) as error_info:
        insonify.train(STORED / "datasets/scalars", "failing", steps=1, settings=TINY_SETTINGS)
    log = get_log_path(error_info.value).read_text()
    assert "in fail_with_no_message" in log
    assert "output of the worker" in log


def test_training_restarts_after_lost_worker_and_names_log(monkeypatch, capsys):
    errors = [WorkerLostError("the node is gone")]

    def fail_once(function, scaling):
        if errors:
            raise errors.pop()
        run_single_worker(function, scaling)

    monkeypatch.setattr(driver, "run_worker_group", fail_once)
    dataset = STORED / "datasets/scalars"
    model = insonify.train(dataset, "recovered", steps=2, settings=TINY_SETTINGS)
    assert model.core.training["steps"] == 2
    log = re.search(r"Lost a worker.*Full log: (.*)", capsys.readouterr().err)[1]
    assert "the node is gone" in Path(log).read_text()


def test_restart_message_names_no_log_if_none_can_be_written(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("INSONIFY_HOME", str(tmp_path))
    (tmp_path / "logs").touch()
    driver._log_restart(WorkerLostError("the node is gone"), step=5, worker_count=1)
    message = capsys.readouterr().err
    assert "Lost a worker (the node is gone)" in message
    assert "Full log" not in message


def test_mlflow_error_inside_run_writes_one_log(workspace):
    previous_logs = set(workspace.glob("logs/*"))
    with (
        pytest.raises(insonify.InsonifyError, match="MLflow failed: rejected") as error_info,
        start_run("train", "rejected") as run,
    ):
        raise MlflowException("rejected")
    log = get_log_path(error_info.value)
    assert set(workspace.glob("logs/*")) - previous_logs == {log}
    assert [file.path for file in run.client.list_artifacts(run.id)] == [log.name]
