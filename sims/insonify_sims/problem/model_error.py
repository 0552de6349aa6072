"""What an instrument adds beyond noise. A description declares it, and training draws it anew."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple, get_args

import numpy as np

from insonify_sims.problem.errors import InputError
from insonify_sims.problem.schema import convert_to_tuples
from insonify_sims.problem.validation import require

if TYPE_CHECKING:
    from insonify_sims.problem.description import Description

type Kind = Literal["gain", "phase", "offset"]
type Axis = str | int

MAX_MODEL_ERRORS = 16
MAX_SIZES = {"gain": 1.0, "phase": 100.0, "offset": math.inf}
COLUMN_NAMES = ("column", "sensor")
ROW_NAMES = ("row", "source")


class Pattern(NamedTuple):
    """How an error of unit size varies over y. Each field has an entry for each axis of y."""

    is_independent: tuple[bool, ...]
    lengths: tuple[float, ...]
    """Correlation lengths in samples, or 0."""
    is_linear: tuple[bool, ...]


@dataclass(frozen=True)
class ModelError:
    """A random error of the instrument, which is the same for repeats of one measurement.

    For a normal z, `gain` multiplies y by exp(size z), `phase` rotates it by size z radians, and
    `offset` adds size z. By default one z serves the whole measurement; `per`, `length` and
    `drift` let it vary. The fields are the arguments.

    Raises:
        InputError: If a field is invalid.
    """

    # In settings, a misspelled key must not be ignored.
    __pydantic_config__: ClassVar[dict[str, object]] = {"extra": "forbid", "strict": True}

    kind: Kind
    """One of "gain", "phase" and "offset"."""
    size: float | tuple[float, float]
    """The standard deviation, or a (low, high) range from which each measurement draws it
    log-uniformly. It is always stored as a range."""
    per: Axis | tuple[Axis, ...] = ()
    """The axes along which z is independent: "channel", "row" or "source", "column" or "sensor",
    or the index of an axis of y."""
    length: float | tuple[float, ...] = ()
    """Makes z a smooth field, with correlation exp(-(distance / length)^2 / 2). It is in samples:
    one for all axes of y's grid, or one for each, where 0 is no variation."""
    drift: Axis | None = None
    """An axis along which z is multiplied by a ramp from -1 to 1."""
    relative: bool = False
    """Whether the size of an offset is a fraction of the measurement's RMS, and not in y's unit."""

    def __post_init__(self) -> None:
        kinds = get_args(Kind.__value__)
        require(self.kind in kinds, f"kind must be one of {', '.join(kinds)}; got {self.kind!r}.")
        sizes = _convert_to_numbers("size", self.size)
        require(
            len(sizes) in (1, 2) and 0 < sizes[0] <= sizes[-1],
            f"size must be above 0, or an increasing range such as [0.01, 0.05]; got {self.size}.",
        )
        require(
            sizes[-1] <= self.max_size,
            f"The size of this {self.kind} error must be at most {self.max_size:g}, got "
            f"{self.size}: write a gain or a relative offset as a fraction, such as 0.05 for 5%.",
        )
        require(
            not self.relative or self.kind == "offset",
            f"relative applies only to an offset, not to a {self.kind} error.",
        )
        lengths = _convert_to_numbers("length", self.length)
        require(min(lengths, default=0) >= 0, f"length must not be negative, got {self.length}.")
        per = convert_to_tuples(self.per)
        object.__setattr__(self, "size", (sizes[0], sizes[-1]))
        object.__setattr__(self, "length", lengths)
        object.__setattr__(self, "per", per if isinstance(per, tuple) else (per,))

    @property
    def sizes(self) -> tuple[float, float]:
        """The lowest and the highest size."""
        assert isinstance(self.size, tuple)
        return self.size

    @property
    def max_size(self) -> float:
        """The limit on `size`, which catches a percentage that was meant as a fraction."""
        return 1.0 if self.relative else MAX_SIZES[self.kind]

    def resolve_pattern(self, description: Description) -> Pattern:
        """Check the error against a description's y, and resolve its axes.

        Args:
            description: The description that declares it.

        Returns:
            The variation along each axis of y.

        Raises:
            InputError: If the error does not apply to this y.
        """
        assert isinstance(self.per, tuple)
        assert isinstance(self.length, tuple)
        y = description.y
        require(
            self.kind != "phase" or y.is_complex or y.wrapped,
            f"A phase error needs a complex y or a wrapped phase, and {y.name} is neither.",
        )
        require(
            self.kind == "phase" or not y.wrapped,
            f"{y.name} is a wrapped phase, which takes only phase errors; got a {self.kind} error.",
        )
        require(
            len(self.length) in (0, len(y.grid)) or (len(self.length) == 1 and y.grid),
            f"length needs one value, or one for each of the {len(y.grid)} axes of the grid of "
            f"{y.name}; got {self.length}.",
        )
        require(
            not description.full_shape or (not self.length and self.drift is None),
            f"A model error with a length or a drift needs the whole of {y.name}, not the view "
            f"{description.view!r}.",
        )
        lengths = np.zeros(len(y.shape))
        if self.length:
            lengths[-len(y.grid) :] = self.length
        require(
            (lengths <= y.shape).all(),
            f"length is in samples, and must not exceed the grid of {y.name}, {y.grid}; got "
            f"{self.length}. For no variation along an axis, give 0.",
        )
        independent_axes = {index for axis in self.per for index in _find_axes(axis, description)}
        linear_axes = () if self.drift is None else _find_axes(self.drift, description)[-1:]
        is_independent = np.isin(range(len(y.shape)), list(independent_axes))
        return Pattern(
            tuple(is_independent.tolist()),
            tuple(np.where(is_independent, 0, lengths).tolist()),
            tuple(np.isin(range(len(y.shape)), linear_axes).tolist()),
        )


def _convert_to_numbers(name: str, value: object) -> tuple[float, ...]:
    numbers = np.ravel(np.array(value, object))
    require(
        all(isinstance(number, int | float) and math.isfinite(number) for number in numbers),
        f"{name} must be finite numbers, got {value!r}.",
    )
    return tuple(map(float, numbers))


def _find_axes(axis: Axis, description: Description) -> range:
    """Return the axes of y that a name or an index stands for."""
    y = description.y
    axis_count = len(y.shape)
    if isinstance(axis, Integral):
        require(
            -axis_count <= axis < axis_count and not description.views,
            f"A model error's axis must be in [{-axis_count}, {axis_count - 1}], or a name if y "
            f"has views; got {axis}.",
        )
        index = int(axis) % axis_count
        return range(index, index + 1)
    if axis == "channel":
        require(y.channels, f'A model error varies by "channel", but {y.name} has no channels.')
        return range(1)
    # A sensor array's sensors may span several axes.
    first_column_axis = axis_count - 1
    while math.prod(y.shape[first_column_axis:]) < description.table_shape[1]:
        first_column_axis -= 1
    if axis in COLUMN_NAMES:
        return range(first_column_axis, axis_count)
    if axis in ROW_NAMES:
        require(
            first_column_axis or description.full_shape,
            f"A model error varies by {axis!r}, but {y.name} has only one axis: use 'column'.",
        )
        return range(max(0, first_column_axis - 1), first_column_axis)
    raise InputError(
        f"A model error's axis must be channel, {', '.join(ROW_NAMES + COLUMN_NAMES)} or an "
        f"index; got {axis!r}."
    )
