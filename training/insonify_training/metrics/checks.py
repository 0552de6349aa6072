"""The criteria of a correct posterior, and one diagnosis from those that fail.

A check fails only if the error is both large enough to matter and statistically significant, after
a correction for the number of statistics that the check covers.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from scipy import special

from insonify_sims.problem import Array
from insonify_training.metrics.joint import ClassifierResult
from insonify_training.metrics.support import Support

SIGNIFICANCE = 0.01
"""The largest probability that one kind of check fails an exact posterior."""
NORMAL_CRITICAL_VALUE = 2.58
"""Two-sided, at the 1% level."""
KOLMOGOROV_CRITICAL_VALUE = 1.63
"""At the 1% level, the Kolmogorov-Smirnov statistic is at most this over sqrt(n)."""
COVERAGE_TOLERANCE = 0.05
"""The allowed difference between actual and nominal coverage, beyond sampling error."""
VARIANCE_TOLERANCE = 0.2
"""The allowed relative difference between squared error and variance, beyond sampling error."""
SCALAR_BIAS_TOLERANCE = 0.2
"""The allowed bias in posterior deviations, beyond sampling error."""
FIELD_BIAS_TOLERANCE = 0.35
"""That of a field's summaries, in which the small errors of many pixels add up."""
SUPPORT_TOLERANCE = 0.01
"""The allowed fraction of samples outside the support."""
ROUGHNESS_TOLERANCE = 0.2
"""The allowed error of the correlation between adjacent pixels, beyond sampling error."""
GAP_TOLERANCE = 0.04
"""The allowed excess of samples in the middle third between two modes."""
MAX_GAP_FRACTION = 0.35
"""A case may have two modes if at most this fraction of its candidates is central."""
MIN_SKILL = 0.05
"""The CRPS skill that distinguishes a model from the prior."""


class Defect(StrEnum):
    SUPPORT = "outside the support"
    BIAS = "biased"
    NARROW = "too narrow"
    WIDE = "too wide"
    SHAPE = "wrong shape"
    DEPENDENCE = "wrong dependence on y"
    UNINFORMATIVE = "uninformative"


class Finding(NamedTuple):
    """A failed check."""

    defect: Defect
    message: str
    severity: float = 0.0
    """About the fraction of the probability that is misplaced."""
    name: str = ""
    """The statistic that failed, if the check is of one."""
    is_specific: bool = True
    """False for a check that any error fails, and that so yields to the others in the diagnosis."""


class Diagnosis(NamedTuple):
    defect: Defect
    name: str
    """The one statistic that has the defect, or ""."""

    def __str__(self) -> str:
        return f"{self.defect} in {self.name}" if self.name else str(self.defect)


class Coverage(NamedTuple):
    name: str
    level: float
    actual: float
    case_count: int
    """The effective number of independent cases."""
    dispersion: float
    """The truths' variance over the samples', with each case scaled by its own."""


def sort_findings(findings: Sequence[Finding]) -> list[Finding]:
    """Sort by severity, with the unspecific findings last if a specific one explains them."""
    causes = (Defect.BIAS, Defect.NARROW, Defect.WIDE, Defect.UNINFORMATIVE)
    is_explained = any(finding.defect in causes for finding in findings)
    return sorted(
        findings, key=lambda finding: (is_explained and not finding.is_specific, -finding.severity)
    )


def select_diagnosis(sorted_findings: Sequence[Finding]) -> Diagnosis | None:
    """Return the first finding's defect, with its statistic if no other one has that defect."""
    if not sorted_findings:
        return None
    first = sorted_findings[0]
    width_defects = {Defect.NARROW, Defect.WIDE}
    if first.defect not in width_defects:
        return Diagnosis(first.defect, first.name if first.defect is Defect.BIAS else "")
    if width_defects <= {finding.defect for finding in sorted_findings}:
        return Diagnosis(Defect.SHAPE, "")
    names = {finding.name for finding in sorted_findings if finding.defect is first.defect} - {""}
    return Diagnosis(first.defect, first.name if len(names) == 1 else "")


def check_skill(
    skill: float, statistic_skills: Array, compare_neighbors: Callable[[], Array], case_count: int
) -> Iterator[Finding]:
    """Require skill on average or, beyond sampling error, in one statistic or in the modes.

    Distant modes, such as x and -x, have little CRPS skill however narrow they are. So
    `compare_neighbors` returns whether each truth is nearer to its samples than to prior draws.
    """
    margin = 3 / math.sqrt(case_count)
    if skill >= MIN_SKILL or (statistic_skills >= MIN_SKILL + margin).any():
        return
    if compare_neighbors().mean() <= 0.5 + margin / 3:
        yield Finding(Defect.UNINFORMATIVE, "The posterior is no more informative than the prior.")


def check_bias(ranks: Mapping[str, Array], tolerances: Mapping[str, float]) -> Iterator[Finding]:
    """Test the mean normal score of each statistic's `ranks` [case], which no outlier distorts."""
    for name, values in ranks.items():
        bias = -float(special.ndtri(values).mean())
        standard_error = len(values) ** -0.5
        p_value = 2 * special.ndtr(-abs(bias) / standard_error)
        is_large = abs(bias) > tolerances[name] + 1.645 * standard_error
        if is_large and p_value * len(ranks) < SIGNIFICANCE:
            direction = "high" if bias > 0 else "low"
            message = f"The samples of {name} are {abs(bias):.2f} deviations too {direction}."
            yield Finding(Defect.BIAS, message, 2 * special.ndtr(abs(bias) / 2) - 1, name)


def check_coverage(coverages: Sequence[Coverage]) -> Iterator[Finding]:
    critical_value = max(NORMAL_CRITICAL_VALUE, -special.ndtri(0.05 / len(coverages)))
    for name, level, actual, count, dispersion in coverages:
        sampling_error = critical_value * math.sqrt(level * (1 - level) / count)
        hit_count = round(actual * count)
        p_value = 2 * min(
            special.bdtr(hit_count, count, level), special.bdtrc(hit_count - 1, count, level)
        )
        error = actual - level
        is_large = abs(error) > COVERAGE_TOLERANCE + sampling_error
        if is_large and p_value * len(coverages) < SIGNIFICANCE:
            # It is an error of shape, unless that of the variance explains half of it.
            half_width = special.ndtri(0.5 + level / 2) / math.sqrt(max(dispersion, 1e-12))
            defect = Defect.SHAPE
            if (2 * special.ndtr(half_width) - 1 - level) / error > 0.5:
                defect = Defect.WIDE if error > 0 else Defect.NARROW
            message = f"{level:.0%} intervals of {name} cover {actual:.0%}."
            yield Finding(defect, message, abs(error), name)


def check_variance(squared_errors: Array, variances: Array, sums: Array) -> Iterator[Finding]:
    """Compare the cases' squared errors with their variances.

    `sums` holds the truths' total squared distance from the candidates' means, then that of random
    candidates: a permutation test, which is exact for heavy tails too.
    """
    squared_error, variance = squared_errors.mean(), variances.mean()
    standard_error = np.std(squared_errors - variances) / math.sqrt(len(variances))
    tolerance = VARIANCE_TOLERANCE * variance + NORMAL_CRITICAL_VALUE * standard_error
    p_value = 2 * min((sums <= sums[0]).mean(), (sums >= sums[0]).mean())
    if abs(squared_error - variance) > tolerance and p_value <= SIGNIFICANCE:
        yield Finding(
            Defect.NARROW if squared_error > variance else Defect.WIDE,
            f"The RMS error is {math.sqrt(max(squared_error, 0)):.3g}, and the posterior "
            f"deviation {math.sqrt(variance):.3g}.",
        )


def check_tarp(deviation: float, case_count: int) -> Iterator[Finding]:
    if deviation > COVERAGE_TOLERANCE + KOLMOGOROV_CRITICAL_VALUE / math.sqrt(case_count):
        message = f"TARP coverage is off by {deviation:.0%}."
        yield Finding(Defect.SHAPE, message, deviation, is_specific=False)


def check_roughness(excesses: Array, variances: Array) -> Iterator[Finding]:
    """Test the samples' roughness less the truth's [case], given its variance if they are alike."""
    excess = float(excesses.mean())
    standard_error = math.sqrt(variances.sum()) / len(variances)
    if abs(excess) > ROUGHNESS_TOLERANCE + NORMAL_CRITICAL_VALUE * standard_error:
        message = (
            f"The samples are too {'rough' if excess > 0 else 'smooth'}: the correlation of "
            f"adjacent pixels is off by {abs(excess):.2f}."
        )
        yield Finding(Defect.SHAPE, message, abs(excess))


def check_gaps(is_central: Array, central_fractions: Array) -> Iterator[Finding]:
    """Test whether truths [case] are as often central as their candidates, where few are."""
    has_gap = central_fractions <= MAX_GAP_FRACTION
    actual, expected = is_central[has_gap].sum(), central_fractions[has_gap].sum()
    excess = (expected - actual) / len(has_gap)
    is_large = excess > GAP_TOLERANCE and actual < expected / 4
    if is_large and special.pdtr(actual, expected) < SIGNIFICANCE / 2:
        message = f"At least {excess:.0%} of the samples lie between two modes."
        yield Finding(Defect.SHAPE, message, 3 * excess, is_specific=False)


def check_classifiers(
    results: Mapping[Defect, ClassifierResult], float_count: int
) -> Iterator[Finding]:
    # Equally small errors in each of more values make the pairs easier to tell apart.
    tolerance = np.clip(0.06 * math.sqrt(float_count), 0.15, 0.3)
    for defect, result in results.items():
        if result.distance > tolerance and result.p_value * len(results) < SIGNIFICANCE:
            evidence = "their pairing with y" if defect is Defect.DEPENDENCE else "their position"
            message = (
                f"A classifier tells truths from samples by {evidence}, with an accuracy of "
                f"{0.5 + result.distance / 2:.0%}."
            )
            yield Finding(defect, message, result.distance, is_specific=False)


def check_support(support: Support, fractions: Array, case_count: int) -> Iterator[Finding]:
    """Test the `fractions` of samples that violate each constraint, and then any of them.

    By chance, no draw of the prior falls in a region of expected count c with probability exp(-c).
    """
    if fractions[-1] <= SUPPORT_TOLERANCE:
        return
    # A tail that is short by chance is taken for a bound, so every extreme counts as a test.
    count = max(len(support.constraints), 2 * support.part_count + 2)
    # One case's samples may all lie beyond a bound, so further draws count only logarithmically.
    expected_counts = fractions * case_count * max(1, math.log(support.draw_count / case_count))
    index = int(fractions[:-1].argmax())
    p_value = 2 * min(
        count * math.exp(-expected_counts[index]), special.gammaincc(count, expected_counts[-1])
    )
    if p_value < SIGNIFICANCE:
        message = (
            f"{fractions[-1]:.1%} of the samples are where no true x is: "
            f"{fractions[index]:.1%} have {support.constraints[index].violation}."
        )
        yield Finding(Defect.SUPPORT, message, 2 * fractions[-1])
