"""A bank of matched filters over the principal components of y.

Whitened components alone either discard the weak ones or amplify their noise. A likelihood-weighted
mean of noise-free templates uses hundreds of components, and returns a few with little noise.
"""

import math

import torch
from torch import Tensor, nn

from insonify_sims.problem import Description, GaussianNoise
from insonify_training.data.masking import fill_missing_with_zeros
from insonify_training.nn.pca import approximate_principal_components

MATCHED_COMPONENTS = 400
FEATURE_COMPONENTS = 48
SCREENING_COMPONENTS = 8
PCA_ROWS = 4000
TEMPLATE_COUNT = 1024
ROWS_PER_TEMPLATE = 8
"""Most training rows must not be templates, or they would differ from a new measurement."""


class MatchedFilterBank(nn.Module):
    """Internally y is in units of the geometric mean of the noise's range of std."""

    mean: Tensor
    noise_std: Tensor
    basis: Tensor
    variances: Tensor
    templates: Tensor
    """[template, component]."""
    template_bias: Tensor
    spacing_variance: Tensor
    """Mean squared distance from a training row to its nearest template."""
    full_templates: Tensor
    """[template, value of y], for measurements with missing values."""

    def __init__(self, description: Description) -> None:
        super().__init__()
        noise = description.noise
        assert isinstance(noise, GaussianNoise)
        value_count = math.prod(description.y.shape)
        noise_std = math.sqrt(math.prod(noise.std_range))
        self.noise_variance_range = [(std / noise_std) ** 2 for std in noise.std_range]
        component_count = min(MATCHED_COMPONENTS, value_count)
        self.feature_count = min(FEATURE_COMPONENTS, component_count)
        self.register_buffer("noise_std", torch.tensor(noise_std))
        self.register_buffer("mean", torch.zeros(value_count))
        self.register_buffer("basis", torch.zeros(value_count, component_count))
        self.register_buffer("variances", torch.zeros(self.feature_count))
        self.register_buffer("templates", torch.zeros(TEMPLATE_COUNT, component_count))
        self.register_buffer("template_bias", torch.zeros(TEMPLATE_COUNT))
        self.register_buffer("spacing_variance", torch.ones(()))
        self.accepts_missing = description.missing > 0
        if self.accepts_missing:
            self.register_buffer("full_templates", torch.zeros(TEMPLATE_COUNT, value_count))
        self.log_temperature = nn.Parameter(torch.tensor(math.log(0.5)))
        self.template_features = nn.Parameter(torch.zeros(TEMPLATE_COUNT, self.feature_count))

    @torch.no_grad()
    def fit(self, y_clean: Tensor) -> None:
        self.mean.copy_(y_clean.flatten(1).mean(dim=0))
        rows = (y_clean.flatten(1) - self.mean).div_(self.noise_std)
        rank = min(self.basis.shape[1], len(rows))
        self.basis[:, :rank] = approximate_principal_components(rows[:PCA_ROWS], rank)
        components = rows @ self.basis
        self.variances.copy_(components[:, : self.feature_count].var(dim=0))

        max_count = min(TEMPLATE_COUNT, len(rows) // ROWS_PER_TEMPLATE)
        indices, squared_distances = _sample_farthest_points(components, max_count)
        self.templates[: len(indices)] = components[indices]
        self.template_bias.copy_(-self.templates.square().sum(dim=1) / 2)
        self.template_bias[len(indices) :] = -1e30
        if self.accepts_missing:
            self.full_templates.copy_(self.templates @ self.basis.T)
        self.spacing_variance.copy_(squared_distances.mean())
        self.template_features.copy_(self._whiten(self.templates))

    def forward(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features, and the logarithm of the noise's variance."""
        centered = (y.flatten(1) - self.mean) / self.noise_std
        if self.accepts_missing:
            return self._match_with_missing(*fill_missing_with_zeros(centered))
        components = centered @ self.basis
        noise_variance = self._estimate_noise_variance(centered, components)
        scores = torch.addmm(self.template_bias, components, self.templates.T)
        weights = self._compute_weights(scores, noise_variance)
        return self._compute_features(weights, components), noise_variance.log()

    def _match_with_missing(self, centered: Tensor, is_measured: Tensor) -> tuple[Tensor, Tensor]:
        """Match the measured values alone. Missing ones count as additional noise, in proportion
        to how much the likely templates differ there."""
        measured_fraction = is_measured.float().mean(dim=1, keepdim=True)
        missing_mask = 1 - is_measured.float()
        squared_templates = self.full_templates.square()
        bias = torch.addmm(self.template_bias, missing_mask, squared_templates.T, alpha=0.5)
        scores = torch.addmm(bias, centered @ self.basis, self.templates.T)
        with torch.no_grad():
            weights = self._compute_weights(scores, self.noise_variance_range[1], measured_fraction)
            expected = weights @ self.full_templates
            variance = (weights @ squared_templates - expected.square()).clamp_min(0) + 1e-4
            missing_variance = (variance * missing_mask).sum(dim=1, keepdim=True)
            information_fraction = 1 - missing_variance / variance.sum(dim=1, keepdim=True)
        imputed = centered + missing_mask * expected
        components = imputed @ self.basis
        noise_variance = self._estimate_noise_variance(imputed, components, measured_fraction)
        weights = self._compute_weights(scores, noise_variance, information_fraction)
        effective_variance = noise_variance / information_fraction.clamp_min(1e-3)
        return self._compute_features(weights, components), effective_variance.log()

    def _compute_weights(
        self, scores: Tensor, noise_variance: Tensor | float, fraction: Tensor | float = 1
    ) -> Tensor:
        # The templates' spacing widens the likelihood, so that neighbors share the weight.
        variance = noise_variance + fraction * self.spacing_variance * self.log_temperature.exp()
        scores = (scores - scores.amax(dim=1, keepdim=True)).clamp_min(-1e9)
        return (scores / variance).clamp_min(-30).softmax(dim=1)

    def _compute_features(self, weights: Tensor, components: Tensor) -> Tensor:
        # Where templates are far apart, as in a high-dimensional prior, y itself gets the weight.
        direct_weight = (self.spacing_variance / (self.variances.sum() + 1e-12)).clamp_max(1)
        return (weights @ self.template_features).lerp(self._whiten(components), direct_weight)

    def _whiten(self, components: Tensor) -> Tensor:
        return components[:, : self.feature_count] * (self.variances + 4).rsqrt()

    def _estimate_noise_variance(
        self, centered: Tensor, components: Tensor, measured_fraction: Tensor | float = 1
    ) -> Tensor:
        """The power outside the components is noise, so the user need not state its level."""
        degrees_of_freedom = max(1, self.basis.shape[0] - self.basis.shape[1])
        residual_power = centered.square().sum(dim=1) - components.square().sum(dim=1)
        variance = residual_power[:, None] / (degrees_of_freedom * measured_fraction)
        return variance.clamp(*self.noise_variance_range)


def _sample_farthest_points(points: Tensor, max_count: int) -> tuple[list[int], Tensor]:
    """Return the selected indices, and each point's squared distance to the nearest of them."""
    squared_norms = points.square().sum(dim=1)
    leading = points[:, :SCREENING_COMPONENTS].T.contiguous()
    squared_distances = torch.full_like(squared_norms, torch.inf)
    # A prior with few outcomes runs out of points that differ by more than rounding.
    tolerance = 1e-5 * squared_norms.max()
    indices: list[int] = []
    while len(indices) < max_count and squared_distances.max() > tolerance:
        index = int(squared_distances.argmax())
        indices.append(index)
        # The leading components give a lower bound that excludes most points.
        lower_bounds = (leading - leading[:, index, None]).square().sum(dim=0)
        nearby = (lower_bounds < squared_distances).nonzero()[:, 0]
        exact = squared_norms[nearby] + squared_norms[index] - 2 * (points[nearby] @ points[index])
        squared_distances[nearby] = squared_distances[nearby].minimum(exact.clamp_min(0))
    return indices, squared_distances
