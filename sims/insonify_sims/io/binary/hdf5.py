"""HDF5 files, including NeXus and MATLAB v7.3. Nothing outside the file is ever read."""

import math
from collections import deque
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from insonify_sims.io.binary import matlab, netcdf
from insonify_sims.io.binary.attributes import (
    declares_auxiliary,
    decode_values,
    describe_decoding,
    find_auxiliary_names,
    get_channel_units,
    get_text,
    get_unit,
)
from insonify_sims.io.binary.variables import (
    NUMERIC_KINDS,
    Role,
    Variable,
    make_unsupported,
)
from insonify_sims.io.errors import require_unpacked_size
from insonify_sims.io.names import parse_unit_variable_name
from insonify_sims.problem import Array, require

type Node = Any
"""An h5py group or dataset, or a string that says why a link cannot be followed."""
type Members = dict[Node, dict[str, Node]]

SIGNATURE = b"\x89HDF\r\n\x1a\n"
MAX_LINK_DEPTH = 16
MAX_PATHS = 200_000
EXTERNAL = "is stored in other files: copy it into one"
COMPLEX_FIELDS = {("real", "imag"), ("re", "im")}
NETCDF_DIMENSION = "This is a netCDF dimension"


def list_variables(
    file: BinaryIO, file_name: str, from_matlab: bool, max_bytes: float
) -> dict[str, Variable]:
    """Return a variable for each path. Paths that link to one dataset share its `load`."""
    import h5py

    root = h5py.File(file)["/"]
    members = _index_groups(root)
    if _is_netcdf(root, members) and _is_self_contained_tree(members):
        return netcdf.list_variables(file, file_name, max_bytes)
    roles = {node: role for group in members for node, role in _find_roles(group, members[group])}
    variables: dict[str, Variable] = {}
    descriptions: dict[Node, Variable | None] = {}
    queue = deque([("", root, frozenset([root]))])
    path_count = 0
    while queue:
        prefix, group, ancestors = queue.popleft()
        path_count += len(members[group]) + len(ancestors)
        require(
            path_count <= MAX_PATHS, f"{file_name} has over {MAX_PATHS:,} paths to its objects."
        )
        for key, node in members[group].items():
            path = prefix + key
            if isinstance(node, str):
                variable = make_unsupported(f"{path} in {file_name} {node}.", from_matlab)
                is_signal = key == get_text(group.attrs, "signal")
                variables[path] = replace(variable, role=Role.SIGNAL) if is_signal else variable
            elif isinstance(node, h5py.Dataset):
                if node not in descriptions:
                    descriptions[node] = _describe_dataset(
                        node, f"{path} in {file_name}", from_matlab, max_bytes
                    )
                if description := descriptions[node]:
                    variables[path] = replace(description, role=roles.get(node, Role.UNDECLARED))
            elif node in members and node not in ancestors:
                queue.append((f"{path}/", node, ancestors | {node}))
    return variables


def _index_groups(root: Node) -> Members:
    """List each group's members once, however many links lead to it."""
    import h5py

    members: Members = {}
    pending = [root]
    while pending:
        group = pending.pop()
        if group in members:
            continue
        members[group] = {}
        for key in group:
            # MATLAB keeps the contents of cells and objects under #refs# and #subsystem#.
            if not isinstance(key, str) or key.startswith("#"):
                continue
            node = _resolve_path(group, key)
            if not isinstance(node, str) and not _is_matlab_unit(key, node):
                node = matlab.find_unsupported_class(node.attrs) or node
            members[group][key] = node
            if isinstance(node, h5py.Group):
                pending.append(node)
    return members


def _is_matlab_unit(key: str, node: Node) -> bool:
    return (
        parse_unit_variable_name(key) is not None
        and get_text(node.attrs, "MATLAB_class") == "char"
        and "MATLAB_empty" not in node.attrs
    )


def _resolve_path(group: Node, path: str) -> Node:
    """Follow soft links one component at a time, as h5py would also follow external ones."""
    import h5py

    node = group
    components = deque([path])
    depth = 0
    while components:
        component = components.popleft()
        if component in ("", "."):
            continue
        link = node.get(component, getlink=True) if isinstance(node, h5py.Group) else None
        if isinstance(link, h5py.ExternalLink):
            return EXTERNAL
        if link is None or depth > MAX_LINK_DEPTH:
            return "is a link to an object that does not exist"
        if isinstance(link, h5py.SoftLink):
            depth += 1
            components.extendleft(reversed(link.path.split("/")))
            node = node["/"] if link.path.startswith("/") else node
        else:
            node = node[component]
    return node


def _is_netcdf(root: Node, members: Members) -> bool:
    return "_NCProperties" in root.attrs or any(
        "_Netcdf4Dimid" in node.attrs or get_text(node.attrs, "NAME").startswith(NETCDF_DIMENSION)
        for node in members[root].values()
        if not isinstance(node, str)
    )


def _is_self_contained_tree(members: Members) -> bool:
    """Whether libnetcdf may open it: that follows every link, cycles and other files included."""
    import h5py

    nodes = [node for children in members.values() for node in children.values()]
    return (
        all(len(group) == len(children) for group, children in members.items())
        and not any(isinstance(node, str) for node in nodes)
        and not any(_is_external(node) for node in nodes if isinstance(node, h5py.Dataset))
        and sum(isinstance(node, h5py.Group) for node in nodes) == len(members) - 1
    )


def _is_external(dataset: Node) -> bool:
    return bool(dataset.external or dataset.is_virtual)


def _find_roles(group: Node, children: dict[str, Node]) -> list[tuple[Node, Role]]:
    nodes = {key: node for key, node in children.items() if not isinstance(node, str)}
    auxiliary_names = find_auxiliary_names([group.attrs, *(node.attrs for node in nodes.values())])
    signal_name = get_text(group.attrs, "signal")
    roles = []
    for key, node in nodes.items():
        if key == signal_name or get_text(node.attrs, "signal") == "1":
            roles.append((node, Role.SIGNAL))
        elif (
            key in auxiliary_names
            or declares_auxiliary(node.attrs)
            or get_text(node.attrs, "CLASS") == "DIMENSION_SCALE"
        ):
            roles.append((node, Role.AUXILIARY))
    return roles


def _describe_dataset(
    dataset: Node, label: str, from_matlab: bool, max_bytes: float
) -> Variable | None:
    attributes = dataset.attrs
    if not dataset.size or get_text(attributes, "NAME").startswith(NETCDF_DIMENSION):
        return None
    if get_text(attributes, "MATLAB_class") == "char":
        load_text = partial(_load_matlab_text, dataset, label, max_bytes)
        return Variable(dataset.shape, np.dtype(object), load_text, from_matlab)
    dtype = dataset.dtype
    if dtype.names in COMPLEX_FIELDS:
        dtype = np.result_type(dtype[0], 1j)
    elif get_text(attributes, "MATLAB_class") == "logical":
        dtype = np.dtype(bool)
    return Variable(
        dataset.shape[::-1] if from_matlab else dataset.shape,
        dtype,
        partial(_load_dataset, dataset, label, from_matlab, max_bytes),
        from_matlab,
        is_sliceable=True,
        unit=get_unit(attributes),
        channel_units=get_channel_units(attributes),
        notes=describe_decoding(attributes),
    )


def _load_dataset(
    dataset: Node, label: str, from_matlab: bool, max_bytes: float, *slices: slice
) -> Array:
    # External storage and virtual datasets would let an upload read local files.
    require(not _is_external(dataset), f"{label} {EXTERNAL}.")
    chunk_bytes = dataset.dtype.itemsize * math.prod(dataset.chunks or ())
    require_unpacked_size(chunk_bytes, label, max_bytes)
    _register_filters(dataset, label)
    fields = dataset.dtype.names
    if fields and fields not in COMPLEX_FIELDS:
        numeric_fields = [key for key in fields if dataset.dtype[key].kind in NUMERIC_KINDS]
        return np.asarray(dataset.fields(numeric_fields)[slices])
    # MATLAB writes its axes in reverse order.
    values = np.asarray(dataset[slices[::-1]]).T if from_matlab else np.asarray(dataset[slices])
    if fields:
        return values[fields[0]] + 1j * values[fields[1]]
    return decode_values(values, dataset.attrs)


def _load_matlab_text(dataset: Node, label: str, max_bytes: float) -> Array:
    """A char array holds UTF-16 code units, with a string in each row."""
    rows = np.atleast_2d(_load_dataset(dataset, label, True, max_bytes))
    return np.array([row.astype("<u2").tobytes().decode("utf-16-le") for row in rows])


def _register_filters(dataset: Node, label: str) -> None:
    import h5py

    properties = dataset.id.get_create_plist()
    for index in range(properties.get_nfilters()):
        filter_id, _, _, filter_name = properties.get_filter(index)
        if not h5py.h5z.filter_avail(filter_id):
            import hdf5plugin  # noqa: F401 (the import registers its filters)

            require(
                h5py.h5z.filter_avail(filter_id),
                f"{label} is compressed with HDF5 filter {filter_id} "
                f"({filter_name.decode(errors='replace')[:40] or 'unnamed'}), which is not "
                "installed: save it with gzip or without compression.",
            )
