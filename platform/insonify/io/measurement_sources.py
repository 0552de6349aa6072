"""Loading a measurement from a path, an upload or an array."""

from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from insonify.core.paths import PathLike
from insonify.io.displacement_files import DisplacementField, read_displacement_field
from insonify_sims.io.api import LoadedArray, load_array, load_path, split_source
from insonify_sims.io.array_spec import ArraySpec
from insonify_sims.io.arrays import MAX_ARRAY_BYTES
from insonify_sims.io.spectrum.columns import SpectrumColumns
from insonify_sims.io.spectrum.reader import (
    ColumnMapping,
    read_columns,
    read_mapping_columns,
    split_array_columns,
)
from insonify_sims.problem import InputError, Quantity, require

type Measurement = ArrayLike | PathLike | DisplacementField
"""An array, a file as `PATH` or `PATH:VARIABLE`, or the result of `track`."""

UPLOAD_NAME = "The file"
MAX_AXES = 8


class Upload(NamedTuple):
    """A file in the body of an HTTP request."""

    file: BinaryIO
    variable: str | None
    """The array or column to read, if the file has several."""
    max_bytes: int
    """The limit on its decompressed size."""


def get_variable(source: Measurement | Upload) -> str | None:
    """Return the array or column that `source` names within its file, if any."""
    if isinstance(source, Upload):
        return source.variable
    return split_source(source)[1] if isinstance(source, str | Path) else None


def load_displacement_field(source: Measurement | Upload) -> DisplacementField | None:
    """Return `source` as the result of `track`, or None if it is not one or names a variable."""
    if isinstance(source, DisplacementField):
        return source
    if get_variable(source):
        return None
    if isinstance(source, Upload):
        return read_displacement_field(source.file, UPLOAD_NAME, source.max_bytes)
    if not isinstance(source, str | Path):
        return None
    path, _ = split_source(source)
    with path.open("rb") as file:
        return read_displacement_field(file, str(path), MAX_ARRAY_BYTES)


def load_source(source: Measurement | Upload, spec: ArraySpec) -> LoadedArray:
    """Read a file as `spec` describes it, or convert an array. Missing values become NaN."""
    if isinstance(source, Upload):
        return load_array(source.file, UPLOAD_NAME, source.variable, spec, source.max_bytes)
    if isinstance(source, str | Path):
        return load_path(source, spec)
    try:
        masked = np.ma.asarray(source)
    except (ValueError, np.ma.MaskError) as error:
        raise InputError("The measurement's rows differ in length.") from error
    require(masked.ndim <= MAX_AXES, f"An array may have {MAX_AXES} axes; got {masked.ndim}.")
    # Masked values are missing; np.asarray alone would drop the mask.
    values = np.where(masked.mask, np.nan, masked) if masked.mask.any() else masked
    return LoadedArray(np.asarray(values), ())


def load_columns(source: Measurement | Upload, y: Quantity) -> SpectrumColumns:
    """Read the frequency and loss columns of a table."""
    if isinstance(source, Upload):
        return read_columns(source.file, UPLOAD_NAME, source.variable, y, source.max_bytes)
    if isinstance(source, str | Path):
        path, variable = split_source(source)
        with path.open("rb") as file:
            return read_columns(file, str(path), variable, y, MAX_ARRAY_BYTES)
    if hasattr(source, "keys"):
        return read_mapping_columns(cast("ColumnMapping", source))
    return split_array_columns(load_source(source, ArraySpec(y)).values, y)
