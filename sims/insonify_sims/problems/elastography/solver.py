"""Compression of a specimen with any modulus image, on bilinear cells aligned with the pixels."""

import threading

import numpy as np
from dolfinx import fem
from scipy.linalg import cho_solve_banded

from insonify_sims.fem.banded import BandedMatrix, RectangleMesh, interpolate_to_pixels
from insonify_sims.fem.elasticity import build_stiffness_form, compute_friction
from insonify_sims.problem import Array
from insonify_sims.problems.elastography.settings import Settings


class Solver:
    """Reuses the mesh, the compiled form and the banded layout across solves."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.lock = threading.Lock()
        cell_counts = settings.refinement * np.array([settings.columns, settings.rows])
        mesh = RectangleMesh(np.array([settings.width, settings.height]), cell_counts)
        self.nodes = mesh.nodes
        self.modulus = fem.Function(mesh.cell_space)
        self.cell_to_pixel = tuple(index // settings.refinement for index in mesh.cell_indices)
        self.edge_weights = np.convolve(np.ones(cell_counts[0]), [0.5, 0.5]) / cell_counts[0]
        """Trapezoidal weights of the nodes of a horizontal edge, which sum to 1."""

        self.top_lateral_dofs = 2 * self.nodes[0]
        self.top_axial_dofs = self.top_lateral_dofs + 1
        self.bottom_lateral_dofs = 2 * self.nodes[-1]
        fixed_dofs = self.bottom_lateral_dofs + 1
        if settings.loading == "plate":
            fixed_dofs = np.append(fixed_dofs, self.top_axial_dofs)
        dofs = mesh.order_dofs()
        self.free_dofs = dofs[~np.isin(dofs, fixed_dofs)]
        form = build_stiffness_form(mesh.space, self.modulus, settings.poisson, settings.plane)
        self.matrix = BandedMatrix(form, self.free_dofs)

    def compute_displacement(self, modulus: Array, top_slip: float, bottom_slip: float) -> Array:
        """Solve for two unit loads, given the modulus [rows, columns] relative to the background.

        The uniform load lowers the top edge by 1 on average. The tilt load lowers its right end,
        with zero mean displacement.

        Returns:
            Displacements at the pixel centers, [uniform or tilt, lateral or axial, row, column].
        """
        u = self._solve_system(modulus, self._compute_springs(top_slip, bottom_slip))
        mean_compression = -self.edge_weights @ u[self.top_axial_dofs]
        uniform_response = u[:, 0] / mean_compression[0]
        tilt_response = (u[:, 1] - mean_compression[1] * uniform_response) / mean_compression[0]
        responses = np.stack([uniform_response, tilt_response])
        nodal_values = responses[:, np.stack([2 * self.nodes, 2 * self.nodes + 1])]
        return interpolate_to_pixels(nodal_values, self.settings.refinement)

    def _compute_springs(self, top_slip: float, bottom_slip: float) -> Array:
        """Return the friction spring stiffness of every DOF."""
        springs = np.zeros(2 * self.nodes.size)
        edges = (self.top_lateral_dofs, top_slip), (self.bottom_lateral_dofs, bottom_slip)
        for dofs, slip in edges:
            springs[dofs] = compute_friction(slip) * self.edge_weights
        return springs

    def _solve_system(self, modulus: Array, springs: Array) -> Array:
        """Return displacements [DOF, load] for a constant and a linear load on the top edge."""
        u, load = np.zeros((2, 2 * self.nodes.size, 2))
        load_profiles = np.linspace((1, -1), (1, 1), len(self.top_axial_dofs))
        with self.lock:
            self.modulus.x.array[:] = modulus[self.cell_to_pixel]
            self.matrix.assemble()
            if self.settings.loading == "plate":
                u[self.top_axial_dofs] = -load_profiles
                load = -(self.matrix.sparse @ u)
            else:
                load[self.top_axial_dofs] = -self.edge_weights[:, None] * load_profiles
            factor = self.matrix.factorize(springs)
        u[self.free_dofs] = cho_solve_banded(
            (factor, True), load[self.free_dofs], check_finite=False
        )
        return u
