"""Gradients of a wrapped phase and their noise, from complex products that cancel its offset."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from insonify_training.data.noise import wrap_phase

CELL_SIZE = 2
"""Pixels along each side of the cells that are averaged first, so that noise adds no wraps."""
NOISE_BLOCK_SIZE = 8
"""Cells along each side of a block. The noise is estimated over 3 x 3 blocks."""
MIN_VARIANCE = 1e-8
MAX_WHITE_RATIO = 1.25
"""The largest factor by which white noise appears stronger in cells of twice the size."""
CHUNK_SIZE = 4
"""Measurements at a time, which then stay in a CPU's cache."""


class PhaseGradients(NamedTuple):
    """Images are [measurement, cell row, cell column]."""

    slope: Tensor
    """[measurement, axis]: the mean, in rad per pixel."""
    vertical: Tensor
    """The difference to the next cell, minus its mean. Missing cells are interpolated."""
    horizontal: Tensor
    counts: Tensor
    """Of measured pixels."""
    variance: Tensor
    """Of one pixel's noise."""
    smoothness: Tensor
    """For each measurement: 1 if its noise is white, and up to 13 if it is smooth or absent."""

    @property
    def cell_variance(self) -> Tensor:
        """The geometric mean over the measured cells, for each measurement."""
        log_variance = (self.variance / self.counts.clamp_min(1)).log()
        return _compute_weighted_mean(log_variance, self.counts.sign()).exp()


def compute_gradients(phase: Tensor) -> PhaseGradients:
    measured_mask = (phase * 0 + 1).nan_to_num_(0)
    values = phase.nan_to_num(0)
    cos = sum_pool(values.cos().mul_(measured_mask), CELL_SIZE)
    sin = sum_pool(values.sin().mul_(measured_mask), CELL_SIZE)
    phasors = torch.complex(cos, sin)
    counts = sum_pool(measured_mask, CELL_SIZE)
    mean_angles = [products.sum(dim=(1, 2)).angle() for products in _multiply_neighbors(phasors)]
    slope = torch.stack(mean_angles, dim=1) / CELL_SIZE

    # The plane is subtracted at the centroid of each cell's measured pixels.
    plane = torch.zeros_like(counts)
    for axis in (1, 2):
        positions = torch.arange(phase.shape[axis], dtype=phase.dtype, device=phase.device)
        positions = positions.view(-1, *[1] * (2 - axis))
        plane.addcmul_(
            sum_pool(measured_mask * positions, CELL_SIZE), slope[:, axis - 1, None, None]
        )
    plane /= counts.clamp_min(1)
    detrended = _fill_empty_cells(phasors * torch.complex(plane.cos(), -plane.sin()), counts)
    vertical, horizontal = map(_compute_angle, _multiply_neighbors(detrended))

    variance = _estimate_variance(vertical, counts)
    # Smoothed noise appears weak between adjacent cells, so it is also estimated on larger cells.
    coarse_vertical = _compute_angle(_multiply_neighbors(sum_pool(detrended, 2))[0])
    coarse_variance = _estimate_variance(coarse_vertical, sum_pool(counts, 2))
    ratios = F.interpolate(coarse_variance, variance.shape[2:]) / variance
    smoothness = (ratios.flatten(1).median(dim=1).values / MAX_WHITE_RATIO).clamp_min(1)
    variance = variance * smoothness.view(-1, 1, 1, 1)

    cell_mask = counts.sign()
    vertical_mask = cell_mask[:, 1:] * cell_mask[:, :-1]
    horizontal_mask = cell_mask[:, :, 1:] * cell_mask[:, :, :-1]
    vertical_mean = _compute_weighted_mean(vertical, vertical_mask)
    horizontal_mean = _compute_weighted_mean(horizontal, horizontal_mask)
    return PhaseGradients(
        slope=slope + torch.stack([vertical_mean, horizontal_mean], dim=1) / CELL_SIZE,
        vertical=F.pad(vertical - vertical_mean[:, None, None] * vertical_mask, (0, 0, 0, 1)),
        horizontal=F.pad(horizontal - horizontal_mean[:, None, None] * horizontal_mask, (0, 1)),
        counts=counts,
        variance=F.interpolate(variance, counts.shape[1:], mode="bilinear")[:, 0],
        smoothness=smoothness,
    )


def remove_phase_offset(phase: Tensor, normalize_sign: bool) -> Tensor:
    """Shift the phase so that its plane is zero at the first pixel, and optionally make it rise."""
    slope = compute_gradients(phase).slope[..., None, None]
    rows, columns = (torch.arange(size, device=phase.device) for size in phase.shape[1:])
    detrended = phase - slope[:, 0] * rows[:, None] - slope[:, 1] * columns
    sin = detrended.sin().nansum(dim=(1, 2), keepdim=True)
    cos = detrended.cos().nansum(dim=(1, 2), keepdim=True)
    sign = slope.sum(dim=1).sign() if normalize_sign else 1
    return wrap_phase((phase - torch.atan2(sin, cos)) * sign)


def compute_mean_slope(phases: Tensor) -> Tensor:
    """Average the slopes of many images, which may come with either sign."""
    slopes = torch.cat([compute_gradients(chunk).slope for chunk in phases.split(CHUNK_SIZE)])
    steepest = slopes[slopes.norm(dim=1).argmax()]
    return (slopes * (slopes @ steepest).sign()[:, None]).mean(dim=0)


def estimate_gain(slopes: Tensor, mean_slope: Tensor, is_relative: bool) -> Tensor:
    """Return each slope over the mean slope, with its sign, or 1 if the problem is not relative."""
    if not is_relative:
        return torch.ones_like(slopes[:, 0])
    ratio = slopes @ mean_slope / mean_slope.square().sum()
    return ratio.abs().clamp_min(1e-3).copysign(ratio)


def sum_pool(images: Tensor, side: int) -> Tensor:
    """Sum over squares in the last two axes."""
    if images.shape[-1] % side or images.shape[-2] % side:
        images = F.pad(images, (0, -images.shape[-1] % side, 0, -images.shape[-2] % side))
    rows = sum((images[..., start::side, :] for start in range(1, side)), images[..., ::side, :])
    return sum((rows[..., start::side] for start in range(1, side)), rows[..., ::side])


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum(dim=(1, 2)) / weights.sum(dim=(1, 2)).clamp_min(1)


def _compute_angle(phasors: Tensor) -> Tensor:
    """Several times as fast as `Tensor.angle` on a CPU."""
    return phasors.imag.contiguous().atan2_(phasors.real.contiguous())


def _multiply_neighbors(phasors: Tensor) -> tuple[Tensor, Tensor]:
    """Multiply each phasor by the conjugate of its predecessor, vertically and horizontally."""
    conjugates = phasors.conj_physical()
    return phasors[:, 1:] * conjugates[:, :-1], phasors[:, :, 1:] * conjugates[:, :, :-1]


def _fill_empty_cells(phasors: Tensor, counts: Tensor) -> Tensor:
    """Give each empty cell the phase of the smallest neighborhood that has one."""
    if max(counts.shape[1:]) == 1 or counts.amin() > 0:
        return phasors
    coarse = _fill_empty_cells(sum_pool(phasors, 2), sum_pool(counts, 2))
    parts = torch.view_as_real(coarse.sgn()).movedim(-1, 1)
    parts = F.interpolate(parts, scale_factor=2, mode="bilinear").movedim(1, -1).contiguous()
    upsampled = torch.view_as_complex(parts)[:, *map(slice, counts.shape[1:])]
    return phasors.where(counts > 0, upsampled)


def _estimate_variance(vertical: Tensor, counts: Tensor) -> Tensor:
    """Estimate it in each block from mixed differences, which nearly cancel a smooth phase."""
    cell_variances = 1 / counts
    pair_variances = cell_variances[:, 1:] + cell_variances[:, :-1]
    weights = (1 / (pair_variances[:, :, 1:] + pair_variances[:, :, :-1])).nan_to_num_(0)
    terms = torch.stack([vertical.diff(dim=2).square() * weights, weights.sign()], dim=1)
    sums = sum_pool(terms, NOISE_BLOCK_SIZE)
    # Blocks with few cells are shrunk toward the mean of the image.
    sums = F.avg_pool2d(sums, 3, 1, 1) + 0.01 * sums.mean(dim=(2, 3), keepdim=True) + 1e-12
    return (sums[:, :1] / sums[:, 1:]).clamp_min(MIN_VARIANCE)
