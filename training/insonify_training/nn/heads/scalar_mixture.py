"""The head for scalars: a mixture picks the mode, and diffusion refines the shape within it."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from insonify_sims.problem import Quantity
from insonify_training.nn.interfaces import EncoderOutput, Head, Observation, Prediction
from insonify_training.nn.mixture import Mixture, MixtureLayout, pick_indices
from insonify_training.nn.records import TensorRecord
from insonify_training.nn.scalar_codec import ScalarCodec

MAX_OUTPUTS = 340


@dataclass(frozen=True)
class MixtureEstimate(TensorRecord):
    """A mixture over residuals: the states' whitened differences from the linear estimate."""

    linear_estimate: Tensor
    mixture: Mixture
    component: Tensor | None = None
    """[batch, 1]: the component within which each row diffuses."""


@dataclass(frozen=True)
class Assignment:
    """True states, each in the coordinates of one component."""

    estimate: MixtureEstimate
    z: Tensor
    log_density: Tensor
    """Under the whole mixture, up to a constant."""


@dataclass(frozen=True)
class ComponentObservation(Observation):
    mean: Tensor
    std: Tensor


class ScalarMixtureHead(Head[MixtureEstimate, ComponentObservation]):
    """Diffusion runs on z, the standard normal coordinates of one component:

    denoised = noisy / (1 + sigma^2) + sigma / sqrt(1 + sigma^2) * correction

    Training draws the component from its responsibility for the true x, and sampling from the
    mixture's weights. So no sample crosses between modes.
    """

    residual_factor: Tensor
    """The Cholesky factor of the covariance of the linear estimate's error."""
    residual_whitening: Tensor
    correction_strength: Tensor
    log_inflation: Tensor
    """Added to the components' log scales."""

    def __init__(self, x: Quantity) -> None:
        super().__init__()
        self.codec = ScalarCodec(x)
        self.scalar_count = size = self.codec.size
        self.layout = MixtureLayout(size, MAX_OUTPUTS)
        self.estimate_channels = self.layout.output_size
        self.observation_channels = 4 * size + self.layout.component_count
        self.correction_channels = size
        self.register_buffer("residual_factor", torch.eye(size))
        self.register_buffer("residual_whitening", torch.eye(size))
        self.register_buffer("correction_strength", torch.ones(()))
        self.register_buffer("log_inflation", torch.zeros(()))

    def fit(self, x: Tensor) -> None:
        self.codec.fit(x)

    def fit_residuals(self, residuals: Tensor) -> None:
        rows = residuals.flatten(1).double()
        covariance = rows.T @ rows / len(rows)
        # With few rows for each scalar, the covariance would be nearly singular.
        shrinkage = (self.scalar_count / len(rows)) ** 2
        covariance.diagonal().mul_(1 + shrinkage).add_(1e-10)
        factor = torch.linalg.cholesky(covariance)
        self.residual_factor.copy_(factor)
        self.residual_whitening.copy_(factor.inverse())

    def normalize(self, x: Tensor, uniform: Tensor | None = None) -> Tensor:
        """Without `uniform` [batch, scalar], a fixed sequence dequantizes discrete values."""
        values = self.codec.pack(x)
        if uniform is None:
            generator = torch.Generator(x.device).manual_seed(0)
            uniform = torch.rand(values.shape, generator=generator, device=x.device)
        return self.codec.encode(values, uniform)

    def denormalize(self, state: Tensor) -> Tensor:
        return self.codec.unpack(self.codec.decode(state))

    def build_estimate(self, output: EncoderOutput) -> MixtureEstimate:
        assert output.linear_estimate is not None
        mixture = self.layout(output.values)
        mixture = replace(mixture, log_scales=mixture.log_scales + self.log_inflation)
        return MixtureEstimate(output.linear_estimate, mixture)

    def compute_mean(self, estimate: MixtureEstimate) -> Tensor:
        return torch.zeros_like(estimate.linear_estimate)

    def compute_target(self, state: Tensor, estimate: MixtureEstimate) -> Tensor:
        return self.assign_components(state, estimate, torch.full_like(state[:, :1], 0.5)).z

    def compute_estimate_loss(self, estimate: MixtureEstimate, target: Tensor) -> Tensor:
        """`target` holds states."""
        residuals = self.to_residuals(target[:, None], estimate)
        return -estimate.mixture.compute_log_density(residuals).mean()

    def assign_components(
        self, states: Tensor, estimate: MixtureEstimate, uniform: Tensor
    ) -> Assignment:
        """Draw a component for each of `states` [batch, scalar], by `uniform` [batch, 1]."""
        z, log_densities = estimate.mixture.whiten(self.to_residuals(states[:, None], estimate))
        component = pick_indices(log_densities.detach()[..., 0], uniform)
        return Assignment(
            replace(estimate, component=component),
            z.detach()[torch.arange(len(z), device=z.device), component[:, 0], :, 0],
            log_densities.logsumexp(dim=1),
        )

    def to_residuals(self, states: Tensor, estimate: MixtureEstimate) -> Tensor:
        """Convert [batch, point, scalar]."""
        return (states - estimate.linear_estimate[:, None]) @ self.residual_whitening.T

    def to_states(self, residuals: Tensor, estimate: MixtureEstimate) -> Tensor:
        return estimate.linear_estimate[:, None] + residuals @ self.residual_factor.T

    @torch.no_grad()
    def observe(
        self, state: Tensor, sigma: Tensor, estimate: MixtureEstimate
    ) -> ComponentObservation:
        component = estimate.component
        assert component is not None
        scale = (1 + sigma.square()).rsqrt()
        mean = state * scale.square()
        residuals = estimate.mixture.transform(mean[:, None], component)
        rows = torch.arange(len(state), device=state.device)
        summary = [
            self.to_states(residuals, estimate)[:, 0].clamp(-10, 10),
            residuals[:, 0].clamp(-10, 10),
            estimate.mixture.log_scales[rows, component[:, 0]] / 2,
            F.one_hot(component[:, 0], self.layout.component_count),
        ]
        return ComponentObservation(state * scale, torch.cat(summary, dim=1), mean, sigma * scale)

    def denoise(self, prediction: Prediction[ComponentObservation]) -> Tensor:
        observation = prediction.observation
        return observation.mean + self.correction_strength * observation.std * prediction.correction

    def compute_denoising_loss(
        self, prediction: Prediction[ComponentObservation], target: Tensor
    ) -> Tensor:
        """The error without a correction is subtracted, as it would only add noise to the loss."""
        observation = prediction.observation
        errors = (target - observation.mean) / observation.std
        return ((errors - prediction.correction).square() - errors.square()).sum(dim=1).mean()
