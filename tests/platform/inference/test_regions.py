"""`measure` against closed forms, and posteriors that load again."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm

import insonify
from insonify import Description, InputError, Posterior, Quantity

X = Quantity(
    "log modulus", "", (20, 40), extent=(0, 20, 0, 10), length_unit="mm", log_of=("E", "kPa")
)
SAMPLE_COUNT = 1000
NORMAL_QUANTILES = norm.ppf((np.arange(SAMPLE_COUNT) + 0.5) / SAMPLE_COUNT)
Z_SCORES = norm.ppf([0.5, 0.05, 0.95])


def build_posterior(samples, x, batch_size=None):
    shape = () if batch_size is None else (batch_size,)
    description = Description("regions", x, Quantity("y", "mm", (3,)))
    typicality = np.full(shape, 0.5) if shape else 0.5
    measurement = np.ones((*shape, 3), np.float32)
    return Posterior(samples, measurement, description, "lab/1", "ode", 2**47 + 1, typicality, "")


@pytest.fixture(scope="module")
def posterior():
    """A body of 4 x 2 mm at the top left, with a log contrast of 0.6 +- 0.1, on a shifting base."""
    samples = np.zeros((SAMPLE_COUNT, *X.shape), np.float32)
    samples[:, :4, :8] = (0.6 + 0.1 * NORMAL_QUANTILES)[:, None, None]
    return build_posterior(samples, X)


def test_statistics_match_closed_forms(posterior):
    summary = insonify.measure(posterior, box=(0, 4, 8, 10), threshold=0.7)
    assert summary.mean == pytest.approx(0.6 + 0.1 * Z_SCORES, abs=1e-3)
    assert summary.contrast == pytest.approx(10 ** (0.6 + 0.1 * Z_SCORES), rel=3e-3)
    assert summary.probability == pytest.approx(norm.sf(1), abs=1e-3)
    assert (summary.area, summary.area_unit) == ((0, 0, 8), "mm^2")
    assert posterior.probability_above(0.7)[[0, -1], 0] == pytest.approx([norm.sf(1), 0], abs=1e-3)
    below = insonify.measure(posterior, box="0,4,8,10", threshold="0,7", below=True, level=0.5)
    assert below.probability == pytest.approx(norm.cdf(1), abs=1e-3)
    assert below.mean.high == pytest.approx(0.6 + 0.1 * norm.ppf(0.75), abs=1e-3)


@pytest.mark.parametrize("sign", [1, -1])
def test_default_threshold_finds_the_body_in_a_loose_region(posterior, sign):
    relative = replace(posterior, samples=sign * posterior.samples)
    summary = insonify.measure(relative, disc=(2, 9, 5))
    absolute = insonify.measure(relative.absolute(12), disc=(2, 9, 5))
    assert summary.area == absolute.area == (8, 8, 8)
    assert (summary.threshold, summary.below) == (pytest.approx(0.3 * sign), sign < 0)
    assert absolute.threshold == pytest.approx(12 * 10**summary.threshold, rel=1e-5)
    assert absolute.contrast == pytest.approx(summary.contrast, rel=1e-5)


def test_batches_scalars_and_lines():
    scalars = Quantity.scalars(depth="mm", width="um")
    samples = np.arange(2)[:, None, None] + NORMAL_QUANTILES[:, None] * (1, 2)
    summary = insonify.measure(build_posterior(samples, scalars, 2), channel="width", threshold=1)
    assert summary.probability == pytest.approx([norm.sf(0.5), 0.5], abs=1e-3)
    assert (summary.unit, summary.area, summary.contrast) == ("um", None, None)

    line = build_posterior(np.array([[2.0, 6, 6, 2]]), Quantity("x", "", (4,)))
    summary = insonify.measure(line, mask=[0, 1, 1, 0])
    assert (summary.contrast.median, summary.difference.median, summary.area.median) == (3, 4, 2)
    assert insonify.measure(replace(line, samples=line.samples - 3), box=(1, 3)).contrast is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disc": (50, 5, 1)}, r"no pixel of x. Its extent is \(0, 20, 0, 10\) mm"),
        ({"disc": (1, 2)}, "disc needs 3 numbers"),
        ({"disc": (1, 2, 3), "box": (0, 1, 0, 1)}, "one of disc, box and mask"),
        ({"mask": np.ones((3, 3))}, "on x's grid"),
        ({"level": 90}, "such as 0.9"),
        ({"below": True}, "needs a threshold"),
    ],
)
def test_invalid_arguments_are_refused(posterior, options, message):
    with pytest.raises(InputError, match=message):
        insonify.measure(posterior, **options)


@pytest.mark.parametrize("suffix", [".npz", ".mat", ".h5"])
@pytest.mark.parametrize(("batch_size", "sample_count"), [(None, 1), (None, 5), (3, 1), (1, 4)])
def test_saved_posterior_loads_whole(tmp_path, suffix, batch_size, sample_count):
    shape = (sample_count, *X.shape) if batch_size is None else (batch_size, sample_count, *X.shape)
    samples = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    saved = replace(build_posterior(samples, X, batch_size), note="Höhe in µm.").absolute(12)
    saved.save(tmp_path / f"posterior{suffix}")
    loaded = Posterior.load(tmp_path / f"posterior{suffix}")
    for name in ("description", "model", "sampler", "seed", "warning", "note", "options"):
        assert getattr(loaded, name) == getattr(saved, name)
    for name in ("samples", "measurement", "typicality"):
        # MATLAB cannot tell a batch of one from a single measurement.
        is_strict = (suffix, batch_size) != (".mat", 1)
        np.testing.assert_array_equal(
            getattr(loaded, name),
            np.reshape(
                getattr(saved, name), np.shape(getattr(saved if is_strict else loaded, name))
            ),
            strict=is_strict,
        )


def test_other_files_are_refused(tmp_path):
    np.savez(tmp_path / "other.npz", samples=np.ones(3))
    (tmp_path / "cut.h5").write_bytes(b"\x89HDF")
    for name, message in (
        ("other.npz", "no measurement or description"),
        ("cut.h5", "damaged"),
        ("a.csv", "of type"),
    ):
        with pytest.raises(InputError, match=message):
            Posterior.load(tmp_path / name)


def test_command_prints_the_statistics(posterior, command):
    posterior.absolute(10).save("posterior.npz")
    text = command("measure posterior.npz --box 0,4,8,10 --threshold 50")
    assert "The mean is above 50 kPa in 16.1% of the samples." in text
    record = json.loads(command("measure posterior.npz --disc 2,9,5 --json"))
    assert record["area"] == {"median": 8, "low": 8, "high": 8}
