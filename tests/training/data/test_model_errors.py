"""The laws of model errors, and a posterior that averages over them."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from insonify_sims.problem import (
    Description,
    GaussianNoise,
    InputError,
    ModelError,
    PhaseNoise,
    Quantity,
    SensorArray,
    decode_description,
    encode_description,
)
from insonify_training.data.loaders import InMemoryLoader
from insonify_training.data.model_errors import apply_model_errors
from insonify_training.engine.loop import run_training
from insonify_training.engine.trainer import Trainer
from insonify_training.serialization.records import (
    decode_training_settings,
    encode_training_settings,
)
from insonify_training.settings import Budget, TrainingSettings

X = Quantity("x", "", (8, 8))
IMAGE = Quantity("y", "", (2, 6, 10), channels=("first", "second"))
DRAW_COUNT = 8000


def draw_errors(y, errors, device="cpu", value=1.0, **fields):
    description = Description(
        "errors", replace(X, shape=y.shape) if y.wrapped else X, y, model_errors=errors, **fields
    )
    batch = torch.tensor(value, device=device).to(getattr(torch, y.network_dtype.name))
    generator = torch.Generator(device).manual_seed(0)
    drawn = apply_model_errors(batch.expand(DRAW_COUNT, *y.shape), description, generator)
    return drawn.cpu().numpy()


def compute_lags(axis):
    indices = np.indices(IMAGE.shape)[axis].ravel()
    return np.subtract.outer(indices, indices)


RAMP = np.broadcast_to(np.linspace(-1, 1, 6)[:, None], IMAGE.shape).ravel()


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ({}, 1),
        ({"per": "channel"}, compute_lags(0) == 0),
        ({"per": ("source", -1)}, (compute_lags(1) == 0) & (compute_lags(2) == 0)),
        ({"length": 2}, np.exp(-(compute_lags(1) ** 2 + compute_lags(2) ** 2) / 8)),
        ({"length": (0, 0.7)}, np.exp(-(compute_lags(2) ** 2) / 0.98)),
        ({"length": (0, 10)}, np.exp(-(compute_lags(2) ** 2) / 200)),
        ({"drift": "row", "per": "sensor"}, np.outer(RAMP, RAMP) * (compute_lags(2) == 0)),
    ],
)
def test_covariance_matches_the_pattern(device, pattern, expected):
    gains = np.log(draw_errors(IMAGE, [ModelError("gain", 0.2, **pattern)], device))
    assert np.abs(np.cov(gains.reshape(DRAW_COUNT, -1).T) / 0.04 - expected).max() < 0.09


def test_size_is_log_uniform_in_its_range():
    y = Quantity("y", "", (400,))
    sizes = draw_errors(y, [ModelError("offset", (0.1, 10), per="column")]).std(axis=1)
    assert np.quantile(sizes, [0.25, 0.5, 0.75]) == pytest.approx([0.316, 1, 3.16], rel=0.08)


def test_relative_offset_follows_each_channel():
    errors = [ModelError("offset", 0.1, relative=True)]
    drawn = draw_errors(IMAGE, errors, value=[[[1.0]], [[-50.0]]])
    assert drawn[:, :, 0, 0].std(axis=0) == pytest.approx([0.1, 5], rel=0.05)
    ramp = Quantity("y", "", (2,))
    drawn = draw_errors(ramp, errors, value=[100.0, 104.0], relative=True)
    assert drawn[:, 0].std() == pytest.approx(0.2, rel=0.05)


def test_phase_rotates_complex_and_wrapped_values():
    errors = [ModelError("phase", 0.5)]
    turned = draw_errors(Quantity("y", "", (3,), is_complex=True), errors, value=2.0)
    phase = Quantity("y", "rad", (32, 32), wrapped=True)
    wrapped = draw_errors(phase, errors, value=3.0, noise=PhaseNoise(1, (5,)))
    assert np.abs(turned) == pytest.approx(2)
    assert np.abs(wrapped).max() <= np.pi + 1e-6
    for phasors in (turned / 2, np.exp(1j * (wrapped - 3))):
        assert phasors.mean() == pytest.approx(np.exp(-0.125), abs=0.02)


def test_gain_applies_to_physical_values():
    y = Quantity("y", "", (2,), offsets=(1e6,), scales=(10.0,))
    assert draw_errors(y, [ModelError("gain", 1e-4)], value=0.0).std() == pytest.approx(
        10, rel=0.05
    )


def test_sensors_span_the_axes_after_the_frequency():
    array = SensorArray((1.0, 2.0), tuple((3.0, float(index)) for index in range(6)), (1.0, 0.0))
    y = Quantity("y", "", (2, 2, 3), is_complex=True)
    errors = [ModelError("gain", 0.1, per="sensor"), ModelError("phase", 0.1, per="row")]
    x = replace(X, extent=(-1, 1, -1, 1), phases=(0, 1))
    description = Description("array", x, y, GaussianNoise(1), array=array, model_errors=errors)
    by_sensor, by_row = description.error_patterns
    assert by_sensor.is_independent == (False, True, True)
    assert by_row.is_independent == (True, False, False)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kind": "drift", "size": 1}, "kind must be one of gain, phase, offset"),
        ({"kind": "gain", "size": 5}, "0.05 for 5%"),
        ({"kind": "gain", "size": (0.2, 0.1)}, "increasing range"),
        ({"kind": "gain", "size": "5%"}, "size must be finite numbers"),
        ({"kind": "gain", "size": 0.1, "relative": True}, "only to an offset"),
        ({"kind": "phase", "size": 0.1}, "needs a complex y"),
        ({"kind": "gain", "size": 0.1, "per": "line"}, "axis must be channel, row"),
        ({"kind": "gain", "size": 0.1, "drift": 3}, r"must be in \[-3, 2\]"),
        ({"kind": "gain", "size": 0.1, "length": (1, 2, 3)}, "each of the 2 axes"),
        ({"kind": "gain", "size": 0.1, "length": 7}, "must not exceed the grid"),
    ],
)
def test_invalid_errors_are_refused(fields, message):
    with pytest.raises(InputError, match=message):
        Description("errors", X, IMAGE, model_errors=[ModelError(**fields)])


def test_errors_are_stored_with_descriptions_and_settings():
    errors = (ModelError("offset", (0.1, 0.2), ["channel", 1], 2, "column", relative=True),)
    description = Description("errors", X, IMAGE, model_errors=errors)
    assert (
        decode_description(json.loads(json.dumps(encode_description(description)))) == description
    )
    assert "model_errors" not in encode_description(replace(description, model_errors=()))
    for settings in (TrainingSettings(model_errors=value) for value in (errors, (), None)):
        record = json.loads(json.dumps(encode_training_settings(settings)))
        assert decode_training_settings(record) == settings


@pytest.mark.slow
def test_posterior_averages_over_offset_and_drift(device):
    """The problem is linear and Gaussian, so the errors only add to the noise's covariance."""
    size = 12
    lags = np.subtract.outer(np.arange(size), np.arange(size))
    prior = np.exp(-np.abs(lags) / 3)
    ramp = np.linspace(-1, 1, size)
    gain = prior @ np.linalg.inv(prior + 0.01 * np.eye(size) + 0.25 + 0.09 * np.outer(ramp, ramp))
    exact_std = np.sqrt(np.diag(prior - gain @ prior))
    rng = np.random.default_rng(0)
    x = rng.multivariate_normal(np.zeros(size), prior, 6000).astype(np.float32)
    errors = (ModelError("offset", 0.5), ModelError("offset", 0.3, drift="column"))
    line = Quantity("x", "", (size,))
    description = Description("line", line, line, GaussianNoise(0.1))
    settings = TrainingSettings(width=8, model_errors=errors)
    trainer = Trainer(InMemoryLoader.from_arrays(description, x, x, settings, device), settings)
    run_training(trainer, Budget(steps=60))
    y = x[:4] + np.float32(0.5)
    samples = trainer.build_model().sample(y, 500, 0).numpy()
    assert exact_std.min() > 0.3
    assert np.sqrt(np.mean(((samples.mean(axis=1) - y @ gain.T) / exact_std) ** 2)) < 0.2
    assert (samples.std(axis=1) / exact_std).mean() == pytest.approx(1, abs=0.1)
