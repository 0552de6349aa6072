"""The stored key of each attribute of the built-in modules.

No stored key may change, and neither may their order, which indexes the optimizers' state. Within
a module, tensors are stored before submodules. Unlisted classes keep their attributes' names.
"""

from torch import nn

from insonify_sims.problem import map_names
from insonify_training.architectures import ncsnv2
from insonify_training.modalities.bubble_spectrum.ada_lista import AdaLista
from insonify_training.modalities.bubble_spectrum.backbone import SpectrumBackbone
from insonify_training.modalities.bubble_spectrum.encoder import SpectrumEncoder
from insonify_training.modalities.bubble_spectrum.ensemble import AdaListaEnsemble
from insonify_training.modalities.bubble_spectrum.quantile_copula import QuantileCopula
from insonify_training.modalities.sensor_array.encoder import BeamformingEncoder
from insonify_training.modalities.sensor_array.features import BeamformingFeatures
from insonify_training.modalities.sensor_array.head import SmoothBernoulliHead
from insonify_training.modalities.wrapped_phase.backbone import RegionBackbone
from insonify_training.modalities.wrapped_phase.encoder import PhaseEncoder
from insonify_training.modalities.wrapped_phase.features import PhaseFeatures
from insonify_training.modalities.wrapped_phase.mixture_head import MixtureHead
from insonify_training.nn.backbones.dense import DenseBackbone
from insonify_training.nn.backbones.latent import (
    GatedPooling,
    LatentBackbone,
    LatentUpdater,
    RefinementBlock,
)
from insonify_training.nn.backbones.unet import UNetBackbone
from insonify_training.nn.conditional_denoiser import ConditionalDenoiser
from insonify_training.nn.constants import ConstantValues
from insonify_training.nn.encoders.dense import DenseEncoder
from insonify_training.nn.encoders.grid import GridEncoder
from insonify_training.nn.encoders.latent import CodeNetwork, LatentEncoder, SpatialDecoder
from insonify_training.nn.features.compression import TailCompressor
from insonify_training.nn.features.custom import CustomFeatureExtractor
from insonify_training.nn.features.grid import GridFeatureExtractor
from insonify_training.nn.features.matched_filter import MatchedFilterBank
from insonify_training.nn.features.outliers import OutlierFilter
from insonify_training.nn.features.pca_regression import PCARegression
from insonify_training.nn.features.repeat_filter import RepeatFilter
from insonify_training.nn.heads.background import BackgroundHead
from insonify_training.nn.heads.bernoulli import BernoulliHead
from insonify_training.nn.heads.categorical import CategoricalHead
from insonify_training.nn.heads.diagonal_gaussian import DiagonalGaussianHead
from insonify_training.nn.heads.full_gaussian import FullGaussianHead
from insonify_training.nn.heads.scalar_mixture import ScalarMixtureHead
from insonify_training.nn.heads.wiener import WienerHead
from insonify_training.nn.joint_density import JointDensity
from insonify_training.nn.layers import GatedBlock, ResidualBlock
from insonify_training.nn.mixture import MixtureLayout
from insonify_training.nn.multimodal import MultimodalDenoiser, MultimodalEncoder
from insonify_training.nn.normalization import Normalizer
from insonify_training.nn.scalar_codec import ScalarCodec
from insonify_training.nn.scalar_denoiser import ScalarDenoiser
from insonify_training.nn.unet import UNet

# fmt: off
_ENCODER_TAIL = (("unet", "encoder"), ("output", "guess_output"), "context")
_GRID_ENCODER = map_names(
    ("position_embedding", "places"), ("extractor", "input"), ("code_network", "coder"),
    ("code_projection", "painter"), "stem", *_ENCODER_TAIL,
)
_DENOISER = map_names("head", "encoder", "backbone", "constants")
_UNET_BACKBONE = map_names(("input", "observed"), ("unet", "denoiser"), "output")

INLINED_MODULES: dict[type[nn.Module], dict[str, str]] = {
    DenseEncoder: map_names(
        ("extractor", "input"), ("layers", "encoder"), ("output", "guess_output"), "context",
    ),
    GridEncoder: _GRID_ENCODER,
    MultimodalEncoder: _GRID_ENCODER | map_names("component_embedding", "logit_output"),
    LatentEncoder: map_names(
        ("code_network", "encoder"), ("decoder", "painter"), ("context", "gate"),
    ),
    BeamformingEncoder: map_names(
        ("features", "input"), "stem", ("position_projection", "place"), *_ENCODER_TAIL,
    ),
    PhaseEncoder: map_names(("features", "input"), "stem", *_ENCODER_TAIL),
    SpectrumEncoder: map_names(
        ("position_embedding", "places"), "stem", ("first_unet", "first"), "first_output",
        ("residual_stem", "review"), ("second_unet", "second"), "second_output", "context",
        ("estimate_projection", "summary"),
    ),
    GridFeatureExtractor: map_names(
        ("slope_scales", "slope_units"), ("regression", "input"), "outlier_filter",
    ),

    DenseBackbone: map_names(("input", "observed"), ("blocks", "denoiser"), "output"),
    UNetBackbone: _UNET_BACKBONE,
    RegionBackbone: _UNET_BACKBONE,
    SpectrumBackbone: _UNET_BACKBONE,
    LatentBackbone: map_names(
        ("decoder", "painter"), ("updater", "reviser"), ("refinement", "retoucher"),
    ),

    FullGaussianHead: map_names(("residual_std", "linear_error"), ("normalizer", "scaling")),
}
"""Their members are stored as members of their parent, with no prefix."""

MODULE_KEYS: dict[type[nn.Module], dict[str, str]] = INLINED_MODULES | {
    ConditionalDenoiser: _DENOISER,
    MultimodalDenoiser: _DENOISER,
    ScalarDenoiser: _DENOISER | map_names("likelihood_exponent", "joint"),
    JointDensity: map_names(
        "shear", "shear_threshold", "slopes", "residual_std", "compressor", "layout", "layers",
        "output", "prior_layout", "prior_layers", "prior_output",
    ),
    ScalarMixtureHead: map_names(
        "residual_factor", "residual_whitening", "correction_strength", "log_inflation", "codec",
        "layout",
    ),
    ScalarCodec: map_names(
        "atoms", "is_discrete", "is_integer", "is_dependent", "dependence", "is_ordered", "bounds",
        "value_bounds", "atom_widths", "compressor",
    ),
    MixtureLayout: map_names("offsets", "initial_means"),
    GatedBlock: map_names("expansion", "projection"),
    ConstantValues: map_names("is_constant", "values"),

    PCARegression: map_names(
        ("channel_scales", "unit"), "mean", "basis", ("relative_variances", "variances"),
        ("component_means", "centre"), "whitening", "relevance", "weights", ("y_std", "spread"),
        "uses_compressor", "compressor", "repeat_filter",
    ),
    RepeatFilter: map_names("analysis", "synthesis", "noise_fractions"),
    OutlierFilter: map_names("basis", "limits", "compressor"),
    TailCompressor: map_names("is_compressed", "is_constant", "center", "scale", "mean", "std"),
    MatchedFilterBank: map_names(
        "log_temperature", ("template_features", "values"), ("noise_std", "unit"), "mean", "basis",
        "variances", "templates", "template_bias", "spacing_variance",
        ("full_templates", "pictures"),
    ),
    BeamformingFeatures: map_names("scale"),
    PhaseFeatures: map_names(
        ("mean_slope", "usual_slope"), ("median_noise", "usual_noise"),
        ("min_noise", "least_noise"), ("slope_scale", "slope_unit"), ("power_spectrum", "power"),
        ("cross_spectrum", "cross"),
    ),
    CustomFeatureExtractor: map_names(
        "y_mean", "examples", "feature_mean", "feature_std", "module", "output",
    ),

    BernoulliHead: map_names("prior_logit"),
    SmoothBernoulliHead: map_names("prior_logit"),
    CategoricalHead: map_names("frequencies", "smoothing_passes"),
    BackgroundHead: map_names("body_mean", "mask_head", "value_head"),
    DiagonalGaussianHead: map_names("mean", ("std", "spread")),
    WienerHead: map_names(
        ("spectrum_offset", "spectrum"), "modes0", "modes1", "modes2", "modes3",
        "covariate_offsets", ("residual_scale", "unit"), "log_variances",
        ("normalizer", "scaling"),
    ),
    MixtureHead: map_names(
        "background", ("scale", "spread"), ("material_means", "means"),
        ("material_stds", "deviations"), "bounds", ("blur_stds", "blurs"),
    ),

    Normalizer: map_names(("is_logarithmic", "logarithmic"), "mean", ("std", "spread"), "bounds"),
    UNet: map_names(
        "stages", ("downsamplers", "downs"), ("upsamplers", "ups"), ("global_input", "summary"),
        ("global_projection", "overview"), "gains",
    ),
    ResidualBlock: map_names(("mixer", "mix"), ("projection", "out")),
    CodeNetwork: map_names("noise_exponent", ("filter_bank", "input"), "layers"),
    SpatialDecoder: map_names(("position_embedding", "places"), "layers", "output"),
    LatentUpdater: map_names(("pooling", "evidence"), "layers"),
    GatedPooling: map_names(("projection", "project")),
    RefinementBlock: map_names(
        "input", "context", "gate", ("pooling", "evidence"), ("sigma_gains", "level_gains"),
        ("innovation_gains", "evidence_gains"), "block", "output",
    ),

    AdaListaEnsemble: map_names("members", ("copula", "band")),
    AdaLista: map_names(
        "weights", "log_steps", "thresholds", ("column_norms", "norms"), ("left_vectors", "left"),
        ("reduced_matrix", "rows"),
    ),
    QuantileCopula: map_names("modes", ("residual_std", "rest"), ("quantile_network", "quantiles")),

    ncsnv2.NCSNv2: map_names("x_range", "y_range", "stem", "stages", "refinements", "head"),
    ncsnv2.ResidualBlock: map_names("body", "shortcut"),
    ncsnv2.InstanceNormPlus: map_names("mean_gain", "gain", "shift"),
    ncsnv2.RefineBlock: map_names("adapt", "fuse", "chain", ("output_units", "finish")),
    ncsnv2.ResidualUnits: map_names("units"),
}
# fmt: on
