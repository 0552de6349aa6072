"""The head for a field that takes only a few values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from insonify_sims.problem import Quantity
from insonify_training.nn.interfaces import EncoderOutput, Head, Observation, Prediction
from insonify_training.nn.patching import FieldLayout, get_spatial_axes

LOGIT_SCALE = 4
SIGMA_MIN = 0.25
"""Below this level the exact term decides each pixel, whatever the backbone gives."""
MIN_PROBABILITY = 0.02
"""Of the linear estimate, which may be negative."""
NEIGHBOR_WEIGHT = 0.2
MAX_SMOOTHING_PASSES = 4
SMOOTHING_TOLERANCE = 0.025
"""The number of true labels that smoothing may change, as a fraction of the outlines' length."""
CERTAIN_PROBABILITY = 0.98
"""Pixels of which the initial estimate is so certain are not smoothed."""
AREA_ITERATIONS = 8
AREA_TEMPERATURE = 0.02
MAX_AREA_OFFSET = 0.05
MAX_FIT_FLOATS = 2**22


@dataclass(frozen=True)
class CategoricalObservation(Observation):
    initial_probabilities: Tensor
    logits: Tensor


class CategoricalHead(Head[Tensor, CategoricalObservation]):
    """A state is one-hot, [batch, *spatial, phase], and an estimate holds each pixel's logits:

    denoised = softmax(estimate + state / sigma^2 + correction)

    The last step decides each pixel together with its neighbors, over the widest neighborhood
    that leaves the outlines of the training rows intact.
    """

    phases: Tensor
    frequencies: Tensor
    smoothing_passes: Tensor

    def __init__(self, x: Quantity, phases: Sequence[float]) -> None:
        super().__init__()
        self.layout = FieldLayout(x)
        self.estimate_channels = self.correction_channels = len(phases)
        self.observation_channels = 2 * len(phases)
        self.register_buffer("phases", torch.tensor(phases, dtype=torch.float32), persistent=False)
        self.register_buffer("frequencies", torch.zeros(*self.layout.shape[:-1], len(phases)))
        self.register_buffer("smoothing_passes", torch.tensor(0))

    def fit(self, x: Tensor) -> None:
        states = self.normalize(x)
        self.frequencies.copy_(states.mean(dim=0))
        states = states[: 1 + MAX_FIT_FLOATS // states[0].numel()]
        labels = states.argmax(dim=-1)
        outline_length = sum(labels.diff(dim=axis).ne(0).sum() for axis in get_spatial_axes(states))
        for pass_count in range(1, MAX_SMOOTHING_PASSES + 1):
            states = _smooth_field(states)
            if states.argmax(dim=-1).ne(labels).sum() > SMOOTHING_TOLERANCE * outline_length:
                break
            self.smoothing_passes.fill_(pass_count)

    def normalize(self, x: Tensor) -> Tensor:
        """A value between phases, as on an antialiased edge, counts as the nearest."""
        labels = (self.layout.pack(x) - self.phases).abs().argmin(dim=-1, keepdim=True)
        return (labels == torch.arange(len(self.phases), device=x.device)).float()

    def denormalize(self, state: Tensor) -> Tensor:
        return self.layout.unpack(self.phases[state.argmax(dim=-1, keepdim=True)])

    def build_estimate(self, output: EncoderOutput) -> Tensor:
        assert output.linear_estimate is not None
        probabilities = (self.frequencies + output.linear_estimate).clamp_min(MIN_PROBABILITY)
        return probabilities.log().add(output.values, alpha=LOGIT_SCALE)

    def compute_mean(self, estimate: Tensor) -> Tensor:
        return _compute_probabilities(estimate)

    def compute_estimate_loss(self, estimate: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(estimate.movedim(-1, 1), target.movedim(-1, 1))

    @torch.no_grad()
    def observe(self, state: Tensor, sigma: Tensor, estimate: Tensor) -> CategoricalObservation:
        logits = estimate + state / sigma**2
        probabilities = _compute_probabilities(logits)
        initial_probabilities = _compute_probabilities(estimate)
        # The difference shrinks as 1 / sigma, so it is scaled back to order one.
        innovation = (probabilities - initial_probabilities) * (3 + 3 * sigma)
        return CategoricalObservation(innovation, probabilities, initial_probabilities, logits)

    def denoise(self, prediction: Prediction[CategoricalObservation]) -> Tensor:
        return _compute_probabilities(_apply_correction(prediction))

    def finalize(self, prediction: Prediction[CategoricalObservation]) -> Tensor:
        smoothed = probabilities = self.denoise(prediction)
        for _ in range(int(self.smoothing_passes)):
            smoothed = _smooth_field(smoothed)
        certainty = prediction.observation.initial_probabilities.amax(dim=-1, keepdim=True)
        smoothed = smoothed.where(certainty < CERTAIN_PROBABILITY, probabilities)
        return _restore_areas(smoothed, probabilities)

    def compute_denoising_loss(
        self, prediction: Prediction[CategoricalObservation], target: Tensor
    ) -> Tensor:
        return self.compute_estimate_loss(_apply_correction(prediction), target)


def _apply_correction(prediction: Prediction[CategoricalObservation]) -> Tensor:
    return prediction.observation.logits.add(prediction.correction.float(), alpha=LOGIT_SCALE)


def _compute_probabilities(logits: Tensor) -> Tensor:
    # A CPU cannot vectorize a softmax over a short last axis.
    return logits.movedim(-1, 1).softmax(dim=1).movedim(1, -1)


def _restore_areas(smoothed: Tensor, original: Tensor) -> Tensor:
    """Offset each phase by Newton's method to its original area, as smoothing shrinks bodies."""
    axes = get_spatial_axes(original)
    areas = original.sum(dim=axes, keepdim=True)
    offsets = torch.zeros_like(areas)
    for _ in range(AREA_ITERATIONS):
        labels = _compute_probabilities((smoothed + offsets) / AREA_TEMPERATURE)
        # Twice the derivative, as the phases on both sides of an outline move.
        slopes = 2 * (labels * (1 - labels)).sum(dim=axes, keepdim=True) + 1
        steps = AREA_TEMPERATURE * (areas - labels.sum(dim=axes, keepdim=True)) / slopes
        offsets = (offsets + steps).clamp(-MAX_AREA_OFFSET, MAX_AREA_OFFSET)
    return smoothed + offsets


def _smooth_field(field: Tensor) -> Tensor:
    """Blend each pixel with its two neighbors along every axis. Edge pixels are repeated."""
    for axis in get_spatial_axes(field):
        first, last = field.narrow(axis, 0, 1), field.narrow(axis, -1, 1)
        field = field + NEIGHBOR_WEIGHT * field.diff(2, axis, prepend=first, append=last)
    return field
