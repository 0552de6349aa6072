"""What a network is told about a measurement besides y: known nuisances and its repeats."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from insonify_sims.problem.quantity import Array

MAX_TEXT_CHOICES = 32
MAX_NUMERIC_CHOICES = 8
"""A number that takes no more values is categorical."""
MIN_LOGARITHMIC_RATIO = 10
SOFT_LIMIT = 4.0
"""Standardized values grow logarithmically beyond about this value."""


@dataclass(frozen=True)
class Nuisance:
    """A parameter of the prior, other than x, whose value may be known for a measurement."""

    name: str
    choices: tuple[float | str, ...] = ()
    """Its values, if it is categorical. The other fields then are unused."""
    bounds: tuple[float, float] = (0.0, 0.0)
    """The lowest and the highest value that a condition may have."""
    is_integer: bool = False
    is_logarithmic: bool = False
    center: float = 0.0
    scale: float = 1.0
    """`center` and `scale` standardize the value, or its logarithm."""

    @classmethod
    def fit(cls, name: str, values: Sequence[Any]) -> Self | None:
        """Describe the prior's `values`, or return None unless all are numbers or all are texts."""
        is_text = all(isinstance(value, str) for value in values)
        if not (is_text or all(map(_is_finite_number, values))):
            return None
        choices = tuple(sorted(set(values)))
        if len(choices) <= (MAX_TEXT_CHOICES if is_text else MAX_NUMERIC_CHOICES):
            return cls(name, choices)
        if is_text:
            return None
        numbers = np.array(values, float)
        is_logarithmic = bool(
            0 < MIN_LOGARITHMIC_RATIO * numbers.min() < numbers.max()
            and _compute_asymmetry(np.log(numbers)) < _compute_asymmetry(numbers)
        )
        warped = np.log(numbers) if is_logarithmic else numbers
        # The prior's own bounds lie a little beyond the extremes of its draws.
        padding = np.ptp(warped) * (0.01 + 8 / len(warped))
        bounds = np.array([warped.min() - padding, warped.max() + padding])
        if is_logarithmic:
            bounds = np.exp(bounds)
        elif numbers.min() >= 0:
            bounds = bounds.clip(0)
        lower, center, upper = np.quantile(np.unique(warped), [0.16, 0.5, 0.84]).tolist()
        return cls(
            name,
            bounds=tuple(bounds.tolist()),
            is_integer=all(isinstance(value, int) for value in values),
            is_logarithmic=is_logarithmic,
            center=center,
            scale=(upper - lower) / 2,
        )

    @property
    def size(self) -> int:
        """The number of its covariates: one for each choice, or a flag and the value."""
        return len(self.choices) or 2

    def encode(self, values: Sequence[Any]) -> Array:
        """Return [value, size], with zeros for None or any other value that it cannot take."""
        if self.choices:
            return np.array([[value == choice for choice in self.choices] for value in values])
        numbers = np.array([value if _is_finite_number(value) else np.nan for value in values])
        if self.is_logarithmic:
            numbers = np.log(np.where(numbers > 0, numbers, np.nan))
        standardized = SOFT_LIMIT * np.arcsinh((numbers - self.center) / self.scale / SOFT_LIMIT)
        return np.stack([~np.isnan(numbers), np.nan_to_num(standardized)], axis=1)


@dataclass(frozen=True)
class Covariates:
    """The layout of a measurement's covariate vector, whose entries are of order one.

    A vector of zeros stands for a single measurement with no known nuisance.
    """

    nuisances: tuple[Nuisance, ...] = ()
    max_repeats: int = 1
    """The largest number of repeated measurements whose mean y may be."""
    has_scatter: bool = False
    """Whether it holds the scatter of the repeats, which tells an unknown noise level."""

    @property
    def nuisance_size(self) -> int:
        """The number of leading entries, which belong to the nuisances."""
        return sum(nuisance.size for nuisance in self.nuisances)

    @property
    def size(self) -> int:
        """The length of the vector."""
        return self.nuisance_size + (self.max_repeats > 1) + 2 * self.has_scatter

    def encode_nuisances(self, rows: Sequence[Mapping[str, Any]]) -> Array:
        """Return [row, nuisance_size]. A nuisance that a row lacks is unknown."""
        blocks = [
            nuisance.encode([row.get(nuisance.name) for row in rows]).reshape(-1, nuisance.size)
            for nuisance in self.nuisances
        ]
        return np.concatenate([np.empty((len(rows), 0)), *blocks], axis=1, dtype=np.float32)


def _is_finite_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _compute_asymmetry(values: Array) -> float:
    """Return the distance of the median from the middle of the central 90%, over its width."""
    lower, median, upper = np.quantile(np.unique(values), [0.05, 0.5, 0.95])
    return float(abs((lower + upper) / 2 - median) / (upper - lower))
