"""Scaling, masking and regridding a scan."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from insonify import Description, GaussianNoise, InputError, Quantity, read
from insonify.modalities.option_parsing import parse_options
from insonify.modalities.preprocessing import preprocess_measurement

GRID = Quantity("u", "mm", (20, 30), extent=(0, 60, 0, 20), length_unit="mm")
DESCRIPTION = Description("lab", GRID, GRID, GaussianNoise(0.1))


def preprocess_scan(source, description, **options):
    return preprocess_measurement(source, description, parse_options(options, description)).values


def make_ramp(quantity):
    x_positions, y_positions = quantity.pixel_centres()
    return 3 + 0.2 * x_positions - 5 * y_positions


@settings(derandomize=True, deadline=None)
@given(st.integers(18, 120), st.integers(28, 150), st.floats(-9, 9), st.floats(-3, 3))
def test_regridding_preserves_linear_field(row_count, column_count, left, bottom):
    edges = (left, left + 60, bottom, bottom + 20)
    scan = make_ramp(replace(GRID, shape=(row_count, column_count), extent=edges))
    mask = np.random.default_rng(row_count).random(scan.shape) > 0.05
    actual = preprocess_scan(1e3 * scan, DESCRIPTION, scale=1e-3, extent=edges, mask=mask)
    x_positions = GRID.pixel_centres()[0]
    assert np.isnan(actual[(x_positions < left - 1) | (x_positions > left + 61)]).all()
    assert np.isnan(actual).mean() < 0.5
    assert np.nanquantile(abs(actual - make_ramp(GRID)), 0.99) < 1e-3


def test_slope_is_fitted_across_empty_rows():
    scan = make_ramp(replace(GRID, shape=(7, 30)))
    actual = preprocess_scan(scan, DESCRIPTION, extent=GRID.extent)
    assert np.nanmax(abs(actual - make_ramp(GRID))) < 1e-3


@pytest.mark.parametrize(
    ("shape", "expected_std", "missing_fraction"), [((60, 60), 6**-0.5, 0), ((15, 30), 1, 0.25)]
)
def test_regridding_keeps_noise_white_and_empty_cells_missing(
    shape, expected_std, missing_fraction
):
    noise = np.random.default_rng(0).normal(size=(40, *shape))
    actual = preprocess_scan(noise, DESCRIPTION, pixel=(20 / shape[0], 60 / shape[1]))
    assert np.isnan(actual).mean() == missing_fraction
    assert np.nanstd(actual) == pytest.approx(expected_std, rel=0.1)
    assert abs(np.nanmean(actual[:, 1:] * actual[:, :-1])) < 0.1 * expected_std**2


def test_larger_scan_is_cropped_at_top_center():
    scan = np.random.default_rng(0).normal(size=(25, 34))
    assert np.allclose(preprocess_scan(scan, DESCRIPTION, pixel="1,2"), scan[:20, 2:32])
    with pytest.raises(InputError, match="check the unit of its pixel"):
        preprocess_scan(scan, DESCRIPTION, pixel=1000)
    with pytest.raises(InputError, match="mask has shape"):
        preprocess_scan(scan, DESCRIPTION, mask=np.ones((3, 3)))


def test_invert_regrids_scan_and_applies_reference(command, failing_command, tmp_path):
    x_positions, y_positions = Quantity("x", "", (45, 50), extent=(0, 40, 0, 40)).pixel_centres()
    np.savetxt(
        tmp_path / "x.csv", -0.4 * (np.hypot(x_positions - 12, y_positions - 25) < 6), delimiter=","
    )
    command(
        "simulate elastography --x x.csv --set rows=45 --set columns=50 --set slip=1 -o case.h5"
    )
    np.savetxt(tmp_path / "scan.txt", -1e3 * read(tmp_path / "case.h5:y"), header="depth, um")
    command(
        "invert elastography scan.txt --method algebraic --scale -1e-3 --extent 0,40,0,40 "
        "--reference 12 --set rows=20 --set columns=20 --set slip=1 -o actual.npz"
    )
    actual = np.load(tmp_path / "actual.npz")
    assert actual["unit"] == "kPa"
    assert np.median(actual["mean"]) == pytest.approx(12, rel=0.02)
    softest_row, softest_column = np.unravel_index(actual["mean"].argmin(), (20, 20))
    assert np.hypot(softest_row - 7, softest_column - 5.5) < 3
    assert 0.4 * 12 < actual["mean"].min() < 11
    assert "would overwrite" in failing_command(
        "invert elastography case.h5:y --method algebraic -o case.h5"
    )
