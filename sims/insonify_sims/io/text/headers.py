"""Find the columns' headings in the lines above a table."""

import re

from insonify_sims.io.names import MAX_NAME_LENGTH, is_position_name
from insonify_sims.io.text.lines import split_cells
from insonify_sims.io.text.numbers import MAX_INSPECTED_CELLS, is_number
from insonify_sims.io.units import is_unit_cell

NOT_A_UNIT = re.compile(r"^f$|_|\w\s*[(\[]|freq|loss", re.I)
LONG_WORD = re.compile(r"(?!hertz|neper|decibel|met[er]|degree|radian|micro)\b[a-z]{5}", re.I)


def parse_header(texts: list[str], separator: str, width: int, has_trailing: bool) -> list[str]:
    """Return `width` headings, each with any unit under it in brackets; empty if there are none.

    `has_trailing` says that the data lines end with a separator.
    """
    rows: list[list[str]] = []
    has_units = False
    are_names_final = False
    for text in texts:
        cells = _split_headings(text, separator, width)
        if len(cells) == width - 1 and (width > 2 or has_trailing):
            # R leaves the column of row names unnamed.
            cells = [*cells, ""] if has_trailing else ["", *cells]
        if len(cells) != width or not any(cells):
            continue
        cells = [cell[:MAX_NAME_LENGTH] for cell in cells]
        is_complete = all(cells[1 : width - has_trailing])
        has_position = any(map(_is_position_heading, cells[:MAX_INSPECTED_CELLS]))
        if has_units and not has_position and (are_names_final or not is_complete):
            # Origin and data loggers write comments under the units.
            continue
        has_unit = any(map(is_unit_cell, cells[:MAX_INSPECTED_CELLS]))
        # A setting such as `Gain,2` is no row of names.
        is_after_setting = bool(rows) and width == 2 and is_number(rows[-1][1])
        if (
            has_position
            or any(map(NOT_A_UNIT.search, cells))
            or (not has_unit and (is_after_setting or any(map(LONG_WORD.search, cells))))
        ):
            # A title may have as many cells, but then the names follow it.
            if is_complete:
                rows, has_units = [cells], False
        elif is_complete or rows:
            # A row of units has empty cells where a column has no unit.
            rows = [*rows[-1:], cells]
            has_units = len(rows) == 2 and has_unit
            # Names may still follow a setting such as `Unit,mm`.
            are_names_final = (
                is_position_name(rows[0][0]) or is_unit_cell(cells[0]) or len(cells[0]) < 4
            )
    headings = [
        name + "".join(f" ({unit})" for unit in units if unit)
        for name, *units in zip(*rows, strict=True)
    ]
    return headings or [""] * width


def _is_position_heading(cell: str) -> bool:
    """N and T alone are more often newtons and teslas."""
    return cell not in ("N", "T") and is_position_name(cell)


def _split_headings(text: str, separator: str, width: int) -> list[str]:
    cells = split_cells(text, separator)
    if len(cells) <= width:
        return cells
    if separator != " ":
        return cells if any(cells[width:]) else cells[:width]
    # Spaces also separate a name from its unit, and the words of one name.
    text = text.strip()
    for pattern in (r"(?<!\s)\s++(?![(\[])", r"(?<=[)\]])\s++", r"(?<!\s)\s{2,}+|\t"):
        if len(headings := re.split(pattern, text)) == width:
            return headings
    return re.split(r"(?<!\s)\s++(?![(\[])", text)
