"""`track` on speckle from moving scatterers, and its result as a measurement."""

import json
from dataclasses import replace

import numpy as np
import pytest
import scipy.io

import insonify
from insonify.io.measurement_sources import Upload
from insonify.modalities.options import PreprocessingOptions
from insonify.modalities.preprocessing import preprocess_measurement
from insonify_sims.problem import Description, GaussianNoise, InputError, Quantity
from speckle import Scanner

SCANNER = Scanner()
DEPTH, WIDTH = SCANNER.size
IMAGE = Quantity("u", "um", (12, 12), extent=(0, 1.2, 0, 1.2), length_unit="cm")
DESCRIPTION = Description("scan", IMAGE, IMAGE, GaussianNoise(1), missing=0.4, relative=True)


def build_motion(strain):
    """Return the (downward, rightward) motion of a compression around a stiff inclusion."""

    def compute_displacement(depth, x):
        inclusion = 0.7 * np.exp(-((depth - 8) ** 2 + (x - 6) ** 2) / 12)
        return -strain * (depth - (depth - 8) * inclusion), strain * (x - WIDTH / 2) / 2 + 0.07

    return compute_displacement


def compute_errors(field, strain):
    """Return the axial and lateral errors in um."""
    depth, x = (np.indices(field.y.shape) + 0.5) * np.reshape(field.pixel, (2, 1, 1))
    downward, rightward = build_motion(strain)(depth, x)
    return 1000 * (field.y + downward), 1000 * (field.lateral - rightward)


def compute_rms(values):
    return np.sqrt(np.nanmean(np.square(values)))


@pytest.fixture(scope="module")
def frames():
    return SCANNER.simulate_frames(build_motion(0.01))


@pytest.fixture(scope="module")
def field(frames):
    return insonify.track(*frames.real, SCANNER.pixel)


@pytest.mark.parametrize("strain", [0.001, 0.02, 0.06, -0.06])
@pytest.mark.parametrize("form", ["rf", "analytic", "iq", "conjugate iq"])
def test_displacement_is_within_a_twentieth_of_a_sample(strain, form):
    frames = SCANNER.simulate_frames(build_motion(strain), seed=1)
    pixel = SCANNER.pixel
    if form.endswith("iq"):
        frames, pixel = SCANNER.demodulate(frames, 4), (4 * pixel[0], pixel[1])
    frames = {"rf": frames.real, "conjugate iq": frames.conj()}.get(form, frames)
    field = insonify.track(*frames, pixel)
    axial_errors, lateral_errors = compute_errors(field, strain)
    assert np.isfinite(field.y).mean() > 0.85
    assert compute_rms(axial_errors) < 1000 * SCANNER.pixel[0] / 20
    assert compute_rms(lateral_errors) < 1000 * SCANNER.pixel[1] / 5


@pytest.mark.parametrize(("strain", "snr_db"), [(0.005, 8), (0.005, 25), (0.04, 40)])
def test_estimated_error_matches_the_true_one(strain, snr_db):
    frames = replace(SCANNER, snr_db=snr_db).simulate_frames(build_motion(strain), seed=2)
    field = insonify.track(*frames.real, SCANNER.pixel)
    scores = compute_errors(field, strain)[0] / (1000 * field.std)
    assert 0.6 < 1.4826 * np.nanmedian(np.abs(scores)) < 1.5


def test_larger_window_lowers_the_error():
    frames = replace(SCANNER, snr_db=8).simulate_frames(build_motion(0.002)).real
    small, large = (insonify.track(*frames, SCANNER.pixel, window=size) for size in (0.8, 2))
    assert large.pixel == pytest.approx((0.8, 0.8), rel=0.05)
    assert compute_rms(compute_errors(large, 0.002)[0]) < 0.6 * compute_rms(
        compute_errors(small, 0.002)[0]
    )


def test_padding_and_decorrelated_regions_are_masked(frames):
    before, after = np.pad(frames.real, [(0, 0), (0, 100), (0, 0)])
    after[200:400, 20:60] = SCANNER.simulate_frames(build_motion(0), seed=5)[0, 200:400, 20:60].real
    field = insonify.track(before, after, SCANNER.pixel)
    depth, x = (np.indices(field.y.shape) + 0.5) * np.reshape(field.pixel, (2, 1, 1))
    assert np.isnan(field.y[depth > DEPTH]).all()
    assert np.isnan(field.y[(abs(depth - 5.8) < 1.4) & (abs(x - 4) < 1.4)]).mean() > 0.9
    errors = compute_errors(field, 0.01)[0]
    assert np.isfinite(errors[(depth < DEPTH - 2) & (x > 7.5)]).mean() > 0.95
    assert np.nanmax(np.abs(errors)) < 20


def test_complex_frames_that_are_mostly_padding_are_tracked(frames):
    padded = np.pad(frames, [(0, 0), (0, 2 * frames.shape[1]), (0, 0)])
    field = insonify.track(*padded, SCANNER.pixel)
    depth = (np.arange(len(field.y)) + 0.5) * field.pixel[0]
    assert np.isfinite(field.y[depth < DEPTH]).mean() > 0.85
    assert compute_rms(compute_errors(field, 0.01)[0]) < 1000 * SCANNER.pixel[0] / 20


def test_gain_offset_and_integer_samples_change_nothing(frames, field):
    gains = 3000 * np.exp(-np.arange(SCANNER.shape[0]) / 400)[:, None]
    counts = np.rint(frames.real * gains / frames.real.std() + 30_000).astype(np.uint16)
    assert compute_rms(
        compute_errors(insonify.track(*counts, SCANNER.pixel), 0.01)[0]
    ) < 1.5 * compute_rms(compute_errors(field, 0.01)[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b: (a, a), "the same frame"),
        (lambda a, b: (a, b[1:]), "one shape"),
        (lambda a, b: (a, b[:, ::-1]), "matches in only"),
        (lambda a, b: (a, 0 * b), "after does not vary with depth"),
        (lambda a, b: (np.stack([a, b]), b), "before must be one frame"),
        (lambda a, b: (a[:40], b[:40]), "64 to 16,384 samples"),
        (
            lambda a, b: (np.abs(a + 1j * np.roll(a, 2, 0)), np.abs(b + 1j * np.roll(b, 2, 0))),
            "no carrier",
        ),
        (lambda a, b: (a.T, b.T), "no carrier"),
    ],
)
def test_unusable_frames_are_refused(frames, change, message):
    with pytest.raises(InputError, match=message):
        insonify.track(*change(*frames.real), SCANNER.pixel)


def test_swapped_pixel_is_refused(frames):
    with pytest.raises(InputError, match="swap them"):
        insonify.track(*frames.real, SCANNER.pixel[::-1])


@pytest.mark.parametrize("suffix", [".npz", ".mat", ".h5"])
def test_file_is_placed_on_a_grid_with_no_option(field, tmp_path, suffix):
    path = tmp_path / f"motion{suffix}"
    field.save(path)
    x, height = 10 * IMAGE.pixel_centres()
    expected = -1000 * build_motion(0.01)(12 - height, x + (WIDTH - 12) / 2)[0]
    with path.open("rb") as file:
        for source in (field, path, Upload(file, None, 2**20)):
            values = preprocess_measurement(source, DESCRIPTION, PreprocessingOptions()).values
            assert values == pytest.approx(expected, abs=0.5)


def test_release_and_noisy_windows_are_converted(field):
    def convert(source, description=DESCRIPTION):
        return preprocess_measurement(source, description, PreprocessingOptions())

    expected = convert(field).values
    released = convert(replace(field, y=-field.y))
    assert released.values == pytest.approx(expected)
    assert "sign was reversed" in released.note

    is_noisy = np.indices(field.y.shape)[0] < 5
    masked = convert(replace(field, std=np.where(is_noisy, 1, field.std)))
    assert np.isnan(masked.values[:2]).all()
    assert np.isfinite(masked.values[3:]).all()
    with pytest.raises(InputError, match="track with a larger window"):
        convert(replace(field, std=field.std + 1))

    both = replace(IMAGE, shape=(2, 12, 12), channels=("rightward", "upward"))
    with pytest.raises(InputError, match="one image of axial displacements"):
        convert(field, replace(DESCRIPTION, y=both))
    with pytest.raises(InputError, match="cannot be converted to the unit 'Pa'"):
        convert(field, replace(DESCRIPTION, y=replace(IMAGE, unit="Pa")))


@pytest.mark.slow
def test_command_writes_the_field_and_its_figure(frames, field, command, tmp_path):
    scipy.io.savemat(tmp_path / "rf.mat", {"before": frames[0].real, "after": frames[1].real})
    record = json.loads(command("track rf.mat rf.mat --pixel 0.01925,0.1 -o motion.npz --json"))
    assert record["strain"] == pytest.approx(0.01, rel=0.1)
    assert np.load(record["out"])["y"] == pytest.approx(field.y, nan_ok=True, abs=1e-6)
    assert (tmp_path / record["picture"]).exists()
