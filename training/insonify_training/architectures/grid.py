"""The general architecture for a line, an image or a volume, from any measurement."""

import math
from typing import Any

from insonify_sims.problem import Description
from insonify_training.architectures.field_options import FieldOptions
from insonify_training.nn.backbones.unet import UNetBackbone
from insonify_training.nn.conditional_denoiser import ConditionalDenoiser
from insonify_training.nn.constants import ConstantValues
from insonify_training.nn.encoders.grid import GridEncoder
from insonify_training.nn.features.base import FeatureExtractor
from insonify_training.nn.features.grid import GridFeatureExtractor
from insonify_training.nn.heads import bernoulli, categorical
from insonify_training.nn.heads.background import BackgroundHead
from insonify_training.nn.heads.wiener import WienerHead
from insonify_training.nn.interfaces import Head
from insonify_training.nn.multimodal import MultimodalDenoiser, MultimodalEncoder
from insonify_training.nn.patching import (
    FieldLayout,
    count_patches,
    get_patch_shape,
    get_spatial_shape,
)
from insonify_training.nn.score_network import NetworkTraits
from insonify_training.nn.unet import POOLING_SHAPES

MAX_BOTTOM_SIZE = 8
"""The U-Nets get levels until the lowest is no longer than this."""


def build_grid_network(
    description: Description,
    width: int,
    extractor: FeatureExtractor | None = None,
    options: FieldOptions | None = None,
) -> ConditionalDenoiser:
    """Compose two U-Nets around a linear estimate. `extractor` replaces the regression."""
    x = description.x
    dim = len(x.grid)
    options = options or FieldOptions.from_record(x, {})
    state_channels = options.count_state_channels(x)
    is_multimodal = options.components > 1
    head: Head[Any, Any]
    if options.phases:
        head = categorical.CategoricalHead(x, options.phases)
        sigma_min = categorical.SIGMA_MIN
    elif x.phases:
        head = bernoulli.BernoulliHead(x.phases, FieldLayout(x))
        sigma_min = bernoulli.SIGMA_MIN
    else:
        if options.background:
            head = BackgroundHead(x, options.background, description.covariates)
        else:
            head = WienerHead(x, description.covariates)
        # The unit is the regression's error, or else the std of the prior. A posterior may be far
        # narrower than that error within one mode, or at the high end of a compressed y.
        sigma_min = 0.01 if is_multimodal or options.is_robust else 0.05
        if extractor:
            sigma_min = 0.005
    if extractor is None:
        extractor = GridFeatureExtractor(
            description, state_channels, options.is_robust, options.has_outliers
        )

    channels = width * 3 // 2
    patch = get_patch_shape(x)
    longest_side = max(count_patches(get_spatial_shape(x), patch))
    level_count = math.ceil(math.log(longest_side / MAX_BOTTOM_SIZE, POOLING_SHAPES[dim][-1]))
    middle = [1] * max(0, level_count - 1)
    depths = (1, *middle, 2, *middle, 2)
    encoder = (
        MultimodalEncoder(x, extractor, head, channels, depths, options.components)
        if is_multimodal
        else GridEncoder(x, extractor, head, channels, depths)
    )
    backbone = UNetBackbone(head, channels, (0, *middle, 1, *middle, 1), dim, patch)
    traits = NetworkTraits(
        floats_per_pixel=8 * state_channels,
        sigma_min=sigma_min,
        weight_decay=None,
        fit_row_count=50_000,
        needs_calibration=True,
        supports_cuda_graph=not description.missing,
        uniform_count=int(is_multimodal),
    )
    constants = ConstantValues(x) if options.has_constants else None
    denoiser_class = MultimodalDenoiser if is_multimodal else ConditionalDenoiser
    return denoiser_class(description, encoder, backbone, head, traits, constants)
