"""Distances from the training data in which every value and direction has its own scale.

They reveal what a misfit in y's unit hides: a constant that differs, a mistake in a small column
or under heavy tails, and noise in the directions in which the training data have none.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_WHITENED_VALUES = 256
ROWS_PER_WHITENED_VALUE = 4
ROUNDING_FRACTION = 1e-5
"""The relative error of a value that was written with six digits."""
MIN_COMPONENT_STD = 1e-4
MAGNITUDE_QUANTILES = (0.1, 0.5)


class DistanceTest(NamedTuple):
    """Its methods take rows [measurement, value] of real numbers."""

    moments: Tensor
    """[statistic, value]: the mean, the std, and the small and the median nonzero magnitude."""
    whitening: Tensor
    """[linear or asinh, value and then bias, component], for a window of consecutive values."""
    limits: Tensor
    """For the largest z-score, the gain, and the RMS of the linear and the asinh components."""

    @classmethod
    def fit(cls, rows: Tensor, calibration_rows: Tensor, min_margin: float) -> Self:
        """Set each limit at least `min_margin` times beyond all of `calibration_rows`."""
        rows = rows.double()
        std, mean = torch.std_mean(rows, dim=0)
        magnitudes = rows.abs().masked_fill(rows == 0, torch.nan)
        scales, medians = magnitudes.nanquantile(rows.new_tensor(MAGNITUDE_QUANTILES), dim=0)
        # A value that is always zero has no scale of its own.
        scales = scales.where(~scales.isnan(), scales.nanmedian().nan_to_num(1))
        rounding = ROUNDING_FRACTION * mean.abs().maximum(scales)
        moments = torch.stack([mean, std.hypot(rounding), scales, medians])
        size = max(1, min(MAX_WHITENED_VALUES, len(rows) // ROWS_PER_WHITENED_VALUE))
        whitening = [_fit_whitening(view) for view in _compute_views(rows, scales, size)]
        test = cls(moments, torch.stack(whitening), limits=torch.empty(0))
        distances = test.compute_distances(calibration_rows).clamp_min(1)
        maxima = distances.amax(dim=0)
        # Under a heavy tail, the next extreme may be far beyond the last.
        margins = (maxima / distances.quantile(0.9, dim=0)).sqrt().clamp_min(min_margin)
        return test._replace(limits=maxima * margins)

    def compute_z_scores(self, rows: Tensor) -> Tensor:
        """Return the magnitude of each standardized value, or 0 if it is missing."""
        mean, std = self.moments[:2]
        return ((rows - mean) / std).abs().nan_to_num(0)

    def compute_gains(self, rows: Tensor) -> Tensor:
        """Return each row's magnitude over the usual one. Unlike an RMS, it ignores outliers."""
        return (rows.abs() / self.moments[3]).nanmedian(dim=1).values.nan_to_num(0)

    def compute_distances(self, rows: Tensor) -> Tensor:
        """Return [measurement, distance], in the order of `limits`."""
        roughness = self._compute_components(rows).square().mean(dim=2).sqrt().nan_to_num(0)
        max_z_scores = self.compute_z_scores(rows).amax(dim=1)
        return torch.stack([max_z_scores, self.compute_gains(rows), *roughness], dim=1)

    def find_outliers(self, rows: Tensor) -> Tensor:
        return (self.compute_distances(rows) > self.limits).any(dim=1)

    def explain_single_value(self, row: Tensor) -> str | None:
        """Name a value that is beyond its limit, unless the others are far off or noisy too."""
        z_scores = self.compute_z_scores(row)
        index = int(z_scores.argmax())
        is_constant = self.moments[1] < 2 * ROUNDING_FRACTION * self.moments[2]
        is_beyond = z_scores > self.limits[0]
        if not is_beyond[index] or (is_beyond & ~is_constant).sum() > max(1, len(row) // 4):
            return None
        subject = f"value {index + 1} of {len(row)}"
        if is_constant[index]:
            return f"{subject} was constant in training, and differs from that constant"
        # Fit this value to the others, and see whether their roughness remains.
        shifted = row + self.moments[1] * (torch.arange(len(row)) == index)
        components, shifted_components = self._compute_components(torch.stack([row, shifted]))[0]
        direction = F.normalize(shifted_components - components, dim=0)
        remainder = components - (components @ direction) * direction
        if remainder.square().mean().sqrt() > self.limits[2]:
            return None
        return (
            f"{subject} is {z_scores[index]:.2g} standard deviations from its mean in training "
            "(check its unit and its position)"
        )

    def _compute_components(self, rows: Tensor) -> Tensor:
        """Return [linear or asinh, measurement, component]."""
        views = _compute_views(rows.double(), self.moments[2], self.whitening.shape[1] - 1)
        return views @ self.whitening[:, :-1] + self.whitening[:, -1:]


def _compute_views(rows: Tensor, scales: Tensor, size: int) -> Tensor:
    """Return the `size` central values, as they are and through an asinh."""
    start = max(0, rows.shape[1] - size) // 2
    window = slice(start, start + size)
    return torch.stack([rows[:, window], (rows[:, window] / scales[window]).asinh()])


def _fit_whitening(rows: Tensor) -> Tensor:
    """Return the map onto the weaker half of the whitened components, followed by its bias."""
    std, mean = torch.std_mean(rows, dim=0)
    # A constant is left to the z-scores, and is sorted behind all other components.
    weights = (1 / std).where(std > ROUNDING_FRACTION * mean.abs(), 0)
    standardized = (rows - mean) * weights
    rounding_variances = (ROUNDING_FRACTION * mean * weights) ** 2 + MIN_COMPONENT_STD**2
    rounding_variances[weights == 0] = len(mean)
    covariance = standardized.T @ standardized / len(rows) + rounding_variances.diag()
    variances, basis = torch.linalg.eigh(covariance)
    matrix = (weights[:, None] * basis * variances.rsqrt())[:, : (len(mean) + 1) // 2]
    return torch.cat([matrix, -(mean @ matrix)[None]])
