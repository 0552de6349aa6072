"""`elastography` under a probe, against closed forms and a 3-D solve."""

from dataclasses import replace

import numpy as np
import pytest

from block_3d import Block
from insonify_sims.problem import InputError
from insonify_sims.problems import elastography
from insonify_sims.problems.elastography import punch

SETTINGS = elastography.Settings(loading="probe", width=38.4, rows=32, columns=32)
LOAD = {
    "compression": 0.01,
    "tilt": 0,
    "slide": 0,
    "top_slip": 1,
    "bottom_slip": 0,
    "bulge": 0,
    "eccentricity": 0,
    "rounding": 0,
    "lateral_fraction": 0.5,
    "confinement": 1.5,
    "screening": 6,
    "outside": [],
    "probe_width": 1.25,
    "probe_thickness": 0.42,
    "body_depth": 1.75,
    "wall_distance": 0.7,
    "coupling": 0,
}
PIXEL_X, PIXEL_HEIGHT = SETTINGS.x_quantity.pixel_centres()
X, DEPTH = PIXEL_X - 19.2, 40 - PIXEL_HEIGHT


def solve_scan(x, settings=SETTINGS, **params):
    draw = LOAD | params | {"x": x + np.zeros(settings.x_quantity.shape)}
    return elastography.build(settings).solve(draw).y_clean


def test_long_contact_gives_the_strain_under_a_strip():
    """On a half-space, that strain is proportional to z^2 / (b^2 + z^2)^1.5."""
    body = punch.Body(400, 10, 0.3, 2000, 300, 1, 0)
    z = np.linspace(0, 30, 121)
    strain = np.gradient(punch.compute_confined_displacement(body, np.zeros(1), z)[0, 1, :, 0], z)
    expected = z**2 / (25 + z**2) ** 1.5
    assert strain / strain.min() == pytest.approx(expected / expected.max(), abs=0.03)


def test_tilt_and_traction_are_incompressible():
    """With a contact far longer across the plane, each load conserves the plane's area."""
    body = punch.Body(20, 4000, 0.5, 30, 30, 1, 0.4)
    x, z = np.linspace(-15, 15, 151), np.linspace(4, 28, 121)
    for rightward, downward in punch.compute_confined_displacement(body, x, z)[[1, 3]]:
        axial_strain = np.gradient(downward, z, axis=0)
        dilation = np.gradient(rightward, x, axis=1) + axial_strain
        assert np.abs(dilation[1:-1, 1:-1]).max() < 0.05 * np.abs(axial_strain).max()


def test_free_frictionless_body_strains_uniformly():
    y = solve_scan(0, bulge=1, bottom_slip=1)
    assert y == pytest.approx(0.01 * DEPTH, abs=1e-6)


def test_layers_strain_in_inverse_proportion_to_their_modulus():
    x = np.log10(2) * (DEPTH / 40 - 0.5)
    strain = np.gradient(solve_scan(x, bulge=1, bottom_slip=1), axis=0)
    assert (strain * 10**x)[2:-2] == pytest.approx(0.01 * 40 / 32, rel=0.08)


def test_mirrored_specimen_and_load_give_the_mirrored_scan():
    x = 0.6 * (np.hypot(X - 6, DEPTH - 15) < 6)
    load = {"tilt": 0.3, "slide": 0.4, "eccentricity": 0.5}
    y = solve_scan(x, outside=[[25, 10, 8, 4]], **load)
    mirrored = solve_scan(x[:, ::-1], outside=[[-25, 10, 8, 4]], **{k: -v for k, v in load.items()})
    assert mirrored[:, ::-1] == pytest.approx(y, abs=1e-5)
    assert np.abs(solve_scan(x, **load) - y).max() > 1e-3


def test_coupling_layer_does_not_strain():
    y = solve_scan(0, coupling=0.1)
    assert np.ptp(y[:3], axis=0).max() < 1e-6 < np.ptp(y[3:6], axis=0).min()


def test_refinement_converges():
    x = 0.6 * np.exp(-(X**2 + (DEPTH - 20) ** 2) / 50)
    coarse, fine, finest = (
        solve_scan(x, replace(SETTINGS, refinement=count)) for count in (1, 2, 4)
    )
    assert np.std(fine - finest) < 0.5 * np.std(coarse - finest) < 0.005 * np.std(finest)


@pytest.mark.slow
def test_sphere_in_a_container_matches_a_3d_solve():
    def compute_modulus(x, y, z):
        return 4 ** np.clip(0.5 + (7 - np.sqrt(x**2 + y**2 + (z - 20) ** 2)) / 2, 0, 1)

    block = Block(contact=(48, 16), is_confined=True, cell_size=2)
    expected = -block.compute_displacement(compute_modulus)[0].ev(DEPTH, X)
    x = np.log10(compute_modulus(X, 0, DEPTH))

    def compute_misfit(y):
        return np.std(y / y.std() - expected / expected.std())

    assert compute_misfit(solve_scan(x)) < 0.05
    predict = elastography.build(SETTINGS).predict
    assert compute_misfit(predict(x, expected)) < 0.02
    assert compute_misfit(predict(0 * x, expected)) > 0.05


def test_settings_of_another_loading_are_refused():
    with pytest.raises(InputError, match="coupling does not apply with loading=plate"):
        elastography.Settings(coupling=0.0)
    with pytest.raises(InputError, match="plane does not apply with loading=probe"):
        replace(SETTINGS, plane="stress")
    with pytest.raises(InputError, match=r"body_depth must be in \[1, 10\]"):
        solve_scan(0, body_depth=0.5)
