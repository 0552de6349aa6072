"""`fit_errors` recovers the sizes of simulated model errors."""

import tomllib
from dataclasses import replace

import numpy as np
import pytest

import insonify
from insonify import Description, GaussianNoise, InputError, ModelError, Problem, Quantity
from insonify.core.config import validate_settings
from insonify_training.settings import TrainingSettings

LINE = Quantity("x", "", (96,))
PROFILE = 1 + np.exp(-np.square(np.arange(96) - 40) / 50)


def simulate_scans(y, errors, y_clean, count):
    description = Description("rig", LINE, y, GaussianNoise(0.002), model_errors=errors)
    problem = Problem(description, lambda rng: PROFILE, lambda x: y_clean)
    cases = [insonify.simulate(problem, seed=seed) for seed in range(count)]
    assert cases[0].y_clean == pytest.approx(y_clean)
    return problem, [case.y for case in cases]


def test_ranges_hold_the_true_sizes_and_bound_an_absent_error():
    errors = [ModelError("gain", 0.05), ModelError("offset", 0.01, length=5)]
    problem, scans = simulate_scans(LINE, errors, PROFILE, 6)
    scans[0][:20] = np.nan
    candidates = [replace(error, size=1) for error in (*errors, ModelError("gain", 1, drift=0))]
    fit = insonify.fit_errors(problem, scans, x=[PROFILE], errors=candidates)
    gain, residual, drift = (error.sizes for error in fit.model_errors)
    assert gain[0] < 0.05 < gain[1] < 4 * gain[0]
    assert residual[0] < 0.01 < residual[1] < 1.6 * residual[0]
    assert drift[1] < 0.015
    assert fit.noise_std == pytest.approx(0.002, rel=0.1)
    settings = validate_settings(TrainingSettings, tomllib.loads(fit.to_toml()))
    assert settings.model_errors == fit.model_errors
    misspelled = {"model_errors": [{"kind": "offset", "size": 0.1, "relatve": True}]}
    with pytest.raises(InputError, match="model_errors cannot be"):
        validate_settings(TrainingSettings, misspelled)


def test_gain_and_phase_of_each_sensor_are_separated():
    y = Quantity("y", "", (3, 30), is_complex=True)
    y_clean = np.exp(1j * np.arange(90)).reshape(y.shape)
    errors = [ModelError("gain", 0.02, per="sensor"), ModelError("phase", 0.06, per="sensor")]
    problem, scans = simulate_scans(y, errors, y_clean, 3)
    fit = insonify.fit_errors(problem.description, scans, y_clean=[y_clean])
    assert fit.sizes == pytest.approx([0.02, 0.06], rel=0.25)


def test_invalid_arguments_are_refused():
    problem, scans = simulate_scans(LINE, [], PROFILE, 2)
    for arguments, message in (
        ({}, "either x or y_clean"),
        ({"x": [PROFILE] * 3}, "once or for each of the 2 scans"),
        ({"y_clean": [PROFILE[1:]]}, r"shape \(96,\)"),
        ({"x": [PROFILE], "scale": 1000}, "check their unit"),
    ):
        with pytest.raises(InputError, match=message):
            insonify.fit_errors(problem, scans, **arguments)
