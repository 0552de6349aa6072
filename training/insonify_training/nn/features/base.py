"""The interface between a feature extractor and the dense and grid encoders."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from insonify_sims.problem import Description


@dataclass(frozen=True)
class Features:
    """A batch of measurements as values of order one."""

    vector: Tensor
    """[batch, vector_size]."""
    conditioning: Tensor
    """[batch, conditioning_size]: global properties, such as the noise level, and then the
    covariates. The vector ends with them."""
    linear_estimate: Tensor
    """Of the centered x, [batch, *spatial, part]."""
    patches: Tensor | None = None
    """Features on the grid of x, [batch, *patch grid, patch_channels]."""


class FeatureExtractor(nn.Module, ABC):
    description: Description
    vector_size: int
    conditioning_size: int
    part_count: int
    """Of the linear estimate: the channels of a head's state."""
    patch_channels = 0

    @abstractmethod
    def fit(self, x_centered: Tensor, y_stored: Tensor) -> Tensor:
        """Fit buffers to training rows, and return the errors of the linear estimate.

        `x_centered` is [row, *spatial, part]. `y_stored` is free of any declared noise.
        """

    @abstractmethod
    def forward(self, y: Tensor, covariates: Tensor | None = None) -> Features:
        """Extract the features of a batch, in which missing values are NaN."""

    def append_covariates(self, conditioning: Tensor, covariates: Tensor | None) -> Tensor:
        if covariates is None:
            covariates = conditioning.new_zeros(len(conditioning), self.description.covariates.size)
        return torch.cat([conditioning, covariates], dim=1)
