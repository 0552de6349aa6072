"""The result of `tune`. The fields' names are the keys of `tuning.json`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from insonify.plotting.report import Table
from insonify.tuning.search_spaces import TRAINING_STUDY

DEFAULT_SAMPLER_SEARCH = "default"
"""The `search` of the confirmation that changes which sampler is the default."""

type SettingValue = float | int | bool | str | None


@dataclass(frozen=True)
class TrialResult:
    """A finished trial."""

    search: str
    """The trial's study: "ald", "ode" or "training"."""
    number: int
    """The trial's number within its study, from 0."""
    origin: str
    """Where an initial trial's parameters come from: "thesis", "present" (the model's current
    settings), or "present / 2" and "present / 4" (those with fewer evaluations). Empty for a
    trial that Optuna proposed."""
    state: str
    """One of "complete", "pruned" and "fail"."""
    parameters: dict[str, Any]
    """The searched parameters' values, by name."""
    scores: list[float]
    """The score at each rung that the trial reached. The prior scores 1, and lower is better."""
    evaluations: int | None
    """Network evaluations per sample, or None if the trial failed before its first score."""
    coverage: float | None
    """The lowest coverage of the summaries' 90% intervals, or None likewise."""


@dataclass(frozen=True)
class Confirmation:
    """The comparison of a candidate with the current settings, on cases that no trial used."""

    search: str
    """The candidate's study ("ald", "ode" or "training"), or "default" if the other sampler is
    compared with the default one."""
    present_score: float
    """The score of the current settings."""
    present_evaluations: int
    """Network evaluations per sample with the current settings."""
    score: float
    """The candidate's score. The prior scores 1, and lower is better."""
    evaluations: int
    """Network evaluations per sample with the candidate."""
    error: float
    """The standard error of `score / present_score`."""
    present_coverage: float
    """The lowest coverage of the summaries' 90% intervals with the current settings."""
    coverage: float
    """The same coverage with the candidate."""
    better: bool
    """Whether the candidate is accepted."""
    reason: str
    """Why it is accepted or rejected."""


@dataclass(frozen=True)
class Tuning:
    """The trials of a search, and the model version that it registered, if any."""

    model: str
    """The label of the model that was tuned."""
    registered: str | None
    """The new version as `name/version`, or None if no candidate was better."""
    changes: dict[str, tuple[SettingValue, SettingValue]]
    """The old and the new value of each setting that the new version changes."""
    winners: list[TrialResult]
    """The best trial of each study that has an eligible one."""
    confirmations: list[Confirmation]
    """The comparisons of those trials with the current settings."""
    trials: list[TrialResult]
    """All finished trials, including those of earlier runs of the same studies."""
    report: Path
    """The HTML report. `trials.png` and `tuning.json` are in the same directory."""

    def to_json(self) -> dict[str, Any]:
        """Convert the result to JSON-serializable values.

        Returns:
            The content of `tuning.json`: every field, under its name.
        """
        return asdict(self) | {"report": str(self.report)}

    @property
    def title(self) -> str:
        """The report's title."""
        return f"Tuning {self.model}"

    @property
    def verdict(self) -> str:
        """One line per confirmation, and one that says whether a version was registered."""
        lines = []
        for confirmation in self.confirmations:
            candidate = _describe_candidate(confirmation.search)
            outcome = "wins" if confirmation.better else "loses"
            lines.append(f"The {candidate} {outcome}: {confirmation.reason}.")
        if self.registered:
            lines.append(f"Registered {self.registered}.")
        else:
            lines.append(
                f"Nothing in {len(self.trials)} trials beat {self.model}, "
                "so there is no new version."
            )
        return "\n".join(lines)

    def tables(self) -> list[Table]:
        """Format the result for the terminal and the report.

        Returns:
            The tables of confirmations and of changed settings, each only if it has rows.
        """
        confirmation_table = Table(
            "From the present settings to the winner, on unseen simulations",
            ["challenger", "evaluations", "score", "change", "coverage"],
            [_format_confirmation(confirmation) for confirmation in self.confirmations],
        )
        change_table = Table(
            "Changed settings",
            ["setting", "before", "after"],
            [[name, *map(_format_value, values)] for name, values in self.changes.items()],
        )
        return [table for table in (confirmation_table, change_table) if table.rows]


def _describe_candidate(search: str) -> str:
    if search == TRAINING_STUDY:
        return "retrained model"
    if search == DEFAULT_SAMPLER_SEARCH:
        return "other sampler, as the default,"
    return f"best {search.upper()} trial"


def _format_confirmation(confirmation: Confirmation) -> list[str]:
    relative_change = confirmation.score / confirmation.present_score - 1
    return [
        _describe_candidate(confirmation.search).rstrip(","),
        f"{confirmation.present_evaluations} to {confirmation.evaluations}",
        f"{confirmation.present_score:.4g} to {confirmation.score:.4g}",
        f"{relative_change:+.1%} ± {confirmation.error:.1%}",
        f"{confirmation.present_coverage:.0%} to {confirmation.coverage:.0%}",
    ]


def _format_value(value: SettingValue) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
