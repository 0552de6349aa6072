"""The head for scalars, whose initial estimate is a Gaussian N(m, L L^T) with full covariance."""

from dataclasses import dataclass

import torch
from torch import Tensor

from insonify_sims.problem import Quantity
from insonify_training.nn.interfaces import EncoderOutput, Head, Observation, Prediction
from insonify_training.nn.normalization import Normalizer
from insonify_training.nn.records import TensorRecord

MIN_STD = 1e-3
"""Relative to a scalar's prior std."""
DEGREES_OF_FREEDOM = 8
"""The estimate is fitted by Student's likelihood, which is robust to outliers."""


@dataclass(frozen=True)
class FullGaussianEstimate(TensorRecord):
    mean: Tensor
    cholesky: Tensor

    def whiten(self, state: Tensor) -> Tensor:
        """Return w in state = m + L w, as [batch, scalar, 1]."""
        residual = (state - self.mean)[..., None]
        return torch.linalg.solve_triangular(self.cholesky, residual, upper=False)


@dataclass(frozen=True)
class FullGaussianObservation(Observation):
    """The law of w given the noisy state. In double precision, as L spans many decades."""

    estimate: FullGaussianEstimate
    whitened_mean: Tensor
    precision_cholesky: Tensor


class FullGaussianHead(Head[FullGaussianEstimate, FullGaussianObservation]):
    """A state is [batch, scalar]. The backbone corrects w, in units of its conditional std."""

    residual_std: Tensor
    """Of the linear estimate."""

    def __init__(self, x: Quantity) -> None:
        super().__init__()
        self.normalizer = Normalizer(x)
        self.scalar_count = self.normalizer.layout.channel_count
        self.estimate_channels = self.scalar_count * (self.scalar_count + 1)
        self.observation_channels = 3 * self.scalar_count
        self.correction_channels = self.scalar_count
        self.register_buffer("residual_std", torch.ones(self.scalar_count))

    def fit(self, x: Tensor) -> None:
        self.normalizer.fit(x)

    def fit_residuals(self, residuals: Tensor) -> None:
        self.residual_std.copy_(residuals.flatten(1).std(dim=0))

    def normalize(self, x: Tensor) -> Tensor:
        return self.normalizer.normalize(x).flatten(1)

    def denormalize(self, state: Tensor) -> Tensor:
        return self.normalizer.denormalize(state[:, None, None])

    def build_estimate(self, output: EncoderOutput) -> FullGaussianEstimate:
        values = output.values.view(len(output.values), self.scalar_count, -1)
        mean = self.residual_std * values[..., 0]
        if output.linear_estimate is not None:
            mean = output.linear_estimate + mean
        matrix = values[..., 1:]
        stds = self.residual_std * matrix.diagonal(dim1=1, dim2=2).clamp_max(5).exp() + MIN_STD
        unit_triangle = matrix.tril(-1) + torch.eye(self.scalar_count, device=values.device)
        return FullGaussianEstimate(mean, stds[..., None] * unit_triangle)

    def compute_mean(self, estimate: FullGaussianEstimate) -> Tensor:
        return estimate.mean

    def compute_estimate_loss(self, estimate: FullGaussianEstimate, target: Tensor) -> Tensor:
        squared_distance = estimate.whiten(target).square().sum(dim=(1, 2))
        log_kernel = (squared_distance / (DEGREES_OF_FREEDOM - 2)).log1p()
        log_kernel = log_kernel * (DEGREES_OF_FREEDOM + self.scalar_count) / 2
        log_determinant = (estimate.cholesky.diagonal(dim1=1, dim2=2) / MIN_STD).log().sum(dim=1)
        return (log_kernel + log_determinant).mean() / self.scalar_count

    @torch.no_grad()
    def observe(
        self, state: Tensor, sigma: Tensor, estimate: FullGaussianEstimate
    ) -> FullGaussianObservation:
        mean = estimate.mean.double()
        cholesky = estimate.cholesky.double()
        scaled = cholesky / sigma[..., None]
        precision = scaled.mT @ scaled + torch.eye(self.scalar_count, device=state.device)
        precision_cholesky = torch.linalg.cholesky_ex(precision)[0]
        information = scaled.mT @ ((state - mean) / sigma)[..., None]
        whitened_mean = torch.cholesky_solve(information, precision_cholesky)
        explained_fraction = (1 - precision_cholesky.diagonal(dim1=1, dim2=2) ** -2).clamp_min(1e-4)
        updated_mean = mean + (cholesky @ whitened_mean)[..., 0]
        return FullGaussianObservation(
            innovation=(whitened_mean[..., 0] * explained_fraction.rsqrt()).float(),
            summary=torch.cat([updated_mean, 2 * explained_fraction], dim=1).float(),
            estimate=estimate,
            whitened_mean=whitened_mean,
            precision_cholesky=precision_cholesky,
        )

    def denoise(self, prediction: Prediction[FullGaussianObservation]) -> Tensor:
        estimate = prediction.observation.estimate
        return estimate.mean + (estimate.cholesky @ _correct_whitened(prediction).float())[..., 0]

    def compute_denoising_loss(
        self, prediction: Prediction[FullGaussianObservation], target: Tensor
    ) -> Tensor:
        observation = prediction.observation
        with torch.no_grad():
            whitened_target = observation.estimate.whiten(target)
        errors = _correct_whitened(prediction) - whitened_target
        return (observation.precision_cholesky.mT @ errors).float().square().mean()


def _correct_whitened(prediction: Prediction[FullGaussianObservation]) -> Tensor:
    observation = prediction.observation
    correction = torch.linalg.solve_triangular(
        observation.precision_cholesky.mT, prediction.correction.double()[..., None], upper=True
    )
    return observation.whitened_mean + correction
