"""Errors that all file formats share."""

from collections.abc import Iterator
from contextlib import contextmanager

from insonify_sims.problem import InputError, InsonifyError, require

SUPPORTED_FORMATS = "npy, npz, mat, HDF5, netCDF, TIFF or CSV"


def require_unpacked_size(byte_count: int, file_name: str, max_bytes: float) -> None:
    require(byte_count <= max_bytes, f"{file_name} unpacks to more than {max_bytes:,} bytes.")


@contextmanager
def translate_errors(file_name: str) -> Iterator[None]:
    """Raise InputError for whichever exception a library uses for a damaged file."""
    try:
        yield
    except InsonifyError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0].rstrip(".")[:200] or type(error).__name__
        raise InputError(f"{file_name} is damaged or cut short ({cause}).") from error
