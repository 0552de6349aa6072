"""How a modulus image changes the displacement of a homogeneous 3-D body, in the image's plane.

The plane is a sheet, which the rest of the body loads as it would a homogeneous one:
K(modulus) u = K(1) u0. Beside the sheet, the body is layered, with the image's median modulus at
each depth. It resists the sheet's deviation from its own displacement and thickness. The mesh
continues beyond the image's sides and bottom, in growing cells.
"""

import threading
from collections.abc import Callable

import numpy as np
import ufl
from dolfinx import fem
from scipy.linalg import cho_solve_banded
from scipy.sparse import csr_matrix

from insonify_sims.fem.banded import BandedMatrix, RectangleMesh
from insonify_sims.fem.elasticity import build_stiffness_form, compute_friction
from insonify_sims.problem import Array
from insonify_sims.problems.elastography.probe_grid import ProbeGrid

RIGID_SPRING = 1e7
"""Relative to the background's modulus."""

type LoadSolver = Callable[[Array], Array]


class ProbeSolver:
    """Reuses the mesh, the compiled form and the banded layout across solves."""

    def __init__(self, grid: ProbeGrid) -> None:
        self.grid = grid
        self.lock = threading.Lock()
        cell_counts = np.array([len(grid.x), len(grid.z)]) - 1
        self.mesh = RectangleMesh(cell_counts.astype(float), cell_counts)
        points = self.mesh.domain.geometry.x
        column, row_from_bottom = np.rint(points[:, :2]).astype(int).T
        points[:, 0], points[:, 1] = grid.x[column], -grid.z[::-1][row_from_bottom]
        self.dofs = np.stack([2 * self.mesh.nodes, 2 * self.mesh.nodes + 1])
        """[rightward or upward, row, column]."""

        space = self.mesh.space
        self.modulus = fem.Function(self.mesh.cell_space)
        self.bulk_modulus = fem.Function(self.mesh.cell_space)
        dilation = ufl.div(ufl.TrialFunction(space)) * ufl.div(ufl.TestFunction(space))
        form = build_stiffness_form(space, self.modulus, grid.settings.poisson, "stress")
        form += self.bulk_modulus * dilation * ufl.dx(degree=0)
        self.matrix = BandedMatrix(form, self.mesh.order_dofs())
        self.uniform_sheet = self._assemble(1.0, 0.0).copy()
        self.uniform_dilation = self._assemble(0.0, 1.0).copy()

    def factorize(
        self, modulus: Array, layers: Array, confinement: float, screening: float, slip: float
    ) -> LoadSolver:
        """Return the solver for the `modulus` [row, column] of the cells, amid `layers` [row, 1].

        The layers resist a change of the sheet's thickness with `confinement` times their modulus.
        They resist its displacement by shear over the distance 1 / `screening`.

        The solver maps homogeneous displacements [load, rightward or upward, row, column] to the
        specimen's. Both are relative to the probe, which keeps its force and its moment.
        """
        grid = self.grid
        lateral_dofs, axial_dofs = self.dofs[:, 0, grid.contact_mask]
        node_layers = np.sqrt(np.vstack([layers[:1], layers]) * np.vstack([layers, layers[-1:]]))
        foundation, springs = np.zeros((2, self.dofs.size))
        foundation[self.dofs] = screening**2 * node_layers / 3 * grid.node_areas
        springs[axial_dofs] = springs[self.dofs[:, -1]] = RIGID_SPRING
        springs[lateral_dofs] = compute_friction(slip) / len(lateral_dofs)
        cells = self.mesh.cell_indices
        with self.lock:
            matrix = self._assemble(modulus[cells], confinement * layers[cells[0], 0]).copy()
            factor = self.matrix.factorize(springs + foundation)
        order = self.matrix.free_dofs

        def solve_system(loads: Array) -> Array:
            u = np.empty_like(loads)
            u[order] = cho_solve_banded((factor, True), loads[order], check_finite=False)
            return u

        # The probe moves up, or turns counterclockwise.
        motions = np.zeros((self.dofs.size, 2))
        motions[self.dofs[1], 0] = 1
        motions[self.dofs[0], 1] = grid.z[:, None]
        motions[self.dofs[1], 1] = grid.x
        contact_loads = np.zeros_like(motions)
        contact_loads[axial_dofs] = RIGID_SPRING * motions[axial_dofs]
        responses = solve_system(contact_loads) - motions
        balance = -np.linalg.inv(contact_loads.T @ responses)

        def solve_loads(homogeneous: Array) -> Array:
            # In the layered body, the stress is that of the homogeneous one.
            rightward, upward = homogeneous.swapaxes(0, 1)
            increments = np.concatenate([upward[:, :1], np.diff(upward, axis=1) / layers], axis=1)
            layered = np.stack([rightward / node_layers, increments.cumsum(axis=1)], axis=1)
            u0, u1 = np.zeros((2, self.dofs.size, len(homogeneous)))
            u0[self.dofs], u1[self.dofs] = np.moveaxis(np.stack([homogeneous, layered]), 1, -1)
            forces = self.uniform_sheet @ u0 + confinement * (self.uniform_dilation @ u0)
            changes = solve_system(forces - matrix @ u1)
            changes += responses @ (balance @ (contact_loads.T @ changes))
            return np.moveaxis((u1 + changes)[self.dofs], -1, 0)

        return solve_loads

    def _assemble(self, modulus: Array | float, bulk_modulus: Array | float) -> csr_matrix:
        self.modulus.x.array[:] = modulus
        self.bulk_modulus.x.array[:] = bulk_modulus
        self.matrix.assemble()
        return self.matrix.sparse
