"""The head for a size distribution on spline knots."""

from dataclasses import dataclass

import torch
from torch import Tensor

from insonify_sims.problem import require
from insonify_training.modalities.bubble_spectrum.spline_basis import ROOT_DEGREE, SplineBasis
from insonify_training.nn.heads.diagonal_gaussian import GaussianEstimate
from insonify_training.nn.interfaces import EncoderOutput, Head, Observation, Prediction

MIN_STD = 0.004
MAX_PROJECTION_ERROR = 0.2
"""The fraction of a density that the knots may lose."""
STAGE_WEIGHT = 0.3


@dataclass(frozen=True)
class SplineEstimate(GaussianEstimate):
    """For the spectrum divided by `rms`."""

    rms: Tensor
    first_stage: GaussianEstimate | None = None
    """The encoder's intermediate estimate, which has a loss too."""


@dataclass(frozen=True)
class SplineObservation(Observation):
    sigma: Tensor
    shrinkage: Tensor
    target_mean: Tensor
    target_std: Tensor
    state_mean: Tensor
    """The target's mean as values of the knots."""


class SplineHead(Head[SplineEstimate, SplineObservation]):
    """Diffusion runs on the knots' distance from the estimate, in its stds, so that one schedule
    serves narrow and wide posteriors."""

    estimate_channels = 2
    observation_channels = 2
    correction_channels = 1

    def __init__(self, basis: SplineBasis) -> None:
        super().__init__()
        self.basis = basis

    def fit(self, x: Tensor) -> None:
        errors = (self.denormalize(self.normalize(x)) - x).norm(dim=1) / x.norm(dim=1)
        median_error = float(errors.nanmedian())
        require(
            median_error < MAX_PROJECTION_ERROR,
            f"method=score represents smooth densities, and would lose {median_error:.0%} of this "
            "prior's, which are rough: train with --set method=ada-lista.",
        )

    def normalize(self, x: Tensor) -> Tensor:
        return self.basis.to_state(x)

    def denormalize(self, state: Tensor) -> Tensor:
        return self.basis.to_density(state)

    def compute_target(self, state: Tensor, estimate: SplineEstimate) -> Tensor:
        scaled = state / estimate.rms ** (1 / ROOT_DEGREE)
        return (scaled - estimate.mean.detach()) / estimate.std.detach()

    def decode_target(self, target: Tensor, estimate: SplineEstimate) -> Tensor:
        return estimate.rms * self.denormalize(estimate.mean + estimate.std * target)

    def build_estimate(self, output: EncoderOutput) -> SplineEstimate:
        mean, raw_std = output.values.unbind(-1)
        std = (raw_std - 1.5).clamp_max(1).exp() + MIN_STD
        return SplineEstimate(mean, std, rms=torch.ones_like(mean[:, :1]))

    def compute_mean(self, estimate: SplineEstimate) -> Tensor:
        return torch.zeros_like(estimate.mean)

    def compute_estimate_loss(self, estimate: SplineEstimate, target: Tensor) -> Tensor:
        truth = estimate.mean.detach() + estimate.std.detach() * target
        loss = _compute_likelihood_loss(estimate, truth)
        if estimate.first_stage:
            loss = STAGE_WEIGHT * _compute_likelihood_loss(estimate.first_stage, truth) + loss
        return STAGE_WEIGHT * loss

    def observe(self, state: Tensor, sigma: Tensor, estimate: SplineEstimate) -> SplineObservation:
        shrinkage = 1 / (1 + sigma**2)
        state_mean = estimate.mean.detach() + estimate.std.detach() * shrinkage * state
        return SplineObservation(
            innovation=(state * shrinkage.sqrt())[..., None],
            summary=2 * state_mean[..., None],
            sigma=sigma,
            shrinkage=shrinkage,
            target_mean=shrinkage * state,
            target_std=sigma * shrinkage.sqrt(),
            state_mean=state_mean,
        )

    def denoise(self, prediction: Prediction[SplineObservation]) -> Tensor:
        observation = prediction.observation
        return observation.target_mean + observation.target_std * prediction.correction

    def compute_denoising_loss(
        self, prediction: Prediction[SplineObservation], target: Tensor
    ) -> Tensor:
        precision = 1 + prediction.observation.sigma**-2
        errors = ((self.denoise(prediction) - target).square() * precision).mean(dim=1)
        # The logarithm keeps one truth far outside its estimate from dominating the batch.
        return (10 * (errors / 10).log1p()).mean()


def _compute_likelihood_loss(estimate: GaussianEstimate, truth: Tensor) -> Tensor:
    """A robust Gaussian negative log-likelihood. Knots that are certainly empty count little."""
    mean, std = estimate.mean, estimate.std
    losses = ((truth - mean) / std).square() / 2
    losses = 20 * (losses / 20).log1p() + (std / MIN_STD).log()
    return (losses * (mean.abs() + std + 0.2).detach().clamp_max(1)).mean()
