"""Features of any measurement: its principal components, and the regression of x on them.

The regression is the posterior mean of a linear Gaussian problem. For any other problem it maps y
onto the grid of x.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from insonify_sims.problem import Description
from insonify_training.data.masking import fill_missing_with_zeros
from insonify_training.data.noise import add_noise, broadcast_per_example
from insonify_training.data.repeats import decode_repeat_counts
from insonify_training.nn.features.base import FeatureExtractor, Features
from insonify_training.nn.features.compression import TailCompressor
from insonify_training.nn.features.repeat_filter import RepeatFilter
from insonify_training.nn.patching import FieldLayout, get_spatial_shape
from insonify_training.nn.pca import compute_principal_components

MAX_COMPONENTS = 1024
MAX_MATRIX_FLOATS = 2**23
ROWS_PER_COMPONENT = 8
"""With fewer, the estimate would be much better on training rows than on new ones."""
IMPUTATION_COMPONENTS = 32
MIN_COMPONENTS_FOR_NOISE = 32
"""With at least so many, the median component is assumed to be noise."""
NOISE_FLOOR_MARGIN = 1.03
STATISTICS_ROWS = 256
MAX_SCALE_RATIO = 100
"""Values of one channel whose stds differ by more are taken to be in different units."""


@dataclass(frozen=True, kw_only=True)
class RegressionFeatures(Features):
    y_standardized: Tensor
    """[batch, *spatial, part], with missing values imputed."""
    is_measured: Tensor


class PCARegression(FeatureExtractor):
    """The vector holds up to `max_features` whitened components, and then the conditioning:
    the gain, two noise levels, the missing fraction and the covariates.

    With `is_robust`, a y with heavy tails or mixed units first goes through a `TailCompressor`.
    """

    channel_scales: Tensor
    mean: Tensor
    basis: Tensor
    relative_variances: Tensor
    """Of the components that impute missing values, over the unexplained variance."""
    component_means: Tensor
    whitening: Tensor
    relevance: Tensor
    weights: Tensor
    y_std: Tensor
    uses_compressor: Tensor

    def __init__(
        self,
        description: Description,
        max_features: int,
        is_robust: bool = False,
        part_count: int | None = None,
    ) -> None:
        super().__init__()
        x, y = description.x, description.y
        self.description = description
        self.part_count = part_count or len(x.parts)
        self.x_shape = (*get_spatial_shape(x), self.part_count)
        x_size = math.prod(self.x_shape)
        self.y_layout = FieldLayout(y)
        max_components = min(MAX_COMPONENTS, MAX_MATRIX_FLOATS // max(x_size, y.float_count))
        component_count = max(1, min(y.float_count, max_components))
        self.feature_count = min(max_features, component_count)
        self.imputation_count = min(IMPUTATION_COMPONENTS, component_count)
        self.conditioning_size = 4 + description.covariates.size
        self.vector_size = self.feature_count + self.conditioning_size
        buffer_shapes = {
            "channel_scales": (self.y_layout.channel_count,),
            "mean": self.y_layout.shape,
            "basis": (y.float_count, component_count),
            "relative_variances": (self.imputation_count,),
            "component_means": (component_count,),
            "whitening": (component_count,),
            "relevance": (self.feature_count,),
            "weights": (component_count, x_size),
            "y_std": (self.y_layout.channel_count,),
        }
        for name, shape in buffer_shapes.items():
            self.register_buffer(name, torch.zeros(shape))
        has_repeats = description.covariates.max_repeats > 1
        self.repeat_filter = RepeatFilter(component_count) if has_repeats else None
        # A scale for each value would not commute with the gain of a relative y.
        self.is_robust = is_robust and not description.relative
        if self.is_robust:
            self.compressor = TailCompressor(y.float_count)
            self.register_buffer("uses_compressor", torch.tensor(False))

    @torch.no_grad()
    def fit(self, x_centered: Tensor, y_stored: Tensor) -> Tensor:
        noise = self.description.noise
        clean = self.y_layout.pack(y_stored)
        noisy = self.y_layout.pack(add_noise(y_stored, noise, None))
        if self.is_robust:
            self._fit_compressor(noisy)
            clean, noisy = self._compress(clean), self._compress(noisy)
        # Channels may differ in unit. Their noise, or else their std, makes them comparable.
        variation = noisy - clean if noise else clean - clean.mean(dim=0)
        scales = compute_channel_rms(variation[:STATISTICS_ROWS].double())
        self.channel_scales.copy_(scales.where(scales > 0, 1).clamp_min(1e-30))
        clean = clean / self.channel_scales
        noisy = noisy / self.channel_scales
        self.mean.copy_(clean.mean(dim=0))
        # The strong directions of correlated noise help to cancel it in the other directions.
        count = self._fit_basis(clean if noise and noise.is_white else noisy)

        clean, _ = self._center(clean)
        noisy, _ = self._center(noisy)
        self.y_std.copy_(compute_channel_rms(noisy[:STATISTICS_ROWS]).clamp_min(1e-12))
        signal = clean.flatten(1) @ self.basis[:, :count]
        observed = noisy.flatten(1) @ self.basis[:, :count]
        self.component_means[:count] = signal.mean(dim=0)
        stds = observed.std(dim=0)
        whitening = 1 / stds.clamp_min(1e-5 * stds.max() + 1e-30)
        self.whitening[:count] = whitening
        signal = (signal - self.component_means[:count]) * whitening
        observed = (observed - self.component_means[:count]) * whitening
        self._fit_weights(x_centered.flatten(1), signal, observed - signal)

        # Components that are mostly noise are scaled down, or the network would overfit them.
        if noise:
            noise_fraction = (observed - signal).var(dim=0)
        elif count >= MIN_COMPONENTS_FOR_NOISE:
            noise_fraction = (stds.median() * whitening) ** 2
        else:
            noise_fraction = torch.zeros_like(stds)
        signal_fraction = (1 - noise_fraction).clamp_min(0.05)
        relevance = signal_fraction / signal_fraction.max()
        if not noise and not self.description.x.grid and count >= MIN_COMPONENTS_FOR_NOISE:
            # The network for scalars is precise enough to memorize rows by any stored noise.
            relevance *= ~_find_noise_floor(stds, len(self.basis) / len(observed))
        self.relevance[:count] = relevance[: self.feature_count]
        return x_centered - (observed @ self.weights[:count]).view_as(x_centered)

    @torch.no_grad()
    def forward(self, y: Tensor, covariates: Tensor | None = None) -> RegressionFeatures:
        field = self._compress(self.y_layout.pack(y)) / self.channel_scales
        is_measured = ~field.isnan()
        if self.description.missing:
            field = self._impute(field)
        centered, log_gain = self._center(field)
        whitened = (centered.flatten(1) @ self.basis - self.component_means) * self.whitening
        missing_fraction = 1 - is_measured.flatten(1).float().mean(dim=1, keepdim=True)
        conditioning = torch.cat(
            [3 * log_gain, self._estimate_noise_levels(whitened), 4 * missing_fraction], dim=1
        )
        conditioning = self.append_covariates(conditioning, covariates)
        leading = whitened[:, : self.feature_count] * self.relevance
        if self.repeat_filter and covariates is not None:
            whitened = self.repeat_filter(
                whitened, decode_repeat_counts(covariates, self.description)
            )
        return RegressionFeatures(
            vector=torch.cat([leading, conditioning], dim=1),
            conditioning=conditioning,
            linear_estimate=(whitened @ self.weights).view(len(y), *self.x_shape),
            y_standardized=centered / self.y_std,
            is_measured=is_measured,
        )

    def _fit_compressor(self, field: Tensor) -> None:
        compressor = self.compressor
        compressor.fit(field.flatten(1))
        scales = compressor.scale.view(-1, field.shape[-1])
        is_constant = compressor.is_constant.view_as(scales)
        largest = scales.masked_fill(is_constant, 0).amax(dim=0)
        is_small = (MAX_SCALE_RATIO * scales < largest) & ~is_constant
        # Declared noise gives all values of a channel one unit.
        has_mixed_units = is_small.any() & (self.description.noise is None)
        self.uses_compressor.copy_(compressor.is_compressed.any() | has_mixed_units)

    def _compress(self, field: Tensor) -> Tensor:
        if not self.is_robust:
            return field
        rows = field.flatten(1)
        rows = self.compressor(rows).where(self.uses_compressor, rows)
        # No row taught the weights of a constant value, so a measurement's own is ignored.
        return rows.where(~self.compressor.is_constant, 0 * rows).view(field.shape)

    def _fit_basis(self, field: Tensor) -> int:
        """Return the number of components that the rows support."""
        centered = (field - self.mean).flatten(1)
        count = min(self.basis.shape[1], max(1, len(field) // ROWS_PER_COMPONENT))
        self.basis[:, :count] = compute_principal_components(centered, count)
        basis = self.basis[:, : self.imputation_count]
        components = centered @ basis
        residuals = centered[:STATISTICS_ROWS] - components[:STATISTICS_ROWS] @ basis.T
        unexplained_variance = residuals.var() + (1 if self.description.noise else 1e-4)
        self.relative_variances.copy_(components.var(dim=0) / unexplained_variance)
        return count

    def _fit_weights(self, x: Tensor, signal: Tensor, noise: Tensor) -> None:
        """The noise is independent of x, so its sample correlation with x is left out."""
        row_count, component_count = signal.shape
        signal = signal.double()
        noise = noise.double()
        covariance = (signal.T @ signal + noise.T @ noise) / row_count
        covariance.diagonal().add_(1e-6)
        if self.repeat_filter:
            self.repeat_filter.fit(covariance, noise.T @ noise / row_count)
        cross_covariance = (signal.float().T @ x).double() / row_count
        weights = torch.linalg.solve(covariance, cross_covariance)
        # Each component's weights shrink by the fraction that sampling error explains.
        explained_variance = (weights * cross_covariance).sum()
        residual_variance = (x.square().sum() / row_count - explained_variance).clamp_min(0)
        sampling_variance = residual_variance * signal.var(dim=0) / row_count
        shrinkage = 1 - sampling_variance / weights.square().sum(dim=1).clamp_min(1e-30)
        self.weights[:component_count] = weights * shrinkage.clamp_min(0)[:, None]

    def _estimate_noise_levels(self, whitened: Tensor) -> Tensor:
        """Return the log power in two bands of weak components, which are mostly noise."""
        is_fitted = self.whitening > 0
        quantiles = is_fitted.cumsum(dim=0) / is_fitted.sum()
        bands = torch.stack([quantiles > 0.5, (quantiles > 0.125) & (quantiles <= 0.5)], dim=1)
        bands = (bands & is_fitted[:, None]).float()
        return ((whitened.square() @ bands + 4) / (bands.sum(dim=0) + 4)).log()

    def _impute(self, field: Tensor) -> Tensor:
        """Fill in the conditional mean under a Gaussian law of the leading components."""
        values, is_measured = fill_missing_with_zeros((field - self.mean).flatten(1))
        basis = self.basis[:, : self.imputation_count]
        precision = (basis.T * is_measured[:, None]) @ basis
        precision = precision + torch.diag(1 / self.relative_variances.clamp_min(1e-12) + 1e-6)
        components = torch.linalg.solve_ex(precision, values @ basis)[0]
        return values.where(is_measured, components @ basis.T).view_as(field) + self.mean

    def _center(self, field: Tensor) -> tuple[Tensor, Tensor]:
        """Return y minus its mean, and the logarithm of the gain that was divided out."""
        if not self.description.relative:
            return field - self.mean, field.new_zeros(len(field), 1)
        spatial_axes = tuple(range(-self.mean.ndim, -1))
        field = field - field.mean(dim=spatial_axes, keepdim=True)
        pattern = self.mean - self.mean.mean(dim=spatial_axes, keepdim=True)
        pattern_rms = compute_channel_rms(pattern.flatten()[:, None])
        gain = (compute_channel_rms(field.flatten(1).T) / pattern_rms).clamp_min(1e-6)
        return field / broadcast_per_example(gain, field) - pattern, gain.log()[:, None]


def _find_noise_floor(stds: Tensor, aspect_ratio: float) -> Tensor:
    """Mark the components within the Marchenko-Pastur band of white noise, if most are in it."""
    max_ratio = NOISE_FLOOR_MARGIN * (1 + math.sqrt(aspect_ratio))
    is_noise = (stds / stds.median()).log().abs() < math.log(max_ratio)
    has_signal = stds.max() > 2 * max_ratio * stds.median()
    return is_noise & has_signal & (is_noise.float().mean() > 0.5)


def compute_channel_rms(field: Tensor) -> Tensor:
    """Return the RMS of each entry of the last axis."""
    return field.square().flatten(0, -2).mean(dim=0).sqrt()
