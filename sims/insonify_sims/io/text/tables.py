"""Find the table of numbers among a text file's lines, in time linear in their length."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import NamedTuple, Self

import numpy as np

from insonify_sims.io.names import is_position_name, is_statistic_name, is_time_name, normalize_name
from insonify_sims.io.sequences import is_monotonic
from insonify_sims.io.text.headers import parse_header
from insonify_sims.io.text.lines import Lines, split_rows
from insonify_sims.io.text.numbers import (
    MAX_INSPECTED_CELLS,
    can_parse,
    is_named_value,
    is_number,
    is_numeric,
    parse_cell,
    parse_cells,
)
from insonify_sims.io.units import is_unit_cell
from insonify_sims.problem import Array, InputError, require

SAMPLED_LINES = 50
MAX_SURROUNDING_LINES = 10_000
MAX_FOOTER_LINES = 16
BLOCK_CELLS = 2**16
UNIT_HEADINGS = ("unit", "units", "uom", "einheit", "unité")
MAX_UNIT_COLUMNS = 8


@dataclass(frozen=True)
class Axis:
    """A table's rows or its columns. Each array has an entry for each."""

    noun: str
    """`line` or `column`, for messages."""
    names: Array
    numbers: Array
    """In the file, from 1."""
    is_blank: Array

    def select(self, index: slice | Array | list[int]) -> Self:
        return replace(
            self,
            names=self.names[index],
            numbers=self.numbers[index],
            is_blank=self.is_blank[index],
        )

    def describe(self, index: int) -> str:
        label = f"{self.noun} {self.numbers[index]}"
        name = self.names[index][:40]
        return f"{label} ({name!r})" if name else label

    @property
    def has_names(self) -> bool:
        return bool((self.names != "").any())


@dataclass(frozen=True)
class Table:
    values: Array
    rows: Axis
    columns: Axis
    notes: tuple[str, ...] = ()
    corner_label: str = ""
    """The first cell if it is text, between a row and a column of positions."""
    preamble: tuple[str, ...] = ()
    """The lines above the numbers."""

    def select_rows(self, index: slice | Array | list[int]) -> Self:
        return replace(self, values=self.values[index], rows=self.rows.select(index))

    def select_columns(self, index: slice | Array | list[int]) -> Self:
        return replace(self, values=self.values[:, index], columns=self.columns.select(index))

    def transpose(self) -> Self:
        return replace(self, values=self.values.T, rows=self.columns, columns=self.rows)

    def replace_values(self, values: Array) -> Self:
        return replace(self, values=values)

    def add_notes(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))


def parse_table(lines: Lines, file_name: str, data_labels: Collection[str] = ()) -> Table:
    """Return the numeric columns. Rows named in `data_labels` are never taken for a footer."""
    texts = lines.texts
    separator = lines.separator
    padding = f' \t"{separator}'
    is_blank = np.array([not text.strip(padding) for text in texts])
    filled = np.flatnonzero(~is_blank)
    sample = _sample_numeric_rows(lines, filled, file_name)
    width = len(sample[0])
    is_text = _find_text_columns(sample)
    has_trailing = 2 * sum(not cells[-1] for cells in sample) >= len(sample)

    first = _find_data_line(lines, filled, is_text)
    last = _find_data_line(lines, filled[::-1], is_text)
    if first is None or last is None:
        raise InputError(
            f"{file_name} holds no table of numbers within {MAX_SURROUNDING_LINES:,} lines of its "
            "start and end."
        )
    last = _skip_labeled_footer(lines, filled[first <= filled], last, is_text, data_labels)
    footer = filled[filled > last]
    notes = [f"Skipped the footer from line {lines.numbers[footer[0]]}."] if len(footer) else []
    above = filled[filled < first]
    preamble = tuple(texts[index] for index in above)
    header = parse_header(list(preamble[-SAMPLED_LINES:]), separator, width, has_trailing)

    has_corner_label = not is_text[0] and _starts_with_corner_label(lines.get_cells(first))
    # Blank rows at either end may be missing values; those before a footer are not.
    start = above[-1] + 1 if len(above) else 0
    indices = np.arange(start, last + 1 if len(footer) else len(texts))
    if preamble:
        repeated = set(preamble)
        indices = indices[[texts[index] not in repeated for index in indices.tolist()]]
    require(
        len(indices) * width <= 4 * sum(map(len, texts)) + BLOCK_CELLS,
        f"Most lines of {file_name} have far fewer than the {width} values of its longest ones.",
    )
    body = _TableBody(
        lines, indices[~is_blank[indices]], is_text, has_trailing, has_corner_label, file_name
    )
    numbers = body.parse_numbers()
    values = np.full((len(indices), numbers.shape[1]), np.nan, numbers.dtype)
    values[~is_blank[indices]] = numbers
    row_names = np.full(len(indices), "", object)
    unit_columns = body.read_unit_columns(header)
    row_names[~is_blank[indices]] = body.read_row_names(unit_columns)
    headings = np.array(_append_units(header, unit_columns), object)[~is_text]
    is_blank_column = body.is_blank_column & (headings == "")
    return Table(
        values,
        Axis("line", row_names, lines.numbers[indices], is_blank[indices]),
        Axis("column", headings, np.flatnonzero(~is_text) + 1, is_blank_column),
        tuple(notes),
        lines.get_cells(first)[0] if has_corner_label else "",
        preamble,
    )


def _append_units(header: list[str], unit_columns: dict[int, list[str]]) -> list[str]:
    """A column that repeats one unit applies to those before it, or if it is alone, to all."""
    headings = list(header)
    start = 0
    for column, units in unit_columns.items():
        if len(set(units)) == 1:
            for index in range(start, column if len(unit_columns) > 1 else len(header)):
                if header[index] and units[0] and not is_time_name(header[index]):
                    headings[index] += f" ({units[0]})"
        start = column
    return headings


def _sample_numeric_rows(lines: Lines, filled: Array, file_name: str) -> list[list[str]]:
    """Return some numeric rows of the width that holds the most cells."""
    indices = np.union1d(filled[:: 1 + len(filled) // SAMPLED_LINES], filled[-SAMPLED_LINES:])
    sample = [cells for cells in map(lines.get_cells, indices) if any(cells)]
    rows = [cells for cells in sample if is_numeric(cells)]
    named_values = list(filter(is_named_value, sample))
    widths = set(map(len, rows))
    if rows and not any(is_number(cells[0]) for cells in rows):
        # In a list of names and values, only the rows without a unit are mostly numbers.
        rows += [cells for cells in named_values if len(cells) in widths and cells not in rows]
    if not any(sum(map(is_number, filter(None, cells[:3]))) > 1 for cells in rows):
        # A title such as `Scan 3 of 12` has such cells too.
        if lines.separator == " ":
            named_values = [
                cells for cells in named_values if len(cells) == 3 and is_number(cells[1])
            ]
        rows = rows + named_values if len(named_values) >= len(rows) else rows
    require(rows, f"{file_name} holds no table of numbers.")
    counts = Counter(map(len, rows))
    width = max(counts, key=lambda width: (width * counts[width], width))
    return [cells for cells in rows if len(cells) == width][-SAMPLED_LINES:]


def _find_text_columns(rows: list[list[str]]) -> Array:
    """Return which columns hold names or notes: under a fifth of their cells are numbers."""
    filled_counts, word_counts = np.zeros((2, len(rows[0])), int)
    for cells in rows:
        filled_counts += np.fromiter(map(bool, cells), bool)
        try:
            np.array(cells, float)
        except ValueError:
            # A dash stands for no unit as well as for no number.
            filled_counts -= np.fromiter(map("-".__eq__, cells), bool)
            if words := {cell for cell in set(cells) if not is_number(cell)}:
                word_counts += np.fromiter(map(words.__contains__, cells), bool)
    return 5 * (filled_counts - word_counts) < filled_counts


def _is_data(cells: list[str], is_text: Array) -> bool:
    width = len(is_text)
    numeric_cells = [*compress(cells, (~is_text[: len(cells)]).tolist()), *cells[width:]]
    filled = list(filter(None, numeric_cells))
    if not filled or (len(filled) <= 2 and not is_number(filled[0])):
        return False
    # A row of units has dashes, which otherwise mark missing values.
    if "-" in filled and not any(map(str.isdigit, "".join(filled[:MAX_INSPECTED_CELLS]))):
        return all(map(is_number, filled[:MAX_INSPECTED_CELLS]))
    is_short = len(filled) <= 2 < width - 1 and len(cells) < width - 1
    # With two columns, one bad cell is half of a row.
    return not is_short and (is_numeric(filled) or len(filled) == 2)


def _find_data_line(lines: Lines, indices: Array, is_text: Array) -> int | None:
    candidates = indices[:MAX_SURROUNDING_LINES].tolist()
    return next((index for index in candidates if _is_data(lines.get_cells(index), is_text)), None)


def _skip_labeled_footer(
    lines: Lines, indices: Array, last: int, is_text: Array, data_labels: Collection[str]
) -> int:
    """Return the last data line before any rows labeled `mean`, `total` and so on."""
    protected = set(map(normalize_name, data_labels))

    def is_label(cell: str) -> bool:
        return is_statistic_name(cell) and normalize_name(cell) not in protected

    # The first two rows are data whatever their labels, as in `position` and `mean`.
    tail = indices[indices <= last][2:][-MAX_FOOTER_LINES:].tolist()
    while tail and tail[-1] == last:
        cells = list(filter(None, lines.get_cells(tail.pop())))
        previous = list(filter(None, lines.get_cells(tail[-1]))) if tail else []
        is_under_labels = bool(previous) and all(map(is_label, previous))
        if not (is_under_labels or any(map(is_label, [*cells[:2], cells[-1]]))):
            break
        last = _find_data_line(lines, indices[indices < last][::-1], is_text) or int(indices[0])
        tail = [index for index in tail if index <= last]
    return last


def _starts_with_corner_label(cells: list[str]) -> bool:
    corner = cells[0]
    positions = list(filter(None, cells[1:]))
    # A spreadsheet's error value or a mistyped number is no label.
    if is_number(corner) or corner[0] in "#+-.0123456789" or not all(map(is_number, positions)):
        return False
    values = np.array(
        [parse_cell(cell, "." if can_parse(cell, ".") else ",") for cell in positions]
    )
    return is_position_name(corner) or is_monotonic(values)


class _Cell(NamedTuple):
    line_number: int
    text: str


class _TableBody:
    """The lines that hold a table's values, split a block at a time to bound memory."""

    def __init__(
        self,
        lines: Lines,
        indices: Array,
        is_text: Array,
        has_trailing: bool,
        has_corner_label: bool,
        file_name: str,
    ) -> None:
        self.lines = lines
        self.indices = indices
        self.is_text = is_text
        self.has_trailing = has_trailing
        self.has_corner_label = has_corner_label
        self.file_name = file_name
        self.column_count = int((~is_text).sum())
        self.is_blank_column = np.ones(self.column_count, bool)
        self.comma_cell: _Cell | None = None
        """The first cell with a comma."""

    def parse_numbers(self) -> Array:
        with_points, point_failure = self._parse_with_mark(".")
        if with_points is not None and not self.comma_cell:
            return with_points
        failures = [point_failure] if point_failure else []
        if not failures or is_number(failures[0].text):
            with_commas, comma_failure = self._parse_with_mark(",")
            if with_commas is not None and with_points is not None and self.comma_cell:
                raise InputError(
                    f"In line {self.comma_cell.line_number} of {self.file_name}, the comma in "
                    f"{self.comma_cell.text!r} could mark decimals or thousands: save it with "
                    "decimal points."
                )
            if (values := with_commas if with_points is None else with_points) is not None:
                return values
            failures += [comma_failure] if comma_failure else []
        number, cell = max(failures, key=lambda failure: (not is_number(failure.text), failure))
        cause = (
            "but others have another decimal mark" if is_number(cell) else "which is not a number"
        )
        raise InputError(f"Line {number} of {self.file_name} has {cell[:40]!r}, {cause}.")

    def _parse_with_mark(self, decimal_mark: str) -> tuple[Array | None, _Cell | None]:
        """Return the values, or else the first cell that fails."""
        blocks = []
        for indices, cells in self._iterate_blocks(~self.is_text):
            try:
                values = parse_cells(cells, decimal_mark).reshape(len(indices), -1)
            except ValueError:
                offset = next(
                    index for index, cell in enumerate(cells) if not can_parse(cell, decimal_mark)
                )
                return None, self._locate_cell(indices, cells, offset)
            if not self.comma_cell and "," in "".join(cells):
                offset = next(index for index, cell in enumerate(cells) if "," in cell)
                self.comma_cell = self._locate_cell(indices, cells, offset)
            self.is_blank_column &= np.isnan(values).all(axis=0)
            if self.is_blank_column.any():
                is_filled = np.fromiter(map(bool, map(str.strip, cells)), bool)
                self.is_blank_column &= ~is_filled.reshape(values.shape).any(axis=0)
            blocks.append(values)
        return np.concatenate(blocks), None

    def _locate_cell(self, indices: Array, cells: list[str], offset: int) -> _Cell:
        line_number = int(self.lines.numbers[indices[offset // self.column_count]])
        return _Cell(line_number, cells[offset].strip())

    def read_unit_columns(self, header: Sequence[str]) -> dict[int, list[str]]:
        """Return the cells of each text column that its heading or its cells show to be units."""
        if not self.is_text.any():
            return {}
        unit_columns = {}
        sample = list(map(self.lines.get_cells, self.indices[:SAMPLED_LINES]))
        for index, column in enumerate(np.flatnonzero(self.is_text)[:MAX_UNIT_COLUMNS].tolist()):
            cells = [row[column] for row in sample if column < len(row)]
            heading = normalize_name(header[column])
            has_unit = any(len(cell) > 1 and is_unit_cell(cell) for cell in cells)
            # A table's first column holds the rows' names, unless its heading says otherwise.
            if heading in UNIT_HEADINGS or (has_unit and column) or (index == 1 and not heading):
                unit_columns[column] = self._read_column(column)
        return unit_columns

    def read_row_names(self, unit_columns: dict[int, list[str]]) -> list[str] | str:
        """Return the first text column, with the entries of any column of units in brackets."""
        text_columns = np.flatnonzero(self.is_text).tolist()
        column = next((column for column in text_columns if column not in unit_columns), None)
        names = "" if column is None else self._read_column(column)
        if len(unit_columns) != 1:
            return names
        [units] = unit_columns.values()
        names = names or ["value"] * len(units)
        return [f"{name} ({unit})" for name, unit in zip(names, units, strict=True)]

    def _read_column(self, column: int) -> list[str]:
        blocks = self._iterate_blocks(np.arange(len(self.is_text)) == column)
        return [cell.strip() for _, cells in blocks for cell in cells]

    def _iterate_blocks(self, is_selected: Array) -> Iterator[tuple[Array, list[str]]]:
        """Yield the indices of some lines, and their selected cells in row-major order."""
        width = len(self.is_text)
        texts = self.lines.texts
        separator = self.lines.separator
        step = max(1, BLOCK_CELLS // width)
        for start in range(0, len(self.indices), step):
            indices = self.indices[start : start + step]
            block = [texts[index] for index in indices.tolist()]
            joined = separator.join(block)
            is_plain = separator != " " and '"' not in joined
            if is_plain and {text.count(separator) for text in block} == {width - 1}:
                cells = joined.split(separator)
            else:
                rows = split_rows(block, separator)
                if set(map(len, rows)) != {width}:
                    rows = list(map(self._pad_row, rows, indices.tolist(), strict=True))
                cells = list(chain.from_iterable(rows))
            if self.has_corner_label and not start:
                cells[0] = ""
            if not is_selected.all():
                cells = list(compress(cells, is_selected.tolist() * len(block)))
            yield indices, cells

    def _pad_row(self, cells: list[str], index: int) -> list[str]:
        width = len(self.is_text)
        if len(cells) < width - self.has_trailing or "".join(cells[width:]).strip():
            raise InputError(
                f"Line {self.lines.numbers[index]} of {self.file_name} has {len(cells)} values, "
                f"where the others have {width}."
            )
        return [*cells, ""][:width]
