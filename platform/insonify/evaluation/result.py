"""The results of `evaluate`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypedDict

from insonify.plotting.report import Table
from insonify_training.metrics.calibration import COVERAGE_LEVELS


class ReferenceErrors(TypedDict):
    """RMS errors against the exact posterior at one noise level, averaged over the cases."""

    noise: float | None
    """The noise level, or None if the problem adds its own noise."""
    label: str
    """The noise level as the report shows it."""
    mean_error: float
    """Error of the posterior mean, divided by the range of the true x."""
    std_error: float
    """Error of the posterior standard deviation, divided by the range of the true x."""
    relative_mean_error: float
    """Error of the posterior mean, divided by the RMS of the exact standard deviation."""
    relative_std_error: float
    """Error of the posterior standard deviation, divided by the RMS of the exact one."""


@dataclass(frozen=True)
class Evaluation:
    """The accuracy and calibration of one model."""

    model: str
    """The model's label: `name/version`, or the directory that it was loaded from."""
    view: str
    """The view of y that the model takes."""
    sampler: str
    """The sampler that was used: "ald", "ode", "importance" or "ensemble"."""
    settings: dict[str, Any]
    """The effective settings, with `seed` and the actual number of `cases`."""
    unit: str
    """The unit of the metrics `rmse`, `spread`, `prior_rmse` and `crps`."""
    metrics: dict[str, float]
    """`rmse`, `spread`, `prior_rmse`, `crps`, `crps_skill`, `contraction`, `tarp_deviation`,
    `classifier_accuracy`, `coverage_P/NAME` for P in 50, 90 and 95 and each summary or `quantity`,
    and `iou` if x has phases or a background."""
    reference: str | None
    """The method that gave the exact posterior, or None if there was no comparison."""
    reference_errors: list[ReferenceErrors]
    """Errors against the exact posterior, one entry per noise level."""
    passed: bool
    """Whether the model is more informative than the prior and no miscalibration was found."""
    failures: list[str]
    """One sentence per failed criterion, starting with the evidence for `diagnosis`."""
    report: Path
    """The HTML report. The figures and `evaluation.json` are in the same directory."""
    diagnosis: str | None = None
    """The one defect that best explains `failures`, such as "biased in depth". None if passed."""
    next_step: str | None = None
    """The remedy for `diagnosis`, given how the model's training ended."""

    def to_json(self) -> dict[str, Any]:
        """Convert the result to JSON-serializable values.

        Returns:
            The content of `evaluation.json`: every field, under its name.
        """
        return asdict(self) | {"report": str(self.report)}

    @property
    def title(self) -> str:
        """The report's title."""
        names = {"ensemble": "its calibrated band", "importance": "importance sampling"}
        method = names.get(self.sampler, self.sampler.upper())
        return f"{self.model}, sampled by {method}"

    @property
    def verdict(self) -> str:
        """One line that says whether the model passed and, if not, why and what to do."""
        if self.passed:
            return "Passed: more informative than the prior, and no miscalibration was found."
        return f"Failed: {self.diagnosis}. {self.failures[0]} Next step: {self.next_step}."

    def tables(self) -> list[Table]:
        """Format the result for the terminal and the report.

        Returns:
            The tables of accuracy and coverage, and any of `reference_errors` and `failures`.
        """
        tables = [_build_accuracy_table(self), _build_coverage_table(self)]
        if self.reference:
            tables.append(_build_reference_table(self))
        if len(self.failures) > 1:
            tables.append(Table("Failed checks", ["check"], [[line] for line in self.failures]))
        return tables


@dataclass(frozen=True)
class ModelComparison:
    """The evaluations of several models on the same cases, with the same noise."""

    evaluations: list[Evaluation]
    """One result per model, in the order in which the models were given."""
    report: Path
    """The HTML report. The subdirectories `1`, `2`, ... beside it hold each model's own."""

    def to_json(self) -> dict[str, Any]:
        """Convert the result to JSON-serializable values.

        Returns:
            The content of `evaluation.json`: `evaluations`, `passed` and `report`.
        """
        return {
            "evaluations": [evaluation.to_json() for evaluation in self.evaluations],
            "passed": self.passed,
            "report": str(self.report),
        }

    @property
    def passed(self) -> bool:
        """Whether every model passed."""
        return all(evaluation.passed for evaluation in self.evaluations)

    @property
    def title(self) -> str:
        """The report's title."""
        return ", ".join(evaluation.model for evaluation in self.evaluations)

    @property
    def verdict(self) -> str:
        """Each model's verdict, one per line."""
        return "\n".join(
            f"{evaluation.model}: {evaluation.verdict}" for evaluation in self.evaluations
        )

    def tables(self) -> list[Table]:
        """Format the result for the terminal and the report.

        Returns:
            One table with a column per model: its accuracy and the coverage of 90% intervals.
        """
        columns = [_build_comparison_column(evaluation) for evaluation in self.evaluations]
        header = ["measure", *(evaluation.model for evaluation in self.evaluations)]
        rows = [[label, *(column.get(label, "") for column in columns)] for label in columns[0]]
        return [Table(_build_accuracy_table(self.evaluations[0]).title, header, rows)]


def _build_accuracy_table(evaluation: Evaluation) -> Table:
    metrics = evaluation.metrics
    unit = f" {evaluation.unit}".rstrip()
    rows = [
        ["error of the posterior mean (RMS)", f"{metrics['rmse']:.4g}{unit}"],
        ["posterior deviation (RMS); should match it", f"{metrics['spread']:.4g}{unit}"],
        ["error of the prior's mean (RMS)", f"{metrics['prior_rmse']:.4g}{unit}"],
        ["CRPS", f"{metrics['crps']:.4g}{unit}"],
        ["CRPS skill; the prior has 0", f"{metrics['crps_skill']:.3f}"],
        ["contraction; the prior has 0", f"{metrics['contraction']:.3f}"],
        ["largest TARP deviation", f"{metrics['tarp_deviation']:.3f}"],
        ["classifier's accuracy; should be near 0.5", f"{metrics['classifier_accuracy']:.3f}"],
    ]
    if "iou" in metrics:
        rows.insert(0, ["IoU of the estimate", f"{metrics['iou']:.3f}"])
    title = f"Accuracy on {evaluation.settings['cases']} unseen cases"
    return Table(title, ["measure", "value"], rows)


def _build_coverage_table(evaluation: Evaluation) -> Table:
    metrics = evaluation.metrics
    summary_names = [key.partition("/")[2] for key in metrics if key.startswith("coverage_90/")]
    rows = []
    for name in summary_names:
        coverages = [metrics[f"coverage_{100 * level:.0f}/{name}"] for level in COVERAGE_LEVELS]
        rows.append([name.replace("_", " "), *(f"{coverage:.1%}" for coverage in coverages)])
    return Table(
        "Coverage of intervals", ["of", *(f"{level:.0%}" for level in COVERAGE_LEVELS)], rows
    )


def _build_reference_table(evaluation: Evaluation) -> Table:
    rows = [
        [
            errors["label"],
            f"{errors['mean_error']:.4f}",
            f"{errors['std_error']:.4f}",
            f"{errors['relative_mean_error']:.3f}",
            f"{errors['relative_std_error']:.3f}",
        ]
        for errors in evaluation.reference_errors
    ]
    title = f"RMS error against {evaluation.reference}, over the range of x and over its deviation"
    return Table(title, ["noise", "mean", "deviation", "mean", "deviation"], rows)


def _build_comparison_column(evaluation: Evaluation) -> dict[str, str]:
    """Return one model's cells in the comparison table, by row label."""
    column = {"view": evaluation.view}
    for label, value in _build_accuracy_table(evaluation).rows:
        column[label] = value
    coverage_table = _build_coverage_table(evaluation)
    index = coverage_table.header.index("90%")
    for row in coverage_table.rows:
        column[f"90% intervals cover: {row[0]}"] = row[index]
    return column
