"""Triangulate a polygon with holes, using gmsh."""

from collections.abc import Sequence

import gmsh
import numpy as np

from insonify_sims.fem.gmsh_session import open_gmsh_model
from insonify_sims.problem import Array


def triangulate_polygons(polygons: Sequence[Array]) -> tuple[Array, Array]:
    """Mesh the region inside the first polygon and outside the others.

    Polygon edges are not subdivided, and their lengths determine the cell sizes.

    Returns:
        The vertices as x + i y, starting with those of `polygons` in order, and the vertex
        indices of the triangles [triangle, 3].
    """
    with open_gmsh_model():
        geo = gmsh.model.geo
        curve_loops = []
        for polygon in polygons:
            points = [geo.addPoint(vertex.real, vertex.imag, 0) for vertex in polygon]
            lines = [geo.addLine(*ends) for ends in zip(points, np.roll(points, -1), strict=True)]
            for line in lines:
                geo.mesh.setTransfiniteCurve(line, 2)
            curve_loops.append(geo.addCurveLoop(lines))
        geo.addPlaneSurface(curve_loops)
        geo.synchronize()
        gmsh.model.mesh.generate(2)
        node_tags, coordinates, _ = gmsh.model.mesh.getNodes()
        triangle_node_tags = gmsh.model.mesh.getElementsByType(2)[1]
    order = np.argsort(node_tags)
    vertices = (coordinates.reshape(-1, 3) @ [1, 1j, 0])[order]
    return vertices, np.searchsorted(node_tags[order], triangle_node_tags).reshape(-1, 3)
