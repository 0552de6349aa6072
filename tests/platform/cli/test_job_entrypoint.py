"""The entry point of a job, run as a process with the request that `submit_job` would send."""

import base64
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from insonify.cli.job_entrypoint import _build_arguments
from insonify.cli.submit import parse_command
from insonify.cluster.jobs import RESULT_SEPARATOR
from insonify.core.env import JOB_REQUEST_VARIABLE, JOB_VARIABLE

PROBLEM_SOURCE = """
from insonify import Description, GaussianNoise, Problem, Quantity

def build(length=5):
    x, y = (Quantity(name, "", (length,)) for name in "xy")
    description = Description("doubling", x, y, GaussianNoise(0.1))
    return Problem(description, lambda rng: rng.random(x.shape), lambda x: 2 * x)
"""


@pytest.fixture
def run_job(tmp_path):
    def run_entrypoint(**overrides):
        request = {
            "words": ["problems"],
            "config": None,
            "folder": str(tmp_path / "submitter"),
            "marker": str(tmp_path / "workspace" / "jobs" / "marker"),
            "relative": [],
            "offered": {},
            "storage": None,
        }
        encoded_request = base64.b64encode(json.dumps(request | overrides).encode()).decode()
        return subprocess.run(
            [sys.executable, "-m", "insonify.cli.job_entrypoint"],
            cwd=tmp_path,
            env=os.environ | {JOB_VARIABLE: "job-1", JOB_REQUEST_VARIABLE: encoded_request},
            capture_output=True,
            text=True,
        )

    return run_entrypoint


def test_job_uses_the_uploaded_problem_and_config(run_job, tmp_path):
    marker_path = tmp_path / "workspace" / "jobs" / "marker"
    marker_path.parent.mkdir(parents=True)
    marker_path.touch()
    (tmp_path / "upload").mkdir()
    (tmp_path / "upload" / "doubling.py").write_text(PROBLEM_SOURCE)
    shutil.make_archive(tmp_path / "problem", "tar", tmp_path / "upload")
    process = run_job(
        words=["simulate", "remote/doubling.py:build", "-o", "case.npz", "--json"],
        problem=["remote/doubling.py:build", "doubling.py", "build"],
        config="length = 7",
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout.partition(RESULT_SEPARATOR)[2])["out"] == "case.npz"
    assert np.load(tmp_path / "case.npz")["x"].shape == (7,)
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("relative_paths", "message"),
    [(["data"], "cannot use data"), ([], "set MLFLOW_TRACKING_URI")],
)
def test_job_fails_if_results_would_stay_on_the_head(run_job, relative_paths, message):
    process = run_job(relative=relative_paths)
    assert process.returncode == 1
    assert message in process.stderr


def test_options_that_name_one_file_keep_their_objects(tmp_path):
    (tmp_path / "upload").mkdir()
    (tmp_path / "upload" / "lab.py").touch()
    request = {
        "words": [
            "evaluate",
            "lab",
            "--problem",
            "lab.py",
            "--encoder",
            "lab.py",
            "--quantity=lab.py",
        ],
        "config": None,
        "folder": str(tmp_path / "submitter"),
    }
    for option in ("problem", "encoder", "quantity"):
        shutil.make_archive(tmp_path / option, "tar", tmp_path / "upload")
        request[option] = ["lab.py", "lab.py", option]

    parameters = parse_command(_build_arguments(request, tmp_path, tmp_path / "job"))

    for option in ("problem", "encoder", "quantity"):
        assert parameters[option] == f"{tmp_path}/job/{option}/lab.py:{option}"
