"""The encoder for a prior of few parameters: it compresses y to a code, and decodes an image."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from insonify_sims.problem import Description
from insonify_training.nn.embeddings import build_coordinates
from insonify_training.nn.features.matched_filter import MatchedFilterBank
from insonify_training.nn.interfaces import Condition, Encoder, EncoderOutput, Head
from insonify_training.nn.layers import ResidualBlock, build_zero_linear
from insonify_training.nn.patching import count_patches


@dataclass(frozen=True)
class LatentCondition(Condition):
    code: Tensor
    """[batch, 1, 1, width + 1]. The last entry is the logarithm of the posterior's sharpness."""


class CodeNetwork(nn.Module):
    """Maps y to the latent code."""

    def __init__(self, description: Description, width: int) -> None:
        super().__init__()
        self.filter_bank = MatchedFilterBank(description)
        self.layers = nn.Sequential(
            nn.Linear(self.filter_bank.feature_count + 1 + description.covariates.size, 4 * width),
            ResidualBlock(4 * width),
            ResidualBlock(4 * width),
            nn.Linear(4 * width, width + 1),
        )
        # Initially the posterior's width is nearly proportional to the noise's std.
        self.noise_exponent = nn.Parameter(torch.tensor(0.4))

    def forward(self, y: Tensor, covariates: Tensor) -> Tensor:
        features, log_noise_variance = self.filter_bank(y)
        code = self.layers(torch.cat([features, log_noise_variance, covariates], dim=1))
        log_sharpness = 0.3 * code[:, -1:] - self.noise_exponent * log_noise_variance
        return torch.cat([code[:, :-1], log_sharpness], dim=1)[:, None, None]


class SpatialDecoder(nn.Module):
    """Maps a code to an image in patches, with one small network that all patches share."""

    def __init__(self, image_shape: tuple[int, ...], width: int, output_channels: int) -> None:
        super().__init__()
        # With an embedding that is linear in position, a shift of the code translates the image.
        embedding = 2 * build_coordinates(count_patches(image_shape)) @ torch.randn(2, width)
        self.position_embedding = nn.Parameter(embedding + 0.3 * torch.randn(width))
        self.layers = nn.Sequential(ResidualBlock(width), ResidualBlock(width))
        self.output = build_zero_linear(width, output_channels)

    def forward(self, code: Tensor) -> tuple[EncoderOutput, Tensor]:
        """Return the head's input, and each patch's normalized features."""
        hidden = self.layers(self.position_embedding + code[..., :-1])
        # On a GPU, `rms_norm` takes three times as long for so few channels.
        inverse_rms = (hidden.square().mean(dim=-1, keepdim=True) + torch.finfo().eps).rsqrt()
        features = hidden * inverse_rms
        values = self.output(hidden)
        return EncoderOutput(values, sharpness=code[..., -1:].clamp(-8, 8).exp()), features


class LatentEncoder(Encoder[Head[Any, Any], LatentCondition]):
    def __init__(self, description: Description, head: Head[Any, Any], width: int) -> None:
        super().__init__()
        self.covariate_size = description.covariates.size
        self.code_network = CodeNetwork(description, width)
        self.decoder = SpatialDecoder(description.x.shape, width, head.estimate_channels)
        self.context = nn.Linear(width, width)

    def fit(self, x: Tensor, y_clean: Tensor, head: Head[Any, Any]) -> None:
        self.code_network.filter_bank.fit(y_clean)

    def forward(
        self, y: Tensor, head: Head[Any, Any], covariates: Tensor | None = None
    ) -> LatentCondition:
        if covariates is None:
            covariates = torch.zeros(len(y), self.covariate_size, device=y.device)
        code = self.code_network(y, covariates)
        output, features = self.decoder(code)
        return LatentCondition(head.build_estimate(output), self.context(features), code)
