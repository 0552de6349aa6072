"""Decide which of a table's rows and columns hold the values that a spec describes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from insonify_sims.io.array_spec import ArraySpec, LoadedArray
from insonify_sims.io.channels import (
    declare_channels,
    match_channels,
    require_unnamed,
)
from insonify_sims.io.conversion import (
    Declaration,
    convert_units,
    describe_unapplied_unit,
)
from insonify_sims.io.names import (
    MAX_LISTED,
    MAX_NAME_LENGTH,
    are_consecutive_letters,
    find_surplus_positions,
    format_names,
    is_index_name,
    is_mask,
    is_position_name,
    is_statistic_name,
    is_uncertainty_name,
    normalize_name,
    split_words,
    strip_unit,
)
from insonify_sims.io.sequences import is_count, is_evenly_spaced
from insonify_sims.io.text.positions import (
    Evidence,
    assess_axes,
    drop_position_axes,
    drop_position_column,
    require_sorted_positions,
)
from insonify_sims.io.text.tables import Axis, Table
from insonify_sims.io.units import find_units
from insonify_sims.problem import Array, InputError, Quantity, require

MAX_NAMED_COLUMNS = 64
"""A table with more is a batch or an image, whose headings are not classified one by one."""
MAX_NARROW_COLUMNS = 5
MAX_DISTINCT_UNITS = 16
MAX_TITLES = 16
TITLE = re.compile(r"[^,;(\[]+[(\[][^()\[\]]+[)\]]\W*")


def fits_spec(values: Array, spec: ArraySpec) -> bool:
    return (
        not spec.quantity
        or spec.matches_shape(values.shape)
        or spec.matches_shape(values.shape[1:])
    )


def interpret_table(table: Table, file_name: str, key: str | None, spec: ArraySpec) -> LoadedArray:
    quantity = spec.quantity
    if quantity and quantity.grid and not key:
        _require_sorted(table, file_name, spec, quantity)
    if key:
        table = _select_key(table, key, file_name, spec)
    elif (
        quantity
        and quantity.channels
        and (loaded := _read_channels(table, file_name, spec, quantity))
    ):
        return loaded
    elif quantity and len(quantity.shape) == 1 and not _fits_matrix(table.values.shape, spec):
        table = _arrange_lines(table, file_name, spec, quantity)
    else:
        table = _arrange_grid(table, file_name, spec)
    values = table.values
    is_vector = values.shape[1] == 1 or (len(values) == 1 and not spec.stack)
    if quantity and quantity.channels and not key:
        table = _apply_file_order(table, file_name, spec, quantity)
    elif quantity:
        arranged = spec.arrange_axes(values.ravel() if is_vector else values, file_name)
        if fits_spec(arranged, spec):
            table = _convert_table(table, file_name, spec, quantity.units[0])
    values = table.values.ravel() if is_vector else table.values
    return LoadedArray(spec.arrange_axes(values, file_name), table.notes)


def _require_sorted(table: Table, file_name: str, spec: ArraySpec, quantity: Quantity) -> None:
    """Check the named positions that run along the quantity's grid, not those of a batch."""
    for oriented in (table, table.transpose()):
        height, width = oriented.values.shape
        is_along_grid = height in quantity.grid and not spec.matches_shape((width - 1,))
        if spec.any_grid:
            is_along_grid = len(quantity.grid) > 1 or height > width
        names = oriented.columns.names[:MAX_NAMED_COLUMNS].tolist()
        if not is_along_grid or width < 2 or are_consecutive_letters(names):
            continue
        data_names = {spec.name, *map(normalize_name, (quantity.name, *quantity.channels))}
        indices = [
            index
            for index, heading in enumerate(names)
            if is_position_name(heading)
            and not is_index_name(heading)
            and normalize_name(heading) not in data_names
            and (len(heading) > 1 or not index or width <= MAX_NARROW_COLUMNS)
        ]
        require_sorted_positions(oriented, indices, file_name)


def _fits_matrix(shape: tuple[int, ...], spec: ArraySpec) -> bool:
    return not spec.any_grid and shape in spec.shapes


def find_column(headings: Sequence[str], numbers: Sequence[int], key: str) -> int | None:
    """Return the index for a heading, for one without its unit, or for a number in the file."""
    if key in headings:
        return list(headings).index(key)
    for index, heading in enumerate(headings):
        if heading and strip_unit(heading).lower() == key.lower():
            return index
    return list(numbers).index(int(key)) if key.isdecimal() and int(key) in numbers else None


def format_columns(columns: Axis) -> str:
    numbers = list(map(str, columns.numbers[: MAX_LISTED + 1]))
    return format_names(columns.names[: MAX_LISTED + 1].tolist()) or format_names(numbers)


def _select_key(table: Table, key: str, file_name: str, spec: ArraySpec) -> Table:
    column = find_column(table.columns.names.tolist(), table.columns.numbers.tolist(), key)
    if column is not None:
        return _drop_count_header(table, spec).select_columns([column])
    row = find_column(table.rows.names.tolist(), [], key)
    if row is None:
        raise InputError(
            f"{file_name} has no column {key!r}; it has {format_columns(table.columns)}."
        )
    return _drop_named_columns(table.select_rows([row]), spec)


def _drop_count_header(table: Table, spec: ArraySpec) -> Table:
    """pandas labels unnamed columns 0, 1, 2..."""
    height, width = table.values.shape
    first_row = table.values[0, int(np.isnan(table.values[0, 0])) :]
    if height < 2 or table.columns.has_names or not is_count(first_row):
        return table
    is_header = (len(first_row) > 2 or len(first_row) < width) and not is_count(table.values[1])
    if spec.quantity and not spec.any_grid:
        is_header = not spec.matches_shape((height,)) and (is_header or not first_row[0])
        is_header &= len(first_row) > 2 or spec.matches_shape((height - 1,))
    if not is_header:
        return table
    note = f"Dropped {table.rows.describe(0)}, which numbers the columns."
    return table.select_rows(slice(1, None)).add_notes(note)


def _drop_named_columns(table: Table, spec: ArraySpec) -> Table:
    """Drop the columns that are named as positions, uncertainties or masks."""
    names = table.columns.names.tolist()
    if not 1 < len(names) <= MAX_NAMED_COLUMNS or are_consecutive_letters(names):
        return table
    labels = list(map(normalize_name, names))
    if (
        labels in (["x", "y"], ["x", "y", "z"])
        and spec.matches_shape((len(labels),))
        and not spec.any_grid
    ):
        return table
    # Among many columns, single letters may just label the sensors.
    is_position = [
        is_position_name(name) and (len(label) > 1 or not index or len(names) <= MAX_NARROW_COLUMNS)
        for index, (name, label) in enumerate(zip(names, labels, strict=True))
    ]
    is_position[0] |= not names[0] and all(names[1:]) and is_count(table.values[:, 0])
    is_batch = spec.matches_shape((len(names) - sum(is_position),)) and (
        not spec.any_grid or len(names) > len(table.values)
    )
    if spec.is_line and not is_batch:
        # A line has one axis, so a second position, such as a crosshead's, may be the measurement.
        other_names = [name for name in names if normalize_name(name) != spec.name]
        for surplus in find_surplus_positions(other_names):
            is_position[names.index(surplus)] = False
    is_dropped = [
        (position or is_uncertainty_name(name) or is_mask(name, partial(np.asarray, column)))
        and label != spec.name
        and not spec.matches_name(name)
        for name, label, position, column in zip(
            names, labels, is_position, table.values.T, strict=True
        )
    ]
    if all(is_dropped):
        return table
    for index in reversed(np.flatnonzero(is_dropped).tolist()):
        if is_position[index]:
            table = drop_position_column(table, index)
        else:
            note = f"Dropped {table.columns.describe(index)}, by its name."
            table = table.select_columns(np.arange(table.values.shape[1]) != index).add_notes(note)
    return table


def _read_channels(
    table: Table, file_name: str, spec: ArraySpec, quantity: Quantity
) -> LoadedArray | None:
    """Return the columns or rows that are named after the channels, if any are."""
    table = _recover_header(table, quantity.channels)
    for oriented in (table, table.transpose()):
        if not oriented.columns.has_names:
            continue
        if order := match_channels(oriented.columns.names.tolist(), quantity.channels, file_name):
            break
    else:
        return None
    selected = oriented.select_columns(order)
    if oriented is not table or not quantity.grid:
        selected = _drop_named_columns(selected.transpose(), spec).transpose()
    headings = selected.columns.names.tolist()
    notes = list(selected.notes)
    if list(map(strip_unit, oriented.columns.names)) != list(quantity.channels):
        notes.append(f"Read {', '.join(quantity.channels)} from {format_names(headings)}.")
    if len(selected.values) == 1 and oriented is not table:
        # In a list of names and values, the unit may be in the values' heading.
        headings = [f"{selected.rows.names[0]} {heading}" for heading in headings]
    declarations = declare_channels(headings, quantity)
    values, unit_notes = convert_units(selected.values, declarations, 1, file_name, spec)
    if quantity.grid:
        values = values.T
    elif len(values) == 1:
        values = values[0]
    return LoadedArray(spec.arrange_axes(values, file_name), (*notes, *unit_notes))


def _recover_header(table: Table, channels: Sequence[str]) -> Table:
    """Split a header that the separator did not, such as `f2 kHz f1 kHz`, at the channels."""
    if table.columns.has_names or not table.preamble or len(channels) != table.values.shape[1]:
        return table
    line = table.preamble[-1].strip()
    matches = [re.search(rf"(?<!\w){re.escape(name)}(?![^\W_])", line, re.I) for name in channels]
    starts = sorted({match.start() for match in matches if match})
    if len(starts) < len(channels) or starts[0]:
        return table
    ends = [*starts[1:], len(line)]
    headings = [line[start:end].strip() for start, end in zip(starts, ends, strict=True)]
    names = np.array(headings, object)
    return replace(table, columns=replace(table.columns, names=names))


def _apply_file_order(table: Table, file_name: str, spec: ArraySpec, quantity: Quantity) -> Table:
    """Check and convert channels that the table does not name."""
    count = len(quantity.channels)
    shape = table.values.shape
    if count == 1:
        return _convert_table(table, file_name, spec, quantity.units[0])
    is_along_rows = shape[0] == count and (bool(quantity.grid) or shape[1] == 1)
    oriented = table.transpose() if is_along_rows else table
    if oriented.values.shape[1] != count:
        return table
    names = oriented.columns.names.tolist()
    require_unnamed(names, quantity.channels, file_name)
    if len(oriented.values) == 1:
        names = [f"{oriented.rows.names[0]} {heading}" for heading in names]
    values, notes = convert_units(
        oriented.values, declare_channels(names, quantity), 1, file_name, spec
    )
    table = table.replace_values(values.T if is_along_rows else values)
    return table.add_notes(f"Read {', '.join(quantity.channels)} in the file's order.", *notes)


def _arrange_lines(table: Table, file_name: str, spec: ArraySpec, quantity: Quantity) -> Table:
    """Return one column, or a row for each measurement."""
    if not table.columns.has_names and min(assess_axes(table, is_batch=True)) == Evidence.DECLARED:
        table = drop_position_axes(table, file_name, None)
        has_positions = True
    else:
        names = table.columns.names[:MAX_NAMED_COLUMNS].tolist()
        if not quantity.channels or len(names) != len(quantity.channels):
            table = _drop_named_columns(table, spec)
        if not quantity.channels and table.values.shape[1] > 1:
            table = _drop_named_columns(table.transpose(), spec).transpose()
        dropped_names = set(names) - set(table.columns.names[:MAX_NAMED_COLUMNS])
        has_positions = any(
            is_position_name(name) and not is_index_name(name) for name in dropped_names
        )

    height, width = table.values.shape
    if spec.any_grid:
        is_columns = width == 1 or (height > width and (width <= 3 or has_positions))
    else:
        has_row_length = spec.matches_shape((width,)) or (
            spec.matches_shape((width - 1,)) and width > 2
        )
        is_columns = not has_row_length and (
            spec.matches_shape((height,)) or spec.matches_shape((height - 1,))
        )
    if is_columns or (width == 1 and not spec.matches_shape((1,))):
        return _select_line_column(_drop_count_header(table, spec), file_name, spec, has_positions)

    table = _drop_statistic_columns(table)
    if quantity.channels:
        # Named scalars have no positions, and a row of them may be evenly spaced by chance.
        table = _drop_count_header(table, ArraySpec(None))
        if (
            spec.matches_shape((table.values.shape[1] - 1,))
            and assess_axes(table, is_batch=True)[1]
        ):
            table = drop_position_column(table)
    else:
        fits_shape = None if spec.any_grid else lambda shape: spec.matches_shape(shape[1:])
        table = drop_position_axes(table, file_name, fits_shape, is_batch=True)
    height, width = table.values.shape
    if not spec.matches_shape((width,)) and spec.matches_shape((height,)):
        return _select_line_column(table, file_name, spec, has_positions)
    if height > 1 and spec.matches_shape((width,)):
        return table.add_notes(f"Read {height:,} rows as a batch.")
    return table


def _select_line_column(
    table: Table, file_name: str, spec: ArraySpec, has_positions: bool
) -> Table:
    named = spec.find_name_matches(table.columns.names[:MAX_NAMED_COLUMNS].tolist())
    if len(named) == 1 and table.values.shape[1] > 1:
        return table.select_columns(named).add_notes(f"Read {table.columns.describe(named[0])}.")
    if (
        table.values.shape[1] == 2
        and not has_positions
        and not spec.matches_name(table.columns.names[0])
        and (is_evenly_spaced(table.values[:, 0]) or is_count(table.values[:, 0]))
    ):
        return drop_position_column(table)
    heading = table.columns.names[0]
    require(
        table.values.shape[1] > 1
        or has_positions
        or not is_position_name(heading)
        or normalize_name(heading) == spec.name
        or spec.matches_name(heading)
        or not is_evenly_spaced(table.values[:, 0]),
        f"{file_name} holds only positions, in {table.columns.describe(0)}. If these are the "
        "measured values, name the column, as in FILE:COLUMN.",
    )
    # Columns beside each other may be anything, such as uneven times and their values.
    require(
        table.values.shape[1] == 1 or not spec.matches_shape(table.values.shape[:1]),
        f"{file_name} has several columns ({format_columns(table.columns)}). Name one, as in "
        "FILE:COLUMN.",
    )
    return table


def _drop_statistic_columns(table: Table) -> Table:
    while table.values.shape[1] > 2 and is_statistic_name(table.columns.names[-1]):
        if all(map(is_statistic_name, table.columns.names[:3])) or len(table.notes) > 16:
            break
        note = f"Dropped {table.columns.describe(-1)}, by its name."
        table = table.select_columns(slice(-1)).add_notes(note)
    return table


def _arrange_grid(table: Table, file_name: str, spec: ArraySpec) -> Table:
    quantity = spec.quantity
    if not quantity:
        return drop_position_axes(table, file_name, None, is_batch=spec.stack, is_strict=False)
    if len(quantity.grid) == 2 and table.values.shape != quantity.shape:
        require(
            not _is_point_list(table.values),
            f"{file_name} seems to list points with their coordinates: save the values as a grid.",
        )
    table = _drop_statistic_columns(table)
    names = table.columns.names
    if (
        len(names) > 2
        and len(names[-1]) > 1
        and is_position_name(names[-1])
        and names[-1] != names[-2]
    ):
        table = drop_position_column(table, len(names) - 1)
    if spec.any_grid and quantity.channels:
        count = len(quantity.channels)
        return drop_position_axes(table, file_name, lambda shape: count in shape)
    table = drop_position_axes(table, file_name, None if spec.any_grid else spec.accepts_shape)
    shape = table.values.shape
    require(
        spec.matches_shape(shape)
        or spec.matches_shape(shape[1:])
        or not spec.matches_shape(shape[:1])
        or shape[1] == 1,
        f"{file_name} has several columns ({format_columns(table.columns)}). Name one, as in "
        "FILE:COLUMN.",
    )
    return table


def _is_point_list(values: Array) -> bool:
    return len(values) > 8 * values.shape[1] > 16 and all(
        4 * len(np.unique(column)) < len(values) for column in values.T[:2]
    )


def _convert_table(table: Table, file_name: str, spec: ArraySpec, target_unit: str) -> Table:
    """Convert by the units in the headings, in the rows' names, or else in a title."""
    for axis_index, axis in ((1, table.columns), (0, table.rows)):
        if not axis.has_names:
            continue
        if len(axis.names) == 1:
            heading = axis.names[0]
            declarations = [Declaration(repr(strip_unit(heading)[:40]), target_unit, heading)]
        else:
            suffixes = list(map(_get_value_unit, axis.names))
            if len(set(suffixes)) > MAX_DISTINCT_UNITS:
                continue
            suffixes = suffixes[:1] if len(set(suffixes)) == 1 else suffixes
            declarations = [Declaration("the values", target_unit, suffix) for suffix in suffixes]
        values, notes = convert_units(table.values, declarations, axis_index, file_name, spec)
        is_declared = any(target_unit in find_units(item.heading) for item in declarations)
        if notes or is_declared:
            return table.replace_values(values).add_notes(*notes)
    return _convert_by_title(table, file_name, spec, target_unit)


def _convert_by_title(table: Table, file_name: str, spec: ArraySpec, target_unit: str) -> Table:
    """A title or a corner gives the values' unit for certain only under the quantity's name."""
    titles = [
        text[:MAX_NAME_LENGTH].strip(' "')
        for text in (table.corner_label, *table.preamble[::-1][:MAX_TITLES])
    ]
    for title in titles:
        if spec.matches_name(title) and TITLE.fullmatch(title):
            declaration = Declaration(repr(strip_unit(title)), target_unit, title)
            values, notes = convert_units(table.values, [declaration], 0, file_name, spec)
            return table.replace_values(values).add_notes(*notes)
    for title in titles:
        is_about_positions = any(map(is_position_name, split_words(title).split()))
        if not is_about_positions and (note := describe_unapplied_unit(title, target_unit)):
            return table.add_notes(note)
    return table


def _get_value_unit(heading: str) -> str:
    """Return `(um)` for `line 3 (um)`, but nothing for a position such as `x = 3 (mm)`."""
    label = strip_unit(heading)
    stem = label.rstrip("0123456789.,+-=_ ")
    return "" if not stem or is_position_name(stem) else heading[len(label) :]
