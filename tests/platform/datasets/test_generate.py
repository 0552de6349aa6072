"""`generate`: determinism, resuming, repair, failure reports and MPI ranks."""

import json
import os
import shutil
import signal
import subprocess
import time
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

import insonify
from insonify.cluster import connection as cluster
from insonify.core.lease import hold_lease
from insonify.tracking import runs as tracking
from insonify_sims.finite_elements import communicator
from insonify_training.storage.paths import Location
from toys import Waves, simulate_rows

SETTINGS = {"pixels": 24}


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@pytest.mark.ray
@pytest.mark.slow
def test_rows_do_not_depend_on_workers_extension_or_repair(dataset, tmp_path):
    insonify.generate("inclusion", 150, tmp_path, workers=1, settings=SETTINGS)
    sorted(tmp_path.glob("*.parquet"))[1].unlink()
    insonify.generate("inclusion", 400, tmp_path, settings=SETTINGS)
    table = pq.read_table(tmp_path)
    assert table.column_names == ["index", "params", "x", "y_clean"]
    assert table["index"].to_pylist() == list(range(400))
    assert table.equals(pq.read_table(dataset.path))


def test_campaign_is_logged_as_mlflow_run(dataset, latest_run):
    _, run = latest_run("generate inclusion", dataset.path)
    assert run.info.status == "FINISHED"
    assert run.data.params["pixels"] == "24"
    assert run.data.metrics["failures"] == 0
    assert run.inputs.dataset_inputs[0].dataset.digest == dataset.digest


def test_smaller_n_leaves_dataset_unchanged(dataset):
    original_files = read_files(dataset.path)
    assert insonify.generate("inclusion", 10, dataset.path, settings=SETTINGS).size == 400
    assert read_files(dataset.path) == original_files


@pytest.mark.slow
@pytest.mark.ray
def test_sigint_keeps_rows_and_smaller_n_completes_dataset(dataset, tmp_path):
    arguments = [
        "insonify",
        "generate",
        "inclusion",
        "-n1000000",
        "--set=pixels=24",
        "-o",
        tmp_path,
    ]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0
    ) as driver:
        while len(list(tmp_path.glob("*.parquet"))) < 3:
            assert driver.poll() is None
            time.sleep(0.2)
        with pytest.raises(insonify.StorageError, match="Another campaign"):
            insonify.generate("inclusion", 400, tmp_path, settings=SETTINGS)
        while not (status := insonify.status(tmp_path)[0])["rate"]:
            time.sleep(0.2)
        assert status["state"] == "running"
        assert status["seconds_left"] == pytest.approx(1e6 / status["rate"], rel=0.1)
        os.killpg(driver.pid, signal.SIGINT)
        output = driver.communicate(timeout=60)[0]
    assert driver.returncode == 130
    assert output.splitlines()[-1].endswith("the same command resumes.")
    assert "raylet" not in output
    stored_count = pq.read_table(tmp_path).num_rows
    status = insonify.status(tmp_path)[0]
    assert status["state"] == "stopped"
    assert status["rows"] == stored_count
    assert insonify.status()[0]["state"] == "stopped"
    rows = insonify.generate("inclusion", 400, tmp_path, settings=SETTINGS).read()
    assert stored_count <= len(rows.x) < 100_000
    assert np.array_equal(rows.y[:400], dataset.read().y)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"seed": 1}, "seed = 0, not 1"), ({"settings": SETTINGS | {"radius": 0.1}}, "radius = 0.12")],
)
def test_changed_seed_or_setting_is_rejected(dataset, changes, message):
    original_files = read_files(dataset.path)
    with pytest.raises(insonify.StorageError, match=message):
        insonify.generate("inclusion", 500, dataset.path, **{"settings": SETTINGS} | changes)
    assert read_files(dataset.path) == original_files


@pytest.mark.parametrize(
    "change",
    [
        {"missing": 0.3},
        {"relative": True},
        {"few_parameters": True},
        {"presets": {"default": {"width": 8}}},
    ],
)
def test_changed_description_is_rejected(tmp_path, change):
    problem = Waves.create_problem()
    insonify.generate(problem, 4, tmp_path)
    changed = replace(problem, description=replace(problem.description, **change))
    with pytest.raises(insonify.StorageError, match=f"was made with {next(iter(change))} ="):
        insonify.generate(changed, 8, tmp_path)


def test_changed_solver_is_rejected(tmp_path):
    problem = Waves.create_problem()
    insonify.generate(problem, 10, tmp_path, workers=1)

    def scale_outputs(params):
        return [1.001 * array for array in problem.forward(params)]

    changed = replace(problem, forward=scale_outputs)
    with pytest.raises(insonify.StorageError, match="solver or prior has changed"):
        insonify.generate(changed, 20, tmp_path, workers=1)
    assert insonify.Dataset.open(tmp_path).size == 10


def test_failed_solves_are_reported_and_solved_on_resume(tmp_path, latest_run):
    base_problem = Waves.create_problem()

    def fail_on_large_amplitude(params):
        x, y = base_problem.forward(params)
        if params["amplitudes"][0] > 1.5:
            raise RuntimeError("no mesh")
        return x, y * (np.nan if params["amplitudes"][0] < -1.5 else 1)

    failing_problem = replace(base_problem, forward=fail_on_large_amplitude)
    dataset = insonify.generate(failing_problem, 100, tmp_path)
    failures = json.loads((tmp_path / "_failures.json").read_text())["failures"]
    stored_indices = pq.read_table(tmp_path)["index"].to_pylist()
    assert sorted(stored_indices + [failure["index"] for failure in failures]) == list(range(100))
    assert {"no mesh" in failure["error"] for failure in failures} == {True, False}
    assert all(abs(failure["params"]["amplitudes"][0]) > 1.5 for failure in failures)
    assert latest_run("generate waves", tmp_path)[1].info.status == "FINISHED"
    assert dataset.read().indices.tolist() == stored_indices
    status = insonify.status(tmp_path)[0]
    assert (status["state"], status["failures"]) == ("finished", len(failures))
    assert insonify.generate(failing_problem, 100, tmp_path) == dataset

    fixed_problem = replace(
        base_problem, forward=fail_on_large_amplitude, safer_forward=base_problem.forward
    )
    rows = insonify.generate(fixed_problem, 100, tmp_path).read()
    assert np.array_equal(rows.y, simulate_rows(base_problem, 100)[1])
    assert [file.name for file in tmp_path.glob("_*")] == ["_manifest.json"]
    assert insonify.Dataset.open(tmp_path).digest != dataset.digest


def test_damaged_shards_are_repaired(dataset, tmp_path):
    shutil.copytree(dataset.path, tmp_path, dirs_exist_ok=True)
    truncated, *_, corrupted = sorted(tmp_path.glob("*.parquet"))
    truncated.write_bytes(truncated.read_bytes()[:-100])
    content = bytearray(corrupted.read_bytes())
    content[len(content) // 2] ^= 1
    corrupted.write_bytes(content)
    with pytest.raises(insonify.StorageError, match=f"{truncated.name} is damaged"):
        insonify.train(tmp_path, "never", steps=1)
    insonify.generate("inclusion", 400, tmp_path, settings=SETTINGS)
    assert pq.read_table(tmp_path).equals(pq.read_table(dataset.path))


@pytest.mark.ray
def test_two_ranks_reproduce_serial_rows(dataset, tmp_path):
    parallel_rows = insonify.generate("inclusion", 12, tmp_path, ranks=2, settings=SETTINGS).read()
    assert np.abs(parallel_rows.y - dataset.read().y[:12]).max() < 1e-9
    with pytest.raises(insonify.InputError, match="one core"):
        insonify.generate("scattering", 1, tmp_path / "other", ranks=2)


@pytest.mark.ray
def test_solve_runs_on_all_ranks(tmp_path):
    base_problem = Waves.create_problem()

    def count_ranks(params):
        comm = communicator()
        if params["amplitudes"][0] > 0.8 and comm.rank == 1:
            raise RuntimeError("on one rank alone")
        return [0 * part + comm.allreduce(1) for part in base_problem.forward(params)]

    problem = replace(base_problem, forward=count_ranks, parallel=True)
    insonify.generate(problem, 20, tmp_path, ranks=2)
    assert "on one rank alone" in (tmp_path / "_failures.json").read_text()
    assert set(np.ravel(pq.read_table(tmp_path)["x"].to_pylist())) == {2}


def test_locked_or_unrelated_directory_is_rejected(tmp_path):
    with (
        hold_lease(Location.parse(tmp_path), ""),
        pytest.raises(insonify.StorageError, match="Another"),
    ):
        insonify.generate("inclusion", 10, tmp_path)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(insonify.StorageError, match="other files"):
        insonify.generate("inclusion", 10, tmp_path)


@pytest.mark.ray
@pytest.mark.slow
def test_environment_selects_shared_cluster_and_tracking_store(dataset, tmp_path):
    cluster.connect()
    job_count = len(cluster.ray._private.state.jobs())
    uri = f"sqlite:///{tmp_path}/shared.db"
    environment = os.environ | {
        "RAY_ADDRESS": cluster.ray.get_runtime_context().gcs_address,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": cluster.get_private_head().token,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "MLFLOW_TRACKING_URI": uri,
    }
    arguments = [
        "insonify",
        "generate",
        "inclusion",
        "-n20",
        "--set=pixels=24",
        "-o",
        tmp_path / "d",
    ]
    subprocess.run(arguments, env=environment, check=True)
    assert len(cluster.ray._private.state.jobs()) == job_count + 1
    runs = tracking.MlflowClient(uri).search_runs(["1"])
    assert [run.info.status for run in runs] == ["FINISHED"]
    assert pq.read_table(tmp_path / "d").equals(pq.read_table(dataset.path)[:20])
