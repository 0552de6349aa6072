import numpy as np
import pytest
from scipy import stats

from insonify.simulation.catalog import resolve_problem
from insonify_sims.problem import InputError, wrap_phase
from insonify_sims.problems.spheroid import Settings
from insonify_sims.problems.spheroid.baseline import invert_phase_strain
from insonify_sims.problems.spheroid.prior import Spheroid, draw_spheroid
from toys import compute_rms

RADIANS_PER_UM = 4 * np.pi * 1.4 / 0.8
COORDINATES = np.arange(256) - 127.5


@pytest.fixture(scope="module")
def spheroids():
    rng = np.random.default_rng(0)
    return [draw_spheroid(Settings(), rng) for _ in range(600)]


def make_disc_params(radius, modulus, compression=2.0):
    """Return the parameters of a circular spheroid that a single nucleus fills."""
    geometry = {"width": 2 * radius, "height": 2 * radius, "centre": [0, 0], "hydrogel": 1}
    return geometry | {"compression": compression, "cells": [[0, 0, 2 * radius, modulus, 1]]}


def compute_phase(params, **settings):
    return resolve_problem("spheroid", {"shift": 0, **settings}).solve(params).y_clean


@pytest.mark.parametrize(
    ("get_values", "mean", "std"),
    [
        (lambda spheroid: spheroid.width, 105, 8.33),
        (lambda spheroid: spheroid.height / spheroid.width, 0.9, 0.0167),
        (lambda spheroid: spheroid.centre, 0, 13.33),
        (lambda spheroid: spheroid.cells[:3, 2], 7.5, 0.5),
        (lambda spheroid: spheroid.cells[:, 3], 32.5, 5.833),
        (lambda spheroid: spheroid.cells[:, 4], 10, 1.67),
        (lambda spheroid: spheroid.hydrogel, 7.5, 0.833),
        (lambda spheroid: spheroid.compression, 2.2, 0.6),
    ],
)
def test_prior_follows_thesis_table_4_6(spheroids, get_values, mean, std):
    values = np.hstack([get_values(spheroid) for spheroid in spheroids])
    scores = (values - mean) / std
    assert np.abs(scores).max() < 3.005
    assert stats.kstest(scores, stats.truncnorm(-3, 3).cdf).pvalue > 0.003


def test_nuclei_respect_spacing_and_fill_spheroid(spheroids):
    circle = np.exp(2j * np.pi * np.arange(2000) / 2000)
    gaps, densities = [], []
    for spheroid in spheroids[:200]:
        centers = spheroid.cells[:, :2] @ (1, 1j)
        radii = spheroid.cells[:, 2]
        offsets = (spheroid.width * circle.real + 1j * spheroid.height * circle.imag) / 2
        boundary = spheroid.centre @ (1, 1j) + offsets
        pair_gaps = np.abs(np.subtract.outer(centers, centers)) - np.add.outer(radii, radii)
        boundary_gaps = np.abs(np.subtract.outer(centers, boundary)).min(axis=1) - radii
        gaps.append([pair_gaps[np.triu_indices(len(radii), 1)].min(), boundary_gaps.min()])
        densities.append(len(radii) / (np.pi / 4 * spheroid.width * spheroid.height) * 1e6)
    assert np.min(gaps, axis=0) == pytest.approx(2.005, abs=0.006)
    assert np.mean(densities) == pytest.approx(2000, rel=0.05)


def test_feasible_density_is_reached():
    spheroid = draw_spheroid(Settings(density=(1000, 1000)), np.random.default_rng(0))
    assert len(spheroid.cells) == round(1e-3 * np.pi / 4 * spheroid.width * spheroid.height)


def test_cell_boundary_lies_at_equal_power():
    cells = [[-20, 10, 12, 40, 5], [20, 10, 6, 30, 20]]
    params = make_disc_params(50, 1) | {"hydrogel": 10, "cells": cells}
    x = Spheroid.from_params(params, Settings()).compute_log_modulus(COORDINATES, -COORDINATES)
    moduli = 10 * 10 ** x[118]
    cell_boundary = (12**2 - 6**2) / 80
    edges = [-49, -32, -8, cell_boundary, 14, 26, 49]
    expected = np.array([10, 5, 40, 5, 20, 30, 20, 10])[np.searchsorted(edges, COORDINATES)]
    assert moduli == pytest.approx(expected)
    assert not x[np.hypot(*np.meshgrid(COORDINATES, COORDINATES)) > 50].any()


def test_homogeneous_hydrogel_has_uniform_strain():
    expected = -RADIANS_PER_UM * 2 * (400 - COORDINATES) / 800
    assert (
        np.abs(wrap_phase(compute_phase(make_disc_params(30, 1)) - expected[:, None])).max() < 1e-5
    )


@pytest.mark.parametrize("poisson", [0.3, 0.49, 0.4999])
@pytest.mark.parametrize("ratio", [0.3, 5])
def test_circular_inclusion_matches_closed_form(poisson, ratio):
    """Kolosov's potentials for a disc in an infinite plane. Volumetric locking would fail this."""
    radius = 40
    kappa = 3 - 4 * poisson
    strain = -2 / 2400
    mean = strain * (1 - poisson / (1 - poisson)) / 2
    shear = -strain / (1 - poisson) / 2
    dilatation = (kappa + 1) / (2 * ratio + kappa - 1)
    d = (1 - ratio) / (1 + kappa * ratio)
    z = np.add.outer(-1j * COORDINATES, COORDINATES)
    w = radius**2 / z
    outside = mean * (dilatation - 1) * w.conj() + shear * d * (
        kappa * w + (z - w.conj()) * w.conj() ** 2 / radius**2
    )
    inside = mean * (dilatation - 1) * z + shear * kappa * d * z.conj()
    expected = RADIANS_PER_UM * np.where(abs(z) < radius, inside, outside).imag
    options = {"poisson": poisson, "specimen": 2400}
    homogeneous = compute_phase(make_disc_params(radius, 1), **options)
    actual = wrap_phase(compute_phase(make_disc_params(radius, ratio), **options) - homogeneous)
    assert compute_rms(actual - expected) < 0.02 * compute_rms(expected)


@pytest.mark.slow
def test_refinement_converges(spheroids):
    params = spheroids[0].to_params() | {"compression": 4.0}
    finest = compute_phase(params, cell=0.5)
    coarse, default, fine = (
        compute_rms(wrap_phase(compute_phase(params, cell=cell) - finest)) for cell in (4, 2, 1)
    )
    assert coarse > 2 * default > 4 * fine
    assert default < 0.008


def test_mirrored_spheroid_gives_mirrored_pair(spheroids):
    spheroid = spheroids[1]
    problem = resolve_problem("spheroid")
    mirrored_params = {
        "centre": spheroid.centre * (-1, 1),
        "cells": spheroid.cells * (-1, 1, 1, 1, 1),
    }
    original = problem.solve(spheroid.to_params())
    mirrored = problem.solve(spheroid.to_params() | mirrored_params)
    assert original.x.shape == original.y_clean.shape == (296, 296)
    assert np.array_equal(original.x, mirrored.x[:, ::-1])
    assert np.abs(wrap_phase(original.y_clean - mirrored.y_clean[:, ::-1])).max() < 1e-4
    cropped = problem.description.crop_margin(original.y_clean)
    assert np.allclose(cropped, compute_phase(spheroid.to_params()))


def test_predict_fits_compression_offset_and_tilt(spheroids):
    problem = resolve_problem("spheroid", {"shift": 0})
    x, y_clean = problem.solve(spheroids[2].to_params())
    y = wrap_phase(2.5 - y_clean + 0.01 * COORDINATES)
    assert compute_rms(wrap_phase(problem.predict(x, y) - y)) < 0.01


def test_algebraic_method_is_exact_for_layers():
    modulus = np.where(abs(COORDINATES - 20) < 30, 3.0, 1.0)[:, None] * np.ones(256)
    y = wrap_phase(1 - 0.08 * np.cumsum(1 / modulus, axis=0))
    actual = invert_phase_strain(Settings(), y)
    interior_mask = abs(abs(COORDINATES - 20) - 30) > 4
    assert actual[interior_mask] == pytest.approx(np.log10(modulus[interior_mask]), abs=1e-3)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"center": [0, 0]}, "with no 'center'"),
        ({"cells": []}, "at least one cell"),
        ({"width": "wide"}, "numbers only"),
        ({"hydrogel": 0}, "must be positive"),
        ({"centre": [120, 0]}, "must lie in the window"),
        ({"cells": [[60, 0, 5, 30, 10]]}, "Each nucleus must lie in the spheroid"),
    ],
)
def test_invalid_params_raise_input_error(overrides, message):
    with pytest.raises(InputError, match=message):
        compute_phase(make_disc_params(30, 2) | overrides)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": [80, 300]}, "outside the window"),
        ({"compression": [4, 0.4]}, "increasing pair"),
        ({"compression": [1, 100]}, "from one pixel to the next"),
        ({"snr": [10, 0]}, "snr must be positive"),
        ({"cell": 0.01}, "cell must divide"),
    ],
)
def test_invalid_settings_raise_input_error(settings, message):
    with pytest.raises(InputError, match=message):
        resolve_problem("spheroid", settings)


def test_algebraic_method_handles_subsampled_scan_and_rejects_transposed_scan(spheroids):
    x, y_clean = resolve_problem("spheroid", {"shift": 0}).solve(spheroids[0].to_params())
    y = wrap_phase(y_clean + np.random.default_rng(0).normal(0, 0.2, y_clean.shape))
    subsampled = np.full(y.shape, np.nan)
    subsampled[::2, ::2] = y[::2, ::2]
    full_error = compute_rms(invert_phase_strain(Settings(), y) - x)
    subsampled_error = compute_rms(invert_phase_strain(Settings(), subsampled) - x)
    assert full_error < subsampled_error < 1.3 * full_error
    with pytest.raises(InputError, match="hardly with depth"):
        invert_phase_strain(Settings(), y.T)
