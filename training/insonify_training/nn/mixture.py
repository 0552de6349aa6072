"""Mixtures of correlated, heavy-tailed components, with exact densities and samples.

A component maps a value v to standard normal coordinates z (Johnson's SU in each):

    z = asinh(tail * r) / tail, where r = exp(-log_scale) * (shear @ (v - mean))
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from insonify_training.nn.records import TensorRecord

MAX_COMPONENTS = 16
MIN_SCALE = 1e-4
MAX_LOG_SCALE = 5.0
TAIL_RANGE = (0.01, 2.0)
INITIAL_TAIL_LOGIT = -2.2
COMPONENT_GAIN = 0.3
INDEPENDENT_GAINS = (1.0, 1.0, 0.25, 0.02)
"""Of weights, means, scales and tails. Over many coordinates, the last two would overfit."""
OFFSET_GAIN = 4.0


class Whitening(NamedTuple):
    z: Tensor
    """[batch, component, coordinate, point]."""
    log_densities: Tensor
    """[batch, component, point], with the components' weights."""


@dataclass(frozen=True)
class Mixture(TensorRecord):
    """Fields are [batch, component, ...], and values are [batch, point, coordinate]."""

    log_weights: Tensor
    means: Tensor
    log_scales: Tensor
    tails: Tensor
    shears: Tensor | None
    """Unit lower triangular matrices, or None for independent coordinates."""

    def whiten(self, values: Tensor, mask: Tensor | None = None) -> Whitening:
        """The densities omit the coordinates where `mask` is false."""
        residuals = values.mT[:, None] - self.means[..., None]
        if self.shears is not None and values.shape[1] == 1:
            # Many tiny matrix products are slower than this.
            residuals = (self.shears * residuals.mT).sum(dim=-1, keepdim=True)
        elif self.shears is not None:
            residuals = self.shears @ residuals
        scaled = residuals * (self.tails * (-self.log_scales).exp())[..., None]
        # This form of asinh shares its root with the Jacobian, and is vectorized on a CPU.
        magnitudes = scaled.abs().clamp_max(1e15)
        roots = (1 + magnitudes.square()).sqrt()
        z = (magnitudes + roots).log() / self.tails[..., None]
        terms = z.square() / 2 + roots.log() + (self.log_scales[..., None] + math.log(math.tau) / 2)
        if mask is not None:
            terms = terms * mask[:, None]
        return Whitening(z.copysign(scaled), self.log_weights[..., None] - terms.sum(dim=2))

    def compute_log_density(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return [batch, point]."""
        return self.whiten(values, mask).log_densities.logsumexp(dim=1)

    def transform(self, z: Tensor, components: Tensor) -> Tensor:
        """Map z [batch, point, coordinate] to values, through `components` [batch, point]."""
        index = (torch.arange(len(z), device=z.device)[:, None], components)
        tails = self.tails[index]
        residuals = (tails * z).clamp(-30, 30).sinh() / tails * self.log_scales[index].exp()
        if self.shears is not None:
            residuals = torch.linalg.solve_triangular(
                self.shears[index], residuals[..., None], upper=False, unitriangular=True
            )[..., 0]
        return self.means[index] + residuals

    def sample(self, noise: Tensor) -> Tensor:
        """Map standard normal `noise` [batch, point, 1 + coordinate] to values."""
        components = pick_indices(self.log_weights, torch.special.ndtr(noise[..., 0]))
        return self.transform(noise[..., 1:], components)


def pick_indices(log_weights: Tensor, uniform: Tensor) -> Tensor:
    """Draw from the last axis of `log_weights` [batch, size], for `uniform` [batch, count]."""
    cumulative = log_weights.double().softmax(dim=1).cumsum(dim=1)[:, :-1].contiguous()
    return torch.searchsorted(cumulative, uniform.double().clamp_max(1 - 1e-9), right=True)


class MixtureLayout(nn.Module):
    """Reads a mixture from a network's output. An output of zero is near a standard normal.

    Args:
        size: The number of coordinates.
        max_outputs: It has as many components as fit in so many outputs, and at least one.
        is_correlated: Whether the components have shears.
    """

    initial_means: Tensor
    gains: Tensor

    def __init__(self, size: int, max_outputs: int, is_correlated: bool = True) -> None:
        super().__init__()
        self.size = size
        self.is_correlated = is_correlated
        self.split_sizes = [1, size, size, size, is_correlated * size**2]
        self.component_count = min(max(max_outputs // sum(self.split_sizes), 1), MAX_COMPONENTS)
        self.output_size = (self.component_count + (self.component_count > 1)) * sum(
            self.split_sizes
        )
        # Distinct means break the symmetry between components. They shrink with the scales.
        means = 0.5 * torch.randn(self.component_count, size)
        self.register_buffer("initial_means", means - means.mean(dim=0))
        if not is_correlated:
            gains = torch.tensor(INDEPENDENT_GAINS).repeat_interleave(
                torch.tensor(self.split_sizes[:4])
            )
            self.register_buffer("gains", gains, persistent=False)
            self.offsets = nn.Parameter(torch.zeros(self.component_count, len(gains)))

    def forward(self, output: Tensor) -> Mixture:
        values = output.view(len(output), -1, sum(self.split_sizes))
        if self.component_count > 1:
            # What the components have in common is learned once, from all rows.
            values = values[:, :1].add(values[:, 1:], alpha=COMPONENT_GAIN)
        if not self.is_correlated:
            values = values * self.gains + OFFSET_GAIN * self.offsets
        logits, means, log_scales, tail_logits, entries = values.split(self.split_sizes, dim=-1)
        scales = log_scales.clamp_max(MAX_LOG_SCALE).exp() + MIN_SCALE
        log_scales = scales.log()
        shears = None
        if self.is_correlated:
            # Entries act on scaled coordinates, and so stay of order one at any ratio of scales.
            matrices = entries.unflatten(2, (self.size, self.size))
            identity = torch.eye(self.size, device=output.device)
            ratios = scales[..., None] * scales.reciprocal()[..., None, :]
            shears = identity.addcmul(matrices * torch.ones_like(identity).tril(-1), ratios)
            diagonals = matrices.diagonal(dim1=2, dim2=3)
            log_scales = log_scales - diagonals.clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE)
        return Mixture(
            log_weights=logits[..., 0].log_softmax(dim=1),
            means=means.addcmul(self.initial_means, scales),
            log_scales=log_scales,
            tails=TAIL_RANGE[0] + TAIL_RANGE[1] * (tail_logits + INITIAL_TAIL_LOGIT).sigmoid(),
            shears=shears,
        )
