"""A rectangle of bilinear cells, whose stiffness matrix is banded."""

from dataclasses import dataclass

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.linalg import cholesky_banded
from scipy.sparse import tril

from insonify_sims.fem.sparsity import number_entries
from insonify_sims.finite_elements import compile_form
from insonify_sims.problem import Array


class RectangleMesh:
    """A displacement space on a tensor grid. Node n has the horizontal degree of freedom (DOF) 2 n
    and the vertical DOF 2 n + 1.

    Args:
        size: The width and the height.
        cell_counts: The numbers of columns and of rows.
    """

    def __init__(self, size: Array, cell_counts: Array) -> None:
        self.domain = mesh.create_rectangle(
            MPI.COMM_SELF, [(0, 0), size], cell_counts, mesh.CellType.quadrilateral
        )
        self.space = fem.functionspace(self.domain, ("Lagrange", 1, (2,)))
        self.cell_space = fem.functionspace(self.domain, ("DG", 0))
        cell_centers = self.cell_space.tabulate_dof_coordinates()[:, :2] / size
        column, row_from_bottom = (cell_centers * cell_counts).astype(int).T
        self.cell_indices = cell_counts[1] - 1 - row_from_bottom, column
        """The row and the column of each DOF of `cell_space`, with row 0 at the top."""
        node_positions = self.space.tabulate_dof_coordinates()[:, :2] / size
        column, row_from_bottom = np.rint(node_positions * cell_counts).astype(int).T
        self.nodes = np.zeros(cell_counts[::-1] + 1, int)
        """Node indices [row, column], with row 0 at the top."""
        self.nodes[cell_counts[1] - row_from_bottom, column] = np.arange(len(column))

    def order_dofs(self) -> Array:
        """Return all DOFs, numbered along the shorter side for a narrow band."""
        row_count, column_count = self.nodes.shape
        ordered_nodes = self.nodes if column_count <= row_count else self.nodes.T
        return (2 * ordered_nodes[..., None] + [0, 1]).ravel()


@dataclass
class BandedMatrix:
    """The matrix of a symmetric form, which is reassembled when its coefficients change."""

    form: ufl.Form
    free_dofs: Array

    def __post_init__(self) -> None:
        self._compiled_form = compile_form(self.form)
        self._matrix = fem.assemble_matrix(self._compiled_form)
        self.sparse = self._matrix.to_scipy()
        """On all DOFs. It shares its data with the assembled matrix."""
        lower = tril(number_entries(self._matrix)[self.free_dofs][:, self.free_dofs])
        self._entry_indices = lower.data.astype(int) - 1
        self._band_indices = lower.row - lower.col, lower.col

    def assemble(self) -> None:
        self._matrix.data[:] = 0
        fem.assemble_matrix(self._matrix, self._compiled_form)

    def factorize(self, springs: Array) -> Array:
        """Return the lower banded Cholesky factor, with `springs` [DOF] added to the diagonal."""
        band = np.zeros((1 + self._band_indices[0].max(), len(self.free_dofs)), order="F")
        band[self._band_indices] = self._matrix.data[self._entry_indices]
        band[0] += springs[self.free_dofs]
        return cholesky_banded(band, overwrite_ab=True, lower=True, check_finite=False)


def interpolate_to_pixels(nodal_values: Array, cells_per_pixel: int) -> Array:
    """Evaluate [..., row, column] at pixel centers: a node, or else the mean of four."""
    step = cells_per_pixel
    starts = step // 2, (step + 1) // 2
    row_slices, column_slices = (
        [slice(start, start + length - 1, step) for start in starts]
        for length in nodal_values.shape[-2:]
    )
    neighbors = [
        nodal_values[..., rows, columns] for rows in row_slices for columns in column_slices
    ]
    return np.mean(neighbors, axis=0)
