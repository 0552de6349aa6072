"""`import` decodes files as the measurement reader does."""

import h5py
import netCDF4
import numpy as np
import pytest

import insonify
from insonify import InputError

STORED_X = np.random.default_rng(0).integers(-100, 100, (70, 3)).astype("i1")
Y = np.random.default_rng(1).normal(size=(70, 4)).astype("f4")


def save_netcdf(path, file_format="NETCDF4", written_rows=70, unit="um"):
    with netCDF4.Dataset(path, "w", format=file_format) as dataset:
        for name, length in {"pair": 70, "cell": 3, "sensor": 4}.items():
            dataset.createDimension(name, length)
        x = dataset.createVariable("x", "i1", ("pair", "cell"))
        x[:] = STORED_X
        x.setncatts({"_Unsigned": "true", "scale_factor": 0.5})
        y = dataset.createVariable("y", "f4", ("pair", "sensor"))
        y[:written_rows] = Y[:written_rows]
        y.units = unit
    return path


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_packed_netcdf_is_unpacked(tmp_path, file_format):
    path = save_netcdf(tmp_path / "a.nc", file_format)
    rows = insonify.import_pairs(path, tmp_path / "data", settings={"y_unit": "µm"}).read()
    order = [params["pair"] for params in rows.params]
    assert np.array_equal(rows.x, 0.5 * STORED_X.view("u1")[order])
    assert np.array_equal(rows.y, Y[order])


def test_fill_value_is_a_missing_value(tmp_path):
    with pytest.raises(InputError, match=r"Pair 70 .* missing"):
        insonify.import_pairs(save_netcdf(tmp_path / "a.nc", written_rows=69), tmp_path / "data")


def test_conflicting_units_are_rejected(tmp_path):
    paths = [save_netcdf(tmp_path / f"{unit}.nc", unit=unit) for unit in ("um", "mm")]
    with pytest.raises(InputError, match=r"y is in um .* but in mm in the settings"):
        insonify.import_pairs(paths[0], tmp_path / "data", settings={"y_unit": "mm"})
    with pytest.raises(InputError, match=r"y is in mm .* but in um in .*um\.nc"):
        insonify.import_pairs(paths, tmp_path / "data", settings={"pairs": "first"})


def test_named_unit_variable_is_checked(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=STORED_X, y=Y, y_unit="um", unit="Pa")
    with pytest.raises(InputError, match=r"y is in um .* but in mm in the settings"):
        insonify.import_pairs(path, tmp_path / "data", settings={"y_unit": "mm"})
    insonify.import_pairs(path, tmp_path / "data", settings={"x_unit": "kPa", "y_unit": "um"})


def test_links_are_followed_only_within_the_file(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w", userblock_size=2048) as file:
        file["raw/x"] = STORED_X
        file["y"] = Y
        file["x"] = h5py.SoftLink("raw/x")
        file["external"] = h5py.ExternalLink(path, "y")
    assert insonify.import_pairs(path, tmp_path / "data").read().x.shape == (70, 3)
    with pytest.raises(InputError, match="stored in other files"):
        insonify.import_pairs(path, tmp_path / "other", settings={"y": "external"})
