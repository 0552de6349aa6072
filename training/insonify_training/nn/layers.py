"""Layers on channels-last tensors, [batch, *spatial, channel]."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def build_zero_linear(input_size: int, output_size: int) -> nn.Linear:
    layer = nn.Linear(input_size, output_size)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def build_gain_network(input_size: int, output_size: int, hidden_size: int = 64) -> nn.Sequential:
    """Build a small network that modulates channels, and whose output starts at zero."""
    return nn.Sequential(
        nn.Linear(input_size, hidden_size), nn.SiLU(), build_zero_linear(hidden_size, output_size)
    )


def build_convolution(width: int, dim: int) -> nn.Module:
    """Build a convolution over `dim` dimensions. A line is stored as an image of one row."""
    if dim == 1:
        return nn.Conv2d(width, width, (1, 5), padding=(0, 2))
    return {2: nn.Conv2d, 3: nn.Conv3d}[dim](width, width, 3, padding=1)


def normalize_rms(hidden: Tensor) -> Tensor:
    return F.rms_norm(hidden, hidden.shape[-1:])


class ResidualBlock(nn.Module):
    """A residual block that convolves over `dim` dimensions, or is pointwise if `dim` is 0."""

    def __init__(self, width: int, dim: int = 0) -> None:
        super().__init__()
        self.dim = dim
        self.mixer = build_convolution(width, dim) if dim else nn.Linear(width, width)
        self.projection = nn.Linear(width, width)

    def forward(self, hidden: Tensor, gain: Tensor | None = None) -> Tensor:
        mixed = self.mixer(hidden.movedim(-1, 1)).movedim(1, -1) if self.dim else self.mixer(hidden)
        if gain is not None:
            mixed = mixed * gain
        return hidden + self.projection(F.silu(mixed))


class GatedBlock(nn.Module):
    """A pointwise residual block with a SwiGLU unit, whose products fit sharp functions sooner."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.expansion = nn.Linear(width, 2 * width)
        self.projection = nn.Linear(width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, values = self.expansion(normalize_rms(hidden)).chunk(2, dim=-1)
        return hidden + self.projection(F.silu(gate) * values)


def build_blur_matrix(size: int, std: float = 1.0, device: torch.device | None = None) -> Tensor:
    """Build a Gaussian filter along `size` pixels, whose rows sum to one."""
    positions = torch.arange(size, device=device) / max(std, 1e-3)
    return (-(positions[:, None] - positions).square() / 2).clamp_min(-30).softmax(dim=1)
