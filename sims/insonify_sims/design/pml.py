"""The complex coordinate stretch of a perfectly matched layer (PML) around a convex domain."""

import numpy as np
from scipy.spatial import KDTree

from insonify_sims.design.mesh import Mesh
from insonify_sims.problem import Array

SAMPLES_PER_FACET = 30


def compute_pml_stretch(mesh: Mesh, pml_mask: Array, wavenumber: float) -> tuple[Array, Array]:
    """Stretch each node away from the nearest point on the layer's inner boundary.

    Returns:
        The mask of the stretched nodes, and the imaginary part of their coordinates in m,
        [node, axis], scaled for an attenuation of one neper across the layer.
    """
    inner_facets = pml_mask[:, None] & mesh.get_neighbor_values(~pml_mask)
    facet_nodes = mesh.get_entity_nodes(mesh.dimension - 1)[inner_facets]
    vertices = mesh.nodes[facet_nodes[:, : mesh.dimension]]
    barycentric = np.random.default_rng(0).dirichlet(np.ones(mesh.dimension), SAMPLES_PER_FACET)
    boundary_points = np.concatenate([*vertices, *(barycentric @ vertices)])
    node_mask = mesh.get_node_mask(pml_mask) & ~mesh.get_node_mask(~pml_mask)
    depths, nearest_indices = KDTree(boundary_points).query(mesh.nodes[node_mask])
    # A cubic profile keeps the first cells short when the wavelength far exceeds the thickness.
    profile = depths[:, None] ** 2 / depths.max() ** 3 / wavenumber
    return node_mask, profile * (mesh.nodes[node_mask] - boundary_points[nearest_indices])
