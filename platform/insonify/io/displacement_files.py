"""The result of `track`, and its file, which `sample` and `invert` recognize by its variables."""

from __future__ import annotations  # Otherwise inspect.signature fails on the lazy imports.

from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from insonify.core.paths import PathLike
from insonify.io.result_files import ARRAY_SUFFIXES, prepare_output_path, write_results
from insonify_sims.io.arrays import load_variables
from insonify_sims.problem import Array, Quantity, require

UNIT = "mm"
FIELD_NAMES = ("y", "lateral", "std", "correlation")


@dataclass(frozen=True, eq=False)
class DisplacementField:
    """The motion between two frames, on a grid of windows that tile the first one.

    Arrays are [row, column], with row 0 at the probe. Lengths are in mm. `sample` and `invert` take
    this object as a measurement.
    """

    y: Array = field(repr=False)
    """The axial displacement, positive toward the probe. NaN where the frames do not correlate."""
    lateral: Array = field(repr=False)
    """The displacement toward higher line indices, with the same NaN."""
    std: Array = field(repr=False)
    """The estimated error of `y`."""
    correlation: Array = field(repr=False)
    """The correlation coefficient of the two frames in each window, after warping."""
    pixel: tuple[float, float]
    """The spacing of the rows and of the columns."""
    note: str = ""
    """What the reader chose, dropped or converted."""

    @property
    def strain(self) -> Array:
        """The axial strain, positive in compression."""
        return np.gradient(self.y, self.pixel[0], axis=0)

    @property
    def extent(self) -> tuple[float, float, float, float]:
        """The frame's (left, right, bottom, top), with the origin at its top left corner."""
        height, width = np.multiply(self.y.shape, self.pixel).tolist()
        return 0.0, width, -height, 0.0

    def summarize(self) -> dict[str, Any]:
        """Return the grid, the valid fraction, and the median strain, correlation and std."""
        medians = {name: getattr(self, name) for name in ("strain", "correlation", "std")}
        return {
            "shape": self.y.shape,
            "pixel": self.pixel,
            "valid_fraction": float(np.isfinite(self.y).mean()),
            **{name: float(np.nanmedian(values)) for name, values in medians.items()},
            "note": self.note,
        }

    def save(self, out: PathLike) -> None:
        """Write the field to a file that `sample` reads with no further option.

        Args:
            out: A path that ends in .npz, .mat, .h5 or .hdf5.

        Raises:
            InputError: If `out` has another suffix, or is not a local file.
        """
        path = prepare_output_path(out, suffixes=ARRAY_SUFFIXES)
        contents = vars(self) | {"unit": UNIT, "length_unit": UNIT, "extent": self.extent}
        write_results(path, contents, Quantity("y", UNIT, self.y.shape), {})


def read_displacement_field(
    file: BinaryIO, file_name: str, max_bytes: int
) -> DisplacementField | None:
    """Return the field that `track` wrote to `file`, or None for any other file."""
    arrays = load_variables(file, file_name, (*FIELD_NAMES, "pixel"), max_bytes)
    if arrays is None:
        return None
    *fields, pixel = arrays
    require(
        {values.shape for values in fields} == {fields[0].shape}
        and fields[0].ndim == 2
        and min(fields[0].shape) > 1
        and all(values.dtype.kind in "fi" for values in arrays)
        and pixel.size == 2
        and ((pixel > 0) & (pixel < np.inf)).all(),
        f"{file_name} has the variables of a file from track, but not their shapes: "
        f"{', '.join(FIELD_NAMES)} must be real images of one shape, and pixel two sizes.",
    )
    y, lateral, std, correlation = fields
    height, width = pixel.ravel().tolist()
    return DisplacementField(y, lateral, std, correlation, (height, width))
