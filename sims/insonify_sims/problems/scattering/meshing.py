"""A mesh of quadratic triangles close around the scatterers, with a perfectly matched layer (PML).

The PML continues the normal coordinate into the complex plane, where outgoing waves decay. The
continuation does not depend on the frequency, so the system has the form K - k^2 M.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from insonify_sims.fem.triangulation import triangulate_polygons
from insonify_sims.problem import Array, SolveError
from insonify_sims.problems.scattering.boundary import Loop, discretize_boundary
from insonify_sims.problems.scattering.ellipse import DIRECTIONS, Ellipse

CELLS_PER_WAVELENGTH = 1.7
PML_MARGIN = 0.6
"""Distance between the scatterers and the PML, in cells."""
MAX_INTERFACE_TURNING_ANGLE = 0.5
PML_FIRST_DEPTH = 2.0
"""Imaginary depth of the PML's first ring of cells, in radians at the highest frequency."""
PML_GROWTH_FACTOR = 4.0
PML_TOTAL_DEPTH = 3.5
"""Imaginary depth of the whole PML, in radians at the lowest frequency."""
PML_REAL_RATIO = 0.6
"""Ratio of real to imaginary depth. The real part damps evanescent waves."""
BOUNDARY_REFINEMENT_FACTORS = (1, 1.25, 1.6, 2, 2.5, 3.2)
"""Tried in order until no cell is inverted, which can happen at a cusp."""
MIN_JACOBIAN_RATIO = 0.05


class Mesh(NamedTuple):
    nodes: Array
    """Positions as x + i y: the vertices, followed by the edge midpoints."""
    cells: Array
    """Node indices [cell, 6]: three vertices, then the midpoint of the edge opposite each."""
    stretch: Array
    """Imaginary part of each vertex's coordinates, as a vector x + i y. Zero outside the PML."""


def build_mesh(
    ellipses: Sequence[Ellipse], sensors: Array, wavenumbers: Array, refinement: float
) -> Mesh:
    """Mesh the fluid between the ellipses and the PML, and the PML."""
    cell_size = _choose_cell_size(ellipses, wavenumbers)
    interface, normals = _build_pml_interface(
        ellipses, PML_MARGIN * cell_size, cell_size / refinement
    )
    stretch = np.outer(_compute_pml_depths(wavenumbers, cell_size, refinement), normals)

    for factor in BOUNDARY_REFINEMENT_FACTORS:
        loops = discretize_boundary(ellipses, sensors, cell_size, refinement * factor)
        polygons = [interface, *(loop.vertices for loop in loops)]
        fluid_vertices, fluid_triangles = triangulate_polygons(polygons)
        vertices = np.append(fluid_vertices, interface + PML_REAL_RATIO * stretch)
        pml_rings = len(fluid_vertices) + np.arange(stretch.size).reshape(stretch.shape)
        pml_triangles = _triangulate_rings(np.vstack([np.arange(len(interface)), pml_rings]))
        triangles = np.vstack([fluid_triangles, pml_triangles])
        nodes, cells = _add_edge_midpoints(vertices, triangles, loops, len(interface))
        if _has_positive_jacobians(nodes[cells]):
            return Mesh(nodes, cells, np.append(np.zeros(len(fluid_vertices)), stretch))
    raise SolveError(
        "A curved cell on the scatterers' boundary is inverted, even with the boundary refined "
        f"by a factor of {BOUNDARY_REFINEMENT_FACTORS[-1]}."
    )


def _choose_cell_size(ellipses: Sequence[Ellipse], wavenumbers: Array) -> float:
    """Return a size that resolves both the shortest wavelength and the geometry."""
    support = np.max([ellipse.compute_support(DIRECTIONS) for ellipse in ellipses], axis=0)
    diameter = (support + np.roll(support, len(support) // 2)).max()
    geometric_size = max(diameter / 10, *(ellipse.semi_major for ellipse in ellipses))
    return min(2 * np.pi / wavenumbers.max() / CELLS_PER_WAVELENGTH, geometric_size)


def _compute_pml_depths(wavenumbers: Array, cell_size: float, refinement: float) -> list[float]:
    """Return the imaginary depth of each ring of vertices, which grows geometrically."""
    depths = [min(PML_FIRST_DEPTH / wavenumbers.max(), 2 * cell_size) / refinement]
    while depths[-1] < PML_TOTAL_DEPTH * math.sqrt(refinement) / wavenumbers.min():
        depths.append(depths[-1] * (1 + (PML_GROWTH_FACTOR - 1) / refinement))
    return depths


def _build_pml_interface(
    ellipses: Sequence[Ellipse], margin: float, spacing: float
) -> tuple[Array, Array]:
    """Return vertices and outward normals on the ellipses' convex hull, offset by `margin`."""
    outermost = np.argmax([ellipse.compute_support(DIRECTIONS) for ellipse in ellipses], axis=0)
    support_points = [ellipse.compute_support_points(DIRECTIONS) for ellipse in ellipses]
    hull = np.choose(outermost, support_points)
    normals = np.append(DIRECTIONS, DIRECTIONS[0])
    points = np.append(hull, hull[0]) + margin * normals
    angle_step = 2 * np.pi / len(DIRECTIONS)
    # Parametrize the curve by its number of edges, which both length and turning angle limit.
    edge_counts = np.maximum(
        np.abs(np.diff(points)) / spacing, angle_step / MAX_INTERFACE_TURNING_ANGLE
    )
    parameter = np.append(0, edge_counts.cumsum())
    samples = np.linspace(0, parameter[-1], math.ceil(parameter[-1]), endpoint=False)
    return np.interp(samples, parameter, points), np.interp(samples, parameter, normals)


def _triangulate_rings(rings: Array) -> Array:
    """Split the quadrilaterals between rings of vertex indices [ring, vertex] into triangles."""
    rolled = np.roll(rings, -1, axis=1)
    triangles = [[rings[:-1], rings[1:], rolled[1:]], [rings[:-1], rolled[1:], rolled[:-1]]]
    return np.moveaxis(np.array(triangles), 1, -1).reshape(-1, 3)


def _add_edge_midpoints(
    vertices: Array, triangles: Array, loops: list[Loop], first_loop_vertex: int
) -> tuple[Array, Array]:
    """Return the nodes and cells of the quadratic mesh. Edges of `loops` become curved.

    The vertices of `loops` have consecutive indices, starting at `first_loop_vertex`.
    """

    def encode_edges(starts: Array, ends: Array) -> Array:
        return np.minimum(starts, ends) * len(vertices) + np.maximum(starts, ends)

    edge_keys, triangle_edges = np.unique(
        encode_edges(triangles[:, [1, 0, 0]], triangles[:, [2, 2, 1]]), return_inverse=True
    )
    midpoints = vertices[np.array(np.divmod(edge_keys, len(vertices)))].mean(axis=0)
    offset = first_loop_vertex
    for loop in loops:
        indices = offset + np.arange(len(loop.vertices))
        loop_keys = encode_edges(indices, np.roll(indices, -1))
        if not np.isin(loop_keys, edge_keys).all():
            raise SolveError("The triangulation lacks an edge of the scatterers' boundary.")
        midpoints[np.searchsorted(edge_keys, loop_keys)] = loop.midpoints
        offset += len(indices)
    return np.append(vertices, midpoints), np.hstack([triangles, len(vertices) + triangle_edges])


def _has_positive_jacobians(cell_nodes: Array) -> bool:
    """Return whether curving the edges preserves the orientation at every vertex."""
    vertices, midpoints = cell_nodes[:, :3], cell_nodes[:, 3:]
    chords, tangents = [], []
    for neighbor, edge in (([1, 2, 0], [2, 0, 1]), ([2, 0, 1], [1, 2, 0])):
        chords.append(vertices[:, neighbor] - vertices)
        tangents.append(4 * midpoints[:, edge] - 3 * vertices - vertices[:, neighbor])
    jacobian_ratios = (tangents[0].conj() * tangents[1]).imag / (chords[0].conj() * chords[1]).imag
    return bool(np.all(jacobian_ratios > MIN_JACOBIAN_RATIO))
