"""Components of `design`: Taylor tests, curvature errors, and L-BFGS-B at a fixed frequency."""

import tempfile
import time
from pathlib import Path

import numpy as np

from insonify_sims.finite_elements import start_dolfinx

start_dolfinx()

from insonify.structural_design.case_loader import BUILTIN_CASE_DIRECTORY, load_study  # noqa: E402
from insonify_sims.design.boundary_gradient import (  # noqa: E402
    compute_boundary_gradient,
    compute_extended_normal,
)
from insonify_sims.design.coupled_solver import CoupledSystem  # noqa: E402
from insonify_sims.design.p_refinement import prepare_trial  # noqa: E402
from insonify_sims.design.terms import Design  # noqa: E402

STEP_SIZES = np.array([1e-3, 1e-4, 1e-5])


def build_system_and_optimizer(kind, case, **settings):
    study, _ = load_study(kind, case, settings, seed=0)
    model, optimizer = prepare_trial(study, study.list_trials()[0])
    return CoupledSystem(model, degree=2), optimizer


def run_taylor_test(kind, case, loss_factor):
    settings = {"keep_area": False} if kind == "shape" else {}
    system, optimizer = build_system_and_optimizer(kind, case, loss_factor=loss_factor, **settings)
    if kind == "material":
        psi, step = np.random.default_rng(0).uniform(0.3, 0.8, (2, len(optimizer.control_vertices)))
        designs = [optimizer.create_design(psi + h * step) for h in (0, *STEP_SIZES)]
    else:
        original = optimizer.original_design
        x, y = original.nodes[optimizer.interface.moving_nodes].T
        optimizer.motion.set_reference_configuration(original.nodes)
        step = 0.1 * np.column_stack([x + y**2, np.sin(2 * y) - x * y])
        designs = [optimizer.apply_step(original, h * step) for h in (0, *STEP_SIZES)]
    base_design, *perturbed_designs = designs
    values = np.array([system.evaluate(design).value for design in perturbed_designs])
    base_value, gradient = system.evaluate(base_design, optimizer.compute_gradient)
    directional_derivative = np.vdot(gradient, step)
    remainders = abs(values - base_value - STEP_SIZES * directional_derivative)
    order, _ = np.polyfit(np.log(STEP_SIZES), np.log(remainders), 1)
    text = f"slope {order:.3f}"
    if kind == "shape":
        interface = optimizer.interface
        boundary_gradient = compute_boundary_gradient(system.solve(base_design), interface)
        ratio = np.vdot(boundary_gradient[interface.moving_nodes], step) / directional_derivative
        text += f"; the boundary formula differs by {ratio - 1:+.3%}"
    print(f"{kind} {case}, loss {loss_factor}: {text}")


def measure_curvature_error(cell_size):
    script = (BUILTIN_CASE_DIRECTORY / "sound.geo").read_text()
    with tempfile.TemporaryDirectory() as directory:
        script_path = Path(directory, "sound.geo")
        script_path.write_text(script + f"MeshSize{{:}} = {cell_size};\n")
        system, optimizer = build_system_and_optimizer("shape", "sound", mesh=str(script_path))
    assembler, interface = system.assembler, optimizer.interface
    interface_dofs = assembler.get_entity_dofs(1, interface.solid_facets).ravel()
    curvature = compute_extended_normal(assembler, interface, system.model.solid_mask).curvature
    x, y, _ = assembler.scalar_space.tabulate_dof_coordinates()[interface_dofs].T
    errors = abs(curvature[interface_dofs] * 0.75**2 * np.hypot(x, y / 0.75**2) ** 3 + 1)
    print(
        f"curvature with cells of {cell_size} m: top {errors[y.argmax()]:.2%}, side "
        f"{errors[x.argmax()]:.2%}, worst {errors.max():.2%}"
    )


def optimize_at_fixed_frequency():
    system, optimizer = build_system_and_optimizer("material", "sound", regularisation=1e-6)
    initial_value = system.evaluate(Design.from_mesh(system.model.mesh)).value
    fine_system = CoupledSystem(system.model, degree=5)
    for start in range(3):
        start_time = time.perf_counter()
        design = optimizer.create_initial_design(start, np.random.default_rng(0))
        design, history = optimizer.optimize(
            system, design, initial_value, max_iterations=300, is_first_stage=True
        )
        seconds = time.perf_counter() - start_time
        print(
            f"fixed frequency, start {start}: {initial_value / history[-1]:.3g} after "
            f"{len(history)} iterations and {seconds:.0f} s; at degree 5, "
            f"{initial_value / fine_system.evaluate(design).value:.3g}"
        )


def main():
    for loss_factor in (0, 0.01):
        for kind, case in (("material", "sound"), ("material", "vibration"), ("shape", "sound")):
            run_taylor_test(kind, case, loss_factor)
    run_taylor_test("shape", "plate", 0)
    for cell_size in (0.05, 0.025):
        measure_curvature_error(cell_size)
    optimize_at_fixed_frequency()


if __name__ == "__main__":
    main()
