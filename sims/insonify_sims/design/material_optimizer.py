"""Material design: optimize psi, the fraction of stiff material at each control vertex."""

import math

import numpy as np
from scipy.optimize import Bounds, OptimizeResult, minimize
from scipy.sparse import coo_array

from insonify_sims.design.coupled_solver import ObjectiveFunction, ObjectiveValue, Solution
from insonify_sims.design.fe_model import FiniteElementModel
from insonify_sims.design.settings import MAX_GRAY_FRACTION, Hyperparameters, MaterialSettings
from insonify_sims.design.terms import Design
from insonify_sims.problem import Array

TOTAL_VARIATION_EPSILON = 1e-3
LBFGSB_OPTIONS = {"maxcor": 100, "ftol": 1e-9, "gtol": 0, "maxls": 40}
FIRST_STEP_DECREASE = 0.1
"""The decrease of the log cost that L-BFGS-B's first step predicts."""
STALL_ITERATIONS = 10
MIN_DECREASE = 1e-3
"""A run stops when STALL_ITERATIONS iterations decrease the log cost by less than this."""

# Continuation for two materials: each stage multiplies psi's distance from 0.5 by
# CONTRAST_FACTOR, and binary_penalty by the next multiplier, until the layout is nearly binary.
CONTRAST_FACTOR = 1.5
PENALTY_MULTIPLIERS = (1, 1, 1, 1, 1, 2, 4, 8, 16, 32, 64)
MAX_PENALTY_MULTIPLIER = 1000


class MaterialOptimizer:
    """Minimizes log(objective / initial objective + regularization) by L-BFGS-B."""

    def __init__(
        self,
        model: FiniteElementModel,
        settings: MaterialSettings,
        hyperparameters: Hyperparameters,
    ) -> None:
        self.model = model
        self.settings = settings
        self._hyperparameters = hyperparameters
        self._penalty_multiplier = 1.0

        mesh = model.mesh
        control_cells = mesh.cell_vertices[model.control_mask]
        self.control_vertices, cells = np.unique(control_cells, return_inverse=True)
        self._points = mesh.nodes[self.control_vertices]
        edge_vectors = self._points[cells[:, 1:]] - self._points[cells[:, :1]]
        volumes = abs(np.linalg.det(edge_vectors)) / math.factorial(mesh.dimension)
        # Quadrature weights for means over the control region.
        self._cell_weights = volumes / volumes.sum()
        vertices_per_cell = cells.shape[1]
        repeated_weights = np.repeat(self._cell_weights, vertices_per_cell)
        self._vertex_weights = np.bincount(cells.ravel(), repeated_weights) / vertices_per_cell

        # The unit of length is the region's size, so regularization weights are scale-invariant.
        basis_gradients = np.linalg.inv(edge_vectors) * volumes.sum() ** (1 / mesh.dimension)
        first_gradient = -basis_gradients.sum(axis=2, keepdims=True)
        basis_gradients = np.concatenate([first_gradient, basis_gradients], axis=2)
        rows = np.arange(len(cells) * mesh.dimension).reshape(len(cells), -1, 1)
        rows, columns = np.broadcast_arrays(rows, cells[:, None])
        indices = (rows.ravel(), columns.ravel())
        self._gradient_matrix = coo_array((basis_gradients.ravel(), indices)).tocsr()
        """Maps psi to its spatial gradient, [cell * axis, control vertex]."""

    def create_design(self, psi: Array) -> Design:
        softest = self.settings.softest
        stiffness = np.ones(len(self.model.mesh.nodes))
        stiffness[self.control_vertices] = softest + (1 - softest) * psi
        return Design(self.model.mesh.nodes, stiffness)

    def create_initial_design(self, start: int, rng: np.random.Generator) -> Design:
        """Start 0 is the unmodified structure, 1 and 2 are ramps along x, and the rest random."""
        points = (self._points - self._points.min(axis=0)) / np.ptp(self._points, axis=0)
        x = points[:, 0]
        ramps = [np.zeros_like(x), x, 1 - x]
        if start < len(ramps):
            return self.create_design(1 - 0.5 * ramps[start])
        wave_vectors = rng.normal(0, 5, (points.shape[1], 8))
        phases = rng.uniform(0, 2 * np.pi, 8)
        field = np.cos(points @ wave_vectors + phases).sum(axis=1) / 2
        return self.create_design(np.clip(0.6 + 0.3 * field, 0, 1))

    def compute_regularization(self, psi: Array) -> ObjectiveValue:
        """Return the H1 or total variation penalty plus the binary penalty, as volume means."""
        spatial_gradients = (self._gradient_matrix @ psi).reshape(len(self._cell_weights), -1)
        squared_norms = np.sum(spatial_gradients**2, axis=1)
        if self.settings.layout == "graded":
            roughness = squared_norms
            diffusivity = 2 * self._cell_weights
        else:
            roughness = np.sqrt(squared_norms + TOTAL_VARIATION_EPSILON)
            diffusivity = self._cell_weights / roughness
        weight = self._hyperparameters["regularisation"]
        value = weight * self._cell_weights @ roughness
        flux = diffusivity[:, None] * spatial_gradients
        gradient = weight * (flux.ravel() @ self._gradient_matrix)

        binary_weight = self._penalty_multiplier * self._hyperparameters.get("binary_penalty", 0.0)
        value += binary_weight * self._vertex_weights @ (psi * (1 - psi))
        gradient += binary_weight * self._vertex_weights * (1 - 2 * psi)
        return ObjectiveValue(float(value), gradient)

    def compute_gradient(self, solution: Solution) -> Array:
        """Differentiate the objective with respect to psi."""
        stiffness_gradient = solution.compute_stiffness_gradient()[self.control_vertices]
        return (1 - self.settings.softest) * stiffness_gradient

    def compute_metrics(self, design: Design) -> dict[str, float]:
        return {
            "soft_share": float(self._vertex_weights @ (1 - self._extract_psi(design))),
            "grey_share": self._compute_gray_fraction(design),
        }

    def optimize(
        self,
        objective: ObjectiveFunction,
        design: Design,
        initial_value: float,
        max_iterations: int,
        is_first_stage: bool,
    ) -> tuple[Design, list[float]]:
        """Return the optimized design, and the objective after each iteration.

        `initial_value` normalizes the objective. For two materials, `max_iterations` bounds each
        continuation stage, and the first call starts with a graded design.
        """
        history: list[float] = []

        def run_stage(stage_iterations: int) -> None:
            nonlocal design
            design, values = self._minimize_with_restarts(
                objective, design, initial_value, stage_iterations
            )
            history.extend(values)

        is_binary = self.settings.layout == "two-material" and max_iterations > 0
        if is_binary and is_first_stage:
            # The binary penalty would trap the initial design in a local minimum, and L-BFGS-B
            # reduces it only slowly without the contrast steps.
            self._penalty_multiplier = 0.0
            run_stage(max_iterations)
            for multiplier in PENALTY_MULTIPLIERS:
                self._penalty_multiplier = multiplier
                design = self._increase_contrast(design)
                run_stage(math.ceil(max_iterations / 8))
                if self._compute_gray_fraction(design) < 0.8 * MAX_GRAY_FRACTION:
                    break
            max_iterations = math.ceil(max_iterations / 2)
        run_stage(max_iterations)
        while (
            is_binary
            and self._compute_gray_fraction(design) > MAX_GRAY_FRACTION
            and self._penalty_multiplier < MAX_PENALTY_MULTIPLIER
        ):
            self._penalty_multiplier *= 4
            design = self._increase_contrast(design)
            run_stage(max_iterations)
        return design, history

    def _extract_psi(self, design: Design) -> Array:
        softest = self.settings.softest
        return np.clip((design.stiffness[self.control_vertices] - softest) / (1 - softest), 0, 1)

    def _compute_gray_fraction(self, design: Design) -> float:
        is_intermediate = abs(self._extract_psi(design) - 0.5) < 0.45
        return float(self._vertex_weights @ is_intermediate)

    def _increase_contrast(self, design: Design) -> Design:
        psi = 0.5 + CONTRAST_FACTOR * (self._extract_psi(design) - 0.5)
        return self.create_design(np.clip(psi, 0, 1))

    def _minimize_with_restarts(
        self,
        objective: ObjectiveFunction,
        design: Design,
        initial_value: float,
        max_iterations: int,
    ) -> tuple[Design, list[float]]:
        """Restart L-BFGS-B while it makes progress: it often terminates early near a resonance."""
        history: list[float] = []
        while len(history) < max_iterations:
            design, values, decrease = self._run_lbfgsb(
                objective, design, initial_value, max_iterations - len(history)
            )
            history += values
            if not values or decrease < 10 * MIN_DECREASE:
                break
        return design, history

    def _run_lbfgsb(
        self,
        objective: ObjectiveFunction,
        design: Design,
        initial_value: float,
        max_iterations: int,
    ) -> tuple[Design, list[float], float]:
        """Return the design, the objective at each iteration, and the log cost's decrease."""
        latest_value = initial_value
        history: list[float] = []
        log_costs: list[float] = []

        def evaluate_log_cost(psi: Array) -> ObjectiveValue:
            nonlocal latest_value
            latest_value, gradient = objective.evaluate(
                self.create_design(psi), self.compute_gradient
            )
            regularization = self.compute_regularization(psi)
            cost = latest_value / initial_value + regularization.value
            cost_gradient = gradient / initial_value + regularization.gradient
            # The logarithm has the same minima, and compresses the resonance peaks between them.
            return ObjectiveValue(np.log(cost), cost_gradient / cost)

        psi = self._extract_psi(design)
        initial = evaluate_log_cost(psi)
        can_descend = np.where(initial.gradient > 0, psi > 0, psi < 1)
        projected_gradient = can_descend * initial.gradient
        if not projected_gradient.any():
            return design, history, 0.0
        # This scaling makes steps independent of the cell sizes, and limits the first step.
        squared_norm = np.sum(projected_gradient**2 / self._vertex_weights)
        scales = np.sqrt(self._vertex_weights * squared_norm / FIRST_STEP_DECREASE)
        is_first_evaluation = True

        def evaluate_scaled(scaled_psi: Array) -> tuple[float, Array]:
            nonlocal is_first_evaluation
            log_cost = initial if is_first_evaluation else evaluate_log_cost(scaled_psi / scales)
            is_first_evaluation = False
            return log_cost.value, log_cost.gradient / scales

        def record_iteration(intermediate_result: OptimizeResult) -> None:
            history.append(latest_value)
            log_costs.append(intermediate_result.fun)
            if (
                len(log_costs) > STALL_ITERATIONS
                and log_costs[-1 - STALL_ITERATIONS] - log_costs[-1] < MIN_DECREASE
            ):
                raise StopIteration

        result = minimize(
            evaluate_scaled,
            scales * psi,
            method="L-BFGS-B",
            jac=True,
            bounds=Bounds(0, scales),
            callback=record_iteration,
            options=LBFGSB_OPTIONS | {"maxiter": max_iterations},
        )
        return self.create_design(result.x / scales), history, initial.value - result.fun
