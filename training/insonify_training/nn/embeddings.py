"""Embeddings of noise levels and of positions."""

from collections.abc import Sequence

import torch
from torch import Tensor

SIGMA_FREQUENCY_COUNT = 4
SIGMA_EMBEDDING_SIZE = 2 * SIGMA_FREQUENCY_COUNT + 1


def embed_sigma(sigma: Tensor) -> Tensor:
    """Return log sigma and its Fourier features, [len(sigma), SIGMA_EMBEDDING_SIZE]."""
    log_sigma = sigma.reshape(-1, 1).log()
    angles = 0.7 * log_sigma * torch.arange(1, SIGMA_FREQUENCY_COUNT + 1, device=sigma.device)
    return torch.cat([log_sigma, angles.sin(), angles.cos()], dim=-1)


def build_coordinates(shape: Sequence[int]) -> Tensor:
    """Return a grid's coordinates in [-1, 1], indexed [*shape, axis]."""
    axes = (torch.linspace(-1, 1, size) for size in shape)
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)
