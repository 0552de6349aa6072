"""The architecture for scalars."""

from insonify_sims.problem import Description
from insonify_training.nn.backbones.dense import DenseBackbone
from insonify_training.nn.encoders.dense import DenseEncoder
from insonify_training.nn.features.base import FeatureExtractor
from insonify_training.nn.features.pca_regression import PCARegression
from insonify_training.nn.heads.scalar_mixture import ScalarMixtureHead
from insonify_training.nn.joint_density import JointDensity
from insonify_training.nn.layers import GatedBlock
from insonify_training.nn.scalar_denoiser import ScalarDenoiser
from insonify_training.nn.score_network import NetworkTraits

MAX_VECTOR_FEATURES = 128
MAX_JOINT_X_SIZE = 20
MAX_JOINT_Y_SIZE = 256
SAMPLE_FLOATS = 256


def build_scalar_mixture_network(
    description: Description, width: int, extractor: FeatureExtractor | None = None
) -> ScalarDenoiser:
    """Compose dense networks around a mixture. `extractor` replaces the regression."""
    head = ScalarMixtureHead(description.x)
    joint = None
    # A likelihood would use what a user's encoder or a relative y is meant to ignore.
    if (
        extractor is None
        and not description.relative
        and description.x.float_count <= MAX_JOINT_X_SIZE
        and description.y.float_count <= MAX_JOINT_Y_SIZE
    ):
        joint = JointDensity(description, 2 * width)
    if extractor is None:
        extractor = PCARegression(description, MAX_VECTOR_FEATURES, is_robust=True)
    hidden_size = 2 * width if joint else 3 * width
    encoder = DenseEncoder(extractor, head, hidden_size, depth=3, block=GatedBlock)
    traits = NetworkTraits(
        floats_per_pixel=max(SAMPLE_FLOATS // head.scalar_count, 4 * head.scalar_count),
        sigma_min=0.1,
        sigma_max=16.0,
        ode_steps=16,
        fit_row_count=50_000,
        supports_cuda_graph=False,
        uniform_count=1 + head.scalar_count,
    )
    backbone = DenseBackbone(head, hidden_size, depth=2)
    return ScalarDenoiser(description, encoder, backbone, head, joint, traits)
