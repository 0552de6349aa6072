"""The accuracy and calibration of posteriors, on test cases whose true x is known."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from insonify_sims.problem import Array, Quantity, require
from insonify_training.metrics import checks, joint
from insonify_training.metrics.checks import Coverage, Defect, Diagnosis, Finding
from insonify_training.metrics.scores import (
    PartScaler,
    compute_crps,
    compute_half_mean_differences,
    compute_iou,
    compute_prior_crps,
    compute_ranks,
    compute_summaries,
    name_entries,
)
from insonify_training.metrics.support import Support

COVERAGE_LEVELS = (0.5, 0.9, 0.95)
CHECKED_COVERAGE_LEVELS = (0.5, 0.9)
"""A posterior that is too wide shows best at 50%, and one that is too narrow at 90%."""
RANK_BIN_COUNT = 1000
PERMUTATION_COUNT = 399
NEIGHBOR_COUNT = 9
"""The fewest other truths, and so the number of samples among which the nearest one is found."""
MAX_NEIGHBOR_RATIO = 0.7
"""A sample is clearly nearer than a draw of the prior below this ratio of squared distances."""
PIXEL = "pixel"


def compute_coverage(histogram: Array, levels: Array | float) -> Array:
    """Return the fraction of the ranks in `histogram` inside each central interval of `levels`."""
    edges = np.linspace(0, 1, len(histogram) + 1)
    cdf = np.append(0, histogram.cumsum()) / histogram.sum()
    half_widths = np.asarray(levels) / 2
    return np.interp(0.5 + half_widths, edges, cdf) - np.interp(0.5 - half_widths, edges, cdf)


@dataclass(frozen=True)
class CalibrationReport:
    """The metrics of a model over all test cases."""

    metrics: dict[str, float]
    unit: str
    """That of the errors and of the CRPS."""
    histograms: dict[str, Array]
    """The histogram of the truth's ranks by statistic: the user's first, then those that failed."""
    tarp: Array
    """The sorted TARP credibilities of the cases, which are uniform for a calibrated posterior."""
    classifiers: dict[Defect, joint.ClassifierResult]
    """The joint tests, by the defect that each detects."""
    failures: list[str]
    """One sentence for each failed check, the evidence for `diagnosis` first."""
    diagnosis: Diagnosis | None


class CaseMetrics(NamedTuple):
    """The metrics of one test case's posterior. Its candidates are its truth and its samples."""

    squared_error: float
    """That of the posterior mean, averaged over pixels."""
    variance: float
    crps: float
    neighbor_distance: float
    """The truth's mean squared distance from the nearest of its first samples."""
    credibility: float
    iou: float | None
    names: tuple[str, ...]
    """The names of the statistics: the summaries, a table's entries and the user's quantities."""
    statistics: Array
    """[4, statistic]: the true value, its rank, its squared z-score, and the CRPS."""
    violations: Array
    """The result of `Support.measure_violations`."""
    roughness: tuple[float, float]
    """The samples' mean roughness less the truth's, and the candidates' variance of it."""
    centrality: tuple[float, float]
    """Whether the truth is central, and the fraction of the candidates that are."""
    distances: Array
    """The squared distance from the candidates' mean of the truth, then of random candidates."""
    pixel_histogram: Array
    pixel_dispersion: float
    """The squared z-score of the truth's pixels."""
    features: Array
    measurement: Array | None


@dataclass(frozen=True)
class MetricEvaluator:
    """Computes the metrics of one case. It is small, so that workers can get a copy."""

    scaler: PartScaler
    value_range: tuple[float, float]
    """The minimum and maximum of all scaled truths."""
    support: Support
    seed: int

    def evaluate_case(
        self,
        samples: Array,
        truth: Array,
        index: int,
        y: Array | None = None,
        quantities: Mapping[str, Array] | None = None,
    ) -> CaseMetrics:
        """Compare `samples` [sample, *x.shape] with the `truth` of the case number `index`.

        `y` is the measurement that the model received. `quantities` holds the user's statistics of
        the truth and then of each sample.
        """
        x = self.scaler.x
        require(
            np.isfinite(samples).all(),
            f"The samples of case {index + 1} are not finite: try the other --sampler, or retrain.",
        )
        rng = np.random.default_rng([self.seed, index])
        candidates = np.concatenate([truth[None], samples])
        statistics = _compute_statistics(candidates, x, quantities or {})
        values = np.stack(list(statistics.values()), axis=1, dtype=float)
        scaled = self.scaler.transform(candidates)
        mean = scaled[1:].mean(axis=0, dtype=float)
        variance = float(scaled[1:].var(axis=0, ddof=1, dtype=float).mean())
        deviations = scaled - scaled.mean(axis=0, dtype=float).astype(scaled.dtype)
        distances = _compute_mean_squares(deviations)

        pixel_ranks = np.empty(0)
        if x.grid:
            # Pixels at which all samples equal the truth would flatten any histogram.
            differs = (scaled[1:] != scaled[0]).any(axis=0)
            pixel_ranks = compute_ranks(scaled[1:, differs], scaled[0, differs], rng)
        ranks = compute_ranks(values[1:], values[0], rng)
        credibility = self._compute_tarp_credibility(scaled, rng)
        is_central = joint.find_central_candidates(deviations, rng)
        roughness = np.zeros(2)
        if self.scaler.scalar_names:
            features = joint.compute_scalar_features(scaled.reshape(len(scaled), -1), rng)
        else:
            features = joint.compute_field_features(deviations, values, rng)
            roughness = _compute_roughness(deviations, distances)
        return CaseMetrics(
            # Subtract the Monte Carlo error of the sample mean.
            squared_error=np.mean((mean - scaled[0]) ** 2) - variance / len(samples),
            variance=variance,
            crps=compute_crps(scaled[1:], scaled[0]),
            neighbor_distance=_compute_mean_squares(scaled[1:][:NEIGHBOR_COUNT] - scaled[0]).min(),
            credibility=credibility,
            iou=compute_iou(samples, truth, x),
            names=tuple(statistics),
            statistics=np.stack(
                [
                    values[0],
                    ranks,
                    _compute_dispersion(np.square(values - values.mean(axis=0))),
                    np.abs(values[1:] - values[0]).mean(axis=0)
                    - compute_half_mean_differences(values[1:]),
                ]
            ),
            violations=self.support.measure_violations(x.as_parts(samples)),
            roughness=(roughness[1:].mean() - roughness[0], roughness.var(ddof=1)),
            centrality=(is_central[0], is_central.mean()),
            distances=np.append(distances[0], rng.choice(distances, PERMUTATION_COUNT)),
            pixel_histogram=_count_ranks(pixel_ranks),
            pixel_dispersion=float(_compute_dispersion(distances)),
            features=features,
            measurement=None if y is None else joint.subsample_measurement(y),
        )

    def _compute_tarp_credibility(self, candidates: Array, rng: np.random.Generator) -> float:
        """Return the truth's rank by distance from a random point (TARP; Lemos et al., 2023)."""
        reference_point = rng.uniform(*self.value_range, candidates.shape[1:])
        distances = ((candidates - reference_point) ** 2).reshape(len(candidates), -1).sum(axis=1)
        return float(compute_ranks(distances[1:], distances[0], rng))


class MetricAccumulator:
    """Aggregates the results of `evaluator`, which can run in any process, into a report.

    Args:
        x: The quantity in which the metrics are measured.
        truths: The true x of all cases, [case, *x.shape].
        seed: The seed of the tie-breaking and of TARP's reference points.
        draw_prior: Returns more true x, or None. They locate the support of scalars more precisely.
    """

    def __init__(
        self,
        x: Quantity,
        truths: Array,
        seed: int,
        draw_prior: Callable[[], Array | None] = lambda: None,
    ) -> None:
        scaler = PartScaler.fit(truths, x)
        self._truths = scaler.transform(truths)
        self._summary_names = list(compute_summaries(truths[:1], x))
        draws = draw_prior() if scaler.scalar_names else None
        draws = truths if draws is None else np.concatenate([truths, draws], dtype=truths.dtype)
        support = Support.fit(draws, x, scaler.scalar_names)
        value_range = (self._truths.min(), self._truths.max())
        self.evaluator = MetricEvaluator(scaler, value_range, support, seed)
        self._cases: list[CaseMetrics] = []
        self._pixel_counts: list[int] = []
        self._pixel_histogram = np.zeros(RANK_BIN_COUNT)
        self._distances = np.zeros(PERMUTATION_COUNT + 1)

    def add(self, case: CaseMetrics) -> None:
        self._pixel_counts.append(case.pixel_histogram.sum())
        self._pixel_histogram += case.pixel_histogram
        self._distances += case.distances
        # The large arrays are kept only while they are needed.
        case = case._replace(pixel_histogram=np.empty(0), distances=np.empty(0))
        if len(self._cases) >= joint.MAX_CASES:
            case = case._replace(features=np.empty(0), measurement=None)
        self._cases.append(case)

    def compute_report(self) -> CalibrationReport:
        cases = self._cases
        x = self.evaluator.scaler.x
        true_values, ranks, dispersions, scores = np.stack([case.statistics for case in cases], 2)
        ranks_by_name = dict(zip(cases[0].names, ranks, strict=True))
        histograms = {PIXEL: self._pixel_histogram} if self._pixel_histogram.any() else {}
        histograms |= {name: _count_ranks(values) for name, values in ranks_by_name.items()}
        tarp = np.sort([case.credibility for case in cases])
        classifiers = self._run_classifiers()
        violations = np.mean([case.violations for case in cases], axis=0)
        metrics = self._compute_accuracy() | {
            "tarp_deviation": np.abs(tarp - (np.arange(len(cases)) + 0.5) / len(cases)).max(),
            "classifier_accuracy": 0.5 + max(item.distance for item in classifiers.values()) / 2,
        }

        prior_scores = compute_half_mean_differences(true_values.T)
        varies = np.ptp(true_values, axis=1) > 0
        skills = 1 - scores.mean(axis=1)[varies] / prior_scores[varies]
        tolerances = dict.fromkeys(ranks_by_name, checks.SCALAR_BIAS_TOLERANCE)
        if x.grid:
            tolerances |= dict.fromkeys(self._summary_names, checks.FIELD_BIAS_TOLERANCE)
        errors, variances = np.array([(case.squared_error, case.variance) for case in cases]).T
        findings = [
            *checks.check_skill(metrics["crps_skill"], skills, self._compare_neighbors, len(cases)),
            *checks.check_support(self.evaluator.support, violations, len(cases)),
            *checks.check_bias(ranks_by_name, tolerances),
            *checks.check_coverage(list(self._iterate_coverages(histograms, dispersions))),
            *checks.check_variance(errors, variances, self._distances),
            *checks.check_tarp(metrics["tarp_deviation"], len(cases)),
            *checks.check_roughness(*np.array([case.roughness for case in cases]).T),
            *checks.check_gaps(*np.array([case.centrality for case in cases]).T),
            *checks.check_classifiers(classifiers, x.float_count),
        ]
        findings = checks.sort_findings(findings)

        histograms = self._select_histograms(histograms, findings)
        for name, histogram in histograms.items():
            for level in COVERAGE_LEVELS:
                metrics[_format_coverage_key(level, name)] = compute_coverage(histogram, level)
        return CalibrationReport(
            metrics={name: float(value) for name, value in metrics.items()},
            unit=self.evaluator.scaler.unit,
            histograms=histograms,
            tarp=tarp,
            classifiers=classifiers,
            failures=[finding.message for finding in findings],
            diagnosis=checks.select_diagnosis(findings),
        )

    def _compute_accuracy(self) -> dict[str, float]:
        squared_error, variance, crps = np.mean(
            [(case.squared_error, case.variance, case.crps) for case in self._cases], axis=0
        )
        prior_variance = self._truths.var(axis=0, ddof=1, dtype=float).mean()
        metrics = {
            "rmse": math.sqrt(max(squared_error, 0)),
            "spread": math.sqrt(variance),
            "prior_rmse": math.sqrt(prior_variance),
            "crps": crps,
            "crps_skill": 1 - crps / compute_prior_crps(self._truths),
            "contraction": 1 - variance / prior_variance,
        }
        if ious := [case.iou for case in self._cases if case.iou is not None]:
            metrics["iou"] = np.mean(ious)
        return metrics

    def _compare_neighbors(self) -> Array:
        """Return whether each truth is clearly nearer to a sample than to other truths."""
        truths = self._truths
        prior_distances = np.min(
            [
                _compute_mean_squares(np.roll(truths, shift + 1, axis=0) - truths)
                for shift in range(NEIGHBOR_COUNT)
            ],
            axis=0,
        )
        distances = np.array([case.neighbor_distance for case in self._cases])
        return distances < MAX_NEIGHBOR_RATIO * prior_distances

    def _run_classifiers(self) -> dict[Defect, joint.ClassifierResult]:
        cases = self._cases[: joint.MAX_CASES]
        rng = np.random.default_rng([self.evaluator.seed, len(self._truths)])
        features = [case.features for case in cases]
        results = {Defect.SHAPE: joint.classify_by_shape(features, rng)}
        if measurements := [case.measurement for case in cases if case.measurement is not None]:
            result = joint.classify_by_measurement(features, np.stack(measurements), rng)
            results[Defect.DEPENDENCE] = result
        return results

    def _iterate_coverages(
        self, histograms: Mapping[str, Array], dispersions: Array
    ) -> Iterator[Coverage]:
        counts = dict.fromkeys(histograms, len(self._cases))
        mean_dispersions = dict(zip(self._cases[0].names, dispersions.mean(axis=1), strict=True))
        if self._pixel_histogram.any():
            # A case's pixels count as one observation, with a weight of their number.
            weights = np.array(self._pixel_counts, float)
            counts[PIXEL] = round(weights.sum() ** 2 / np.square(weights).sum())
            pixel_dispersions = [case.pixel_dispersion for case in self._cases]
            mean_dispersions[PIXEL] = np.average(pixel_dispersions, weights=weights)
        for level in CHECKED_COVERAGE_LEVELS:
            for name, histogram in histograms.items():
                actual = float(compute_coverage(histogram, level))
                yield Coverage(name, level, actual, counts[name], mean_dispersions[name])

    def _select_histograms(
        self, histograms: dict[str, Array], findings: list[Finding]
    ) -> dict[str, Array]:
        """Put the user's quantities and the failures first, and drop a line's other entries."""
        scaler = self.evaluator.scaler
        summary_names = [PIXEL, *self._summary_names]
        entry_names = name_entries(scaler.x)
        names = [name for name in histograms if name not in (*summary_names, *entry_names)]
        names += [finding.name for finding in findings] + summary_names
        if scaler.scalar_names:
            names += entry_names
        return {name: histograms[name] for name in names if name in histograms}


def _compute_statistics(
    candidates: Array, x: Quantity, quantities: Mapping[str, Array]
) -> dict[str, Array]:
    statistics = compute_summaries(candidates, x)
    statistics |= zip(name_entries(x), candidates.T, strict=False)
    for name in quantities:
        require(
            name != PIXEL and name not in statistics,
            f"quantity is named {name!r}, as is a built-in statistic: give it another name.",
        )
    return statistics | dict(quantities)


def _compute_mean_squares(fields: Array) -> Array:
    return np.square(fields).reshape(len(fields), -1).mean(axis=1, dtype=float)


def _compute_dispersion(squares: Array) -> Array:
    """Return the truth's `squares` [candidate, ...] over their mean; 1 where all are zero."""
    means = squares.mean(axis=0)
    return np.where(means > 0, squares[0] / np.where(means > 0, means, 1), 1)


def _compute_roughness(deviations: Array, mean_squares: Array) -> Array:
    """Return one minus the correlation of adjacent pixels in each of `deviations`."""
    axes = [axis for axis in range(2, deviations.ndim) if deviations.shape[axis] > 1]
    steps = sum(_compute_mean_squares(np.diff(deviations, axis=axis)) for axis in axes)
    return steps / (2 * max(1, len(axes)) * np.where(mean_squares > 0, mean_squares, 1))


def _count_ranks(ranks: Array) -> Array:
    bins = np.minimum((ranks * RANK_BIN_COUNT).astype(int), RANK_BIN_COUNT - 1)
    return np.bincount(bins, minlength=RANK_BIN_COUNT)


def _format_coverage_key(level: float, statistic_name: str) -> str:
    # MLflow allows no brackets in a metric's name.
    return f"coverage_{100 * level:.0f}/{statistic_name.replace('[', '_').replace(']', '')}"
