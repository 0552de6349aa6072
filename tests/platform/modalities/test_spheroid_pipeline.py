"""`spheroid` from a generated dataset to a posterior in kPa, on a coarse grid."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import insonify
from toys import compute_rms

COARSE_SETTINGS = {"pixels": 64, "cell": 4.0}
SET_ARGUMENTS = "--set pixels=64 --set cell=4"


@pytest.mark.slow
@pytest.mark.full_calibration
def test_trained_model_recovers_modulus_from_b_scans(command):
    dataset = insonify.generate("spheroid", 400, "data", settings=COARSE_SETTINGS)
    assert len(pq.read_table(dataset.path)["y_clean"][0]) == 74**2
    model = insonify.train(dataset, "spheroid", steps=150, settings={"width": 12, "batch_size": 16})

    command(f"simulate spheroid {SET_ARGUMENTS} --seed 1 -o case.npz")
    case = np.load("case.npz")
    assert case["x"].shape == case["y"].shape == case["y_clean"].shape == (64, 64)
    Path("params.json").write_text(str(case["params"]))
    command("simulate spheroid --set pixels=150 --set cell=4 --params params.json -o fine.npz")
    np.savez(
        "scan.npz", before=np.full((150, 150), 1j), after=np.exp(1j * np.load("fine.npz")["y"])
    )
    scan_arguments = f"scan.npz --pixel {256 / 150} --reference 10"
    command(f"sample spheroid {scan_arguments} -n 20 -o scan-out.npz")
    result = np.load("scan-out.npz")
    assert str(result["unit"]) == "kPa"
    assert np.median(result["samples"]) == 10
    assert compute_rms(np.log10(result["mean"] / 10) - case["x"]) < 0.75 * compute_rms(case["x"])
    command(f"invert spheroid {scan_arguments} {SET_ARGUMENTS} --method algebraic -o algebraic.npz")
    assert 12 < np.load("algebraic.npz")["mean"][case["x"] > 0.4].mean() < 50

    posterior = insonify.sample(model, case["y"] + 2, 8, check=True, out="checked.npz")
    assert posterior.check.passed
    assert compute_rms(np.load("checked.npz")["residual"]) < 0.35
    assert (
        "rows and columns are swapped" in model.sample(case["y"].T, 1, allow_atypical=True).warning
    )
    for dataset_argument in ("", "--dataset data"):
        report = command(
            f"evaluate spheroid --set cases=10 --set samples=10 {dataset_argument} --json"
        )
        assert json.loads(report)["metrics"]["crps_skill"] > 0.2
