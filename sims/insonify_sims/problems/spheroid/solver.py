"""Compression of a square hydrogel specimen with any modulus image in a central window.

The mesh is fixed: square bilinear cells in the window, and geometrically wider cells on both
sides. A solve assembles only the cells whose modulus differs from the hydrogel's, and runs
conjugate gradients on their rows of nodes, preconditioned by the exact homogeneous solver.
"""

import math
import threading

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.interpolate import make_interp_spline
from scipy.sparse import csr_array

from insonify_sims.fem.elasticity import build_stiffness_form
from insonify_sims.finite_elements import compile_unbound_form
from insonify_sims.problem import Array, SolveError
from insonify_sims.problems.spheroid.hydrogel import HydrogelSolver
from insonify_sims.problems.spheroid.settings import Settings

CELL_GROWTH_FACTOR = 1.3
SAMPLES_PER_CELL = 4
"""Modulus samples along each side of a cell."""
MEAN_EXPONENT = -0.7
"""A cell's modulus is the power mean of its samples. At an interface, one shear mode sees the
arithmetic mean and the other the harmonic mean. A bilinear cell cannot represent the kink, so the
best exponent is below their midpoint."""
TOLERANCE = 1e-2
"""Energy norm of the error, relative to that of the spheroid's whole perturbation."""
MAX_ITERATIONS = 2000
SUBDOMAIN_ID = 1


class Solver:
    """Reuses the mesh, the compiled form and the hydrogel's factorization across solves."""

    def __init__(self, settings: Settings) -> None:
        self.lock = threading.Lock()
        row_count = 2 * round(settings.specimen / settings.cell / 2)
        cell_size = settings.specimen / row_count
        window_cell_count = 2 * math.ceil(settings.window / cell_size / 2 - 1e-9)
        self.window_cell_count = window_cell_count
        self.first_window_row = (row_count - window_cell_count) // 2
        self.node_x = _compute_node_x(cell_size, window_cell_count, settings.specimen)
        self.node_y = (row_count / 2 - np.arange(row_count + 1)) * cell_size
        sample_offsets = (np.arange(SAMPLES_PER_CELL * window_cell_count) + 0.5) / SAMPLES_PER_CELL
        self.sample_points = (sample_offsets - window_cell_count / 2) * cell_size
        """Coordinates at which the modulus is sampled, along either axis."""

        # Rows above and below the window have the same hydrogel stiffness, and need no mesh.
        column_count = len(self.node_x) - 1
        shape = column_count, window_cell_count
        self.domain = mesh.create_rectangle(
            MPI.COMM_SELF, [(0, 0), shape], shape, mesh.CellType.quadrilateral
        )
        self.space = fem.functionspace(self.domain, ("Lagrange", 1, (2,)))
        self.excess_modulus = fem.Function(fem.functionspace(self.domain, ("DG", 0)))
        """E / hydrogel - 1 in each cell."""
        self.dofs = 2 * _build_dof_grid(self.space)[..., None] + [0, 1]
        cells = _build_dof_grid(self.excess_modulus.function_space)
        first_window_column = (column_count - window_cell_count) // 2
        self.window_cells = cells[:, first_window_column : first_window_column + window_cell_count]
        coordinates = self.domain.geometry.x
        coordinates[:, 0] = self.node_x[np.rint(coordinates[:, 0]).astype(int)]
        coordinates[:, 1] *= cell_size

        form = build_stiffness_form(
            self.space, self.excess_modulus, settings.poisson, "strain", ufl.dx(SUBDOMAIN_ID)
        )
        self.compiled_form = compile_unbound_form(form, np.float64)
        self.constants = form.constants()
        self.excess_modulus.x.array[:] = 1
        self.matrix = fem.assemble_matrix(self._bind_form(cells))
        interior_block_row = self._extract_stiffness(slice(1, 3)).toarray()[: 2 * len(self.node_x)]
        diagonal_block, coupling_block = np.hsplit(interior_block_row, 2)
        self.hydrogel_solver = HydrogelSolver(diagonal_block, coupling_block, row_count)
        lateral = settings.poisson / (1 - settings.poisson) * self.node_x
        about_center = np.stack(np.meshgrid(lateral, -self.node_y), axis=-1) / settings.specimen
        self.uniform_displacement = about_center - (0, 0.5)
        """[row, column, component] of the homogeneous specimen under unit compression."""

    def compute_displacement(self, log_modulus: Array, x: Array, y: Array) -> Array:
        """Return the upward displacement under unit compression on the grid of `x`, `y`, as [y, x].

        `log_modulus` is log10(E / hydrogel) at `sample_points`, with row 0 at the top.
        """
        first, last = np.searchsorted(-self.node_y, [-y.max(), -y.min()])
        output_rows = slice(first - 1, last + 1)
        u = self.uniform_displacement[output_rows]
        side = self.window_cell_count
        samples = log_modulus.reshape(side, SAMPLES_PER_CELL, side, SAMPLES_PER_CELL)
        # The Boolean product is `any` over the last axis.
        perturbed_mask = (samples != 0).any(axis=1) @ np.ones(SAMPLES_PER_CELL, bool)
        if perturbed_mask.any():
            u = u + self._compute_perturbation(samples, perturbed_mask, output_rows)
        vertical = make_interp_spline(-self.node_y[output_rows], u[..., 1], k=1)(-y)
        return make_interp_spline(self.node_x, vertical, k=1, axis=1)(x)

    def _compute_perturbation(
        self, samples: Array, perturbed_mask: Array, output_rows: slice
    ) -> Array:
        """Return the displacement that the cells in `perturbed_mask` add in `output_rows`."""
        top, bottom = np.flatnonzero(perturbed_mask.any(axis=1))[[0, -1]]
        cell_samples = samples.swapaxes(1, 2)[perturbed_mask]
        mean_powers = np.exp(MEAN_EXPONENT * math.log(10) * cell_samples).mean(axis=(1, 2))
        cells = self.window_cells[perturbed_mask]
        with self.lock:
            self.excess_modulus.x.array[cells] = mean_powers ** (1 / MEAN_EXPONENT) - 1
            self.matrix.data[:] = 0
            fem.assemble_matrix(self.matrix, self._bind_form(cells))
            excess_stiffness = self._extract_stiffness(slice(top, bottom + 2))
        loaded_rows = slice(self.first_window_row + top, self.first_window_row + bottom + 2)
        forces = self._solve_equivalent_forces(excess_stiffness, loaded_rows)
        return self.hydrogel_solver.solve(forces, loaded_rows, output_rows)

    def _bind_form(self, cells: Array) -> fem.Form:
        """Return the stiffness form, integrated over `cells` only."""
        sorted_cells = np.sort(cells, axis=None).astype(np.int32)
        return fem.create_form(
            self.compiled_form,
            [self.space, self.space],
            self.domain,
            {fem.IntegralType.cell: [(SUBDOMAIN_ID, sorted_cells)]},
            {self.excess_modulus: self.excess_modulus},
            {constant: constant for constant in self.constants},
        )

    def _extract_stiffness(self, rows: slice) -> csr_array:
        """Return the last assembled matrix, restricted to these rows of the mesh's nodes."""
        matrix = self.matrix.to_scipy().copy()
        matrix.eliminate_zeros()
        dofs = self.dofs[rows].ravel()
        return csr_array(matrix)[dofs][:, dofs]

    def _solve_equivalent_forces(self, excess_stiffness: csr_array, rows: slice) -> Array:
        """Return the forces on the homogeneous hydrogel that reproduce the spheroid's effect.

        This is preconditioned conjugate gradients. The product of the hydrogel's stiffness with
        the search direction is never formed: it obeys the same recurrence as the direction.
        """
        uniform = self.uniform_displacement[rows]
        residual = -(excess_stiffness @ uniform.ravel())
        forces, direction, direction_force = np.zeros((3, len(residual)))
        initial_energy = None
        previous_energy = math.inf
        for _ in range(MAX_ITERATIONS):
            preconditioned = self.hydrogel_solver.solve(residual.reshape(uniform.shape), rows, rows)
            energy = residual @ preconditioned.ravel()
            if initial_energy is None:
                initial_energy = energy
            if energy <= TOLERANCE**2 * initial_energy:
                return forces.reshape(uniform.shape)
            beta = energy / previous_energy
            direction = preconditioned.ravel() + beta * direction
            direction_force = residual + beta * direction_force
            product = direction_force + excess_stiffness @ direction
            alpha = energy / (direction @ product)
            forces += alpha * direction_force
            residual = residual - alpha * product
            previous_energy = energy
        raise SolveError(
            f"Conjugate gradients did not converge in {MAX_ITERATIONS} iterations: reduce the "
            "contrast between the moduli."
        )


def _compute_node_x(cell_size: float, window_cell_count: int, specimen_size: float) -> Array:
    """Return the horizontal node coordinates, relative to the specimen's center."""
    half_window = cell_size * window_cell_count / 2
    growth = CELL_GROWTH_FACTOR ** min(1, 128 / window_cell_count)
    padding = specimen_size / 2 - half_window
    layer_count = math.ceil(math.log(1 + padding / cell_size * (1 - 1 / growth), growth))
    cumulative_widths = np.cumsum(growth ** np.arange(layer_count))
    outer = half_window + padding * cumulative_widths / cumulative_widths[-1]
    inner = np.linspace(-half_window, half_window, window_cell_count + 1)
    return np.concatenate([-outer[::-1], inner, outer])


def _build_dof_grid(space: fem.FunctionSpace) -> Array:
    """Return the DOF indices on a mesh of unit squares as [row, column], with row 0 at the top."""
    column, row_from_bottom = np.floor(space.tabulate_dof_coordinates()[:, :2] + 0.25).astype(int).T
    grid = np.zeros((row_from_bottom.max() + 1, column.max() + 1), int)
    grid[row_from_bottom.max() - row_from_bottom, column] = np.arange(len(column))
    return grid
