"""Features at each knot: of a spectrum with any missing rows, and of its residual for a state."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from insonify_training.data.masking import fill_missing_with_zeros
from insonify_training.data.noise import compute_row_rms
from insonify_training.modalities.bubble_spectrum.spline_basis import SplineBasis
from insonify_training.nn.records import TensorRecord

WINDOW_WIDTHS = (0.012, 0.05, 0.2)
"""In log frequency."""
SMOOTHING_WIDTHS = (1.5, 5.0)
"""In knots."""
SPECTRUM_FEATURE_COUNT = 3 * len(WINDOW_WIDTHS)
PROPOSAL_COUNT = len(SMOOTHING_WIDTHS) + 2
RESIDUAL_FEATURE_COUNT = 2 * PROPOSAL_COUNT
CONDITIONING_SIZE = 3
MIN_NOISE_STD = 0.008
KNOTS_PER_PATCH = 8


class NormalizedSpectrum(NamedTuple):
    """A batch of spectra over their RMS, which only scales x, as the noise is relative too."""

    values: Tensor
    """Zero where missing."""
    measured_mask: Tensor
    rms: Tensor

    @classmethod
    def from_measurement(cls, y: Tensor) -> Self:
        rms = compute_row_rms(y)
        values, is_measured = fill_missing_with_zeros(y / rms)
        return cls(values, is_measured.float(), rms)

    @property
    def row_count(self) -> Tensor:
        return self.measured_mask.sum(dim=1, keepdim=True)

    def estimate_noise_std(self) -> Tensor:
        """Estimate it from the second differences of consecutive measured values."""
        ranks = self.measured_mask.cumsum(dim=1).long() * self.measured_mask.long()
        packed = self.values.new_zeros(len(ranks), 1 + ranks.shape[1])
        differences = packed.scatter_(1, ranks, self.values)[:, 1:].diff(n=2).abs()
        is_valid = torch.arange(differences.shape[1], device=ranks.device) < self.row_count - 2
        # The square root is robust to sharp peaks. For unit noise its mean is 1.287.
        root_sum = (differences.sqrt() * is_valid).sum(dim=1, keepdim=True) + 0.1
        mean_root = root_sum / (is_valid.sum(dim=1, keepdim=True) + 0.1)
        return (mean_root / 1.287).square().clamp_min(MIN_NOISE_STD)

    def compute_conditioning(self, noise_std: Tensor) -> Tensor:
        count = self.row_count
        return torch.cat([noise_std.log() + 2, count.log() / 2 - 2, 3 / count.sqrt()], dim=1)


class KnotFeatures(NamedTuple):
    """Both fields are [example, knot, channel]."""

    values: Tensor
    proposals: Tensor
    """Candidate changes to a state, which a network weights knot by knot."""


@dataclass(frozen=True)
class Likelihood(TensorRecord):
    """What the residual of a state needs of a spectrum."""

    values: Tensor
    measured_mask: Tensor
    noise_std: Tensor
    column_norms: Tensor
    """Of the operator for each knot, over the measured rows."""


class SpectrumFeatures(nn.Module):
    windows: Tensor
    squared_operator: Tensor
    smoothers: Tensor

    def __init__(self, basis: SplineBasis) -> None:
        super().__init__()
        self.basis = basis
        self.register_buffer("windows", basis.build_windows(WINDOW_WIDTHS), persistent=False)
        self.register_buffer("squared_operator", basis.operator.T.square(), persistent=False)
        self.register_buffer("smoothers", basis.build_smoothers(SMOOTHING_WIDTHS), persistent=False)

    def forward(self, spectrum: NormalizedSpectrum, noise_std: Tensor) -> KnotFeatures:
        windowed = torch.cat([spectrum.values, spectrum.measured_mask]) @ self.windows
        sums, counts = windowed.view(len(windowed), len(WINDOW_WIDTHS), -1).mT.chunk(2)
        means = sums / (counts + 0.01)
        errors = noise_std[..., None] * (counts + 0.01).rsqrt()
        # A fourth root like the state's, but linear where noise could change the sign.
        roots = means * (means.square() + errors.square()).log().mul(-3 / 8).exp()
        values = [2 * roots, _apply_symlog(means / errors) / 2, (30 * counts).log1p() / 3]
        return KnotFeatures(torch.cat(values, dim=-1), roots)

    def build_likelihood(self, spectrum: NormalizedSpectrum, noise_std: Tensor) -> Likelihood:
        column_norms = (spectrum.measured_mask @ self.squared_operator + 1e-8).sqrt()
        return Likelihood(spectrum.values, spectrum.measured_mask, noise_std, column_norms)

    def smooth(self, values: Tensor) -> Tensor:
        """Return [example, knot, width]."""
        return (values @ self.smoothers).view(len(values), len(SMOOTHING_WIDTHS), -1).mT

    def compute_residual_features(
        self, likelihood: Likelihood, state: Tensor, iteration_count: int = 1
    ) -> tuple[KnotFeatures, Tensor]:
        """Return features of the likelihood's gradient at `state`, and the RMS residual.

        The proposals are multiplicative updates: they scale each knot by the ratio of the measured
        to the predicted attenuation, both back-projected onto that knot.
        """
        noise_std = likelihood.noise_std
        floor = 2 * noise_std

        def back_project(spectra: Tensor) -> Tensor:
            return spectra @ self.basis.operator.T / likelihood.column_norms

        def predict(state: Tensor) -> Tensor:
            return self.basis.predict_attenuation(state) * likelihood.measured_mask

        measured = back_project(likelihood.values)
        attenuation = predict(state)
        predicted = back_project(attenuation).relu()
        squared_residual = (likelihood.values - attenuation).square().sum(dim=1, keepdim=True)
        residual = (squared_residual / likelihood.measured_mask.sum(dim=1, keepdim=True)).sqrt()
        updated = state
        for iteration in range(iteration_count):
            current = back_project(predict(updated)).relu() if iteration else predicted
            log_ratio = ((measured.relu() + floor) / (current + floor)).log()
            updated = updated * log_ratio.mul(0.4).clamp(-1, 0.5).exp()

        gradient = measured - predicted
        smooth_gradient, smooth_predicted = self.smooth(torch.cat([gradient, predicted])).chunk(2)
        gradients = torch.cat([gradient[..., None], smooth_gradient], dim=-1)
        levels = torch.cat([predicted[..., None], smooth_predicted], dim=-1).relu()
        ratios = (gradients / (levels + floor[..., None])).clamp(-0.9, 3).log1p() / 4
        proposals = torch.cat([state[..., None] * ratios, (updated - state)[..., None]], dim=-1)
        values = [
            _apply_symlog(gradients / noise_std[..., None]),
            _apply_symlog(30 * proposals),
            (predicted / noise_std).log1p()[..., None] / 2,
        ]
        return KnotFeatures(torch.cat(values, dim=-1), proposals), residual.clamp_min(MIN_NOISE_STD)


def combine_proposals(proposals: Tensor, output: Tensor) -> Tensor:
    """Sum the proposals with the weights in the last channels of a network's `output`."""
    return (proposals * output[..., -proposals.shape[-1] :]).sum(dim=-1)


def patchify_knots(values: Tensor) -> Tensor:
    """Reshape [example, knot, channel] to [example, 1, patch, channel]."""
    return values.reshape(len(values), 1, -1, KNOTS_PER_PATCH * values.shape[-1])


def unpatchify_knots(patches: Tensor) -> Tensor:
    return patches.reshape(len(patches), KNOTS_PER_PATCH * patches.shape[2], -1)


def _apply_symlog(values: Tensor) -> Tensor:
    return values.abs().log1p().copysign(values)
