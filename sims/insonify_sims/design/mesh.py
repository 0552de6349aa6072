"""A mesh of quadratic triangles or tetrahedra, with named physical groups.

An entity is a vertex, edge, face or cell. A set of cells is a boolean mask [cell]. A set of facets
is a mask [cell, local facet], so it is one-sided: it records the cell that each facet belongs to.
Local facet i is opposite vertex i.
"""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import basix
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from insonify_sims.problem import Array, InputError, require

ENTITY_NAMES = ("point", "curve", "surface", "volume")
"""gmsh's name for an entity of each dimension."""


class PhysicalGroup(NamedTuple):
    dimension: int
    mask: Array
    """[cell, local entity]."""


@dataclass(frozen=True, eq=False)
class Mesh:
    nodes: Array
    """[node, axis], in m."""
    cells: Array
    """[cell, local node], in basix's order: the vertices, then the edge midpoints."""
    groups: dict[tuple[int, str], Array]
    """From (dimension, name) to the sorted vertices of each member, [entity, vertex]."""

    @property
    def dimension(self) -> int:
        return self.nodes.shape[1]

    @property
    def cell_vertices(self) -> Array:
        """Node indices, [cell, vertex]."""
        return self.cells[:, : self.dimension + 1]

    @property
    def cell_type(self) -> basix.CellType:
        return basix.CellType.triangle if self.dimension == 2 else basix.CellType.tetrahedron

    @cached_property
    def neighbors(self) -> Array:
        """The cell across each facet, or -1 on the boundary: [cell, local facet]."""
        facet_ids = self.label_entities(self.dimension - 1).ravel()
        require(
            np.bincount(facet_ids).max() <= 2,
            "The mesh has a facet shared by more than two cells: remove overlapping cells and "
            "T-junctions.",
        )
        cell_indices = np.arange(len(facet_ids)) // (self.dimension + 1)
        # Subtracting one cell from the sum of a facet's 1-based cell indices leaves the other.
        index_sums = np.bincount(facet_ids, cell_indices + 1).astype(int)
        return (index_sums[facet_ids] - cell_indices - 2).reshape(len(self.cells), -1)

    def create_element(self, degree: int) -> basix.finite_element.FiniteElement:
        variant = basix.LagrangeVariant.gll_warped
        return basix.create_element(basix.ElementFamily.P, self.cell_type, degree, variant)

    def get_entity_nodes(self, dimension: int) -> Array:
        """Return node indices, [cell, local entity, node]."""
        return self.cells[:, self.create_element(2).entity_closure_dofs[dimension]]

    def label_entities(self, dimension: int) -> Array:
        """Return global entity IDs, [cell, local entity]."""
        return label_rows(self._get_entity_vertices(dimension)).reshape(len(self.cells), -1)

    def get_neighbor_values(self, cell_values: Array, boundary_value: int = 0) -> Array:
        """Return the value of the cell across each facet, [cell, local facet]."""
        return np.append(cell_values, boundary_value).astype(cell_values.dtype)[self.neighbors]

    def label_components(self, cell_mask: Array | None = None) -> Array:
        """Label the connected components of the masked cells; each other cell is a singleton."""
        cell_count = len(self.cells)
        if cell_mask is None:
            cell_mask = np.ones(cell_count, bool)
        cells, facets = np.nonzero(cell_mask[:, None] & self.get_neighbor_values(cell_mask))
        indices = (cells, self.neighbors[cells, facets])
        adjacency = coo_array((np.ones(len(cells)), indices), (cell_count, cell_count))
        _, labels = connected_components(adjacency)
        return labels

    def get_node_mask(self, mask: Array) -> Array:
        """Convert a cell mask or a facet mask to the mask of its nodes."""
        nodes = self.cells if mask.ndim == 1 else self.get_entity_nodes(self.dimension - 1)
        return np.bincount(nodes[mask].ravel(), minlength=len(self.nodes)) > 0

    def find_cells(self, names: Iterable[str], key: str = "") -> Array:
        """Return the cell mask of the union of the named groups."""
        mask = np.zeros(len(self.cells), bool)
        for name in names:
            mask |= self.find_group(name, [self.dimension], key).mask[:, 0]
        return mask

    def find_facets(self, names: Iterable[str], key: str = "") -> Array:
        """Return the facet mask of the union of the named groups, on both sides."""
        masks = [self.find_group(name, [self.dimension - 1], key).mask for name in names]
        return np.any(masks, axis=0)

    def find_group(self, name: str, dimensions: list[int], key: str = "") -> PhysicalGroup:
        """Look up a group in the first of `dimensions` that has it.

        `key` is the case file's key that refers to the group, for error messages.
        """
        for dimension in dimensions:
            members = self.groups.get((dimension, name))
            if members is None:
                continue
            vertices = self._get_entity_vertices(dimension)
            labels = label_rows(np.concatenate([vertices, members]))
            mask = np.isin(labels[: len(vertices)], labels[len(vertices) :])
            require(
                mask.any(),
                f"{key} names {name!r}, which lies on no cell of the mesh: embed it in a cell.",
            )
            return PhysicalGroup(dimension, mask.reshape(len(self.cells), -1))
        entity_names = " or ".join(ENTITY_NAMES[dimension] for dimension in dimensions)
        raise InputError(
            f"{key} names {name!r}, but the mesh has no such physical {entity_names}: "
            f"{self._suggest_group(name, dimensions)}"
        )

    def compute_jacobians(self, nodes: Array | None = None) -> Array:
        """Return Jacobian determinants, [cell, local node], optionally for moved `nodes`."""
        if nodes is None:
            nodes = self.nodes
        element = self.create_element(2)
        basis_gradients = element.tabulate(1, element.points)[1:, :, :, 0]
        jacobians = np.einsum("dpn,cnx->cpdx", basis_gradients, nodes[self.cells], optimize=True)
        return np.linalg.det(jacobians)

    def _get_entity_vertices(self, dimension: int) -> Array:
        """Return sorted node indices, [cell * local entity, vertex]."""
        vertices = self.cells[:, basix.topology(self.cell_type)[dimension]]
        return np.sort(vertices, axis=2).reshape(-1, dimension + 1)

    def _suggest_group(self, name: str, dimensions: list[int]) -> str:
        for dimension, group_name in self.groups:
            if group_name == name:
                return f"that is a {ENTITY_NAMES[dimension]}."
        candidates = [group for dimension, group in self.groups if dimension in dimensions]
        if matches := difflib.get_close_matches(name, candidates, n=1):
            return f"did you mean {matches[0]!r}?"
        return f"it has {', '.join(candidates[:30]) or 'none'}."


def label_rows(rows: Array) -> Array:
    """Return consecutive labels for the rows of an integer matrix; equal rows share a label."""
    records = np.ascontiguousarray(rows, np.int64).view(f"V{8 * rows.shape[1]}").ravel()
    return np.unique(records, return_inverse=True)[1]
