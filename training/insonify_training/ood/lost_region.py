"""Estimate the probability that a measurement comes from the part of the prior where solves fail.

A failed draw has no y. An emulator that is fitted to the solved draws predicts one for every draw,
and a classifier learns from those predictions, with resampled residuals, which draws failed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from insonify_sims.problem import Array, Description
from insonify_training.data.dataset import Dataset
from insonify_training.data.model_errors import apply_model_errors
from insonify_training.data.noise import add_noise

MAX_VALUES = 1024
"""Of a larger y, this many evenly spaced values are used."""
MAX_COMPONENTS = 32
RESIDUAL_VARIANCE = 1e-3
"""Of a standardized value, beyond what the components explain."""
READ_BYTES = 2**27
MIN_SOLVED_ROWS = 64
LINEAR_RANGE = 4.0
"""Values are compressed logarithmically beyond this many robust standard deviations."""
HIDDEN_WIDTH = 64
BATCH_SIZE = 256
STEP_COUNT = 800
VALIDATION_INTERVAL = 40
VALIDATION_STRIDE = 5
"""Every fifth draw is held out."""
LEARNING_RATE = 0.01
EMA_DECAY = 0.97
WARNING_PROBABILITY = 0.1
MIN_REJECTION_PROBABILITY = 0.5
MAX_FALSE_REJECTION_RATE = 0.01
"""Among the measurements of solved draws."""

type Layers = list[Tensor]
"""The weight matrices of a multilayer perceptron. The last row of each is its bias."""


@dataclass(frozen=True)
class LostRegionDetector:
    center: Tensor
    scale: Tensor
    """With `center`, the robust standardization of each value of y that is used."""
    loadings: Tensor
    """[value, component] of a probabilistic PCA."""
    layers: Layers
    """From the components to the log-odds of failure."""
    background_rate: Tensor
    rejection_threshold: Tensor

    @classmethod
    def fit(cls, dataset: Dataset, description: Description) -> Self | None:
        """Fit for a model with this `description`. Return None if the prior lost no region."""
        lost_prior = dataset.lost_prior
        if not lost_prior or not lost_prior.regions or dataset.row_count < MIN_SOLVED_ROWS:
            return None
        generator = torch.Generator().manual_seed(0)
        sample = dataset.read_failure_sample()
        values = _read_measurements(dataset, description, sample.solved_indices, generator)
        center, scale = _compute_robust_moments(values)
        standardized = _standardize_values(values, center, scale)
        loadings = _fit_loadings(standardized)
        components = _compute_components(standardized, loadings)

        features = _expand_features(np.r_[sample.solved_features, sample.failed_features])
        predictions = _emulate_components(features, components, generator)
        solved, failed = predictions.tensor_split([len(components)])
        layers = _fit_classifier(solved, failed, components - solved, generator)
        # The classifier saw both outcomes equally often.
        layers[-1][-1] += math.log(lost_prior.fraction / (1 - lost_prior.fraction))
        thresholds = torch.tensor([lost_prior.background_rate, MIN_REJECTION_PROBABILITY])
        detector = cls(center, scale, loadings, layers, *thresholds)
        # Real measurements set the threshold, so a poor emulator cannot cause many rejections.
        quantile = detector._classify(components).quantile(1 - MAX_FALSE_REJECTION_RATE)
        return replace(detector, rejection_threshold=quantile.clamp_min(MIN_REJECTION_PROBABILITY))

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        layers = [tensors[key] for key in sorted(tensors) if key.startswith("layer")]
        moments = tensors["center"], tensors["scale"], tensors["loadings"]
        return cls(*moments, layers, *tensors["thresholds"])

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the stored form."""
        return {
            "center": self.center,
            "scale": self.scale,
            "loadings": self.loadings.contiguous(),
            "thresholds": torch.stack([self.background_rate, self.rejection_threshold]),
            **{f"layer{index}": layer for index, layer in enumerate(self.layers)},
        }

    def compute_probabilities(self, y: Tensor) -> Tensor:
        """Return the lost fraction of the posterior of each measurement, which may hold NaN."""
        standardized = _standardize_values(_select_values(y), self.center, self.scale)
        return self._classify(_compute_components(standardized, self.loadings))

    def _classify(self, components: Tensor) -> Tensor:
        failure_rates = _apply_layers(self.layers, components)[:, 0].sigmoid()
        return ((failure_rates - self.background_rate) / (1 - self.background_rate)).clamp_min(0)


def _read_measurements(
    dataset: Dataset, description: Description, indices: Array, generator: torch.Generator
) -> Tensor:
    chunk_count = math.ceil(len(indices) * dataset.description.row_bytes / READ_BYTES)
    chunks = []
    for chunk_indices in np.array_split(indices, chunk_count):
        y = description.crop_margin(dataset.read(description.view, chunk_indices).y)
        distorted = apply_model_errors(
            torch.from_numpy(y), description, generator, is_physical=True
        )
        chunks.append(_select_values(add_noise(distorted, description.noise, generator)))
    return torch.cat(chunks)


def _select_values(y: Tensor) -> Tensor:
    values = y.flatten(1)
    count = min(values.shape[1], MAX_VALUES // (1 + y.is_complex()))
    values = values[:, torch.linspace(0, values.shape[1] - 1, count).round().long()]
    return (torch.cat([values.real, values.imag], dim=1) if y.is_complex() else values).double()


def _compute_robust_moments(values: Tensor) -> tuple[Tensor, Tensor]:
    low, center, high = torch.from_numpy(np.quantile(values, [0.16, 0.5, 0.84], axis=0))
    scale = ((high - low) / 2).where(high > low, values.std(dim=0))
    # A constant is standardized to zero, whatever a measurement holds.
    return center, scale.where(values.amax(dim=0) > values.amin(dim=0), torch.inf)


def _standardize_values(values: Tensor, center: Tensor, scale: Tensor) -> Tensor:
    return (LINEAR_RANGE * ((values - center) / scale / LINEAR_RANGE).asinh()).float()


def _fit_loadings(values: Tensor) -> Tensor:
    variances, directions = torch.linalg.eigh(values.T.double() @ values.double() / len(values))
    return (directions * variances.clamp_min(0).sqrt())[:, -MAX_COMPONENTS:].float()


def _compute_components(values: Tensor, loadings: Tensor) -> Tensor:
    """Return the posterior mean of each row's whitened components, given its values but NaN."""
    ridge = RESIDUAL_VARIANCE * torch.eye(loadings.shape[1])
    projections = values.nan_to_num(0) @ loadings
    components = torch.linalg.solve(loadings.T @ loadings + ridge, projections.T).T
    for row in values.isnan().any(dim=1).nonzero()[:, 0]:
        observed = loadings[~values[row].isnan()]
        components[row] = torch.linalg.solve(observed.T @ observed + ridge, projections[row])
    return components


def _expand_features(features: Array) -> Tensor:
    """Return standardized values, which extrapolate, and ranks, which resolve many decades."""
    values = torch.from_numpy(features).contiguous()
    columns = values.T.contiguous()
    ranks = torch.searchsorted(columns.sort().values, columns).T.double()
    expanded = torch.cat([values, ranks], dim=1)
    return _standardize_values(expanded, *_compute_robust_moments(expanded))


def _emulate_components(features: Tensor, components: Tensor, generator: torch.Generator) -> Tensor:
    """Predict the components of all draws from those of the first ones, which were solved."""
    design = F.pad(features, (0, 1), value=1).double()
    solved = design[: len(components)]
    gram = solved.T @ solved + torch.eye(design.shape[1])
    linear = (design @ torch.linalg.solve(gram, solved.T @ components.double())).float()
    targets = components - linear[: len(components)]
    target_scale = targets.square().mean().sqrt().clamp_min(1e-6)

    def compute_loss(layers: Layers, is_validation: bool) -> Tensor:
        rows = _select_rows(len(targets), is_validation, generator)
        return F.mse_loss(_apply_layers(layers, features[rows]), targets[rows] / target_scale)

    layers = _fit_layers(features.shape[1], targets.shape[1], compute_loss, generator)
    return linear + target_scale * _apply_layers(layers, features)


def _fit_classifier(
    solved: Tensor, failed: Tensor, residuals: Tensor, generator: torch.Generator
) -> Layers:
    def compute_loss(layers: Layers, is_validation: bool) -> Tensor:
        # The validation loss must see the same residuals at every step.
        source = torch.Generator().manual_seed(0) if is_validation else generator
        losses = []
        for sign, predictions in ((1, solved), (-1, failed)):
            rows = _select_rows(len(predictions), is_validation, generator)
            noise = residuals[torch.randint(len(residuals), rows.shape, generator=source)]
            losses.append(
                F.softplus(sign * _apply_layers(layers, predictions[rows] + noise)).mean()
            )
        return losses[0] + losses[1]

    return _fit_layers(solved.shape[1], 1, compute_loss, generator)


def _select_rows(count: int, is_validation: bool, generator: torch.Generator) -> Tensor:
    """Return a random batch of training rows, or a fixed large one of validation rows."""
    if is_validation:
        held_out = torch.arange(0, count, VALIDATION_STRIDE)
        return held_out[torch.arange(8 * BATCH_SIZE) % len(held_out)]
    rows = torch.randint(count, (BATCH_SIZE,), generator=generator)
    return rows[rows % VALIDATION_STRIDE > 0] if count > 1 else rows


def _fit_layers(
    input_count: int,
    output_count: int,
    compute_loss: Callable[[Layers, bool], Tensor],
    generator: torch.Generator,
) -> Layers:
    """Train a perceptron from an output of zero, and return its best weights on validation rows."""
    layers = [
        torch.randn(count + 1, HIDDEN_WIDTH, generator=generator) / math.sqrt(count + 1)
        for count in (input_count, HIDDEN_WIDTH)
    ]
    layers.append(torch.zeros(HIDDEN_WIDTH + 1, output_count))
    optimizer = torch.optim.AdamW([layer.requires_grad_() for layer in layers], LEARNING_RATE)
    averages = [layer.detach().clone() for layer in layers]
    best_loss, best_layers = math.inf, averages
    for step in range(STEP_COUNT + 1):
        if step % VALIDATION_INTERVAL == 0 and (loss := compute_loss(averages, True)) < best_loss:
            best_loss, best_layers = float(loss), averages
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / STEP_COUNT)
        optimizer.zero_grad()
        compute_loss(layers, False).backward()
        optimizer.step()
        averages = [
            average.lerp(layer.detach(), 1 - EMA_DECAY)
            for average, layer in zip(averages, layers, strict=True)
        ]
    return best_layers


def _apply_layers(layers: Layers, values: Tensor) -> Tensor:
    for index, layer in enumerate(layers):
        values = torch.addmm(layer[-1], F.silu(values) if index else values, layer[:-1])
    return values
