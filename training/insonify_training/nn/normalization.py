"""Standardization of x: a real field [batch, *spatial, part] with zero mean and unit variance."""

import torch
from torch import Tensor, nn

from insonify_sims.problem import Quantity
from insonify_training.nn.constants import find_constants
from insonify_training.nn.patching import FieldLayout

MIN_SKEWNESS_REDUCTION = 0.5
"""A positive part is learned in logarithms if that reduces its skewness by this much."""
TAIL_ROWS = 8
MAX_FIT_FLOATS = 2**22


class Normalizer(nn.Module):
    is_logarithmic: Tensor
    mean: Tensor
    std: Tensor
    bounds: Tensor
    """[lower or upper, part], after any logarithm."""

    def __init__(self, x: Quantity) -> None:
        super().__init__()
        self.x = x
        self.layout = FieldLayout(x)
        part_count = self.layout.channel_count
        self.register_buffer("is_logarithmic", torch.zeros(part_count, dtype=torch.bool))
        self.register_buffer("mean", torch.zeros(self.layout.shape))
        self.register_buffer("std", torch.ones(part_count))
        self.register_buffer("bounds", torch.zeros(2, part_count))

    def fit(self, x: Tensor) -> None:
        field = self.layout.pack(x)
        row_minima, row_maxima = field.flatten(1, -2).aminmax(dim=1)
        row_count = 1 + MAX_FIT_FLOATS // self.x.float_count
        values = field[:row_count].flatten(0, -2).double()
        log_skewness = _compute_skewness(values.clamp_min(1e-37).log())
        is_less_skewed = log_skewness < _compute_skewness(values) - MIN_SKEWNESS_REDUCTION
        self.is_logarithmic.copy_(is_less_skewed & (row_minima.amin(dim=0) > 0))
        field = self._apply_logarithm(field)
        # The rounding error of a constant's mean must not become its std.
        self.mean.copy_(field[0].where(find_constants(field), field.mean(dim=0)))
        # In double precision, where the squares of small units do not underflow.
        centered = (field[:row_count] - self.mean).double().flatten(0, -2)
        self.std.copy_(centered.square().mean(dim=0).sqrt().clamp_min(1e-30))
        self._fit_bounds(self._apply_logarithm(row_minima), self._apply_logarithm(row_maxima))

    def normalize(self, x: Tensor) -> Tensor:
        return (self._apply_logarithm(self.layout.pack(x)) - self.mean) / self.std

    def denormalize(self, field: Tensor) -> Tensor:
        values = self.mean + self.std * field
        if not self.x.grid:
            # Reflect at the bounds, or clamped samples of a scalar would accumulate there.
            values = 2 * values.clamp(*self.bounds) - values
        values = values.clamp(*self.bounds)
        return self.layout.unpack(values.exp().where(self.is_logarithmic, values))

    def _fit_bounds(self, row_minima: Tensor, row_maxima: Tensor) -> None:
        """Extend the range by the spacing of its extremes, which is small for a bounded prior."""
        minimum, *_, lower_tail = row_minima.topk(TAIL_ROWS, dim=0, largest=False).values
        maximum, *_, upper_tail = row_maxima.topk(TAIL_ROWS, dim=0).values
        lower = 2 * minimum - lower_tail
        lower = lower.where((minimum < 0) | self.is_logarithmic, lower.relu())
        self.bounds.copy_(torch.stack([lower, 2 * maximum - upper_tail]))

    def _apply_logarithm(self, field: Tensor) -> Tensor:
        return field.clamp_min(1e-37).log().where(self.is_logarithmic, field)


def _compute_skewness(values: Tensor) -> Tensor:
    """Return the absolute skewness of each column."""
    return (((values - values.mean(dim=0)) / values.std(dim=0)) ** 3).mean(dim=0).abs()
