"""The tables of a case file: materials, loads, supports and the objective, in SI units.

Field names are the file's TOML keys.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

from insonify_sims.problem import require

type GroupNames = str | int | list[str | int]
type Axis = Literal["x", "y", "z"]

METERS_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001}


def list_group_names(names: GroupNames) -> list[str]:
    """Return physical group names as strings. An unnamed group is identified by its tag."""
    if not isinstance(names, list):
        names = [names]
    return [str(name) for name in names]


def require_positive(**values: float | None) -> None:
    for name, value in values.items():
        require(value is None or value > 0, f"{name} must be positive, got {value}.")


def require_loss_factor(value: float | None) -> None:
    require(value is None or 0 <= value <= 2, f"loss_factor must be in [0, 2], got {value}.")


def _require_exactly_one(**values: object) -> None:
    specified = [name for name, value in values.items() if value is not None]
    require(
        len(specified) == 1,
        f"Give exactly one of {', '.join(values)}; got {' and '.join(specified) or 'none'}.",
    )


@dataclass(frozen=True)
class Solid:
    """An isotropic linear elastic material and the regions that it fills."""

    regions: GroupNames
    youngs_modulus: float
    poisson_ratio: float
    density: float
    loss_factor: float | None = None

    def __post_init__(self) -> None:
        require_positive(youngs_modulus=self.youngs_modulus, density=self.density)
        require_loss_factor(self.loss_factor)
        require(
            -1 < self.poisson_ratio < 0.5,
            f"poisson_ratio must be in (-1, 0.5), got {self.poisson_ratio}.",
        )

    def compute_lame_parameters(self, plane_stress: bool) -> tuple[float, float]:
        """Return (mu, lambda) in Pa."""
        nu = self.poisson_ratio
        mu = self.youngs_modulus / (2 + 2 * nu)
        denominator = 1 - nu if plane_stress else 1 - 2 * nu
        return mu, 2 * mu * nu / denominator


@dataclass(frozen=True)
class Fluid:
    """An acoustic medium, the regions that it fills, and those of its absorbing layer."""

    regions: GroupNames
    density: float
    bulk_modulus: float | None = None
    sound_speed: float | None = None
    loss_factor: float | None = None
    absorbing: GroupNames = field(default_factory=list)

    def __post_init__(self) -> None:
        _require_exactly_one(bulk_modulus=self.bulk_modulus, sound_speed=self.sound_speed)
        require_positive(
            density=self.density, bulk_modulus=self.bulk_modulus, sound_speed=self.sound_speed
        )
        require_loss_factor(self.loss_factor)

    @property
    def modulus(self) -> float:
        """The bulk modulus in Pa, whether specified or derived from `sound_speed`."""
        if self.bulk_modulus is not None:
            return self.bulk_modulus
        assert self.sound_speed is not None
        return self.density * self.sound_speed**2


@dataclass(frozen=True)
class Load:
    """A uniform load on a boundary."""

    on: GroupNames
    pressure: float | None = None
    traction: list[float] | None = None
    acceleration: float | None = None

    def __post_init__(self) -> None:
        _require_exactly_one(
            pressure=self.pressure, traction=self.traction, acceleration=self.acceleration
        )


@dataclass(frozen=True)
class Support:
    """A prescribed displacement. By default all axes are fixed at zero."""

    on: GroupNames
    fix: Axis | list[Axis] | None = None
    displacement: list[float] | None = None


@dataclass(frozen=True)
class Objective:
    """The compliance, or a squared amplitude integrated over `region`, divided by `unit`."""

    quantity: Literal["pressure", "displacement", "compliance"]
    region: GroupNames = field(default_factory=list)
    unit: float = 1.0

    def __post_init__(self) -> None:
        require_positive(unit=self.unit)
        regions = list_group_names(self.region)
        if self.quantity == "compliance":
            require(not regions, f'quantity = "compliance" takes no region, got {self.region!r}.')
        else:
            require(regions, f'quantity = "{self.quantity}" needs a region: set region = "NAME".')


@dataclass(frozen=True)
class Case:
    """A case file without its [material] and [shape] tables."""

    mesh: str
    solids: dict[str, Solid]
    objective: Objective
    fluids: dict[str, Fluid] = field(default_factory=dict)
    loads: list[Load] = field(default_factory=list)
    supports: list[Support] = field(default_factory=list)
    frequency: float | None = None
    angular_frequency: float | None = None
    plane: Literal["stress", "strain"] | None = None
    mesh_unit: Literal["m", "cm", "mm"] = "m"

    def __post_init__(self) -> None:
        _require_exactly_one(frequency=self.frequency, angular_frequency=self.angular_frequency)
        require(self.solids, "solids is empty: add a [solids.NAME] table.")
        key = "angular_frequency" if self.frequency is None else "frequency"
        value = getattr(self, key)
        require(self.omega >= 0, f"{key} must not be negative, got {value}.")
        if self.fluids:
            require(self.omega > 0, f"{key} must be positive in a case with a fluid, got {value}.")
        if self.objective.quantity == "compliance":
            require(
                self.omega == 0,
                f'quantity = "compliance" needs a static case with {key} = 0, got {value}.',
            )

    @property
    def omega(self) -> float:
        """The angular frequency in rad/s; 0 in a static case."""
        return self.angular_frequency or math.tau * (self.frequency or 0)
