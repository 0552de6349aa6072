"""Select a file's variable by its name, shape and declared metadata."""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from insonify_sims.io.array_spec import ArraySpec, squeeze_shape
from insonify_sims.io.binary.variables import Role, Variable, Variables, load_variable
from insonify_sims.io.channels import match_channels
from insonify_sims.io.names import (
    find_surplus_positions,
    format_names,
    get_base_name,
    has_mask_word,
    is_mask,
    is_position_name,
    is_uncertainty_name,
    normalize_name,
)
from insonify_sims.io.sequences import is_evenly_spaced
from insonify_sims.problem import Array, InputError, require


def find_variable(key: str, names: Collection[str], file_name: str) -> str:
    """Return the name that `key` spells. Slashes and dots both separate groups and fields."""
    if key in names:
        return key
    by_spelling = {name.replace("/", "."): name for name in names}
    spelling = key.strip("/").replace("/", ".")
    if spelling in by_spelling:
        return by_spelling[spelling]
    message = f"{file_name} has no array of numbers named {key!r}"
    if listing := format_names(names):
        message += f"; it has {listing}"
    raise InputError(f"{message}.")


def remove_aliases(variables: Variables) -> Variables:
    """Keep one name for each loadable array: HDF5 links may give it several."""
    first_names: dict[object, str] = {}
    for name, variable in variables.items():
        if not variable.error:
            first_names.setdefault(variable.load, name)
    return {name: variables[name] for name in first_names.values()}


def select_variable(variables: Variables, file_name: str, spec: ArraySpec, max_bytes: int) -> str:
    """Return the name of the variable that `spec` describes, or raise with the candidates."""
    for name, variable in variables.items():
        # A broken link to the data is an error. MATLAB workspaces often hold unrelated variables.
        is_requested = name == spec.name or variable.role is Role.SIGNAL
        require(not (variable.error and is_requested and not variable.from_matlab), variable.error)
    loadable = remove_aliases(variables)
    if spec.name in variables and not variables[spec.name].error:
        target = variables[spec.name]
        loadable = {key: item for key, item in loadable.items() if item.load is not target.load}
        loadable[spec.name] = target
    if not loadable:
        errors = [variable.error for variable in variables.values()]
        raise InputError(" ".join([f"{file_name} holds no array of numbers.", *errors[:3]]))
    if len(loadable) == 1:
        return next(iter(loadable))

    shape_matches = [
        name for name, variable in loadable.items() if spec.accepts_shape(variable.shape)
    ]
    arrays = [name for name, variable in loadable.items() if variable.size > 1]
    eligible = shape_matches or arrays or list(loadable)

    def load_values(name: str) -> Array:
        return load_variable(loadable[name], file_name, max_bytes).squeeze()

    def is_auxiliary(name: str) -> bool:
        return _is_auxiliary(name, loadable[name], spec, partial(load_values, name))

    candidates = [name for name in eligible if not is_auxiliary(name)]
    if spec.name == "mask":
        candidates = [name for name in eligible if _may_be_mask(name, loadable[name])] or candidates
    # If a line's only data has the wrong shape, a position must not be selected instead.
    elif candidates or not spec.is_line or all(map(is_auxiliary, arrays)):
        surplus = _find_surplus_positions(eligible, loadable, spec)
        if surplus := [name for name in surplus if not _is_grid(load_values(name))]:
            others = [name for name in candidates if name not in surplus]
            if not spec.is_line:
                others = [name for name in others if not _is_mesh(load_values(name))]
            candidates = [*surplus, *others]
    if spec.name == "y" and "y" in candidates:
        candidates = _resolve_y(candidates, loadable, file_name, spec, max_bytes)
    elif spec.name in candidates:
        return spec.name
    signals = [name for name in candidates if loadable[name].role is Role.SIGNAL]
    unbatched = [
        name for name in candidates if spec.matches_shape(squeeze_shape(loadable[name].shape))
    ]
    base_names = list(map(get_base_name, candidates))
    named = [candidates[index] for index in spec.find_name_matches(base_names)]
    for matches in (signals, named, unbatched, candidates):
        if len(matches) == 1:
            return matches[0]
    suggestions = candidates or list(dict.fromkeys([*eligible, *arrays]))
    listing = format_names([f"{name} {loadable[name].shape}" for name in suggestions])
    raise InputError(
        f"{file_name} holds several arrays; it has {listing}. Name one, as in "
        f"FILE:{suggestions[0]}."
    )


def _may_be_mask(name: str, variable: Variable) -> bool:
    return variable.dtype.kind == "b" or has_mask_word(get_base_name(name))


def _is_auxiliary(
    name: str, variable: Variable, spec: ArraySpec, load_values: Callable[[], Array]
) -> bool:
    if variable.role is not Role.UNDECLARED:
        return variable.role is Role.AUXILIARY and not (spec.name == "mask" == name)
    base_name = get_base_name(name)
    if base_name == spec.name or spec.matches_name(base_name):
        return False
    if is_position_name(base_name) or is_uncertainty_name(base_name):
        return True
    # A two-phase x may well be boolean.
    return spec.name not in ("x", "mask") and (
        variable.dtype.kind == "b" or is_mask(base_name, load_values)
    )


def _find_surplus_positions(
    eligible: list[str], variables: Variables, spec: ArraySpec
) -> list[str]:
    """Return the variables that are named as positions, but for which no axis is left."""
    if spec.is_line:
        base_names = [get_base_name(name) for name in eligible if name != spec.name]
        surplus = find_surplus_positions(base_names)
    else:
        axes = {normalize_name(get_base_name(name)).partition(" ")[0] for name in variables}
        surplus = [
            name
            for name in map(get_base_name, eligible)
            if {"x", "y"} <= axes and is_position_name(name) and name[0] in "zZ"
        ]
    return [
        name
        for name in eligible
        if get_base_name(name) in surplus and variables[name].role is Role.UNDECLARED
    ]


def _is_mesh(values: Array) -> bool:
    """Whether all rows or all columns are equal."""
    return values.ndim > 1 and (
        np.array_equal(values[1:], values[:-1]) or np.array_equal(values[:, 1:], values[:, :-1])
    )


def _is_grid(values: Array) -> bool:
    """Whether the values are too regular to have been measured."""
    if values.ndim != 1:
        return _is_mesh(values)
    return is_evenly_spaced(values.astype(complex)) or np.array_equal(values[1:], values[:-1])


def _resolve_y(
    candidates: list[str], variables: Variables, file_name: str, spec: ArraySpec, max_bytes: int
) -> list[str]:
    """`y` is the measurement, unless it and `x` could be the coordinates of another array."""
    x_shape = squeeze_shape(variables["x"].shape) if "x" in variables else None
    y_shape = squeeze_shape(variables["y"].shape)
    others = {
        name: squeeze_shape(variables[name].shape)
        for name in candidates
        if normalize_name(name).partition(" ")[0] not in ("x", "y")
    }
    if x_shape is None:
        return ["y"]
    if len(x_shape) == len(y_shape) == 1:
        grids = ((*y_shape, *x_shape), (*x_shape, *y_shape))
        images = [name for name, shape in others.items() if shape[-2:] in grids]
        # For a line, y may be the measurement and the image a forward matrix.
        return ["y"] if not images or spec.quantity else images
    images = [name for name, shape in others.items() if shape[-2:] == x_shape == y_shape]
    if not images:
        return ["y"]
    # The names are ambiguous. A y that varies in both directions may be the measurement.
    y = load_variable(variables["y"], file_name, max_bytes).squeeze()
    return images if _is_mesh(y) else ["y", *images]


def select_channel_variables(variables: Variables, file_name: str, spec: ArraySpec) -> list[str]:
    """Return the variable named after each channel, unless another could hold them all."""
    loadable = remove_aliases(variables)
    names = list(loadable)
    if not spec.quantity or not 1 < len(spec.quantity.channels) <= len(names):
        return []
    try:
        order = match_channels(list(map(get_base_name, names)), spec.quantity.channels, file_name)
    except InputError:
        return []
    keys = [names[index] for index in order]
    others = loadable.keys() - keys
    return [] if any(spec.accepts_shape(loadable[name].shape) for name in others) else keys


def select_b_scans(variables: Variables, file_name: str, spec: ArraySpec) -> list[str]:
    """Return the names of a phase measurement's two complex images, or of one array of both."""
    images = {
        name: variable
        for name, variable in remove_aliases(variables).items()
        if sum(length > 2 for length in variable.shape) == 2
        and len(variable.shape) <= 2 + (2 in variable.shape)
    }
    names = [name for name, variable in images.items() if variable.dtype.kind == "c"]
    # Beside an x, a real y may be a coordinate.
    if spec.name in images and (spec.name in names or "x" not in images):
        return []
    if len(names) < 2:
        return [name for name in names if len(images[name].shape) == 3]
    require(
        spec.any_sign and len(names) == 2,
        f"{file_name} holds B-scans; it has {format_names(names)}. "
        f"Name two in order, as in FILE:{','.join(names[:2])}.",
    )
    return names
