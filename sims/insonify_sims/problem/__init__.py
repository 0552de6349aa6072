"""The definition of a problem: a prior, a forward model and a description. Needs only NumPy."""

from insonify_sims.problem.adaptation import find_background, is_table
from insonify_sims.problem.covariates import Covariates, Nuisance
from insonify_sims.problem.description import Description
from insonify_sims.problem.empirical_prior import Examples
from insonify_sims.problem.errors import (
    AtypicalError,
    EncoderError,
    InputError,
    InsonifyError,
    ModalityNotInstalledError,
    SolveError,
    StorageError,
    TransientSolveError,
    summarize_error,
    translate_user_errors,
)
from insonify_sims.problem.estimate import Estimate
from insonify_sims.problem.format1 import (
    decode_covariates,
    decode_description,
    decode_model_errors,
    encode_covariates,
    encode_description,
    encode_model_errors,
)
from insonify_sims.problem.modalities.base import MAX_MISSING, Modality
from insonify_sims.problem.modalities.bubble_cloud import BubbleCloud, Medium, VoidFraction
from insonify_sims.problem.modalities.bubble_spectrum import (
    BubbleSpectrumModality,
    SpectralInversion,
)
from insonify_sims.problem.modalities.registry import ModalityRegistry
from insonify_sims.problem.modalities.sensor_array import SensorArray
from insonify_sims.problem.model_error import ModelError, Pattern
from insonify_sims.problem.noise import GaussianNoise, Noise, NoiseLevel, PhaseNoise, RelativeNoise
from insonify_sims.problem.problem import (
    SOLVE_ATTEMPTS,
    Draw,
    Params,
    Problem,
    Simulation,
    extract_params,
)
from insonify_sims.problem.quantity import MAX_PHASES, Array, Part, Quantity, wrap_phase
from insonify_sims.problem.schema import Schema, convert_to_tuples, map_names
from insonify_sims.problem.seeding import Stream, sample_log_uniform
from insonify_sims.problem.splits import is_test, is_validation
from insonify_sims.problem.validation import require, require_integer, require_seed
from insonify_sims.problem.views import FULL_VIEW, Mirror, View

__all__ = [
    "FULL_VIEW",
    "MAX_MISSING",
    "MAX_PHASES",
    "SOLVE_ATTEMPTS",
    "Array",
    "AtypicalError",
    "BubbleCloud",
    "BubbleSpectrumModality",
    "Covariates",
    "Description",
    "Draw",
    "EncoderError",
    "Estimate",
    "Examples",
    "GaussianNoise",
    "InputError",
    "InsonifyError",
    "Medium",
    "Mirror",
    "Modality",
    "ModalityNotInstalledError",
    "ModalityRegistry",
    "ModelError",
    "Noise",
    "NoiseLevel",
    "Nuisance",
    "Params",
    "Part",
    "Pattern",
    "PhaseNoise",
    "Problem",
    "Quantity",
    "RelativeNoise",
    "Schema",
    "SensorArray",
    "Simulation",
    "SolveError",
    "SpectralInversion",
    "StorageError",
    "Stream",
    "TransientSolveError",
    "View",
    "VoidFraction",
    "convert_to_tuples",
    "decode_covariates",
    "decode_description",
    "decode_model_errors",
    "encode_covariates",
    "encode_description",
    "encode_model_errors",
    "extract_params",
    "find_background",
    "is_table",
    "is_test",
    "is_validation",
    "map_names",
    "require",
    "require_integer",
    "require_seed",
    "sample_log_uniform",
    "summarize_error",
    "translate_user_errors",
    "wrap_phase",
]
