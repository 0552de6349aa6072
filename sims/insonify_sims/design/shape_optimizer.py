"""Shape design: optimize the interface's nodes by L-BFGS in a smoothing H1 metric.

Steps and gradients are arrays [moving node, axis].
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from insonify_sims.design.boundary_gradient import compute_boundary_gradient
from insonify_sims.design.coupled_solver import ObjectiveFunction, Solution
from insonify_sims.design.factorization import factorize_matrix
from insonify_sims.design.fe_model import FiniteElementModel
from insonify_sims.design.interface import Interface
from insonify_sims.design.mesh_motion import MeshMotion
from insonify_sims.design.settings import Hyperparameters, ShapeSettings
from insonify_sims.design.terms import Design
from insonify_sims.problem import Array, require

LBFGS_MEMORY = 20
MAX_BACKTRACKS = 12
ARMIJO_CONSTANT = 1e-4
AREA_NEWTON_STEPS = 4
MIN_DECREASE = 1e-9
"""Optimization stops when an iteration decreases the log objective by less than this."""

# Bounds on a node's displacement in one step, in mean edge lengths of the interface.
FIRST_STEP_LENGTH = 0.1
MAX_STEP_LENGTH = 1.0


class _Iterate(NamedTuple):
    design: Design
    value: float
    gradient: Array
    """Of the log objective, projected on the admissible steps."""


class _CurvaturePair(NamedTuple):
    step: Array
    gradient_change: Array


class ShapeOptimizer:
    """Minimizes log(objective), optionally at constant solid area."""

    def __init__(
        self, model: FiniteElementModel, settings: ShapeSettings, hyperparameters: Hyperparameters
    ) -> None:
        self.settings = settings
        self.interface = Interface(model, settings.interface)
        if settings.gradient == "boundary":
            require(
                not any((term.mask & self.interface.facets).any() for term in model.load_terms),
                'gradient = "boundary" supports no load on the moving interface: use "discrete".',
            )
        self.motion = MeshMotion(self.interface)
        metric = self.interface.assemble_metric(hyperparameters["smoothing"])
        self._apply_inverse_metric = factorize_matrix(metric).solve
        self.original_design = Design.from_mesh(model.mesh)
        self._original_area = self.interface.compute_area(self.original_design.nodes)

    def create_initial_design(self, start: int, rng: np.random.Generator) -> Design:
        """Start 0 is the unmodified structure; the rest are smooth random perturbations of it."""
        design = self.original_design
        if start == 0:
            return design
        self.motion.set_reference_configuration(design.nodes)
        normals = self.interface.compute_normals(design.nodes)
        nodal_lengths = np.linalg.norm(normals, axis=1, keepdims=True)
        noise = rng.normal(size=(len(normals), 1)) * normals
        step = self._apply_inverse_metric(nodal_lengths * self._apply_inverse_metric(noise))
        step *= 0.01 * self.interface.length / abs(step).max()
        for backtrack in range(MAX_BACKTRACKS):
            candidate = self.apply_step(design, step / 2**backtrack)
            if candidate is not None:
                return candidate
        return design

    def compute_gradient(self, solution: Solution) -> Array:
        """Differentiate the objective with respect to the moving nodes.

        The discrete gradient includes the mesh motion from its current reference configuration.
        """
        if self.settings.gradient == "discrete":
            return self.motion.pull_back_gradient(solution.compute_shape_gradient())
        gradient = compute_boundary_gradient(solution, self.interface)[self.interface.moving_nodes]
        # The formula assumes a smooth curve. Unscaled, a corner would move less than its
        # adjacent edges and form a cusp.
        miter_ratios = self.interface.compute_miter_ratios(solution.system.nodes)
        return miter_ratios[:, None] ** 2 * gradient

    def compute_metrics(self, design: Design) -> dict[str, float]:
        interface = self.interface
        distances = np.linalg.norm(design.nodes - self.original_design.nodes, axis=1)
        return {
            "largest_shift": float(distances[interface.moving_nodes].max()),
            "area_change": interface.compute_area(design.nodes) - self._original_area,
            "least_quality": float(interface.compute_cell_qualities(design.nodes).min()),
        }

    def apply_step(self, design: Design, step: Array) -> Design | None:
        """Move the interface and the mesh. Return None if the resulting mesh is invalid."""
        moving_nodes = self.interface.moving_nodes
        nodes = design.nodes.copy()
        nodes[moving_nodes] += step
        if self.settings.keep_area:
            self._restore_area(nodes)
        nodes = design.nodes + self.motion.extend_displacement((nodes - design.nodes)[moving_nodes])
        return design._replace(nodes=nodes) if self.interface.is_valid_mesh(nodes) else None

    def optimize(
        self,
        objective: ObjectiveFunction,
        design: Design,
        initial_value: float,
        max_iterations: int,
        is_first_stage: bool,
    ) -> tuple[Design, list[float]]:
        """Return the optimized design, and the objective after each iteration.

        `initial_value` and `is_first_stage` are unused; the signature is `MaterialOptimizer`'s.
        """
        memory = deque[_CurvaturePair](maxlen=LBFGS_MEMORY)
        history = []
        self.motion.set_reference_configuration(design.nodes)
        current = self._evaluate_iterate(objective, design)
        for _ in range(max_iterations):
            accepted = self._run_line_search(objective, current, memory)
            if accepted is None and memory:
                memory.clear()
                accepted = self._run_line_search(objective, current, memory)
            if accepted is None:
                break
            step = (accepted.design.nodes - current.design.nodes)[self.interface.moving_nodes]
            gradient_change = accepted.gradient - current.gradient
            if np.vdot(step, gradient_change) > 0:
                memory.append(_CurvaturePair(step, gradient_change))
            decrease = np.log(current.value / accepted.value)
            current = accepted
            history.append(current.value)
            if decrease < MIN_DECREASE:
                break
            self.motion.set_reference_configuration(current.design.nodes)
        return current.design, history

    def _restore_area(self, nodes: Array) -> None:
        """Correct `nodes` in place, by Newton steps along the smoothed normals."""
        for _ in range(AREA_NEWTON_STEPS):
            normals = self.interface.compute_normals(nodes)
            direction = self._apply_inverse_metric(normals)
            area_error = self.interface.compute_area(nodes) - self._original_area
            step_length = area_error / np.vdot(normals, direction)
            nodes[self.interface.moving_nodes] -= step_length * direction

    def _evaluate_iterate(self, objective: ObjectiveFunction, design: Design) -> _Iterate:
        value, gradient = objective.evaluate(design, self.compute_gradient)
        normals = self.interface.compute_normals(design.nodes)
        # Discard the tangential component, which changes only the discretization error.
        normal_components = np.vecdot(gradient, normals) / np.vecdot(normals, normals)
        gradient = normal_components[:, None] * normals / value
        if self.settings.keep_area:
            direction = self._apply_inverse_metric(normals)
            gradient -= normals * np.vdot(gradient, direction) / np.vdot(normals, direction)
        return _Iterate(design, value, gradient)

    def _compute_lbfgs_step(self, gradient: Array, memory: deque[_CurvaturePair]) -> Array:
        """Run the two-loop recursion, with the inverse metric as the initial inverse Hessian."""
        alphas = []
        for step, gradient_change in reversed(memory):
            alpha = np.vdot(step, gradient) / np.vdot(step, gradient_change)
            gradient = gradient - alpha * gradient_change
            alphas.append(alpha)
        direction = self._apply_inverse_metric(gradient)
        if memory:
            step, gradient_change = memory[-1]
            squared_norm = np.vdot(gradient_change, self._apply_inverse_metric(gradient_change))
            direction *= np.vdot(step, gradient_change) / squared_norm
        for (step, gradient_change), alpha in zip(memory, reversed(alphas), strict=True):
            beta = np.vdot(gradient_change, direction) / np.vdot(step, gradient_change)
            direction += (alpha - beta) * step

        max_norm = float(abs(direction).max()) or 1.0
        edge_length = self.interface.mean_edge_length
        if memory:
            step_length = min(max_norm, MAX_STEP_LENGTH * edge_length)
        else:
            step_length = FIRST_STEP_LENGTH * edge_length
        return -direction * step_length / max_norm

    def _run_line_search(
        self, objective: ObjectiveFunction, current: _Iterate, memory: deque[_CurvaturePair]
    ) -> _Iterate | None:
        """Halve the L-BFGS step until the mesh is valid and the Armijo condition holds."""
        step = self._compute_lbfgs_step(current.gradient, memory)
        step = self.interface.add_tangential_correction(current.design.nodes, step)
        for _ in range(MAX_BACKTRACKS):
            design = self.apply_step(current.design, step)
            if design is not None:
                candidate = self._evaluate_iterate(objective, design)
                predicted_change = min(0.0, float(np.vdot(current.gradient, step)))
                if candidate.value < current.value * np.exp(ARMIJO_CONSTANT * predicted_change):
                    return candidate
            step = step / 2
        return None
