"""The encoder for a wrapped phase: a local U-Net, with crops in training and shifts in sampling."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from insonify_sims.problem import Description
from insonify_training.data.augmentation import crop_windows
from insonify_training.data.batches import Batch
from insonify_training.modalities.wrapped_phase.features import (
    CHANNEL_COUNT,
    CONDITIONING_SIZE,
    PhaseFeatures,
    pad_features,
)
from insonify_training.modalities.wrapped_phase.gradients import CELL_SIZE
from insonify_training.modalities.wrapped_phase.mixture_head import MixtureHead
from insonify_training.nn.interfaces import Condition, Encoder, EncoderOutput
from insonify_training.nn.layers import build_zero_linear, normalize_rms
from insonify_training.nn.patching import count_patches, unpatchify
from insonify_training.nn.precision import use_mixed_precision
from insonify_training.nn.unet import UNet

CROP_PATCHES = 28
"""Along each side of a crop."""
BOTTOM_STRIDE = 4
"""Patches along each side of a position at the bottom of the U-Nets."""
UNIFORM_CROP_WEIGHT = 0.1
"""Uniformly positioned crops, per crop that is positioned where the linear estimate is large."""
MIN_FOREGROUND_LOGIT = -4.0
"""Below it, a pixel is certainly background."""
BOX_MARGIN = 3
"""In patches."""


class Augmentation(NamedTuple):
    is_mirrored: int
    row_shift: int
    """In cells."""
    column_shift: int


AUGMENTATIONS = [Augmentation(*flags) for flags in product((0, 1), repeat=3)]


@dataclass(frozen=True)
class PhaseCondition(Condition):
    boxes: Tensor
    """[batch, top or bottom or left or right]: the patches to sample."""
    augmentation_indices: Tensor


class PhaseEncoder(Encoder[MixtureHead, Condition]):
    def __init__(
        self, description: Description, head: MixtureHead, width: int, context_width: int
    ) -> None:
        super().__init__()
        self.image_shape = description.x.shape
        patch_counts = count_patches([size + CELL_SIZE for size in self.image_shape])
        self.crop_shape = tuple(min(CROP_PATCHES, count) for count in patch_counts)
        self.features = PhaseFeatures(description)
        self.stem = nn.Linear(CHANNEL_COUNT, width)
        self.unet = UNet(width, (2, 2, 2, 2, 2), CONDITIONING_SIZE, is_local=True)
        self.output = build_zero_linear(width, head.estimate_channels)
        self.context = nn.Linear(width, context_width)

    def fit(self, x: Tensor, y_clean: Tensor, head: MixtureHead) -> None:
        self.features.fit(head.standardize(x), y_clean)

    def forward(
        self, y: Tensor, head: MixtureHead, covariates: Tensor | None = None
    ) -> PhaseCondition:
        condition = self._encode_image(self.features(y), head)
        boxes = _compute_boxes(_find_foreground(condition.estimate))
        indices = y.new_zeros(len(y), dtype=torch.long)
        return PhaseCondition(condition.estimate, condition.context, boxes, indices)

    def encode_training_batch(self, batch: Batch, head: MixtureHead) -> tuple[Condition, Tensor]:
        features = self.features(batch.y)
        rows = torch.arange(len(features), device=features.device)
        corners = self._select_corners(features, batch.uniform)

        def crop(patches: Tensor) -> Tensor:
            windows = crop_windows(patches.movedim(-1, 1), rows, corners, self.crop_shape)
            return windows.movedim(1, -1).contiguous()

        return self._encode_patches(crop(features), head), crop(head.normalize(batch.x))

    def encode_augmented(
        self, y: Tensor, count: int, head: MixtureHead, covariates: Tensor | None = None
    ) -> PhaseCondition:
        """The network's errors differ between augmentations, so their mixture is more accurate."""
        conditions = []
        for is_mirrored, row_shift, column_shift in AUGMENTATIONS[:count]:
            features = self.features(y.flip(2) if is_mirrored else y, (row_shift, column_shift))
            conditions.append(self._encode_image(features, head))
        estimate = torch.cat([condition.estimate for condition in conditions])
        context = torch.cat([condition.context for condition in conditions])
        # The shifts of one image share a box, and so a backbone call.
        groups = _find_foreground(estimate).split(len(AUGMENTATIONS) // 2)
        boxes = _compute_boxes(torch.cat([group.all(dim=0).expand_as(group) for group in groups]))
        return PhaseCondition(estimate, context, boxes, torch.arange(count, device=y.device))

    def invert_augmentation(self, state: Tensor, condition: Condition, head: MixtureHead) -> Tensor:
        assert isinstance(condition, PhaseCondition)
        row_count, column_count = self.image_shape
        indices = condition.augmentation_indices.tolist()
        images = []
        for padded, index in zip(unpatchify(state)[..., 0], indices, strict=True):
            is_mirrored, row_shift, column_shift = AUGMENTATIONS[index]
            image = padded[CELL_SIZE * row_shift :, CELL_SIZE * column_shift :]
            image = image[:row_count, :column_count]
            images.append(image.flip(1) if is_mirrored else image)
        return head.unstandardize(torch.stack(images))

    def _select_corners(self, features: Tensor, uniform: Tensor) -> Tensor:
        """Select crops from y alone: a selection that depended on x would bias the posterior."""
        weights = F.avg_pool2d(features[:, None, ..., 0], 5, 1, 2).flatten(1) ** 4
        weights /= weights.mean(dim=1, keepdim=True).clamp_min(1e-30)
        cumulative = (weights + UNIFORM_CROP_WEIGHT).cumsum(dim=1)
        centers = torch.searchsorted(cumulative, uniform * cumulative[:, -1:])[:, 0]
        row_count, column_count = features.shape[1:3]
        height, width = self.crop_shape
        top = (centers // column_count - height // 2).clamp(0, row_count - height)
        left = (centers % column_count - width // 2).clamp(0, column_count - width)
        return torch.stack([top, left])

    def _encode_image(self, features: Tensor, head: MixtureHead) -> Condition:
        """In training an edge mostly cuts through a body, so the image's own edge is padded."""
        if max(features.shape[1:3]) <= CROP_PATCHES:
            return self._encode_patches(features, head)
        padded = self._encode_patches(pad_features(features, BOTTOM_STRIDE), head)
        rows, columns = (slice(BOTTOM_STRIDE, BOTTOM_STRIDE + size) for size in features.shape[1:3])
        return Condition(padded.estimate[:, :, rows, columns], padded.context[:, rows, columns])

    def _encode_patches(self, features: Tensor, head: MixtureHead) -> Condition:
        with use_mixed_precision(features.device, on_cpu=True):
            hidden = self.unet(self.stem(features), features[:, 0, 0, -CONDITIONING_SIZE:])
            values = self.output(hidden)
            context = self.context(normalize_rms(hidden))
        return Condition(head.build_estimate(EncoderOutput(values)), context)


def _find_foreground(estimate: Tensor) -> Tensor:
    """Mark the patches that may hold more than background."""
    return estimate[:, 0].amax(dim=-1) > MIN_FOREGROUND_LOGIT


def _compute_boxes(mask: Tensor) -> Tensor:
    """Return each mask's bounding box with a margin, or the whole image if the mask is empty."""
    bounds = []
    for profile in (mask.any(dim=2).int(), mask.any(dim=1).int()):
        start = (profile.argmax(dim=1) - BOX_MARGIN).relu()
        stop = profile.shape[1] - (profile.flip(1).argmax(dim=1) - BOX_MARGIN).relu()
        bounds += [start, stop]
    return torch.stack(bounds, dim=1)
