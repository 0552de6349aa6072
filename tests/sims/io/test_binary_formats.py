"""Binary files: declared metadata is applied, and variables are selected only if unambiguous."""

import io
import tracemalloc

import h5py
import hdf5plugin
import netCDF4
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import tifffile

from insonify_sims.io.api import ArraySpec, load_array, load_path, read
from insonify_sims.problem import InputError, Quantity
from toys import save_matlab_73

SCAN = np.random.default_rng(0).normal(size=(4, 6))
IMAGE = Quantity("displacement", "mm", SCAN.shape)
LINE = Quantity("displacement", "mm", (6,))
RAMP = np.linspace(0, 1, 6)


def load_upload(path, key=None, max_bytes=2**24, like=None):
    return load_array(
        io.BytesIO(path.read_bytes()), "upload", key, ArraySpec(like), max_bytes
    ).values


def assert_equal(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    assert actual.shape == np.shape(expected)


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"y": RAMP, "std": SCAN[0]}, "y"),
        ({"x": RAMP, "y": 2 * RAMP, "fit": SCAN[0]}, "y"),
        ({"u": RAMP, "u_err": SCAN[0], "depth_mm": SCAN[1], "ok": SCAN[2] > 0}, "u"),
        ({"u": np.ones(6), "time": RAMP**2, "gain": 2}, "u"),
    ],
)
def test_variable_is_selected_by_name(tmp_path, arrays, expected):
    np.savez(tmp_path / "a.npz", **arrays)
    values, notes = load_path(tmp_path / "a.npz", ArraySpec(LINE))
    assert np.array_equal(values, arrays[expected])
    assert notes == (f"Read variable '{expected}'.",)


@pytest.mark.parametrize(
    ("arrays", "like"),
    [
        ({"a": RAMP, "b": SCAN[0]}, LINE),
        ({"std": SCAN[0], "u": SCAN[0, :5]}, LINE),
        ({"x": SCAN, "y": SCAN**2, "v": -SCAN}, IMAGE),
    ],
)
def test_ambiguous_variables_are_listed(tmp_path, arrays, like):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match="holds several arrays"):
        read(tmp_path / "a.npz", like)


def test_axes_are_not_read_without_a_quantity(tmp_path):
    np.savez(tmp_path / "a.npz", x=RAMP, y=RAMP[:4], u=SCAN)
    assert_equal(read(tmp_path / "a.npz"), SCAN)


NAN = np.nan
CF_CASES = [
    ("f4", [1, -999, 3, -888], {"missing_value": np.float32([-999, -888])}, [1, NAN, 3, NAN]),
    ("i2", [1, 50, -3, 4], {"valid_range": np.int16([0, 10])}, [1, NAN, NAN, 4]),
    ("f8", [1, 50, -3, 4], {"valid_min": 0.0}, [1, 50, NAN, 4]),
    ("i1", [1, -56, 3, 4], {"_Unsigned": "true"}, [1, 200, 3, 4]),
    (
        "i2",
        [1, -2, 3, -1],
        {
            "_Unsigned": "true",
            "missing_value": np.int16(-1),
            "scale_factor": 0.5,
            "add_offset": 1.0,
        },
        [1.5, 32768, 2.5, NAN],
    ),
]


@pytest.mark.parametrize(
    "file_format", ["NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA", "HDF5"]
)
@pytest.mark.parametrize(("dtype", "stored", "attributes", "expected"), CF_CASES)
def test_cf_attributes_apply(tmp_path, file_format, dtype, stored, attributes, expected):
    path = tmp_path / "a.nc"
    if file_format == "HDF5":
        with h5py.File(path, "w") as file:
            file.create_dataset("u", data=stored, dtype=dtype).attrs.update(attributes)
    else:
        with netCDF4.Dataset(path, "w", format=file_format) as dataset:
            dataset.createDimension("y", 4)
            dataset.createVariable("y", "f8", ("y",))[:] = RAMP[:4]
            variable = dataset.createVariable("u", dtype, ("y",))
            variable[:] = stored
            variable.setncatts(attributes)
    assert_equal(read(path), expected)
    assert_equal(load_upload(path, like=Quantity("p", "", (4,))), expected)


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_netcdf_default_fill_units_and_truncation(tmp_path, file_format):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w", format=file_format) as dataset:
        dataset.createDimension("y", 4)
        dataset.createDimension("x", 6)
        dataset.createVariable("east", "f8", ("y", "x"))[:] = SCAN**2
        variable = dataset.createVariable("u", "f4", ("y", "x"))
        variable[1:] = SCAN[1:]
        variable.setncatts({"units": "um", "coordinates": "east"})
    expected = np.vstack([np.full(6, NAN), SCAN[1:]])
    assert_equal(read(path), expected)
    assert_equal(read(path, IMAGE), 1e-3 * expected)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="damaged or cut short"):
        read(path)


@pytest.mark.parametrize("is_netcdf", [False, True])
@pytest.mark.parametrize("mechanism", ["storage", "virtual", "link", "soft link"])
def test_upload_reads_no_other_file(tmp_path, is_netcdf, mechanism):
    private, raw, path = (str(tmp_path / name) for name in ("private.h5", "private.raw", "a.h5"))
    with h5py.File(private, "w") as file:
        file["group/u"] = SCAN
    SCAN.tofile(raw)
    if is_netcdf:
        netCDF4.Dataset(path, "w").close()
    with h5py.File(path, "a") as file:
        if mechanism == "storage":
            file.create_dataset("u", SCAN.shape, "f8", external=[(raw, 0, SCAN.nbytes)])
        elif mechanism == "virtual":
            layout = h5py.VirtualLayout(SCAN.shape, "f8")
            layout[:] = h5py.VirtualSource(private, "group/u", SCAN.shape)
            file.create_virtual_dataset("u", layout)
        elif mechanism == "link":
            file["u"] = h5py.ExternalLink(private, "group/u")
        else:
            file["other"] = h5py.ExternalLink(private, "group")
            file["u"] = h5py.SoftLink("/other/u")
    for key in (None, "u"):
        with pytest.raises(InputError, match="stored in other files"):
            load_upload(tmp_path / "a.h5", key)


def test_hdf5_links_name_one_array(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["entry/detector/data"] = SCAN
        file["entry/data/data"] = h5py.SoftLink("/entry/detector/data")
        file["entry/near"] = h5py.SoftLink("detector")
        file["hard"] = file["entry/detector/data"]
        file["entry/cycle"] = file["entry"]
        file["loop"] = h5py.SoftLink("/loop")
    for suffix in ("", ":entry/data/data", ":/entry/near/data", ":hard"):
        assert_equal(read(f"{path}{suffix}"), SCAN)
    with pytest.raises(InputError, match="does not exist"):
        read(f"{path}:loop")
    with h5py.File(path, "a") as file:
        file["dark"] = 0 * SCAN
        file["entry/data"].attrs["signal"] = "data"
    assert_equal(read(path, IMAGE), SCAN)


@pytest.mark.parametrize("size", [512, 1024, 8192])
def test_hdf5_user_block(tmp_path, size):
    with h5py.File(path := tmp_path / "a.h5", "w", userblock_size=size) as file:
        file["u"] = SCAN
    with path.open("r+b") as file:
        file.write(b"%PDF notes")
    assert_equal(read(path), SCAN)


@pytest.mark.parametrize("codec", [hdf5plugin.Blosc, hdf5plugin.Zstd, hdf5plugin.LZ4])
def test_hdf5_compression_filters(tmp_path, codec):
    # If netCDF4 was imported first, its own Blosc filter is found, which h5py cannot write with.
    hdf5plugin.register(force=True)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("u", data=np.tile(SCAN, (50, 1)), **codec())
        file.create_dataset("v", (4,), "f8", compression=400, allow_unknown_filter=True)
    assert_equal(read(f"{path}:u"), np.tile(SCAN, (50, 1)))
    with pytest.raises(InputError, match="HDF5 filter 400"):
        read(f"{path}:v")


@pytest.mark.parametrize(
    ("dtype", "metadata", "calibrate"),
    [
        ("u2", {"cf": 0, "c0": -32768, "c1": 1}, lambda raw: raw - 32768),
        ("u1", {"cf": 1, "c0": 1, "c1": 0.5, "c2": 2}, lambda raw: 1 + 0.5 * raw + 2 * raw**2),
        ("u2", {"cf": 4, "c0": 2, "c1": 0.1, "vunit": "um"}, lambda raw: 2e-3 * np.exp(0.1 * raw)),
        ("f4", {"cf": 0, "c0": 5, "c1": 2}, lambda raw: raw),
    ],
)
def test_imagej_calibration(tmp_path, dtype, metadata, calibrate):
    raw = np.arange(24.0).reshape(4, 6)
    tifffile.imwrite(path := tmp_path / "a.tif", raw.astype(dtype), imagej=True, metadata=metadata)
    assert_equal(read(path, IMAGE), calibrate(raw))


def test_unknown_imagej_calibration_is_rejected(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((4, 6), "u1"), imagej=True, metadata={"cf": 21})
    with pytest.raises(InputError, match="cf=21"):
        read(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("dtype", "nodata"), [("f4", "-9999"), ("f4", "-3.4028234663852886e+38"), ("u2", "0")]
)
def test_gdal_nodata_scale_and_offset(tmp_path, dtype, nodata):
    raw = np.array([[1, 2], [3, float(nodata)]]).astype(dtype)
    items = '<Item name="SCALE" sample="0" role="scale">0.5</Item><Item sample="0" role="offset">1<'
    tags = [(42113, "s", 0, nodata), (42112, "s", 0, f"<GDALMetadata>{items}/Item></GDALMetadata>")]
    tifffile.imwrite(tmp_path / "a.tif", raw, extratags=tags)
    assert_equal(read(tmp_path / "a.tif"), [[1.5, 2], [2.5, NAN]])


def test_matlab_bookkeeping_is_not_data(tmp_path):
    save_matlab_73(v73_path := tmp_path / "v73.mat", u=RAMP)
    with h5py.File(v73_path, "a") as file:
        file["empty"] = np.uint64([0, 3])
        file["timestamp"] = np.ones((6, 1), "u4")
        file["empty"].attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_empty=1)
        file["timestamp"].attrs.update(MATLAB_class=np.bytes_("datetime"), MATLAB_object_decode=3)
        file["matrix/data"] = SCAN[0]
        file["matrix"].attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=6)
    timestamp = scipy.io.matlab.MatlabObject(np.array([(SCAN[0],)], [("ticks", object)]), "clock")
    unsupported = {
        "empty": np.zeros((0, 3)),
        "matrix": scipy.sparse.eye(6).tocsc(),
        "timestamp": timestamp,
    }
    scipy.io.savemat(v5_path := tmp_path / "v5.mat", {"u": RAMP, **unsupported})
    for path in (v73_path, v5_path):
        assert_equal(read(path), RAMP)
        for key, cause in {
            "empty": "is empty",
            "matrix": "sparse",
            "timestamp": "a MATLAB",
        }.items():
            with pytest.raises(InputError, match=cause):
                read(f"{path}:{key}")


def save_netcdf(path, values):
    with netCDF4.Dataset(path, "w") as dataset:
        axes = [dataset.createDimension(f"d{i}", n).name for i, n in enumerate(values.shape)]
        dataset.createVariable("u", values.dtype, axes, zlib=True)[:] = values


def save_hdf5(path, values):
    with h5py.File(path, "w") as file:
        file.create_dataset("u", values.shape, values.dtype, chunks=True)


SAVERS = {
    "a.npy": np.save,
    "a.npz": lambda path, values: np.savez_compressed(path, u=values),
    "a.mat": lambda path, values: scipy.io.savemat(path, {"u": values}, do_compression=True),
    "a.tif": lambda path, values: tifffile.imwrite(path, values, compression="zlib"),
    "a.nc": save_netcdf,
    "a.h5": save_hdf5,
}


@pytest.mark.parametrize("name", SAVERS)
def test_size_and_shape_are_checked_before_loading(tmp_path, name):
    SAVERS[name](path := tmp_path / name, np.zeros((1000, 1000), "i1"))
    with pytest.raises(InputError, match="unpacks to more than 4,000,000 bytes"):
        load_upload(path, max_bytes=4_000_000)
    with pytest.raises(InputError, match=r"shape \(1000, 1000\), but displacement has"):
        read(path, IMAGE)


def test_small_file_with_a_huge_batch_allocates_nothing(tmp_path):
    save_hdf5(path := tmp_path / "a.h5", np.broadcast_to(np.int8(0), (10**8, 4, 6)))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="unpacks to more"):
            read(path, IMAGE)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
