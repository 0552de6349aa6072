"""The declared support of x: bounds, integers, order and simplices along the first axis."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from insonify_sims.problem.validation import require

if TYPE_CHECKING:
    from insonify_sims.problem.quantity import Array, Quantity

type Interval = Sequence[float | None]
"""(low, high), both included. An end that is None or infinite is open."""
type Bounds = Interval | Sequence[Interval] | Mapping[str, Interval]
type NameGroups = bool | Sequence[str] | Sequence[Sequence[str]]

SUPPORT_FIELDS = ("bounds", "integers", "ordered", "simplex")
SUM_TOLERANCE = 1e-4
"""The rounding error allowed in the sum of a simplex, as of rows that were written as text."""


class Violation(NamedTuple):
    row_index: int
    message: str


def normalize_support_fields(quantity: Quantity) -> dict[str, Any]:
    """Return the declarations as hashable JSON values. The result is its own normal form."""
    return {
        "bounds": _normalize_bounds(quantity),
        "integers": _normalize_groups(quantity, "integers"),
        "ordered": _normalize_groups(quantity, "ordered"),
        "simplex": _normalize_groups(quantity, "simplex"),
    }


@dataclass(frozen=True)
class Support:
    """Its arrays have an entry for each index of the quantity's first axis."""

    quantity: Quantity
    lower: Array
    """The tightest lower bounds that all declarations imply."""
    upper: Array
    is_integer: Array
    orders: list[list[int]]
    simplices: list[list[int]]

    @classmethod
    def from_quantity(cls, quantity: Quantity) -> Support:
        """Resolve normalized declarations, or raise `InputError` if they cannot hold together."""
        require(
            not quantity.is_complex,
            f"{quantity.name} is complex, so it takes none of {', '.join(SUPPORT_FIELDS)}.",
        )
        size = quantity.shape[0]
        ends = np.broadcast_to(np.array(quantity.bounds or [(None, None)], float), (size, 2))
        lower, upper = np.where(np.isnan(ends), (-np.inf, np.inf), ends).T.copy()
        is_integer = np.zeros(size, bool)
        for group in _resolve_groups(quantity, quantity.integers):
            is_integer[group] = True
        lower[is_integer] = np.ceil(lower[is_integer])
        upper[is_integer] = np.floor(upper[is_integer])
        orders = _resolve_groups(quantity, quantity.ordered)
        simplices = _resolve_groups(quantity, quantity.simplex)
        simplex_numbers = np.zeros(size)
        for number, group in enumerate(simplices, 1):
            simplex_numbers[group] = number
            lower[group] = lower[group].clip(min=0)
            upper[group] = upper[group].clip(max=1)
        for group in orders:
            require(
                np.ptp(simplex_numbers[group]) == 0 and len(set(is_integer[group])) == 1,
                f"In ordered={quantity.ordered}, all values of a group must be integers or none, "
                "and all must be in one simplex or none.",
            )
            lower[group] = np.maximum.accumulate(lower[group])
            upper[group[::-1]] = np.minimum.accumulate(upper[group[::-1]])
        require(
            not simplex_numbers[is_integer].any(),
            f"integers={quantity.integers} and simplex={quantity.simplex} must not share a value: "
            "declare a category as one integer.",
        )
        declarations = {name: getattr(quantity, name) for name in SUPPORT_FIELDS}
        require(
            (lower <= upper).all()
            and all(math.fsum(lower[group]) <= 1 <= math.fsum(upper[group]) for group in simplices),
            f"No value of {quantity.name} satisfies "
            f"{', '.join(f'{name}={value}' for name, value in declarations.items() if value)}.",
        )
        return cls(quantity, lower, upper, is_integer, orders, simplices)

    def project(self, samples: Array) -> Array:
        """Map `samples` [sample, *shape] into the support, in the quantity's dtype."""
        lower, upper = self._get_representable_bounds()
        values = np.moveaxis(samples, 1, -1).astype(float)
        values[..., self.is_integer] = np.rint(values[..., self.is_integer])
        if not self.quantity.grid:
            # Clipping would put a point mass on a bound, as the background of a field may have.
            values = np.where(self.is_integer, values, 2 * values.clip(lower, upper) - values)
        values = values.clip(lower, upper)
        # The bounds of an order never decrease, so sorting keeps each value within its own.
        for group in self.orders:
            values[..., group] = np.sort(values[..., group])
        for group in self.simplices:
            values[..., group] = _normalize_sum(values[..., group], lower[group], upper[group])
        return np.moveaxis(values, -1, 1).astype(self.quantity.dtype)

    def find_violation(self, rows: Array) -> Violation | None:
        """Describe a value of `rows` [row, *shape] that is outside the support, if any is."""
        return next(self._list_violations(np.moveaxis(rows, 1, -1).astype(float)), None)

    def _list_violations(self, values: Array) -> Iterator[Violation]:
        def format_value(index: Sequence[int]) -> str:
            return f"{self._format_label(index[1:])} = {values[*index]:.12g}"

        for index in np.argwhere(self.is_integer & (values != np.rint(values)))[:1]:
            yield Violation(index[0], f"{format_value(index)}, which is declared an integer")
        for group in self.orders:
            for *index, step in np.argwhere(np.diff(values[..., group]) < 0)[:1]:
                first, second = (format_value([*index, group[step + k]]) for k in (0, 1))
                yield Violation(index[0], f"{first} and {second}, against their declared order")
        for group in self.simplices:
            sums = values[..., group].sum(axis=-1)
            for index in np.argwhere(np.abs(sums - 1) > SUM_TOLERANCE)[:1]:
                first, last = (self._format_label([*index[1:], group[k]]) for k in (0, -1))
                message = f"a sum of {sums[*index]:.7g}, not 1, in the simplex {first} to {last}"
                yield Violation(index[0], message)
        # A value on a bound may have been rounded outward, in single or in double precision.
        nearest = values.clip(self.lower, self.upper)
        is_rounded = np.isclose(values, nearest, 1e-14, 0) | (values == np.float32(nearest))
        for index in np.argwhere(~is_rounded)[:1]:
            interval = f"[{self.lower[index[-1]]:.12g}, {self.upper[index[-1]]:.12g}]"
            yield Violation(index[0], f"{format_value(index)}, outside its bounds {interval}")

    def _format_label(self, index: Sequence[int]) -> str:
        """`index` has the quantity's first axis last."""
        quantity = self.quantity
        *position, first = map(int, index)
        if not quantity.channels:
            return f"{quantity.name}{[first, *position]}"
        return f"{quantity.channels[first]}{position or ''}"

    def _get_representable_bounds(self) -> tuple[Array, Array]:
        """Round the bounds inward, so that a cast to the quantity's dtype cannot cross them."""
        dtype = self.quantity.dtype
        lower, upper = self.lower.astype(dtype), self.upper.astype(dtype)
        lower = np.where(lower < self.lower, np.nextafter(lower, np.inf), lower)
        upper = np.where(upper > self.upper, np.nextafter(upper, -np.inf), upper)
        return lower.astype(float), upper.astype(float)


def _normalize_sum(values: Array, lower: Array, upper: Array) -> Array:
    """Make the last axis sum to 1, within the bounds. The map preserves any declared order."""
    values = (values / values.sum(axis=-1, keepdims=True).clip(min=1e-300)).clip(lower, upper)
    excess = values.sum(axis=-1, keepdims=True) - 1
    slack = values - np.where(excess > 0, lower, upper)
    total_slack = slack.sum(axis=-1, keepdims=True)
    return (values - slack * excess / np.where(total_slack, total_slack, 1)).clip(lower, upper)


def _normalize_bounds(quantity: Quantity) -> tuple[Interval, ...]:
    bounds: Any = quantity.bounds
    if isinstance(bounds, Mapping):
        _require_channels(quantity, "bounds", list(bounds))
        bounds = [bounds.get(name, (None, None)) for name in quantity.channels]
    ends = np.array(bounds, object)
    if not ends.size:
        return ()
    has_list = quantity.channels or len(quantity.shape) == 1
    require(
        ends.shape in ((2,), (1, 2), (quantity.shape[0] if has_list else 1, 2))
        and all(
            end is None or (isinstance(end, Real) and not math.isnan(end)) for end in ends.flat
        ),
        f"The bounds of {quantity.name} must be (low, high), or such a pair for each channel, in a "
        f"list or by name; got {quantity.bounds!r}.",
    )
    return tuple(
        tuple(None if end is None or math.isinf(end) else float(end) for end in interval)
        for interval in ends.reshape(-1, 2)
    )


def _normalize_groups(quantity: Quantity, field_name: str) -> NameGroups:
    groups = getattr(quantity, field_name)
    if groups is True:
        require(
            field_name == "integers" or quantity.channels or len(quantity.shape) == 1,
            f"{field_name}=True needs scalars, channels or a line; got {quantity}.",
        )
        return True
    if not groups:
        return False
    require(
        isinstance(groups, list | tuple),
        f"{field_name} must be True or a list of names, got {groups!r}.",
    )
    is_nested = all(isinstance(group, list | tuple) and group for group in groups)
    groups = tuple(map(tuple, groups if is_nested else [groups]))
    _require_channels(quantity, field_name, [name for group in groups for name in group])
    return groups


def _require_channels(quantity: Quantity, field_name: str, names: list[str]) -> None:
    require(
        all(name in quantity.channels and names.count(name) == 1 for name in names),
        f"{field_name} must name each scalar or channel at most once, among "
        f"{list(quantity.channels)}; got {names}.",
    )


def _resolve_groups(quantity: Quantity, groups: NameGroups) -> list[list[int]]:
    if isinstance(groups, bool):
        return [list(range(quantity.shape[0]))] if groups else []
    return [list(map(quantity.channels.index, group)) for group in groups]
