"""Sample declared measurement noise on the device, with the tensor helpers that this needs."""

import math
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from insonify_sims.problem import GaussianNoise, Noise, PhaseNoise, RelativeNoise


def map_to_log_uniform[T: (float, Tensor)](uniform: T, low: float, high: float) -> T:
    """Map uniform values in [0, 1] to log-uniform values in [low, high]."""
    return low * (high / low) ** uniform


def broadcast_per_example(values: Tensor, like: Tensor) -> Tensor:
    """Reshape `values` [batch] so that they broadcast against `like` [batch, ...]."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def compute_row_rms(rows: Tensor) -> Tensor:
    """Return the RMS [batch, 1] of `rows` [batch, length], ignoring NaN. It is never zero."""
    return rows.square().nanmean(dim=1, keepdim=True).sqrt().clamp_min(1e-20)


def flatten_to_real(y: Tensor) -> Tensor:
    """Return a batch as rows of real numbers. Both parts of a missing complex value are NaN."""
    if y.is_complex():
        y = torch.view_as_real(y).masked_fill(y.isnan()[..., None], torch.nan)
    return y.flatten(1)


def wrap_phase(phase: Tensor) -> Tensor:
    """Reduce `phase`, in radians, to [-pi, pi]."""
    return phase.sub((phase / math.tau).round_(), alpha=math.tau)


def add_noise(y_clean: Tensor, noise: Noise | None, generator: torch.Generator | None) -> Tensor:
    """Return a noisy copy of the batch `y_clean`, with an independent level for each example.

    If `noise` is None, the stored y already includes its noise, and is returned as it is.
    """
    if noise is None:
        return y_clean
    uniform = torch.rand(len(y_clean), generator=generator, device=y_clean.device)
    match noise:
        case PhaseNoise():
            levels = map_to_log_uniform(uniform, *noise.levels)
            return _add_phase_noise(y_clean, noise, levels, generator)
        case RelativeNoise():
            levels = map_to_log_uniform(uniform, *noise.levels)
            return _add_relative_noise(y_clean, levels, generator)
        case GaussianNoise():
            stds = map_to_log_uniform(uniform, *noise.std_range)
            return add_gaussian_noise(y_clean, noise, stds, generator)
    raise TypeError(f"Cannot sample noise of type {type(noise).__name__}.")


def _add_phase_noise(
    y_clean: Tensor, noise: PhaseNoise, levels: Tensor, generator: torch.Generator | None
) -> Tensor:
    row_snr = _compute_row_snr(noise, y_clean.shape[1], y_clean.device)
    snr = row_snr / broadcast_per_example(levels, y_clean)
    in_phase, quadrature = y_clean.new_empty(2, *y_clean.shape).normal_(generator=generator)
    return wrap_phase(quadrature.atan2_(in_phase.add_(snr)).add_(y_clean))


@lru_cache(maxsize=8)
def _compute_row_snr(noise: PhaseNoise, row_count: int, device: torch.device) -> Tensor:
    snr = noise.compute_row_snr(row_count)
    return torch.tensor(snr, dtype=torch.float32, device=device)[:, None]


def _add_relative_noise(
    y_clean: Tensor, levels: Tensor, generator: torch.Generator | None
) -> Tensor:
    stds = levels[:, None] * compute_row_rms(y_clean)
    return y_clean.addcmul(torch.empty_like(y_clean).normal_(generator=generator), stds)


def add_gaussian_noise(
    y_clean: Tensor, noise: GaussianNoise, stds: Tensor, generator: torch.Generator | None
) -> Tensor:
    """Add `noise` to the batch `y_clean`, with the standard deviations `stds` [batch]."""
    is_complex = y_clean.is_complex()
    shape = (2 if is_complex else 1, *y_clean.shape)
    components = _sample_unit_noise(shape, noise, generator, y_clean.device)
    unit_noise = torch.complex(*components) if is_complex else components[0]
    return y_clean.addcmul(unit_noise, broadcast_per_example(stds, y_clean))


def _sample_unit_noise(
    shape: tuple[int, ...],
    noise: GaussianNoise,
    generator: torch.Generator | None,
    device: torch.device,
) -> Tensor:
    """Sample `noise` at level 1. `shape` is [real or imaginary part, example, *y.shape]."""
    batch_shape = shape[:2]
    y_shape = shape[2:]
    coloring = _build_coloring_filter(noise, y_shape, device)
    values = torch.empty(*batch_shape, *coloring.padded_shape, device=device)
    if noise.cut is None:
        values.normal_(generator=generator)
    else:
        # The inverse CDF truncates exactly, with no rejection loop.
        mass = min(math.erf(noise.cut / math.sqrt(2)), 1 - 1e-7)
        values.uniform_(-mass, mass, generator=generator).erfinv_().mul_(math.sqrt(2))
    if coloring.frequency_response is not None:
        fft_shape = coloring.padded_shape[-coloring.frequency_response.ndim :]
        spectrum = torch.fft.rfftn(values, fft_shape) * coloring.frequency_response
        values = torch.fft.irfftn(spectrum, fft_shape)[:, :, *map(slice, y_shape)]
    if coloring.factor is not None:
        values = (values.flatten(2) @ coloring.factor.T).view(shape)
    if coloring.profile is not None:
        values = values * coloring.profile
    if noise.offset:
        shifts = torch.randn(batch_shape, generator=generator, device=device)
        values = values + noise.offset * shifts[..., *[None] * len(y_shape)]
    return values


class _ColoringFilter(NamedTuple):
    """The tensors that transform white noise into a `GaussianNoise`. Unused stages are None."""

    padded_shape: list[int]
    """The shape of the white noise for one example."""
    frequency_response: Tensor | None
    factor: Tensor | None
    profile: Tensor | None


@lru_cache(maxsize=8)
def _build_coloring_filter(
    noise: GaussianNoise, y_shape: tuple[int, ...], device: torch.device
) -> _ColoringFilter:
    padded_shape = list(y_shape)
    frequency_response = factor = profile = None
    if noise.kernel:
        from scipy.fft import next_fast_len

        kernel = torch.tensor(noise.kernel, dtype=torch.float32, device=device)
        # Padding keeps the circular convolution from correlating opposite edges.
        for axis in range(-kernel.ndim, 0):
            padded_shape[axis] = next_fast_len(y_shape[axis] + kernel.shape[axis] - 1, real=True)
        frequency_response = torch.fft.rfftn(kernel, padded_shape[-kernel.ndim :])
    if noise.factor:
        factor = torch.tensor(noise.factor, dtype=torch.float32, device=device)
    if noise.profiles:
        outer_product = reduce(np.multiply.outer, map(np.array, noise.profiles))
        profile = torch.tensor(outer_product, dtype=torch.float32, device=device)
        profile = profile[..., *[None] * (len(y_shape) - profile.ndim)]
    return _ColoringFilter(padded_shape, frequency_response, factor, profile)
