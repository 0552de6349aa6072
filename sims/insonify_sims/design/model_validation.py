"""Geometric checks that a case is well posed on its mesh."""

from collections.abc import Sequence

import numpy as np

from insonify_sims.design.mesh import Mesh
from insonify_sims.design.terms import DirichletCondition
from insonify_sims.problem import Array, require

MAX_WAVELENGTHS_PER_CELL = 2


def require_resolved_waves(mesh: Mesh, cell_mask: Array, omega: float, wave_speed: float) -> None:
    extents = np.ptp(mesh.nodes[mesh.cell_vertices[cell_mask]], axis=1)
    cell_size = np.median(extents.max(axis=1))
    wavelengths_per_cell = cell_size * omega / (2 * np.pi * wave_speed)
    require(
        wavelengths_per_cell <= MAX_WAVELENGTHS_PER_CELL,
        f"Cells of {cell_size:.3g} m are {wavelengths_per_cell:.3g} wavelengths long. Check "
        "mesh_unit and that the materials are in Pa and kg/m^3, or use smaller cells.",
    )


def require_outermost_pml(mesh: Mesh, pml_mask: Array, solid_mask: Array, key: str) -> None:
    inner_facets = pml_mask[:, None] & mesh.get_neighbor_values(~pml_mask)
    touches_solid = (inner_facets & mesh.get_neighbor_values(solid_mask)).any()
    require(
        inner_facets.any() and not touches_solid,
        f"The absorbing layer of {key} must border its fluid, and no solid.",
    )
    components_without_pml = np.unique(mesh.label_components(~pml_mask)[~pml_mask])
    require(
        len(components_without_pml) <= len(np.unique(mesh.label_components())),
        f"The absorbing layer of {key} must be outermost, with no cells beyond it.",
    )


def require_no_rigid_body_modes(mesh: Mesh, conditions: Sequence[DirichletCondition]) -> None:
    """Without inertia, the system is singular unless every connected component is constrained."""
    labels = mesh.label_components()
    points = (mesh.nodes - mesh.nodes.mean(axis=0)) / np.ptp(mesh.nodes, axis=0).max()
    points = np.pad(points, ((0, 0), (0, 3 - mesh.dimension)))
    mode_count = 3 if mesh.dimension == 2 else 6
    for label in np.unique(labels):
        # Each row has the values of the three translations and three rotations at a fixed dof.
        rows = [np.zeros((1, 6))]
        for condition in conditions:
            mask = condition.mask & (labels == label)[:, None]
            fixed_points = points[mesh.get_entity_nodes(condition.dimension)[mask].ravel()]
            axis = np.eye(3)[condition.field % 3]
            translations = np.tile(axis, (len(fixed_points), 1))
            rows.append(np.hstack([translations, np.cross(fixed_points, axis)]))
        require(
            np.linalg.matrix_rank(np.concatenate(rows), 1e-8) >= mode_count,
            "A static case needs [[supports]] that prevent rigid-body translation and rotation.",
        )
