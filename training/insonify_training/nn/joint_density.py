"""A learned joint density of scalars and a short measurement, as prior times likelihood.

A forward model is often far simpler than its inverse, and is then learned from fewer rows.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from insonify_sims.problem import Description
from insonify_training.data.noise import add_noise
from insonify_training.nn.features.compression import TailCompressor
from insonify_training.nn.layers import GatedBlock, build_zero_linear
from insonify_training.nn.mixture import MixtureLayout
from insonify_training.nn.patching import FieldLayout
from insonify_training.nn.scalar_codec import ScalarCodec

MAX_CORRELATED_SIZE = 12
"""Up to so many values of y, their correlation depends on x. Beyond, one matrix serves all x."""
MAX_LIKELIHOOD_OUTPUTS = 160
MAX_PRIOR_OUTPUTS = 256
DEPTH = 3
EDGE_FRACTION = 1e-4


class JointDensity(nn.Module):
    """Both factors are conditional on the covariates. Log densities omit constants."""

    slopes: Tensor
    """Of the linear regression of the standardized y on x, with the offsets last."""
    residual_std: Tensor
    shear_threshold: Tensor
    """Smaller entries of the matrix are taken for sampling error, and dropped."""

    def __init__(self, description: Description, width: int) -> None:
        super().__init__()
        self.noise = description.noise
        self.y_layout = FieldLayout(description.y)
        x_size, y_size = description.x.float_count, description.y.float_count
        covariate_count = description.covariates.size
        self.compressor = TailCompressor(y_size)
        self.layout = MixtureLayout(y_size, MAX_LIKELIHOOD_OUTPUTS, y_size <= MAX_CORRELATED_SIZE)
        self.layers = nn.Sequential(
            nn.Linear(x_size + covariate_count, width), *(GatedBlock(width) for _ in range(DEPTH))
        )
        self.output = build_zero_linear(width, self.layout.output_size)
        if not self.layout.is_correlated:
            self.shear = nn.Parameter(torch.zeros(y_size, y_size))
        self.register_buffer("shear_threshold", torch.zeros(()))
        self.prior_layout = MixtureLayout(x_size, MAX_PRIOR_OUTPUTS)
        self.prior_layers = nn.Sequential()
        if covariate_count:
            self.prior_layers += nn.Sequential(
                nn.Linear(1 + covariate_count, width), GatedBlock(width)
            )
        self.prior_output = build_zero_linear(
            width if covariate_count else 1, self.prior_layout.output_size
        )
        self.register_buffer("slopes", torch.zeros(x_size + 1, y_size))
        self.register_buffer("residual_std", torch.ones(y_size))

    @torch.no_grad()
    def fit(self, values: Tensor, y_clean: Tensor, codec: ScalarCodec) -> None:
        rows = self.y_layout.pack(add_noise(y_clean, self.noise, None)).flatten(1)
        self.compressor.fit(rows)
        targets = self.compressor(rows).double()
        design = torch.cat([codec.compressor(values), torch.ones_like(values[:, :1])], 1).double()
        gram = design.T @ design
        gram.diagonal().add_(1e-6 * len(design))
        slopes = torch.linalg.solve(gram, design.T @ targets)
        self.slopes.copy_(slopes)
        self.residual_std.copy_((targets - design @ slopes).std(dim=0).clamp_min(1e-4))

    def forward(
        self, states: Tensor, values: Tensor, y: Tensor, covariates: Tensor, codec: ScalarCodec
    ) -> Tensor:
        """Return log p(state, y) as [batch, point], and NaN where y has missing values.

        `states` and their decoded `values` are [batch, point, scalar].
        """
        rows = self.compressor(self.y_layout.pack(y).flatten(1))
        log_likelihood = self._compute_log_likelihood(
            codec.compressor(values), rows.nan_to_num(0), covariates
        )
        log_density = log_likelihood + self._compute_log_prior(states, covariates, codec.bounds)
        return log_density.masked_fill(rows.isnan().any(dim=1, keepdim=True), torch.nan)

    def _compute_log_likelihood(self, inputs: Tensor, rows: Tensor, covariates: Tensor) -> Tensor:
        linear = inputs @ self.slopes[:-1] + self.slopes[-1]
        residuals = ((rows[:, None] - linear) / self.residual_std).flatten(0, 1)[:, None]
        features = torch.cat([inputs, covariates[:, None].expand(*inputs.shape[:2], -1)], dim=2)
        mixture = self.layout(self.output(self.layers(features.flatten(0, 1))))
        if not self.layout.is_correlated:
            # Scaled, since an optimizer's step moves all of a column's entries at once.
            shear = self.shear.triu(1) * len(self.shear) ** -0.5
            shear = shear * (shear.abs() >= self.shear_threshold)
            mixture = replace(mixture, means=mixture.means - (residuals - mixture.means) @ shear)
        log_density = mixture.compute_log_density(residuals, ~self.compressor.is_constant)
        return log_density.view(inputs.shape[:2])

    def _compute_log_prior(self, states: Tensor, covariates: Tensor, bounds: Tensor) -> Tensor:
        """The mixture is over the probits of the states, in which a uniform prior is normal."""
        fractions = (states - bounds[0]) / (bounds[1] - bounds[0])
        probits = (2 * fractions.clamp(EDGE_FRACTION, 1 - EDGE_FRACTION) - 1).erfinv() * 2**0.5
        inputs = torch.cat([covariates, covariates.new_ones(len(covariates), 1)], dim=1)
        # Without covariates, all rows share one mixture.
        inputs = inputs if covariates.shape[1] else inputs[:1]
        mixture = self.prior_layout(self.prior_output(self.prior_layers(inputs)))
        log_density = mixture.compute_log_density(probits.view(len(inputs), -1, states.shape[2]))
        return log_density.view(states.shape[:2]) + probits.square().sum(dim=2) / 2
