"""The head for a field of two values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from insonify_training.nn.interfaces import EncoderOutput, Head, Observation, Prediction
from insonify_training.nn.patching import FieldLayout, PatchLayout

LOGIT_SCALE = 4
SIGMA_MIN = 0.2
"""Below this level the exact term decides each pixel, whatever the backbone gives."""


@dataclass(frozen=True)
class BernoulliObservation(Observation):
    initial_logits: Tensor
    logits: Tensor


class BernoulliHead(Head[Tensor, BernoulliObservation]):
    """The two values are scaled to 0 and 1, and an estimate is each pixel's logit:

    denoised = sigmoid(estimate + (state - 1/2) / sigma^2 + correction)
    """

    prior_logit: Tensor

    def __init__(self, phases: Sequence[float], layout: FieldLayout | PatchLayout) -> None:
        super().__init__()
        self.phases = phases
        self.layout = layout
        self.estimate_channels = layout.channel_count
        self.observation_channels = 2 * layout.channel_count
        self.correction_channels = layout.channel_count
        self.register_buffer("prior_logit", torch.zeros(()))

    def fit(self, x: Tensor) -> None:
        self.prior_logit.copy_(self._binarize(x).mean().logit(eps=1e-4))

    def normalize(self, x: Tensor) -> Tensor:
        return self.layout.pack(self._binarize(x))

    def denormalize(self, state: Tensor) -> Tensor:
        return torch.where(self.layout.unpack(state) > 0.5, self.phases[1], self.phases[0])

    def build_estimate(self, output: EncoderOutput) -> Tensor:
        return output.sharpness * (self.prior_logit + LOGIT_SCALE * self.filter(output.values))

    def compute_mean(self, estimate: Tensor) -> Tensor:
        return estimate.sigmoid()

    def compute_estimate_loss(self, estimate: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(estimate, target)

    def observe(self, state: Tensor, sigma: Tensor, estimate: Tensor) -> BernoulliObservation:
        logits = estimate + (state - 0.5) / sigma**2
        probability = logits.sigmoid()
        # The difference shrinks as 1 / sigma, so it is scaled back to order one.
        innovation = (probability - estimate.sigmoid()) * (4 + 4 * sigma)
        return BernoulliObservation(innovation, 2 * probability, estimate, logits)

    def denoise(self, prediction: Prediction[BernoulliObservation]) -> Tensor:
        return self.correct(prediction.observation.logits, prediction.correction).sigmoid()

    def compute_denoising_loss(
        self, prediction: Prediction[BernoulliObservation], target: Tensor
    ) -> Tensor:
        logits = self.correct(prediction.observation.logits, prediction.correction)
        return F.binary_cross_entropy_with_logits(logits, target)

    def correct(self, logits: Tensor, correction: Tensor) -> Tensor:
        return logits.add(self.filter(correction.float()), alpha=LOGIT_SCALE)

    def filter(self, output: Tensor) -> Tensor:
        """Post-process a network's output. A subclass may smooth it."""
        return output

    def _binarize(self, x: Tensor) -> Tensor:
        return (x > sum(self.phases) / 2).eq(self.phases[1] > self.phases[0]).float()
