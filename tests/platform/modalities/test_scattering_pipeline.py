"""`scattering` from a generated dataset to a model of one view."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import insonify
from calibration import use_small_calibration
from in_process import run_workers_in_process
from insonify.simulation.catalog import resolve_problem

SMALL_SETTINGS = {"pixels": 16, "frequencies": 3, "band": [1000, 2000], "sensors": 8}
SET_ARGUMENTS = " ".join(
    f"--set {key}={value}".replace(", ", ",") for key, value in SMALL_SETTINGS.items()
)


@pytest.fixture(scope="module")
def scattering_dataset(workspace):
    with run_workers_in_process():
        return insonify.generate("scattering", 96, workspace / "scenes", settings=SMALL_SETTINGS)


@pytest.fixture(scope="module")
def back_model(scattering_dataset):
    with run_workers_in_process(), use_small_calibration():
        return insonify.train(
            scattering_dataset, "back", steps=10, settings={"view": "back", "width": 8}
        )


def test_complex_rows_are_stored_as_pairs_of_floats(scattering_dataset):
    row = pq.read_table(scattering_dataset.path).sort_by("index").slice(5, 1).to_pylist()[0]
    expected = (
        resolve_problem("scattering", SMALL_SETTINGS).solve(json.loads(row["params"])).y_clean
    )
    assert np.allclose(np.reshape(row["y_clean"], (3, 4, 8, 2)) @ [1, 1j], expected, atol=1e-5)
    assert np.allclose(scattering_dataset.read("single").y[5], expected[-1, 0], atol=1e-5)


def test_view_model_accepts_view_or_full_measurement(back_model, command):
    command(f"simulate scattering {SET_ARGUMENTS} -o case.npz")
    command("sample back case.npz -n 5 --seed 1 -o post.npz")
    command(f"invert scattering case.npz --method backprojection {SET_ARGUMENTS} -o image.npz")
    y = np.load("case.npz")["y"]
    assert np.array_equal(np.load("post.npz")["samples"], back_model.sample(y[:, 0], 5, 1).samples)
    assert np.load("image.npz")["mean"].shape == (16, 16)

    masked_view = np.ma.array(y[:, 0], mask=np.tile(np.arange(8) < 2, (3, 1)))
    y[:, 0, :2] = y[:, 1:] = np.nan
    assert np.array_equal(
        back_model.sample(y, 5, 1).samples, back_model.sample([masked_view], 5, 1).samples[0]
    )
    with pytest.raises(insonify.InputError, match="complex numbers"):
        back_model.sample(abs(y))


def test_evaluate_compares_models_on_same_cases(back_model, model, command, failing_command):
    back_model.save("copy")
    size_arguments = "--set cases=10 --set samples=10 --set missing=0.3"
    result = json.loads(command(f"evaluate back copy {size_arguments} -o report --json"))
    first, second = result["evaluations"]
    assert first["view"] == "back"
    assert first["metrics"] == second["metrics"]
    assert "IoU" in Path("report/report.html").read_text()
    assert Path("report/comparison.png").exists()
    assert "differ in their problem" in failing_command("evaluate back small/1")
    assert "at most 0%" in failing_command("evaluate small/1 --set missing=0.3")


def test_unknown_view_error_suggests_name(scattering_dataset, failing_command):
    assert "did you mean 'back'" in failing_command(
        f"train {scattering_dataset.path} --name a --set view=bak"
    )
