"""Parse the numbers in cells of text, with either decimal mark."""

import re
from contextlib import suppress
from functools import lru_cache

import numpy as np

from insonify_sims.problem import Array

MISSING_MARKERS = {"", "na", "n/a", "#n/a", "null", "none", "nan+nani", "-", "--"}
GROUPED_DIGITS = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{mark}' ]\d{{3}})+(?!\d)") for mark in ",."
}
MAX_NUMBER_LENGTH = 400
MAX_INSPECTED_CELLS = 64


def is_numeric(cells: list[str]) -> bool:
    """Whether most cells are numbers: a row of data may have a label or a typo."""
    filled = [cell for cell in cells[:MAX_INSPECTED_CELLS] if cell]
    is_labeled_value = len(filled) == 2 and is_number(filled[1])
    return is_labeled_value or 2 * sum(map(is_number, filled)) > len(filled)


def is_named_value(cells: list[str]) -> bool:
    """Whether the cells are a name, and then a value, perhaps its uncertainty, and a unit."""
    if len(cells) not in (3, 4) or not all(cells) or is_number(cells[0]):
        return False
    return sum(not is_number(cell) for cell in cells[1:]) == 1


def is_number(cell: str) -> bool:
    return len(cell) <= MAX_NUMBER_LENGTH and _is_short_number(cell)


@lru_cache(maxsize=4096)
def _is_short_number(cell: str) -> bool:
    return can_parse(cell, ".") or can_parse(cell, ",")


def can_parse(cell: str, decimal_mark: str) -> bool:
    try:
        parse_cell(cell, decimal_mark)
    except ValueError:
        return False
    return True


def parse_cell(cell: str, decimal_mark: str) -> complex:
    """Return the cell's value, which is NaN if it is missing, or raise ValueError."""
    cell = cell.strip()
    thousands_mark = "," if decimal_mark == "." else "."
    if grouped := GROUPED_DIGITS[thousands_mark].match(cell):
        cell = re.sub(r"[.,' ]", "", grouped[0]) + cell[grouped.end() :]
    if thousands_mark in cell:
        raise ValueError(cell)
    cell = cell.lower().replace(decimal_mark, ".")
    if cell in MISSING_MARKERS:
        return np.nan
    if cell.rstrip(")").endswith(("i", "j")) and re.search(r"\d|nan", cell):
        return complex(re.sub(r"i(?=\)?$)", "j", cell.replace(" ", "")).replace("+-", "-"))
    return float(cell.replace("d", "e"))


def parse_cells(cells: list[str], decimal_mark: str) -> Array:
    with suppress(ValueError):
        if decimal_mark == ".":
            return np.array(cells, float)
        if "." not in (text := "\n".join(cells)):
            return np.array(text.replace(",", ".").split("\n"), float)
    values = {cell: parse_cell(cell, decimal_mark) for cell in set(cells)}
    return np.array([values[cell] for cell in cells])
