"""Standardization of each column of a table, through an asinh where its tails are heavy."""

import torch
from torch import Tensor, nn

MIN_KURTOSIS = 3.5
"""Only columns above it are examined, which spares most of a large table from sorting."""
MAX_BLOCK_FLOATS = 2**22
MAX_ARGUMENT = 80.0
"""Of sinh, which overflows in single precision soon after."""


class TailCompressor(nn.Module):
    """Maps the columns of [..., size] to zero mean and unit variance. NaN stays NaN.

    A column first goes through asinh((value - center) / scale) if that raises its Gaussian
    log-likelihood by `min_gain` per row. With center 0 and a small scale, this is a logarithm.
    A constant column maps to zero.
    """

    is_compressed: Tensor
    is_constant: Tensor
    center: Tensor
    scale: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, size: int, min_gain: float = 0.4) -> None:
        super().__init__()
        self.min_gain = min_gain
        self.register_buffer("is_compressed", torch.zeros(size, dtype=torch.bool))
        self.register_buffer("is_constant", torch.zeros(size, dtype=torch.bool))
        self.register_buffer("center", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))

    @torch.no_grad()
    def fit(self, rows: Tensor) -> None:
        """Fit to [row, size], in double precision."""
        block_size = max(1, MAX_BLOCK_FLOATS // len(rows))
        for columns in torch.arange(rows.shape[1], device=rows.device).split(block_size):
            self._fit_columns(rows[:, columns].double(), columns)

    def forward(self, rows: Tensor) -> Tensor:
        scaled = (rows - self.center) / self.scale
        return (scaled.asinh().where(self.is_compressed, scaled) - self.mean) / self.std

    def invert(self, standardized: Tensor) -> Tensor:
        scaled = self.mean + self.std * standardized
        expanded = scaled.clamp(-MAX_ARGUMENT, MAX_ARGUMENT).sinh()
        return self.center + self.scale * expanded.where(self.is_compressed, scaled)

    def _fit_columns(self, values: Tensor, columns: Tensor) -> None:
        is_constant = (values == values[0]).all(dim=0)
        std, mean = torch.std_mean(values, dim=0)
        self.is_constant[columns] = is_constant
        self.center[columns] = mean.where(~is_constant, values[0]).float()
        self.scale[columns] = std.where(~is_constant, 1).float()
        is_candidate = ((values - mean) / std).square().square().mean(dim=0) > MIN_KURTOSIS
        is_candidate &= ~is_constant
        if is_candidate.any():
            self._fit_compression(values[:, is_candidate], columns[is_candidate])

    def _fit_compression(self, values: Tensor, columns: Tensor) -> None:
        median = values.median(dim=0).values
        # A repeated value would have an infinite likelihood under a vanishing scale.
        distinct = values.masked_fill((values == 0) | (values == median), torch.nan)
        magnitudes = distinct.abs()
        zeros = torch.zeros_like(median)
        candidates = [
            (median, 3 * (distinct - median).abs().nanmedian(dim=0).values),
            (zeros, magnitudes.nanquantile(0.05, dim=0)),
            (zeros, magnitudes.nan_to_num(torch.inf).amin(dim=0) / 2),
        ]
        best_gain = torch.full_like(median, self.min_gain)
        for center, scale in candidates:
            std, mean = torch.std_mean(((values - center) / scale).asinh(), dim=0)
            log_slopes = -torch.hypot(distinct - center, scale).log()
            gain = log_slopes.nanmean(dim=0) + (values.std(dim=0) / std).log()
            is_better = gain > best_gain
            best_gain = gain.where(is_better, best_gain)
            buffers = (self.center, self.scale, self.mean, self.std)
            for buffer, fitted in zip(buffers, (center, scale, mean, std), strict=True):
                buffer[columns[is_better]] = fitted[is_better].float()
        self.is_compressed[columns] = best_gain > self.min_gain
