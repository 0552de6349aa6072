"""After a solver, an actor or the driver dies, a campaign ends with the same rows as without."""

import json
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest

import insonify
from insonify_sims.problem import Stream
from processes import assert_all_end
from toys import Waves, simulate_rows

BASE_PROBLEM = Waves.create_problem()

pytestmark = [pytest.mark.slow, pytest.mark.ray]


def draw_params(index):
    return BASE_PROBLEM.prior(Stream.DATASET.create_rng(0, index))


def read_indices(directory):
    return pq.read_table(directory)["index"].to_pylist()


def test_killed_solver_killed_actor_and_hang_lose_no_row(tmp_path):
    # Workers cannot import this module, so the solver must use only local names.
    base_forward = BASE_PROBLEM.forward
    faults = [
        (draw_params(7), lambda: os.kill(os.getpid(), signal.SIGKILL)),
        (draw_params(20), lambda: os.kill(os.getppid(), signal.SIGKILL)),
        (draw_params(33), lambda: time.sleep(600)),
    ]
    pid_files = [tmp_path / str(index) for index in range(len(faults))]

    def fail_once_per_fault(params):
        for (faulty_params, inject_fault), pid_file in zip(faults, pid_files, strict=True):
            if params == faulty_params and not pid_file.exists():
                pid_file.write_text(str(os.getpid()))
                inject_fault()
        return base_forward(params)

    problem = replace(BASE_PROBLEM, forward=fail_once_per_fault, safer_forward=lambda params: 1 / 0)
    dataset = insonify.generate(problem, 50, tmp_path / "d", solve_minutes=0.08)
    assert np.array_equal(dataset.read().x, simulate_rows(BASE_PROBLEM, 50)[0])
    for pid_file in pid_files:
        with suppress(psutil.NoSuchProcess):
            solver = psutil.Process(int(pid_file.read_text()))
            assert solver.status() == psutil.STATUS_ZOMBIE


def test_row_that_always_crashes_solver_is_reported(tmp_path):
    base_forward = BASE_PROBLEM.forward
    fatal_params = draw_params(11)

    def crash_solver(params):
        if params == fatal_params:
            os.write(2, b"negative Jacobian")
            os.kill(os.getpid(), signal.SIGSEGV)
        return base_forward(params)

    dataset = insonify.generate(replace(BASE_PROBLEM, forward=crash_solver), 30, tmp_path)
    assert dataset.lost_prior.has_crashes
    [failure] = json.loads((tmp_path / "_failures.json").read_text())["failures"]
    assert failure["params"] == fatal_params
    assert re.search("Segm.*negative Jacobian", failure["error"])
    assert read_indices(tmp_path) == [*range(11), *range(12, 30)]
    status = insonify.status(tmp_path)[0]
    assert status["state"] == "finished"
    assert status["failures"] == 1


def test_row_that_always_kills_actor_is_reported(tmp_path):
    """Ray kills an actor in this way when its solve exhausts the node's memory."""
    base_forward = BASE_PROBLEM.forward
    fatal_params = draw_params(21)

    def kill_actor(params):
        if params == fatal_params:
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(60)
        return base_forward(params)

    dataset = insonify.generate(replace(BASE_PROBLEM, forward=kill_actor), 30, tmp_path)
    assert "actor died" in (tmp_path / "_failures.json").read_text()
    assert len(dataset.read().x) == 29
    assert read_indices(tmp_path) == [*range(21), *range(22, 30)]


def test_campaign_resumes_after_driver_is_killed(dataset, tmp_path, latest_run):
    arguments = ["insonify", "generate", "inclusion", "-n3000", "--set=pixels=24", "-o", tmp_path]
    with subprocess.Popen(arguments) as driver:
        while len(list(tmp_path.glob("*.parquet"))) < 3:
            assert driver.poll() is None
            time.sleep(0.05)
        descendants = psutil.Process(driver.pid).children(recursive=True)
        solvers = [
            process for process in descendants if "solver_process" in " ".join(process.cmdline())
        ]
        driver.kill()
    assert_all_end(descendants)
    assert list(tmp_path.glob("_claims/*.claim"))
    killed_run = latest_run("generate inclusion", tmp_path)[1].info

    insonify.generate("inclusion", 3000, tmp_path, settings={"pixels": 24})
    assert read_indices(tmp_path) == list(range(3000))
    assert pq.read_table(tmp_path)[:400].equals(pq.read_table(dataset.path))
    assert solvers
    _, surviving_solvers = psutil.wait_procs(solvers, 30)
    assert surviving_solvers == []
    resumed_run = latest_run("generate inclusion", tmp_path)[1].info
    assert resumed_run.run_id == killed_run.run_id
    assert resumed_run.status == "FINISHED"
