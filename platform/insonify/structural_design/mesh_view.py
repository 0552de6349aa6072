"""Draw nodal fields on a 2-D mesh, or on a cutaway of a 3-D mesh."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import Collection, LineCollection
from matplotlib.figure import Figure
from matplotlib.tri import Triangulation
from numpy.typing import NDArray

from insonify.plotting.axes import create_figure
from insonify_sims.design.fe_model import FiniteElementModel
from insonify_sims.problem import Array

# Local node indices in a quadratic triangle.
SUBTRIANGLES = [[0, 5, 4], [1, 3, 5], [2, 4, 3], [3, 4, 5]]
EDGE_POLYLINES = [[1, 3, 2], [0, 4, 2], [0, 5, 1]]


class MeshView:
    """An orthographic view. Its methods take node coordinates, so it also draws moved meshes."""

    def __init__(self, model: FiniteElementModel, cut_mask: Array, view_axis: int = 1) -> None:
        """A 3-D mesh is cut normal to `view_axis`, at the median of the cells in `cut_mask`."""
        self._model = model
        mesh = model.mesh
        if mesh.dimension == 2:
            self._faces = mesh.cells
            self._face_cells = np.arange(len(mesh.cells))
            self._plane_axes = [0, 1]
            self.title_suffix = ""
            return
        centroids = mesh.nodes[mesh.cell_vertices].mean(axis=1)
        cut_position = np.median(centroids[cut_mask, view_axis])
        is_visible = centroids[:, view_axis] >= cut_position
        surface_facets = is_visible[:, None] & ~mesh.get_neighbor_values(is_visible)
        faces = mesh.get_entity_nodes(2)[surface_facets]
        back_to_front = np.argsort(-mesh.nodes[faces, view_axis].mean(axis=1))
        self._faces = faces[back_to_front]
        self._face_cells = np.nonzero(surface_facets)[0][back_to_front]
        self._plane_axes = [axis for axis in range(3) if axis != view_axis]
        self.title_suffix = f", cut at {'xyz'[view_axis]} = {cut_position:.2g} m"

    def create_subplots(
        self, row_count: int, column_count: int, panel_width: float
    ) -> tuple[Figure, NDArray[np.object_]]:
        """Return a figure and its axes, [row, column], shaped like the mesh without its PML."""
        mesh = self._model.mesh
        nodes = mesh.nodes[mesh.get_node_mask(~self._model.pml_mask)]
        width, height = np.ptp(nodes[:, self._plane_axes], axis=0)
        panel_height = 0.8 * panel_width * np.clip(height / width, 0.25, 1.2) + 0.7
        size = (column_count * panel_width, row_count * panel_height)
        figure = create_figure(size, layout="constrained")
        return figure, figure.subplots(row_count, column_count, squeeze=False)

    def draw_field(
        self, ax: Axes, nodes: Array, cell_mask: Array, values: Array, **style: Any
    ) -> Collection | None:
        """Draw nodal values on the masked cells. Return None if none of them is visible."""
        x_axis, y_axis = self._plane_axes
        ax.set(aspect="equal", xlabel=f"{'xyz'[x_axis]} (m)", ylabel=f"{'xyz'[y_axis]} (m)")
        ax.locator_params(nbins=5)
        triangles = self._select_faces(cell_mask)[:, SUBTRIANGLES].reshape(-1, 3)
        if not len(triangles):
            return None
        node_indices, triangles = np.unique(triangles, return_inverse=True)
        points = nodes[node_indices]
        triangulation = Triangulation(points[:, x_axis], points[:, y_axis], triangles)
        return ax.tripcolor(triangulation, values[node_indices], shading="gouraud", **style)

    def draw_background(self, ax: Axes, nodes: Array, cell_mask: Array) -> None:
        """Fill fluids in light blue and solids in gray."""
        solid_mask = self._model.solid_mask
        for medium_mask, colormap, value in (
            (~solid_mask, "Blues", 0.12),
            (solid_mask, "Greys", 0.35),
        ):
            values = np.full(len(nodes), value)
            self.draw_field(
                ax, nodes, cell_mask & medium_mask, values, cmap=colormap, vmin=0, vmax=1
            )

    def draw_outline(
        self, ax: Axes, nodes: Array, cell_mask: Array, color: str, **style: Any
    ) -> None:
        edges = self._select_faces(cell_mask)[:, EDGE_POLYLINES].reshape(-1, 3)
        midpoints = edges[:, 1]
        is_boundary = np.bincount(midpoints, minlength=len(nodes))[midpoints] == 1
        lines = nodes[edges[is_boundary]][..., self._plane_axes]
        ax.add_collection(LineCollection(list(lines), colors=color, linewidths=1, **style))

    def _select_faces(self, cell_mask: Array) -> Array:
        return self._faces[cell_mask[self._face_cells]]
