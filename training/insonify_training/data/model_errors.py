"""Draw a description's model errors on the device."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from insonify_sims.problem import Description, ModelError, Pattern, Quantity
from insonify_training.data.noise import broadcast_per_example, map_to_log_uniform, wrap_phase

PADDING_IN_LENGTHS = 3.5
"""It keeps a circular convolution from correlating opposite edges."""


def apply_model_errors(
    y: Tensor,
    description: Description,
    generator: torch.Generator | None,
    is_physical: bool = False,
) -> Tensor:
    """Return the batch `y`, in physical or network units, with new errors for each example."""
    if not description.model_errors:
        return y
    quantity = description.y
    dtype = y.dtype
    needs_conversion = quantity.offsets and not is_physical
    if needs_conversion:
        offsets, scales = _get_unit_conversion(quantity, y.device)
        y = y * scales + offsets
    signal = y
    for error, pattern in zip(description.model_errors, description.error_patterns, strict=True):
        field = _draw_error(error, pattern, y, generator)
        if error.kind == "gain":
            y = y * field.exp()
        elif error.kind == "phase":
            y = wrap_phase(y + field) if quantity.wrapped else y * (1j * field).exp()
        else:
            y = y + (field * _compute_rms(signal, description) if error.relative else field)
    return ((y - offsets) / scales).to(dtype) if needs_conversion else y


def _draw_error(
    error: ModelError, pattern: Pattern, y: Tensor, generator: torch.Generator | None
) -> Tensor:
    """Return a field that broadcasts against `y`. Both parts of a complex offset share a size."""
    sizes = torch.rand(len(y), generator=generator, device=y.device)
    part_count = 2 if error.kind == "offset" and y.is_complex() else 1
    shape = [
        size if is_independent else _get_padded_size(size, length) if length else 1
        for size, is_independent, length, _ in zip(y.shape[1:], *pattern, strict=True)
    ]
    field = torch.randn(part_count, len(y), *shape, generator=generator, device=y.device)
    for axis, (size, _, length, is_linear) in enumerate(
        zip(y.shape[1:], *pattern, strict=True), -len(shape)
    ):
        trailing_axes = [None] * (-1 - axis)
        if length:
            response = _compute_smoothing_response(size, length, y.device)[:, *trailing_axes]
            spectrum = torch.fft.rfft(field, dim=axis) * response
            field = torch.fft.irfft(spectrum, field.shape[axis], axis).narrow(axis, 0, size)
        if is_linear:
            field = field * torch.linspace(-1, 1, size, device=y.device)[:, *trailing_axes]
    field = torch.complex(*field) if part_count == 2 else field[0]
    return field * broadcast_per_example(map_to_log_uniform(sizes, *error.sizes), field)


def _get_padded_size(size: int, length: float) -> int:
    return 8 * math.ceil((size + PADDING_IN_LENGTHS * length) / 8)


@lru_cache(maxsize=64)
def _compute_smoothing_response(size: int, length: float, device: torch.device) -> Tensor:
    """Return the filter that gives white noise a Gaussian correlation, at unit variance."""
    padded_size = _get_padded_size(size, length)
    lags = torch.arange(padded_size, dtype=torch.float64)
    correlation = sum((-(((lags - shift) / length) ** 2) / 2).exp() for shift in (0, padded_size))
    return torch.fft.rfft(correlation).real.clamp_min(0).sqrt().to(device, torch.float32)


def _compute_rms(y: Tensor, description: Description) -> Tensor:
    """Return each channel's RMS, about its mean if y's offset is arbitrary."""
    grid_axes = tuple(range(-len(description.y.grid), 0))
    if not grid_axes:
        return y.abs()
    if description.relative:
        y = y - y.mean(dim=grid_axes, keepdim=True)
    return y.abs().square().mean(dim=grid_axes, keepdim=True).sqrt()


@lru_cache(maxsize=4)
def _get_unit_conversion(y: Quantity, device: torch.device) -> tuple[Tensor, Tensor]:
    offsets, scales = (
        torch.tensor(values, dtype=torch.float64, device=device).view(-1, *[1] * (len(y.shape) - 1))
        for values in (y.offsets, y.scales or (1.0,))
    )
    return offsets, scales
