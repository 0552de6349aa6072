"""Read users' arrays from npy, npz, MATLAB, HDF5, netCDF, TIFF and text. No pickle is loaded."""

import logging
from pathlib import Path

from insonify_sims.io.array_spec import ArraySpec, LoadedArray
from insonify_sims.io.arrays import MAX_ARRAY_BYTES, load_array, stack_b_scans
from insonify_sims.problem import Array, Quantity

__all__ = [
    "MAX_ARRAY_BYTES",
    "ArraySpec",
    "LoadedArray",
    "load_array",
    "load_path",
    "read",
    "read_stack",
    "split_source",
    "stack_b_scans",
]

logger = logging.getLogger(__name__)


def read(source: str | Path, like: Quantity | ArraySpec | None = None) -> Array:
    """Read an array from a file, and log what was selected, dropped or converted.

    Args:
        source: `FILE`, or `FILE:variable` to name a variable or column. `FILE:a,b` joins several as
            the channels, or the real and imaginary parts, of `like`.
        like: The expected quantity. Its name and shape select the variable and the order of the
            axes, and a unit that the file declares is converted to its unit.

    Returns:
        The values, with NaN where one is missing. With `like`, an array that matches it has its
        shape, or `[batch, *shape]`.

    Raises:
        InputError: The file is damaged or unsupported, or its variable, layout or unit is
            ambiguous.
        OSError: The file cannot be opened.
    """
    spec = like if isinstance(like, ArraySpec) else ArraySpec(like)
    values, notes = load_path(source, spec)
    if notes:
        # Python prints a warning even if logging is not configured.
        logger.warning("%s: %s", source, " ".join(notes))
    return values


def read_stack(source: str | Path) -> Array:
    """Read a stack of examples or repeat scans.

    Args:
        source: `FILE` or `FILE:variable`. The stack is along the array's first axis, or in a MATLAB
            file along its last.

    Returns:
        An array of shape `[count, ...]`, in the file's unit.

    Raises:
        InputError: The file is damaged or unsupported, or its variable or stacking axis is
            ambiguous.
        OSError: The file cannot be opened.
    """
    return read(source, ArraySpec(None, name="", stack=True))


def load_path(source: str | Path, spec: ArraySpec) -> LoadedArray:
    """Load the array in `FILE` or `FILE:variable`."""
    path, variable = split_source(source)
    with path.open("rb") as file:
        return load_array(file, str(path), variable, spec)


def split_source(source: str | Path) -> tuple[Path, str | None]:
    """Split `FILE[:variable]` at the longest existing path, as both parts may contain colons."""
    text = str(source)
    if text.startswith("~"):
        text = str(Path(source).expanduser())
    prefix = text
    while ":" in prefix and not Path(prefix).exists():
        prefix = prefix.rpartition(":")[0]
    path = Path(prefix)
    if path.is_file():
        return path, text[len(prefix) + 1 :] or None
    return Path(text) if path.exists() else path, None
