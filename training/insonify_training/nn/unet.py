"""A small U-Net for lines, images and volumes. Tensors are [batch, *spatial, channel]."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from insonify_training.nn.layers import ResidualBlock, build_gain_network, build_zero_linear
from insonify_training.nn.patching import (
    broadcast_over_space,
    get_spatial_axes,
    patchify,
    unpatchify,
)

GLOBAL_FEATURE_COUNT = 64
POOLING_SHAPES = {1: (1, 4), 2: (2, 2), 3: (2, 2, 2)}


class UNet(nn.Module):
    """Levels below the first have twice its width.

    Args:
        width: Channels of the input and the output.
        depths: Blocks in each level on the way down, at the bottom, and on the way up.
        conditioning_size: Size of the vector that sets the gains of the blocks' channels.
        dim: Number of spatial dimensions.
        is_local: Omit the global mean at the bottom, so that a crop gives the same result.
    """

    def __init__(
        self,
        width: int,
        depths: Sequence[int],
        conditioning_size: int,
        dim: int = 2,
        is_local: bool = False,
    ) -> None:
        super().__init__()
        self.pooling_shape = POOLING_SHAPES[dim]
        self.is_local = is_local
        pooled_count = math.prod(self.pooling_shape)
        upper_widths = [2 * width if level else width for level in range(len(depths) // 2)]
        stage_widths = [*upper_widths, 2 * width, *upper_widths[::-1]]
        self.stages = nn.ModuleList()
        self.block_widths: list[int] = []
        for channels, depth in zip(stage_widths, depths, strict=True):
            self.stages.append(nn.ModuleList(ResidualBlock(channels, dim) for _ in range(depth)))
            self.block_widths += [channels] * depth
        self.downsamplers = nn.ModuleList(
            nn.Linear(pooled_count * channels, 2 * width) for channels in upper_widths
        )
        self.upsamplers = nn.ModuleList(
            nn.Linear(2 * width, pooled_count * channels) for channels in upper_widths[::-1]
        )
        if not is_local:
            self.global_input = nn.Sequential(nn.Linear(2 * width, GLOBAL_FEATURE_COUNT), nn.SiLU())
            self.global_projection = build_zero_linear(GLOBAL_FEATURE_COUNT, 2 * width)
        self.gains = build_gain_network(conditioning_size, sum(self.block_widths))

    def forward(self, hidden: Tensor, conditioning: Tensor) -> Tensor:
        """`conditioning` is [batch or 1, conditioning_size]."""
        all_gains = broadcast_over_space(1 + self.gains(conditioning), hidden)
        gains = iter(all_gains.split(self.block_widths, dim=-1))
        stages: Iterator[Any] = iter(self.stages)
        skips = []
        for downsampler in self.downsamplers:
            for block in next(stages):
                hidden = block(hidden, next(gains))
            skips.append(hidden)
            hidden = downsampler(patchify(hidden, self.pooling_shape))
        bottom = next(stages)
        for block in bottom:
            if block is bottom[-1] and not self.is_local:
                pooled = self.global_input(hidden).mean(dim=get_spatial_axes(hidden), keepdim=True)
                hidden = hidden + self.global_projection(pooled)
            hidden = block(hidden, next(gains))
        for upsampler, skip in zip(self.upsamplers, skips[::-1], strict=True):
            hidden = skip + unpatchify(upsampler(hidden), self.pooling_shape, skip.shape[1:-1])
            for block in next(stages):
                hidden = block(hidden, next(gains))
        return hidden
