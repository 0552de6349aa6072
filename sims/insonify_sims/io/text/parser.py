"""Convert a text table to the array that a spec describes, or report what is ambiguous."""

import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from insonify_sims.io.array_spec import ArraySpec, LoadedArray
from insonify_sims.io.sequences import is_evenly_spaced
from insonify_sims.io.text.footers import Footer, drop_footer, find_footer
from insonify_sims.io.text.interpretation import fits_spec, interpret_table
from insonify_sims.io.text.lines import Lines, read_lines
from insonify_sims.io.text.numbers import is_number
from insonify_sims.io.text.tables import MAX_FOOTER_LINES, SAMPLED_LINES, Table, parse_table
from insonify_sims.problem import Array, InputError, require

DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(e[-+]?\d+)?", re.IGNORECASE)


def load_text(file: BinaryIO, file_name: str, key: str | None, spec: ArraySpec) -> LoadedArray:
    """`key` is the heading or the number of one column, or the name of one row."""
    lines = _resolve_decimal_commas(read_lines(file, file_name), file_name, key, spec)
    channels = spec.quantity.channels if spec.quantity else ()
    table = _drop_rows_without_position(parse_table(lines, file_name, (*channels, key or "")))
    doubtful_footers: list[tuple[Footer, bool]] = []
    # A last column of means is a column like any other where columns are chosen by name.
    for is_transposed in (False,) if key or channels else (False, True):
        if footer := find_footer(table.transpose() if is_transposed else table):
            if footer.is_certain:
                table = _drop_footer_along(table, footer, is_transposed)
            else:
                doubtful_footers.append((footer, is_transposed))

    values, notes = _interpret_layouts(table, file_name, key, spec)
    if fits_spec(values, spec):
        footer_notes = (
            f"Kept {footer.description}, perhaps by chance." for footer, _ in doubtful_footers
        )
        return LoadedArray(values, (*notes, *footer_notes))
    for footer, is_transposed in doubtful_footers:
        loaded = _interpret_layouts(
            _drop_footer_along(table, footer, is_transposed), file_name, key, spec
        )
        if fits_spec(loaded.values, spec):
            return loaded
    if spec.quantity and notes:
        quantity_name = spec.quantity.name or "the measurement"
        raise InputError(
            f"{file_name} gives shape {values.shape}, but {quantity_name} has shape "
            f"{spec.quantity.shape}. {' '.join(notes)} To read every cell as a value, save the "
            "array as npy."
        )
    return LoadedArray(values, notes)


def _resolve_decimal_commas(
    lines: Lines, file_name: str, key: str | None, spec: ArraySpec
) -> Lines:
    """Lines such as `1,5` are one column with decimal commas, or two of whole numbers."""
    tail = lines.texts[1:][-SAMPLED_LINES:] or lines.texts
    if lines.separator != "," or not all(DECIMAL_COMMA.fullmatch(text.strip()) for text in tail):
        return lines
    if spec.quantity and not spec.any_grid and not key:
        max_count = max(map(max, spec.shapes)) + SAMPLED_LINES
        if len(lines.texts) <= max_count and spec.matches_shape(
            (sum(map(is_number, lines.texts)),)
        ):
            return lines._replace(separator=";")
    require(
        key or (spec.quantity and not spec.any_grid),
        f"In {file_name}, {lines.texts[-1][:40]!r} could be one number or two: use decimal points.",
    )
    return lines


def _drop_rows_without_position(table: Table) -> Table:
    """Rows that follow the last of a column of evenly spaced positions are a footer."""
    filled = np.flatnonzero(~table.rows.is_blank)
    if table.values.shape[1] < 2 or not len(filled):
        return table
    positioned = filled[~np.isnan(table.values[filled, 0])]
    if not len(positioned):
        return table
    footer = filled[filled > positioned[-1]]
    if (
        not 0 < len(footer) <= min(MAX_FOOTER_LINES, len(positioned) // 2)
        or not is_evenly_spaced(table.values[positioned, 0])
        or is_evenly_spaced(table.values[positioned, 1])
    ):
        return table
    note = f"Skipped the footer from line {table.rows.numbers[footer[0]]}, which has no position."
    return table.select_rows(slice(positioned[-1] + 1)).add_notes(note)


def _drop_footer_along(table: Table, footer: Footer, is_transposed: bool) -> Table:
    if is_transposed:
        return drop_footer(table.transpose(), footer).transpose()
    return drop_footer(table, footer)


def _interpret_layouts(
    table: Table, file_name: str, key: str | None, spec: ArraySpec
) -> LoadedArray:
    """Return the first layout that fits the spec, or else the most likely."""
    results = []
    for layout in _iterate_layouts(table, file_name, spec):
        results.append(interpret_table(layout, file_name, key, spec))
        if fits_spec(results[-1].values, spec):
            return results[-1]
    return results[0]


def _iterate_layouts(table: Table, file_name: str, spec: ArraySpec) -> Iterator[Table]:
    """A spreadsheet saves a spacer just as it saves a row or column that was not measured."""
    blank_rows = table.rows.is_blank
    blank_columns = table.columns.is_blank
    if spec.any_grid:
        # With no shape to decide, only a trailing separator is certainly not a missing value.
        for axis, is_blank in ((table.rows, blank_rows), (table.columns, blank_columns[:-1])):
            if is_blank.any():
                raise InputError(
                    f"In {file_name}, {axis.describe(int(is_blank.argmax()))} is empty, and may or "
                    "may not be a part of the scan: delete it, or write NaN where values are "
                    "missing."
                )
    inner_rows = _find_span(~blank_rows)
    inner_columns = _find_span(~blank_columns)
    all_rows = np.ones_like(blank_rows)
    all_columns = np.ones_like(blank_columns)
    layouts = [
        (~blank_rows, inner_columns),
        (inner_rows, inner_columns),
        (all_rows, inner_columns),
        (inner_rows, all_columns),
        (all_rows, all_columns),
        (~blank_rows, ~blank_columns),
    ]
    distinct = {(rows.tobytes(), columns.tobytes()): (rows, columns) for rows, columns in layouts}
    for rows, columns in distinct.values():
        yield table.select_rows(rows).select_columns(columns)


def _find_span(is_filled: Array) -> Array:
    """Return a mask from the first filled entry to the last."""
    return np.maximum.accumulate(is_filled) & np.maximum.accumulate(is_filled[::-1])[::-1]
