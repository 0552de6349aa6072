"""Adapts a regression that was fitted to single measurements to a mean of repeats."""

import torch
from torch import Tensor, nn


class RepeatFilter(nn.Module):
    """With signal and noise covariances S and N, maps features w to w (S + N/n)^-1 (S + N).

    A regression's weights (S + N)^-1 C then act as those for the mean of n repeats. One basis
    diagonalizes S and N, so that any n costs two matrix products.
    """

    analysis: Tensor
    synthesis: Tensor
    noise_fractions: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("analysis", torch.zeros(size, size))
        self.register_buffer("synthesis", torch.zeros(size, size))
        self.register_buffer("noise_fractions", torch.zeros(size))

    def fit(self, covariance: Tensor, noise_covariance: Tensor) -> None:
        """Take S + N and N of the leading features. The others are always zero."""
        count = len(covariance)
        factor = torch.linalg.cholesky(covariance)
        inverse = torch.linalg.inv(factor)
        fractions, rotation = torch.linalg.eigh(inverse @ noise_covariance @ inverse.T)
        self.analysis[:count, :count] = inverse.T @ rotation
        self.synthesis[:count, :count] = rotation.T @ factor.T
        self.noise_fractions[:count] = fractions.clamp(0, 1)

    def forward(self, features: Tensor, repeat_counts: Tensor) -> Tensor:
        removed = self.noise_fractions * (1 - 1 / repeat_counts[:, None])
        return features + (features @ self.analysis * removed / (1 - removed)) @ self.synthesis
