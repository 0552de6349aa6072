"""Read a spectrum's columns from text, a binary file's variables, an array or a mapping."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO, Protocol

import numpy as np
from numpy.typing import ArrayLike

from insonify_sims.io.array_spec import ArraySpec, squeeze_shape
from insonify_sims.io.arrays import load_array
from insonify_sims.io.binary.formats import list_variables
from insonify_sims.io.binary.selection import find_variable, remove_aliases, select_variable
from insonify_sims.io.binary.variables import Variables, load_variable
from insonify_sims.io.errors import translate_errors
from insonify_sims.io.names import get_base_name
from insonify_sims.io.sequences import is_count
from insonify_sims.io.spectrum.columns import (
    FREQUENCY_HEADING,
    LOSS_HEADING,
    MIN_GRID_SIZE,
    Column,
    SpectrumColumns,
    get_column,
    is_frequency_grid,
    is_frequency_heading,
    select_columns,
    select_loss_column,
)
from insonify_sims.io.text.footers import drop_footer, find_footer
from insonify_sims.io.text.lines import Lines, read_lines
from insonify_sims.io.text.numbers import is_number
from insonify_sims.io.text.tables import parse_table
from insonify_sims.problem import Array, InputError, Quantity, require

MAX_SPECTRUM_ROWS = 200_000
MAX_COLUMNS = 64
NUMBER_WITH_UNIT = re.compile(r"[\d.,]*\d ?(k|[km]?hz)", re.I)
VERSUS = re.compile(r"\b(vs|versus|against|function of)\b", re.I)


class ColumnMapping(Protocol):
    """A dict of columns, or a data frame."""

    def __iter__(self) -> Iterator[object]: ...

    def __getitem__(self, heading: Any, /) -> ArrayLike: ...


def read_columns(
    file: BinaryIO, file_name: str, variable: str | None, y: Quantity, max_bytes: int
) -> SpectrumColumns:
    """`variable` is LOSS or FREQUENCY,LOSS. `max_bytes` bounds the file's unpacked size."""
    keys = [key.strip() for key in variable.split(",")] if variable else []
    require(len(keys) <= 2, f"variable must be LOSS or FREQUENCY,LOSS, got {variable!r}.")
    with translate_errors(file_name):
        variables = list_variables(file, file_name, max_bytes)
        if variables is None:
            columns = _read_text_columns(read_lines(file, file_name), file_name, keys, y)
        else:
            columns = _read_variable_columns(variables, file_name, keys, max_bytes)
        if columns:
            return columns
        # The caller converts the loss by its heading, so load_array must not.
        spec = ArraySpec(replace(y, unit=""), keep_positions=True)
        values, notes = load_array(file, file_name, variable, spec, max_bytes)
        columns = split_array_columns(values, y)._replace(notes=notes)
        if columns.frequency:
            return columns
        if not variables:
            heading = keys[0] if keys else ""
        elif keys:
            heading = _get_heading(find_variable(keys[0], variables, file_name), variables)
        else:
            key = select_variable(variables, file_name, spec, max_bytes)
            heading = _get_heading(key, variables)
        return columns._replace(loss=Column(heading, columns.loss.values))


def split_array_columns(array: Array, y: Quantity) -> SpectrumColumns:
    """Two rows or two columns are frequencies and losses, unless they are a batch of y."""
    if array.ndim == 2 and 2 in array.shape and array.dtype.kind in "iuf":
        require(
            array.shape != (2, 2),
            "In a table of shape (2, 2), the frequencies could be a row or a column: add headings.",
        )
        vectors = array.T if array.shape[1] == 2 else array
        columns = [Column("", values) for values in vectors]
        if not _lacks_frequencies(columns, y):
            return select_columns(columns, "the table", [])
    return SpectrumColumns(None, Column("", array))


def read_mapping_columns(table: ColumnMapping) -> SpectrumColumns:
    columns = [Column(str(heading), np.asarray(table[heading])) for heading in table]
    shapes = [column.values.shape for column in columns]
    require(
        len(columns) > 1 and len(set(shapes)) == 1 and len(shapes[0]) == 1,
        f"A table needs at least two columns, all of one length; got shapes {shapes}.",
    )
    return select_columns(columns, "the table", [])


def _lacks_frequencies(columns: list[Column], y: Quantity) -> bool:
    """Whether the columns are as long as y, and certainly none of them holds frequencies."""
    return (
        columns[0].values.shape == y.shape
        and y.shape[0] >= MIN_GRID_SIZE
        and not any(is_frequency_heading(column.heading) for column in columns)
        and not any(is_frequency_grid(column.values) for column in columns)
    )


def _read_text_columns(
    lines: Lines, file_name: str, keys: list[str], y: Quantity
) -> SpectrumColumns | None:
    """Return None for a table that the general reader must interpret, such as a batch."""
    require(
        len(lines.texts) <= MAX_SPECTRUM_ROWS, f"{file_name} has over {MAX_SPECTRUM_ROWS:,} lines."
    )
    _require_plain_frequencies(lines, file_name)
    table = parse_table(lines, file_name, keys)
    if (footer := find_footer(table)) and footer.is_certain:
        table = drop_footer(table, footer)
    notes = table.notes
    is_filled = ~np.isnan(table.values).all(axis=1)
    has_two_rows = is_filled.sum() == 2 and table.values.shape[1] > 2
    has_frequency_row = any(map(is_frequency_heading, table.rows.names[:MAX_COLUMNS]))
    if has_frequency_row or (has_two_rows and not table.columns.has_names):
        table = table.select_rows(is_filled).transpose()
        column_numbers = np.arange(1, table.values.shape[1] + 1)
    else:
        column_numbers = table.columns.numbers
    is_kept = (table.columns.names != "") | ~np.isnan(table.values).all(axis=0)
    if is_kept.sum() > MAX_COLUMNS:
        return None
    table = table.select_columns(is_kept)
    headings = table.columns.names.tolist()
    keys = _renumber_keys(keys, headings, column_numbers[is_kept], file_name)
    columns = list(map(Column, headings, table.values.T, strict=True))
    has_known_heading = any(
        FREQUENCY_HEADING.search(heading) or LOSS_HEADING.search(heading) for heading in headings
    )
    if len(columns) == 2 and not has_known_heading:
        columns = _recover_headings(columns, table.preamble[:MAX_COLUMNS])
    first = columns[0]
    is_index = first.values.shape == y.shape and is_count(first.values)
    if is_index and len(columns) > 1 and not keys and not is_frequency_heading(first.heading):
        columns = columns[1:]
    if len(columns) > 1 and (len(keys) == 2 or not _lacks_frequencies(columns, y)):
        return select_columns(columns, file_name, keys)._replace(notes=notes)
    if len(columns) > 1 and not keys:
        return None
    loss = get_column(columns, keys[-1], file_name) if keys else columns[0]
    return SpectrumColumns(None, loss, notes=notes) if loss.values.shape == y.shape else None


def _require_plain_frequencies(lines: Lines, file_name: str) -> None:
    """A line such as `1.6k,0.3` would otherwise be skipped as a title or a footer."""
    for index, text in enumerate(lines.texts):
        if not NUMBER_WITH_UNIT.match(text.lstrip(' \t"')[:40]):
            continue
        cells = lines.get_cells(index)
        if len(cells) > 1 and NUMBER_WITH_UNIT.fullmatch(cells[0]) and is_number(cells[1]):
            raise InputError(
                f"Line {lines.numbers[index]} of {file_name} has {cells[0]!r}: write plain numbers "
                "in one unit."
            )


def _renumber_keys(
    keys: list[str], headings: list[str], column_numbers: Array, file_name: str
) -> list[str]:
    """A numeric key counts all of the file's columns. Make it count only the numeric ones."""
    new_numbers = {str(number): str(index + 1) for index, number in enumerate(column_numbers)}
    for key in keys:
        require(
            not key.isdecimal() or key in new_numbers or key in headings,
            f"Column {key} of {file_name} holds no numbers; these do: {', '.join(new_numbers)}.",
        )
    return [key if key in headings else new_numbers.get(key, key) for key in keys]


def _recover_headings(columns: list[Column], preamble: tuple[str, ...]) -> list[Column]:
    """Split a header that the separator did not, such as `Freq kHz  Insertion loss dB`."""
    for line in preamble:
        frequency_match = FREQUENCY_HEADING.search(line)
        loss_match = LOSS_HEADING.search(line)
        if not (frequency_match and loss_match):
            continue
        boundary = max(frequency_match.start(), loss_match.start())
        headings = [line[:boundary].strip(), line[boundary:]]
        # A title names the loss first whatever the column order, unless it says "loss versus f".
        if loss_match.start() < frequency_match.start():
            headings = headings[::-1] if VERSUS.search(line) else [line, line]
        return [
            Column(heading, column.values)
            for heading, column in zip(headings, columns, strict=True)
        ]
    return columns


def _get_heading(key: str, variables: Variables, is_frequency: bool = False) -> str:
    """Return the variable's name, with any declared unit in brackets."""
    variable = variables[key]
    unit = variable.unit
    # A unit for a whole group describes either the frequencies or the losses.
    if variable.is_unit_shared and is_frequency_heading(unit) != is_frequency:
        unit = ""
    return f"{key} ({unit})" if unit else key


def _read_variable_columns(
    variables: Variables, file_name: str, keys: list[str], max_bytes: int
) -> SpectrumColumns | None:
    """Return None if no variable holds frequencies."""
    keys = [find_variable(key, variables, file_name) for key in keys]
    distinct_variables = remove_aliases(variables)
    frequency_keys = keys[:-1] or [
        key
        for key, variable in distinct_variables.items()
        if len(squeeze_shape(variable.shape)) == 1 and is_frequency_heading(get_base_name(key))
    ]
    if not frequency_keys:
        return None
    require(
        len(frequency_keys) == 1,
        f"{file_name} has several sets of frequencies: name FILE:FREQUENCY,LOSS.",
    )
    [frequency_key] = frequency_keys
    frequencies = load_variable(variables[frequency_key], file_name, max_bytes).squeeze()
    candidates = keys[-1:] or [
        key
        for key, variable in distinct_variables.items()
        if key != frequency_key and frequencies.size in variable.shape
    ]
    require(candidates, f"{file_name} has no array as long as {frequency_key}.")
    candidates = ["y"] if "y" in candidates else candidates[:MAX_COLUMNS]
    keys_by_heading = {_get_heading(key, variables): key for key in candidates}
    # Only the headings matter for the selection, so no candidate is loaded yet.
    placeholders = [Column(heading, frequencies) for heading in keys_by_heading]
    loss_heading = select_loss_column(placeholders, file_name).heading
    loss_key = keys_by_heading[loss_heading]
    losses = load_variable(variables[loss_key], file_name, max_bytes).squeeze()
    if losses.shape[-1:] != (frequencies.size,):
        losses = losses.T
    require(
        losses.ndim <= 2 and losses.shape[-1:] == frequencies.shape,
        f"In {file_name}, {loss_key} and {frequency_key} differ in length.",
    )
    frequency_heading = _get_heading(frequency_key, variables, is_frequency=True)
    return SpectrumColumns(Column(frequency_heading, frequencies), Column(loss_heading, losses))
