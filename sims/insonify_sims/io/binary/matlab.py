"""MATLAB v5 to v7 files, and the classes of v7.3 variables."""

import io
import math
import struct
import zlib
from collections.abc import Iterator
from functools import cache
from typing import BinaryIO

import numpy as np

from insonify_sims.io.binary.attributes import Attributes, get_text
from insonify_sims.io.binary.variables import Variable, make_unsupported
from insonify_sims.io.errors import require_unpacked_size
from insonify_sims.io.names import parse_unit_variable_name
from insonify_sims.problem import Array

HEADER_BYTES = 128
SIGNATURES = (b"\0\1IM", b"\1\0MI")
COMPRESSED_ELEMENT = 15
PREFIX_BYTES = 20
"""The start of an array element, which ends with its four bytes of flags."""
CLASS_MASK = 0xFF
LOGICAL_FLAG = 0x200
COMPLEX_FLAG = 0x800
CELL_CLASS = 1
STRUCT_CLASS = 2
CHAR_CLASS = 4
SPARSE_CLASS = 5
NUMERIC_CLASSES = range(6, 16)
CLASS_NAMES = {CELL_CLASS: "cell", CHAR_CLASS: "char", SPARSE_CLASS: "sparse"}
READABLE_CLASS_NAMES = {"", "struct", "logical", "double", "single"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def find_unsupported_class(attributes: Attributes) -> str:
    """Return why a v7.3 variable's dataset holds bookkeeping instead of its values, if it does."""
    if get_text(attributes, "MATLAB_empty") not in ("", "0"):
        return "is empty"
    if "MATLAB_sparse" in attributes:
        return _describe_class("sparse")
    class_name = get_text(attributes, "MATLAB_class")
    if class_name not in READABLE_CLASS_NAMES or "MATLAB_object_decode" in attributes:
        return _describe_class(class_name[:40])
    return ""


def _describe_class(class_name: str) -> str:
    return f"is a MATLAB {class_name} variable: save it as a full numeric array"


def list_variables(file: BinaryIO, file_name: str, max_bytes: float) -> dict[str, Variable]:
    from scipy.io.matlab import loadmat, varmats_from_mat

    array_flags = _read_array_flags(file, file_name, max_bytes)
    variables = {}
    for (key, stream), flags in zip(varmats_from_mat(file), array_flags, strict=True):
        if not key or key.startswith("__"):
            continue
        class_id = flags & CLASS_MASK
        if class_id in NUMERIC_CLASSES:
            variables[key] = _describe_array(key, stream, flags, file_name)
        elif class_id == STRUCT_CLASS:
            variables.update(_list_fields(key, loadmat(stream)[key]))
        elif class_id in (CHAR_CLASS, CELL_CLASS) and parse_unit_variable_name(key) is not None:
            variables[key] = _describe_text(loadmat(stream)[key])
        else:
            reason = _describe_class(CLASS_NAMES.get(class_id, "object"))
            variables[key] = make_unsupported(f"{key} in {file_name} {reason}.", from_matlab=True)
    return variables


def _describe_text(strings: Array) -> Variable:
    return Variable(strings.shape, np.dtype(object), lambda: strings, from_matlab=True)


def _describe_array(key: str, stream: BinaryIO, flags: int, file_name: str) -> Variable:
    from scipy.io.matlab import loadmat, whosmat

    [(_, shape, _)] = whosmat(stream)
    if not math.prod(shape):
        return make_unsupported(f"{key} in {file_name} is empty.", from_matlab=True)
    dtype: type = float
    if flags & COMPLEX_FLAG:
        dtype = complex
    elif flags & LOGICAL_FLAG:
        dtype = bool
    load = cache(lambda: loadmat(stream)[key])
    return Variable(
        shape, np.dtype(dtype), lambda *slices: load()[slices], from_matlab=True, is_sliceable=True
    )


def _list_fields(key: str, value: object) -> Iterator[tuple[str, Variable]]:
    # SciPy gives objects as subclasses of ndarray, whose fields are bookkeeping.
    if type(value) is not np.ndarray or not value.size:
        return
    if value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            yield from _list_fields(f"{key}.{field}", value.flat[0][field])
    else:
        variable = Variable(
            value.shape,
            value.dtype,
            lambda *slices: value[slices],
            from_matlab=True,
            is_sliceable=True,
        )
        yield key, variable


def _read_array_flags(file: BinaryIO, file_name: str, max_bytes: float) -> list[int]:
    """Return each variable's flags, which SciPy does not expose, and bound the unpacked size."""
    byte_order = "<" if file.read(HEADER_BYTES).endswith(b"IM") else ">"
    array_flags = []
    total_bytes = 0
    while len(tag := file.read(8)) == 8:
        element_type, size = struct.unpack(f"{byte_order}II", tag)
        end = file.tell() + size
        if element_type == COMPRESSED_ELEMENT:
            decompressor = zlib.decompressobj()
            prefix = b""
            while data := file.read(min(end - file.tell(), 2**14)):
                unpacked = decompressor.decompress(data)
                prefix += unpacked[: PREFIX_BYTES - len(prefix)]
                total_bytes += len(unpacked)
                require_unpacked_size(total_bytes, file_name, max_bytes)
                if max_bytes == math.inf and len(prefix) == PREFIX_BYTES:
                    break
        else:
            prefix = tag + file.read(PREFIX_BYTES - len(tag))
            total_bytes += size
            require_unpacked_size(total_bytes, file_name, max_bytes)
        array_flags.append(struct.unpack_from(f"{byte_order}I", prefix, PREFIX_BYTES - 4)[0])
        file.seek(end, io.SEEK_SET)
    return array_flags
