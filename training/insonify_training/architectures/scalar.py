"""The architecture of the scalar models that release 0.1.0 stored. No new run selects it."""

from insonify_sims.problem import Description
from insonify_training.nn.backbones.dense import DenseBackbone
from insonify_training.nn.conditional_denoiser import ConditionalDenoiser
from insonify_training.nn.encoders.dense import DenseEncoder
from insonify_training.nn.features.base import FeatureExtractor
from insonify_training.nn.features.pca_regression import PCARegression
from insonify_training.nn.heads.full_gaussian import MIN_STD, FullGaussianHead
from insonify_training.nn.score_network import NetworkTraits

MAX_VECTOR_FEATURES = 128


def build_scalar_network(
    description: Description, width: int, extractor: FeatureExtractor | None = None
) -> ConditionalDenoiser:
    """Compose dense networks around a Gaussian estimate. `extractor` replaces the regression."""
    hidden_size = 4 * width
    head = FullGaussianHead(description.x)
    if extractor is None:
        extractor = PCARegression(description, MAX_VECTOR_FEATURES)
    encoder = DenseEncoder(extractor, head, hidden_size)
    traits = NetworkTraits(
        floats_per_pixel=hidden_size // head.scalar_count + 4 * head.scalar_count,
        sigma_min=MIN_STD / 2,
        sigma_max=12.0,
        weight_decay=None,
        needs_calibration=True,
        supports_cuda_graph=False,
    )
    return ConditionalDenoiser(description, encoder, DenseBackbone(head, hidden_size), head, traits)
