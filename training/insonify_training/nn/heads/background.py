"""The head for bodies of continuous values on a background of one exact value."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from insonify_sims.problem import Covariates, Quantity, require
from insonify_training.nn.heads.categorical import CategoricalHead, CategoricalObservation
from insonify_training.nn.heads.wiener import WienerEstimate, WienerHead, WienerObservation
from insonify_training.nn.interfaces import EncoderOutput, Head, Observation, Prediction
from insonify_training.nn.patching import FieldLayout, resize_field
from insonify_training.nn.records import TensorRecord

MASK_CHANNELS = 2
MASK_LOSS_WEIGHT = 8.0


@dataclass(frozen=True)
class BackgroundEstimate(TensorRecord):
    mask: Tensor
    values: WienerEstimate


@dataclass(frozen=True)
class BackgroundObservation(Observation):
    mask: CategoricalObservation
    values: WienerObservation


class BackgroundHead(Head[BackgroundEstimate, BackgroundObservation]):
    """A state holds the bodies' one-hot mask, and then their values, extended over the background.

    The extended values have no jump at an outline, so a Gaussian model of them neither blurs the
    outline nor spreads its variance over the body.

    Args:
        x: The field.
        background: The value of each part outside the bodies.
        covariates: The layout of a measurement's covariate vector.
    """

    background: Tensor
    body_mean: Tensor
    """The extended values of a row with no body."""

    def __init__(self, x: Quantity, background: Sequence[float], covariates: Covariates) -> None:
        super().__init__()
        self.layout = FieldLayout(x)
        self.mask_head = CategoricalHead(Quantity("mask", "", x.grid), (0, 1))
        self.value_head = WienerHead(x, covariates)
        heads = (self.mask_head, self.value_head)
        self.estimate_channels = sum(head.estimate_channels for head in heads)
        self.observation_channels = sum(head.observation_channels for head in heads)
        self.correction_channels = sum(head.correction_channels for head in heads)
        self.register_buffer("background", torch.tensor(background).float(), persistent=False)
        self.register_buffer("body_mean", torch.zeros(len(background)))

    def fit(self, x: Tensor) -> None:
        field = self.layout.pack(x)
        bodies = field[(field != self.background).any(dim=-1)]
        require(
            len(bodies) > 0,
            f"x equals its background {self.background.tolist()} everywhere in the first {len(x)} "
            "rows: check the problem's prior.",
        )
        self.body_mean.copy_(bodies.double().mean(dim=0))
        mask, values = self._separate(x)
        self.mask_head.fit(mask)
        self.value_head.fit(values)

    def fit_residuals(self, residuals: Tensor) -> float:
        return self.value_head.fit_residuals(_split_channels(residuals)[1])

    def normalize(self, x: Tensor) -> Tensor:
        mask, values = self._separate(x)
        return torch.cat([self.mask_head.normalize(mask), self.value_head.normalize(values)], -1)

    def denormalize(self, state: Tensor) -> Tensor:
        mask, values = _split_channels(state)
        field = self.layout.pack(self.value_head.denormalize(values))
        return self.layout.unpack(field.where(mask[..., 1:] > mask[..., :1], self.background))

    def build_estimate(self, output: EncoderOutput) -> BackgroundEstimate:
        assert output.linear_estimate is not None
        mask, values = map(
            EncoderOutput, _split_channels(output.values), _split_channels(output.linear_estimate)
        )
        return BackgroundEstimate(
            self.mask_head.build_estimate(mask),
            self.value_head.build_estimate(replace(values, covariates=output.covariates)),
        )

    def compute_mean(self, estimate: BackgroundEstimate) -> Tensor:
        return torch.cat([self.mask_head.compute_mean(estimate.mask), estimate.values.mean], -1)

    def compute_estimate_loss(self, estimate: BackgroundEstimate, target: Tensor) -> Tensor:
        mask, values = _split_channels(target)
        mask_loss = MASK_LOSS_WEIGHT * self.mask_head.compute_estimate_loss(estimate.mask, mask)
        return mask_loss + self.value_head.compute_estimate_loss(estimate.values, values)

    def observe(
        self, state: Tensor, sigma: Tensor, estimate: BackgroundEstimate
    ) -> BackgroundObservation:
        mask_state, value_state = _split_channels(state)
        mask = self.mask_head.observe(mask_state, sigma, estimate.mask)
        values = self.value_head.observe(value_state, sigma, estimate.values)
        innovation = torch.cat([mask.innovation, values.innovation], dim=-1)
        summary = torch.cat([mask.summary, values.summary], dim=-1)
        return BackgroundObservation(innovation, summary, mask, values)

    def denoise(self, prediction: Prediction[BackgroundObservation]) -> Tensor:
        mask, values = _split_prediction(prediction)
        return torch.cat([self.mask_head.denoise(mask), self.value_head.denoise(values)], -1)

    def finalize(self, prediction: Prediction[BackgroundObservation]) -> Tensor:
        mask, values = _split_prediction(prediction)
        return torch.cat([self.mask_head.finalize(mask), self.value_head.finalize(values)], -1)

    def compute_denoising_loss(
        self, prediction: Prediction[BackgroundObservation], target: Tensor
    ) -> Tensor:
        mask, values = _split_prediction(prediction)
        true_mask, true_values = _split_channels(target)
        mask_loss = MASK_LOSS_WEIGHT * self.mask_head.compute_denoising_loss(mask, true_mask)
        return mask_loss + self.value_head.compute_denoising_loss(values, true_values)

    def _separate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the bodies' mask, and their extended values in the layout of x."""
        field = self.layout.pack(x)
        mask = (field != self.background).any(dim=-1, keepdim=True).float()
        # Relative to the mean, bodies of one value extend to exactly that value.
        extended = self.body_mean + _extend_values((field - self.body_mean) * mask, mask)
        return mask, self.layout.unpack(field.where(mask > 0, extended))


def _extend_values(weighted: Tensor, weights: Tensor) -> Tensor:
    """Return `weighted / weights`, filled in from coarser grids where `weights` is below 1."""
    shape = weighted.shape[1:-1]
    if max(shape) == 1:
        return weighted / weights.clamp_min(1e-20)
    coarse_shape = [(size + 1) // 2 for size in shape]
    coarse = resize_field(torch.cat([weighted, weights], dim=-1), coarse_shape)
    # A coarse pixel that a body covers in part takes that body's value, not that of distant ones.
    coarse = coarse / coarse[..., -1:].clamp_min(0.1)
    filled = resize_field(_extend_values(coarse[..., :-1], coarse[..., -1:]), shape)
    return weighted + (1 - weights) * filled


def _split_channels(field: Tensor) -> tuple[Tensor, Tensor]:
    return field[..., :MASK_CHANNELS], field[..., MASK_CHANNELS:]


def _split_prediction(
    prediction: Prediction[BackgroundObservation],
) -> tuple[Prediction[CategoricalObservation], Prediction[WienerObservation]]:
    mask, values = _split_channels(prediction.correction)
    observation = prediction.observation
    return Prediction(observation.mask, mask), Prediction(observation.values, values)
