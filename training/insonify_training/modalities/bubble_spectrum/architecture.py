"""The architecture for a size distribution, from a spectrum at any of its frequencies."""

from insonify_sims.problem import BubbleCloud, Description
from insonify_training.modalities.bubble_spectrum.backbone import SpectrumBackbone
from insonify_training.modalities.bubble_spectrum.encoder import SpectrumEncoder
from insonify_training.modalities.bubble_spectrum.features import SpectrumFeatures
from insonify_training.modalities.bubble_spectrum.head import SplineHead
from insonify_training.modalities.bubble_spectrum.spline_basis import SplineBasis
from insonify_training.nn.conditional_denoiser import ConditionalDenoiser
from insonify_training.nn.score_network import NetworkTraits


def build_spectrum_network(
    description: Description, cloud: BubbleCloud, width: int
) -> ConditionalDenoiser:
    basis = SplineBasis(cloud)
    features = SpectrumFeatures(basis)
    encoder = SpectrumEncoder(features, width * 3 // 2)
    backbone = SpectrumBackbone(features, width * 3 // 2)
    traits = NetworkTraits(
        floats_per_pixel=2,
        sigma_min=0.1,
        sigma_max=25.0,
        fit_row_count=512,
        needs_calibration=True,
        supports_cuda_graph=False,
    )
    return ConditionalDenoiser(description, encoder, backbone, SplineHead(basis), traits)
