"""The backbone for a spectrum: a U-Net that weights proposals from the likelihood's gradient."""

from typing import Any

import torch
from torch import Tensor, nn

from insonify_training.modalities.bubble_spectrum.encoder import SpectrumCondition
from insonify_training.modalities.bubble_spectrum.features import (
    CONDITIONING_SIZE,
    KNOTS_PER_PATCH,
    PROPOSAL_COUNT,
    SMOOTHING_WIDTHS,
    SpectrumFeatures,
    combine_proposals,
    patchify_knots,
    unpatchify_knots,
)
from insonify_training.nn.embeddings import SIGMA_EMBEDDING_SIZE, embed_sigma
from insonify_training.nn.interfaces import Backbone, Head, Prediction
from insonify_training.nn.layers import build_zero_linear
from insonify_training.nn.precision import use_mixed_precision
from insonify_training.nn.unet import UNet


class SpectrumBackbone(Backbone[SpectrumCondition]):
    def __init__(self, features: SpectrumFeatures, width: int) -> None:
        super().__init__()
        self.features = features
        self.input = nn.Linear(KNOTS_PER_PATCH * (2 + PROPOSAL_COUNT), width)
        self.unet = UNet(width, (1, 2, 1), SIGMA_EMBEDDING_SIZE + CONDITIONING_SIZE + 1, dim=1)
        output_channels = 1 + PROPOSAL_COUNT + 2 * len(SMOOTHING_WIDTHS)
        self.output = build_zero_linear(width, KNOTS_PER_PATCH * output_channels)

    def forward(
        self, state: Tensor, sigma: Tensor, condition: SpectrumCondition, head: Head[Any, Any]
    ) -> Prediction[Any]:
        observation = head.observe(state, sigma, condition.estimate)
        mean = observation.state_mean
        features, _ = self.features.compute_residual_features(condition.likelihood, mean)
        smooth_state, smooth_mean = self.features.smooth(torch.cat([state, mean])).chunk(2)
        # Proposals are scaled to the size of the correction that is expected at this noise level.
        proposals = torch.cat([features.proposals, smooth_mean - mean[..., None]], dim=-1)
        limit = 3 * condition.estimate.std.detach() * observation.target_std
        proposals = 3 * (proposals / limit[..., None]).tanh()
        detail_scale = observation.shrinkage / observation.target_std
        details = ((state[..., None] - smooth_state) * detail_scale[..., None]).clamp(-8, 8)
        gradients = features.values[..., : PROPOSAL_COUNT - 1]
        inputs = torch.cat([observation.features, details[..., :1], gradients], dim=-1)
        embedding = embed_sigma(sigma).expand(len(state), -1)
        with use_mixed_precision(state.device, on_cpu=True):
            hidden = condition.context + self.input(patchify_knots(inputs))
            hidden = self.unet(hidden, torch.cat([embedding, condition.conditioning], dim=1))
        output = unpatchify_knots(self.output(hidden.float()))
        correction = combine_proposals(torch.cat([proposals, details], dim=-1), output)
        return Prediction(observation, output[..., 0] + correction)
