"""Apply units that a file stores as string variables, such as `unit = 'um'` or `y_unit = 'mm'`.

The most specific declaration applies: an array's attribute, then `NAME_unit`, then a unit in the
array's name, then the `unit` of the nearest enclosing group or struct. A unit that may belong to
another array is not applied, but recorded in `Variable.ambiguous_units`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from insonify_sims.io.array_spec import Shape, squeeze_shape
from insonify_sims.io.binary.variables import NUMERIC_KINDS, Role, UnitVariable, Variable, Variables
from insonify_sims.io.names import (
    get_base_name,
    has_mask_word,
    is_position_name,
    is_uncertainty_name,
    parse_unit_variable_name,
)
from insonify_sims.io.units import find_units

MAX_UNIT_VARIABLE_BYTES = 2**16
MAX_AMBIGUOUS_UNITS = 16
TEXT_KINDS = "USO"
GEOMETRY_NAME = re.compile("length|pixel|extent|spacing|grid", re.IGNORECASE)


def apply_unit_variables(variables: Variables) -> Variables:
    """Return the numeric variables, with the units that the string variables declare."""
    arrays = {key: item for key, item in variables.items() if item.dtype.kind in NUMERIC_KINDS}
    units_by_array: dict[str, list[UnitVariable]] = defaultdict(list)
    units_by_group: dict[str, list[UnitVariable]] = defaultdict(list)
    unmatched_units: list[UnitVariable] = []
    unreadable_keys = []
    for key, variable in variables.items():
        subject = parse_unit_variable_name(key)
        if subject is None or variable.dtype.kind not in TEXT_KINDS:
            continue
        units = _load_strings(variable)
        if units is None:
            unreadable_keys.append(key)
        elif not subject:
            units_by_group[_get_group(key)].append(UnitVariable(key, units))
        elif (array_key := _get_group(key) + subject) in arrays:
            units_by_array[array_key].append(UnitVariable(key, units))
        elif not is_position_name(subject) and not GEOMETRY_NAME.search(subject):
            unmatched_units.append(UnitVariable(key, units))
    if not (units_by_array or units_by_group or unmatched_units or unreadable_keys):
        return arrays

    keys_by_group: dict[str | None, list[str]] = defaultdict(list)
    result = dict(arrays)
    for key, variable in arrays.items():
        if named_units := _find_named_units(key, arrays, units_by_array):
            result[key] = _set_unit(variable, named_units)
        elif not variable.unit and not variable.error:
            keys_by_group[_find_enclosing_group(key, units_by_group)].append(key)
    for group, group_units in units_by_group.items():
        if group not in keys_by_group:
            unmatched_units += group_units
    notes = [f"Ignored variable {key!r}, which is not plain text." for key in unreadable_keys[:1]]
    for enclosing_group, keys in keys_by_group.items():
        shared_units = [] if enclosing_group is None else units_by_group[enclosing_group]
        data_shapes = {
            squeeze_shape(arrays[key].shape) for key in keys if _is_data(key, arrays[key])
        }
        for key in keys:
            variable = replace(arrays[key], notes=(*arrays[key].notes, *notes))
            has_unit_in_name = bool(find_units(get_base_name(key)))
            if shared_units and not has_unit_in_name and _is_compatible(variable, data_shapes):
                result[key] = replace(_set_unit(variable, shared_units), is_unit_shared=True)
            else:
                candidates = shared_units[:MAX_AMBIGUOUS_UNITS]
                if not has_unit_in_name:
                    candidates += unmatched_units[:MAX_AMBIGUOUS_UNITS]
                result[key] = replace(variable, ambiguous_units=tuple(candidates))
    return result


def _load_strings(variable: Variable) -> tuple[str, ...] | None:
    """Return None for a variable that is too large, is pickled or holds other objects."""
    if variable.size * variable.dtype.itemsize > MAX_UNIT_VARIABLE_BYTES:
        return None
    try:
        return tuple(_flatten_strings(variable.load()))
    except ValueError:
        return None


def _flatten_strings(value: object) -> list[str]:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return [value.strip()]
    if isinstance(value, np.ndarray) and not value.size:
        # MATLAB stores an empty string as an empty array.
        return [""]
    if isinstance(value, np.ndarray) and value.dtype.kind in TEXT_KINDS:
        return [text for item in value.ravel().tolist() for text in _flatten_strings(item)]
    raise ValueError(f"Expected text, got {type(value).__name__}.")


def _get_group(key: str) -> str:
    """Return the path of the variable's group or struct, with its trailing separator."""
    return key.removesuffix(get_base_name(key))


def _find_named_units(
    key: str, arrays: Variables, units_by_array: dict[str, list[UnitVariable]]
) -> list[UnitVariable]:
    """`y_unit` describes `y`, and also an array such as `y_clean` if it has the same shape."""
    if key in units_by_array:
        return units_by_array[key]
    stem_key = _get_group(key) + get_base_name(key).partition("_")[0]
    is_variant = stem_key in units_by_array and arrays[stem_key].shape == arrays[key].shape
    if is_variant and not arrays[key].unit and not find_units(get_base_name(key)):
        return units_by_array[stem_key]
    return []


def _find_enclosing_group(key: str, groups: dict[str, list[UnitVariable]]) -> str | None:
    ends = [0, *(separator.end() for separator in re.finditer("[./]", key))]
    return next((key[:end] for end in reversed(ends) if key[:end] in groups), None)


def _set_unit(variable: Variable, unit_variables: list[UnitVariable]) -> Variable:
    """An attribute, or else the first declaration, applies. The others must agree with it."""
    variable = replace(variable, ambiguous_units=tuple(unit_variables[:MAX_AMBIGUOUS_UNITS]))
    if variable.unit:
        return variable
    units = unit_variables[0].units
    return replace(
        variable,
        unit=" ".join(dict.fromkeys(units)).strip(),
        channel_units=units if len(units) > 1 else (),
    )


def _is_data(key: str, variable: Variable) -> bool:
    """Whether the array is more than a scalar, a coordinate, an uncertainty or a mask."""
    name = get_base_name(key)
    return not (
        variable.size <= 1
        or variable.dtype.kind == "b"
        or variable.role is Role.AUXILIARY
        or is_position_name(name)
        or is_uncertainty_name(name)
        or has_mask_word(name)
        or GEOMETRY_NAME.search(name)
    )


def _is_compatible(variable: Variable, shapes: Iterable[Shape]) -> bool:
    """Whether all could be the same quantity as `variable`: equal but for batch axes."""
    variable_shape = squeeze_shape(variable.shape)
    for shape in shapes:
        shorter, longer = sorted([shape, variable_shape], key=len)
        if shorter not in (longer[: len(shorter)], longer[len(longer) - len(shorter) :]):
            return False
    return True
