"""Settings of training and sampling. The attribute docstrings are shown as `--set` help."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from insonify_sims.problem import (
    FULL_VIEW,
    Description,
    GaussianNoise,
    ModelError,
    NoiseLevel,
    require,
    require_integer,
    require_seed,
)

type Sampler = Literal["ald", "ode"]

MAX_EVALUATION_COUNT = 100_000
DEFAULT_MAX_REPEATS = 32
MAX_REPEATS = 10_000
REPEATS_REQUIREMENT = "a description that declares a GaussianNoise with no cut, on a plain grid"
SCORE_SETTINGS = (
    "network",
    "width",
    "sigma_max",
    "sigma_min",
    "sigma_skew",
    "levels",
    "ald_step_size",
)
"""The fields of `TrainingSettings` that apply only to `method="score"`."""
ENSEMBLE_SETTINGS = ("members", "layers", "rank", "supervision", "robustness", "physics")
"""The fields of `TrainingSettings` that apply only to `method="ada-lista"`."""


@dataclass(frozen=True)
class TrainingSettings:
    method: Literal["score", "ada-lista"] = "score"
    """A score network, or Ko et al.'s Ada-LISTA ensemble for bubbles."""
    network: Literal["fast", "ncsnv2"] = "fast"
    """The architecture of the score network."""
    width: int = 32
    """The number of channels in the score network's first layers."""
    members: int = 20
    """The number of members in the Ada-LISTA ensemble."""
    layers: int = 6
    """The number of layers in each member."""
    rank: int = 128
    """The number of the matrix's singular vectors on which a member's weights act; 0 is all."""
    supervision: float = 1.0
    """The weight of the error in x relative to the physics term, in the ensemble's loss."""
    robustness: float = 2.4
    """0 sums the examples' losses; larger values give badly fitted examples less weight."""
    physics: Literal["clean", "noisy"] = "clean"
    """The y that is the target of the physics term."""
    noise: NoiseLevel | None = None
    """The measurement noise: one level or a range. If unset, the dataset's."""
    model_errors: tuple[ModelError, ...] | None = None
    """What the instrument adds to y, as tables of a ModelError. If unset, the dataset's."""
    view: str = FULL_VIEW
    """The view of y that the model receives, if the problem defines views."""
    missing: float | None = None
    """The largest fraction of y that may be missing (NaN). If unset, the problem's default."""
    max_repeats: int | None = None
    """The most repeated measurements of one specimen that the model combines. If unset, 32 for
    named scalars with a declared GaussianNoise, else 1."""
    batch_size: int = 64
    """The number of examples in a step, over all workers. A problem may have its own default."""
    optimiser: Literal["muon", "adam"] = "muon"
    """muon uses Muon for the hidden layers and AdamW for the rest."""
    learning_rate: float = 4e-3
    """The peak learning rate."""
    schedule: Literal["decay", "constant"] = "decay"
    """decay warms the learning rate up, then lowers it to zero at the end of the budget."""
    ema: float = 0.99
    """The decay of the moving average of the weights, which the model stores."""
    sigma_max: float | None = None
    """The highest diffusion level. If unset, the largest distance between two training fields."""
    sigma_min: float | None = None
    """The lowest diffusion level. If unset, 0.2 for a two-valued x on fast, else 0.01."""
    sigma_skew: float = 1.0
    """1 draws levels log-uniformly; larger values favor low levels, smaller ones high levels."""
    levels: int | None = None
    """The number of fixed levels to train on. If unset, any level on fast, Eq. 4.32 on ncsnv2."""
    ald_step_size: float | None = None
    """The step size that the model records for ALD. If unset, it is derived from the levels."""
    seed: int = 0
    """The seed of the initial weights and of every batch."""

    def __post_init__(self) -> None:
        _require_in_range("width", self.width, 2, 1024)
        _require_in_range("batch_size", self.batch_size, 1, 65_536)
        if self.missing is not None:
            _require_in_range("missing", self.missing, 0, 1)
        if self.max_repeats is not None:
            require_integer("max_repeats", self.max_repeats, 1, MAX_REPEATS)
        require_integer("members", self.members, 1, 100)
        require_integer("layers", self.layers, 1, 64)
        require(
            self.method == "score" or self.optimiser == "adam",
            f"method={self.method} needs optimiser=adam, got {self.optimiser}.",
        )
        _require_at_least("rank", self.rank, 0)
        _require_in_range("robustness", self.robustness, 0, 3)
        _require_positive("supervision", self.supervision)
        _require_in_range("sigma_skew", self.sigma_skew, 0.1, 10)
        _require_positive("learning_rate", self.learning_rate)
        require(0 <= self.ema < 1, f"ema must be in [0, 1), got {self.ema}.")
        if self.levels is not None:
            _require_at_least("levels", self.levels, 2)
        require_seed(self.seed)
        _validate_sigma_range(self.sigma_max, self.sigma_min)
        _validate_ald_step_size(self.ald_step_size)

    @property
    def architecture(self) -> dict[str, Any]:
        """The stored record from which the network is built."""
        if self.method == "score":
            return {"network": self.network, "width": self.width}
        return {
            "network": self.method,
            "members": self.members,
            "layers": self.layers,
            "rank": self.rank,
            "supervision": self.supervision,
            "robustness": self.robustness,
            "physics": self.physics,
        }

    def apply_to(self, description: Description) -> Description:
        """Return the model's description: a dataset's, with this view, noise and limits."""
        description = description.with_view(self.view).with_noise(self.noise)
        if self.model_errors is not None:
            description = replace(description, model_errors=self.model_errors)
        if (max_repeats := self._resolve_max_repeats(description)) > 1:
            assert description.noise
            low, high = description.noise.levels
            covariates = replace(
                description.covariates, max_repeats=max_repeats, has_scatter=low < high
            )
            description = replace(description, covariates=covariates)
        return description if self.missing is None else replace(description, missing=self.missing)

    def _resolve_max_repeats(self, description: Description) -> int:
        is_supported = self.architecture["network"] == "fast" and supports_repeats(description)
        if self.max_repeats is None:
            # A field trains for too few steps to spare a third of its examples.
            is_default = not description.x.grid and description.origin != "built-in"
            return DEFAULT_MAX_REPEATS if is_supported and is_default else 1
        require(
            is_supported or self.max_repeats == 1,
            f"max_repeats={self.max_repeats} needs network=fast and {REPEATS_REQUIREMENT}.",
        )
        return self.max_repeats


@dataclass(frozen=True)
class SamplerSettings:
    sampler: Literal["ald", "ode", "importance", "ensemble"]
    """The default sampler. importance, for some models of scalars, and ensemble take no steps."""
    ode_sigma_max: float
    """The diffusion level at which the ODE starts."""
    ode_sigma_min: float
    """The diffusion level at which the ODE ends, with one denoising step."""
    ode_steps: int
    """The number of ODE levels, each of which costs one network evaluation."""
    ald_sigma_max: float
    """The diffusion level at which ALD starts."""
    ald_sigma_min: float
    """The diffusion level at which ALD ends, with one denoising step."""
    ald_levels: int
    """The number of ALD levels, L."""
    ald_steps: int
    """The number of Langevin steps at each level, T."""
    ald_step_size: float
    """eps / sigma_min^2: the step at level sigma is this value times sigma^2."""
    ald_rescale: bool
    """Whether to rescale the chain's noise to each new level. This costs no evaluation."""
    ode_spacing: float = 0.0
    """The power of sigma in which the ODE's levels are evenly spaced; 0 is geometric."""
    ald_spacing: float = 0.0
    """The power of sigma in which ALD's levels are evenly spaced; 0 is geometric."""
    widening: float = 1.0
    """The approximate factor by which the posterior's width is multiplied."""

    def __post_init__(self) -> None:
        require(
            self.sampler in ("ald", "ode", "importance", "ensemble"),
            f"sampler must be 'importance', 'ald' or 'ode', got {self.sampler!r}.",
        )
        _require_at_least("ode_steps", self.ode_steps, 2)
        _require_in_range("widening", self.widening, 0.5, 2)
        _require_at_least("ald_levels", self.ald_levels, 2)
        _require_at_least("ald_steps", self.ald_steps, 1)
        for name, step_count in (
            ("ode_steps", self.ode_steps),
            ("ald_levels * ald_steps", self.ald_levels * self.ald_steps),
        ):
            require(
                step_count <= MAX_EVALUATION_COUNT,
                f"{name} must be at most {MAX_EVALUATION_COUNT}, got {step_count}.",
            )
        _require_in_range("ode_spacing", self.ode_spacing, -1, 1)
        _require_in_range("ald_spacing", self.ald_spacing, -1, 1)
        _validate_sigma_range(self.ode_sigma_max, self.ode_sigma_min, prefix="ode_")
        _validate_sigma_range(self.ald_sigma_max, self.ald_sigma_min, prefix="ald_")
        _validate_ald_step_size(self.ald_step_size)

    @property
    def sigmas(self) -> list[float]:
        """The selected sampler's diffusion levels, in decreasing order."""
        # Importance sampling leaves a measurement with missing values to the ODE.
        if self.sampler in ("ode", "importance"):
            return _compute_sigmas(
                self.ode_sigma_max, self.ode_sigma_min, self.ode_steps, self.ode_spacing
            )
        return _compute_sigmas(
            self.ald_sigma_max, self.ald_sigma_min, self.ald_levels, self.ald_spacing
        )

    @property
    def evaluation_count(self) -> int:
        """The number of network evaluations per sample."""
        counts = {"ald": self.ald_levels * self.ald_steps + 1, "ensemble": 1}
        return counts.get(self.sampler, self.ode_steps)


@dataclass(frozen=True)
class Budget:
    """The length of training, summed over all resumed runs. Exactly one field is set."""

    minutes: float | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        require((self.minutes is None) != (self.steps is None), "Give minutes or steps, not both.")
        require(
            self.minutes is None or 0 < self.minutes < math.inf,
            f"minutes must be positive and finite, got {self.minutes}.",
        )
        if self.steps is not None:
            require_integer("steps", self.steps, 1, 10**10)

    def compute_progress(self, steps: float, seconds: float) -> float:
        """Return the fraction of the budget that is used after `steps` steps and `seconds`."""
        if self.minutes is not None:
            return seconds / 60 / self.minutes
        assert self.steps is not None
        return steps / self.steps


def supports_repeats(description: Description) -> bool:
    """Return whether the mean of repeats has the declared noise at a lower level."""
    noise = description.noise
    is_gaussian = isinstance(noise, GaussianNoise) and noise.cut is None
    return is_gaussian and description.modality.name == "grid"


def _compute_sigmas(sigma_max: float, sigma_min: float, count: int, power: float) -> list[float]:
    if abs(power) < 1e-6:
        return np.geomspace(sigma_max, sigma_min, count).tolist()
    return (np.linspace(sigma_max**power, sigma_min**power, count) ** (1 / power)).tolist()


def _require_in_range(name: str, value: float, low: float, high: float) -> None:
    require(low <= value <= high, f"{name} must be in [{low}, {high}], got {value}.")


def _require_at_least(name: str, value: float, low: float) -> None:
    require(value >= low, f"{name} must be at least {low}, got {value}.")


def _require_positive(name: str, value: float) -> None:
    require(value > 0, f"{name} must be positive, got {value}.")


def _validate_sigma_range(
    sigma_max: float | None, sigma_min: float | None, prefix: str = ""
) -> None:
    if sigma_min is not None:
        _require_positive(f"{prefix}sigma_min", sigma_min)
    require(
        sigma_max is None or sigma_max > (sigma_min or 0),
        f"{prefix}sigma_max ({sigma_max}) must be above {prefix}sigma_min ({sigma_min or 0}).",
    )


def _validate_ald_step_size(step_size: float | None) -> None:
    require(
        step_size is None or 0 < step_size <= 1,
        f"ald_step_size must be in (0, 1], got {step_size}.",
    )
