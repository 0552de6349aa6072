"""The backbone for a prior of few parameters: it updates the latent code, and decodes it again."""

from typing import Any

import torch
from torch import Tensor, nn

from insonify_training.nn.embeddings import SIGMA_EMBEDDING_SIZE, embed_sigma
from insonify_training.nn.encoders.latent import LatentCondition, SpatialDecoder
from insonify_training.nn.interfaces import Backbone, Head, Observation, Prediction
from insonify_training.nn.layers import ResidualBlock, build_gain_network, build_zero_linear
from insonify_training.nn.patching import PATCH_PIXELS, broadcast_over_space
from insonify_training.nn.precision import use_mixed_precision

HIDDEN_SIZE = 64


class GatedPooling(nn.Module):
    """A gated sum of the innovation over all patches."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # Summed over the patches, a bias would dominate the signal.
        self.projection = nn.Linear(PATCH_PIXELS, width, bias=False)

    def forward(self, innovation: Tensor, gate: Tensor) -> Tensor:
        total = (self.projection(innovation) * gate).sum(dim=(1, 2), keepdim=True)
        patch_count = innovation.shape[1] * innovation.shape[2]
        return (total * 3 / patch_count**0.5).asinh()


class LatentUpdater(nn.Module):
    """Moves the code by the pooled innovation."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.pooling = GatedPooling(width)
        self.layers = nn.Sequential(
            nn.Linear(width + SIGMA_EMBEDDING_SIZE + 1, HIDDEN_SIZE),
            ResidualBlock(HIDDEN_SIZE),
            nn.SiLU(),
            build_zero_linear(HIDDEN_SIZE, width + 1),
        )

    def forward(self, code: Tensor, innovation: Tensor, gate: Tensor, embedding: Tensor) -> Tensor:
        pooled = self.pooling(innovation, gate)
        log_sharpness = code[..., -1:]
        inputs = torch.cat([pooled, embedding.expand(len(code), -1, -1, -1), log_sharpness], dim=-1)
        update = self.layers(inputs)
        return code + torch.cat([0.1 * update[..., :-1], update[..., -1:]], dim=-1)


class RefinementBlock(nn.Module):
    """Corrects each patch from its neighbors and from the remaining innovation."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.input = nn.Linear(2 * PATCH_PIXELS, width)
        self.context = nn.Linear(width, width)
        self.gate = nn.Linear(width, width)
        self.pooling = GatedPooling(width)
        self.sigma_gains = build_gain_network(SIGMA_EMBEDDING_SIZE, 2 * width)
        self.innovation_gains = build_gain_network(width, 2 * width)
        self.block = ResidualBlock(width, dim=2)
        self.output = build_zero_linear(width, PATCH_PIXELS)

    def forward(self, observation: Observation, features: Tensor, embedding: Tensor) -> Tensor:
        pooled = self.pooling(observation.innovation, self.gate(features))
        gains = 1 + self.sigma_gains(embedding) + 2 * (self.innovation_gains(pooled) / 2).tanh()
        inner_gain, outer_gain = gains.chunk(2, dim=-1)
        hidden = self.input(observation.features) + self.context(features)
        return self.output(self.block(hidden, inner_gain) * outer_gain)


class LatentBackbone(Backbone[LatentCondition]):
    """Decoding an updated code moves whole edges at once, which keeps them sharp.

    It shares `decoder` with the encoder.
    """

    def __init__(self, decoder: SpatialDecoder, width: int) -> None:
        super().__init__()
        self.decoder = decoder
        self.updater = LatentUpdater(width)
        self.refinement = RefinementBlock(width)

    def forward(
        self, state: Tensor, sigma: Tensor, condition: LatentCondition, head: Head[Any, Any]
    ) -> Prediction[Any]:
        embedding = broadcast_over_space(embed_sigma(sigma), state)
        innovation = head.observe(state, sigma, condition.estimate).innovation
        code = self.updater(condition.code, innovation, condition.context, embedding)
        output, features = self.decoder(code)
        observation = head.observe(state, sigma, head.build_estimate(output))
        # The decoder stays in float32, as bf16 cannot position an edge to a hundredth of a pixel.
        with use_mixed_precision(state.device):
            return Prediction(observation, self.refinement(observation, features, embedding))
