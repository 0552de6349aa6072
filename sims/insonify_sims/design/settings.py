"""Settings of material design and shape design. docs/design.md describes each field."""

from dataclasses import dataclass, field
from typing import Literal

from insonify_sims.design.case import (
    GroupNames,
    list_group_names,
    require_loss_factor,
    require_positive,
)
from insonify_sims.problem import require, require_integer

MAX_DEGREE = 7
MAX_TRIALS = 1000
DEFAULT_MAX_UNKNOWNS = {2: 300_000, 3: 60_000}
"""By mesh dimension."""
MAX_GRAY_FRACTION = 0.05
"""The volume fraction of a two-material layout that may have intermediate stiffness."""

type Sweep = float | list[float]
type Hyperparameters = dict[str, float]
"""One value of each swept setting, by the setting's name."""


def _parse_sweep(name: str, sweep: Sweep) -> list[float]:
    """Return the distinct values of a swept setting in descending order."""
    values = sweep if isinstance(sweep, list) else [sweep]
    require(
        values and min(values) >= 0, f"{name} needs one or more non-negative values, got {sweep}."
    )
    return sorted({float(value) for value in values}, reverse=True)


@dataclass(frozen=True)
class DesignSettings:
    """The settings that both kinds of design have."""

    band: float = 0.0
    loss_factor: float = 0.0
    starts: int = 3
    iterations: int = 100
    degree: int = 2
    tolerance: float = 0.02
    max_unknowns: int | None = None

    def __post_init__(self) -> None:
        require(
            0 <= self.band <= 0.2,
            f"band must be in [0, 0.2], got {self.band}. It is a fraction of the frequency: "
            "0.02 means +-2%.",
        )
        require_loss_factor(self.loss_factor)
        require_integer("starts", self.starts, 1, MAX_TRIALS)
        require_integer("iterations", self.iterations, 0, 100_000)
        require_integer("degree", self.degree, 1, MAX_DEGREE - 1)
        require(
            0 < self.tolerance < 1,
            f"tolerance must be in (0, 1), got {self.tolerance}. It is relative: 0.02 means 2%.",
        )
        trial_count = self.starts * len(self.list_hyperparameters())
        require(
            trial_count <= MAX_TRIALS,
            f"starts={self.starts} and the swept values make {trial_count:,} trials; the limit is "
            f"{MAX_TRIALS:,}.",
        )

    def list_hyperparameters(self) -> list[Hyperparameters]:
        """Return the grid of swept values, strongest regularization first."""
        raise NotImplementedError


@dataclass(frozen=True)
class MaterialSettings(DesignSettings):
    control: GroupNames = field(default_factory=list)
    layout: Literal["graded", "two-material"] = "graded"
    softest: float = 0.1
    regularisation: Sweep = field(default_factory=lambda: [1e-4, 1e-6])
    binary_penalty: Sweep = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            list_group_names(self.control),
            'Name the region whose material may change: control = "NAME", under [material].',
        )
        require(1e-4 <= self.softest < 1, f"softest must be in [0.0001, 1), got {self.softest}.")

    def list_hyperparameters(self) -> list[Hyperparameters]:
        weights = _parse_sweep("regularisation", self.regularisation)
        if self.layout == "graded":
            return [{"regularisation": weight} for weight in weights]
        penalties = _parse_sweep("binary_penalty", self.binary_penalty)
        return [
            {"regularisation": weight, "binary_penalty": penalty}
            for weight in weights
            for penalty in penalties
        ]


@dataclass(frozen=True)
class ShapeSettings(DesignSettings):
    iterations: int = 60
    interface: GroupNames = field(default_factory=list)
    keep_area: bool = True
    smoothing: Sweep = 0.05
    gradient: Literal["discrete", "boundary"] = "discrete"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            list_group_names(self.interface),
            'Name the curve that may move: interface = "NAME", under [shape].',
        )

    def list_hyperparameters(self) -> list[Hyperparameters]:
        lengths = _parse_sweep("smoothing", self.smoothing)
        require_positive(smoothing=min(lengths))
        return [{"smoothing": length} for length in lengths]
