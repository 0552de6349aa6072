"""The constraints that all true x satisfy, and the samples' violations of them."""

from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple, Self

import numpy as np

from insonify_sims.problem import Array, Quantity

MAX_TAIL_LENGTH = 0.6
"""An extreme is a bound if the last tenth of the values spans at most this many quartile ranges."""
MAX_LEVELS = 16
SCALAR_SLACK = 1e-4
"""The tolerated violation of a scalar's constraint, as a fraction of its range."""
RELATION_SLACK = 0.01
"""The tolerated violation of a linear equation, in prior deviations."""
PIXEL_SLACK = 0.05
"""The tolerated violation of a field's constraint, as a fraction of its range."""
MAX_VIOLATING_PIXELS = 0.01
"""The fraction of a field's pixels that may violate a constraint."""


class Constraint(NamedTuple):
    """The values `weights @ x` must be near one of `levels`, or else at most `bound`."""

    violation: str
    """What a violating sample has, such as "a > b"."""
    weights: Array
    bound: float
    """The largest value or, with `levels`, the largest distance from a level."""
    levels: Array | None = None
    """The sorted valid values. If it is empty, all integers are valid."""

    def find_violations(self, values: Array) -> Array:
        """Return a mask [..., pixel] of `values` [..., part, pixel]."""
        values = self.weights @ values
        if self.levels is None:
            return values > self.bound
        if not len(self.levels):
            return np.abs(values - np.rint(values)) > self.bound
        nearest = np.searchsorted((self.levels[:-1] + self.levels[1:]) / 2, values)
        return np.abs(values - self.levels[nearest]) > self.bound


@dataclass(frozen=True)
class Support:
    """Constraints that are inferred from draws of the prior."""

    constraints: list[Constraint]
    part_count: int
    draw_count: int

    @classmethod
    def fit(cls, draws: Array, x: Quantity, scalar_names: list[str]) -> Self:
        """Fit `draws` [draw, *x.shape]: as scalars if it has `scalar_names`, else as a field."""
        names = scalar_names or [part.name for part in x.parts]
        values = x.as_parts(draws).reshape(len(draws), len(names), -1)
        # The rounding error of the largest values.
        rounding = 4 * np.spacing(np.abs(values).max(axis=(0, 2))).astype(float)
        ranges = np.ptp(values, axis=(0, 2))
        slacks = (SCALAR_SLACK if scalar_names else PIXEL_SLACK) * ranges + rounding
        constraints = []
        for name, weights, slack, part in zip(
            names, np.eye(len(names)), slacks, values.swapaxes(0, 1), strict=True
        ):
            constraints += _find_bounds(name, weights, part, slack)
            if scalar_names:
                constraints += _find_levels(name, weights, part, min(slack, 0.01))
            elif x.phases:
                levels = np.sort(x.phases)
                constraints.append(Constraint(f"{name} off its phases", weights, slack, levels))
        if scalar_names:
            scalars = values[..., 0].astype(float)
            constraints += _find_orders(names, scalars, slacks)
            constraints += _find_relations(names, scalars, rounding)
        satisfied = [item for item in constraints if not item.find_violations(values).any()]
        return cls(satisfied, len(names), len(draws))

    def measure_violations(self, parts: Array) -> Array:
        """Return the fraction of the samples that violate each constraint, then any of them."""
        values = parts.reshape(len(parts), self.part_count, -1)
        violates = np.zeros((len(self.constraints) + 1, len(values)), bool)
        for index, constraint in enumerate(self.constraints):
            violates[index] = constraint.find_violations(values).mean(axis=1) > MAX_VIOLATING_PIXELS
        violates[-1] = violates.any(axis=0)
        return violates.mean(axis=1)


def _find_bounds(name: str, weights: Array, values: Array, slack: float) -> list[Constraint]:
    """Return the extremes at which the density ends abruptly, or else the values' common sign."""
    constraints = []
    for sign, relation in ((-1, "<"), (1, ">")):
        lower, upper, tail, bound = np.quantile(sign * values, [0.25, 0.75, 0.9, 1]).tolist()
        if bound - tail > MAX_TAIL_LENGTH * (upper - lower):
            if bound > 0:
                continue
            bound = 0.0
        violation = f"{name} {relation} {sign * bound + 0.0:.4g}"
        constraints.append(Constraint(violation, sign * weights, bound + slack))
    return constraints


def _find_levels(name: str, weights: Array, values: Array, slack: float) -> list[Constraint]:
    levels, counts = np.unique(values, return_counts=True)
    if (levels == np.rint(levels)).all():
        return [Constraint(f"a fractional {name}", weights, slack, np.empty(0))]
    if len(levels) <= MAX_LEVELS and counts.min() > 1:
        return [Constraint(f"{name} off its {len(levels)} values", weights, slack, levels)]
    return []


def _find_orders(names: list[str], values: Array, slacks: Array) -> list[Constraint]:
    """Return the orders of scalars whose ranges overlap, and the bounds of the scalars' sum."""
    identity = np.eye(len(names))
    maxima, minima = values.max(axis=0), values.min(axis=0)
    constraints = [
        Constraint(f"{names[i]} > {names[j]}", identity[i] - identity[j], slacks[[i, j]].max())
        for i, j in permutations(range(len(names)), 2)
        if maxima[i] > minima[j] and (values[:, i] <= values[:, j]).all()
    ]
    if len(names) > 1 and np.ptp(sums := values.sum(axis=1)) > slacks.sum():
        constraints += _find_bounds("a sum", np.ones(len(names)), sums, slacks.sum())
    return constraints


def _find_relations(names: list[str], values: Array, rounding: Array) -> list[Constraint]:
    """Return the linear equations among the scalars, such as a simplex's."""
    if len(values) < len(names) + 5:
        return []
    stds = values.std(axis=0)
    indices = np.flatnonzero(stds > 100 * rounding)
    scaled = (values - values.mean(axis=0))[:, indices] / stds[indices]
    variances, axes = np.linalg.eigh(scaled.T @ scaled / len(scaled))
    constraints = []
    for axis in axes.T[variances < (RELATION_SLACK / 10) ** 2]:
        weights = np.zeros(len(names))
        weights[indices] = axis / stds[indices]
        terms = ", ".join(names[index] for index in indices[np.abs(axis) > 0.01])
        level = np.array([weights @ values.mean(axis=0)])
        violation = f"{terms} off their linear relation"
        constraints.append(Constraint(violation, weights, RELATION_SLACK, level))
    return constraints
