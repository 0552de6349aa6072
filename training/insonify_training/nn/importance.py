"""Adaptive importance sampling of one unnormalized density (Cappe et al., 2008)."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from insonify_training.nn.mixture import Mixture, pick_indices
from insonify_training.nn.records import map_tensors

MAX_ROUNDS = 6
BLOCK_SIZE = 2048
"""The number of proposals in a round of adaptation, and in one call of the density."""
TARGET_EFFICIENCY = 0.4
MIN_FIT_EFFICIENCY = 0.1
EM_ITERATIONS = 2
DEFENSIVE_FRACTION = 0.1
"""The weight that the initial mixture keeps in the proposal, so that no mode is lost."""
PROPOSAL_TAIL = 0.3
POOL_FACTOR = 3
"""A pool's effective size, in multiples of the number of samples that are drawn from it."""
MAX_PROPOSALS_PER_SAMPLE = 48


class ImportanceSampler:
    """Refits a mixture to weighted proposals until it is close to the density.

    Args:
        initial: A batch of one mixture that covers the density.
        compute_log_density: Maps [1, point, coordinate] to [1, point].
        generator: The source of the adaptation's randomness.
    """

    def __init__(
        self,
        initial: Mixture,
        compute_log_density: Callable[[Tensor], Tensor],
        generator: torch.Generator,
    ) -> None:
        self.compute_log_density = compute_log_density
        self.proposal = adapted = initial
        for round_index in range(MAX_ROUNDS):
            points, log_weights = self._propose(BLOCK_SIZE, generator)
            self.efficiency = float(compute_effective_size(log_weights)) / BLOCK_SIZE
            if self.efficiency > TARGET_EFFICIENCY or round_index == MAX_ROUNDS - 1:
                break
            log_weights = temper_weights(log_weights, MIN_FIT_EFFICIENCY * BLOCK_SIZE)
            for _ in range(EM_ITERATIONS):
                adapted = _refit_mixture(adapted, points, log_weights)
            self.proposal = _combine_mixtures(adapted, initial, DEFENSIVE_FRACTION)

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Return [count, coordinate], resampled systematically, so that few points repeat."""
        pool_size = count * min(POOL_FACTOR / self.efficiency, MAX_PROPOSALS_PER_SAMPLE)
        block_count = math.ceil(pool_size / BLOCK_SIZE)
        block_size = max(BLOCK_SIZE // 4, math.ceil(pool_size / block_count))
        blocks = [self._propose(block_size, generator) for _ in range(block_count)]
        points, log_weights = map(torch.cat, zip(*blocks, strict=True))
        device = points.device
        offset = torch.rand(1, generator=generator, device=device)
        quantiles = (torch.randperm(count, generator=generator, device=device) + offset) / count
        # Degenerate weights would collapse the samples to a few points.
        log_weights = temper_weights(log_weights, count / 4)
        return points[pick_indices(log_weights[None], quantiles[None])[0]]

    def _propose(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        means = self.proposal.means
        noise = torch.randn(1, count, 1 + means.shape[2], generator=generator, device=means.device)
        points = self.proposal.sample(noise)
        log_weights = self.compute_log_density(points) - self.proposal.compute_log_density(points)
        return points[0], log_weights[0].nan_to_num(-1e30, -1e30, -1e30)


def compute_effective_size(log_weights: Tensor) -> Tensor:
    """Return Kish's effective sample size along the last axis."""
    return 1 / log_weights.softmax(dim=-1).square().sum(dim=-1)


def temper_weights(log_weights: Tensor, min_size: float) -> Tensor:
    """Lower the weights' exponent from 1 until their effective size reaches `min_size`."""
    candidates = 0.8 ** torch.arange(40, device=log_weights.device)[:, None] * log_weights
    return candidates[(compute_effective_size(candidates[:-1]) < min_size).sum()]


def _refit_mixture(mixture: Mixture, points: Tensor, log_weights: Tensor) -> Mixture:
    """Take one step of weighted EM. Each component counts as a few points of its own law."""
    assert mixture.shears is not None
    size = points.shape[1]
    responsibilities = mixture.whiten(points[None]).log_densities[0].softmax(dim=0)
    weights = responsibilities * log_weights.softmax(dim=0) * compute_effective_size(log_weights)
    weights, points = weights.double(), points.double()
    prior_count = size + 2
    counts = weights.sum(dim=1, keepdim=True) + prior_count
    means = (weights @ points + prior_count * mixture.means[0]) / counts
    deviations = points - means[:, None]
    factors = torch.linalg.solve_triangular(
        mixture.shears[0].double(), mixture.log_scales[0].double().exp().diag_embed(), upper=False
    )
    scatter = (weights[..., None] * deviations).mT @ deviations + prior_count * factors @ factors.mT
    scatter.diagonal(dim1=1, dim2=2).mul_(1 + 1e-9)
    factors = torch.linalg.cholesky_ex(scatter / counts[..., None])[0]
    scales = factors.diagonal(dim1=1, dim2=2)
    shears = torch.linalg.solve_triangular(factors, scales.diag_embed(), upper=False, left=False)
    fitted = Mixture(
        log_weights=(weights.sum(dim=1) + 1).log().log_softmax(dim=0),
        means=means,
        log_scales=scales.log(),
        tails=torch.full_like(means, PROPOSAL_TAIL),
        shears=shears,
    )
    return map_tensors(lambda tensor: tensor[None].float(), fitted)


def _combine_mixtures(first: Mixture, second: Mixture, second_fraction: float) -> Mixture:
    return map_tensors(
        lambda *tensors: torch.cat(tensors, dim=1),
        replace(first, log_weights=first.log_weights + math.log1p(-second_fraction)),
        replace(second, log_weights=second.log_weights + math.log(second_fraction)),
    )
