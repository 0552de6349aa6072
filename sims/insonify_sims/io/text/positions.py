"""Drop the first row or column of a table where it holds positions, times or an index."""

import re
from collections.abc import Callable
from enum import IntEnum

import numpy as np

from insonify_sims.io.names import (
    are_consecutive_letters,
    is_index_name,
    is_position_name,
    is_time_name,
)
from insonify_sims.io.sequences import (
    estimate_resolution,
    is_count,
    is_evenly_spaced,
    is_monotonic,
)
from insonify_sims.io.text.tables import Table
from insonify_sims.problem import Array, InputError, require

MIN_LONG_SEQUENCE = 8
"""This many values are unlikely to be sorted by chance."""
NEIGHBOR_COUNT = 4
DISCONTINUITY_RATIO = 4
MIN_ORDERED_FRACTION = 0.75
SAMPLED_HEADINGS = 64


class Evidence(IntEnum):
    """That a first row or column holds positions."""

    NONE = 0
    WEAK = 1
    """Dropped only if the expected shape has no room for it."""
    AMBIGUOUS = 2
    """The same, and refused where the shape cannot decide."""
    STRONG = 3
    """Dropped unless the expected shape needs it."""
    DECLARED = 4
    """By its name or the table's corner."""


def drop_position_column(table: Table, index: int = 0) -> Table:
    positions = table.values[:, index]
    positions = positions[~np.isnan(positions)]
    note = f"Dropped {table.columns.describe(index)} as positions."
    if not _is_sorted(positions) and not is_index_name(table.columns.names[index]):
        note += " They are out of order; the values keep the file's order."
    if is_monotonic(positions) and positions.real[0] > positions.real[-1]:
        note += " They descend; the values keep the file's order."
    if is_monotonic(positions) and np.ptp(steps := np.diff(positions.real)) > 0.1 * abs(steps[0]):
        note += " They are unevenly spaced; the values are not resampled."
    return table.select_columns(np.arange(table.values.shape[1]) != index).add_notes(note)


def require_sorted_positions(table: Table, indices: list[int], file_name: str) -> None:
    """Refuse shuffled times or a shuffled grid. Scattered sensors may come in any order."""
    columns = {index: table.values[:, index].real for index in indices}
    columns = {index: values[~np.isnan(values)] for index, values in columns.items()}
    if any(map(_is_sorted, columns.values())):
        return
    for index, positions in columns.items():
        require(
            not is_time_name(table.columns.names[index])
            and not is_evenly_spaced(np.sort(positions)),
            f"In {file_name}, {table.columns.describe(index)} is out of order: sort the table by "
            "it. To keep the file's order, name the values, as in FILE:COLUMN.",
        )


def _is_sorted(values: Array) -> bool:
    """Rounding may repeat a position."""
    steps = np.diff(values.real)
    return bool((steps >= 0).all() or (steps <= 0).all())


def drop_position_axes(
    table: Table,
    file_name: str,
    fits_shape: Callable[[tuple[int, int]], bool] | None,
    *,
    is_batch: bool = False,
    is_strict: bool = True,
) -> Table:
    """Drop a first row, a first column or both.

    `fits_shape` tests the shape of the data; None means that any size is possible. With
    `is_batch`, the rows are independent measurements, and their number is free. Unless
    `is_strict`, an ambiguous row or column is kept with a note.
    """
    row_evidence, column_evidence = assess_axes(table, is_batch)
    height, width = table.values.shape
    row_options = _list_options(row_evidence, is_free=is_batch or not fits_shape)
    column_options = _list_options(column_evidence, is_free=not fits_shape)
    options = [(rows, columns) for rows in row_options for columns in column_options]
    fitting_options = [
        (rows, columns)
        for rows, columns in options
        if fits_shape and fits_shape((height - rows, width - columns))
    ]
    rows, columns = (fitting_options or options)[0]
    is_fitting = not fits_shape or fits_shape((height - rows, width - columns))
    for axis, length, evidence, is_dropped, is_free in (
        (table.rows, width, row_evidence, rows, is_batch or not fits_shape),
        (table.columns, height, column_evidence, columns, not fits_shape),
    ):
        if is_dropped or not is_fitting:
            continue
        require(
            evidence < Evidence.STRONG or length < MIN_LONG_SEQUENCE,
            f"In {file_name}, {axis.describe(0)} holds evenly spaced positions, and without it the "
            "table is too small. If it holds measured values, save the array as npy.",
        )
        if evidence == Evidence.AMBIGUOUS and is_free:
            if is_strict:
                raise InputError(
                    f"In {file_name}, {axis.describe(0)} could hold positions or measured values. "
                    "For positions, delete it or name it 'position'; otherwise save the array as "
                    "npy."
                )
            table = table.add_notes(f"Kept {axis.describe(0)}, which may hold positions.")
    if rows:
        table = drop_position_column(table.transpose()).transpose()
    return drop_position_column(table) if columns else table


def _list_options(evidence: Evidence, is_free: bool) -> tuple[int, ...]:
    """Return how many rows or columns may be dropped, the most likely first."""
    if evidence == Evidence.DECLARED:
        return (1,)
    if evidence == Evidence.STRONG:
        return (1,) if is_free else (1, 0)
    return (0,) if is_free or not evidence else (0, 1)


def assess_axes(table: Table, is_batch: bool = False) -> tuple[Evidence, Evidence]:
    """Return the evidence for the first row and for the first column."""
    values = table.values
    if table.corner_label:
        return Evidence.DECLARED, Evidence.DECLARED
    if min(values.shape) < 2:
        is_named = values.shape[1] > 1 and _assess_heading(table) == Evidence.DECLARED
        return Evidence.NONE, Evidence.DECLARED if is_named else Evidence.NONE
    # Without the corner, which belongs to neither if both hold positions.
    row = _assess_heading(table.transpose()) or _assess_values(values[:, 1:], not is_batch)
    column = _assess_heading(table) or _assess_values(values[1:].T, True)
    if np.isnan(values[0, 0]) and not table.columns.has_names:
        is_ordered = all(
            is_monotonic(axis) or is_count(axis) for axis in (values[0, 1:], values[1:, 0])
        )
        if max(row, column) >= Evidence.STRONG or (is_ordered and (row or column)):
            return Evidence.DECLARED, Evidence.DECLARED
    if row and column:
        return row, column
    return (
        _assess_heading(table.transpose()) or _assess_values(values, not is_batch),
        _assess_heading(table) or _assess_values(values.T, True),
    )


def _assess_heading(table: Table) -> Evidence:
    first, *others = table.columns.names[:SAMPLED_HEADINGS]
    if not all(others) or are_consecutive_letters([first, *others]):
        return Evidence.NONE
    if is_position_name(first) and first not in others:
        return Evidence.DECLARED
    positions = table.values[:, 0]
    is_ordered = is_monotonic(positions) or is_count(positions)
    if not first:
        # pandas and R leave the index unnamed.
        return Evidence.DECLARED if is_ordered else Evidence.AMBIGUOUS
    first_pattern, *patterns = (re.sub(r"[-+]?\d[\d.,]*", "0", name) for name in (first, *others))
    if len(patterns) > 1 and len(set(patterns)) == 1 and first_pattern != patterns[0]:
        # The others are a numbered series, such as `line 0`, `line 1`.
        return Evidence.DECLARED if is_ordered else Evidence.AMBIGUOUS
    return Evidence.NONE


def _assess_values(values: Array, is_field: bool) -> Evidence:
    """Compare the first row with the next. `is_field` says that neighboring rows are alike."""
    first = values[0]
    if not is_monotonic(first):
        return Evidence.NONE
    is_even = is_evenly_spaced(first)
    neighbors = values[1:][~np.isnan(values[1:]).all(axis=1)][:NEIGHBOR_COUNT]
    if not len(neighbors) or neighbors.imag.any():
        return Evidence.STRONG if is_even else Evidence.WEAK
    first = first.real
    neighbors = neighbors.real
    ordered_fractions = [_compute_ordered_fraction(row) for row in neighbors]
    has_baseline = len(neighbors) > 1
    is_discontinuous = has_baseline and _is_discontinuous(np.array([first, *neighbors]), is_field)
    if is_even:
        if is_discontinuous or not has_baseline:
            return Evidence.STRONG
        if is_evenly_spaced(neighbors[0]):
            return Evidence.STRONG if is_count(first) else Evidence.NONE
        is_boundary = is_field and len(first) >= MIN_LONG_SEQUENCE and min(ordered_fractions) == 1
        return Evidence.AMBIGUOUS if is_boundary and not is_count(first) else Evidence.STRONG
    if len(first) < MIN_LONG_SEQUENCE:
        return Evidence.WEAK if is_discontinuous or min(ordered_fractions) < 1 else Evidence.NONE
    if (is_discontinuous and is_field) or max(ordered_fractions) < MIN_ORDERED_FRACTION:
        return Evidence.AMBIGUOUS
    return Evidence.NONE


def _is_discontinuous(rows: Array, is_field: bool) -> bool:
    """Whether the first row differs from the second far more than the others do from theirs."""
    with np.errstate(all="ignore"):
        steps = _compute_mean_differences(rows, order=1)
        curvatures = _compute_mean_differences(rows, order=2)
    if steps[0] > DISCONTINUITY_RATIO * steps[1:].max():
        return True
    # A steep field has large steps everywhere, but they change slowly.
    if not is_field or len(curvatures) < 2:
        return False
    baseline = max(
        curvatures[1:].max(), 0.02 * steps[1], estimate_resolution(rows[1][np.isfinite(rows[1])])
    )
    return bool(curvatures[0] > 2 * DISCONTINUITY_RATIO * baseline)


def _compute_mean_differences(rows: Array, order: int) -> Array:
    """Return the mean absolute finite difference between successive rows, ignoring NaN."""
    differences = np.abs(np.diff(rows, order, axis=0))
    return np.nansum(differences, axis=1) / np.maximum(1, (~np.isnan(differences)).sum(axis=1))


def _compute_ordered_fraction(values: Array) -> float:
    """Return the fraction of steps that go in the prevailing direction."""
    steps = np.diff(values[~np.isnan(values)])
    return max(np.sum(steps > 0), np.sum(steps < 0)) / max(1, len(steps))
