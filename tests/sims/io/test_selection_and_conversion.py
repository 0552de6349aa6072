"""Names and units that could mean two things give the right values, a note or an error."""

import io
from dataclasses import replace

import h5py
import netCDF4
import numpy as np
import pytest
import tifffile

from insonify.modalities.option_parsing import parse_options
from insonify.modalities.preprocessing import preprocess_measurement
from insonify.simulation.catalog import resolve_problem
from insonify_sims.io.api import ArraySpec, load_array, load_path
from insonify_sims.problem import InputError, Quantity

RNG = np.random.default_rng(0)
TIMES = np.arange(1.0, 13)
VALUES, OTHER = RNG.normal(5, 1, (2, 12)).round(4)
SCAN = RNG.normal(size=(5, 8)).round(4)
X, Y = np.meshgrid(np.arange(8.0), np.arange(5.0))
RESULTS = np.array([12.5, 3.25, 0.75])
LINE = ArraySpec(Quantity("displacement", "mm", (12,)))
IMAGE = ArraySpec(Quantity("vertical displacement", "mm", SCAN.shape))
SCALARS = ArraySpec(Quantity.scalars(f1="kHz", f2="kHz", damping=""))


def load_table(header, columns=(), spec=LINE, key=None):
    """`|` ends a line of the header."""
    rows = [",".join(map(str, row)) for row in zip(*columns, strict=True)]
    text = "\n".join([*header.split("|"), *rows])
    return load_array(io.BytesIO(text.encode()), "a.csv", key, spec)


def load_npz(spec, key=None, /, **arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return load_array(file, "a.npz", key, spec)


def load_hdf5(spec, attributes, /, **arrays):
    """The first array gets the attributes."""
    with h5py.File(file := io.BytesIO(), "w") as stored:
        stored.update(arrays)
        stored[next(iter(arrays))].attrs.update(attributes)
    return load_array(file, "a.h5", None, spec)


def assert_loaded(loaded, expected, note=""):
    np.testing.assert_allclose(loaded.values, expected, rtol=1e-12, strict=True)
    assert note in " ".join(loaded.notes)


@pytest.mark.parametrize("spec", [IMAGE, ArraySpec(None)])
@pytest.mark.parametrize(
    "arrays",
    [
        {"X": X, "Y": Y, "Z": SCAN},
        {"x": X, "y": Y, "z": SCAN},
        {"x": X[0], "y": Y[:, 0], "z": SCAN},
        {"X": X, "Y": Y, "Z": SCAN, "corr": np.full(SCAN.shape, 0.9)},
        {"X": X, "Y": Y, "Z": 0 * SCAN, "U": SCAN},
        {"x": X, "z": Y + SCAN / 9, "u": SCAN},
    ],
)
def test_z_beside_x_and_y_is_data(spec, arrays):
    assert_loaded(load_npz(spec, **arrays), SCAN)


@pytest.mark.parametrize(
    ("spec", "arrays", "listing"),
    [
        (IMAGE, {"corr": SCAN**2, "X": X, "Y": Y, "Z": SCAN}, r"Z \(5, 8\), corr"),
        (LINE, {"temperature": OTHER, "z": VALUES, "t": TIMES}, r"z \(12,\), temperature"),
        (LINE, {"t": TIMES, "u_good": VALUES, "u_raw": OTHER}, r"u_good \(12,\), u_raw"),
        (LINE, {"t": TIMES, "z": OTHER, "u": VALUES[1:]}, "t"),
    ],
)
def test_plausible_variables_are_listed(spec, arrays, listing):
    with pytest.raises(InputError, match=f"several arrays; it has {listing}"):
        load_npz(spec, **arrays)


@pytest.mark.parametrize(
    "arrays",
    [
        {"t": TIMES, "z": VALUES},
        {"t": TIMES, "x": 2 * TIMES, "u": VALUES},
        {"u": VALUES, "good_samples": 1.0 * (OTHER > 5), "quality": OTHER},
        {"timeVec": TIMES, "dispData": VALUES},
        {"t": TIMES, "temperature": OTHER, "displacement": VALUES},
        {"data": np.rec.fromarrays([TIMES, VALUES], names="t,u")},
    ],
)
def test_line_variable_is_selected(arrays):
    assert_loaded(load_npz(LINE, **arrays), VALUES, "Read variable")


@pytest.mark.parametrize("spec", [LINE, replace(LINE, any_grid=True)])
def test_line_table_has_one_position_axis(spec):
    for header in ("Time,Position,Load", "t,z,temperature", "t,u_good,u_raw"):
        with pytest.raises(InputError, match=rf"several columns \({header.split(',')[1]}, "):
            load_table(header, [TIMES, VALUES, OTHER], spec)
    for values in (VALUES, 2 * TIMES):
        assert_loaded(load_table("Time,Position", [TIMES, values], spec), values)
    assert_loaded(load_table("time,load,displacement", [TIMES, OTHER, VALUES], spec), VALUES)


def test_axis_attribute_and_compound_dataset_hide_no_candidate():
    with pytest.raises(InputError, match=r"temperature \(12,\), u \(12,\)"):
        load_hdf5(LINE, {"axis": "z"}, u=VALUES, temperature=OTHER)
    records = np.rec.fromarrays([TIMES, VALUES], names="t,u")
    with pytest.raises(InputError, match=r"d.u \(12,\), temperature"):
        load_hdf5(LINE, {}, d=records, temperature=OTHER)
    assert_loaded(load_hdf5(LINE, {}, d=records, link=h5py.SoftLink("d")), VALUES)


@pytest.mark.parametrize("heading", ["time", "depth (mm)"])
@pytest.mark.parametrize("order", [RNG.permutation(12), np.argsort(TIMES.astype(str))])
def test_shuffled_rows_are_rejected(heading, order):
    columns = [TIMES[order], VALUES[order]]
    for spec in (LINE, replace(LINE, any_grid=True)):
        with pytest.raises(InputError, match="out of order: sort"):
            load_table(f"{heading},u", columns, spec)
    assert_loaded(load_table(f"{heading},u", columns, key="u"), VALUES[order])


def test_scattered_sensors_keep_their_order():
    assert_loaded(load_table("x,y", [OTHER, VALUES]), VALUES, "out of order")


@pytest.mark.parametrize(
    ("header", "factor"),
    [
        ("Time,Extension|seconds,micrometers", 1e-3),
        ("Time,Extension|sec,inches", 25.4),
        ("Time,Extension|s,um|,Sample 1", 1e-3),
        ("Time,Extension|s,um|elapsed,Sample 1", 1e-3),
        ("Time,Extension|N,um", 1e-3),
        ("TOA5,station|RECORD,Disp|RN,um|,Avg", 1e-3),
        ("Operator,AB|Rate,1|Gain,2|Time,u", 1),
        ("Operator,AB|Time,u", 1),
        ("Gain,2|k,u", 1),
        ("t,DISP_UM", 1e-3),
        ("t,Ch1 um", 1e-3),
        ("t,disp.um", 1e-3),
        ("t,disp-um", 1e-3),
        ("t,u <um>", 1e-3),
        ("t,displacement..um.", 1e-3),
        ("t,displacement_meters", 1e3),
        ("t,disp_inch", 25.4),
        ("t,displacement in micrometers", 1e-3),
        ("t,dial micrometer", 1),
    ],
)
def test_certain_unit_is_converted(header, factor):
    assert_loaded(load_table(header, [TIMES, VALUES]), factor * VALUES)


@pytest.mark.parametrize(
    ("header", "scale"),
    [("t,u_m", 1000), ("t,LVDT 2 um", 0.001), ("t,DispUm", 0.001), ("Units,um|t,u", 0.001)],
)
def test_doubtful_unit_is_noted(header, scale):
    assert_loaded(load_table(header, [TIMES, VALUES]), VALUES, f"give scale={scale}.")


def test_unit_columns_apply():
    units = ["um"] * 12
    assert_loaded(load_table("time,value,unit", [TIMES, VALUES, units]), 1e-3 * VALUES)
    mixed_units = ["um", "mm"] * 6
    expected = VALUES * np.tile([1e-3, 1], 6)
    assert_loaded(load_table("time,value,unit", [TIMES, VALUES, mixed_units]), expected)
    columns = [TIMES, OTHER, ["kN"] * 12, VALUES, units]
    assert_loaded(load_table("t,load,unit,u,unit", columns, key="u"), 1e-3 * VALUES)


def test_image_title_and_corner_give_units():
    assert_loaded(load_table("Vertical displacement (um)", SCAN.T, IMAGE), 1e-3 * SCAN)
    positions, columns = ",".join(map(str, X[0])), [Y[:, 0], *SCAN.T]
    loaded = load_table(f"vertical displacement [um],{positions}", columns, IMAGE)
    assert_loaded(loaded, 1e-3 * SCAN)
    assert_loaded(load_table(f"uz (um),{positions}", columns, IMAGE), SCAN, "give scale=0.001")
    loaded = load_table(f"z/x (um),{positions}", columns, IMAGE)
    assert_loaded(loaded, SCAN)
    assert "scale" not in " ".join(loaded.notes)


def test_lettered_columns_hold_no_index():
    assert_loaded(load_table(",".join("IJKLMNOP"), SCAN.T, IMAGE), SCAN)


@pytest.mark.parametrize(
    "text",
    [
        "f1,f2,damping|Hz,Hz,dimensionless|12500,3250,0.75",
        "f1,f2,damping|Hz,Hz,ratio|12500,3250,0.75",
        "name,value,std,unit|f2,3250,5,Hz|f1,12500,5,Hz|damping,0.75,0.01,",
        "name,unit,value|f2,Hz,3250|f1,Hz,12500|damping,-,0.75",
        "Parameter,Value,Dimension|f2,3250,Hz|f1,12500,Hz|damping,0.75,-",
        "name,value,unit|f2,3.25,|f1,12500,Hz|damping,0.75,",
    ],
)
def test_scalar_table_with_unitless_entry(text):
    assert_loaded(load_table(text, spec=SCALARS), RESULTS)


def test_unit_attributes_apply():
    assert_loaded(load_hdf5(LINE, {"Units": "um"}, u=VALUES), 1e-3 * VALUES)
    stored = RESULTS * [1e3, 1e3, 1]
    assert_loaded(load_hdf5(SCALARS, {"units": ["Hz", "Hz", ""]}, y=stored), RESULTS)
    assert_loaded(load_hdf5(SCALARS, {"units": "Hz"}, y=stored), stored, "Did not convert")


def test_scale_of_one_overrides_a_false_unit(tmp_path):
    description = resolve_problem("inclusion").description
    scan = RNG.normal(size=description.y.shape)
    np.savez(path := tmp_path / "a.npz", **{"Sensor (A)": scan})
    with pytest.raises(InputError, match="scale=1 takes the values as they are"):
        preprocess_measurement(path, description, parse_options({}, description))
    for scale in (1, -1):
        options = parse_options({"scale": scale}, description)
        values, record, *_ = preprocess_measurement(path, description, options)
        assert np.array_equal(values, scale * scan)
        assert record == {"scale": scale}
    assert_loaded(load_table("u (m)", [VALUES], replace(LINE, scale=1)), VALUES, "instead of")


@pytest.mark.parametrize("transpose", [np.asarray, np.transpose])
def test_array_of_times_and_values_is_one_line(transpose):
    pair = transpose([TIMES, VALUES])
    for spec in (LINE, replace(LINE, any_grid=True)):
        assert_loaded(load_npz(spec, data=pair), VALUES, "as positions")
    assert_loaded(load_npz(LINE, y=pair), np.array([TIMES, VALUES]))
    for batch in (np.array([OTHER, VALUES]), np.array([2 * TIMES, 3 * TIMES])):
        assert_loaded(load_npz(LINE, data=transpose(batch)), batch, "as a batch")


def test_variables_are_joined_by_channel():
    assert_loaded(load_npz(SCALARS, damping=0.75, f2_Hz=3250, f1=12.5), RESULTS, "Read variables")
    assert_loaded(load_npz(SCALARS, y=RESULTS, f1=1, f2=2, damping=3), RESULTS)
    spec = ArraySpec(Quantity("p", "", (2, 12), channels=("left", "right"), is_complex=True))
    waves = np.array([VALUES + 1j * OTHER, OTHER - 1j * VALUES])
    assert_loaded(load_npz(spec, "a,b", a=waves[0], b=waves[1]), waves)
    with pytest.raises(InputError, match="one for each of"):
        load_npz(spec, "a,b", a=VALUES, b=OTHER)


def test_netcdf_row_order_and_truncation_are_reported(tmp_path):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w", format="NETCDF3_CLASSIC") as dataset:
        dataset.createDimension("y", 5)
        dataset.createDimension("x", 8)
        dataset.createVariable("y", "f8", ("y",))[:] = Y[:, 0]
        dataset.createVariable("u", "f8", ("y", "x"))[:] = SCAN
    assert_loaded(load_path(path, IMAGE), SCAN, "Coordinate 'y' ascends")
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="shorter than its header declares"):
        load_path(path, IMAGE)


def test_ome_upload_opens_no_other_file(tmp_path):
    def save_ome(path, uuid, values):
        xml = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{uuid}"><Image><Pixels Type="double" '
            'DimensionOrder="XYCZT" SizeX="8" SizeY="5" SizeC="1" SizeZ="1" SizeT="1"><TiffData>'
            '<UUID FileName="other.tif">urn:uuid:1</UUID></TiffData></Pixels></Image></OME>'
        )
        tifffile.imwrite(path, values, description=xml, metadata=None)

    save_ome(tmp_path / "other.tif", 1, SCAN)
    save_ome(path := tmp_path / "a.tif", 2, 0 * SCAN)
    assert_loaded(load_path(path, IMAGE), SCAN)
    # A real file, such as an upload on disk, passes tifffile's own check.
    with path.open("rb") as file:
        assert not load_array(file, "upload", None, IMAGE).values.any()
