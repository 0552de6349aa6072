import itertools
import json
from dataclasses import replace

import gmsh
import numpy as np
import pytest
from hypothesis import assume, given, settings as hypothesis_settings, strategies as st
from scipy import special

from insonify_sims.problem import (
    InputError,
    Stream,
    decode_description,
    encode_description,
)
from insonify_sims.problems.scattering import Settings, build
from insonify_sims.problems.scattering.ellipse import Ellipse
from insonify_sims.problems.scattering.prior import draw_params, parse_ellipses

SMALL_SETTINGS = Settings(frequencies=4)
RING_SENSORS = tuple((3 * np.cos(t), 3 * np.sin(t)) for t in np.arange(12) * np.pi / 6)


def make_ellipse(x, y, major=0.5, aspect=1.0, angle=0.0):
    """Return one entry of the parameter `ellipses`."""
    return {"centre": [x, y], "major": major, "aspect": aspect, "angle": angle}


def compute_pressure(settings, *ellipses):
    y = build(settings).forward({"ellipses": list(ellipses)})[1]
    return y.reshape(len(y), -1)


def compute_max_error(y, expected):
    """Return the largest relative error over the sensors at any frequency."""
    return (np.linalg.norm(y - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def evaluate_circle_series(settings, center, radius):
    """p = -sum over n of i^n J_n'(k a) / H_n'(k a) H_n(k r) exp(i n theta), about the center."""
    direction = complex(*settings.sensor_array.direction)
    offsets = (np.array(settings.sensor_positions) @ [1, 1j] - center) / direction
    rows = []
    for k in settings.wavenumbers:
        n = np.arange(int(k * radius) + 20)[:, None]
        terms = 1j**n * special.jvp(n, k * radius) / special.h1vp(n, k * radius) * (1 + (n > 0))
        waves = special.hankel1(n, k * np.abs(offsets)) * np.cos(n * np.angle(offsets))
        rows.append(-np.exp(1j * k * (center / direction).real) * (terms * waves).sum(axis=0))
    return np.array(rows)


@pytest.mark.parametrize(
    "settings",
    [
        Settings(),
        replace(SMALL_SETTINGS, density=1.2, bulk_modulus=1.42e5, band=(100, 5000)),
        replace(SMALL_SETTINGS, frequencies=(40.0, 300.0, 9000.0)),
        replace(SMALL_SETTINGS, frequencies=(40.0,)),
        replace(SMALL_SETTINGS, sensors=RING_SENSORS, incidence=2.0),
        replace(SMALL_SETTINGS, sensors=((0.96, 0.3), (-60.0, 40.0))),
    ],
    ids=["default", "air", "wide band", "long waves", "ring", "near and far"],
)
def test_circle_matches_series_solution(settings):
    y = compute_pressure(settings, make_ellipse(0.65, 0.3, major=0.6))
    assert compute_max_error(y, evaluate_circle_series(settings, 0.65 + 0.3j, 0.3)) < 0.005


def test_accuracy_is_independent_of_length_scale():
    lengths = {"size": 0.02, "reach": 0.005, "major": (0.004, 0.006), "clearance": 0.0005}
    settings = replace(SMALL_SETTINGS, band=(5e5, 1e6), **lengths)
    y = compute_pressure(settings, make_ellipse(0.002, -0.004, major=0.005))
    assert compute_max_error(y, evaluate_circle_series(settings, 0.002 - 0.004j, 0.0025)) < 0.005


def test_error_decreases_with_refinement():
    settings = replace(SMALL_SETTINGS, frequencies=(7000.0,))
    expected = evaluate_circle_series(settings, 0, 0.25)
    coarse = compute_pressure(settings, make_ellipse(0, 0))
    fine = compute_pressure(replace(settings, refinement=2), make_ellipse(0, 0))
    assert compute_max_error(fine, expected) < compute_max_error(coarse, expected) / 8


GEOMETRIES = {
    "crossed": [make_ellipse(0, 0, 0.6, 0.5), make_ellipse(0.02, 0, 0.6, 0.5, 1.5)],
    "shallow overlap": [
        make_ellipse(-0.125, 0, 0.6, 0.5, 1.57),
        make_ellipse(0.125, 0, 0.6, 0.5, 1.57),
    ],
    "narrow gap": [make_ellipse(0, -0.153, 0.6, 0.5), make_ellipse(0, 0.153, 0.6, 0.5)],
    "cusps": [make_ellipse(0, -0.147, 0.6, 0.5), make_ellipse(0, 0.147, 0.6, 0.5)],
    "sliver": [make_ellipse(0, 0, 0.6), make_ellipse(0.1001, 0, 0.4, 0.5)],
    "far apart": [make_ellipse(-0.65, -0.65, 0.4, 0.5), make_ellipse(0.65, 0.65, 0.4, 0.5)],
    "tiny": [make_ellipse(x, y, 0.02, 0.5) for x, y in ((-0.6, 0), (0.6, 0.6), (0.6, -0.6))],
    "slender": [make_ellipse(0, 0, 1.2, 0.1, 0.4)],
    "cavity": [make_ellipse(0.25 * np.cos(t), 0.25 * np.sin(t), 0.46) for t in (0, 2.1, 4.2)],
}


@pytest.mark.parametrize("name", GEOMETRIES)
def test_difficult_geometry_matches_refined_mesh(name):
    fine = compute_pressure(replace(SMALL_SETTINGS, refinement=2), *GEOMETRIES[name])
    coarse = compute_pressure(SMALL_SETTINGS, *GEOMETRIES[name])
    assert compute_max_error(coarse, fine) < 0.01


def test_overlapping_ellipses_obey_reciprocity():
    """In the far field, exchanging the source and sensor directions preserves the pressure."""
    ellipses = [make_ellipse(0.1, 0, 0.5, 0.6, 0.4), make_ellipse(-0.1, 0.1, 0.4, 0.7, 2)]
    pressures = []
    for source_angle, sensor_angle in ((0.3, 2.2), (2.2, 0.3)):
        position = 100 * np.cos(sensor_angle), 100 * np.sin(sensor_angle)
        settings = replace(SMALL_SETTINGS, incidence=source_angle, sensors=(position,))
        pressures.append(compute_pressure(settings, *ellipses))
    # At 100 m, the wavefront's curvature across the bodies still causes an error of 1%.
    assert np.abs(pressures[0] - pressures[1]).max() < 0.02 * np.abs(pressures[0]).max()


def test_enclosed_or_duplicate_ellipse_has_no_effect():
    outer = make_ellipse(0.1, 0.2, 0.6, 0.8, 0.3)
    expected = compute_pressure(SMALL_SETTINGS, outer)
    for other in (make_ellipse(0.1, 0.2, 0.3, 0.5), outer):
        assert compute_max_error(compute_pressure(SMALL_SETTINGS, outer, other), expected) < 1e-3


def test_solve_is_independent_of_previous_solves_and_gmsh_state():
    first = compute_pressure(SMALL_SETTINGS, *GEOMETRIES["crossed"])
    compute_pressure(SMALL_SETTINGS, *GEOMETRIES["far apart"])
    gmsh.option.setNumber("Mesh.ElementOrder", 2)
    assert np.array_equal(compute_pressure(SMALL_SETTINGS, *GEOMETRIES["crossed"]), first)
    assert gmsh.option.getNumber("Mesh.ElementOrder") == 2
    gmsh.finalize()
    assert np.array_equal(compute_pressure(SMALL_SETTINGS, *GEOMETRIES["crossed"]), first)


@pytest.mark.parametrize(("incidence", "flip"), [(0, (1, -1)), (np.pi / 2, (-1, 1))])
def test_declared_mirror_is_symmetry(incidence, flip):
    problem = build(replace(SMALL_SETTINGS, incidence=incidence))
    (mirror,) = problem.description.symmetries
    x, y = problem.solve({"ellipses": [make_ellipse(0.3, 0.4, 0.5, 0.6, 0.5)]})
    mirrored_ellipse = make_ellipse(0.3 * flip[0], 0.4 * flip[1], 0.5, 0.6, -0.5)
    mirrored = problem.solve({"ellipses": [mirrored_ellipse]})
    assert np.array_equal(np.flip(x, mirror.x_axis), mirrored.x)
    permuted_y = y.reshape(4, -1)[:, mirror.y_columns]
    assert compute_max_error(permuted_y, mirrored.y_clean.reshape(4, -1)) < 0.01


def test_asymmetric_setup_declares_no_mirror():
    assert not build(replace(SMALL_SETTINGS, incidence=0.3)).description.symmetries
    assert not build(
        replace(SMALL_SETTINGS, sensors=((1.0, 0.2), (1.0, 0.4)))
    ).description.symmetries


def test_layout_of_x_y_and_views():
    problem = build(SMALL_SETTINGS)
    x, y = problem.solve({"ellipses": [make_ellipse(0.5, 0.5, 0.6, 0.5, np.pi / 4)]})
    rows, columns = np.nonzero(x)
    assert (rows.mean(), columns.mean()) == pytest.approx((13.5, 41.5), abs=0.1)
    assert np.corrcoef(rows, columns)[0, 1] < -0.5
    first_positions = np.reshape(SMALL_SETTINGS.sensor_positions, (4, 56, 2))[:, 0] * 56
    assert first_positions.round().tolist() == [[56, -55], [-55, 56], [-56, -55], [-55, -56]]
    description = decode_description(
        json.loads(json.dumps(encode_description(problem.description)))
    )
    assert description == problem.description
    for name, view_y in (("back", y[:, 0]), ("single", y[-1, 0])):
        view_description = description.with_view(name)
        assert np.array_equal(view_description.to_batch(y[None])[0][0], view_y)
        assert view_description.symmetries[0].y_columns == tuple(range(55, -1, -1))
    with pytest.raises(InputError, match="one full measurement or a batch"):
        description.with_view("back").to_batch(y)
    with pytest.raises(InputError, match="one back measurement or a batch"):
        description.with_view("single").to_batch(y[:, 0])


def test_prior_follows_counts_ranges_and_clearance():
    draws = [draw_params(SMALL_SETTINGS, Stream.DATASET.create_rng(0, i)) for i in range(1500)]
    counts = np.array([len(params["ellipses"]) for params in draws])
    assert np.mean(counts == 2) == pytest.approx(0.75, abs=0.03)
    for key, bounds in {"centre": (-0.65, 0.65), "major": (0.4, 0.6), "aspect": (0.5, 1)}.items():
        values = [entry[key] for params in draws for entry in params["ellipses"]]
        assert (np.min(values), np.max(values)) == pytest.approx(bounds, abs=0.005)
    scenes = (parse_ellipses(params, SMALL_SETTINGS, np.array([9j])) for params in draws)
    pairs = (pair for scene in scenes for pair in itertools.combinations(scene, 2))
    gaps = np.array([first.compute_signed_distance(second) for first, second in pairs])
    assert 0.05 <= np.abs(gaps).min() < 0.052
    assert 0.1 < np.mean(gaps < 0) < 0.3


@hypothesis_settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.complex_numbers(max_magnitude=1), st.floats(0.1, 0.5), st.floats(0, 3))
def test_distance_and_intersections_of_circle_and_ellipse(center, radius, angle):
    ellipse = Ellipse(0, 0.4, 0.2, np.exp(1j * angle))
    circle = Ellipse(center, radius, radius, 1)
    assume(ellipse.compute_normalized_radius(center) > 1)
    distance = np.abs(ellipse.compute_points(np.linspace(0, 2 * np.pi, 20_000)) - center).min()
    assert ellipse.compute_signed_distance(circle) == pytest.approx(distance - radius, abs=1e-3)
    intersections = ellipse.compute_points(ellipse.find_intersections(circle))
    assert np.allclose(np.abs(intersections - center), radius)
    assert len(intersections) == 0 or distance <= radius + 1e-6


def test_backprojection_peaks_on_illuminated_edge_with_missing_sensors():
    problem = build(replace(SMALL_SETTINGS, frequencies=14))
    y = problem.solve({"ellipses": [make_ellipse(-0.2, 0.3)]}).y_clean
    y[:, :, ::3] = np.nan
    image = problem.inversions["backprojection"](y, problem.description.noise).mean
    peak = problem.description.x.pixel_centres().reshape(2, -1)[:, image.argmax()]
    assert image.max() == 1
    assert peak == pytest.approx([0.05, 0.3], abs=0.06)


@pytest.mark.parametrize(
    ("ellipses", "message"),
    [
        ([make_ellipse(0.9, 0)], "outside the domain"),
        ([make_ellipse(0.749, 1 / 56)], "sensor"),
        ([make_ellipse(-0.25, 0), make_ellipse(0.25, 0)], "only just touch"),
        ([make_ellipse(0, 0, aspect=2)], "aspect"),
        ([make_ellipse(0, 0, angle=45)], "radians"),
        ([make_ellipse(0, "0")], "Ellipse 1 cannot have the centre"),
        ([make_ellipse(0, np.nan)], "must have the form"),
        ([{"centre": [0, 0]}], "has no major"),
        ([make_ellipse(0, 0), {"center": [0, 0]}], "Ellipse 2 has the unknown key 'center'"),
        ([], "1 to 8"),
    ],
)
def test_invalid_params_raise_input_error(ellipses, message):
    with pytest.raises(InputError, match=message):
        build(SMALL_SETTINGS).solve({"ellipses": ellipses})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"size": 1.5}, "outside the domain"),
        ({"sensors": ((0.5, 0.5),)}, "cover the sensor"),
        ({"bulk_modulus": 2.15}, "wavelengths across"),
        ({"band": (2.5, 7.2)}, "Frequencies are in Hz"),
        ({"frequencies": (5000.0, 3000.0)}, "positive and increasing"),
        ({"frequencies": (3000.0, 5000.0), "band": (3e3, 6e3)}, "not both"),
        ({"incidence": 90}, "radians"),
        ({"ellipses": (0.0, 0.0)}, "odds"),
    ],
)
def test_invalid_settings_raise_input_error(overrides, message):
    with pytest.raises(InputError, match=message):
        Settings(**overrides)
