"""Calibrated samples around any point estimate of a size distribution.

A small network predicts the truth's quantiles at each radius, from the nearby estimate, the noise
and the density of measured rows. A Gaussian copula joins the radii into whole samples.
Densities are divided by the spectrum's RMS throughout.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from insonify_sims.problem import BubbleCloud
from insonify_training.modalities.bubble_spectrum.features import (
    CONDITIONING_SIZE,
    WINDOW_WIDTHS,
    NormalizedSpectrum,
)
from insonify_training.modalities.bubble_spectrum.spline_basis import (
    ROOT_DEGREE,
    SplineBasis,
    invert_root,
)
from insonify_training.nn.layers import build_zero_linear

Z_SCORES = torch.linspace(-2.5, 2.5, 11)
"""Of the quantiles that are fitted."""
MAX_Z_SCORE = 2.75
SMOOTHING_WIDTHS = (1.5, 5.0, 20.0)
FEATURE_COUNT = 5 + 2 * len(SMOOTHING_WIDTHS) + len(WINDOW_WIDTHS) + CONDITIONING_SIZE
HIDDEN_SIZE = 48
MODE_COUNT = 256
BLOCK_SIZE = 256
FIT_STEPS = 3000
FIT_BATCH_SIZE = 2048
MIN_ROOT = 0.03
"""A smaller root means no bubbles, whose rank among the samples is meaningless."""


class QuantileCopula(nn.Module):
    modes: Tensor
    """[mode, radius]: a factor of the z-scores' correlation."""
    residual_std: Tensor
    """Of each z-score, independently of the modes."""
    smoothers: Tensor
    windows: Tensor
    nearest_radii: Tensor

    def __init__(self, cloud: BubbleCloud) -> None:
        super().__init__()
        self.basis = SplineBasis(cloud)
        self.quantile_network = nn.Sequential(
            nn.Linear(FEATURE_COUNT, HIDDEN_SIZE),
            nn.SiLU(),
            nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE),
            nn.SiLU(),
            build_zero_linear(HIDDEN_SIZE, len(Z_SCORES) + len(SMOOTHING_WIDTHS)),
        ).requires_grad_(False)
        self.register_buffer("modes", torch.zeros(MODE_COUNT, cloud.radius_count))
        self.register_buffer("residual_std", torch.zeros(cloud.radius_count))
        derived_buffers = {
            "smoothers": self.basis.build_smoothers(SMOOTHING_WIDTHS),
            "windows": self.basis.build_windows(WINDOW_WIDTHS),
            "nearest_radii": self.basis.interpolation.argmax(dim=1),
        }
        for name, values in derived_buffers.items():
            self.register_buffer(name, values, persistent=False)

    @property
    def latent_size(self) -> int:
        """The number of normal values that one sample takes."""
        return MODE_COUNT + len(self.residual_std)

    def compute_features(self, y: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        """Return [example, knot, feature] for an ensemble's `mean` and `std`."""
        spectrum = NormalizedSpectrum.from_measurement(y)
        knot_count = self.basis.knot_count
        root = self.basis.take_root(mean)[:, self.nearest_radii]
        upper_root = self.basis.take_root(mean + std)[:, self.nearest_radii]
        pointwise = [
            2 * root,
            (root + 0.02).log() + 1,
            (upper_root - root + 1e-3).log() / 2 + 2,
            torch.linspace(-2, 2, knot_count, device=y.device).expand_as(root),
            root.amax(dim=1, keepdim=True).expand_as(root),
        ]
        conditioning = spectrum.compute_conditioning(spectrum.estimate_noise_std())
        smoothed = (invert_root(root) @ self.smoothers).clamp_min(1e-12).pow(1 / ROOT_DEGREE)
        smoothing = smoothed.view(len(y), -1, knot_count).mT - root[..., None]
        row_density = (30 * spectrum.measured_mask @ self.windows).log1p() / 3
        features = [
            torch.stack(pointwise, dim=-1),
            conditioning[:, None].expand(-1, knot_count, -1),
            (30 * smoothing).asinh(),
            row_density.view(len(y), -1, knot_count).mT,
            smoothing,
        ]
        return torch.cat(features, dim=-1)

    def forward(self, features: Tensor) -> Tensor:
        """Return the roots of the quantiles, [example, z-score, radius]."""
        return self._predict_at_knots(features).mT @ self.basis.interpolation

    def sample(self, quantiles: Tensor, latent: Tensor) -> Tensor:
        z = (latent[:, MODE_COUNT:] * self.residual_std).addmm(latent[:, :MODE_COUNT], self.modes)
        position = (z.clamp(-MAX_Z_SCORE, MAX_Z_SCORE) - Z_SCORES[0]) / (Z_SCORES[1] - Z_SCORES[0])
        index = position.floor().clamp(0, len(Z_SCORES) - 2)
        lower = quantiles.gather(1, index.long()[:, None])[:, 0]
        upper = quantiles.gather(1, index.long()[:, None] + 1)[:, 0]
        return invert_root(lower.lerp(upper, position - index)) / self.basis.strengths

    def fit(self, features: Tensor, x: Tensor, generator: torch.Generator) -> None:
        truth = self.basis.take_root(x)
        knot_truth = truth[:, self.nearest_radii].view(-1, 1)
        self._fit_quantiles(features.flatten(0, 1), knot_truth, generator)
        blocks = zip(features.split(BLOCK_SIZE), truth.split(BLOCK_SIZE), strict=True)
        z = torch.cat([_compute_z_scores(self(inputs), roots) for inputs, roots in blocks])
        z = z * (truth > MIN_ROOT)
        z /= z.norm(dim=0).clamp_min(1e-12)
        variances, vectors = torch.linalg.eigh(z.T @ z)
        modes = (variances.relu().sqrt() * vectors).T[-MODE_COUNT:]
        self.modes[: len(modes)] = modes
        self.residual_std.copy_((1 - modes.square().sum(dim=0)).relu().sqrt())

    @torch.enable_grad()
    def _fit_quantiles(self, features: Tensor, truth: Tensor, generator: torch.Generator) -> None:
        self.quantile_network.requires_grad_()
        optimizer = torch.optim.Adam(self.quantile_network.parameters(), fused=True)
        z = Z_SCORES.to(features.device)
        levels = torch.special.ndtr(z)
        weights = (z.square() / 4).exp()
        # Peaks are oversampled, as they are few among the knots and matter most.
        cumulative = (0.5 + features[:, 0].square()).double().cumsum(dim=0)
        for step in range(FIT_STEPS):
            optimizer.param_groups[0]["lr"] = 0.01 * min(step / 50, 1 - step / FIT_STEPS)
            uniform = torch.rand(FIT_BATCH_SIZE, generator=generator, device=z.device)
            indices = torch.searchsorted(cumulative, uniform * cumulative[-1])
            quantiles = self._predict_at_knots(features[indices])
            errors = truth[indices] - quantiles
            # The pinball loss is relative to the interval's width, so that narrow ones count too.
            width = (quantiles[:, -1:] - quantiles[:, :1]).detach() + 0.05
            loss = (weights * torch.maximum(levels * errors, (levels - 1) * errors) / width).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        self.quantile_network.requires_grad_(False).zero_grad()

    def _predict_at_knots(self, features: Tensor) -> Tensor:
        output = self.quantile_network(features)
        shift, log_increments, gates = output.tensor_split([1, len(Z_SCORES)], dim=-1)
        offsets = F.pad((log_increments - 4).clamp_max(-1).exp().cumsum(dim=-1), (1, 0))
        smoothing = (gates * features[..., -len(SMOOTHING_WIDTHS) :]).sum(dim=-1, keepdim=True)
        median = features[..., :1] / 2 + smoothing + 0.1 * shift
        return median + offsets - offsets[..., len(Z_SCORES) // 2, None]


def _compute_z_scores(quantiles: Tensor, truth: Tensor) -> Tensor:
    """Return the truth's position among its quantiles, as a standard normal value."""
    fractions = (truth[:, None] - quantiles[:, :-1]) / quantiles.diff(dim=1).clamp_min(1e-9)
    return Z_SCORES[0] + (Z_SCORES[1] - Z_SCORES[0]) * fractions.clamp(0, 1).sum(dim=1)
