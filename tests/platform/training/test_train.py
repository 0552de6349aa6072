"""`train` logs to MLflow, registers its model, and resumes after a signal."""

import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch

import insonify
from in_process import run_workers_in_process
from insonify.cluster.connection import connect, ray
from insonify.tracking.registry import register_model
from insonify.tracking.runs import start_run
from insonify.tracking.store import open_store
from insonify_training.engine.checkpoint import Checkpoint
from insonify_training.engine.trainer import Trainer
from insonify_training.storage.paths import Location
from processes import assert_all_end, wait_until
from stored_files import STORED


def is_training(name):
    return any(entry["what"] == f"train {name}" and entry["rate"] for entry in insonify.status())


def start_training(dataset, name):
    """Start the command, and return its process once the run is taking steps."""
    command = ["insonify", "train", dataset.path, "--name", name, "--minutes", "0.5"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0)
    deadline = time.monotonic() + 180
    while not is_training(name):
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.5)
    return process


def read_checkpoint_step(workspace, name):
    (directory,) = workspace.glob(f"checkpoints/{name}-*")
    checkpoint = Checkpoint.load(Location.parse(directory))
    return checkpoint.metadata["steps"] if checkpoint else 0


def get_logged_steps(client, run):
    return [metric.step for metric in client.get_metric_history(run.info.run_id, "loss")]


def list_versions(name):
    return [version for version in insonify.models() if version["name"] == name]


def test_run_is_logged_to_mlflow(model, dataset, latest_run):
    client, run = latest_run("train small")
    assert run.info.status == "FINISHED"
    assert (run.data.params["batch_size"], run.data.params["noise"]) == ("64", "(0.025, 0.1)")
    assert {"loss", "validation_loss", "examples_per_second"} <= set(run.data.metrics)
    assert run.inputs.dataset_inputs[0].dataset.digest == dataset.digest
    previews = [file.path for file in client.list_artifacts(run.info.run_id, "samples")]
    assert "samples/step-0000300.png" in previews


def test_thesis_preset_registers_second_version(model, dataset):
    with start_run("train", "twice") as run:
        register_model(run, "twice", model.core)
    overrides = {"width": 4, "batch_size": 4, "noise": 0.05}
    second = insonify.train(dataset, "twice", steps=3, preset="thesis", settings=overrides)
    sampler = second.core.sampler
    assert (sampler.sampler, sampler.ald_sigma_max, sampler.ald_sigma_min) == ("ald", 20, 0.01)
    assert (sampler.evaluation_count, sampler.ald_step_size, sampler.ald_rescale) == (
        641,
        0.057,
        False,
    )
    assert second.description.noise.levels == (0.05, 0.05)

    with open_store() as store:
        store.client.set_registered_model_alias("twice", "best", "1")
    labels = [insonify.load(reference).label for reference in ("twice", "twice/1", "twice@best")]
    assert labels == ["twice/2", "twice/1", "twice/1"]
    versions = [
        (entry["version"], entry["network"], entry["aliases"]) for entry in list_versions("twice")
    ]
    assert versions == [(1, "fast", ["best"]), (2, "ncsnv2", [])]


@pytest.mark.ray
@pytest.mark.full_calibration
def test_two_workers_match_one_worker():
    dataset = STORED / "datasets/scalars"
    settings = {"width": 4, "batch_size": 8}
    distributed = insonify.train(dataset, "two", steps=3, workers=2, settings=settings)
    with run_workers_in_process():
        reference = insonify.train(dataset, "one", steps=3, workers=1, settings=settings)
    expected = reference.core.training["validation_loss"]
    assert distributed.core.training["validation_loss"] == pytest.approx(expected, rel=1e-3)


def test_interrupt_saves_checkpoint(workspace, latest_run, monkeypatch):
    steps_taken = []
    original_step = Trainer.step

    def interrupt_once_training():
        wait_until(lambda: steps_taken and is_training("interrupted"))
        os.kill(os.getpid(), signal.SIGINT)

    def record_step(trainer, progress):
        steps_taken.append(progress)
        return original_step(trainer, progress)

    monkeypatch.setattr(Trainer, "step", record_step)
    threading.Thread(target=interrupt_once_training).start()
    with pytest.raises(KeyboardInterrupt):
        insonify.train(STORED / "datasets/scalars", "interrupted", minutes=2)
    assert read_checkpoint_step(workspace, "interrupted") == len(steps_taken)
    assert latest_run("train interrupted")[1].info.status == "KILLED"
    states = [(entry["what"], entry["state"]) for entry in insonify.status()]
    assert ("train interrupted", "stopped") in states


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop_signal", "receivers"),
    [
        (signal.SIGINT, "group"),
        (signal.SIGTERM, "all"),
        (signal.SIGHUP, "all"),
        pytest.param(signal.SIGKILL, "group", marks=pytest.mark.ray),
    ],
)
def test_stopped_or_killed_run_resumes(dataset, workspace, latest_run, stop_signal, receivers):
    """Slurm and systemd signal all of a job's processes."""
    name = f"{stop_signal.name.lower()}_{receivers}"
    is_graceful = stop_signal != signal.SIGKILL
    with start_training(dataset, name) as process:
        while not is_graceful and not read_checkpoint_step(workspace, name):
            time.sleep(0.2)
        descendants = psutil.Process(process.pid).children(recursive=True)
        if receivers == "all":
            for descendant in descendants:
                with suppress(psutil.NoSuchProcess):
                    descendant.send_signal(stop_signal)
        os.killpg(process.pid, stop_signal)
        _, stderr = process.communicate(timeout=45)
    assert_all_end(descendants)
    assert "Traceback" not in stderr
    client, run = latest_run(f"train {name}")
    expected = (130, "KILLED") if is_graceful else (-9, "RUNNING")
    assert (process.returncode, run.info.status) == expected
    checkpoint_step = read_checkpoint_step(workspace, name)
    if is_graceful:
        assert checkpoint_step >= max(get_logged_steps(client, run))

    with pytest.raises(insonify.InputError, match="larger budget"):
        insonify.train(dataset, name, steps=1)
    workers = 1 if is_graceful else 2
    model = insonify.train(dataset, name, steps=checkpoint_step + 5, workers=workers)
    assert model.core.training["steps"] == checkpoint_step + 5
    resumed = latest_run(f"train {name}")[1].info
    assert (resumed.run_id, resumed.status) == (run.info.run_id, "FINISHED")
    if is_graceful:
        assert np.all(np.diff(get_logged_steps(client, run)) > 0)
    assert not list(workspace.glob(f"checkpoints/{name}-*"))


@pytest.mark.slow
@pytest.mark.ray
def test_large_dataset_is_streamed_and_model_is_copied_to_storage(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("INSONIFY_STORAGE", str(tmp_path))
    connect()
    memory = 300 * dataset.description.row_bytes / 1e9
    # Training uses the free cores, and does not wait for this one.
    reservation = ray.util.placement_group([{"CPU": 1}])
    assert reservation.wait(60)
    try:
        model = insonify.train(dataset, "streamed", steps=20, memory=memory)
    finally:
        ray.util.remove_placement_group(reservation)
    assert model.core.training["rows_held"] == "streamed"
    (version,) = list_versions("streamed")
    assert version["folder"].startswith(str(tmp_path))
    assert insonify.load(version["folder"]).core.training == model.core.training


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU works")
def test_unusable_gpu_raises_instead_of_using_cpu(dataset, monkeypatch):
    connect()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(insonify.InsonifyError, match="was given GPUs"):
        insonify.train(dataset, "never", steps=1)
