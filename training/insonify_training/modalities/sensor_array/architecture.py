"""The architecture for an image from a sensor array."""

from dataclasses import replace
from typing import Any

from insonify_sims.problem import Description
from insonify_training.architectures.field_options import FieldOptions
from insonify_training.modalities.sensor_array.encoder import SAMPLING_SHIFTS, BeamformingEncoder
from insonify_training.modalities.sensor_array.head import SmoothBernoulliHead
from insonify_training.nn.backbones.unet import UNetBackbone
from insonify_training.nn.conditional_denoiser import ConditionalDenoiser
from insonify_training.nn.heads.diagonal_gaussian import DiagonalGaussianHead
from insonify_training.nn.interfaces import Head
from insonify_training.nn.patching import PATCH_PIXELS, PatchLayout
from insonify_training.nn.score_network import NetworkTraits


def build_beamforming_network(
    description: Description, width: int, options: FieldOptions
) -> ConditionalDenoiser:
    x = description.x
    traits = NetworkTraits(
        floats_per_pixel=max(2, width // PATCH_PIXELS),
        weight_decay=0.1,
        needs_calibration=True,
        uniform_count=2,
        test_time_augmentations=len(SAMPLING_SHIFTS),
    )
    head: Head[Any, Any]
    if phases := options.phases or x.phases:
        head = SmoothBernoulliHead(phases, PatchLayout(x.shape))
        traits = replace(traits, sigma_min=0.4)
    else:
        head = DiagonalGaussianHead(PatchLayout(x.shape))
    encoder = BeamformingEncoder(description, head, width)
    backbone = UNetBackbone(head, width, (0, 2, 1))
    return ConditionalDenoiser(description, encoder, backbone, head, traits)
