"""The encoder for a sensor array.

To limit overfitting, training shifts each example cyclically by a few points. Sampling divides the
samples among several shifts and the mirror image.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from insonify_sims.problem import Description
from insonify_training.data.augmentation import permute_columns
from insonify_training.data.batches import Batch
from insonify_training.data.noise import broadcast_per_example
from insonify_training.modalities.sensor_array.features import BeamformingFeatures
from insonify_training.nn.interfaces import Condition, Encoder, EncoderOutput, Head
from insonify_training.nn.layers import build_zero_linear, normalize_rms
from insonify_training.nn.patching import PATCH_SIZE, patchify, unpatchify
from insonify_training.nn.unet import UNet

SAMPLING_SHIFTS = ((0, 0), (1, 1), (-1, 1), (0, -1), (1, 0), (-1, -1), (2, 1), (1, 2))


@dataclass(frozen=True)
class ArrayCondition(Condition):
    shifts: Tensor
    """[batch, axis], in points of the beamformer's grid."""
    is_mirrored: Tensor


class BeamformingEncoder(Encoder[Head[Any, Any], ArrayCondition]):
    def __init__(self, description: Description, head: Head[Any, Any], width: int) -> None:
        super().__init__()
        assert description.array
        self.mirror = description.symmetries[0] if description.symmetries else None
        self.features = BeamformingFeatures(description.array, description.x)
        self.grid = self.features.beamformer.grid
        self.points_per_patch = self.features.beamformer.points_per_patch
        input_channels = self.features.channel_count * self.points_per_patch**2
        self.stem = nn.Linear(input_channels, width, bias=False)
        self.position_projection = nn.Linear(2, width)
        self.unet = UNet(width, (1, 3, 2), self.features.image_count)
        self.output = build_zero_linear(width, head.estimate_channels)
        self.context = nn.Linear(width, width)

    def fit(self, x: Tensor, y_clean: Tensor, head: Head[Any, Any]) -> None:
        self.features.fit(y_clean)

    def forward(
        self, y: Tensor, head: Head[Any, Any], covariates: Tensor | None = None
    ) -> ArrayCondition:
        return self._encode(y, torch.zeros(len(y), 2, dtype=torch.long, device=y.device), head)

    def encode_training_batch(
        self, batch: Batch, head: Head[Any, Any]
    ) -> tuple[ArrayCondition, Tensor]:
        shifts = (4 * batch.uniform).long() - 1
        states = self.shift_states(head.normalize(batch.x), shifts)
        return self._encode(batch.y, shifts, head), states

    def encode_augmented(
        self, y: Tensor, count: int, head: Head[Any, Any], covariates: Tensor | None = None
    ) -> ArrayCondition:
        shifts = torch.tensor(SAMPLING_SHIFTS[:count], device=y.device)
        is_mirrored = torch.arange(count, device=y.device) % 2 == 1
        copies = y.repeat_interleave(count, dim=0)
        if self.mirror:
            column_order = torch.tensor(self.mirror.y_columns, device=y.device)
            copies = permute_columns(copies, is_mirrored, column_order)
        condition = self._encode(copies, shifts, head)
        return ArrayCondition(condition.estimate, condition.context, shifts, is_mirrored)

    def invert_augmentation(
        self, state: Tensor, condition: ArrayCondition, head: Head[Any, Any]
    ) -> Tensor:
        x = head.denormalize(self.shift_states(state, -condition.shifts))
        if not self.mirror:
            return x
        return torch.where(
            broadcast_per_example(condition.is_mirrored, x), x.flip(1 + self.mirror.x_axis), x
        )

    def shift_states(self, states: Tensor, shifts: Tensor) -> Tensor:
        pixels = unpatchify(states)
        pixel_shifts = shifts * (PATCH_SIZE // self.points_per_patch)
        order = _compute_rolled_indices(pixels.shape[1:3], pixel_shifts)
        return patchify(pixels.flatten(1).gather(1, order.flatten(1)).view(pixels.shape))

    def _encode(self, y: Tensor, shifts: Tensor, head: Head[Any, Any]) -> ArrayCondition:
        row_count, column_count = self.grid
        indices = _compute_rolled_indices(self.grid, shifts)
        indices = patchify(indices[..., None], (self.points_per_patch,) * 2)
        features = self.features(y, indices.permute(3, 1, 2, 0).flatten(0, 2))
        echoes = self.stem(features.values.view(self.stem.in_features, -1).T)
        corners = indices[..., 0]
        echoes = echoes.view(*corners.shape[1:], len(y), -1).movedim(2, 0)
        rows = corners // column_count / row_count
        columns = corners % column_count / column_count
        hidden = self.position_projection(4 * torch.stack([rows, columns], dim=-1) - 2) + echoes
        hidden = self.unet(hidden, 3 * features.missing_fractions)
        estimate = head.build_estimate(EncoderOutput(self.output(hidden)))
        is_mirrored = shifts.new_zeros(len(y), dtype=torch.bool)
        return ArrayCondition(estimate, self.context(normalize_rms(hidden)), shifts, is_mirrored)


def _compute_rolled_indices(shape: tuple[int, ...], shifts: Tensor) -> Tensor:
    """For each shift, return the flat index from which each point of the grid takes its value."""
    rows, columns = (
        (torch.arange(size, device=shifts.device) - shift[:, None]) % size
        for size, shift in zip(shape, shifts.T, strict=True)
    )
    return rows[:, :, None] * shape[1] + columns[:, None]
