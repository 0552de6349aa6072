"""The name, unit, shape and spatial extent of the unknown or the measurement."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from insonify_sims.problem.errors import InputError
from insonify_sims.problem.support import (
    SUPPORT_FIELDS,
    Bounds,
    NameGroups,
    Support,
    normalize_support_fields,
)
from insonify_sims.problem.validation import require

type Array = NDArray[Any]

MAX_PHASES = 16


def wrap_phase(phase: Array) -> Array:
    """Reduce `phase`, in radians, to [-pi, pi]."""
    return phase - math.tau * np.rint(phase / math.tau)


class Part(NamedTuple):
    """One real field of a quantity: a channel, or the real or imaginary part of one."""

    name: str
    unit: str

    def __str__(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit else self.name


@dataclass(frozen=True)
class Quantity:
    """The metadata of an array: named scalars, a line or an image, with optional channels.

    An image is indexed [row, column], with row 0 on top, and its values lie at pixel centers.
    The fields are the arguments.

    Raises:
        InputError: If a field is invalid, or does not match `shape`.
    """

    name: str
    """The name in figures and messages."""
    unit: str
    """The unit of the values, or "" if they have none."""
    shape: tuple[int, ...]
    """The array's shape, including any channel axis."""
    phases: tuple[float, ...] | None = None
    """The only values that it takes, from 2 to 16. The first is that of the surrounding medium."""
    extent: tuple[float, ...] | None = None
    """A line's (start, end), or an image's (left, right, bottom, top), in `length_unit`."""
    length_unit: str = ""
    """The unit of `extent`."""
    is_complex: bool = False
    """Whether the values are complex."""
    channels: tuple[str, ...] = ()
    """The names along the first axis, which then is not an axis of the grid."""
    channel_units: tuple[str, ...] = ()
    """One unit for each channel, which overrides `unit`."""
    log_of: tuple[str, str] | None = None
    """The name and unit of E, if the values are log10(E / reference)."""
    log_scale: bool = False
    """Whether figures use a logarithmic scale."""
    wrapped: bool = False
    """Whether the values are phases in radians, known only modulo 2 pi."""
    total: str = ""
    """The name of the sum of the values, in reports."""
    background: float | None = None
    """The exact value that a field has outside its bodies, whose own values are continuous."""
    bounds: Bounds = ()
    """(low, high) for all values, or for each scalar or channel by name. None is an open end."""
    integers: NameGroups = False
    """True if all values are integers, or the names of the scalars or channels that are."""
    ordered: NameGroups = False
    """Names whose values never decrease, or several such lists. True is the whole first axis."""
    simplex: NameGroups = False
    """Names whose values are nonnegative and sum to 1, in the forms that `ordered` takes."""
    offsets: tuple[float, ...] = ()
    """If any, values are in double precision, and a network gets them less these: one in all, or
    one for each index of the first axis. `generate` and `import` set them if float32 is too coarse.
    """
    scales: tuple[float, ...] = ()
    """The divisors that follow `offsets`, for units whose squares float32 cannot hold."""

    def __post_init__(self) -> None:
        for field_name in ("shape", "phases", "extent", "channels", "channel_units", "log_of"):
            if (value := getattr(self, field_name)) is not None:
                object.__setattr__(self, field_name, tuple(np.ravel(value).tolist()))
        require(
            self.shape and all(isinstance(length, int) and length > 0 for length in self.shape),
            f"The shape of {self.name} must be whole numbers above 0, got {self.shape}.",
        )
        self._validate_channels()
        self._validate_materials()
        self._normalize_offsets()
        for field_name, value in normalize_support_fields(self).items():
            object.__setattr__(self, field_name, value)
        _ = self.support  # It validates the combination of the declarations.
        if self.extent:
            require(
                len(self.extent) == 2 * len(self.grid) and np.diff(self.extent)[::2].min() > 0,
                f"The extent of {self.name} must be (start, end) for a line, or (left, right, "
                f"bottom, top) for an image, each pair rising; got {self.extent}.",
            )

    @classmethod
    def scalars(cls, **units: str) -> Self:
        """Describe named scalars, as in `Quantity.scalars(depth="mm", contrast="")`.

        Args:
            **units: The unit of each scalar, by its name.

        Returns:
            A quantity with one channel for each scalar, and no grid.
        """
        return cls(
            "parameters",
            "",
            (len(units),),
            channels=tuple(units),
            channel_units=tuple(units.values()),
        )

    def with_support(
        self,
        *,
        bounds: Bounds = (),
        integers: NameGroups = False,
        ordered: NameGroups = False,
        simplex: NameGroups = False,
    ) -> Self:
        """Declare the values that the unknown can take. Every sample then satisfies them.

        Args:
            bounds: (low, high) for all values, or a dict of such pairs by name. Both ends are
                included, and None is an open end.
            integers: True for all values, or a list of names.
            ordered: A list of names whose values never decrease, or several disjoint lists. True
                is all scalars or channels, or the values of a line.
            simplex: Names whose values are nonnegative and sum to 1, in the same forms.

        Returns:
            This quantity, with these declarations in place of any earlier ones.

        Raises:
            InputError: If a name is unknown, or no value satisfies all the declarations.
        """
        return replace(self, bounds=bounds, integers=integers, ordered=ordered, simplex=simplex)

    def __str__(self) -> str:
        channels = ", ".join(map(str, map(Part, self.channels, self.units)))
        if not self.grid:
            return channels
        label = f"{self.name} in {self.unit}" if self.unit else self.name
        size = " x ".join(map(str, self.shape))
        summary = f"{label}, complex {size}" if self.is_complex else f"{label}, {size}"
        return f"{summary}: {channels}" if channels else summary

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype in which values are stored: float64 with `offsets`, else `network_dtype`."""
        return np.dtype(np.float64) if self.offsets else self.network_dtype

    @property
    def network_dtype(self) -> np.dtype[Any]:
        """The dtype in which a network gets the values: float32 or complex64."""
        return np.dtype(np.complex64 if self.is_complex else np.float32)

    @cached_property
    def support(self) -> Support | None:
        """The resolved declarations of `with_support`, or None if there are none."""
        is_declared = any(getattr(self, field_name) for field_name in SUPPORT_FIELDS)
        return Support.from_quantity(self) if is_declared else None

    @property
    def grid(self) -> tuple[int, ...]:
        """The shape without the channel axis. It is empty for named scalars."""
        return self.shape[1:] if self.channels else self.shape

    @property
    def is_image(self) -> bool:
        """Whether it is a real image with no channels."""
        return len(self.shape) == 2 and not self.channels and not self.is_complex

    @property
    def has_labels(self) -> bool:
        """Whether it has more than two phases, between which a mean is meaningless."""
        return len(self.phases or ()) > 2

    @property
    def units(self) -> tuple[str, ...]:
        """The unit of each channel. It has one entry if there are no channels."""
        return self.channel_units or (self.unit,) * max(1, len(self.channels))

    @property
    def parts(self) -> list[Part]:
        """The real fields, in the order of `as_parts`."""
        suffixes = (", real part", ", imaginary part") if self.is_complex else ("",)
        return [
            Part(name + suffix, unit)
            for name, unit in zip(self.channels or [self.name], self.units, strict=True)
            for suffix in suffixes
        ]

    @property
    def float_count(self) -> int:
        """The number of real numbers in one array."""
        return math.prod(self.shape) * (2 if self.is_complex else 1)

    def as_parts(self, values: Array) -> Array:
        """Convert `values` [..., *shape] to real fields [..., part, *grid]."""
        batch_shape = values.shape[: values.ndim - len(self.shape)]
        channels = values.reshape(*batch_shape, -1, *self.grid)
        if not self.is_complex:
            return channels
        components = np.stack([channels.real, channels.imag], axis=len(batch_shape) + 1)
        return components.reshape(*batch_shape, -1, *self.grid)

    def to_network_units(self, values: Array) -> Array:
        """Remove any `offsets` and `scales` from `values` [..., *shape]."""
        if not self.offsets:
            return values
        offsets, scales = self._broadcast_offsets()
        with np.errstate(over="ignore"):
            return ((values - offsets) / scales).astype(self.network_dtype)

    def to_physical_units(self, values: Array) -> Array:
        """Invert `to_network_units`."""
        if not self.offsets:
            return values
        offsets, scales = self._broadcast_offsets()
        return values * scales + offsets

    def to_absolute(self, reference: float) -> Self:
        """Describe `reference * 10 ** values`.

        Args:
            reference: The reference value, in the unit that `log_of` names.

        Returns:
            A quantity with the name and unit of `log_of`.

        Raises:
            InputError: If `log_of` is None, or `reference` is not positive and finite.
        """
        if not self.log_of:
            raise InputError(f"{self.name} is not relative to anything, so it takes no reference.")
        require(0 < reference < math.inf, f"reference must be positive; got {reference}.")
        name, unit = self.log_of
        return replace(
            self.with_support(),
            name=name,
            unit=unit,
            log_of=None,
            log_scale=True,
            phases=self.phases and tuple(reference * 10**phase for phase in self.phases),
            background=None if self.background is None else reference * 10**self.background,
        )

    def with_margin(self, margin: int) -> Self:
        """Return this image with `margin` more pixels on every side."""
        extent = self.extent
        if extent:
            pixel_sizes = np.diff(extent)[::2] / self.grid[::-1]
            extent = tuple(np.add(extent, margin * np.outer(pixel_sizes, (-1, 1)).ravel()))
        grid = (length + 2 * margin for length in self.grid)
        return replace(self, shape=(*self.shape[:-2], *grid), extent=extent)

    def canonicalize(self, values: Array) -> Array:
        """Return the principal values of a phase, and any other `values` unchanged."""
        return wrap_phase(values) if self.wrapped else values

    def subtract(self, minuend: Array, subtrahend: Array) -> Array:
        """Return `minuend - subtrahend`, reduced to [-pi, pi] for a phase."""
        return self.canonicalize(minuend - subtrahend)

    def pixel_centres(self) -> Array:
        """Compute the coordinates of the pixel centers.

        Returns:
            An array [axis, *grid] that holds the position along a line, or an image's (x, y). It
            is in `length_unit`, or in pixels if there is no extent.
        """
        lengths = self.grid[::-1]
        edges = self.extent or [edge for length in lengths for edge in (0, length)]
        horizontal, *vertical = (
            low + (np.arange(length) + 0.5) * (high - low) / length
            for length, low, high in zip(lengths, edges[::2], edges[1::2], strict=True)
        )
        return np.stack(np.meshgrid(horizontal, *(heights[::-1] for heights in vertical)))

    def _broadcast_offsets(self) -> tuple[Array, Array]:
        shape = (-1, *[1] * (len(self.shape) - 1))
        return np.reshape(self.offsets, shape), np.reshape(self.scales or 1.0, shape)

    def _normalize_offsets(self) -> None:
        for field_name in ("offsets", "scales"):
            values = tuple(np.ravel(getattr(self, field_name)).astype(float).tolist())
            object.__setattr__(self, field_name, values)
            require(
                not values
                or (
                    len(values) in (1, self.shape[0])
                    and all(map(_is_finite_number, values))
                    and self.offsets
                    and not self.is_complex
                ),
                f"The {field_name} of {self.name} must be 1 or {self.shape[0]} finite numbers, of "
                f"a real quantity with offsets; got {values}.",
            )

    def _validate_channels(self) -> None:
        channel_count = len(self.channels)
        require(
            channel_count in (0, self.shape[0]) and len(set(self.channels)) == channel_count,
            f"{self.name} has shape {self.shape}, so channels must be {self.shape[0]} different "
            f"names, for its first axis; got {self.channels}.",
        )
        require(
            len(self.channel_units) in (0, channel_count),
            f"{self.name} needs a unit for each channel: it has {channel_count} channels, but "
            f"channel_units is {self.channel_units}.",
        )

    def _validate_materials(self) -> None:
        if phases := self.phases:
            # Two may round to one value, as for a homogeneous specimen. More are labels in float32.
            dtype = np.float32 if len(phases) > 2 else float
            require(
                all(map(_is_finite_number, phases))
                and 2 <= len(np.unique(np.array(phases, dtype))) == len(phases) <= MAX_PHASES
                and not self.channels
                and not self.is_complex,
                f"The phases of {self.name} must be 2 to {MAX_PHASES} different finite values, of "
                f"a real field with no channels; got {phases}.",
            )
        if self.background is None:
            return
        require(
            _is_finite_number(self.background) and self.grid and not self.is_complex,
            f"The background of {self.name} must be one finite number, of a real line, image or "
            f"volume; got {self.background!r}.",
        )
        require(
            not phases,
            f"{self.name} has both background={self.background} and phases={phases}: declare "
            "phases if it takes only those values, and background if its bodies are continuous.",
        )
        object.__setattr__(self, "background", float(self.background))


def _is_finite_number(value: object) -> bool:
    return isinstance(value, Real) and abs(float(value)) <= float(np.finfo(np.float32).max)
