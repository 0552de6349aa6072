"""The objective at nearby frequencies, from one factorization.

With A = K - omega0^2 M, the state at omega solves (I - (omega^2 - omega0^2) A^-1 M) x = x0, so one
Arnoldi basis serves all frequencies, and its Ritz values locate the resonances.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import schur

from insonify_sims.design.coupled_solver import Solution
from insonify_sims.problem import Array

MAX_BASIS_SIZE = 160
RESIDUAL_TOLERANCE = 1e-8
UNIFORM_GRID_INTERVALS = 400


class FrequencyResponse(NamedTuple):
    """The objective as a function of frequency."""

    omega: Array
    """Ascending angular frequencies, in rad/s."""
    objective: Array
    """The objective at each of them."""

    def interpolate(self, omega: Array) -> Array:
        """Interpolate the objective linearly; NaN outside the sampled range."""
        return np.interp(omega, self.omega, self.objective, left=np.nan, right=np.nan)


class KrylovExpansion:
    """A reduced-order model of a solution's frequency dependence."""

    def __init__(self, solution: Solution, half_width: float) -> None:
        """Grow the basis until it converges within the relative `half_width`, or is full."""
        self._center = solution.omega
        self._half_width = half_width
        unit_grid = np.linspace(-1, 1, UNIFORM_GRID_INTERVALS + 1)
        self._uniform_grid = self._center * (1 + half_width * unit_grid)

        weights = _compute_state_weights(solution)
        mass = solution.matrices.mass
        initial_vector = weights * solution.state
        initial_norm = np.linalg.norm(initial_vector)
        basis = np.empty((MAX_BASIS_SIZE + 1, len(initial_vector)), initial_vector.dtype)
        hessenberg = np.zeros((MAX_BASIS_SIZE + 1, MAX_BASIS_SIZE), initial_vector.dtype)
        basis[0] = initial_vector / initial_norm
        for size in range(1, MAX_BASIS_SIZE + 1):
            vector = weights * solution.solve(mass @ (basis[size - 1] / weights))
            # Classical Gram-Schmidt with reorthogonalization.
            for _ in range(2):
                projections = (basis[:size] @ vector.conj()).conj()
                vector = vector - projections @ basis[:size]
                hessenberg[:size, size - 1] += projections
            self._residual_norm = np.linalg.norm(vector)
            hessenberg[size, size - 1] = self._residual_norm
            basis[size] = vector / max(self._residual_norm, np.finfo(float).tiny)
            if size % 4 == 0:
                self._schur_form, self._schur_vectors = schur(hessenberg[:size, :size], "complex")
                _, is_converged = self._solve_reduced_system(self._uniform_grid[::10])
                if is_converged.all():
                    break
        states = basis[:size] * (initial_norm / weights)
        self._reduced_objective = states.conj() @ (solution.matrices.objective @ states.T)

    def compute_response(self, omega: Array | None = None) -> FrequencyResponse:
        """Evaluate the objective at those of `omega` where the expansion has converged.

        The default grid spans the half-width and is refined near resonances.
        """
        if omega is None:
            omega = self._build_adaptive_grid()
        coefficients, is_converged = self._solve_reduced_system(omega)
        values = np.vecdot(coefficients, coefficients @ self._reduced_objective.T).real
        return FrequencyResponse(omega[is_converged], values[is_converged])

    def _build_adaptive_grid(self) -> Array:
        center, uniform_grid = self._center, self._uniform_grid
        poles = np.sqrt(center**2 + 1 / self._schur_form.diagonal()).real
        cluster_centers = np.append(poles[abs(poles / center - 1) < self._half_width], center)
        offsets = center * np.geomspace(1e-7, self._half_width / 10, 120)
        points = np.add.outer(cluster_centers, np.append(-offsets, offsets)).ravel()
        in_range = (uniform_grid[0] < points) & (points < uniform_grid[-1])
        return np.unique([*uniform_grid, center, *points[in_range]])

    def _solve_reduced_system(self, omega: Array) -> tuple[Array, Array]:
        """Return the coefficients, [frequency, basis vector], and the mask of converged rows."""
        schur_form = self._schur_form
        shifts = omega**2 - self._center**2
        coefficients = np.zeros((len(shifts), len(schur_form)), complex)
        # Back substitution, for all frequencies at once.
        for row in reversed(range(len(schur_form))):
            rhs = self._schur_vectors[0, row].conj() + shifts * (coefficients @ schur_form[row])
            coefficients[:, row] = rhs / (1 - shifts * schur_form[row, row])
        coefficients = coefficients @ self._schur_vectors.T
        residuals = abs(shifts * self._residual_norm * coefficients[:, -1])
        return coefficients, residuals <= RESIDUAL_TOLERANCE * np.linalg.norm(coefficients, axis=1)


def _compute_state_weights(solution: Solution) -> Array:
    """Return weights that give displacements, pressures and prescribed values similar sizes."""
    free_indices = solution.system.free_indices
    prescribed_values = solution.system.prescribed_values
    weights = np.ones(len(prescribed_values))
    weights[free_indices] = 1 / solution.scales
    max_amplitude = abs(weights * solution.state)[free_indices].max()
    is_nonzero = prescribed_values != 0
    weights[is_nonzero] = max_amplitude / abs(prescribed_values[is_nonzero])
    return weights
