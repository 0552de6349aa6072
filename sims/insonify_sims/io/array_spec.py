"""The array that a caller expects from a file, and the axis orders that can match it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from insonify_sims.io.names import normalize_name
from insonify_sims.problem import Array, InputError, Quantity, require

type Shape = tuple[int, ...]


class LoadedArray(NamedTuple):
    values: Array
    notes: tuple[str, ...]
    """Short sentences on what was selected, dropped or converted."""


@dataclass(frozen=True)
class ArraySpec:
    """What the reader uses to select a variable, order its axes and convert its unit."""

    quantity: Quantity | None
    """None accepts any shape, and converts no unit."""
    name: str = "y"
    """The variable to prefer in a file that has several."""
    other_shapes: tuple[Shape, ...] = ()
    """Accepted besides the quantity's shape."""
    any_grid: bool = False
    """Whether the grid may have another size than the quantity's."""
    stack: bool = False
    """Whether the array is a stack of examples or repeat scans."""
    any_sign: bool = False
    """Whether the sign is irrelevant, so that two B-scans may be in either order."""
    scale: float | None = None
    """The user's factor, which the caller applies afterwards. The reader converts a unit that the
    file declares only if this is None or -1, so that no value is converted twice."""
    keep_positions: bool = False
    """Whether the caller itself interprets an array of two rows or columns."""

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return (self.quantity.shape, *self.other_shapes) if self.quantity else ()

    @property
    def is_phase(self) -> bool:
        return bool(self.quantity and self.quantity.wrapped)

    @property
    def is_line(self) -> bool:
        return bool(self.quantity and len(self.quantity.shape) == 1 and not self.quantity.channels)

    def find_name_matches(self, names: Sequence[str]) -> list[int]:
        """Return the indices of the quantity's name. A single letter is too common to count."""
        return [
            index
            for index, name in enumerate(names)
            if self.matches_name(name) and len(normalize_name(name)) > 1
        ]

    def matches_name(self, name: str) -> bool:
        """Whether a variable's or column's `name` is the quantity's."""
        quantity_name = normalize_name(self.quantity.name) if self.quantity else ""
        return bool(quantity_name) and quantity_name == normalize_name(name)

    def matches_shape(self, shape: Shape) -> bool:
        """Whether `shape` is that of a single measurement, with no axis moved."""
        if not (self.any_grid and self.quantity):
            return shape in self.shapes
        expected_shape = self.quantity.shape
        grid_ndim = len(self.quantity.grid)
        return (
            len(shape) == len(expected_shape)
            and shape[:-grid_ndim] == expected_shape[:-grid_ndim]
            and min(shape[-grid_ndim:]) > 1
        )

    def accepts_shape(self, shape: Shape) -> bool:
        """Whether `shape` is that of a measurement or a batch, in any supported axis order."""
        if self.stack:
            return len(shape) == 3
        # A zero-stride view allocates nothing.
        return bool(self._list_layouts(np.broadcast_to(0, shape), from_matlab=False))

    def arrange_axes(self, array: Array, file_name: str, from_matlab: bool = False) -> Array:
        """Return the array as [batch, channels, *grid], or unchanged if no layout matches.

        The batch and channel axes are optional.
        """
        if self.stack:
            return _arrange_stack(array, file_name, from_matlab)
        has_free_length = not self.quantity or (self.any_grid and len(self.quantity.shape) == 1)
        if from_matlab and has_free_length and array.ndim == 2 and 1 in array.shape:
            return array.ravel()
        if self.is_phase and np.iscomplexobj(array) and array.ndim == 3 and 2 in array.shape:
            return np.moveaxis(array, array.shape.index(2), 0)
        layouts = self._list_layouts(array, from_matlab)
        require(
            not (from_matlab and len(layouts) > 1),
            f"{file_name} has shape {array.shape}, so its batch could be along the first axis or "
            "the last: save the measurements separately, or change their number.",
        )
        return layouts[0] if layouts else array

    def _list_layouts(self, array: Array, from_matlab: bool) -> list[Array]:
        """Return the views of `array` that match, the most likely first."""
        if self.matches_shape(array.shape):
            return [array]
        # MATLAB and tables have no 1-D arrays, and TIFF adds axes of length one.
        for shape in self.shapes:
            is_padded = array.squeeze().shape == squeeze_shape(shape)
            is_batch_of_one = array.shape == (1, *shape) and not from_matlab
            if is_padded and not is_batch_of_one:
                return [array.reshape(shape)]
        if array.ndim < 2:
            return []
        has_channel_axis = bool(self.quantity and self.quantity.channels and self.quantity.grid)
        last_axis_first = np.moveaxis(array, -1, 0)
        if has_channel_axis and self.matches_shape(last_axis_first.shape):
            return [last_axis_first]
        batches = [array, last_axis_first]
        if has_channel_axis and array.ndim > 2:
            batches += [np.moveaxis(array, -1, 1), np.moveaxis(array, (-1, -2), (0, 1))]
        return [batch for batch in batches if self.matches_shape(batch.shape[1:])]


def squeeze_shape(shape: Shape) -> Shape:
    return tuple(length for length in shape if length > 1)


def _arrange_stack(array: Array, file_name: str, from_matlab: bool) -> Array:
    """Move the stacking axis, which is last in MATLAB, to the front."""
    last_axis_first = np.moveaxis(array, -1, 0)
    stack = last_axis_first if from_matlab else array
    other_shape = array.shape if from_matlab else last_axis_first.shape
    # Square images along the other axis are unlikely to be a coincidence.
    if array.ndim == 3 and other_shape[0] != other_shape[1] == other_shape[2]:
        expected_axis = "last" if from_matlab else "first"
        expression = "permute(A, [2 3 1])" if from_matlab else "np.moveaxis(A, -1, 0)"
        raise InputError(
            f"{file_name} has shape {array.shape}, but in this format a stack must be along the "
            f"{expected_axis} axis. If it is not, save {expression}; if it is, save one image "
            "fewer."
        )
    return stack
