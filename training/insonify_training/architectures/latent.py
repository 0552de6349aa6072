"""The architecture for a real image that few parameters determine."""

from dataclasses import replace
from typing import Any

from insonify_sims.problem import Description
from insonify_training.architectures.field_options import FieldOptions
from insonify_training.nn.backbones.latent import LatentBackbone
from insonify_training.nn.conditional_denoiser import ConditionalDenoiser
from insonify_training.nn.encoders.latent import LatentEncoder
from insonify_training.nn.features.matched_filter import ROWS_PER_TEMPLATE, TEMPLATE_COUNT
from insonify_training.nn.heads import bernoulli
from insonify_training.nn.heads.diagonal_gaussian import DiagonalGaussianHead
from insonify_training.nn.interfaces import Head
from insonify_training.nn.patching import PATCH_PIXELS, PatchLayout
from insonify_training.nn.score_network import NetworkTraits


def build_latent_network(
    description: Description, width: int, options: FieldOptions
) -> ConditionalDenoiser:
    """Compose matched filters, a latent code and a decoder that both passes share."""
    x = description.x
    traits = NetworkTraits(
        floats_per_pixel=max(2, width // PATCH_PIXELS),
        fit_row_count=TEMPLATE_COUNT * ROWS_PER_TEMPLATE,
    )
    head: Head[Any, Any]
    if phases := options.phases or x.phases:
        head = bernoulli.BernoulliHead(phases, PatchLayout(x.shape))
        traits = replace(traits, sigma_min=bernoulli.SIGMA_MIN)
    else:
        head = DiagonalGaussianHead(PatchLayout(x.shape))
    encoder = LatentEncoder(description, head, width)
    backbone = LatentBackbone(encoder.decoder, width)
    return ConditionalDenoiser(description, encoder, backbone, head, traits)
