"""Crops and mirrors, applied to each example of a batch separately."""

from collections.abc import Sequence

import torch
from torch import Tensor


def crop_windows(images: Tensor, rows: Tensor, corners: Tensor, size: Sequence[int]) -> Tensor:
    """Crop a window from each of `images[rows]`. Top-left `corners` are [axis, window]."""
    windows = images.unfold(-2, size[0], 1).unfold(-2, size[1], 1).movedim((-4, -3), (1, 2))
    return windows[rows, corners[0], corners[1]]


def permute_columns(y: Tensor, is_mirrored: Tensor, column_order: Tensor) -> Tensor:
    """Reorder the columns of y's table in the examples where `is_mirrored` is true."""
    table = y.reshape(len(y), -1, len(column_order))
    identity = torch.arange(len(column_order), device=y.device)
    order = torch.where(is_mirrored[:, None, None], column_order, identity)
    return table.gather(2, order.expand_as(table)).view(y.shape)
