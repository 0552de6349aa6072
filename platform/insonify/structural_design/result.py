"""The result of `design`, and its summaries as text, tables and JSON."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from insonify.plotting.report import Table
from insonify_sims.design.postprocessing import NodalFields
from insonify_sims.design.study import Study, TrialResult

MANUFACTURING_TOLERANCE = 0.01
"""Few real structures have their resonances within this fraction of the designed frequencies."""


@dataclass(frozen=True, repr=False)
class DesignResult:
    """A finished design study. Objective values are in the case's `objective.unit`."""

    title: str
    """The report's title."""
    study: Study
    """The case, the mesh, the settings and the seed."""
    trials: list[TrialResult]
    """The result of every trial, strongest regularization first."""
    selected: TrialResult
    """The most regularized trial within 10% of the best, among those that hold if any do."""
    before: NodalFields
    """The fields of the unmodified structure."""
    after: NodalFields
    """The fields of the selected design."""
    report: Path
    """The HTML report. The other output files are in its directory."""

    def __repr__(self) -> str:
        return f"{self.title}. {self.verdict}"

    @property
    def initial(self) -> float:
        """The objective of the unmodified structure, on the verification elements."""
        return self.selected.initial

    @property
    def final(self) -> float:
        """The design's objective on the elements that it was last optimized on."""
        return self.selected.final

    @property
    def verified(self) -> float:
        """The design's objective on the verification elements, of one degree more."""
        return self.selected.verified

    @property
    def holds(self) -> bool:
        """Whether `final` and `verified` agree within the setting `tolerance`."""
        return self.selected.holds

    @property
    def frequency_range(self) -> tuple[float, float] | None:
        """The interval in Hz where the design keeps half of its reduction; None if static."""
        before, after = self.before.response, self.after.response
        if before is None or after is None:
            return None
        omega = after.omega
        center = self.study.case.omega
        is_degraded = after.objective * self.selected.reduction > 2 * before.interpolate(omega)
        degraded_below = omega[is_degraded & (omega <= center)].max(initial=0)
        degraded_above = omega[is_degraded & (omega >= center)].min(initial=np.inf)
        lower = omega[omega > degraded_below].min(initial=center)
        upper = omega[omega < degraded_above].max(initial=center)
        return float(lower / math.tau), float(upper / math.tau)

    @property
    def verdict(self) -> str:
        """A few lines on the reduction, its convergence and its bandwidth."""
        lines = [self._describe_reduction(), self._describe_convergence()]
        if self.selected.is_gray:
            lines.append(
                f"{self.selected.metrics['grey_share']:.0%} of the control region is neither "
                "material: raise binary_penalty."
            )
        if self.selected.reduction > 1 and (frequency_range := self.frequency_range):
            lines.append(self._describe_bandwidth(*frequency_range))
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        """Return the contents of design.json.

        Returns:
            The selected trial's summary, with `frequency_range`, `verdict`, `report` and the
            summaries of all `trials`.
        """
        return summarize_trial(self.selected) | {
            "frequency_range": self.frequency_range,
            "verdict": self.verdict,
            "trials": [summarize_trial(result) for result in self.trials],
            "report": str(self.report),
        }

    def tables(self) -> list[Table]:
        """Return the report's tables.

        Returns:
            One table, with a row for each trial.
        """
        names = [name.removesuffix("_penalty") for name in self.selected.trial.hyperparameters]
        header = ["start", *names, "final", "verified", "degree", "factor", ""]
        rows = [self._format_row(result) for result in self.trials]
        return [Table(f"Trials, from an initial objective of {self.initial:.5g}", header, rows)]

    def _describe_reduction(self) -> str:
        if not self.study.settings.iterations and not self.selected.trial.start:
            return f"The structure's objective is {self.verified:.5g}."
        change = f"{self.initial:.4g} to {self.verified:.4g}"
        if self.selected.reduction <= 1:
            return f"No better design was found: the objective goes from {change}."
        factor = _format_reduction(self.selected.reduction)
        return f"The objective falls from {change}, by a factor of {factor}."

    def _describe_convergence(self) -> str:
        degree = self.selected.degree
        difference = abs(self.final - self.verified) / max(self.final, self.verified)
        comparison = f"elements of degree {degree - 1} and {degree} differ by {difference:.2%}"
        if self.holds:
            return f"The design holds: {comparison}."
        return (
            f"No design holds: {comparison}, so do not trust this one. Give a loss_factor, "
            "a finer mesh or a higher max_unknowns."
        )

    def _describe_bandwidth(self, lower_frequency: float, upper_frequency: float) -> str:
        center = self.study.case.omega / math.tau
        lower_offset = lower_frequency / center - 1
        upper_offset = upper_frequency / center - 1
        interval = f"{100 * lower_offset:+.2g}% to {100 * upper_offset:+.2g}% of {center:,.5g} Hz"
        text = f"It keeps half of that factor from {interval}"
        is_narrow = min(-lower_offset, upper_offset) < MANUFACTURING_TOLERANCE
        if is_narrow and not self.study.settings.band:
            text += ", which is too narrow to build: set band and loss_factor"
        return f"{text}."

    def _format_row(self, result: TrialResult) -> list[str]:
        return [
            str(result.trial.start),
            *(f"{value:g}" for value in result.trial.hyperparameters.values()),
            f"{result.final:.4g}",
            f"{result.verified:.4g}",
            str(result.degree),
            _format_reduction(result.reduction),
            self._format_status(result),
        ]

    def _format_status(self, result: TrialResult) -> str:
        if result is self.selected:
            return "picked"
        if not result.holds:
            return "unsure"
        return "grey" if result.is_gray else ""


def summarize_trial(result: TrialResult) -> dict[str, float]:
    """Return a trial's scalars under their keys in design.json and MLflow."""
    summary = {
        "initial": result.initial,
        "final": result.final,
        "verified": result.verified,
        "reduction": result.reduction,
        "holds": result.holds,
        "degree": result.degree,
        "unknowns": result.unknowns,
        "seconds": result.seconds,
        "start": result.trial.start,
    }
    return summary | result.trial.hyperparameters | result.metrics


def _format_reduction(reduction: float) -> str:
    return f"{reduction:,.0f}" if reduction >= 100 else f"{reduction:.4g}"
