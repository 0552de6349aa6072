"""The reader gives the same array from each file format and text dialect."""

import io
import pickle
import zipfile

import h5py
import numpy as np
import pytest
import scipy.io
import tifffile
from hypothesis import given, settings, strategies as st

from insonify_sims.io.api import ArraySpec, load_array, read, read_stack
from insonify_sims.problem import InputError, Quantity
from toys import save_matlab_73

IMAGE = np.random.default_rng(0).normal(size=(4, 6)).round(4)
IMAGE_QUANTITY = Quantity("u", "mm", (4, 6))
LINE_QUANTITY = Quantity("p", "Pa", (4,))


def format_table(separator=",", values=IMAGE, decimal_mark="."):
    return [separator.join(map(str, row)).replace(".", decimal_mark) for row in values.tolist()]


def load_lines(lines, like=IMAGE_QUANTITY, column=None, ending="\n", encoding="utf-8"):
    data = io.BytesIO(ending.join([*lines, ""]).encode(encoding))
    spec = like if isinstance(like, ArraySpec) else ArraySpec(like)
    return load_array(data, "scan.csv", column, spec).values


def save_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[f"scan/{name}"] = values


SAVERS = {
    "npz": lambda path, **arrays: np.savez_compressed(path, **arrays),
    "mat": lambda path, **arrays: scipy.io.savemat(path, arrays, do_compression=True),
    "struct.mat": lambda path, **arrays: scipy.io.savemat(path, {"scan": arrays}),
    "v73.mat": save_matlab_73,
    "h5": save_hdf5,
}


@pytest.mark.parametrize("file_format", SAVERS)
@pytest.mark.parametrize("values", [IMAGE, IMAGE + 1j * IMAGE[::-1], IMAGE[:, :4]])
def test_binary_formats_preserve_values_and_axis_order(tmp_path, file_format, values):
    SAVERS[file_format](
        path := tmp_path / f"a:b.{file_format}", u=values, y=IMAGE[:, 0].copy(), step=np.ones(1)
    )
    assert np.array_equal(read(path, Quantity("u", "", values.shape)), values)
    name = "scan.u" if file_format in ("h5", "struct.mat") else "u"
    assert np.array_equal(read(f"{path}:{name}"), values)
    assert np.array_equal(read(path, LINE_QUANTITY), IMAGE[:, 0]) or values.shape == (4, 4)
    with pytest.raises(InputError, match=r"named 'v'; it has .*u"):
        read(f"{path}:v")


def test_error_lists_all_matching_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", ux=IMAGE, uy=IMAGE)
    with pytest.raises(InputError, match=r"ux \(4, 6\), uy \(4, 6\)\. Name one"):
        read(tmp_path / "a.npz", IMAGE_QUANTITY)


@pytest.mark.parametrize("compression", [None, "lzw", "zlib"])
def test_tiff_pages_are_a_batch(tmp_path, compression):
    for page in (IMAGE, 2 * IMAGE):
        tifffile.imwrite(tmp_path / "a.tif", page, append=True, compression=compression)
    assert np.array_equal(read(tmp_path / "a.tif", IMAGE_QUANTITY), [IMAGE, 2 * IMAGE])


def test_trailing_batch_or_channel_axis_moves_to_front(tmp_path):
    path = tmp_path / "a.mat"
    stack = np.stack([IMAGE, -IMAGE, 3 * IMAGE])
    scipy.io.savemat(path, {"u": stack.transpose(1, 2, 0)})
    assert np.array_equal(read(path, IMAGE_QUANTITY), stack)
    assert np.array_equal(read_stack(path), stack)
    assert np.array_equal(read(path, Quantity("u", "", (3, 4, 6), channels=[*"abc"])), stack)
    scipy.io.savemat(path, {"u": np.ones((4, 4, 4))})
    with pytest.raises(InputError, match="first axis or the last"):
        read(path, Quantity("u", "", (4, 4)))


TEXTS = {
    "semicolons": format_table(";"),
    "tabs": format_table("\t"),
    "spaces": format_table("   "),
    "bars": format_table(" | "),
    "comma and space": format_table(", "),
    "decimal commas": format_table(";", decimal_mark=","),
    "decimal commas in spaces": format_table(" ", decimal_mark=","),
    "quoted decimal commas": [f'"{line}"' for line in format_table('","', decimal_mark=",")],
    "title and header": ["Scan 3, 12 May", "", "a,b,c,d,e,f", *format_table()],
    "padded title": ["Scan 3;;;;;", ";;;;;", *format_table(";"), ";;;;;"],
    "settings first": ["sep=,", "gain,20", "rate,1e6", *format_table(), "end of data"],
    "comments": ["# made by 2 probes", "% 1 2 3 4 5 6", *format_table(" ")],
    "empty lines": ["", *format_table()[:2], "", ",,,,,", *format_table()[2:], ""],
    "trailing separators": [line + ";" for line in format_table(";")],
    "numbered": [",0,1,2,3,4,5", *(f"{index},{line}" for index, line in enumerate(format_table()))],
    "numbered columns": ["0,1,2,3,4,5", *format_table()],
    "positions": [
        "mm,.5,1,1.5,2,2.5,3",
        *(f"{index / 4},{line}" for index, line in enumerate(format_table())),
    ],
    "named rows": [f"row {index},{line}" for index, line in enumerate(format_table())],
    "notes": [
        "a,b,c,note,d,e,f",
        *(",".join([*line.split(",")[:3], "ok", *line.split(",")[3:]]) for line in format_table()),
    ],
    "typeset minus": [line.replace("-", "\u2212") for line in format_table()],
    "fortran": [" ".join(f"{value:.4E}".replace("E", "D") for value in row) for row in IMAGE],
}


@pytest.mark.parametrize("dialect", TEXTS)
@pytest.mark.parametrize(("ending", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-16")])
def test_text_dialects_give_same_array(dialect, ending, encoding):
    assert np.array_equal(load_lines(TEXTS[dialect], ending=ending, encoding=encoding), IMAGE)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.integers(0, 10**6),
    st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", ","), (" ", "."), (" ", ",")]),
    st.integers(-9, 9),
    st.sampled_from([(1, 7), (7, 1), (5, 2), (3, 9)]),
)
def test_random_table_round_trips(seed, dialect, exponent, shape):
    values = np.random.default_rng(seed).normal(size=shape) * 10.0**exponent
    like = Quantity("y", "", values.squeeze().shape)
    separator, decimal_mark = dialect
    lines = format_table(separator, values, decimal_mark)
    assert np.array_equal(load_lines(lines, like), values.squeeze())


def test_text_has_missing_and_complex_values():
    lines = ["1.5,,NaN", ",,", "#N/A,2,3"]
    expected = [[1.5, np.nan, np.nan], [np.nan] * 3, [np.nan, 2, 3]]
    assert np.array_equal(load_lines(lines, Quantity("y", "", (3, 3))), expected, equal_nan=True)
    assert load_lines(["1+2i,-3.5e-1-1i", " (1+0j), (2+-3j)"], None).tolist() == [
        [1 + 2j, -0.35 - 1j],
        [1, 2 - 3j],
    ]


def test_columns_are_selected_by_name_and_times_dropped():
    lines = [
        "t (s),p (Pa),q",
        *(f"{index / 10},{row[0]},{row[1]}" for index, row in enumerate(IMAGE)),
    ]
    for column in ("p", "p (Pa)", "2"):
        assert np.array_equal(load_lines(lines, LINE_QUANTITY, column), IMAGE[:, 0])
    assert np.array_equal(
        load_lines([line.rpartition(",")[0] for line in lines], LINE_QUANTITY), IMAGE[:, 0]
    )
    two_channels = Quantity("y", "", (2, 4), channels=("q", "p"))
    assert np.array_equal(load_lines(lines, two_channels), IMAGE.T[[1, 0]])
    with pytest.raises(InputError, match="several columns"):
        load_lines(lines, LINE_QUANTITY)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["1,234;2,345", "3,456;7,890"], "line 1 .* '1,234' could mark decimals or thousands"),
        (["1,5", "2,25"], "could be one number or two"),
        (["1.5;2.5;1", "1,5;2,5;1"], "another decimal mark"),
        (["1,2,3.5", "4,5.o,6", "7,8,9"], "Line 2 .* '5.o', which is not a number"),
        (["1,2,3.5", "4,5.5", "7,8,9"], "Line 2 .* has 2 values, where the others have 3"),
        (["1,2,3.5", "4,5,6", "7,8.5"], "Line 3 .* has 2 values"),
        (["0,#DIV/0!", "1,2.5", "2,3.5"], "Line 1 .* '#DIV/0!', which is not"),
        (["#REF!,1,2", "1,2.5,3", "2,3.5,4"], "Line 1 .* '#REF!', which is not"),
        (["dear reader", "nothing here"], "no table of numbers"),
    ],
)
def test_ambiguous_or_malformed_text_is_rejected(lines, message):
    with pytest.raises(InputError, match=message):
        load_lines(lines, None)


def test_unsafe_and_damaged_files_are_rejected(tmp_path):
    def assert_rejected(save, message):
        save(file := io.BytesIO())
        with pytest.raises(InputError, match=message):
            load_array(io.BytesIO(file.getvalue()), "a", None, ArraySpec(None), max_bytes=10**5)

    def save_external_dataset(file):
        with h5py.File(file, "w") as hdf5_file:
            hdf5_file.create_dataset("y", (4,), "u1", external=[(tmp_path / "private", 0, 4)])

    def save_truncated(file):
        np.save(file, IMAGE)
        file.truncate(200)

    (tmp_path / "private").write_text("1234")
    zeros = np.zeros(10**5)
    assert_rejected(lambda file: pickle.dump(IMAGE, file), "a pickle")
    assert_rejected(lambda file: np.save(file, np.array([{}])), "no pickle is loaded")
    assert_rejected(lambda file: np.savez_compressed(file, y=zeros), "unpacks to more")
    assert_rejected(
        lambda file: scipy.io.savemat(file, {"s": {"y": zeros}}, do_compression=True), "unpacks"
    )
    assert_rejected(lambda file: tifffile.imwrite(file, zeros[None], compression="zlib"), "unpacks")
    assert_rejected(save_external_dataset, "stored in other files")
    assert_rejected(lambda file: zipfile.ZipFile(file, "w").close(), "workbook or an archive")
    assert_rejected(save_truncated, "damaged or cut short")
    assert_rejected(lambda file: None, "is empty")


def test_coordinates_and_masks_are_not_selected(tmp_path):
    x, y = np.meshgrid(np.arange(6.0) ** 2, np.arange(4.0))
    scipy.io.savemat(path := tmp_path / "piv.mat", {"x": x, "y": y, "v": IMAGE, "roi": IMAGE > 0})
    assert np.array_equal(read(path, IMAGE_QUANTITY), IMAGE)


def test_variables_are_joined_as_channels_or_complex_parts(tmp_path):
    np.savez(path := tmp_path / "a.npz", a=IMAGE, b=2 * IMAGE)
    two_channels = Quantity("u", "", (2, 4, 6), channels=("ux", "uy"))
    assert np.array_equal(read(f"{path}:b,a", two_channels), [2 * IMAGE, IMAGE])
    wave = Quantity("p", "", (2,), is_complex=True)
    assert load_lines(["im,re", "1.5,2.5", "3.5,4"], wave, "re,im").tolist() == [
        2.5 + 1.5j,
        4 + 3.5j,
    ]


@pytest.mark.parametrize(
    "text",
    [
        "right,left|1.8,1.2",
        "# right,left|1.8,1.2",
        "Right_mm;left (mm)|1,8;1,2",
        "Run 7|right,left|mm,mm|1.8,1.2",
        "right (mm) left (mm)|1.8 1.2",
        '"right" "left"|"a" 1.8 1.2',
        "right,1.8|left,1.2",
        "sensor,value|right,1.8|left,1.2",
        "1.2,1.8",
    ],
)
def test_channels_are_ordered_by_name(text):
    sensors = Quantity.scalars(left="mm", right="mm")
    assert load_lines(text.split("|"), sensors).tolist() == [1.2, 1.8]
    with pytest.raises(InputError, match="must name each of left, right"):
        load_lines(["t,left", "0.5,1.2"], sensors)


def test_any_grid_keeps_empty_edges_or_rejects_them():
    spec = ArraySpec(IMAGE_QUANTITY, any_grid=True)
    padded_lines = [f",,{line}" for line in format_table()]
    with pytest.raises(InputError, match="column 1 is empty"):
        load_lines(padded_lines, spec)
    numbered = [",0,1,2,3,4,5,6,7", *(f"{index},{line}" for index, line in enumerate(padded_lines))]
    assert np.array_equal(load_lines(numbered, spec)[:, 2:], IMAGE)
    points = [f"{index % 9},{index // 9},{index**0.5}" for index in range(81)]
    with pytest.raises(InputError, match="list points"):
        load_lines(points, spec)


def test_packed_integers_are_decoded(tmp_path):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file["u"] = np.int16([1, 2, -9, 4])
        file["u"].attrs.update(scale_factor=0.5, add_offset=10, _FillValue=-9)
    assert np.array_equal(read(tmp_path / "a.nc"), [10.5, 11, np.nan, 12], equal_nan=True)
