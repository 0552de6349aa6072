"""The forward solve against closed forms, and the frequency response against direct solves."""

import numpy as np
import pytest

from insonify_sims.finite_elements import start_dolfinx
from structures import (
    COLUMN_OMEGA,
    BoundaryCondition,
    compute_column_pressure,
    compute_ring_pressure,
    prepare_first_trial,
    write_column_case,
    write_ring_case,
)

start_dolfinx()

from insonify_sims.design.coupled_solver import CoupledSystem  # noqa: E402
from insonify_sims.design.frequency_response import KrylovExpansion  # noqa: E402
from insonify_sims.design.postprocessing import compute_nodal_fields  # noqa: E402
from insonify_sims.design.terms import Design  # noqa: E402


def solve_pressure(case, degree, **settings):
    """Return the coordinates and the pressure of the fluid's nodes."""
    model, _ = prepare_first_trial("material", case, **settings)
    fields = compute_nodal_fields(CoupledSystem(model, degree), Design.from_mesh(model.mesh), 0.001)
    in_fluid = np.isfinite(fields.pressure)
    return fields.nodes[in_fluid], fields.pressure[in_fluid]


def compute_ring_error(directory, degree, loss_factor=0.0, exterior=False, cell_size=0.15):
    case = write_ring_case(directory, exterior, cell_size=cell_size)
    nodes, actual = solve_pressure(case, degree, loss_factor=loss_factor)
    expected = compute_ring_pressure(np.linalg.norm(nodes, axis=1), loss_factor, exterior)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("exterior", [False, True])
@pytest.mark.parametrize("loss_factor", [0, 0.05])
def test_ring_pressure_matches_bessel_solution(tmp_path, loss_factor, exterior):
    assert compute_ring_pressure(0).real == pytest.approx(872.93, abs=0.01)
    assert compute_ring_error(tmp_path, 3, loss_factor, exterior) < 1e-3


def test_pml_absorbs_wavelength_of_fifty_times_its_thickness(tmp_path):
    case = write_ring_case(tmp_path, exterior=True)
    nodes, actual = solve_pressure(case, degree=3, angular_frequency=300)
    expected = compute_ring_pressure(np.linalg.norm(nodes, axis=1), exterior=True, omega=300)
    assert actual == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
def test_quadratic_elements_converge_at_third_order(tmp_path):
    coarse_error = compute_ring_error(tmp_path, 2, cell_size=0.16)
    fine_error = compute_ring_error(tmp_path, 2, cell_size=0.08)
    assert coarse_error / fine_error > 7.5


@pytest.mark.parametrize(
    ("support", "load", "base", "end"),
    [
        (
            "",
            '{on = "base", traction = [5, 0, 0]}',
            BoundaryCondition("stress", -5),
            BoundaryCondition("displacement", 0),
        ),
        (
            '{on = "base", displacement = [1e-9, 0, 0]}',
            '{on = "end", pressure = 7}',
            BoundaryCondition("displacement", 1e-9),
            BoundaryCondition("stress", -7),
        ),
        (
            '{on = "base"}',
            '{on = "end", acceleration = 2}',
            BoundaryCondition("displacement", 0),
            BoundaryCondition("displacement", 2 / COLUMN_OMEGA**2),
        ),
    ],
    ids=["traction", "pressure and displacement", "acceleration"],
)
def test_loads_and_supports_match_plane_waves_in_3d(tmp_path, support, load, base, end):
    nodes, actual = solve_pressure(write_column_case(tmp_path, support, load), degree=2)
    expected = compute_column_pressure(nodes[:, 0], base, end)
    assert actual == pytest.approx(expected, abs=2e-3 * abs(expected).max())


def test_sound_case_initial_objective_matches_converged_value():
    model, _ = prepare_first_trial("material", "sound")
    value = CoupledSystem(model, 2).evaluate(Design.from_mesh(model.mesh)).value
    assert value == pytest.approx(0.2187, rel=0.005)


@pytest.mark.parametrize("exterior", [False, True])
def test_krylov_response_matches_direct_solves(tmp_path, exterior):
    model, optimizer = prepare_first_trial("material", write_ring_case(tmp_path, exterior))
    system = CoupledSystem(model, 2)
    design = optimizer.create_initial_design(3, np.random.default_rng(1))
    response = KrylovExpansion(system.solve(design), 0.1).compute_response()
    assert response.omega[[0, -1]] == pytest.approx([7200, 8800])
    for index in (0, 150, response.objective.argmin(), -1):
        expected = system.solve(design, response.omega[index]).objective
        assert response.objective[index] == pytest.approx(expected, rel=1e-4)


def test_band_objective_is_mean_of_frequency_response(tmp_path):
    model, _ = prepare_first_trial("material", write_ring_case(tmp_path), loss_factor=0.01)
    system = CoupledSystem(model, 2, band=0.02)
    design = Design.from_mesh(model.mesh)
    response = KrylovExpansion(system.solve(design), 0.02).compute_response()
    expected = np.trapezoid(response.objective, response.omega) / np.ptp(response.omega)
    assert system.evaluate(design).value == pytest.approx(expected, rel=0.01)
