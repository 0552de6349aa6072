"""The fixed mesh of the reference square, and point evaluation on it."""

import basix
import basix.ufl
import numpy as np
import ufl
from dolfinx import fem
from dolfinx.mesh import create_mesh
from mpi4py import MPI

from insonify_sims.problem import Array
from insonify_sims.problems.inclusion.mesh_mapping import BOUNDARY_RING


class ReferenceMesh:
    """Isoparametric triangles whose diagonals point outward, along the kinks of `MeshMapping`."""

    def __init__(self, refinement: int, degree: int, comm: MPI.Intracomm) -> None:
        self.comm = comm
        self.refinement = refinement
        self.half_side = BOUNDARY_RING * refinement
        """Number of cells from the center to the boundary."""
        self.element = basix.ufl.element(
            "Lagrange", "triangle", degree, basix.LagrangeVariant.equispaced, shape=(2,)
        )
        cells, nodes = self._build_triangles(degree)
        if comm.rank > 0:
            cells, nodes = cells[:0], nodes[:0]
        self.mesh = create_mesh(comm, cells, ufl.Mesh(self.element), nodes)
        self.nodes = self.mesh.geometry.x[:, :2].T.copy()
        """Reference coordinates [x or y, node]; `move_nodes` does not change them."""

        vertices = self.nodes.T[self.mesh.geometry.dofmaps[0][:, :3]]
        self.centroids = vertices.mean(axis=1).T
        self._origins = vertices[:, 0]
        self._inverse_jacobians = np.linalg.inv(vertices[:, 1:] - vertices[:, :1])
        owned_count = self.mesh.topology.index_map(2).size_local
        owned_triangles = self._locate_triangles(self.centroids)[:owned_count]
        self._triangle_to_cell = np.full(8 * self.half_side**2, -1)
        """The local cell index of each triangle, or -1 if another rank owns it."""
        self._triangle_to_cell[owned_triangles] = np.arange(owned_count)

    def move_nodes(self, positions: Array) -> None:
        self.mesh.geometry.x[:, :2] = positions.T

    def evaluate_field(self, space: fem.FunctionSpace, nodal_values: Array, points: Array) -> Array:
        """Evaluate a scalar field at reference coordinates [x or y, point], on every rank."""
        cells = self._triangle_to_cell[self._locate_triangles(points)]
        cell_coordinates = np.einsum(
            "pi,pij->pj", points.T - self._origins[cells], self._inverse_jacobians[cells]
        )
        basis = self.element.basix_element.tabulate(0, cell_coordinates)[0, :, :, 0]
        values = np.einsum("pn,pn->p", basis, nodal_values[space.dofmap.list[cells]])
        if self.comm.size == 1:
            return values
        # Exactly one rank owns the cell of each point.
        return self.comm.allreduce(np.where(cells >= 0, values, 0))

    def _locate_triangles(self, points: Array) -> Array:
        """Return each point's global triangle index, from its square and side of the diagonal."""
        side = 2 * self.half_side
        scaled = points * self.refinement
        column, row = np.clip(np.floor(scaled).astype(int) + self.half_side, 0, side - 1)
        x_fraction, y_fraction = np.abs(scaled) % 1
        return 2 * (row * side + column) + (y_fraction > x_fraction)

    def _build_triangles(self, degree: int) -> tuple[Array, Array]:
        """Return the cells and the node positions: one quadrant, reflected into all four."""
        squares = np.indices((self.half_side, self.half_side)).reshape(2, -1).T
        unit_triangles = np.array([[[0, 0], [1, 0], [1, 1]], [[0, 0], [0, 1], [1, 1]]])
        reflections = np.array([[1, 1], [-1, 1], [1, -1], [-1, -1]])
        quadrant = (squares[:, None, None] + unit_triangles).reshape(-1, 3, 2)
        vertices = (reflections[:, None, None] * quadrant).reshape(-1, 3, 2)
        edge_vectors = vertices[:, 1:] - vertices[:, :1]
        points = vertices[:, :1] + self.element.basix_element.points @ edge_vectors
        grid_points = np.rint(points * degree).reshape(-1, 2)
        nodes, cells = np.unique(grid_points, axis=0, return_inverse=True)
        return cells.reshape(len(vertices), -1), nodes / (degree * self.refinement)
