"""A design study and its trials as picklable data. This module does not import dolfinx."""

from dataclasses import dataclass
from typing import NamedTuple

from insonify_sims.design.case import Case, list_group_names
from insonify_sims.design.fe_model import FiniteElementModel
from insonify_sims.design.mesh import Mesh
from insonify_sims.design.settings import (
    DEFAULT_MAX_UNKNOWNS,
    MAX_GRAY_FRACTION,
    Hyperparameters,
    MaterialSettings,
    ShapeSettings,
)
from insonify_sims.design.terms import Design
from insonify_sims.problem import require

SELECTION_FACTOR = 1.1
"""A more regularized design is selected if its objective is within this factor of the best."""


class Trial(NamedTuple):
    """One initial design with one combination of the swept settings."""

    start: int
    """The index of the initial design; 0 is the unmodified structure."""
    hyperparameters: Hyperparameters
    """The swept settings' values, by name."""

    def __str__(self) -> str:
        parts = [f"start {self.start}"]
        for name, value in self.hyperparameters.items():
            parts.append(f"{name.replace('_', ' ')} {value:g}")
        return ", ".join(parts)


class HistoryEntry(NamedTuple):
    degree: int
    objective: float


@dataclass(frozen=True)
class TrialResult:
    """An optimized design and its verification on elements of one degree more."""

    trial: Trial
    """The start and the hyperparameters."""
    design: Design
    """The optimized node coordinates and stiffness."""
    initial: float
    """The objective of the unmodified structure, at `degree`."""
    final: float
    """The design's objective at `degree - 1`, where it was last optimized."""
    verified: float
    """The design's objective at `degree`."""
    degree: int
    """The element degree of the verification."""
    unknowns: int
    """The number of free degrees of freedom at `degree`."""
    holds: bool
    """Whether `final` and `verified` agree within the setting `tolerance`."""
    history: list[HistoryEntry]
    """The element degree and the objective at each iteration."""
    metrics: dict[str, float]
    """soft_share and grey_share of a layout, or largest_shift, area_change and least_quality."""
    seconds: float
    """The trial's wall-clock time."""

    @property
    def reduction(self) -> float:
        """The factor `initial / verified`."""
        return self.initial / self.verified

    @property
    def is_gray(self) -> bool:
        """Whether this is a two-material layout with too much intermediate stiffness."""
        is_binary = "binary_penalty" in self.trial.hyperparameters
        return is_binary and self.metrics["grey_share"] > MAX_GRAY_FRACTION


@dataclass(frozen=True)
class Study:
    case: Case
    mesh: Mesh
    settings: MaterialSettings | ShapeSettings
    seed: int

    @property
    def max_unknowns(self) -> int:
        return self.settings.max_unknowns or DEFAULT_MAX_UNKNOWNS[self.mesh.dimension]

    def build_model(self) -> FiniteElementModel:
        settings = self.settings
        if not self.case.omega:
            require(not settings.band, f"band must be 0 in a static case, got {settings.band}.")
        control = []
        if isinstance(settings, MaterialSettings):
            control = list_group_names(settings.control)
        return FiniteElementModel(self.case, self.mesh, settings.loss_factor, control)

    def list_trials(self) -> list[Trial]:
        """Return all trials, strongest regularization first."""
        return [
            Trial(start, hyperparameters)
            for hyperparameters in self.settings.list_hyperparameters()
            for start in range(self.settings.starts)
        ]

    def select_result(self, results: list[TrialResult]) -> TrialResult:
        """Return the most regularized near-best result, preferring converged and binary ones."""
        results = [result for result in results if result.holds] or results
        results = [result for result in results if not result.is_gray] or results
        best_value = min(result.verified for result in results)
        threshold = best_value + (SELECTION_FACTOR - 1) * abs(best_value)
        grid = self.settings.list_hyperparameters()
        return min(
            (result for result in results if result.verified <= threshold),
            key=lambda result: (grid.index(result.trial.hyperparameters), result.verified),
        )
