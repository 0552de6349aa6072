"""NCSNv2 (Song and Ermon, 2020), with the measurement stacked on x as more channels."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from insonify_sims.problem import Description, GaussianNoise, require
from insonify_training.data.batches import Batch
from insonify_training.data.masking import fill_missing_with_zeros
from insonify_training.data.noise import broadcast_per_example
from insonify_training.nn.precision import use_mixed_precision
from insonify_training.nn.records import TensorRecord
from insonify_training.nn.score_network import NetworkTraits, ScoreNetwork


def build_conv3x3(
    in_channels: int, out_channels: int, dilation: int = 1, bias: bool = True
) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, padding=dilation, dilation=dilation, bias=bias)


class InstanceNormPlus(nn.Module):
    """Instance normalization that restores the relative means of the channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mean_gain = nn.Parameter(1 + 0.02 * torch.randn(channels, 1, 1))
        self.gain = nn.Parameter(1 + 0.02 * torch.randn(channels, 1, 1))
        self.shift = nn.Parameter(torch.zeros(channels, 1, 1))

    def forward(self, hidden: Tensor) -> Tensor:
        variances, means = torch.var_mean(hidden.float(), dim=(2, 3), correction=0, keepdim=True)
        variance_of_means, mean_of_means = torch.var_mean(means, dim=1, keepdim=True)
        standardized_means = (means - mean_of_means) * (variance_of_means + 1e-5).rsqrt()
        scale = self.gain * (variances + 1e-5).rsqrt()
        offset = self.gain * self.mean_gain * standardized_means + self.shift - scale * means
        return torch.addcmul(offset, hidden, scale)


class ResidualBlock(nn.Module):
    def __init__(
        self, in_channels: int, out_channels: int, dilation: int = 1, is_first: bool = False
    ) -> None:
        """The first block of a stage either halves the resolution or dilates."""
        super().__init__()
        self.body = nn.Sequential(
            InstanceNormPlus(in_channels),
            nn.ELU(),
            build_conv3x3(in_channels, in_channels, dilation),
            InstanceNormPlus(in_channels),
            nn.ELU(),
            build_conv3x3(in_channels, out_channels, dilation),
        )
        self.shortcut: nn.Module = nn.Identity()
        self.pool: nn.Module = nn.Identity()
        if is_first and dilation == 1:
            self.shortcut = nn.Conv2d(in_channels, out_channels, 1)
            self.pool = nn.AvgPool2d(2, ceil_mode=True)
        elif is_first:
            self.shortcut = build_conv3x3(in_channels, out_channels, dilation)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.pool(self.shortcut(hidden) + self.body(hidden))


class ResidualUnits(nn.Module):
    def __init__(self, channels: int, count: int) -> None:
        super().__init__()
        self.units = nn.ModuleList(
            nn.Sequential(
                nn.ELU(),
                build_conv3x3(channels, channels, bias=False),
                nn.ELU(),
                build_conv3x3(channels, channels, bias=False),
            )
            for _ in range(count)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        for unit in self.units:
            hidden = hidden + unit(hidden)
        return hidden


class RefineBlock(nn.Module):
    """Adapts each input, fuses them at the first one's resolution, then pools in a chain."""

    def __init__(self, in_channels: list[int], out_channels: int, final_units: int = 1) -> None:
        super().__init__()
        self.adapt = nn.ModuleList(ResidualUnits(channels, 2) for channels in in_channels)
        self.fuse = nn.ModuleList(
            build_conv3x3(channels, out_channels) if len(in_channels) > 1 else nn.Identity()
            for channels in in_channels
        )
        self.chain = nn.ModuleList(
            build_conv3x3(out_channels, out_channels, bias=False) for _ in range(2)
        )
        self.output_units = ResidualUnits(out_channels, final_units)

    def forward(self, *features: Tensor) -> Tensor:
        hidden, *coarser = (
            fuse(adapt(feature))
            for feature, adapt, fuse in zip(features, self.adapt, self.fuse, strict=True)
        )
        for feature in coarser:
            hidden = hidden + F.interpolate(
                feature, hidden.shape[2:], mode="bilinear", align_corners=True
            )
        hidden = pooled = F.elu(hidden)
        for conv in self.chain:
            pooled = conv(F.max_pool2d(pooled, 5, stride=1, padding=2))
            hidden = hidden + pooled
        return self.output_units(hidden)


@dataclass(frozen=True)
class StackedMeasurement(TensorRecord):
    channels: Tensor
    """y on the grid of x, [batch, channel, row, column]."""


class NCSNv2(ScoreNetwork[StackedMeasurement]):
    """x and y are scaled to [0, 1] by their ranges, and the output over sigma is the score.

    `preprocess` removes from y what carries no information, such as a phase's offset.
    """

    x_range: Tensor
    y_range: Tensor

    def __init__(
        self, description: Description, width: int, preprocess: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__(description, NetworkTraits(floats_per_pixel=2 * width))
        x = description.x
        require(x.is_image, f"network=ncsnv2 needs x to be one real image, got {x}.")
        row_count = description.table_shape[0]
        column_count = description.y.shape[-1]
        side_count = description.table_shape[1] // column_count
        require(
            row_count <= x.shape[0] and column_count <= x.shape[1],
            f"network=ncsnv2 stacks y on the grid of x, and {row_count} x {column_count} values "
            f"do not fit in {x.shape[0]} x {x.shape[1]}: use network=fast.",
        )
        self.y_shape = (row_count, side_count, column_count)
        self.preprocess = preprocess
        part_count = 1 + description.y.is_complex + (description.missing > 0)
        self.register_buffer("x_range", torch.tensor([0.0, 1.0]))
        self.register_buffer("y_range", torch.tensor([0.0, 1.0]))
        wide = 2 * width
        self.stem = build_conv3x3(1 + part_count * side_count, width)
        self.stages = nn.ModuleList(
            nn.Sequential(
                ResidualBlock(in_channels, out_channels, dilation, is_first=index > 0),
                ResidualBlock(out_channels, out_channels, dilation),
            )
            for index, (in_channels, out_channels, dilation) in enumerate(
                [(width, width, 1), (width, wide, 1), (wide, wide, 2), (wide, wide, 4)]
            )
        )
        self.refinements = nn.ModuleList(
            [
                RefineBlock([wide], wide),
                RefineBlock([wide, wide], wide),
                RefineBlock([wide, wide], width),
                RefineBlock([width, width], width, final_units=3),
            ]
        )
        self.head = nn.Sequential(InstanceNormPlus(width), nn.ELU(), build_conv3x3(width, 1))

    def fit_normalization(self, x: Tensor, y_clean: Tensor) -> None:
        noise = self.description.noise
        margin = 0.0
        if isinstance(noise, GaussianNoise):
            margin = (noise.cut or 3.0) * noise.std_range[1]
        self.x_range.copy_(torch.stack([x.min(), x.max()]))
        low, high = _split_parts(y_clean).aminmax()
        self.y_range.copy_(torch.stack([low - margin, high + margin]))

    def normalize(self, x: Tensor) -> Tensor:
        return (x - self.x_range[0]) / self.x_range.diff()

    def encode(self, y: Tensor, covariates: Tensor | None = None) -> StackedMeasurement:
        """Each side's real and imaginary part is a channel. A single frequency fills all rows."""
        values, is_measured = fill_missing_with_zeros(self.preprocess(y).view(-1, *self.y_shape))
        parts = (_split_parts(values) - self.y_range[0]) / self.y_range.diff()
        if self.description.missing:
            parts = torch.cat([parts, is_measured[..., None]], dim=-1)
        channels = parts.permute(0, 2, 4, 1, 3).flatten(1, 2)
        return StackedMeasurement(F.interpolate(channels, self.description.x.shape))

    def compute_initial_mean(self, condition: StackedMeasurement) -> Tensor:
        return torch.full_like(condition.channels[:, 0], 0.5)

    def denoise(self, state: Tensor, sigma: Tensor, condition: StackedMeasurement) -> Tensor:
        scaled_score = self._compute_scaled_score(state, condition)
        return state + broadcast_per_example(sigma, state) * scaled_score

    def decode_samples(self, state: Tensor, sigma: Tensor, condition: StackedMeasurement) -> Tensor:
        return self.x_range[0] + self.denoise(state, sigma, condition) * self.x_range.diff()

    def forward(self, batch: Batch) -> Tensor:
        """Thesis Eq. 4.29 per pixel: |sigma * score + noise|^2."""
        sigma = broadcast_per_example(batch.sigma, batch.noise)
        noisy = self.normalize(batch.x) + sigma * batch.noise
        return F.mse_loss(self._compute_scaled_score(noisy, self.encode(batch.y)), -batch.noise)

    def _compute_scaled_score(self, state: Tensor, condition: StackedMeasurement) -> Tensor:
        channels = torch.cat([state[:, None], condition.channels], dim=1)
        channels = channels.contiguous(memory_format=torch.channels_last)
        with use_mixed_precision(state.device):
            hidden = self.stem(2 * channels - 1)
            skips = []
            for stage in self.stages:
                hidden = stage(hidden)
                skips.append(hidden)
            hidden = self.refinements[0](skips.pop())
            for refinement in list(self.refinements)[1:]:
                hidden = refinement(skips.pop(), hidden)
            return self.head(hidden)[:, 0].float()


def _split_parts(y: Tensor) -> Tensor:
    return torch.view_as_real(y) if y.is_complex() else y[..., None]
