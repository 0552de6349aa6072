"""The head for a continuous field: a Wiener filter around the initial estimate."""

import math
from dataclasses import dataclass
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from insonify_sims.problem import Covariates, Quantity
from insonify_training.nn.features.pca_regression import ROWS_PER_COMPONENT, compute_channel_rms
from insonify_training.nn.heads.diagonal_gaussian import GaussianEstimate
from insonify_training.nn.interfaces import EncoderOutput, Head, Observation, Prediction
from insonify_training.nn.normalization import Normalizer
from insonify_training.nn.pca import compute_principal_components

MAX_DENSE_FLOATS = 1024
"""Up to this size, modes are those of the full covariance. Beyond, they are products over axes."""
MAX_FIT_FLOATS = 2**24
FILTER_RATIO = 8.0
SPECTRUM_SCALE = 4.0
MIN_VARIANCE = 1e-5
SIGMA_MAX_IN_STDS = 6.0
"""Of the strongest mode of the linear estimate's error."""


@dataclass(frozen=True)
class WienerEstimate(GaussianEstimate):
    covariates: Tensor | None
    """They shift the spectrum: a known nuisance or more repeats narrow only some modes."""


@dataclass(frozen=True)
class WienerObservation(Observation):
    mean: Tensor
    wider: Tensor
    """The change of the mean under a filter for `FILTER_RATIO` times the variance."""
    narrower: Tensor
    """Minus its change under a filter for 1 / `FILTER_RATIO` of the variance."""
    error_std: Tensor
    mean_gain: Tensor
    """The square of `error_std` over sigma."""


class WienerHead(Head[WienerEstimate, WienerObservation]):
    """With W(v) the Wiener filter for v times the estimate's variance, and r = state - mean:

    denoised = mean + W(1) r + a (W(8) - W(1)) r + b (W(1) - W(1/8)) r + error_std c

    The backbone gives a, b and c for each pixel. A state is [batch, *spatial, part], in units of
    the linear estimate's error.
    """

    residual_scale: Tensor
    log_variances: Tensor

    def __init__(self, x: Quantity, layout: Covariates) -> None:
        super().__init__()
        self.normalizer = Normalizer(x)
        shape = self.normalizer.layout.shape
        part_count = shape[-1]
        self.estimate_channels = 2 * part_count
        self.observation_channels = 4 * part_count
        self.correction_channels = 3 * part_count
        self.mode_counts = [size for size in shape if size > 1]
        if x.float_count <= MAX_DENSE_FLOATS:
            self.mode_counts = [x.float_count]
        for axis, count in enumerate(self.mode_counts):
            self.register_buffer(f"modes{axis}", torch.eye(count))
        self.register_buffer("residual_scale", torch.ones(part_count))
        self.register_buffer("log_variances", torch.zeros(shape))
        self.spectrum_offset = nn.Parameter(torch.zeros(shape))
        self.covariate_offsets = None
        self.product_count = layout.nuisance_size if layout.max_repeats > 1 else 0
        if layout.size:
            feature_count = layout.size + self.product_count
            self.covariate_offsets = nn.Parameter(torch.zeros(feature_count, *shape))

    def fit(self, x: Tensor) -> None:
        self.normalizer.fit(x)

    @torch.no_grad()
    def fit_residuals(self, residuals: Tensor) -> float:
        self.residual_scale.copy_(compute_channel_rms(residuals).clamp_min(1e-3))
        residuals = residuals / self.residual_scale
        for axis, modes in enumerate(self._compute_modes(residuals)):
            self.get_buffer(f"modes{axis}").copy_(modes)
        variances = self._transform(residuals).square().mean(dim=0)
        self.log_variances.copy_((variances + MIN_VARIANCE).log())
        return SIGMA_MAX_IN_STDS * math.sqrt(variances.max())

    def normalize(self, x: Tensor) -> Tensor:
        return self.normalizer.normalize(x) / self.residual_scale

    def denormalize(self, state: Tensor) -> Tensor:
        return self.normalizer.denormalize(state * self.residual_scale)

    def build_estimate(self, output: EncoderOutput) -> WienerEstimate:
        mean, raw_std = output.values.chunk(2, dim=-1)
        if output.linear_estimate is not None:
            mean = mean + output.linear_estimate / self.residual_scale
        std = F.softplus(raw_std + 0.5) / output.sharpness + 0.01
        covariates = None if self.covariate_offsets is None else output.covariates
        return WienerEstimate(mean, std, covariates)

    def compute_mean(self, estimate: WienerEstimate) -> Tensor:
        return estimate.mean

    def compute_estimate_loss(self, estimate: WienerEstimate, target: Tensor) -> Tensor:
        amplitudes = self._transform((target - estimate.mean).detach())
        power = amplitudes.square() / _average_each(estimate.std.detach().square())
        log_spectrum = self._compute_log_spectrum(estimate)
        if estimate.covariates is None:
            power = power.mean(dim=0)
        # This Gaussian likelihood trains only the spectrum, and adds nothing to the loss's value.
        likelihood = (log_spectrum + (power + MIN_VARIANCE) / log_spectrum.exp()).mean()
        return 4 * estimate.compute_crps(target) + 0.01 * (likelihood - likelihood.detach())

    @torch.no_grad()
    def observe(self, state: Tensor, sigma: Tensor, estimate: WienerEstimate) -> WienerObservation:
        variance = estimate.std.square()
        mean_variance = _average_each(variance)
        snr = mean_variance / sigma**2 * self._compute_log_spectrum(estimate).exp()
        narrow_gain = snr / (snr + FILTER_RATIO)
        gain = snr / (snr + 1)
        wide_gain = snr / (snr + 1 / FILTER_RATIO)
        mean_gain = _average_each(gain)
        error_std = sigma * mean_gain.sqrt()
        filters = torch.stack([gain, wide_gain - gain, gain - narrow_gain])
        amplitudes = (filters * self._transform(state - estimate.mean)).flatten(0, 1)
        filtered, wider, narrower = self._transform(amplitudes, inverse=True).chunk(3)
        blend = (variance / mean_variance).log() / math.log(FILTER_RATIO)
        mean = estimate.mean + filtered + blend.clamp(0, 1) * wider + blend.clamp(-1, 0) * narrower
        innovations = [
            wider / error_std,
            2 * narrower / error_std,
            filtered * mean_variance.rsqrt(),
        ]
        return WienerObservation(
            innovation=torch.cat(innovations, dim=-1),
            summary=mean * self.residual_scale,
            mean=mean,
            wider=wider,
            narrower=narrower,
            error_std=error_std,
            mean_gain=mean_gain,
        )

    def denoise(self, prediction: Prediction[WienerObservation]) -> Tensor:
        """Clamp to the prior's range, beyond which a chain could amplify errors and overflow."""
        normalizer = self.normalizer
        lower, upper = (
            (bound - normalizer.mean) / normalizer.std / self.residual_scale
            for bound in normalizer.bounds
        )
        return _apply_correction(prediction).clamp(lower, upper)

    def compute_denoising_loss(
        self, prediction: Prediction[WienerObservation], target: Tensor
    ) -> Tensor:
        observation = prediction.observation
        errors = _apply_correction(prediction) - target
        # The logarithm has no gradient. It makes the value a Gaussian log score; without it, the
        # validation loss would rise as `error_std` shrinks.
        return ((errors / observation.error_std).square() + observation.mean_gain.log()).mean()

    def _compute_modes(self, residuals: Tensor) -> list[Tensor]:
        is_dense = len(self.mode_counts) == 1
        if is_dense and len(residuals) >= ROWS_PER_COMPONENT * self.mode_counts[0]:
            return [compute_principal_components(residuals.flatten(1), self.mode_counts[0])]
        subset = residuals[: 1 + MAX_FIT_FLOATS // residuals[0].numel()]
        modes = []
        for axis in range(1, subset.ndim):
            if subset.shape[axis] > 1:
                lines = subset.movedim(axis, -1).flatten(0, -2)
                modes.append(torch.linalg.eigh((lines.T @ lines).double())[1].float().contiguous())
        return [reduce(torch.kron, modes, residuals.new_ones(1, 1))] if is_dense else modes

    def _compute_log_spectrum(self, estimate: WienerEstimate) -> Tensor:
        offset: Tensor = self.spectrum_offset
        if estimate.covariates is not None and self.covariate_offsets is not None:
            # Repeats narrow a mode that a nuisance confounds only if that nuisance is known.
            covariates, count = estimate.covariates, self.product_count
            products = covariates[:, :count] * covariates[:, count, None]
            features = torch.cat([covariates, products], dim=1)
            offset = offset + torch.tensordot(features, self.covariate_offsets, dims=1)
        return self.log_variances + SPECTRUM_SCALE * offset

    def _transform(self, field: Tensor, inverse: bool = False) -> Tensor:
        """Map a field to the amplitudes of its modes, or back."""
        values = field.reshape(len(field), *self.mode_counts)
        for axis in range(len(self.mode_counts)):
            modes = self.get_buffer(f"modes{axis}")
            values = values.movedim(1, -1) @ (modes.T if inverse else modes)
        return values.view(field.shape)


def _apply_correction(prediction: Prediction[WienerObservation]) -> Tensor:
    observation = prediction.observation
    wider_weight, narrower_weight, residual = prediction.correction.float().chunk(3, dim=-1)
    state = observation.mean.addcmul(wider_weight, observation.wider)
    state = state.addcmul(narrower_weight, observation.narrower)
    return state.addcmul(residual, observation.error_std)


def _average_each(field: Tensor) -> Tensor:
    """Average over all axes but the batch."""
    return field.mean(dim=tuple(range(1, field.ndim)), keepdim=True)
