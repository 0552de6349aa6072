"""Select the frequency, loss and path-length columns of a spectrum's table."""

import re
from typing import NamedTuple

import numpy as np

from insonify_sims.io.names import UNCERTAINTY_WORDS, format_names
from insonify_sims.io.text.interpretation import find_column
from insonify_sims.problem import Array, InputError, require

MIN_GRID_SIZE = 16
"""Fewer values may be sorted by chance."""
FREQUENCY_HEADING = re.compile(
    r"^\W*(f|fc|nu)(?![a-z])|fr.?.?q|fre[ck]|hz(?![a-z])|omega|rad/s", re.I
)
LOSS_HEADING = re.compile(r"att|alpha|\u03b1|loss|mpfung|damp|db|^\W*(il|tl|y)(?![a-z])", re.I)
# Outside a spectrum, sigma may be a stress and deviation the measurement.
ERROR_WORDS = rf"{UNCERTAINTY_WORDS}|se|deviation|sigma|\u03c3|±|\+/?-"
ERROR_HEADING = re.compile(
    rf"^({ERROR_WORDS})(?![a-z])|(?<![a-z])({ERROR_WORDS})[ _]*($|[(\[]|db)", re.I
)
PATH_HEADING = re.compile(r"^\W*(path|length|distance|thickness|l(?![a-z]))", re.I)


class Column(NamedTuple):
    heading: str
    values: Array


class SpectrumColumns(NamedTuple):
    frequency: Column | None
    """None if the losses are at the model's frequencies."""
    loss: Column
    """Its values have shape [frequency] or [batch, frequency]."""
    path: Column | None = None
    """The path length for each frequency."""
    notes: tuple[str, ...] = ()
    """What the reader selected or dropped."""


def is_frequency_heading(heading: str) -> bool:
    return bool(FREQUENCY_HEADING.search(heading) and not LOSS_HEADING.search(heading))


def is_frequency_grid(values: Array) -> bool:
    """Whether there are many non-negative values, in order or evenly spaced once sorted."""
    if len(values) < MIN_GRID_SIZE or not values.real.min() >= 0:
        return False
    steps = np.diff(values.real)
    if steps.min() > 0 or steps.max() < 0:
        return True
    sorted_steps = np.diff(np.sort(values.real))
    return bool(np.ptp(sorted_steps) < 0.1 * sorted_steps.mean())


def select_columns(columns: list[Column], file_name: str, keys: list[str]) -> SpectrumColumns:
    """`keys` is empty, or names the loss, or names the frequency and then the loss."""
    requested = [get_column(columns, key, file_name) for key in keys]
    frequency_candidates = requested[:-1] or _find_frequency_columns(columns)
    require(
        len(frequency_candidates) == 1,
        f"The frequency column of {file_name} is ambiguous ({_format_headings(columns)}): name two "
        "columns, as in FILE:FREQUENCY,LOSS or FILE:1,2.",
    )
    [frequency] = frequency_candidates
    remaining = [column for column in columns if column is not frequency]
    loss = requested[-1] if requested else select_loss_column(remaining, file_name)
    if loss is frequency:
        raise InputError(f"Column {keys[-1]!r} of {file_name} holds the frequencies, not the loss.")
    paths = [
        column for column in remaining if column is not loss and PATH_HEADING.search(column.heading)
    ]
    return SpectrumColumns(frequency, loss, paths[0] if len(paths) == 1 else None)


def select_loss_column(columns: list[Column], file_name: str) -> Column:
    candidates = [column for column in columns if not PATH_HEADING.search(column.heading)]
    if len(candidates) != 1:
        candidates = [
            column
            for column in columns
            if LOSS_HEADING.search(column.heading) and not ERROR_HEADING.search(column.heading)
        ]
    require(
        len(candidates) == 1,
        f"Several columns of {file_name} could be the loss ({_format_headings(columns)}). Name "
        "one, as in FILE:COLUMN.",
    )
    return candidates[0]


def get_column(columns: list[Column], key: str, file_name: str) -> Column:
    """`key` is a heading, or a column's number from 1."""
    index = find_column([column.heading for column in columns], range(1, len(columns) + 1), key)
    if index is None:
        raise InputError(f"{file_name} has no column {key!r} ({_format_headings(columns)}).")
    return columns[index]


def _find_frequency_columns(columns: list[Column]) -> list[Column]:
    if any(column.heading for column in columns):
        return [column for column in columns if is_frequency_heading(column.heading)]
    first, second, *_ = columns
    is_swapped = is_frequency_grid(second.values) and not is_frequency_grid(first.values)
    return [second if is_swapped else first]


def _format_headings(columns: list[Column]) -> str:
    return format_names([column.heading for column in columns]) or "they have no names"
