"""Preprocessing phase images and complex B-scans."""

import math
from dataclasses import replace

import numpy as np
import pytest
import scipy.io

from insonify import Description, InputError, PhaseNoise, Quantity
from insonify.modalities.option_parsing import parse_options
from insonify.modalities.preprocessing import preprocess_measurement
from insonify_sims.problem import wrap_phase

PHASE = Quantity("phase", "rad", (40, 40), extent=(0, 40, 0, 40), wrapped=True)
DESCRIPTION = Description(
    "oce", replace(PHASE, wrapped=False), PHASE, PhaseNoise(1, (5,)), relative=True
)


def preprocess_scan(source, description, **options):
    return preprocess_measurement(source, description, parse_options(options, description)).values


def make_fringes(quantity):
    x_positions, y_positions = quantity.pixel_centres()
    return wrap_phase(0.5 * y_positions + np.sin(x_positions / 9))


def make_b_scans(phase):
    speckle = np.random.default_rng(0).normal(size=(*phase.shape, 2)) @ (1, 1j)
    return speckle, speckle * np.exp(1j * phase)


@pytest.mark.parametrize("shape", [(97, 130), (40, 40), (27, 57), (31, 25)])
def test_regridding_preserves_wrapped_phase(shape):
    scan = make_fringes(replace(PHASE, shape=shape))
    pixel = np.divide(40, shape)
    for source, tolerance in ((scan, 0.03), (scan % math.tau, 0.03), (make_b_scans(scan), 0.04)):
        actual = preprocess_scan(source, DESCRIPTION, pixel=pixel)
        assert np.isnan(actual).mean() == pytest.approx(1 - np.prod(1 / pixel.clip(1)), abs=0.01)
        assert np.nanquantile(abs(wrap_phase(actual - make_fringes(PHASE))), 0.95) < tolerance
    with pytest.raises(InputError, match=r"its scale by 0\.017"):
        preprocess_scan(np.degrees(scan), DESCRIPTION, pixel=pixel)


def test_b_scans_are_read_from_every_file_layout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    phase = make_fringes(PHASE)
    before, after = make_b_scans(phase)
    np.savez("two.npz", a=before, b=after, intensity=abs(before), y=np.arange(40))
    np.savez("named.npz", late=after, early=before, other=before)
    np.save("stack.npy", [before, after])
    np.save("product.npy", after * before.conj())
    np.save("before.npy", before)
    np.save("after.npy", after)
    scipy.io.savemat("stack.mat", {"scans": np.dstack([before, after]), "oct": abs(before)})
    for options, source in [
        *(({}, name) for name in ("two.npz", "named.npz:early,late", "stack.npy", "stack.mat")),
        ({}, "product.npy"),
        ({"pixel": 1}, "stack.mat"),
        ({"before": "before.npy"}, "after.npy"),
        ({"scale": -1}, [after, before]),
    ]:
        assert abs(wrap_phase(preprocess_scan(source, DESCRIPTION, **options) - phase)).max() < 1e-9
    assert np.isnan(preprocess_scan([before, after * (phase > 0)], DESCRIPTION)[phase <= 0]).all()
    for description, source, message in [
        (replace(DESCRIPTION, relative=False), "two.npz", "Name two in order"),
        (DESCRIPTION, "two.npz:a,intensity", "must both be complex"),
        (DESCRIPTION, [before] * 3, "neither a pair"),
    ]:
        with pytest.raises(InputError, match=message):
            preprocess_scan(source, description)


@pytest.mark.parametrize("fill_value", [0, -999, "noise"])
def test_region_without_signal_is_masked(fill_value):
    rng = np.random.default_rng(0)
    phase = wrap_phase(make_fringes(PHASE) + rng.normal(0, 0.2, PHASE.shape))
    scan = phase.copy()
    description = replace(DESCRIPTION, missing=0.5)
    scan[:12] = rng.uniform(-np.pi, np.pi, (12, 40)) if fill_value == "noise" else fill_value
    actual = preprocess_scan(scan, description)
    assert np.isnan(actual[:12]).all()
    assert actual[17:] == pytest.approx(phase[17:])
    with pytest.raises(InputError, match="nearly all noise"):
        preprocess_scan(make_b_scans(phase)[0], description)


def test_dark_speckle_is_masked_within_missing_limit():
    before, after = make_b_scans(make_fringes(PHASE))
    missing_mask = np.isnan(preprocess_scan([before, after], replace(DESCRIPTION, missing=0.5)))
    assert missing_mask.mean() == pytest.approx(1 - np.exp(-0.25), abs=0.04)
    assert abs(before[missing_mask]).max() < np.median(abs(before))
    assert not np.isnan(preprocess_scan([before, after], replace(DESCRIPTION, missing=0.1))).any()


def test_phase_with_offset_added_after_wrapping_is_accepted():
    corrected = make_fringes(PHASE) + np.linspace(0, 1, 40)
    assert preprocess_scan(corrected, DESCRIPTION) == pytest.approx(wrap_phase(corrected))
