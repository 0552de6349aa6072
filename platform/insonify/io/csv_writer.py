"""Writing fields of x's shape as a CSV table, with one row per value."""

import csv
import io
import re
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np

from insonify_sims.problem import Array, Quantity

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")

type Columns = dict[str, Array | list[str]]


def write_csv(
    file: BinaryIO, x: Quantity, fields: Mapping[str, Array | None], metadata: Mapping[str, str]
) -> None:
    """Write a column for each of `fields`, which have x's shape or are batches of it.

    Unless all of `metadata` is empty, each entry is a last column with a value in the first row.
    """
    columns = _build_columns(x, fields)
    if any(metadata.values()):
        empty_cells = [""] * (len(columns["unit"]) - 1)
        for name, text in metadata.items():
            columns[name] = [_to_unquoted_cell(text), *empty_cells]
    # Excel decodes non-ASCII text correctly only after a byte order mark.
    is_ascii = all(text.isascii() for text in (x.name, x.length_unit, *x.units, *x.channels))
    text_file = io.TextIOWrapper(file, "utf-8" if is_ascii else "utf-8-sig", newline="")
    writer = csv.writer(text_file)
    writer.writerow(columns)
    writer.writerows(zip(*columns.values(), strict=True))
    text_file.detach()


def _build_columns(x: Quantity, fields: Mapping[str, Array | None]) -> Columns:
    batches = {
        name: values.reshape(-1, *x.shape) for name, values in fields.items() if values is not None
    }
    batch_shape = next(iter(batches.values())).shape
    measurement_indices, *indices = np.indices(batch_shape).reshape(len(batch_shape), -1)
    channel_indices = indices.pop(0) if x.channels else np.zeros_like(measurement_indices)

    columns: Columns = {}
    if measurement_indices.any():
        columns["measurement"] = measurement_indices
    names = [_escape_formula(name) for name in x.channels or [x.name]]
    columns["quantity"] = np.array(names)[channel_indices]
    columns |= _build_position_columns(x, indices)
    for name, values in batches.items():
        if np.iscomplexobj(values):
            columns[f"{name} real"] = values.real.ravel()
            columns[f"{name} imaginary"] = values.imag.ravel()
        else:
            columns[name] = values.ravel()
    columns["unit"] = np.array([_escape_formula(unit) for unit in x.units])[channel_indices]
    return columns


def _build_position_columns(x: Quantity, grid_indices: list[Array]) -> Columns:
    is_image = len(x.grid) == 2
    index_names = ("row", "column") if is_image else ("index",)
    columns: Columns = dict(zip(index_names, grid_indices, strict=False))
    if x.extent:
        axis_names = ("across", "up") if is_image else ("position",)
        for name, centers in zip(axis_names, x.pixel_centres(), strict=True):
            heading = f"{name} ({x.length_unit})" if x.length_unit else name
            columns[heading] = centers[*grid_indices].astype(np.float32)
    return columns


def _to_unquoted_cell(text: str) -> str:
    """Return ASCII that needs no quotes: `numpy.genfromtxt` and `cut` split at every comma."""
    text = " ".join(text.split())
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    text = text.replace(",", ";").replace('"', "'").replace("#", r"\x23")
    return _escape_formula(text.encode("ascii", "backslashreplace").decode())


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula."""
    return f"'{text}" if text.startswith(FORMULA_PREFIXES) else text
