"""Rows on the training device, and the batches that are drawn from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from insonify_sims.problem import Description
from insonify_training.data.augmentation import crop_windows, permute_columns
from insonify_training.data.model_errors import apply_model_errors
from insonify_training.data.noise import broadcast_per_example


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    sigma: Tensor
    """Each example's diffusion noise level."""
    noise: Tensor
    """Standard normal diffusion noise, shaped like a state."""
    uniform: Tensor
    """[example, value]: uniform random values for the network's own augmentations."""
    covariates: Tensor
    """[example, description.covariates.size]."""


class TensorPair(NamedTuple):
    x: Tensor
    y: Tensor


@dataclass(frozen=True)
class DatasetSplit:
    description: Description
    x: Tensor
    y: Tensor
    """As stored: free of any declared noise, and with any margin."""
    rows: Tensor
    """Indices of the rows of x and y that belong to this split."""
    nuisances: Tensor | None = None
    """Each row's covariates when all its nuisances are known."""

    def cycle_rows(self, count: int) -> Tensor:
        """Return the first `count` row indices, repeating them if there are fewer."""
        return self.rows[torch.arange(count, device=self.rows.device) % len(self.rows)]

    def augment(
        self, rows: Tensor, generator: torch.Generator, is_fixed: Tensor | None = None
    ) -> TensorPair:
        """Return these rows with new model errors, shifted and mirrored unless `is_fixed`."""
        x, y = self._crop_randomly(rows, generator, is_fixed)
        for mirror, order in zip(self.description.symmetries, self._column_orders, strict=True):
            is_mirrored = torch.rand(len(rows), generator=generator, device=x.device) < 0.5
            if is_fixed is not None:
                is_mirrored &= ~is_fixed
            x = torch.where(broadcast_per_example(is_mirrored, x), x.flip(1 + mirror.x_axis), x)
            y = permute_columns(y, is_mirrored, order)
        return TensorPair(x, apply_model_errors(y, self.description, generator))

    def _crop_randomly(
        self, rows: Tensor, generator: torch.Generator, is_fixed: Tensor | None
    ) -> TensorPair:
        margin = self.description.margin
        if not margin:
            return TensorPair(self.x[rows], self.y[rows])
        shape = (2, len(rows))
        corners = torch.randint(2 * margin + 1, shape, generator=generator, device=rows.device)
        if is_fixed is not None:
            corners = corners.masked_fill(is_fixed, margin)
        grid = self.description.x.grid
        x = crop_windows(self.x, rows, corners, grid)
        return TensorPair(x, crop_windows(self.y, rows, corners, grid))

    @cached_property
    def _column_orders(self) -> list[Tensor]:
        mirrors = self.description.symmetries
        return [torch.tensor(mirror.y_columns, device=self.x.device) for mirror in mirrors]
