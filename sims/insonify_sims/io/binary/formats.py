"""Identify a binary file's format from its content, and list its numeric arrays."""

import io
import zipfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import IO, BinaryIO

import numpy as np

from insonify_sims.io.binary import hdf5, matlab, netcdf, tiff
from insonify_sims.io.binary.unit_variables import apply_unit_variables
from insonify_sims.io.binary.variables import Variable
from insonify_sims.io.errors import SUPPORTED_FORMATS, require_unpacked_size
from insonify_sims.problem import Array, require

UNSUPPORTED_SIGNATURES = {
    b"\x80\x02": "a pickle, which could run code",
    b"\x80\x03": "a pickle, which could run code",
    b"\x80\x04": "a pickle, which could run code",
    b"\x80\x05": "a pickle, which could run code",
    b"\x89PNG": "a PNG picture",
    b"\xff\xd8\xff": "a JPEG picture",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1": "a Parquet file",
    b"%PDF": "a PDF file",
}


def list_variables(file: BinaryIO, file_name: str, max_bytes: float) -> dict[str, Variable] | None:
    """Return the file's numeric arrays by name, or None if it may be text."""
    header = _rewind_file(file).read(matlab.HEADER_BYTES)
    require(header, f"{file_name} is empty.")
    # HDF5 comes first, as its user block may start with any other format's signature.
    is_hdf5 = _has_hdf5_signature(file)
    file.seek(0)
    if is_hdf5:
        variables = hdf5.list_variables(file, file_name, header.startswith(b"MATLAB"), max_bytes)
    elif header.startswith(np.lib.format.MAGIC_PREFIX):
        variables = {"": _describe_npy(file, partial(_rewind_file, file))}
    elif header.startswith(b"PK"):
        variables = _list_npz(file, file_name)
    elif header.startswith(netcdf.CLASSIC_SIGNATURES):
        variables = netcdf.list_variables(file, file_name, max_bytes)
    elif header[matlab.HEADER_BYTES - 4 :] in matlab.SIGNATURES:
        variables = matlab.list_variables(file, file_name, max_bytes)
    elif header.startswith(tiff.SIGNATURES):
        variables = tiff.list_variables(file, file_name, max_bytes)
    else:
        for signature, description in UNSUPPORTED_SIGNATURES.items():
            require(
                not header.startswith(signature),
                f"{file_name} is {description}: save it as {SUPPORTED_FORMATS}.",
            )
        return None
    variables = _split_records(variables, file_name, max_bytes)
    numeric = apply_unit_variables(variables)
    require(
        numeric or not any(variable.dtype.hasobject for variable in variables.values()),
        f"{file_name} holds objects, not numbers, and no pickle is loaded: save plain arrays.",
    )
    return numeric


def _split_records(
    variables: dict[str, Variable], file_name: str, max_bytes: float
) -> dict[str, Variable]:
    """Add a variable for each field of a compound dataset or a structured array."""

    # Cached, so that the links to one dataset still share each field's `load`.
    @cache
    def make_loader(
        load: Callable[..., Array], byte_count: int, field: str
    ) -> Callable[..., Array]:
        def load_field(*slices: slice) -> Array:
            require_unpacked_size(byte_count, file_name, max_bytes)
            return load(*slices)[field]

        return load_field

    fields = {
        f"{key}.{field}".removeprefix("."): replace(
            variable,
            dtype=variable.dtype[field],
            load=make_loader(variable.load, variable.size * variable.dtype.itemsize, field),
            channel_units=(),
        )
        for key, variable in variables.items()
        for field in variable.dtype.names or ()
    }
    return fields | variables


def _has_hdf5_signature(file: BinaryIO) -> bool:
    """The superblock lies at offset 0, or after a user block of 512, 1024, 2048... bytes."""
    file_size = file.seek(0, io.SEEK_END)
    offset = 0
    while offset < file_size:
        file.seek(offset)
        if file.read(len(hdf5.SIGNATURE)) == hdf5.SIGNATURE:
            return True
        offset = max(512, 2 * offset)
    return False


def _rewind_file(file: BinaryIO) -> BinaryIO:
    file.seek(0)
    return file


def _describe_npy(header: IO[bytes], reopen: Callable[[], IO[bytes]]) -> Variable:
    version = np.lib.format.read_magic(header)
    read_header = getattr(np.lib.format, f"read_array_header_{min(version[0], 2)}_0")
    shape, _, dtype = read_header(header)
    return Variable(shape, dtype, lambda: np.lib.format.read_array(reopen(), allow_pickle=False))


def _list_npz(file: BinaryIO, file_name: str) -> dict[str, Variable]:
    archive = zipfile.ZipFile(file)
    members = [member for member in archive.namelist() if member.endswith(".npy")]
    require(
        members,
        f"{file_name} is a workbook or an archive with no arrays: save it as {SUPPORTED_FORMATS}.",
    )
    return {
        member.removesuffix(".npy"): _describe_npy(
            archive.open(member), partial(archive.open, member)
        )
        for member in members
    }
