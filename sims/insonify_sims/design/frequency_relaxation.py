"""Relax the frequency constraint: minimize the objective over frequency, with a penalty.

With light damping, the best designs cancel the sound with a resonance very near the target
frequency. In design space that is a narrow, curved valley, in which an optimizer converges slowly
and which shifts under refinement. Minimizing over frequency widens the basin of attraction.
"""

from dataclasses import dataclass

import numpy as np

from insonify_sims.design.coupled_solver import (
    CoupledSystem,
    GradientFunction,
    ObjectiveValue,
    Solution,
)
from insonify_sims.design.frequency_response import KrylovExpansion
from insonify_sims.design.terms import Design
from insonify_sims.problem import Array

INITIAL_PENALTY_WIDTH = 0.01
MAX_SEARCH_HALF_WIDTH = 0.04
GRID_REFINEMENTS = 4


@dataclass(frozen=True)
class RelaxedObjective:
    """The minimum over omega of objective(omega) * penalty(omega)."""

    system: CoupledSystem
    penalty_width: float
    """The relative frequency offset at which the penalty factor is 2."""

    def evaluate(
        self, design: Design, compute_gradient: GradientFunction | None = None
    ) -> ObjectiveValue:
        """By the envelope theorem, the optimal frequency's variation adds no gradient term."""
        nominal_solution = self.system.solve(design)
        omega = self.find_optimal_omega(nominal_solution)
        solution = Solution(self.system, nominal_solution.matrices, omega)
        penalty = self._compute_penalty(omega)
        gradient = compute_gradient(solution) if compute_gradient else 0
        return ObjectiveValue(float(penalty * solution.objective), penalty * gradient)

    def find_optimal_omega(self, nominal_solution: Solution) -> float:
        """Search successively finer frequency grids around the case's frequency."""
        half_width = min(MAX_SEARCH_HALF_WIDTH, 30 * self.penalty_width)
        expansion = KrylovExpansion(nominal_solution, half_width)
        grid = None
        for _ in range(1 + GRID_REFINEMENTS):
            response = expansion.compute_response(grid)
            best_index = np.argmin(response.objective * self._compute_penalty(response.omega))
            lower, upper = response.omega.take([best_index - 1, best_index + 1], mode="clip")
            grid = np.linspace(lower, upper, 101)
        return float(response.omega[best_index])

    def _compute_penalty(self, omega: Array | float) -> Array:
        relative_offset = omega / self.system.model.case.omega - 1
        return 1 + np.square(relative_offset / self.penalty_width)


def compute_retuning_width(system: CoupledSystem, design: Design) -> float | None:
    """Return a penalty width that pulls the design's optimal frequency back to the case's.

    It is half of their relative offset, or None if the design is already tuned.
    """
    nominal_solution = system.solve(design)
    relaxed_objective = RelaxedObjective(system, INITIAL_PENALTY_WIDTH / 2)
    omega = relaxed_objective.find_optimal_omega(nominal_solution)
    optimal_value = Solution(system, nominal_solution.matrices, omega).objective
    if nominal_solution.objective > 1.5 * optimal_value:
        return abs(omega / nominal_solution.omega - 1) / 2
    return None
