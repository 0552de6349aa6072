"""Minimize |y - A x| + weight |x| subject to x >= 0, for a batch of y.

ADMM splits the two terms. One singular value decomposition of A gives the proximal step of the
data term for every y, and the duality gap is the stopping criterion.
"""

import math

import numpy as np

from insonify_sims.problem import Array, SolveError

GAP_TOLERANCE = 1e-7
"""Duality gap relative to the objective."""
FINAL_GAP_TOLERANCE = 1e-3
"""Accepted at the last iteration, because convergence is very slow for noise-free y."""
MAX_ITERATIONS = 3000
CHECK_INTERVAL = 10
RELAXATION = 1.7
PENALTY_SCALE = 6.0
PENALTY_DOUBLING_ITERATIONS = (70, 140, 280)
"""A y that converges this slowly has little noise, and needs a larger penalty rho."""
BLOCK_SIZE = 128


class SquareRootRidge:
    """Solver for one matrix A = U S V^T and one regularization weight."""

    def __init__(self, matrix: Array, weight: float) -> None:
        self.weight = weight
        self.left_vectors, singular_values, vt = np.linalg.svd(matrix, full_matrices=False)
        # U^T A. The appended zero row represents the orthogonal complement of the range of A.
        self.rotated_matrix = np.vstack([singular_values[:, None] * vt, np.zeros(matrix.shape[1])])
        self.eigenvalues = np.append(singular_values, 0) ** 2

    def solve(self, y: Array) -> Array:
        """Return x [batch, columns of A] for y [batch, rows of A]."""
        norms = np.linalg.norm(y.astype(float), axis=1, keepdims=True)
        normalized = y / norms.clip(1e-300)
        rotated = normalized @ self.left_vectors
        out_of_range = np.linalg.norm(normalized - rotated @ self.left_vectors.T, axis=1)
        block_count = math.ceil(len(y) / BLOCK_SIZE)
        blocks = np.array_split(np.column_stack([rotated, out_of_range]), block_count)
        return norms * np.concatenate([self._solve_block(block) for block in blocks])

    def _solve_block(self, y: Array) -> Array:
        """Run ADMM on normalized, rotated y. Converged rows leave the active set."""
        matrix = self.rotated_matrix
        solution = np.zeros((len(y), matrix.shape[1]))
        gradient_norms = np.linalg.norm((y @ matrix).clip(0), axis=1, keepdims=True)
        # x = 0 is optimal where the projected gradient of the data term is at most the weight.
        active = np.flatnonzero(gradient_norms > self.weight)
        y = y[active]
        gradient_norms = gradient_norms[active]
        rho = PENALTY_SCALE * gradient_norms * np.maximum(self.weight, gradient_norms / 20)
        x = solution[active]
        u = np.zeros_like(x)
        shift = np.ones_like(rho)
        for iteration in range(1, MAX_ITERATIONS + 1):
            if not len(active):
                break
            residual = y - (x - u) @ matrix.T
            shift = self._update_shift(residual, shift, rho)
            dual = residual / (self.eigenvalues + shift)
            correction = dual @ matrix
            u += x + RELAXATION * (correction - u)
            x = u.clip(0)
            x *= (1 - self.weight / (rho * _compute_row_norms(x)).clip(1e-300)).clip(0)
            u -= x
            if iteration in PENALTY_DOUBLING_ITERATIONS:
                rho = 2 * rho
                u = u / 2
            if iteration % CHECK_INTERVAL == 0:
                solution[active] = x
                tolerance = GAP_TOLERANCE if iteration < MAX_ITERATIONS else FINAL_GAP_TOLERANCE
                objective = self._compute_objective(y, x)
                gap = objective - self._compute_lower_bound(y, dual, correction)
                unconverged = (gap > tolerance * objective)[:, 0]
                active, y, x, u, rho, shift = (
                    array[unconverged] for array in (active, y, x, u, rho, shift)
                )
        if len(active):
            raise SolveError(
                f"The convex problem did not converge in {MAX_ITERATIONS} iterations with a "
                f"weight of {self.weight:g}: try a larger weight."
            )
        return solution

    def _compute_objective(self, y: Array, x: Array) -> Array:
        residual = y - x @ self.rotated_matrix.T
        return _compute_row_norms(residual) + self.weight * _compute_row_norms(x)

    def _compute_lower_bound(self, y: Array, dual: Array, correction: Array) -> Array:
        """Return the dual objective at `dual`, scaled to be feasible. `correction` is A^T dual."""
        scale = np.maximum(
            _compute_row_norms(dual), _compute_row_norms(correction.clip(0)) / self.weight
        )
        return np.vecdot(y, dual)[:, None] / scale

    def _update_shift(self, residual: Array, shift: Array, rho: Array) -> Array:
        """Take Newton steps from `shift` on |residual / (eigenvalues + shift)| = 1 / rho."""
        squared_residual = residual**2
        for _ in range(3):
            inverse = 1 / (self.eigenvalues + shift)
            terms = squared_residual * inverse**2
            total = terms.sum(axis=1, keepdims=True)
            step = (rho * np.sqrt(total) - 1) * total / np.vecdot(terms, inverse)[:, None]
            shift = np.maximum(shift + step, shift / 10).clip(1e-14)
        return shift


def _compute_row_norms(rows: Array) -> Array:
    return np.sqrt(np.vecdot(rows, rows))[:, None]
