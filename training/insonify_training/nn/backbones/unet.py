"""The backbone for fields: a U-Net on patches."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from insonify_training.nn.embeddings import SIGMA_EMBEDDING_SIZE, embed_sigma
from insonify_training.nn.interfaces import Backbone, Condition, Head, Prediction
from insonify_training.nn.layers import build_zero_linear
from insonify_training.nn.patching import patchify, unpatchify
from insonify_training.nn.precision import use_mixed_precision
from insonify_training.nn.unet import UNet


class UNetBackbone(Backbone[Condition]):
    """Adds the observation to the context, which is [batch, *patch grid, width].

    Args:
        head: Gives the channel counts.
        width: Channels of the context.
        depths: As for `UNet`.
        dim: Number of spatial dimensions.
        patch: Shape of a patch. Empty if a state is in patches already.
        is_local: As for `UNet`.
        bf16_on_cpu: Use bf16 on a CPU that has it.
    """

    def __init__(
        self,
        head: Head[Any, Any],
        width: int,
        depths: Sequence[int],
        dim: int = 2,
        patch: tuple[int, ...] = (),
        is_local: bool = False,
        bf16_on_cpu: bool = False,
    ) -> None:
        super().__init__()
        self.patch = patch
        self.bf16_on_cpu = bf16_on_cpu
        self.input = nn.Linear(math.prod(patch) * head.observation_channels, width)
        self.unet = UNet(width, depths, SIGMA_EMBEDDING_SIZE, dim, is_local)
        self.output = build_zero_linear(width, math.prod(patch) * head.correction_channels)

    def forward(
        self, state: Tensor, sigma: Tensor, condition: Condition, head: Head[Any, Any]
    ) -> Prediction[Any]:
        observation = head.observe(state, sigma, condition.estimate)
        features = observation.features
        if self.patch:
            features = patchify(features, self.patch)
        with use_mixed_precision(state.device, self.bf16_on_cpu):
            hidden = condition.context + self.input(features)
            correction = self.output(self.unet(hidden, embed_sigma(sigma)))
        if self.patch:
            correction = unpatchify(correction, self.patch, state.shape[1:-1])
        return Prediction(observation, correction)
