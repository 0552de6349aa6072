"""A unit that is stored as a string variable is applied, or rejected if it is ambiguous."""

from dataclasses import replace

import h5py
import netCDF4
import numpy as np
import pytest
import scipy.io

from insonify_sims.io.api import ArraySpec, load_path
from insonify_sims.io.spectrum.reader import read_columns
from insonify_sims.problem import InputError, Quantity
from toys import save_matlab_73

RNG = np.random.default_rng(0)
SCAN = RNG.normal(size=(4, 6))
LINE = RNG.normal(size=9)
IMAGE = ArraySpec(Quantity("displacement", "mm", SCAN.shape))
SCALARS = ArraySpec(Quantity.scalars(f1="kHz", damping="", length="mm"))


def save_npz(path, **variables):
    with path.open("wb") as file:
        np.savez(file, **variables)


def save_hdf5(path, **variables):
    with h5py.File(path, "w") as file:
        file.update(variables)


def save_matlab(path, **variables):
    with path.open("wb") as file:
        scipy.io.savemat(file, variables)


def save_matlab_73_with_text(path, u, **texts):
    save_matlab_73(path, u=u)
    with h5py.File(path, "a") as file:
        for name, text in texts.items():
            file[name] = np.array([[ord(character)] for character in text], "u2")
            file[name].attrs["MATLAB_class"] = np.bytes_("char")


def save_netcdf4(path, u, **texts):
    with netCDF4.Dataset(path, "w") as dataset:
        create_netcdf_image(dataset, u)
        for name, text in texts.items():
            dataset.createVariable(name, str)[...] = text


def save_netcdf3(path, u, **texts):
    with netCDF4.Dataset(path, "w", format="NETCDF3_CLASSIC") as dataset:
        create_netcdf_image(dataset, u)
        dataset.createDimension("characters", 8)
        for name, text in texts.items():
            characters = np.frombuffer(text.encode().ljust(8, b"\0"), "S1")
            dataset.createVariable(name, "S1", ("characters",))[:] = characters


def create_netcdf_image(dataset, values):
    dataset.createDimension("row", values.shape[0])
    dataset.createDimension("column", values.shape[1])
    dataset.createVariable("u", "f8", ("row", "column"))[:] = values


SAVERS = {
    "npz": save_npz,
    "hdf5": save_hdf5,
    "matlab": save_matlab,
    "matlab struct": lambda path, **variables: save_matlab(path, scan=variables),
    "matlab 7.3": save_matlab_73_with_text,
    "netcdf4": save_netcdf4,
    "netcdf3": save_netcdf3,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scan"


@pytest.mark.parametrize("file_format", SAVERS)
@pytest.mark.parametrize("name", ["unit", "Units", "u_unit", "uUnits", "unit_u"])
def test_unit_variable_is_converted(path, file_format, name):
    SAVERS[file_format](path, u=SCAN, **{name: "µm"})
    values, notes = load_path(path, IMAGE)
    np.testing.assert_allclose(values, 1e-3 * SCAN)
    [note] = notes
    assert note.endswith("from µm to mm.")
    assert np.array_equal(load_path(path, ArraySpec(None)).values, SCAN)


@pytest.mark.parametrize(
    ("variables", "factor"),
    [
        ({"unit": "um", "depth": LINE, "u_std": SCAN, "roi": SCAN > 0, "gain": 2}, 1e-3),
        ({"unit": "um", "v": SCAN, "samples": np.stack([SCAN, SCAN])}, 1e-3),
        ({"unit": "um", "load": LINE, "load_unit": "kN"}, 1e-3),
        ({"unit": "m", "u_unit": "um"}, 1e-3),
        ({"unit": "mm", "load": LINE}, 1),
        ({"unit": "kN", "load": LINE}, 1),
        ({"unit": ""}, 1),
        ({"length_unit": "m", "depth_unit": "m"}, 1),
        ({"v": SCAN, "v_unit": "m"}, 1),
    ],
)
def test_most_specific_unit_applies(path, variables, factor):
    save_npz(path, u=SCAN, **variables)
    np.testing.assert_allclose(load_path(f"{path}:u", IMAGE).values, factor * SCAN)


@pytest.mark.parametrize(
    ("key", "variables"),
    [
        ("u", {"unit": "um", "gap": LINE}),
        ("u", {"unit": "um", "units": "m"}),
        ("u", {"disp_unit": "um"}),
        ("u_nm", {"unit": "um"}),
    ],
)
def test_ambiguous_unit_requires_scale(path, key, variables):
    save_npz(path, **{key: SCAN}, **variables)
    with pytest.raises(InputError, match=f"the unit of '{key}' is ambiguous: the variable '"):
        load_path(path, IMAGE)
    assert np.array_equal(load_path(path, replace(IMAGE, scale=1e-3)).values, SCAN)


def test_unit_that_contradicts_attribute_is_rejected(path):
    save_hdf5(path, u=SCAN, u_unit="um")
    with h5py.File(path, "a") as file:
        file["u"].attrs["units"] = "mm"
    with pytest.raises(InputError, match="'u_unit' declares um"):
        load_path(path, IMAGE)


def test_unit_of_other_dimension_is_rejected_except_for_mask(path):
    save_npz(path, u=SCAN, ok=np.ones(SCAN.shape), unit="%")
    with pytest.raises(InputError, match="is in %"):
        load_path(f"{path}:u", IMAGE)
    mask_spec = ArraySpec(Quantity("mask", "", SCAN.shape), name="mask")
    assert load_path(f"{path}:ok", mask_spec).values.all()


@pytest.mark.parametrize(("save", "dtype"), [(save_npz, str), (save_matlab, object)])
def test_each_channel_has_its_unit(path, save, dtype):
    save(path, y=[1500.0, 0.5, 2], y_unit=np.array(["Hz", "", "cm"], dtype))
    np.testing.assert_allclose(load_path(path, SCALARS).values, [1.5, 0.5, 20])


def test_pickled_unit_is_reported(path):
    save_npz(path, u=SCAN, unit=np.array(["um"], object))
    assert load_path(path, IMAGE).notes == ("Ignored variable 'unit', which is not plain text.",)


@pytest.mark.parametrize(
    ("unit", "headings"), [("kHz", ("f (kHz)", "alpha")), ("dB/cm", ("f", "alpha (dB/cm)"))]
)
def test_spectrum_unit_goes_to_matching_column(path, unit, headings):
    save_npz(path, f=np.arange(1.0, 10), alpha=LINE, unit=unit)
    with path.open("rb") as file:
        columns = read_columns(file, "scan", None, Quantity("loss", "dB/m", (20,)), 10**6)
    assert (columns.frequency.heading, columns.loss.heading) == headings
