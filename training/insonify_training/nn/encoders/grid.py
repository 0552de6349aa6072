"""The encoder for a line, an image or a volume."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from insonify_sims.problem import Quantity
from insonify_training.nn.embeddings import build_coordinates
from insonify_training.nn.features.base import FeatureExtractor
from insonify_training.nn.interfaces import Condition, Encoder, EncoderOutput, Head
from insonify_training.nn.layers import ResidualBlock, build_zero_linear, normalize_rms
from insonify_training.nn.patching import (
    broadcast_over_space,
    count_patches,
    get_patch_shape,
    get_spatial_shape,
    patchify,
    unpatchify,
)
from insonify_training.nn.unet import UNet


class GridEncoder(Encoder[Head[Any, Any], Condition]):
    """A U-Net on patches that corrects the extractor's linear estimate."""

    def __init__(
        self,
        x: Quantity,
        extractor: FeatureExtractor,
        head: Head[Any, Any],
        width: int,
        depths: Sequence[int],
    ) -> None:
        super().__init__()
        self.extractor = extractor
        self.shape = get_spatial_shape(x)
        self.patch = get_patch_shape(x)
        patch_pixels = math.prod(self.patch)
        self.code_network = nn.Sequential(
            nn.Linear(extractor.vector_size, 2 * width), ResidualBlock(2 * width)
        )
        self.code_projection = build_zero_linear(2 * width, width)
        coordinates = build_coordinates(count_patches(self.shape, self.patch))
        self.position_embedding = nn.Parameter(
            0.3 * coordinates @ torch.randn(len(self.shape), width)
        )
        input_channels = patch_pixels * extractor.part_count + extractor.patch_channels
        self.stem = nn.Linear(input_channels, width)
        self.unet = UNet(width, depths, 2 * width + extractor.conditioning_size, len(x.grid))
        self.output = build_zero_linear(width, patch_pixels * head.estimate_channels)
        self.context = nn.Linear(width, width)

    def fit(self, x: Tensor, y_clean: Tensor, head: Head[Any, Any]) -> Tensor:
        states = head.normalize(x)
        return self.extractor.fit(states - states.mean(dim=0), y_clean)

    def forward(
        self, y: Tensor, head: Head[Any, Any], covariates: Tensor | None = None
    ) -> Condition:
        features = self.extractor(y, covariates)
        inputs = patchify(features.linear_estimate, self.patch)
        if features.patches is not None:
            inputs = torch.cat([inputs, features.patches], dim=-1)
        code = self.code_network(features.vector)
        hidden = self.stem(inputs) + self.position_embedding
        hidden = hidden + broadcast_over_space(self.code_projection(code), hidden)
        hidden = self.unet(hidden, torch.cat([code, features.conditioning], dim=1))
        return self.build_condition(hidden, features.linear_estimate, head, covariates)

    def build_condition(
        self,
        hidden: Tensor,
        linear_estimate: Tensor,
        head: Head[Any, Any],
        covariates: Tensor | None,
    ) -> Condition:
        values = unpatchify(self.output(hidden), self.patch, self.shape)
        estimate = head.build_estimate(
            EncoderOutput(values, linear_estimate, covariates=covariates)
        )
        return Condition(estimate, self.context(normalize_rms(hidden)))
