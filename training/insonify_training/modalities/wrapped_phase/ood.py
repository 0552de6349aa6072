"""The detector for a wrapped phase. It tests the noise, and the size and skew of the gradients."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from insonify_training.data.batches import DatasetSplit
from insonify_training.data.masking import mask_randomly
from insonify_training.data.noise import add_noise
from insonify_training.modalities.wrapped_phase.gradients import (
    CHUNK_SIZE,
    compute_gradients,
    compute_mean_slope,
    estimate_gain,
    sum_pool,
)
from insonify_training.ood.base import OODDetector, OODStatistics
from insonify_training.ood.conformal import build_reference

CALIBRATION_ROWS = 2048
EXAMPLE_COUNT = 4
CHECKED_SAMPLES = 8
POOLING_SIZES = (4, 16)
"""In cells."""
OUTLIER_MARGIN = math.log(1.5)
"""By which a statistic may exceed all those of calibration."""
WRONG_CONTRAST = "what shows in it has another contrast, such as softer where stiffer was expected"
EXPLANATIONS = (
    "it is too noisy for its mean slope",
    "its noise is smoothed or absent (pass the scan as it was measured)",
    "its slope varies too much over short distances",
    "its slope varies too much over long distances",
    "its slope is too even, so hardly anything shows in it",
    WRONG_CONTRAST,
    WRONG_CONTRAST,
)
"""One for each statistic."""
NOISE_STATISTICS = 2
TOLERATED_SMOOTHNESS = 4.0
MAX_EMPTY_FRACTION = 0.25
"""Of the image, in large regions of missing values."""


@dataclass(frozen=True)
class PhaseDetector(OODDetector):
    block_size: ClassVar[int] = CHUNK_SIZE

    mean_slope: Tensor
    background: Tensor
    max_topology: Tensor
    """The maxima of `_measure_topology` in training."""

    @classmethod
    @torch.no_grad()
    def fit(
        cls, training: DatasetSplit, validation: DatasetSplit, generator: torch.Generator
    ) -> Self:
        description = training.description

        def draw_measurements(split: DatasetSplit, count: int) -> Iterator[Tensor]:
            for rows in split.cycle_rows(count).split(CHUNK_SIZE):
                yield add_noise(split.augment(rows, generator).y, description.noise, generator)

        mean_slope = compute_mean_slope(torch.cat([*draw_measurements(training, 64)])).cpu()
        examples = torch.cat([*draw_measurements(validation, EXAMPLE_COUNT)]).cpu()
        x = training.augment(training.rows[:256], generator).x.cpu()
        background = x[:64].median()
        max_topology = _measure_topology(x, background).amax(dim=0)
        detector = cls(description, torch.empty(0), examples, mean_slope, background, max_topology)
        complete, masked = [], []
        for y in draw_measurements(training, CALIBRATION_ROWS):
            complete.append(detector._compute_values(y.cpu()))
            y_masked = mask_randomly(y, description, generator, complete_fraction=0)
            masked.append(detector._compute_values(y_masked.cpu()))
        references = [build_reference(torch.cat(blocks)) for blocks in (complete, masked)]
        return replace(detector, references=torch.stack(references))

    def compute_statistics(self, y: Tensor) -> OODStatistics:
        values = self._compute_values(y)
        return OODStatistics(values, self._compute_excess(values, y).amax(dim=1) > OUTLIER_MARGIN)

    @torch.inference_mode()
    def explain_outlier(self, y: Tensor) -> str:
        if y.shape == y.mT.shape and not self.compute_statistics(y.mT[None]).is_outlier:
            return "its rows and columns are swapped (depth must run down the rows)"
        return self.explain_low_score(y)

    @torch.inference_mode()
    def explain_low_score(self, y: Tensor) -> str:
        excess = self._compute_excess(self._compute_values(y[None]), y[None])[0]
        # Noise makes the slope vary too, so it takes precedence.
        if excess[:NOISE_STATISTICS].max() > 0:
            excess = excess[:NOISE_STATISTICS]
        return EXPLANATIONS[int(excess.argmax())]

    @torch.inference_mode()
    def check_samples(self, y: Tensor, samples: Tensor) -> str:
        topology = _measure_topology(samples[:CHECKED_SAMPLES], self.background)
        body_count, touches_edge = topology.median(dim=0).values.tolist()
        max_body_count, may_touch_edge = self.max_topology.tolist()
        if touches_edge > may_touch_edge or body_count > max_body_count:
            finding = f"{body_count} separate bodies"
            if touches_edge:
                finding = "something at the window's edge"
            return (
                f"its samples show {finding}, as no training row did. An uneven background, or a "
                "layer that was not masked, can make such things up"
            )
        empty_fraction = float((sum_pool((~y.isnan()).float(), 8) == 0).float().mean())
        if empty_fraction > MAX_EMPTY_FRACTION:
            return (
                f"{empty_fraction:.0%} of its window has no signal, so its error bars may be too "
                "narrow"
            )
        return ""

    def _compute_excess(self, values: Tensor, y: Tensor) -> Tensor:
        complete_maxima, masked_maxima = self.references[:, :-1, -1]
        has_missing = y.isnan().flatten(1).any(dim=1, keepdim=True)
        return values - complete_maxima.maximum(masked_maxima).where(has_missing, complete_maxima)

    def _compute_values(self, y: Tensor) -> Tensor:
        """Return [measurement, statistic]. All but the skewness are logarithms."""
        gradients = compute_gradients(y)
        differences = torch.stack([gradients.vertical, gradients.horizontal], dim=1)
        cell_mask = gradients.counts.sign()[:, None]
        gain = estimate_gain(gradients.slope, self.mean_slope, self.description.relative)
        powers = [gradients.cell_variance]
        for size in POOLING_SIZES:
            side = min(size, min(cell_mask.shape[2:]) // 4)
            weights = sum_pool(cell_mask, side)
            weights = weights / weights.sum(dim=(1, 2, 3), keepdim=True)
            pooled = sum_pool(differences, side)
            powers.append((pooled.square() * weights).sum(dim=(1, 2, 3)))
        noise, fine, coarse = (torch.stack(powers).clamp_min(1e-20).sqrt() / gain.abs()).log()
        skewness = (pooled[:, :1] ** 3 * weights).sum(dim=(1, 2, 3)) * gain.sign()
        skewness /= powers[-1].clamp_min(1e-20) ** 1.5
        smoothness = gradients.smoothness.clamp_min(TOLERATED_SMOOTHNESS).log()
        return torch.stack([noise, smoothness, fine, coarse, -coarse, skewness, -skewness], dim=1)


def _measure_topology(x: Tensor, background: Tensor) -> Tensor:
    """Return each image's number of connected bodies, and whether any touches the edge."""
    from scipy.ndimage import label

    masks = x != background
    body_counts = torch.tensor([label(mask.numpy())[1] for mask in masks])
    edges = torch.cat([masks[:, [0, -1]].flatten(1), masks[:, :, [0, -1]].flatten(1)], dim=1)
    return torch.stack([body_counts, edges.any(dim=1).long()], dim=1)
