"""The head for a real image whose initial estimate has independent Gaussian pixels."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from insonify_training.nn.interfaces import EncoderOutput, Head, Observation, Prediction
from insonify_training.nn.patching import PatchLayout
from insonify_training.nn.records import TensorRecord

MIN_STD = 0.2
"""Without it, one overconfident estimate would give the correction a very large target."""


@dataclass(frozen=True)
class GaussianEstimate(TensorRecord):
    mean: Tensor
    std: Tensor

    def compute_crps(self, truth: Tensor) -> Tensor:
        """Return the mean CRPS. In a log-likelihood, constant pixels would dominate."""
        z = (truth - self.mean) / (self.std * math.sqrt(2))
        density_term = math.sqrt(2 / math.pi) * (-z.square()).exp() - 1 / math.sqrt(math.pi)
        return ((truth - self.mean) * z.erf() + self.std * density_term).mean()


@dataclass(frozen=True)
class GaussianObservation(Observation):
    """The summary is the updated mean."""

    std: Tensor


class DiagonalGaussianHead(Head[GaussianEstimate, GaussianObservation]):
    """With the estimate N(m, s^2) and k = s^2 / (s^2 + sigma^2):

    denoised = m + k (state - m) + sqrt(k) sigma correction
    """

    mean: Tensor
    std: Tensor

    def __init__(self, layout: PatchLayout) -> None:
        super().__init__()
        self.layout = layout
        self.estimate_channels = 2 * layout.channel_count
        self.observation_channels = 2 * layout.channel_count
        self.correction_channels = layout.channel_count
        self.register_buffer("mean", torch.zeros(layout.image_shape))
        self.register_buffer("std", torch.ones(()))

    def fit(self, x: Tensor) -> None:
        self.mean.copy_(x.mean(dim=0))
        self.std.copy_((x - self.mean).std())

    def normalize(self, x: Tensor) -> Tensor:
        return self.layout.pack((x - self.mean) / self.std)

    def denormalize(self, state: Tensor) -> Tensor:
        return self.mean + self.std * self.layout.unpack(state)

    def build_estimate(self, output: EncoderOutput) -> GaussianEstimate:
        mean, raw_std = output.values.chunk(2, dim=-1)
        return GaussianEstimate(mean, F.softplus(raw_std) / output.sharpness + 1e-3)

    def compute_mean(self, estimate: GaussianEstimate) -> Tensor:
        return estimate.mean

    def compute_estimate_loss(self, estimate: GaussianEstimate, target: Tensor) -> Tensor:
        return estimate.compute_crps(target)

    def observe(
        self, state: Tensor, sigma: Tensor, estimate: GaussianEstimate
    ) -> GaussianObservation:
        std = (estimate.std**2 + MIN_STD**2).sqrt()
        scale = (std**2 + sigma**2).rsqrt()
        innovation = (state - estimate.mean) * scale
        mean = estimate.mean + std**2 * scale * innovation
        return GaussianObservation(innovation, mean, std * sigma * scale)

    def denoise(self, prediction: Prediction[GaussianObservation]) -> Tensor:
        observation = prediction.observation
        return observation.summary + observation.std * prediction.correction.float()

    def compute_denoising_loss(
        self, prediction: Prediction[GaussianObservation], target: Tensor
    ) -> Tensor:
        weights = prediction.observation.std.detach() ** -2
        return (weights * (self.denoise(prediction) - target).square()).mean()
