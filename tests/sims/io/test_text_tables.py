"""Text tables: positions, footers, names and units are recognized, or the file is rejected."""

import io
import logging
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from insonify_sims.io.api import ArraySpec, load_array, read
from insonify_sims.problem import InputError, Quantity

RNG = np.random.default_rng(0)
DEPTHS = 0.25 + 0.5 * np.arange(20)
SMOOTH_SCAN = (
    -7 * DEPTHS[:, None] + np.linspace(0, 3, 12) ** 1.5 + 0.02 * DEPTHS[:, None] ** 2
).round(4)
NOISY_SCAN = (SMOOTH_SCAN + RNG.normal(0, 3, SMOOTH_SCAN.shape)).round(4)
IMAGE = ArraySpec(Quantity("displacement", "mm", NOISY_SCAN.shape))
ANY_IMAGE = replace(IMAGE, any_grid=True)
LINE = ArraySpec(Quantity("displacement", "mm", (10,)))
ANY_LINE = replace(LINE, any_grid=True)
SCALARS = ArraySpec(Quantity.scalars(f1="Hz", f2="Hz", q=""))
ROD = np.array([1.001, 1.998, 3.003, 4.0, 4.997, 6.002, 7.001, 7.998, 9.002, 9.999])
SIGNAL = RNG.normal(5, 1, 10).round(4)
POSITIONS = {
    "even": lambda count: 0.25 + 0.5 * np.arange(count),
    "descending": lambda count: 40.0 - np.arange(count),
    "uneven": lambda count: np.geomspace(0.1, 40, count).round(3),
}


def format_rows(rows, header=""):
    lines = [",".join(map(str, np.ravel(row) if np.isscalar(row) else row)) for row in rows]
    return "\n".join([header, *lines]).strip("\n")


def add_column(column, values):
    return [[cell, *np.ravel(row)] for cell, row in zip(column, values, strict=True)]


def load_text(text, spec, key=None, encoding="utf-8"):
    return load_array(io.BytesIO(text.encode(encoding)), "scan.csv", key, spec)


def assert_reads(text, spec, expected, note="", key=None):
    values, notes = load_text(text, spec, key)
    np.testing.assert_allclose(values, expected, rtol=1e-12, strict=True)
    assert note in " ".join(notes)


@pytest.mark.parametrize("spec", [IMAGE, ANY_IMAGE, ArraySpec(None)])
@pytest.mark.parametrize("spacing", POSITIONS)
@pytest.mark.parametrize("heading", ["depth (mm)", "z_mm", "Profundidad", ""])
def test_named_position_column_is_dropped(spec, spacing, heading):
    header = ",".join([heading, *(f"line {index}" for index in range(12))])
    text = format_rows(add_column(POSITIONS[spacing](20), NOISY_SCAN), header)
    assert_reads(text, spec, NOISY_SCAN, "Dropped column 1")


@pytest.mark.parametrize("scan", [NOISY_SCAN, SMOOTH_SCAN])
@pytest.mark.parametrize("spec", [IMAGE, ANY_IMAGE])
@pytest.mark.parametrize("spacing", POSITIONS)
def test_unnamed_positions_are_dropped_or_rejected(scan, spec, spacing):
    column, row = POSITIONS[spacing](20), POSITIONS[spacing](12)
    both = [[[corner, *row], *add_column(column, scan)] for corner in (0, "", "z\\x", "mm")]
    for index, rows in enumerate([add_column(column, scan), [row, *scan], *both]):
        if spacing == "uneven" and spec.any_grid and index < 3:
            with pytest.raises(InputError, match="could hold positions or measured values"):
                load_text(format_rows(rows), spec)
        else:
            assert_reads(format_rows(rows), spec, scan, "as positions")


def test_named_positions_may_come_last_but_not_alone():
    header = ",".join([*(f"line {index}" for index in range(12)), "depth (mm)"])
    assert_reads(format_rows(np.column_stack([NOISY_SCAN, DEPTHS]), header), ANY_IMAGE, NOISY_SCAN)
    with pytest.raises(InputError, match="holds only positions"):
        load_text(format_rows(DEPTHS[:10], "position (mm)"), LINE)


def test_positions_do_not_replace_missing_column():
    with pytest.raises(InputError, match="column 1 holds evenly spaced positions"):
        load_text(format_rows(add_column(DEPTHS, NOISY_SCAN[:, 1:])), IMAGE)


@pytest.mark.parametrize("spec", [IMAGE, ANY_IMAGE])
def test_clean_scans_are_read_unchanged(spec):
    rng = np.random.default_rng(1)
    for noise in np.repeat([0, 1e-3, 0.1, 1, 10], 6):
        slopes = rng.normal(size=3) * [5, 1, rng.choice([0, 0.1])]
        scan = slopes[0] * DEPTHS[:, None] + slopes[1] * np.arange(12) + slopes[2] * SMOOTH_SCAN**2
        scan = (scan + noise * rng.normal(size=scan.shape)).round(rng.integers(2, 7))
        assert_reads(format_rows(scan), spec, scan)


@pytest.mark.parametrize("spec", [LINE, ANY_LINE])
@pytest.mark.parametrize("spacing", POSITIONS)
def test_line_columns_are_selected_by_name(spec, spacing):
    positions = POSITIONS[spacing](10)
    for header, columns in {
        "position (mm),displacement (mm)": (positions, ROD),
        "u,time (s)": (ROD, positions),
        "x,y": (positions, ROD),
        "x,mean,std": (positions, ROD, SIGNAL),
        ",depth,u": (range(10), positions, ROD),
    }.items():
        assert_reads(format_rows(zip(*columns, strict=True), header), spec, ROD, "as positions")
    assert_reads(format_rows([["position", *positions], ["u", *ROD]]), spec, ROD)


@pytest.mark.parametrize("spec", [LINE, ANY_LINE])
def test_unnamed_line_needs_even_positions_first(spec):
    positions = POSITIONS["even"](10)
    assert_reads(format_rows(add_column(positions, ROD)), spec, ROD)
    assert_reads(format_rows([positions, ROD]), spec, ROD)
    assert_reads(format_rows([positions, ROD, SIGNAL]), spec, np.array([ROD, SIGNAL]), "batch")
    assert_reads(format_rows([ROD, 2 * ROD]), spec, np.array([ROD, 2 * ROD]))
    for first in (ROD, POSITIONS["uneven"](10)):
        with pytest.raises(InputError, match="several columns"):
            load_text(format_rows(add_column(first, SIGNAL)), spec)


def test_column_numbers_count_text_columns():
    rows = [["2026-05-01", *pair] for pair in zip(ROD, SIGNAL, strict=True)]
    assert_reads(format_rows(rows), LINE, ROD, key="2")


STATISTICS = {
    "Mean": np.mean,
    "Total": np.sum,
    "Std. dev.": lambda x, axis: np.std(x, axis, ddof=1),
}


@pytest.mark.parametrize("label", STATISTICS)
def test_line_footer_is_not_read_as_value(label):
    for values in (SIGNAL, ROD):
        assert_reads(format_rows([*values, STATISTICS[label](values, 0).round(4)]), LINE, values)
        footer = STATISTICS[label](values[:9], 0).round(4)
        for rows in (
            [*values[:9], footer],
            [[*values[:9], footer]],
            [*values[:9], label, footer],
            [*add_column(DEPTHS[:9], values[:9]), [label, footer]],
            [*add_column(DEPTHS[:9], values[:9]), ["", footer]],
            [*add_column("abcdefghi", values[:9]), [label, footer]],
        ):
            with pytest.raises(InputError, match=r"shape \(9,"):
                load_text(format_rows(rows), LINE)


@pytest.mark.parametrize("spec", [IMAGE, ANY_IMAGE])
def test_footers_of_an_image_are_dropped(spec):
    footers = {label: function(NOISY_SCAN, 0).round(3) for label, function in STATISTICS.items()}
    labeled = [[label, *row] for label, row in footers.items()]
    for rows in (
        *([*NOISY_SCAN, row] for row in footers.values()),
        [*NOISY_SCAN, [""] * 12, *footers.values(), NOISY_SCAN.max(axis=0)],
        [*NOISY_SCAN, *labeled],
        [*add_column(DEPTHS, NOISY_SCAN), *labeled],
        [DEPTHS[:12], *NOISY_SCAN, footers["Mean"]],
        np.column_stack([NOISY_SCAN, NOISY_SCAN.mean(axis=1).round(4)]),
    ):
        assert_reads(format_rows(rows), spec, NOISY_SCAN)


def test_clean_lines_have_no_footer():
    rng = np.random.default_rng(2)
    lines = [rng.normal(3, 1, 10).round(digits) for digits in np.repeat([0, 1, 2, 4, 6], 20)]
    for line in [*lines, 2 + np.sin(np.linspace(0, 2 * np.pi, 10)), np.ones(10), np.arange(10.0)]:
        assert_reads(format_rows(line), LINE, line)


@pytest.mark.parametrize(
    "text",
    [
        "f1 (kHz),f2 (kHz),q|0.12,0.34,12",
        "Q,f2 [MHz],F1_mHz|12,0.00034,120000",
        "q,f1,f2|,kHz,KHZ|12,0.12,0.34",
        "f2 / kHz,f1 in kHz,q (-),f1 std|0.34,0.12,12,1",
        "f2 kHz f1 kHz q|0.34 0.12 12",
        "name,value,unit|q,12,|f2,0.34,kHz|f1,120,Hz",
        "name,value,std|q,12,1|f2 (kHz),0.34,1|f1,120,1",
        "q,f2,f1|-,kHz,Hz|12,0.34,120",
        "q,f2\uff08kHz\uff09,f1|12,0.34,120",
        "V1,V2,V3|120,340,12",
        "0,1,2|120,340,12",
    ],
)
def test_scalars_are_ordered_and_converted(text):
    assert_reads(text.replace("|", "\n"), SCALARS, [120.0, 340, 12])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Quality,Mode 2,Mode 1|12,340,120", "must name each of f1, f2, q"),
        ("Quality,12|Mode 2,340|Mode 1,120", "must name each of f1, f2, q"),
        ('"Quality" "Mode 2" "Mode 1"|12 340 120', "must name each of f1, f2, q"),
        ("f1 (rad/s),f2,q|1,3,12", "f1 is in rad/s"),
        ("f1 (ms),f2,q|1,3,12", "f1 is in ms"),
        ("f1 (10^3 Hz),f2,q|1,3,12", "numeric factor"),
        ("f1,f2,q (%)|1,3,12", "q is in %"),
    ],
)
def test_other_names_and_units_are_rejected(text, message):
    with pytest.raises(InputError, match=message):
        load_text(text.replace("|", "\n"), SCALARS)


def test_other_names_can_be_listed():
    for text in ("Quality,B (kHz),A\n12,0.34,120", "Quality,12\nB (kHz),0.34\nA,120"):
        assert_reads(text, SCALARS, [120.0, 340, 12], key="A,B,Quality")


@pytest.mark.parametrize(
    ("heading", "factor"),
    [
        ("u (µm)", 1e-3),
        ("u_nm", 1e-6),
        ("U (CM)", 10),
        ("u [in]", 25.4),
        ("u_in", 1),
        ("u (raw)", 1),
    ],
)
def test_line_unit_is_converted(heading, factor):
    assert_reads(format_rows(add_column(DEPTHS[:10], ROD), f"x (m),{heading}"), LINE, factor * ROD)


def test_image_unit_is_converted_unless_it_is_that_of_positions():
    for pattern, factor in (("line {} (um)", 1e-3), ("x={} (um)", 1), ("{} um", 1)):
        header = ",".join(pattern.format(index) for index in range(12))
        assert_reads(format_rows(NOISY_SCAN, header), IMAGE, factor * NOISY_SCAN)


def test_scale_replaces_the_conversion():
    text = format_rows(ROD, "u (um)")
    assert_reads(text, replace(LINE, scale=-1e-3), ROD, "instead of converting")
    assert_reads(text, replace(LINE, scale=-1), 1e-3 * ROD, "from um to mm")
    assert_reads(format_rows(ROD, "u (V)"), replace(LINE, scale=0.2), ROD)
    with pytest.raises(InputError, match="would replace that conversion"):
        load_text(text, replace(LINE, scale=1.05))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
def test_names_are_decoded_in_each_encoding(encoding):
    spec = ArraySpec(Quantity.scalars(Höhe="mm", Länge="mm"))
    text = "Länge (µm);Höhe\r\n\u20131500,0;200,5\r\n"
    assert load_text(text, spec, encoding=encoding).values.tolist() == [200.5, -1.5]


def test_numbers_are_read_in_other_code_pages():
    for encoding, heading in (
        ("cp1250", "šířka ťŹ"),
        ("cp1251", "Смещение ЃЌ"),
        ("cp932", "変位、"),
    ):
        assert np.array_equal(
            load_text(format_rows(ROD, heading), LINE, None, encoding).values, ROD
        )


def test_read_logs_its_choices(tmp_path, caplog):
    (tmp_path / "rod.csv").write_text(format_rows(add_column(DEPTHS[:10], ROD), "x,u (cm)"))
    with caplog.at_level(logging.INFO):
        read(tmp_path / "rod.csv", LINE.quantity)
    assert "Dropped column 1 ('x') as positions. Converted 'u' from cm to mm." in caplog.text


@pytest.mark.parametrize(
    "text", ["1\n" * 100_000, "1," * 40_000 + "\n" + "1,2\n" * 30_000], ids=["long", "ragged"]
)
def test_mismatched_table_fails_fast(text):
    start = time.process_time()
    with suppress(InputError):
        assert load_text(text, IMAGE).values.shape != NOISY_SCAN.shape
    assert time.process_time() - start < 1
