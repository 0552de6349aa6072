"""The encoder and the denoiser for a field whose posterior has separate modes.

One initial estimate would lie between the modes, with an error as large as their distance. The
backbone alone would then have to choose a mode, reach it and resolve it. Here the encoder gives
several estimates and their probabilities. Each sample draws one, and diffusion runs around it.
This factorization is exact for any assignment of the training examples to the estimates.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from insonify_sims.problem import Quantity
from insonify_training.data.batches import Batch
from insonify_training.nn.conditional_denoiser import ConditionalDenoiser
from insonify_training.nn.encoders.grid import GridEncoder
from insonify_training.nn.features.base import FeatureExtractor
from insonify_training.nn.interfaces import Condition, EncoderOutput, Head
from insonify_training.nn.layers import build_zero_linear, normalize_rms
from insonify_training.nn.mixture import pick_indices
from insonify_training.nn.patching import broadcast_over_space, get_spatial_axes, unpatchify
from insonify_training.nn.records import map_tensors
from insonify_training.nn.score_network import NormalSampler

ASSIGNMENT_EXPONENT = 8.0
"""A component's responsibility for an example falls with this power of its squared error."""
MIN_SQUARED_ERROR = 1e-4


@dataclass(frozen=True)
class MixtureCondition(Condition):
    """The inherited fields are those of the most probable component."""

    components: Condition
    """Its tensors are [batch, component, ...]."""
    logits: Tensor


class MultimodalEncoder(GridEncoder):
    def __init__(
        self,
        x: Quantity,
        extractor: FeatureExtractor,
        head: Head[Any, Any],
        width: int,
        depths: Sequence[int],
        component_count: int,
    ) -> None:
        super().__init__(x, extractor, head, width, depths)
        # With zero weights, the random assignment of examples breaks the components' symmetry.
        self.output = build_zero_linear(width, component_count * self.output.out_features)
        self.logit_output = build_zero_linear(width, component_count)
        self.component_embedding = nn.Parameter(0.3 * torch.randn(component_count, width))

    def build_condition(
        self,
        hidden: Tensor,
        linear_estimate: Tensor,
        head: Head[Any, Any],
        covariates: Tensor | None,
    ) -> MixtureCondition:
        count = len(self.component_embedding)
        patches = self.output(hidden).unflatten(-1, (count, -1)).movedim(-2, 1).flatten(0, 1)
        values = unpatchify(patches, self.patch, self.shape)
        linear_estimate = linear_estimate.repeat_interleave(count, dim=0)
        if covariates is not None:
            covariates = covariates.repeat_interleave(count, dim=0)
        estimate = head.build_estimate(
            EncoderOutput(values, linear_estimate, covariates=covariates)
        )
        hidden = normalize_rms(hidden)
        embedding = broadcast_over_space(self.component_embedding, hidden)
        context = (self.context(hidden)[:, None] + embedding).flatten(0, 1)
        components = map_tensors(
            lambda tensor: tensor.unflatten(0, (-1, count)), Condition(estimate, context)
        )
        logits = self.logit_output(hidden.mean(dim=get_spatial_axes(hidden)))
        likeliest = _select_components(components, logits.argmax(dim=1))
        return MixtureCondition(likeliest.estimate, likeliest.context, components, logits)


class MultimodalDenoiser(ConditionalDenoiser):
    """Its encoder is a `MultimodalEncoder`, and its batches have one uniform value."""

    def draw_latents(self, condition: Condition, draw_normal: NormalSampler) -> Condition:
        assert isinstance(condition, MixtureCondition)
        uniform = torch.special.ndtr(draw_normal([1]))
        return _draw_components(condition.components, condition.logits, uniform)

    def forward(self, batch: Batch) -> Tensor:
        condition, state = self.encoder.encode_training_batch(batch, self.head)
        log_weights = condition.logits.log_softmax(dim=1)
        # The log-likelihoods of components with heavy tails: those on one mode share its examples.
        errors = self._compute_squared_errors(condition.components, state)
        log_joint = log_weights - ASSIGNMENT_EXPONENT * (errors / MIN_SQUARED_ERROR).log1p()
        component = _draw_components(condition.components, log_joint, batch.uniform)
        mixture_loss = -log_joint.logsumexp(dim=1).mean() / ASSIGNMENT_EXPONENT
        return self.compute_loss(batch, component, state) + mixture_loss

    @torch.no_grad()
    def _compute_squared_errors(self, components: Condition, state: Tensor) -> Tensor:
        """Return the mean squared error of each component's mean, as [batch, component]."""
        flat = map_tensors(lambda tensor: tensor.flatten(0, 1), components)
        means = self.head.compute_mean(flat.estimate).unflatten(0, (len(state), -1))
        return (means - state[:, None]).square().flatten(2).mean(dim=2)


def _draw_components(components: Condition, log_weights: Tensor, uniform: Tensor) -> Condition:
    return _select_components(components, pick_indices(log_weights, uniform)[:, 0])


def _select_components(components: Condition, indices: Tensor) -> Condition:
    rows = torch.arange(len(indices), device=indices.device)
    return map_tensors(lambda tensor: tensor[rows, indices], components)
