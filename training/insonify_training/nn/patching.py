"""Layouts of fields with up to three dimensions. Tensors are [batch, *spatial, channel].

There are at least two spatial axes: a line is one row, and scalars are one pixel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from insonify_sims.problem import Quantity

PATCH_SIZE = 4
IMAGE_PATCH = (PATCH_SIZE, PATCH_SIZE)
PATCH_PIXELS = PATCH_SIZE**2


def get_spatial_shape(quantity: Quantity) -> tuple[int, ...]:
    return (1, 1, *quantity.grid)[-max(2, len(quantity.grid)) :]


def get_patch_shape(quantity: Quantity) -> tuple[int, ...]:
    dim = len(quantity.grid)
    return (1, PATCH_SIZE) if dim == 1 else (PATCH_SIZE,) * dim


def get_spatial_axes(values: Tensor) -> tuple[int, ...]:
    return tuple(range(1, values.ndim - 1))


def count_patches(shape: Sequence[int], patch: Sequence[int] = IMAGE_PATCH) -> tuple[int, ...]:
    """Return the number of patches along each axis."""
    return tuple(math.ceil(size / side) for size, side in zip(shape, patch, strict=True))


def broadcast_over_space(vectors: Tensor, like: Tensor) -> Tensor:
    """Reshape [batch, channel] so that it broadcasts over the spatial axes of `like`."""
    return vectors.view(len(vectors), *[1] * (like.ndim - 2), -1)


def patchify(values: Tensor, patch: Sequence[int] = IMAGE_PATCH) -> Tensor:
    """Move the pixels of each patch into the channel axis, padding the far edges with zeros."""
    dim = len(patch)
    counts = count_patches(values.shape[1:-1], patch)
    padding = [0, 0]
    for size, side in zip(values.shape[-2:0:-1], patch[::-1], strict=True):
        padding += [0, -size % side]
    if any(padding):
        values = F.pad(values, padding)
    split_sizes = [size for pair in zip(counts, patch, strict=True) for size in pair]
    split = values.reshape(len(values), *split_sizes, -1)
    order = [0, *range(1, 2 * dim, 2), *range(2, 2 * dim + 1, 2), -1]
    return split.permute(order).flatten(1 + dim)


def unpatchify(
    patches: Tensor, patch: Sequence[int] = IMAGE_PATCH, shape: Sequence[int] = ()
) -> Tensor:
    """Invert `patchify`, and crop the result to `shape` if one is given."""
    dim = len(patch)
    order = [0, *(axis for index in range(1, dim + 1) for axis in (index, index + dim)), -1]
    sizes = [count * side for count, side in zip(patches.shape[1:-1], patch, strict=True)]
    values = patches.unflatten(-1, (*patch, -1)).permute(order).reshape(len(patches), *sizes, -1)
    return values[:, *map(slice, shape)]


def resize_field(values: Tensor, shape: Sequence[int]) -> Tensor:
    """Interpolate linearly to the spatial `shape`."""
    if values.shape[1:-1] == tuple(shape):
        return values
    is_image = len(shape) == 2
    mode = "bilinear" if is_image else "trilinear"
    return F.interpolate(values.movedim(-1, 1), shape, mode=mode, antialias=is_image).movedim(1, -1)


@dataclass(frozen=True)
class FieldLayout:
    """A quantity as real numbers [batch, *spatial, part]."""

    quantity: Quantity

    @property
    def channel_count(self) -> int:
        return max(1, len(self.quantity.channels)) * (1 + self.quantity.is_complex)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*get_spatial_shape(self.quantity), self.channel_count)

    def pack(self, values: Tensor) -> Tensor:
        """Both parts of a missing complex value become NaN."""
        channels = values.reshape(len(values), -1, *get_spatial_shape(self.quantity)).movedim(1, -1)
        if not self.quantity.is_complex:
            return channels
        parts = torch.view_as_real(channels).masked_fill(channels.isnan()[..., None], torch.nan)
        return parts.flatten(-2)

    def unpack(self, field: Tensor) -> Tensor:
        if self.quantity.is_complex:
            field = torch.complex(field[..., 0::2], field[..., 1::2])
        return field.movedim(-1, 1).reshape(len(field), *self.quantity.shape)


@dataclass(frozen=True)
class PatchLayout:
    """A real image as [batch, patch row, patch column, pixel]."""

    image_shape: tuple[int, ...]
    channel_count: int = PATCH_PIXELS

    def pack(self, images: Tensor) -> Tensor:
        return patchify(images[..., None])

    def unpack(self, patches: Tensor) -> Tensor:
        return unpatchify(patches, shape=self.image_shape)[..., 0]
