"""The evaluation of one model: sampling, metrics, its report and its MLflow run."""

import math
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np

from insonify.cluster.tasks import parallel_map
from insonify.core.env import get_ray_address
from insonify.core.resources import select_device
from insonify.evaluation.cases import CaseSource
from insonify.evaluation.next_step import recommend_next_step
from insonify.evaluation.quantities import UserQuantity
from insonify.evaluation.result import Evaluation, ReferenceErrors
from insonify.evaluation.settings import EvaluationSettings
from insonify.inference.model import Model
from insonify.inference.posterior import Posterior
from insonify.modalities.conditions import get_nuisance
from insonify.modalities.figures import EvaluatedCase, plot_evaluated_cases
from insonify.modalities.registry import get_handler
from insonify.modalities.repeats import require_repeats_within_limit
from insonify.plotting.axes import MAX_ROWS
from insonify.plotting.calibration import plot_calibration
from insonify.plotting.report import write_report
from insonify.simulation.api import Case, draw_solvable_case
from insonify.simulation.noise import add_measurement_noise, add_model_errors
from insonify.tracking import runs as tracking
from insonify_sims.problem import (
    Array,
    Description,
    Estimate,
    InputError,
    Noise,
    Stream,
    encode_model_errors,
    require,
    translate_user_errors,
)
from insonify_training.metrics.calibration import (
    CalibrationReport,
    CaseMetrics,
    MetricAccumulator,
    MetricEvaluator,
)
from insonify_training.metrics.checks import Defect
from insonify_training.seeding import derive_seed

PLOTTED_REFERENCE_CASES = 2
REFERENCE_ERROR_KEYS: Final = (
    "mean_error",
    "std_error",
    "relative_mean_error",
    "relative_std_error",
)


class MomentErrors(NamedTuple):
    """RMS errors of a posterior's mean and standard deviation."""

    mean: float
    std: float


class _CaseResult[T](NamedTuple):
    metrics: T
    figure_row: EvaluatedCase | None
    """None for a case that is not plotted, so that workers return no samples for it."""


@dataclass(frozen=True)
class ModelEvaluator:
    """Evaluates one model. On a cluster it is pickled to the workers, model included."""

    model: Model
    shared_description: Description
    """The description of the first of the compared models. It defines the metrics for all."""
    case_source: CaseSource
    quantity: UserQuantity | None
    sampler: str
    seed: int
    settings: EvaluationSettings
    noise: Noise | None
    runs_on_cluster: bool = field(default_factory=lambda: bool(get_ray_address()))
    """Whether the model is copied to workers, whose device may differ from this process's."""

    def __post_init__(self) -> None:
        description = self.model.description
        setup = _get_comparable_setup(description)
        for key, expected in _get_comparable_setup(self.shared_description).items():
            require(
                setup.get(key) == expected,
                f"{self.model.label} and the first model differ in their {key}: compare only "
                "models of one set-up, or evaluate each separately.",
            )
        require(
            self.settings.missing <= description.missing,
            f"missing must be at most {description.missing:.0%}, the fraction of y that "
            f"{self.model.label} was trained for, got {self.settings.missing:.0%}.",
        )
        require_repeats_within_limit(self.settings.repeats, description)
        for name in self.settings.condition_names:
            get_nuisance(name, description)

    def evaluate(
        self, cases: list[Case], output_directory: Path
    ) -> tuple[Evaluation, list[EvaluatedCase]]:
        """Write the model's report, and return its result and the first cases' figure rows."""
        description = self.model.description
        problem = self.case_source.problem
        reference = problem.reference if problem else None
        effective_settings = asdict(self.settings) | {
            "cases": len(cases),
            "seed": self.seed,
            "model_errors": encode_model_errors(self.case_source.description.model_errors),
            "noise": self.noise.levels if self.noise else None,
        }
        output_directory.mkdir(exist_ok=True)
        with tracking.start_run("evaluate", self.model.label) as run:
            run.log_settings(
                effective_settings | {"model": self.model.label, "sampler": self.sampler}
            )
            calibration, case_rows = self._measure_calibration(cases)
            diagnosis = calibration.diagnosis
            reference_errors: list[ReferenceErrors] = []
            plotted_rows = case_rows
            if reference and self.settings.reference_cases and self._matches_reference():
                reference_errors, plotted_rows = self._compare_with_reference(reference)
            result = Evaluation(
                model=self.model.label,
                view=description.view,
                sampler=self.sampler,
                settings=effective_settings,
                unit=calibration.unit,
                metrics=calibration.metrics,
                reference=reference if reference_errors else None,
                reference_errors=reference_errors,
                passed=not calibration.failures,
                failures=calibration.failures,
                report=output_directory / "report.html",
                diagnosis=str(diagnosis) if diagnosis else None,
                next_step=self._recommend_next_step(diagnosis.defect) if diagnosis else None,
            )
            figures = {
                "posteriors": plot_evaluated_cases(description, plotted_rows, reference or ""),
                "calibration": plot_calibration(calibration),
            }
            run.log_metrics((0, calibration.metrics | _flatten_reference_errors(reference_errors)))
            run.log_tags({"passed": result.passed, "diagnosis": result.diagnosis or "none"})
            run.log_files(write_report(result, figures))
        return result, case_rows

    def _matches_reference(self) -> bool:
        """A reference method knows only the noise of one measurement."""
        errors = self.model.description.model_errors + self.case_source.description.model_errors
        return not (errors or self.settings.condition or self.settings.repeats > 1)

    def _recommend_next_step(self, defect: Defect) -> str:
        description = self.model.description
        is_training_setup = self.noise == description.noise
        if problem := self.case_source.problem:
            is_training_setup &= all(
                getattr(problem.description, key) == getattr(description, key)
                for key in ("name", "digest")
            )
        return recommend_next_step(defect, self.model.core, is_training_setup)

    def _measure_calibration(
        self, cases: list[Case]
    ) -> tuple[CalibrationReport, list[EvaluatedCase]]:
        description = self.shared_description
        truths = np.stack([description.to_metric_space(case.x, case.y) for case in cases])
        x = description.metric_quantity
        accumulator = MetricAccumulator(
            x,
            truths,
            self.seed,
            lambda: self.case_source.draw_prior(self.seed) if x == description.x else None,
        )
        measure_case = partial(self._measure_case, accumulator.evaluator)
        label = f"Evaluating {self.model.label}"
        figure_rows = []
        for result in parallel_map(label, measure_case, list(enumerate(cases)), prefer_gpu=True):
            accumulator.add(result.metrics)
            if result.figure_row:
                figure_rows.append(result.figure_row)
        return accumulator.compute_report(), figure_rows

    def _measure_case(
        self, metric_evaluator: MetricEvaluator, indexed_case: tuple[int, Case]
    ) -> _CaseResult[CaseMetrics]:
        index, case = indexed_case
        posterior = self._sample_posterior(case, index, self.settings.samples)
        samples = self.shared_description.to_metric_space(posterior.samples, case.y)
        truth = self.shared_description.to_metric_space(case.x, case.y)
        figure_row = None
        if index < MAX_ROWS:
            figure_row = self._build_figure_row(case, index, posterior, exact=None)
        quantities = None
        if self.quantity:
            candidates = np.concatenate([case.x[None], posterior.samples])
            quantities = self.quantity.compute_values(candidates)
        y = posterior.measurement
        metrics = metric_evaluator.evaluate_case(samples, truth, index, y, quantities)
        return _CaseResult(metrics, figure_row)

    def _compare_with_reference(
        self, method: str
    ) -> tuple[list[ReferenceErrors], list[EvaluatedCase]]:
        levels = _select_reference_levels(self.noise)
        indices_and_levels = list(product(range(self.settings.reference_cases), levels))
        compare_case = partial(self._compare_case, method)
        results = list(
            parallel_map(
                f"Comparing with {method}", compare_case, indices_and_levels, prefer_gpu=True
            )
        )
        errors = np.reshape(  # [case, level, key]
            [result.metrics for result in results], (-1, len(levels), len(REFERENCE_ERROR_KEYS))
        )
        reference_errors = []
        for level, averages in zip(levels, errors.mean(axis=0).tolist(), strict=True):
            mean_error, std_error, relative_mean_error, relative_std_error = averages
            reference_errors.append(
                ReferenceErrors(
                    noise=level,
                    label=self._format_noise_level(level),
                    mean_error=mean_error,
                    std_error=std_error,
                    relative_mean_error=relative_mean_error,
                    relative_std_error=relative_std_error,
                )
            )
        return reference_errors, [result.figure_row for result in results if result.figure_row]

    def _compare_case(
        self, method: str, index_and_level: tuple[int, float | None]
    ) -> _CaseResult[list[float]]:
        """Return one case's errors, in the order of `REFERENCE_ERROR_KEYS`."""
        problem = self.case_source.problem
        assert problem
        index, level = index_and_level
        noise = self.noise.with_level(level) if self.noise and level else None
        case = draw_solvable_case(problem, noise, Stream.EVALUATE, self.seed, index)
        posterior = self._sample_posterior(case, index, self.settings.reference_samples)
        with translate_user_errors(f"The method {method}", InputError):
            exact = Estimate(*problem.inversions[method](posterior.measurement, noise))
        require(
            exact.std is not None,
            f"The reference method {method} returned std=None: return Estimate(mean, std).",
        )
        x_range = float(np.ptp(self.shared_description.x.as_parts(case.x)) or 1)
        exact_std = _compute_rms(np.asarray(exact.std))
        errors = [
            *compute_moment_errors(posterior, exact, x_range),
            *compute_moment_errors(posterior, exact, exact_std),
        ]
        figure_row = None
        if index < PLOTTED_REFERENCE_CASES:
            figure_row = self._build_figure_row(case, index, posterior, exact)
        return _CaseResult(errors, figure_row)

    def _format_noise_level(self, level: float | None) -> str:
        return self.noise.format_level(level) if self.noise and level else "own"

    def _build_figure_row(
        self, case: Case, index: int, posterior: Posterior, exact: Estimate | None
    ) -> EvaluatedCase:
        label = f"case {index + 1}"
        if case.noise:
            label += f", noise {self._format_noise_level(case.noise)}"
        is_image = len(self.shared_description.x.grid) == 2
        samples = posterior.samples[:1] if is_image else posterior.samples
        estimate = Estimate(posterior.mean, posterior.std)
        return EvaluatedCase(label, case.x, posterior.measurement, samples.copy(), estimate, exact)

    def _sample_posterior(self, case: Case, index: int, sample_count: int) -> Posterior:
        if self.runs_on_cluster:
            self.model.core.network.to(select_device())
        seed = derive_seed(self.seed, Stream.EVALUATE, index) // 2
        description = self.model.description
        repeats = description.crop_to_view(self._draw_repeats(case, seed))
        y = np.stack([_drop_sensors(y, description, self.settings.missing, seed) for y in repeats])
        return self.model.sample(
            y if len(y) > 1 else y[0],
            sample_count,
            seed,
            sampler=self.sampler,
            allow_atypical=True,
            warn=False,
            repeats=len(y) > 1,
            condition={name: case.params.get(name, "") for name in self.settings.condition_names},
        )

    def _draw_repeats(self, case: Case, seed: int) -> Array:
        """Return [repeat, *y.shape], with one noise level and one draw of the model errors."""
        if self.settings.repeats == 1:
            return case.y[None]
        if case.y_clean is None:
            raise InputError("repeats needs cases whose y is stored without its noise.")
        description = self.case_source.description
        y = add_model_errors(description, case.y_clean, Stream.NOISE, seed, 0)
        noise = self.model.description.with_noise(case.noise).noise
        return np.stack(
            [
                add_measurement_noise(None, y, noise, Stream.NOISE, seed, index)
                for index in range(self.settings.repeats)
            ]
        )


def compute_moment_errors(posterior: Posterior, exact: Estimate, scale: float) -> MomentErrors:
    """Return the RMS errors against the exact posterior, in units of `scale`."""
    return MomentErrors(
        mean=_compute_rms(posterior.mean - exact.mean) / scale,
        std=_compute_rms(posterior.std - exact.std) / scale,
    )


def _compute_rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.abs(values) ** 2)))


def _get_comparable_setup(description: Description) -> dict[str, object]:
    """Return what compared models must share. Their noise and their view of y may differ."""
    return {"problem": description.name, **description.settings, "noise": None, "x": description.x}


def _select_reference_levels(noise: Noise | None) -> list[float | None]:
    """Return the distinct ones of the noise range's ends and its geometric mean, ascending."""
    if not noise:
        return [None]
    levels = [*noise.levels, math.sqrt(math.prod(noise.levels))]
    return [*sorted({float(f"{level:.6g}") for level in levels})]


def _flatten_reference_errors(reference_errors: list[ReferenceErrors]) -> dict[str, float]:
    """Return the errors under their MLflow metric names."""
    return {
        f"reference_{key}/noise_{errors['noise'] or 0:g}": errors[key]
        for errors in reference_errors
        for key in REFERENCE_ERROR_KEYS
    }


def _drop_sensors(y: Array, description: Description, fraction: float, seed: int) -> Array:
    """Return a copy of y with NaN at a random `fraction` of its sensors: at least one, if any."""
    y = y.copy()
    sensors = get_handler(description).group_by_sensor(y)  # A view: [value, sensor].
    order = np.random.default_rng(seed).permutation(sensors.shape[1])
    missing_count = max(int(fraction * len(order)), 1) if fraction > 0 else 0
    sensors[:, order[:missing_count]] = np.nan
    return y
