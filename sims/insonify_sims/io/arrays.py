"""Load one array from an open file of any supported format."""

from collections.abc import Sequence
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from insonify_sims.io.array_spec import ArraySpec, LoadedArray, Shape
from insonify_sims.io.binary.formats import list_variables
from insonify_sims.io.binary.selection import (
    find_variable,
    select_b_scans,
    select_channel_variables,
    select_variable,
)
from insonify_sims.io.binary.variables import Variable, Variables, load_variable
from insonify_sims.io.conversion import Declaration, convert_units
from insonify_sims.io.errors import translate_errors
from insonify_sims.io.names import format_names, get_base_name
from insonify_sims.io.sequences import is_count, is_evenly_spaced
from insonify_sims.io.text.parser import load_text
from insonify_sims.problem import Array, InputError, Quantity, require

MAX_ARRAY_BYTES = 2**32
MAX_MISMATCHED_SIZE = 2**19
"""A smaller array of the wrong shape is loaded, as its caller may use it or explain more."""
MIN_POSITION_COUNT = 4
B_SCAN_NAMES = ["the complex B-scan before compression", "the one after it"]


def load_array(
    file: BinaryIO,
    file_name: str,
    variable: str | None,
    spec: ArraySpec,
    max_bytes: int = MAX_ARRAY_BYTES,
) -> LoadedArray:
    """Load the array that `spec` describes.

    `file_name` is used in messages. `variable` names a variable or column, or several with
    commas between them. `max_bytes` bounds the array's size in double precision.
    """
    if variable and "," in variable and spec.quantity:
        return _join_variables(file, file_name, variable.split(","), spec, spec.quantity, max_bytes)
    with translate_errors(file_name):
        variables = list_variables(file, file_name, max_bytes)
        if variables is None:
            return load_text(file, file_name, variable, spec)
        if variable:
            key = find_variable(variable, variables, file_name)
            return _load_selected(key, variables[key], file_name, spec, max_bytes)
        if spec.quantity and (keys := select_channel_variables(variables, file_name, spec)):
            values, notes = _join_variables(file, file_name, keys, spec, spec.quantity, max_bytes)
            return LoadedArray(values, (f"Read variables {format_names(keys)}.", *notes))
        keys = select_b_scans(variables, file_name, spec) if spec.is_phase else []
        if len(keys) == 2:
            before, after = (
                load_variable(variables[key], file_name, max_bytes // 2) for key in keys
            )
            note = f"Read variables {keys[0]!r} and {keys[1]!r} as the two B-scans."
            return LoadedArray(
                stack_b_scans(before, after, f"The complex arrays of {file_name}"), (note,)
            )
        key = keys[0] if keys else select_variable(variables, file_name, spec, max_bytes)
        values, notes = _load_selected(key, variables[key], file_name, spec, max_bytes)
        return LoadedArray(values, (*_describe_selection(key, variables), *notes))


def load_variables(
    file: BinaryIO, file_name: str, names: Sequence[str], max_bytes: int
) -> list[Array] | None:
    """Return the variables `names` as they are stored, or None unless the file has them all."""
    with translate_errors(file_name):
        variables = list_variables(file, file_name, max_bytes) or {}
        if not variables.keys() >= set(names):
            return None
        return [load_variable(variables[name], file_name, max_bytes / len(names)) for name in names]


def _describe_selection(key: str, variables: Variables) -> list[str]:
    notes = [f"Read variable {key!r}."] if len(variables) > 1 else []
    if skipped := [name for name, variable in variables.items() if variable.error]:
        notes.append(f"Skipped {format_names(skipped)}, as no numeric array is stored for them.")
    return notes


def _load_selected(
    key: str, variable: Variable, file_name: str, spec: ArraySpec, max_bytes: int
) -> LoadedArray:
    quantity = spec.quantity
    is_b_scan = spec.is_phase and variable.dtype.kind == "c"
    if quantity and variable.size > MAX_MISMATCHED_SIZE:
        _require_accepted_shape(variable.shape, is_b_scan, file_name, spec, quantity)
    values = load_variable(variable, file_name, max_bytes)
    notes = variable.notes
    if spec.is_line and spec.name == "y" and key != spec.name and not spec.keep_positions:
        values, position_notes = _drop_positions(values, spec)
        notes += position_notes
    values = spec.arrange_axes(values, file_name, variable.from_matlab)
    if not quantity or is_b_scan:
        return LoadedArray(values, notes)
    if variable.ascending_rows and len(quantity.grid) == 2:
        notes += (
            f"Coordinate {variable.ascending_rows!r} ascends; the rows keep the file's order, with "
            "the first on top.",
        )
    if spec.name == "mask" and variable.is_unit_shared:
        # The group's unit describes the data, not its mask.
        return LoadedArray(values, notes)
    values, unit_notes = _convert_variable(values, key, variable, file_name, spec, quantity)
    return LoadedArray(values, (*notes, *unit_notes))


def _require_accepted_shape(
    shape: Shape, is_b_scan: bool, file_name: str, spec: ArraySpec, quantity: Quantity
) -> None:
    shapes = [shape]
    if is_b_scan:
        pair_axes = [axis for axis, length in enumerate(shape) if length == 2]
        shapes += [(*shape[:axis], *shape[axis + 1 :]) for axis in pair_axes]
    if any(map(spec.accepts_shape, shapes)):
        return
    message = (
        f"{file_name} has an array of shape {shape}, but {quantity.name} has shape "
        f"{quantity.shape}."
    )
    if quantity.extent and spec.name == "y" and not spec.any_grid:
        message += " For a scan on another grid, give pixel or extent."
    raise InputError(message)


def _convert_variable(
    values: Array, key: str, variable: Variable, file_name: str, spec: ArraySpec, quantity: Quantity
) -> tuple[Array, list[str]]:
    """Convert from the variable's declared units to the quantity's. Return notes too."""
    label = repr(key) if key.strip("0123456789") else "the values"
    axis = -len(quantity.shape)
    channel_count = len(quantity.channels)
    has_channel_axis = values.ndim >= -axis and values.shape[axis] == channel_count
    has_mixed_units = len(set(quantity.units)) > 1
    if has_channel_axis and len(variable.channel_units) == channel_count:
        declared_units = [unit.strip("-") for unit in variable.channel_units]
    elif has_mixed_units and variable.unit:
        unit = variable.unit[:40]
        return values, [f"Did not convert {label} from {unit!r}: the channels differ in unit."]
    elif has_mixed_units:
        declared_units = [""] * channel_count
    else:
        candidates = _list_ambiguous_units(variable)
        heading = get_base_name(key)
        declaration = Declaration(label, quantity.units[0], heading, variable.unit, candidates)
        return convert_units(values, [declaration], axis, file_name, spec)
    declarations = [
        Declaration(
            channel,
            quantity.units[index],
            unit=declared_units[index],
            ambiguous_units=_list_ambiguous_units(variable, index, channel_count),
        )
        for index, channel in enumerate(quantity.channels)
    ]
    return convert_units(values, declarations, axis, file_name, spec)


def _list_ambiguous_units(
    variable: Variable, channel_index: int = 0, channel_count: int = 0
) -> tuple[tuple[str, str], ...]:
    """Return the name and unit of each string variable that may describe this channel."""
    candidates: list[tuple[str, str]] = []
    for key, units in variable.ambiguous_units:
        channel_units = [units[channel_index]] if len(units) == channel_count else units
        candidates += [(key, unit) for unit in channel_units]
    return tuple(candidates)


def _drop_positions(values: Array, spec: ArraySpec) -> LoadedArray:
    """Read two rows or columns as a line's positions and values, or else note the batch."""
    if values.ndim != 2 or 2 not in values.shape or spec.matches_shape(values.shape):
        return LoadedArray(values, ())
    noun = "row" if len(values) == 2 else "column"
    first, second = values if noun == "row" else values.T
    if len(first) < MIN_POSITION_COUNT or not spec.matches_shape(first.shape):
        return LoadedArray(values, ())
    is_first_even = is_evenly_spaced(first.astype(complex))
    is_second_even = is_evenly_spaced(second.astype(complex))
    if is_first_even and (not is_second_even or is_count(first)):
        return LoadedArray(second, (f"Dropped {noun} 1 as positions.",))
    is_batch = noun == "row" or not spec.any_grid
    return LoadedArray(values, (f"Read 2 {noun}s as a batch.",) if is_batch else ())


def _join_variables(
    file: BinaryIO,
    file_name: str,
    keys: list[str],
    spec: ArraySpec,
    quantity: Quantity,
    max_bytes: int,
) -> LoadedArray:
    """Join a variable for each channel, each real and imaginary part, or each B-scan."""
    part_names = B_SCAN_NAMES if spec.is_phase else [part.name for part in quantity.parts]
    has_complex_arrays = quantity.is_complex and len(keys) == len(quantity.channels)
    count_error = (
        f"Name one variable, or one for each of: {'; '.join(part_names)}. Got {len(keys)}."
    )
    require(len(keys) == len(part_names) or has_complex_arrays, count_error)
    if has_complex_arrays:
        units = list(quantity.units)
    elif spec.is_phase:
        units = ["", ""]
    else:
        units = [part.unit for part in quantity.parts]
    parts = [
        load_array(
            file,
            file_name,
            key.strip(),
            replace(spec, quantity=Quantity("", unit, quantity.grid or (1,)), other_shapes=()),
            max_bytes // len(keys),
        )
        for key, unit in zip(keys, units, strict=True)
    ]
    arrays = [part.values for part in parts]
    notes = tuple(dict.fromkeys(note for part in parts for note in part.notes))
    if spec.is_phase:
        return LoadedArray(
            stack_b_scans(arrays[0], arrays[1], f"Those arrays of {file_name}"), notes
        )
    require(
        len({array.shape for array in arrays}) == 1, f"Those arrays of {file_name} differ in shape."
    )
    if has_complex_arrays:
        require(all(map(np.iscomplexobj, arrays)), count_error)
    elif quantity.is_complex:
        arrays = [real + 1j * imag for real, imag in zip(arrays[::2], arrays[1::2], strict=True)]
    if not quantity.grid:
        return LoadedArray(np.column_stack([array.ravel() for array in arrays]).squeeze(), notes)
    values = np.stack(arrays, -1 - len(quantity.grid)) if quantity.channels else arrays[0]
    return LoadedArray(values, notes)


def stack_b_scans(before: Array, after: Array, label: str) -> Array:
    """Stack two complex images as [..., 2, rows, columns]. `label` names them in errors."""
    require(
        np.iscomplexobj(before) and np.iscomplexobj(after),
        f"{label} must both be complex B-scans. Otherwise pass one image of the phase difference.",
    )
    require(
        before.shape == after.shape and before.ndim >= 2,
        f"{label} must be images of one shape, not {before.shape} and {after.shape}.",
    )
    return np.stack([before, after], axis=-3)
