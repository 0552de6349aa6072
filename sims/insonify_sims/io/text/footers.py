"""Recognize unlabeled rows of means, sums or deviations at the end of a table."""

import math
from typing import NamedTuple

import numpy as np

from insonify_sims.io.sequences import (
    estimate_resolution,
    get_last_digit_value,
    is_evenly_spaced,
)
from insonify_sims.io.text.tables import Table
from insonify_sims.problem import Array

MAX_FOOTER_ROWS = 7
MIN_BODY_ROWS = 3
MAX_TESTED_COLUMNS = 16
CERTAIN_P_VALUE = 2e-3
PLAUSIBLE_P_VALUE = 0.2
UNINFORMATIVE = ("minimum", "maximum", "count")
"""Data equals these too often, so they count only beside another statistic."""


class Footer(NamedTuple):
    start: int
    """The index of its first row."""
    description: str
    p_value: float
    """Roughly, the probability that data would match as well by chance."""

    @property
    def is_certain(self) -> bool:
        return self.p_value <= CERTAIN_P_VALUE


def find_footer(table: Table) -> Footer | None:
    """Return the last rows, if each holds one statistic of the rows above in every column."""
    filled = np.flatnonzero(~np.isnan(table.values).all(axis=1))
    width = table.values.shape[1]
    # The first column and the first row may hold positions.
    first_column = 1 if width > 1 else 0
    first_rows = (0, 1) if width > 2 else (0,)
    min_body_rows = MIN_BODY_ROWS - 1 if width > 3 else MIN_BODY_ROWS
    columns = np.arange(first_column, width)[:: 1 + width // MAX_TESTED_COLUMNS]
    values = table.values[:, columns].real[filled]
    is_regular = width > 1 and is_evenly_spaced(table.values[filled, 0])
    footers = []
    with np.errstate(all="ignore"):
        for count in range(1, MAX_FOOTER_ROWS + 1):
            for body_start in first_rows:
                if len(values) - count - body_start < min_body_rows:
                    continue
                names, p_value = _match_statistics(values[body_start:-count], values[-count:])
                # A row with the next position is much more likely to be data.
                p_value *= 1000 if is_regular else 1
                if p_value <= PLAUSIBLE_P_VALUE:
                    start = int(filled[-count - 1]) + 1
                    label = table.rows.describe(filled[-count])
                    if count > 1:
                        label += " onward"
                    description = f"{label}, which holds the {' and '.join(names)} of the others"
                    footers.append(Footer(start, description, p_value))
    return min(footers, key=lambda footer: (not footer.is_certain, footer.start), default=None)


def drop_footer(table: Table, footer: Footer) -> Table:
    return table.select_rows(slice(footer.start)).add_notes(f"Dropped {footer.description}.")


def _match_statistics(body: Array, footer: Array) -> tuple[list[str], float]:
    """Return each footer row's statistic and their joint p-value: infinite if a row has none."""
    row_p_values: list[dict[str, float] | None] = [None] * len(footer)
    for column, footer_cells in zip(body.T, footer.T, strict=True):
        column = column[np.isfinite(column)]
        if len(column) < 2:
            continue
        statistics = _compute_statistics(column)
        resolution = estimate_resolution(column)
        for row, value in enumerate(footer_cells):
            if not np.isfinite(value):
                continue
            matches = _compute_p_values(float(value), column, statistics, resolution)
            if (previous := row_p_values[row]) is not None:
                matches = {key: p * previous[key] for key, p in matches.items() if key in previous}
            if not matches:
                return [], math.inf
            row_p_values[row] = matches
    best = [min((p, key) for key, p in matches.items()) for matches in row_p_values if matches]
    names = [key for _, key in best]
    if len(set(names)) < len(footer):
        return [], math.inf
    # Each further row could match any of about ten statistics.
    first_p_value, *other_p_values = sorted(p for p, _ in best)
    return names, first_p_value * math.prod(min(1.0, 10 * p) for p in other_p_values)


def _compute_statistics(column: Array) -> dict[str, tuple[float, float]]:
    """Return each statistic, and how much it amplifies the rounding of the column's values."""
    count = len(column)
    mean = float(column.mean())
    variance = float(column.var())
    sample_variance = variance * count / (count - 1)
    sqrt_count = math.sqrt(count)
    return {
        "mean": (mean, 1 / sqrt_count),
        "sum": (mean * count, sqrt_count),
        "standard deviation": (math.sqrt(sample_variance), 1 / sqrt_count),
        "population standard deviation": (math.sqrt(variance), 1 / sqrt_count),
        "standard error": (math.sqrt(sample_variance) / sqrt_count, 1 / count),
        "variance": (sample_variance, 2 * math.sqrt(variance) / sqrt_count),
        "population variance": (variance, 2 * math.sqrt(variance) / sqrt_count),
        "median": (float(np.median(column)), 0.5),
        "minimum": (float(column.min()), 0),
        "maximum": (float(column.max()), 0),
        "count": (count, 0),
    }


def _compute_p_values(
    value: float, column: Array, statistics: dict[str, tuple[float, float]], resolution: float
) -> dict[str, float]:
    """Return a p-value for each statistic that equals `value` within rounding."""
    std = statistics["standard deviation"][0]
    last_digit = get_last_digit_value(value) if value else resolution
    precision = max(min(last_digit, resolution), 1e-6 * abs(value))
    p_values = {}
    for key, (expected, amplification) in statistics.items():
        error = abs(value - expected)
        if error > 0.5 * last_digit + amplification * resolution + 1e-6 * abs(value):
            continue
        # Zero is a common boundary value.
        if key in UNINFORMATIVE or not value or not std:
            p_values[key] = 1.0
        else:
            p_value = max(2 * error, precision) / std * _compute_plausibility(value, column)
            p_values[key] = min(1.0, p_value)
    return p_values


def _compute_plausibility(value: float, column: Array) -> float:
    """Return a weight for the p-value: how well `value` would continue the column as data."""
    span = np.ptp(column)
    if len(column) > 4 and (curvature := np.abs(np.diff(column, 2)).max()) < 0.3 * span:
        deviation = abs(value - 2 * column[-1] + column[-2])
        if deviation <= 1.5 * curvature + 1e-9 * span:
            return math.inf
        if deviation > 4 * curvature:
            return 0.01
    return 0.01 if len(column) > 4 and abs(value - column.mean()) > 2 * span else 1.0
