"""The settings of `import`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AllowInfNan

from insonify_sims.io.api import ArraySpec, read
from insonify_sims.problem import GaussianNoise, ModelError, NoiseLevel, Quantity, require

type Names = str | tuple[str, ...]
type NameGroups = bool | tuple[str, ...] | tuple[tuple[str, ...], ...]
type Bound = Annotated[float, AllowInfNan()] | None
type Interval = tuple[Bound, Bound]
type Side = Literal["x", "y"]
type PairLayout = Literal["first", "last", "single"]


@dataclass(frozen=True)
class ImportSettings:
    """What the files do not declare about their pairs."""

    name: str = "pairs"
    """The problem's name."""
    x: Names = "x"
    """The variable or column that holds the unknown; several are its channels or scalars."""
    y: Names = "y"
    """The same for the measurement."""
    pairs: Literal["first", "last", "single"] | None = None
    """The axis that indexes a file's pairs, or single for one pair in each file."""
    x_unit: Names = ""
    """One unit, or one for each channel."""
    y_unit: Names = ""
    """The same for y."""
    x_channels: tuple[str, ...] = ()
    """Names for the first axis of one x: its channels, or its scalars."""
    y_channels: tuple[str, ...] = ()
    """The same for y."""
    x_shape: tuple[int, ...] = ()
    """The shape of one x, if it is stored flat."""
    y_shape: tuple[int, ...] = ()
    """The same for y."""
    x_extent: tuple[float, ...] = ()
    """A line's start and end, or an image's left, right, bottom and top edge."""
    y_extent: tuple[float, ...] = ()
    """The same for y."""
    length_unit: str = ""
    """The unit of the extents."""
    x_bounds: Interval | tuple[Interval, ...] | dict[str, Interval] = ()
    """The lowest and highest value of x, or such a pair for each scalar, in a list or by name."""
    x_integers: bool | tuple[str, ...] = False
    """Whether x holds integers, or the names of the scalars or channels that do."""
    x_ordered: NameGroups = False
    """Names whose values never decrease, or several such lists; true is the whole first axis."""
    x_simplex: NameGroups = False
    """The same for values that are nonnegative and sum to 1."""
    noise: NoiseLevel | None = None
    """If y is noise-free: the standard deviation of the noise to add, in y's unit, or a range.
    With 0, none is added even if y is an exact function of x."""
    repeats: str = ""
    """Instead of noise: a file of repeat scans, to which the noise is fitted."""
    model_errors: tuple[ModelError, ...] = ()
    """What the instrument adds to y: tables with the fields of a ModelError."""
    log_of: tuple[str, str] | None = None
    """The name and unit of E, if x is log10(E / reference)."""
    mirror: bool = False
    """Whether a pair stays valid when the last axis of both x and y is reversed."""

    def __post_init__(self) -> None:
        require(
            self.noise is None or not self.repeats,
            f"Set noise or repeats, not both; got noise={self.noise} and repeats={self.repeats!r}.",
        )
        require(
            self.x and self.y, f"x and y must name variables, got x={self.x!r} and y={self.y!r}."
        )

    def get_variable_names(self, side: Side) -> tuple[str, ...]:
        names = getattr(self, side)
        return (names,) if isinstance(names, str) else names

    def build_quantity(
        self, side: Side, stored_shape: tuple[int, ...], is_complex: bool
    ) -> Quantity:
        """`stored_shape` is the shape of one variable in one pair."""
        names = self.get_variable_names(side)
        unit = getattr(self, f"{side}_unit")
        channels = getattr(self, f"{side}_channels")
        declared_shape = getattr(self, f"{side}_shape")
        shape = declared_shape or stored_shape
        if len(names) > 1 or not stored_shape:
            shape = (len(names), *shape)
            channels = channels or names
        elif len(shape) > 1 and not declared_shape:
            has_channels_last = shape[-1] == len(channels) and shape[0] != len(channels)
            if has_channels_last:
                shape = (shape[-1], *shape[:-1])
        has_single_unit = isinstance(unit, str)
        return Quantity(
            names[0] if len(names) == 1 else side,
            unit if has_single_unit else "",
            shape,
            extent=getattr(self, f"{side}_extent") or None,
            length_unit=self.length_unit,
            is_complex=is_complex,
            channels=channels,
            log_of=self.log_of if side == "x" else None,
            channel_units=() if has_single_unit else unit,
        )

    def build_noise(self, y: Quantity) -> GaussianNoise | None:
        """Return the noise that training adds, or None if y is already noisy."""
        if not self.repeats:
            return None if self.noise in (None, 0) else GaussianNoise(self.noise)
        scans = read(self.repeats, ArraySpec(y, name=""))
        require(
            scans.shape[1:] == y.shape,
            f"repeats must be a stack of arrays of y's shape {y.shape}, but {self.repeats} has "
            f"shape {scans.shape}.",
        )
        return GaussianNoise.from_repeats(scans)
