"""netCDF files, decoded by netCDF4. It is given bytes, never a path, which could be a URL."""

import errno
import io
import math
import mmap
import os
import threading
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from insonify_sims.io.binary.attributes import (
    declares_auxiliary,
    describe_decoding,
    find_auxiliary_names,
    get_channel_units,
    get_unit,
)
from insonify_sims.io.binary.variables import Role, Variable
from insonify_sims.io.errors import require_unpacked_size
from insonify_sims.io.names import parse_unit_variable_name
from insonify_sims.problem import Array

if TYPE_CHECKING:
    import netCDF4

CLASSIC_SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05")

MAX_COORDINATE_SIZE = 2**20
STRING_REFERENCE_BYTES = 16

_library_lock = threading.Lock()
"""libnetcdf is not thread-safe."""


def list_variables(file: BinaryIO, file_name: str, max_bytes: float) -> dict[str, Variable]:
    """The caller must have checked that a netCDF-4 file refers to no other file."""
    content = _map_file(file)
    variables = {}
    with _open_dataset(content) as dataset:
        groups = [dataset]
        for group in groups:
            groups.extend(group.groups.values())
            attributes = {key: vars(variable) for key, variable in group.variables.items()}
            auxiliary_names = find_auxiliary_names(attributes.values())
            for key, variable in group.variables.items():
                path = f"{group.path}/{key}".lstrip("/")
                is_text = variable.dtype in (str, np.dtype("S1"))
                if is_text and parse_unit_variable_name(key) is not None:
                    load_text = partial(_load_text, content, path, file_name, max_bytes)
                    variables[path] = Variable(variable.shape, np.dtype(object), load_text)
                    continue
                if not isinstance(variable.dtype, np.dtype) or not math.prod(variable.shape):
                    continue
                is_auxiliary = (
                    variable.dimensions == (key,)
                    or key in auxiliary_names
                    or declares_auxiliary(attributes[key])
                )
                variables[path] = Variable(
                    variable.shape,
                    variable.dtype,
                    partial(_load_variable, content, path, file_name, max_bytes),
                    is_sliceable=True,
                    unit=get_unit(attributes[key]),
                    role=Role.AUXILIARY if is_auxiliary else Role.UNDECLARED,
                    notes=describe_decoding(attributes[key]),
                    channel_units=get_channel_units(attributes[key]),
                    ascending_rows=_find_ascending_rows(group, variable),
                )
    return variables


def _find_ascending_rows(group: netCDF4.Dataset, variable: netCDF4.Variable) -> str:
    dimension: str = variable.dimensions[-2] if variable.ndim > 1 else ""
    coordinate = group.variables.get(dimension)
    if coordinate is None or coordinate.ndim != 1 or np.dtype(coordinate.dtype).kind not in "iuf":
        return ""
    chunk_shape = coordinate.chunking()
    chunk_size = chunk_shape[0] if isinstance(chunk_shape, list) else 1
    is_readable = coordinate.size > 1 and chunk_size <= MAX_COORDINATE_SIZE
    return dimension if is_readable and coordinate[0] < coordinate[-1] else ""


def _map_file(file: BinaryIO) -> Buffer:
    if isinstance(file, io.BufferedReader):
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    file.seek(0)
    return file.read()


@contextmanager
def _open_dataset(content: Buffer) -> Iterator[netCDF4.Dataset]:
    import netCDF4

    try:
        # It is closed under the lock too, which garbage collection would not do.
        with _library_lock, netCDF4.Dataset("memory", memory=content, auto_complex=True) as dataset:
            yield dataset
    except (OSError, RuntimeError) as error:
        # libnetcdf reports a read past the end of its buffer as EPERM.
        if os.strerror(errno.EPERM) in str(error):
            raise EOFError("it is shorter than its header declares") from error
        raise


def _load_variable(
    content: Buffer, path: str, file_name: str, max_bytes: float, *slices: slice
) -> Array:
    with _open_dataset(content) as dataset:
        variable = dataset[path]
        _require_chunk_size(variable, variable.dtype.itemsize, file_name, max_bytes)
        values = variable[slices or ...]
    if np.ma.is_masked(values):
        return np.where(values.mask, np.nan, values.data)
    return np.asarray(values)


def _load_text(content: Buffer, path: str, file_name: str, max_bytes: float) -> Array:
    with _open_dataset(content) as dataset:
        variable = dataset[path]
        _require_chunk_size(variable, STRING_REFERENCE_BYTES, file_name, max_bytes)
        variable.set_auto_mask(False)
        values = np.asarray(variable[...])
    if values.dtype == "S1" and values.ndim:
        # The classic format stores a string as characters along the last axis.
        return np.ascontiguousarray(values).view(f"S{values.shape[-1]}")
    return values


def _require_chunk_size(
    variable: netCDF4.Variable, item_bytes: int, file_name: str, max_bytes: float
) -> None:
    if isinstance(chunk_shape := variable.chunking(), list):
        require_unpacked_size(item_bytes * math.prod(chunk_shape), file_name, max_bytes)
