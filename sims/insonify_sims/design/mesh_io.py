"""Read and write gmsh meshes."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import gmsh
import numpy as np
from scipy.spatial import KDTree

from insonify_sims.design.mesh import ENTITY_NAMES, Mesh, label_rows
from insonify_sims.fem.gmsh_session import open_gmsh_model
from insonify_sims.problem import Array, InputError, require
from insonify_sims.processes import start_process_group

MAX_CELLS = 500_000
MSH_HEADER = b"$MeshFormat"
QUADRATIC_ELEMENT_TYPES = {0: 15, 1: 8, 2: 9, 3: 11}
"""gmsh's element type, by dimension."""
GMSH_TO_BASIX = {0: [0], 1: [0, 1, 2], 2: [0, 1, 2, 4, 5, 3], 3: [0, 1, 2, 3, 8, 9, 5, 7, 6, 4]}
"""The permutation of an element's nodes, by dimension."""


def read_mesh(path: Path, meters_per_unit: float = 1.0) -> Mesh:
    """Read a .msh file, or mesh a .geo script, and convert its coordinates to meters."""
    with TemporaryDirectory() as temporary_directory:
        msh_path = path
        if path.suffix.lower() == ".geo":
            msh_path = _run_geo_mesher(path, Path(temporary_directory))
        with msh_path.open("rb") as file:
            # gmsh would execute any other text as a script.
            require(
                file.read(len(MSH_HEADER)) == MSH_HEADER,
                f"{path} is not a gmsh mesh, which starts with $MeshFormat and no byte-order mark: "
                "give a .msh file of version 2 or 4, or a .geo script.",
            )
        with open_gmsh_model():
            try:
                gmsh.merge(str(msh_path))
            except Exception as error:  # gmsh raises only the base class.
                raise InputError(f"gmsh cannot read {path}: {error}") from error
            mesh = _extract_mesh(path, meters_per_unit)
    _require_valid_jacobians(mesh, path)
    _require_no_duplicate_nodes(mesh, path)
    return mesh


def write_mesh(mesh: Mesh, path: Path, meters_per_unit: float = 1.0) -> None:
    """Write the mesh with its physical groups, so that a case can use it as its input."""
    with open_gmsh_model():
        coordinates = np.pad(mesh.nodes / meters_per_unit, ((0, 0), (0, 3 - mesh.dimension)))
        entity = gmsh.model.addDiscreteEntity(mesh.dimension)
        node_tags = 1 + np.arange(len(coordinates))
        gmsh.model.mesh.addNodes(mesh.dimension, entity, node_tags, coordinates.ravel())
        for dimension in {dimension for dimension, _ in mesh.groups}:
            _add_physical_groups(mesh, dimension)
        gmsh.write(str(path))


def _run_geo_mesher(script_path: Path, output_directory: Path) -> Path:
    """Mesh a .geo script in a subprocess, and return the path of the .msh file."""
    last_line = script_path.read_bytes().rpartition(b"\n")[2]
    require(
        last_line.count(b";") < 2,
        f"End {script_path} with a line break, or gmsh skips part of its last line.",
    )
    msh_path = output_directory / "script.msh"
    module = "insonify_sims.design.geo_mesher"
    command = [sys.executable, "-P", "-m", module, str(script_path), str(msh_path)]
    with start_process_group(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        assert process.stderr
        stderr = process.stderr.read().decode(errors="replace").strip()
    reason = stderr[-300:] or "it exited without writing a mesh"
    require(msh_path.exists(), f"gmsh cannot mesh {script_path}: {reason}")
    return msh_path


def _extract_mesh(path: Path, meters_per_unit: float) -> Mesh:
    """Convert gmsh's current model. `path` is for error messages."""
    model = gmsh.model
    require(model.getPhysicalGroups(), f"{path} has no physical groups: tag its parts in gmsh.")
    dimension = max((dim for dim in (2, 3) if len(model.mesh.getElementTypes(dim))), default=0)
    require(dimension, f"{path} has no cells: put its surfaces or volumes in physical groups.")
    orders = _read_cell_orders(path, dimension)
    cell_count = sum(len(tags) for tags in model.mesh.getElements(dimension)[1])
    require(
        cell_count <= MAX_CELLS, f"{path} has {cell_count:,} cells; the limit is {MAX_CELLS:,}."
    )
    if 1 in orders:
        model.mesh.setOrder(2)

    cell_tags = _read_element_nodes(dimension)
    # MSH version 2 repeats a cell for each of its groups.
    cell_tags = cell_tags[np.sort(_find_unique_elements(cell_tags))]
    used_tags, cells = np.unique(cell_tags, return_inverse=True)
    node_tags, coordinates, _ = model.mesh.getNodes()
    order = np.argsort(node_tags)
    node_indices = order[np.searchsorted(node_tags[order], used_tags)]
    nodes = meters_per_unit * coordinates.reshape(-1, 3)[node_indices]
    require(
        dimension == 3 or np.ptp(nodes[:, 2]) <= 1e-9 * np.ptp(nodes[:, :2]),
        f"{path} has only surfaces, and not in a plane of constant z: tag and mesh its volumes.",
    )
    groups = _read_physical_groups(path, used_tags)
    return Mesh(np.ascontiguousarray(nodes[:, :dimension]), cells, groups)


def _read_cell_orders(path: Path, dimension: int) -> set[int]:
    """Return the geometric orders of the cells, which must be linear or quadratic simplices."""
    orders = set()
    for element_type in gmsh.model.mesh.getElementTypes(dimension):
        name, _, order, _, _, vertex_count = gmsh.model.mesh.getElementProperties(element_type)
        require(
            vertex_count == dimension + 1 and order <= 2,
            f"{path} has cells of type {name}: use triangles or tetrahedra, of order 1 or 2.",
        )
        orders.add(order)
    return orders


def _read_physical_groups(path: Path, used_tags: Array) -> dict[tuple[int, str], Array]:
    """Return `Mesh.groups`, given the sorted gmsh tags of the mesh's nodes."""
    groups: dict[tuple[int, str], Array] = {}
    for dimension, tag in gmsh.model.getPhysicalGroups():
        blocks = [np.empty((0, dimension + 1), int)]
        for entity in gmsh.model.getEntitiesForPhysicalGroup(dimension, tag):
            blocks.append(_read_element_nodes(dimension, entity)[:, : dimension + 1])
        vertex_tags = np.concatenate(blocks)
        vertex_tags = vertex_tags[np.isin(vertex_tags, used_tags).all(axis=1)]
        vertices = np.sort(np.searchsorted(used_tags, vertex_tags))
        try:
            name = gmsh.model.getPhysicalName(dimension, tag) or str(tag)
        except UnicodeDecodeError:
            raise InputError(
                f"The name of physical group {tag} in {path} is unreadable: save it as UTF-8."
            ) from None
        if (dimension, name) in groups:
            vertices = np.concatenate([groups[dimension, name], vertices])
        groups[dimension, name] = vertices
    return groups


def _read_element_nodes(dimension: int, entity: int = -1) -> Array:
    """Return node tags in basix's order, [element, node]. Entity -1 stands for all entities."""
    _, node_tags = gmsh.model.mesh.getElementsByType(QUADRATIC_ELEMENT_TYPES[dimension], entity)
    permutation = GMSH_TO_BASIX[dimension]
    return node_tags.astype(int).reshape(-1, len(permutation))[:, permutation]


def _find_unique_elements(element_nodes: Array) -> Array:
    """Return the index of the first row with each set of nodes."""
    return np.unique(label_rows(np.sort(element_nodes)), return_index=True)[1]


def _require_valid_jacobians(mesh: Mesh, path: Path) -> None:
    jacobians = mesh.compute_jacobians()
    is_invalid = jacobians.min(axis=1) * jacobians.max(axis=1) <= 0
    if is_invalid.any():
        point = mesh.nodes[mesh.cells[is_invalid][0, 0]]
        raise InputError(
            f"{path} has {is_invalid.sum():,} degenerate or inverted cells, the first near "
            f"{_format_point(point)}: use smaller cells there."
        )


def _require_no_duplicate_nodes(mesh: Mesh, path: Path) -> None:
    boundary_nodes = mesh.nodes[mesh.get_node_mask(mesh.neighbors < 0)]
    tolerance = 1e-9 * np.ptp(boundary_nodes, axis=0).max()
    duplicates = KDTree(boundary_nodes).query_pairs(tolerance, output_type="ndarray")
    if len(duplicates):
        point = boundary_nodes[duplicates[0, 0]]
        raise InputError(
            f"Two {ENTITY_NAMES[mesh.dimension]}s of {path} touch at {_format_point(point)} but "
            "share no nodes: join them in gmsh, with BooleanFragments or Coherence."
        )


def _format_point(point: Array) -> str:
    return f"({', '.join(f'{coordinate:.4g}' for coordinate in point)}) m"


def _add_physical_groups(mesh: Mesh, dimension: int) -> None:
    """Add the non-empty groups of one dimension, and their elements, to gmsh's current model."""
    names = [
        name
        for (group_dimension, name), members in mesh.groups.items()
        if group_dimension == dimension and len(members)
    ]
    permutation = GMSH_TO_BASIX[dimension]
    element_nodes = mesh.get_entity_nodes(dimension).reshape(-1, len(permutation))
    unique_indices = _find_unique_elements(element_nodes)
    node_tags = 1 + element_nodes[unique_indices][:, np.argsort(permutation)]
    masks = [mesh.find_group(name, [dimension]).mask.ravel()[unique_indices] for name in names]
    memberships = np.array(masks).T  # [element, group]
    # gmsh groups consist of entities, so each combination of groups needs its own entity.
    group_entities: dict[str, list[int]] = {name: [] for name in names}
    for membership in np.unique(memberships[memberships.any(axis=1)], axis=0):
        entity = gmsh.model.addDiscreteEntity(dimension)
        entity_tags = node_tags[(memberships == membership).all(axis=1)].ravel()
        element_type = QUADRATIC_ELEMENT_TYPES[dimension]
        gmsh.model.mesh.addElementsByType(entity, element_type, [], entity_tags)
        for name in np.array(names)[membership]:
            group_entities[name].append(entity)
    for name, entities in group_entities.items():
        gmsh.model.addPhysicalGroup(dimension, entities, name=name)
