"""A reduced-basis frequency sweep with residual control."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array, sparray, spmatrix
from scipy.sparse.linalg import splu

from insonify_sims.problem import Array, SolveError

type SparseMatrix = sparray | spmatrix


class Sweep(NamedTuple):
    """The result of `sweep`."""

    solutions: Array
    """Complex solutions u, [unknown, frequency]."""
    residuals: Array
    """Relative residual |b - (K - k^2 M) u| / |b| of the full system, [frequency]."""
    factorisations: int
    """Number of sparse LU factorizations that were computed."""


def sweep(
    stiffness: SparseMatrix, mass: SparseMatrix, wavenumbers: Array, loads: Array, tolerance: float
) -> Sweep:
    """Solve (K - k^2 M) u = b for many wavenumbers k with few factorizations.

    Each iteration solves the full system at the wavenumber with the largest residual, starting
    with the highest, and adds the solution to a basis. The remaining wavenumbers are solved by
    Galerkin projection onto that basis. The worst case is one factorization per wavenumber.

    Args:
        stiffness: The sparse matrix K, [unknown, unknown], real or complex.
        mass: The sparse matrix M, with the shape of K.
        wavenumbers: The values of k in any order, [frequency], in the units of sqrt(K / M).
        loads: The right-hand sides b, [unknown, frequency]. A zero column has a zero solution.
        tolerance: Upper bound on the relative residual at every wavenumber.

    Returns:
        The solutions, their relative residuals and the number of factorizations.

    Raises:
        SolveError: If a full solve does not reach `tolerance`, as for a nearly singular system.
    """
    stiffness = csc_array(stiffness)
    mass = csc_array(mass)
    k_squared = np.asarray(wavenumbers) ** 2
    load_norms = np.maximum(np.linalg.norm(loads, axis=0), np.finfo(float).tiny)
    unit_loads = np.ascontiguousarray((loads / load_norms).T)
    basis = _ReducedBasis(stiffness, mass, unit_loads)
    coefficients = np.zeros((len(k_squared), len(k_squared)), complex)
    residuals = np.linalg.norm(unit_loads, axis=1)
    unsolved = np.flatnonzero(residuals > tolerance)
    index = int(k_squared.argmax())
    while len(unsolved):
        if index not in unsolved:
            index = int(residuals.argmax())
        basis.append(_solve_full_system(stiffness - k_squared[index] * mass, unit_loads[index]))
        coefficients[unsolved, : basis.size], residuals[unsolved] = basis.solve(
            unsolved, k_squared[unsolved]
        )
        if not residuals[index] <= tolerance:
            raise SolveError(
                f"The system at wavenumber {wavenumbers[index]:g} is too near singular: its "
                f"residual is {residuals[index]:.3g}, and tolerance is {tolerance:g}."
            )
        unsolved = np.flatnonzero(residuals > tolerance)
    solutions = coefficients[:, : basis.size] @ basis.vectors[: basis.size]
    return Sweep(solutions.T * load_norms, residuals, basis.size)


def _solve_full_system(matrix: SparseMatrix, load: Array) -> Array:
    # Diagonal pivoting preserves the ordering for a symmetric sparsity pattern.
    options = {"SymmetricMode": True}
    return splu(matrix, "MMD_AT_PLUS_A", 0.01, relax=1, panel_size=1, options=options).solve(load)


class _ReducedBasis:
    """An orthonormal basis, and K, M and the loads projected onto it. Vectors are rows."""

    def __init__(self, stiffness: SparseMatrix, mass: SparseMatrix, loads: Array) -> None:
        self.matrices = stiffness, mass
        self.loads = loads
        self.size = 0
        frequency_count, dof_count = loads.shape
        self.vectors = np.empty((frequency_count, dof_count), complex)
        self.products = np.empty((frequency_count, 2, dof_count), complex)
        """K v and M v for each basis vector v."""
        self.reduced_matrices = np.empty((2, frequency_count, frequency_count), complex)
        self.reduced_loads = np.empty((frequency_count, frequency_count), complex)

    def append(self, vector: Array) -> None:
        """Orthonormalize `vector` by two Gram-Schmidt passes, and extend the projections."""
        index = self.size
        previous = self.vectors[:index]
        for _ in range(2):
            vector = vector - (previous @ vector.conj()).conj() @ previous
        vector = vector / np.linalg.norm(vector)
        self.vectors[index] = vector
        self.size += 1
        self.reduced_loads[:, index] = self.loads @ vector.conj()
        for matrix_index, matrix in enumerate(self.matrices):
            product = matrix @ vector
            self.products[index, matrix_index] = product
            reduced = self.reduced_matrices[matrix_index]
            reduced[:index, index] = (previous @ product.conj()).conj()
            reduced[index, : self.size] = self.products[: self.size, matrix_index] @ vector.conj()

    def solve(self, indices: Array, k_squared: Array) -> tuple[Array, Array]:
        """Return the basis coefficients and the full residual norms for the loads `indices`."""
        stiffness, mass = self.reduced_matrices[:, : self.size, : self.size]
        systems = stiffness - k_squared[:, None, None] * mass
        reduced_loads = self.reduced_loads[indices, : self.size, None]
        coefficients = np.linalg.solve(systems, reduced_loads)[..., 0]
        product_weights = np.stack([coefficients, -k_squared[:, None] * coefficients], axis=2)
        products = self.products[: self.size].reshape(2 * self.size, -1)
        residuals = product_weights.reshape(len(indices), -1) @ products
        residuals -= self.loads[indices]
        return coefficients, np.sqrt(np.vecdot(residuals, residuals).real)
