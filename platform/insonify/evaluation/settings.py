"""Settings of `evaluate`, and the smaller defaults for a large x that `tune` also uses."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from insonify.core.config import Settings
from insonify_sims.problem import Description, NoiseLevel, require, require_integer
from insonify_training.settings import MAX_REPEATS

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

MIN_CASES = 10
MAX_CASES = 20_000
LARGE_X_SIZE = 2**15
"""The number of floats above which x counts as large."""
LARGE_X_DEFAULTS = {"cases": 100, "samples": 20}


@dataclass(frozen=True)
class EvaluationSettings:
    """The keys of `evaluate`'s `settings`."""

    cases: int = 200
    """Number of unseen cases on which accuracy and calibration are measured."""
    samples: int = 100
    """Number of posterior samples per case."""
    reference_cases: int = 10
    """Number of cases compared with the exact posterior per noise level, if the problem has one."""
    reference_samples: int = 1000
    """Number of posterior samples per reference case."""
    noise: NoiseLevel | None = None
    """Noise level of the measurements, or a range. Defaults to the model's training noise."""
    missing: float = 0.0
    """Fraction of the sensors, or of an image's pixels, that is missing in each case."""
    repeats: int = 1
    """Number of repeated measurements of each case, which the model combines."""
    condition: str | tuple[str, ...] = ()
    """The nuisance parameters whose true values condition the model: one name, or a list."""

    def __post_init__(self) -> None:
        require_integer("cases", self.cases, MIN_CASES, MAX_CASES)
        require_integer("reference_cases", self.reference_cases, 0, 1000)
        require(0 <= self.missing < 1, f"missing must be in [0, 1), got {self.missing}.")
        require_integer("repeats", self.repeats, 1, MAX_REPEATS)
        require_integer("samples", self.samples, 10, 20_000)
        require_integer("reference_samples", self.reference_samples, 10, 20_000)

    @property
    def condition_names(self) -> tuple[str, ...]:
        return (self.condition,) if isinstance(self.condition, str) else self.condition


def apply_large_x_defaults[T: DataclassInstance](
    settings: T, user_settings: Settings, description: Description, defaults: Mapping[str, int]
) -> T:
    """Apply `defaults` to the fields that `user_settings` omits, if x is large.

    A large x is slow to sample, and each of its samples already tests many pixels.
    """
    if description.x.float_count <= LARGE_X_SIZE:
        return settings
    user_keys = user_settings or {}
    return replace(settings, **{key: defaults[key] for key in defaults if key not in user_keys})
