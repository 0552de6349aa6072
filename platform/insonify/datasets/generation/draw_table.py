"""Turn draws of any structure into one table of named numeric features."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from insonify_sims.problem import Array

MAX_ARRAY_ELEMENTS = 256
"""Of a larger array, this many evenly spaced elements are features."""
MAX_FEATURES = 512
INDICATOR_SEPARATOR = " is "
"""Joins a name and a text value, in the name of a feature that is 1 or 0."""

type FeatureGroup = tuple[tuple[str, ...], Any]
"""Names, and a value for each."""


class DrawTable(NamedTuple):
    names: list[str]
    values: Array
    """[draw, feature]"""


def extract_features(value: Any, name: str = "") -> Iterator[FeatureGroup]:
    """Yield numbers as they are, text as indicators, and arrays as summaries and elements."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from extract_features(item, f"{name}.{key}" if name else str(key))
    elif isinstance(value, bool | np.bool_ | str | None):
        yield (f"{name}{INDICATOR_SEPARATOR}{value}",), 1
    elif isinstance(value, int | float):
        yield (name,), value
    elif (array := _to_numeric_array(value)) is not None:
        yield from _extract_array_features(array, name)
    elif isinstance(value, list | tuple):
        yield (f"len({name})",), len(value)
        for index, item in enumerate(value[:MAX_ARRAY_ELEMENTS]):
            yield from extract_features(item, f"{name}[{index}]")


def build_draw_table(rows: Sequence[Sequence[FeatureGroup]]) -> DrawTable:
    """Keep the most common features that vary. A draw without one gets its median, or else 0."""
    counts: Counter[str] = Counter()
    group_counts = Counter(names for row in rows for names, _ in row)
    for group_names, count in group_counts.items():
        counts.update(dict.fromkeys(group_names, count))
    names = [name for name, _ in counts.most_common(MAX_FEATURES)]
    column_by_name = {name: column for column, name in enumerate(names)}
    # The last column receives the features that are dropped.
    columns = {
        group_names: np.array([column_by_name.get(name, -1) for name in group_names])
        for group_names in group_counts
    }
    table = np.full((len(rows), len(names) + 1), np.nan)
    for table_row, row in zip(table, rows, strict=True):
        for group_names, values in row:
            table_row[columns[group_names]] = values
    for name, column in zip(names, table.T, strict=False):
        is_known = np.isfinite(column)
        has_median = is_known.any() and INDICATOR_SEPARATOR not in name
        column[~is_known] = np.median(column[is_known]) if has_median else 0
    varying = np.flatnonzero(np.ptp(table[:, :-1], axis=0))
    return DrawTable([names[column] for column in varying], table[:, varying])


def _to_numeric_array(value: Any) -> Array | None:
    with suppress(ValueError):
        array = np.asarray(value)
        if array.dtype.kind in "biufc" and array.size:
            return array
    return None


def _extract_array_features(array: Array, name: str) -> Iterator[FeatureGroup]:
    if array.dtype.kind == "c":
        yield from _extract_array_features(array.real, f"real({name})")
        yield from _extract_array_features(array.imag, f"imag({name})")
        return
    element_names, offsets = _select_elements(name, array.shape)
    yield element_names, array.ravel()[offsets]
    if array.ndim:
        names = tuple(f"{summary}({name})" for summary in ("len", "min", "max", "mean", "std"))
        yield names, (len(array), array.min(), array.max(), array.mean(), array.std())


@lru_cache(maxsize=256)
def _select_elements(name: str, shape: tuple[int, ...]) -> tuple[tuple[str, ...], Array]:
    size = int(np.prod(shape))
    offsets = np.linspace(0, size - 1, min(size, MAX_ARRAY_ELEMENTS)).round().astype(int)
    if not shape:
        return (name,), offsets
    indices = np.transpose(np.unravel_index(offsets, shape)).tolist()
    return tuple(f"{name}{index}" for index in indices), offsets
