"""A fast direct solver for the homogeneous hydrogel, factorized once and used as a preconditioner.

The top and bottom edges are frictionless and the mesh's rows are uniform. In depth, the lateral
displacement is therefore a cosine series and the vertical displacement a sine series, and the
modes decouple. Each mode gives one banded system across the specimen.
"""

import numpy as np
from scipy.linalg import cho_solve_banded, cholesky_banded

from insonify_sims.problem import Array

DIAGONAL_COUNT = 4


class HydrogelSolver:
    """Solves a block-tridiagonal system whose block rows are rows of nodes.

    Args:
        diagonal_block: Stiffness matrix between a row of nodes and itself.
        coupling_block: Stiffness matrix between a row of nodes and the row below it.
        row_count: Number of cells from top to bottom.
    """

    def __init__(self, diagonal_block: Array, coupling_block: Array, row_count: int) -> None:
        angles = np.pi * np.arange(row_count + 1) / row_count
        phases = np.outer(np.arange(row_count + 1), angles)
        self.modes = np.sqrt(2 / row_count) * np.stack([np.cos(phases), np.sin(phases)])
        """[component, row of nodes, mode]."""
        self.modes[0, :, [0, -1]] /= np.sqrt(2)

        band = np.zeros((DIAGONAL_COUNT, row_count + 1, len(diagonal_block)))
        for offset in range(DIAGONAL_COUNT):
            diagonal = np.diagonal(diagonal_block, -offset)
            coupling = np.diagonal(coupling_block, -offset)
            # DOFs alternate between lateral and vertical, so odd offsets couple the components.
            if offset % 2:
                signs = (-1) ** np.arange(1, len(diagonal) + 1)
                values = 2 * np.outer(np.sin(angles), signs * coupling)
            else:
                values = diagonal + 2 * np.outer(np.cos(angles), coupling)
            band[offset, :, : len(diagonal)] = values
        # Springs remove the rigid motion of the first mode. Balanced forces do not load them.
        band[0, 0, :2] *= 2
        self.factor = cholesky_banded(band.reshape(DIAGONAL_COUNT, -1), lower=True)

    def solve(self, forces: Array, loaded_rows: slice, output_rows: slice) -> Array:
        """Return the displacement of `output_rows` under `forces` on `loaded_rows` of nodes.

        Forces and displacements are [row, column, component].
        """
        modal_forces = np.empty((self.modes.shape[2], *forces.shape[1:]))
        for component, modes in enumerate(self.modes):
            modal_forces[..., component] = modes[loaded_rows].T @ forces[..., component].copy()
        modal_displacement = cho_solve_banded(
            (self.factor, True), modal_forces.ravel(), overwrite_b=True, check_finite=False
        ).reshape(len(modal_forces), -1)
        # Half of each product is discarded, which is faster than separating the components.
        displacement, vertical = (modes[output_rows] @ modal_displacement for modes in self.modes)
        displacement[:, 1::2] = vertical[:, 1::2]
        return displacement.reshape(-1, *forces.shape[1:])
