"""The gradients of material and shape design, and the validity of shape steps."""

import numpy as np
import pytest

from insonify_sims.finite_elements import start_dolfinx
from structures import prepare_first_trial, write_column_case, write_ring_case

start_dolfinx()

from insonify.structural_design.case_loader import BUILTIN_CASE_DIRECTORY  # noqa: E402
from insonify_sims.design.boundary_gradient import (  # noqa: E402
    compute_boundary_gradient,
    compute_extended_normal,
)
from insonify_sims.design.coupled_solver import CoupledSystem  # noqa: E402
from insonify_sims.design.frequency_relaxation import RelaxedObjective  # noqa: E402

STEP_SIZES = np.array([1e-2, 1e-3, 1e-4])


def assert_quadratic_taylor_remainder(evaluate, value, directional_derivative):
    remainders = [abs(evaluate(h) - value - h * directional_derivative) for h in STEP_SIZES]
    order, _ = np.polyfit(np.log(STEP_SIZES), np.log(remainders), 1)
    assert order == pytest.approx(2, abs=0.05)


def prepare_smooth_step(optimizer):
    """Initialize the mesh motion at the original design, and return a smooth interface step."""
    nodes = optimizer.original_design.nodes
    optimizer.motion.set_reference_configuration(nodes)
    x, y = nodes[optimizer.interface.moving_nodes].T
    return 0.05 * np.column_stack([x + y**2, np.sin(2 * y) - x * y])


@pytest.mark.parametrize("layout", ["graded", "two-material"])
@pytest.mark.parametrize("variant", ["interior", "damped band", "exterior", "3-D"])
def test_material_gradient_passes_taylor_test(tmp_path, variant, layout):
    settings = {"loss_factor": 0.02, "band": 0.005} if variant == "damped band" else {}
    if variant == "3-D":
        case = write_column_case(tmp_path, '{on = "base"}', '{on = "end", pressure = 7}')
    else:
        case = write_ring_case(tmp_path, exterior=variant == "exterior")
    model, optimizer = prepare_first_trial("material", case, layout=layout, **settings)
    system = CoupledSystem(model, 2, optimizer.settings.band)
    rng = np.random.default_rng(0)
    psi, step = rng.uniform(0.3, 0.8, (2, len(optimizer.control_vertices)))
    value, gradient = system.evaluate(optimizer.create_design(psi), optimizer.compute_gradient)
    assert_quadratic_taylor_remainder(
        lambda h: system.evaluate(optimizer.create_design(psi + h * step)).value,
        value,
        gradient @ step,
    )

    value, gradient = optimizer.compute_regularization(psi)
    step = rng.normal(size=len(psi))
    assert_quadratic_taylor_remainder(
        lambda h: optimizer.compute_regularization(psi + h * step).value, value, gradient @ step
    )


def test_relaxed_objective_gradient_passes_taylor_test(tmp_path):
    model, optimizer = prepare_first_trial("material", write_ring_case(tmp_path))
    objective = RelaxedObjective(CoupledSystem(model, 2), penalty_width=0.01)
    psi, step = np.random.default_rng(0).uniform(0.3, 0.8, (2, len(optimizer.control_vertices)))
    design = optimizer.create_design(psi)
    value, gradient = objective.evaluate(design, optimizer.compute_gradient)
    assert value < objective.system.evaluate(design).value
    assert_quadratic_taylor_remainder(
        lambda h: objective.evaluate(optimizer.create_design(psi + h * step)).value,
        value,
        gradient @ step,
    )


@pytest.mark.parametrize("variant", ["wet", "damped", "loaded", "exterior", "plate"])
def test_shape_gradient_passes_taylor_test(tmp_path, variant):
    settings = {"keep_area": False, "loss_factor": 0.03 if variant == "damped" else 0.0}
    if variant in ("loaded", "exterior"):
        settings["interface"] = "loaded"
    if variant == "plate":
        case = "plate"
    else:
        case = write_ring_case(tmp_path, exterior=variant == "exterior", aspect_ratio=0.9)
    model, optimizer = prepare_first_trial("shape", case, **settings)
    system = CoupledSystem(model, 2)
    design = optimizer.original_design
    step = prepare_smooth_step(optimizer)
    value, gradient = system.evaluate(design, optimizer.compute_gradient)
    assert_quadratic_taylor_remainder(
        lambda h: system.evaluate(optimizer.apply_step(design, h * step)).value,
        value,
        np.vdot(gradient, step),
    )


@pytest.mark.parametrize("loss_factor", [pytest.param(0, marks=pytest.mark.slow), 0.03])
def test_boundary_gradient_converges_to_discrete_gradient(tmp_path, loss_factor):
    errors = []
    for cell_size in (0.12, 0.06):
        case = write_ring_case(tmp_path, cell_size=cell_size, aspect_ratio=0.8)
        model, optimizer = prepare_first_trial("shape", case, loss_factor=loss_factor)
        interface = optimizer.interface
        solution = CoupledSystem(model, 2).solve(optimizer.original_design)
        step = prepare_smooth_step(optimizer)
        boundary_gradient = compute_boundary_gradient(solution, interface)[interface.moving_nodes]
        discrete_gradient = optimizer.compute_gradient(solution)
        errors.append(abs(np.vdot(boundary_gradient, step) / np.vdot(discrete_gradient, step) - 1))
    coarse_error, fine_error = errors
    assert fine_error < min(0.01, coarse_error / 2)


def test_extended_normal_and_curvature_match_ellipse(tmp_path):
    script_path = tmp_path / "fine.geo"
    script = (BUILTIN_CASE_DIRECTORY / "sound.geo").read_text()
    script_path.write_text(script + "MeshSize{:} = 0.025;\n")
    model, optimizer = prepare_first_trial("shape", "sound", mesh=str(script_path))
    assembler = CoupledSystem(model, 2).assembler
    normal, curvature = compute_extended_normal(assembler, optimizer.interface, model.solid_mask)

    interface_dofs = assembler.get_entity_dofs(1, optimizer.interface.solid_facets).ravel()
    x, y, _ = assembler.scalar_space.tabulate_dof_coordinates()[interface_dofs].T
    outward = np.column_stack([x, y / 0.75**2])
    norms = np.linalg.norm(outward, axis=1)
    assert normal[interface_dofs] == pytest.approx(-outward / norms[:, None], abs=2e-3)
    errors = abs(-curvature[interface_dofs] * 0.75**2 * norms**3 - 1)
    assert errors[y.argmax()] < 0.0035
    assert errors.max() < 0.01


@pytest.mark.parametrize("seed", range(5))
def test_accepted_steps_preserve_cell_orientation_and_area(tmp_path, seed):
    model, optimizer = prepare_first_trial("shape", write_ring_case(tmp_path))
    rng = np.random.default_rng(seed)
    mesh = model.mesh
    reference_points = rng.dirichlet(np.ones(3), 50)[:, :2]
    basis_gradients = mesh.create_element(2).tabulate(1, reference_points)[1:, :, :, 0]
    design = optimizer.original_design
    rejected_count = 0
    for step_size in np.geomspace(0.3, 0.003, 12):
        optimizer.motion.set_reference_configuration(design.nodes)
        step = step_size * rng.normal(size=(len(optimizer.interface.moving_nodes), 2))
        candidate = optimizer.apply_step(design, step)
        if candidate is None:
            rejected_count += 1
        else:
            design = candidate
        jacobians = np.einsum("dpn,cnx->cpdx", basis_gradients, design.nodes[mesh.cells])
        assert np.all(np.linalg.det(jacobians) * mesh.compute_jacobians()[:, :1] > 0)
    assert 0 < rejected_count < 12

    # The edge-midpoint rule integrates the quadratic Jacobian exactly.
    initial_area, final_area = (
        abs(mesh.compute_jacobians(nodes)[model.solid_mask, 3:]).sum() / 6
        for nodes in (mesh.nodes, design.nodes)
    )
    assert [initial_area, final_area] == pytest.approx([np.pi * (1 - 0.75**2)] * 2, rel=1e-4)
    assert final_area == pytest.approx(initial_area, rel=1e-10)
