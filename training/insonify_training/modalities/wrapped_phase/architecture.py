"""The architecture for an image x from a wrapped phase on the same grid.

It is translation equivariant, so it trains on small crops, and it samples only where the initial
estimate is not certain that x is background.
"""

from insonify_sims.problem import Description
from insonify_training.modalities.wrapped_phase.backbone import RegionBackbone
from insonify_training.modalities.wrapped_phase.encoder import AUGMENTATIONS, PhaseEncoder
from insonify_training.modalities.wrapped_phase.mixture_head import MixtureHead
from insonify_training.nn.conditional_denoiser import ConditionalDenoiser
from insonify_training.nn.patching import PATCH_PIXELS
from insonify_training.nn.score_network import NetworkTraits


def build_phase_network(description: Description, width: int) -> ConditionalDenoiser:
    head = MixtureHead(description.x)
    encoder = PhaseEncoder(description, head, width * 3 // 2, context_width=width)
    backbone = RegionBackbone(head, width, (1, 1, 1, 2, 1), is_local=True, bf16_on_cpu=True)
    traits = NetworkTraits(
        floats_per_pixel=2,
        sigma_min=0.05,
        sigma_max=40.0,
        weight_decay=None,
        fit_row_count=1024,
        needs_calibration=True,
        supports_cuda_graph=False,
        uniform_count=1,
        test_time_augmentations=len(AUGMENTATIONS) // (1 if description.is_symmetric else 2),
        training_state_shape=(*encoder.crop_shape, PATCH_PIXELS),
    )
    return ConditionalDenoiser(description, encoder, backbone, head, traits)
