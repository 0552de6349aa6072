"""The moving curve of a shape design: its normals, area, metric and mesh validity checks.

An edge is three nodes: start, end and midpoint. A segment is a straight half of an edge.
"""

import numpy as np
from scipy.sparse import coo_array, csc_array, diags_array
from scipy.sparse.linalg import spsolve

from insonify_sims.design.case import GroupNames, list_group_names
from insonify_sims.design.fe_model import FiniteElementModel
from insonify_sims.problem import Array, require

MIN_CELL_QUALITY = 0.1
"""An equilateral triangle has quality 1."""
MAX_EDGES = 5000
MAX_SEGMENT_PAIRS_PER_BLOCK = 10**6
SIMPSON_TANGENTS = np.array([[-3, -1, 4], [1, 3, -4], [-4, 4, 0]]) / 6
"""Maps an edge's three nodes to the tangent at each, times its weight in Simpson's rule."""


class Interface:
    """A solid's boundary curve. Each `nodes` argument has the whole mesh's coordinates."""

    def __init__(self, model: FiniteElementModel, names: GroupNames) -> None:
        self.mesh = mesh = model.mesh
        require(
            mesh.dimension == 2,
            "Shape design needs a 2-D mesh, got a 3-D mesh. Material design supports both.",
        )
        group_names = list_group_names(names)
        label = " and ".join(map(repr, group_names))
        self.facets = mesh.find_facets(group_names, "interface")
        """The facet mask on both sides of the curve."""
        self.solid_facets = self.facets & model.solid_mask[:, None]
        surface_facets = self.solid_facets & ~mesh.get_neighbor_values(model.solid_mask)
        require(
            np.array_equal(mesh.get_node_mask(surface_facets), mesh.get_node_mask(self.facets)),
            f"The interface {label} must be the surface of a solid: free, or against a fluid.",
        )
        self._edges = self._orient_edges(self.solid_facets)
        require(
            len(self._edges) <= MAX_EDGES,
            f"The interface {label} has {len(self._edges):,} edges; the limit is {MAX_EDGES:,}.",
        )
        on_interface = mesh.get_node_mask(self.solid_facets)
        for region, cell_mask in (
            ("objective's region", model.objective_mask),
            ("absorbing layer", model.pml_mask),
        ):
            require(
                not (on_interface & mesh.get_node_mask(cell_mask)).any(),
                f"The {region} touches the moving interface {label}: leave cells between them.",
            )

        is_fixed = self._find_fixed_nodes(model)
        self.moving_nodes = np.flatnonzero(on_interface & ~is_fixed)
        """The indices of the nodes whose coordinates are the design variables."""
        self.interior_mask = ~on_interface & ~is_fixed
        """The nodes that mesh motion moves."""
        require(
            len(self.moving_nodes),
            f"The interface {label} cannot move, because supports fix all of its nodes.",
        )

        self._boundary_edges = self._orient_edges(mesh.neighbors < 0)
        self._orientations = np.sign(mesh.compute_jacobians()[:, :1])
        initial_qualities = self.compute_cell_qualities(mesh.nodes)
        self._min_qualities = np.minimum(MIN_CELL_QUALITY, initial_qualities / 2)
        self._incidence = _build_incidence_matrix(_split_edges(self._edges), len(mesh.nodes))
        edge_lengths = np.linalg.norm(np.diff(mesh.nodes[self._edges[:, :2]], axis=1), axis=2)
        self.length = float(edge_lengths.sum())
        self.mean_edge_length = float(edge_lengths.mean())

    def compute_normals(self, nodes: Array) -> Array:
        """Return the length-weighted outward normals, [moving node, axis].

        They are the gradient of the solid's area.
        """
        return self._assemble_normals(nodes)[self.moving_nodes]

    def compute_miter_ratios(self, nodes: Array) -> Array:
        """Return 1 / cos of half the curve's turning angle, [moving node]."""
        weights = np.linalg.norm(SIMPSON_TANGENTS @ nodes[self._edges], axis=2)
        nodal_lengths = np.bincount(self._edges.ravel(), weights.ravel())[self.moving_nodes]
        return nodal_lengths / np.linalg.norm(self.compute_normals(nodes), axis=1)

    def compute_area(self, nodes: Array) -> float:
        """Return the solid's area, up to an additive constant."""
        origin = self.mesh.nodes[self.moving_nodes[0]]
        return float(np.vdot(nodes - origin, self._assemble_normals(nodes)) / 2)

    def assemble_metric(self, smoothing: float) -> csc_array:
        """Return the H1 inner product along the curve, [moving node, moving node].

        Its length scale is `smoothing` times the curve's length.
        """
        segment_lengths = np.linalg.norm(self._incidence @ self.mesh.nodes, axis=1)
        incidence = self._incidence[:, self.moving_nodes]
        weights = diags_array((smoothing * self.length) ** 2 / segment_lengths)
        laplacian = incidence.T @ weights @ incidence
        lumped_mass = diags_array(segment_lengths @ abs(incidence) / 2)
        return lumped_mass + laplacian

    def add_tangential_correction(self, nodes: Array, step: Array) -> Array:
        """Add the tangential motion that makes the strain of `step` uniform along the curve.

        With normal motion alone, nodes would cluster at corners and degenerate the cells there.
        """
        incidence = self._incidence[:, self.moving_nodes]
        segments = self._incidence @ nodes
        segment_lengths = np.linalg.norm(segments, axis=1)
        segments /= segment_lengths[:, None] ** 1.5
        tangents = self.compute_normals(nodes)[:, ::-1] * [-1, 1]
        tangents /= np.linalg.norm(tangents, axis=1, keepdims=True)
        strain_matrix: csc_array = sum(
            diags_array(segments[:, axis]) @ incidence @ diags_array(tangents[:, axis])
            for axis in range(2)
        )
        # Weak damping prevents a closed curve from rotating. Strong damping fixes corner nodes,
        # whose tangential motion would kink the curve.
        rotation_damping = segment_lengths @ abs(incidence) / self.length**2
        corner_damping = 100 * (self.compute_miter_ratios(nodes) - 1) / self.mean_edge_length
        damping = diags_array(rotation_damping + corner_damping)
        strains = np.vecdot(segments, incidence @ step)
        correction = spsolve(strain_matrix.T @ strain_matrix + damping, strains @ strain_matrix)
        return step - tangents * correction[:, None]

    def compute_cell_qualities(self, nodes: Array) -> Array:
        """Bound the quality of each cell by the smallest Bernstein coefficient of its Jacobian."""
        coefficients = self._orientations * self.mesh.compute_jacobians(nodes)
        endpoint_means = (coefficients[:, [1, 0, 0]] + coefficients[:, [2, 2, 1]]) / 2
        coefficients[:, 3:] = 2 * coefficients[:, 3:] - endpoint_means
        vertices = nodes[self.mesh.cell_vertices]
        squared_lengths = np.sum((vertices - np.roll(vertices, 1, axis=1)) ** 2, axis=(1, 2))
        return 2 * np.sqrt(3) * coefficients.min(axis=1) / squared_lengths

    def is_valid_mesh(self, nodes: Array) -> bool:
        """Check that no cell is nearly inverted, and that no boundary edges intersect."""
        if not np.all(self.compute_cell_qualities(nodes) >= self._min_qualities):
            return False
        points = nodes @ [1, 1j]
        is_moving = np.isin(self._boundary_edges[:, 2], self.moving_nodes)
        moving_segments = points[_split_edges(self._boundary_edges[is_moving])]
        all_segments = points[_split_edges(self._boundary_edges)]
        block_count = 1 + len(moving_segments) * len(all_segments) // MAX_SEGMENT_PAIRS_PER_BLOCK
        for block in np.array_split(moving_segments[:, None], block_count):
            if np.any(_crosses_line(block, all_segments) & _crosses_line(all_segments, block)):
                return False
        return True

    def _find_fixed_nodes(self, model: FiniteElementModel) -> Array:
        """Mask the nodes of supports, other boundaries and loads, the objective and the PML."""
        mesh, materials = self.mesh, model.material_indices
        facets = materials[:, None] != mesh.get_neighbor_values(materials, -1)
        for term in model.load_terms:
            facets |= term.mask
        is_fixed = mesh.get_node_mask(facets & ~self.facets)
        is_fixed |= mesh.get_node_mask(model.objective_mask | model.pml_mask)
        for condition in model.dirichlet_conditions:
            is_fixed[mesh.get_entity_nodes(condition.dimension)[condition.mask]] = True
        return is_fixed

    def _assemble_normals(self, nodes: Array) -> Array:
        """Return the length-weighted normals for all nodes; zero off the interface."""
        tangents = SIMPSON_TANGENTS @ nodes[self._edges]
        normals = np.zeros_like(nodes)
        np.add.at(normals, self._edges, tangents[..., ::-1] * [1, -1])
        return normals

    def _orient_edges(self, facet_mask: Array) -> Array:
        """Return the masked edges, [edge, node], each directed with its cell on the left."""
        edges = self.mesh.get_entity_nodes(1)[facet_mask]
        points = self.mesh.nodes @ [1, 1j]
        starts, ends = points[edges[:, 0]], points[edges[:, 1]]
        opposite_vertices = points[self.mesh.cell_vertices[facet_mask]]
        is_cell_on_left = ((opposite_vertices - starts) / (ends - starts)).imag > 0
        return np.where(is_cell_on_left[:, None], edges, edges[:, [1, 0, 2]])


def _split_edges(edges: Array) -> Array:
    """Return the two segments of each edge, [segment, endpoint]."""
    return edges[:, [0, 2, 2, 1]].reshape(-1, 2)


def _build_incidence_matrix(segments: Array, node_count: int) -> csc_array:
    """Return the matrix [segment, node] that subtracts each segment's start from its end."""
    indices = (np.repeat(np.arange(len(segments)), 2), segments.ravel())
    signs = np.tile([-1, 1], len(segments))
    return coo_array((signs, indices), (len(segments), node_count)).tocsc()


def _crosses_line(segments: Array, lines: Array) -> Array:
    """Test whether each segment's endpoints lie strictly on opposite sides of each line.

    Both arrays are [..., 2] with points as complex numbers, and are broadcast.
    """
    signed_distances = ((segments - lines[..., :1]) / np.diff(lines)).imag
    return signed_distances.prod(axis=-1) < -1e-12
