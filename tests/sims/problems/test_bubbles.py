"""The physics of `bubbles`, its priors and its convex baseline."""

import numpy as np
import pytest

from insonify_sims.problem import (
    InputError,
    Medium,
    Stream,
    decode_description,
    encode_description,
)
from insonify_sims.problems.bubbles import Settings, build
from toys import SMALL_CLOUD, compute_rms

PROBLEM = build(Settings())
CLOUD = Settings().cloud
INVERSE_CUBE_DENSITY = 1.6545e-5 / (1e-6 * CLOUD.radii) ** 3 * 1e-6
"""A density proportional to radius^-3, with a void fraction of 1e-6."""


def test_resonance_of_millimeter_bubble_at_surface():
    frequency, damping = Medium(depth=0).compute_resonance(np.array(1000.0))
    assert frequency == pytest.approx(3240, rel=0.003)
    assert damping == pytest.approx(0.040, abs=0.001)


def test_resonance_has_isothermal_and_adiabatic_limits():
    medium = Medium(depth=25, surface_tension=0, gas_gamma=1.67)
    radii = np.array([0.1, 1e6])
    minnaert = np.sqrt(3 * np.array([1, 1.67]) * medium.pressure / 1000) / (2e-6 * np.pi * radii)
    assert medium.compute_resonance(radii)[0] == pytest.approx(minnaert, rel=0.002)


def test_matrix_matches_medwin_and_clay_extinction_cross_section():
    medium = CLOUD.medium
    gamma = medium.gas_gamma
    omega = 2 * np.pi * np.array(CLOUD.frequencies)[::30, None]
    a = 1e-6 * CLOUD.radii[:200:9]
    laplace_ratio = 2 * medium.surface_tension / a / medium.pressure
    gas_density = medium.gas_density * (1 + laplace_ratio) * medium.pressure / 101_325
    x = a * np.sqrt(2 * omega * gas_density * medium.gas_heat_capacity / medium.gas_conductivity)
    cosines = np.cosh(x) - np.cos(x)
    sines = np.sinh(x) - np.sin(x)
    g = 3 * (gamma - 1)
    thermal = g * (x * (np.sinh(x) + np.sin(x)) - 2 * cosines) / (x**2 * cosines + g * x * sines)
    b = 1 / (1 + thermal**2) / (1 + g / x * sines / cosines)
    beta = 1 + laplace_ratio * (1 - 1 / (3 * gamma * b))
    squared_ratio = 3 * gamma * b * beta * medium.pressure / medium.water_density / (a * omega) ** 2
    radiation = omega * a / medium.sound_speed
    viscous = 4 * medium.viscosity / (medium.water_density * omega * a**2)
    damping = radiation + thermal * squared_ratio + viscous
    cross_section = 4 * np.pi * a**2 * damping / radiation / ((squared_ratio - 1) ** 2 + damping**2)
    assert CLOUD.matrix[::30, :200:9] == pytest.approx(
        4.343 * cross_section * CLOUD.radius_step, rel=1e-3
    )


def test_inverse_cube_density_gives_constant_attenuation():
    y = PROBLEM.solve({"density": INVERSE_CUBE_DENSITY.tolist()}).y_clean
    assert INVERSE_CUBE_DENSITY @ CLOUD.volumes == pytest.approx(1e-6, rel=1e-3)
    assert y[[80, 180, 380]] == pytest.approx(0.075, rel=0.05)
    resonant_attenuation = INVERSE_CUBE_DENSITY * CLOUD.resonant_attenuations
    assert np.interp(3000, CLOUD.radii, resonant_attenuation) == pytest.approx(0.075, rel=0.05)


def test_spectrum_is_accurate_when_radius_step_exceeds_resonance_width():
    peak = {"shape": "lognormal", "median": 2000, "spread": 0.4, "void_fraction": 1e-6}
    coarse = build(Settings(radius_count=150)).solve({"components": [peak]}).y_clean
    fine = PROBLEM.solve({"components": [peak]}).y_clean
    assert compute_rms(coarse - fine) < 0.03 * compute_rms(fine)


def test_narrow_peak_violates_single_scattering_at_lower_void_fraction():
    errors = CLOUD.compute_linear_error(np.outer([0.01, 0.1, 10, 100], INVERSE_CUBE_DENSITY))
    assert errors[1] / errors[0] == pytest.approx(10, rel=0.01)
    assert errors[2:] == pytest.approx([0.06, 0.34], abs=0.015)
    peak = {"shape": "gaussian", "mean": 3000, "deviation": 50, "void_fraction": 3e-6}
    densities = np.stack([3 * INVERSE_CUBE_DENSITY, PROBLEM.solve({"components": [peak]}).x])
    void_fraction = CLOUD.compute_void_fraction(densities[:, None])
    assert void_fraction.value == pytest.approx(3e-6, rel=1e-3)
    assert void_fraction.holds.tolist() == [True, False]


@pytest.mark.parametrize("prior", ["broad", "paper", "gaussian", "narrow", "power-law"])
@pytest.mark.parametrize("overrides", [{}, SMALL_CLOUD])
def test_priors_cover_void_fraction_range(prior, overrides):
    settings = Settings(prior=prior, **overrides)
    problem = build(settings)
    draws = [problem.draw(Stream.DATASET.create_rng(0, index)) for index in range(60)]
    x = np.stack([problem.solve(params).x for params in draws])
    void_fractions = x @ settings.cloud.volumes
    low, high = settings.void_fraction_range
    assert x.min() >= 0
    assert 0.999 * low < void_fractions.min() < 3 * low
    assert high / 3 < void_fractions.max() < 1.001 * high
    if prior == "paper" and not overrides:
        counts = np.count_nonzero(x, axis=1)
        assert 20 < np.sum(counts == 1500) < 40
        assert 100 <= counts.min() < counts[counts < 1500].max() <= 750
    assert decode_description(encode_description(problem.description)) == problem.description


RADII_IN_MILLIMETERS = {"shape": "gaussian", "mean": 3, "deviation": 1, "void_fraction": 1e-6}


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"density": [1.0] * 10}, "1500 numbers"),
        ({"density": [-1.0] * 1500}, "negative"),
        ({"densities": []}, "parameters are"),
        ({"components": [{"shape": "gaussian", "mean": 3000}]}, "void_fraction, mean, deviation"),
        ({"components": [RADII_IN_MILLIMETERS]}, "in um"),
    ],
)
def test_invalid_params_raise_input_error(params, message):
    with pytest.raises(InputError, match=message):
        PROBLEM.solve(params)


def test_settings_reject_radii_in_millimeters():
    with pytest.raises(InputError, match="outside the frequencies"):
        Settings(radii=(0.58, 15))


def test_convex_method_interpolates_between_eight_frequencies():
    frequencies = np.array([400, 630, 1000, 1600, 2500, 3150, 4000, 6300.0])
    sparse_problem = build(Settings(frequencies=tuple(frequencies)))
    y = sparse_problem.solve({"density": INVERSE_CUBE_DENSITY}).y_clean
    density = PROBLEM.inversions["convex"].solve(frequencies, y[None]).mean[0]
    in_band = (CLOUD.resonances > 900) & (CLOUD.resonances < 5000)
    assert density[in_band] == pytest.approx(INVERSE_CUBE_DENSITY[in_band], rel=0.1)
    assert not density[~CLOUD.is_resonant_between(400, 6300)].any()
