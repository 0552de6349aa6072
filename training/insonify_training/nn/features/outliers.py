"""Removal of outliers from a measurement whose values are redundant."""

import torch
from torch import Tensor, nn

from insonify_training.nn.features.compression import TailCompressor
from insonify_training.nn.pca import approximate_principal_components

MAX_COMPONENTS = 128
MAX_FIT_ROWS = 4096
MAX_FIT_FLOATS = 2**22
MIN_SIGNAL_RATIO = 6.0
"""Of a signal component's variance, to the mean variance of the directions that are left out."""
FIT_ROUNDS = 4
ITERATIONS = 24


class OutlierFilter(nn.Module):
    """Limits each value's distance from a fit of the leading components to its median distance.

    This is Huber's algorithm of modified residuals, so a linear regression on the result is as
    robust as an M-estimate. NaN stays NaN.
    """

    basis: Tensor
    limits: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.compressor = TailCompressor(size)
        self.register_buffer("basis", torch.zeros(size, max(1, min(MAX_COMPONENTS, size // 2))))
        self.register_buffer("limits", torch.zeros(size))

    @torch.no_grad()
    def fit(self, rows: Tensor) -> None:
        """Fit to [row, size]."""
        size, count = self.basis.shape
        rows = rows[: min(MAX_FIT_ROWS, 256 + MAX_FIT_FLOATS // size)]
        count = min(count, len(rows) // 2)
        self.compressor.fit(rows)
        filtered = values = self.compressor(rows)
        for _ in range(FIT_ROUNDS):
            basis = approximate_principal_components(filtered, count)
            powers = (filtered @ basis).square().sum(dim=0)
            noise_power = (filtered.square().sum() - powers.sum()) / max(1, size - count)
            self.basis[:, :count] = basis * (powers > MIN_SIGNAL_RATIO * noise_power)
            self.limits.copy_((values - self._project(filtered)).abs().median(dim=0).values)
            filtered = self._limit_residuals(values)

    def forward(self, rows: Tensor) -> Tensor:
        filtered = self.compressor.invert(self._limit_residuals(self.compressor(rows)))
        return filtered.where(~rows.isnan(), rows)

    def _project(self, values: Tensor) -> Tensor:
        return values @ self.basis @ self.basis.T

    def _limit_residuals(self, values: Tensor) -> Tensor:
        filtered = values.nan_to_num(0)
        for _ in range(ITERATIONS):
            fitted = self._project(filtered)
            filtered = fitted + (values - fitted).nan_to_num(0).clamp(-self.limits, self.limits)
        return filtered
