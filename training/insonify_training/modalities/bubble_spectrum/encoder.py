"""The encoder for a spectrum. Its second stage corrects the first from that one's residual."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from insonify_training.modalities.bubble_spectrum.features import (
    CONDITIONING_SIZE,
    KNOTS_PER_PATCH,
    PROPOSAL_COUNT,
    RESIDUAL_FEATURE_COUNT,
    SMOOTHING_WIDTHS,
    SPECTRUM_FEATURE_COUNT,
    WINDOW_WIDTHS,
    Likelihood,
    NormalizedSpectrum,
    SpectrumFeatures,
    combine_proposals,
    patchify_knots,
    unpatchify_knots,
)
from insonify_training.modalities.bubble_spectrum.head import SplineHead
from insonify_training.nn.interfaces import Condition, Encoder, EncoderOutput
from insonify_training.nn.layers import build_zero_linear, normalize_rms
from insonify_training.nn.precision import use_mixed_precision
from insonify_training.nn.unet import UNet

MULTIPLICATIVE_ITERATIONS = 3
"""They sharpen the narrow peaks of the first stage."""


@dataclass(frozen=True)
class SpectrumCondition(Condition):
    conditioning: Tensor
    likelihood: Likelihood


class SpectrumEncoder(Encoder[SplineHead, SpectrumCondition]):
    def __init__(self, features: SpectrumFeatures, width: int) -> None:
        super().__init__()
        self.features = features
        positions = torch.linspace(-1, 1, features.basis.knot_count // KNOTS_PER_PATCH)
        self.position_embedding = nn.Parameter(0.3 * positions[:, None] * torch.randn(width))
        self.stem = nn.Linear(KNOTS_PER_PATCH * SPECTRUM_FEATURE_COUNT, width)
        self.first_unet = UNet(width, (1, 1, 0), CONDITIONING_SIZE, dim=1)
        self.first_output = build_zero_linear(width, KNOTS_PER_PATCH * (2 + len(WINDOW_WIDTHS)))
        self.residual_stem = nn.Linear(KNOTS_PER_PATCH * (RESIDUAL_FEATURE_COUNT + 1), width)
        self.second_unet = UNet(width, (1, 1, 1), CONDITIONING_SIZE + 1, dim=1)
        output_channels = 2 + PROPOSAL_COUNT + len(SMOOTHING_WIDTHS)
        self.second_output = build_zero_linear(width, KNOTS_PER_PATCH * output_channels)
        self.context = nn.Linear(width, width)
        self.estimate_projection = nn.Linear(2 * KNOTS_PER_PATCH, width)

    def fit(self, x: Tensor, y_clean: Tensor, head: SplineHead) -> None:
        """Each spectrum is normalized by its own RMS, so there is nothing to fit."""

    def forward(
        self, y: Tensor, head: SplineHead, covariates: Tensor | None = None
    ) -> SpectrumCondition:
        spectrum = NormalizedSpectrum.from_measurement(y)
        noise_std = spectrum.estimate_noise_std()
        conditioning = spectrum.compute_conditioning(noise_std)
        features = self.features(spectrum, noise_std)
        with use_mixed_precision(y.device, on_cpu=True):
            hidden = self.stem(patchify_knots(features.values)) + self.position_embedding
            hidden = self.first_unet(hidden, conditioning).float()
        output = unpatchify_knots(self.first_output(hidden))
        correction = output[..., 0] + combine_proposals(features.proposals, output)
        mean = features.proposals[..., 1] + 0.25 * correction
        raw_std = output[..., 1]
        first = head.build_estimate(EncoderOutput(torch.stack([mean, raw_std], dim=-1)))

        likelihood = self.features.build_likelihood(spectrum, noise_std)
        state = mean.detach()
        features, residual = self.features.compute_residual_features(
            likelihood, state, MULTIPLICATIVE_ITERATIONS
        )
        conditioning = torch.cat([conditioning, (residual / noise_std).log()], dim=1)
        inputs = patchify_knots(torch.cat([features.values, 2 * state[..., None]], dim=-1))
        with use_mixed_precision(y.device, on_cpu=True):
            hidden = self.second_unet(hidden + self.residual_stem(inputs), conditioning).float()
        output = unpatchify_knots(self.second_output(hidden))
        smoothing = self.features.smooth(state) - state[..., None]
        proposals = torch.cat([features.proposals, smoothing], dim=-1)
        mean = mean + first.std.detach() * output[..., 0] + combine_proposals(proposals, output)
        raw_std = raw_std + output[..., 1]
        second = head.build_estimate(EncoderOutput(torch.stack([mean, raw_std], dim=-1)))

        summary = patchify_knots(torch.stack([2 * mean, second.std.log() + 3], dim=-1).detach())
        context = self.context(normalize_rms(hidden)) + self.estimate_projection(summary)
        estimate = replace(second, rms=spectrum.rms, first_stage=first)
        return SpectrumCondition(estimate, context, conditioning, likelihood)
