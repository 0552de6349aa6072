"""Writing a posterior in each file format."""

import csv
import json
from dataclasses import replace

import h5py
import numpy as np
import pytest
import scipy.io

import insonify
from insonify import Description, GaussianNoise, Posterior, Quantity
from local_service import STORED_MODELS
from toys import compute_rms

GRID = Quantity("u", "mm", (20, 30), extent=(0, 60, 0, 20), length_unit="mm")
OPTIONS = {
    "variable": "uz",
    "scale": 0.001,
    "pixel": [2.5, 4],
    "mask": "good,#1.npy",
    "reference": 7.5,
}


def read_csv_rows(path):
    return list(csv.reader(path.read_text().splitlines()))


@pytest.mark.parametrize("suffix", ["npz", "mat", "h5", "csv"])
@pytest.mark.parametrize(
    "x",
    [
        GRID,
        Quantity("=wave", "\u00b5Pa", (2, 7), is_complex=True, channels=("=a", "$b")),
        Quantity("field", "", (2, 3, 4), channels=("a", "b"), channel_units=("m", "Pa")),
        Quantity.scalars(depth="mm"),
    ],
)
def test_posterior_round_trips_with_units_and_plots(tmp_path, x, suffix):
    rng = np.random.default_rng(0)
    floats = rng.normal(size=(2, 50, x.float_count)).astype(np.float32)
    posterior = Posterior(
        samples=floats.view(x.dtype).reshape(2, 50, *x.shape),
        measurement=rng.normal(size=(2, *GRID.shape)),
        description=Description("lab", x, GRID, GaussianNoise(0.1)),
        model="m/1",
        sampler="ode",
        seed=1,
        typicality=np.ones(2),
        warning="",
    )
    path = tmp_path / f"out.{suffix}"
    posterior.save(path)
    if suffix == "csv":
        rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
        assert np.array_equal(np.float32([row["std"] for row in rows]), posterior.std.ravel())
        assert {row["unit"] for row in rows} == set(x.units)
        assert not any(row["quantity"].startswith("=") for row in rows)
        assert len(posterior.plot(tmp_path / "out.png").axes) >= 2
        return
    assert np.array_equal(insonify.read(f"{path}:mean").reshape(2, *x.shape), posterior.mean)
    assert compute_rms(posterior.std) == pytest.approx(2**0.5 if x.is_complex else 1, rel=0.2)
    if suffix == "mat":
        unit = scipy.io.loadmat(path, simplify_cells=True)["unit"]
        assert np.ravel(unit).tolist() == list(x.channel_units or [x.unit])


def test_result_files_record_options_and_note(tmp_path):
    model = insonify.load(STORED_MODELS / "grid-wiener")
    y = model.ood_detector.get_example(0).numpy()
    plain_posterior = model.sample(y, 2, warn=False)
    posterior = replace(plain_posterior, options=OPTIONS, note='Read 1,500 rows, of "H\u00f6he".')
    for suffix in ("mat", "h5", "csv"):
        posterior.save(tmp_path / f"out.{suffix}")
    matlab = scipy.io.loadmat(tmp_path / "out.mat", simplify_cells=True)
    assert json.loads(matlab["options"]) == OPTIONS
    assert matlab["note"] == posterior.note
    with h5py.File(tmp_path / "out.h5") as file:
        assert json.loads(file["options"][()]) == OPTIONS
        assert file["note"][()].decode() == posterior.note

    plain_posterior.save(tmp_path / "plain.csv")
    rows = read_csv_rows(tmp_path / "out.csv")
    assert [row[:-2] for row in rows] == read_csv_rows(tmp_path / "plain.csv")
    assert rows[0][-2:] == ["options", "note"]
    assert "scale=0.001 pixel=2.5;4" in rows[1][-2]
    assert rows[1][-1].startswith("Read 1500 rows; of")
    table = np.genfromtxt(tmp_path / "out.csv", delimiter=",", names=True)
    assert np.array_equal(np.float32(table["mean"]), posterior.mean.ravel())
    assert plain_posterior.absolute(12).options == {"reference": 12}
