"""Find rules, such as "a above 0.98", that describe the draws whose solves failed.

Rules are grown greedily from threshold tests, each of which must be statistically significant.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import expit, rel_entr, xlogy
from scipy.stats import rankdata

from insonify.datasets.generation.draw_table import INDICATOR_SEPARATOR, DrawTable
from insonify_sims.problem import Array

MAX_RULES = 3
MAX_CONDITIONS = 4
MAX_LINEAR_FEATURES = 32
MIN_LINEAR_WEIGHT = 0.05
"""Relative to the largest standardized weight. A smaller term is left out of a combination."""
NEWTON_STEPS = 20
RIDGE_PENALTY = 0.01
MAX_NEIGHBOR_QUERIES = 1024
MIN_CLUSTER_GAIN = 10.0
"""The log-likelihood ratio above which failures count as clustered."""
UNDESCRIBED_CONDITION = "parameters that no simple rule describes"


class Rule(NamedTuple):
    text: str
    feature_names: set[str]
    is_covered: Array
    """A mask of the draws that satisfy this rule and no earlier one."""


class _Feature(NamedTuple):
    name: str
    values: Array
    source_names: list[str]
    """The table's features from which it is computed."""


class _Split(NamedTuple):
    gain: float
    threshold: float
    is_above: bool
    """Whether failures are more frequent above the threshold."""


def find_failure_rules(table: DrawTable, is_failed: Array) -> list[Rule]:
    """Return rules for disjoint sets of draws, or none if failures do not depend on the draw."""
    rules: list[Rule] = []
    is_remaining = np.ones_like(is_failed)
    while len(rules) < MAX_RULES and (rule := _grow_rule(table, is_failed, is_remaining)):
        rules.append(rule)
        is_remaining = is_remaining & ~rule.is_covered
    if _are_clustered(table.values[is_remaining], is_failed[is_remaining]):
        rules.append(Rule(UNDESCRIBED_CONDITION, set(table.names), is_remaining))
    return rules


def _grow_rule(table: DrawTable, is_failed: Array, is_covered: Array) -> Rule | None:
    features = [
        _Feature(name, values, [name])
        for name, values in zip(table.names, table.values.T, strict=True)
    ]
    if not features or not is_failed[is_covered].any():
        return None
    features += _fit_linear_feature(table, is_failed, is_covered)
    # The penalties allow for the number of thresholds tried, and of weights fitted.
    log_count = math.log(len(is_failed))
    penalties = [
        math.log(len(features)) + log_count * len(feature.source_names) for feature in features
    ]
    conditions: dict[tuple[str, bool], str] = {}
    feature_names: set[str] = set()
    while len(conditions) < MAX_CONDITIONS and not is_failed[is_covered].all():
        labels = is_failed[is_covered]
        splits = [_find_split(feature.values[is_covered], labels) for feature in features]
        margins = np.array([split.gain for split in splits]) - penalties
        if margins.max() <= 0:
            break
        feature, (_, threshold, is_above) = features[margins.argmax()], splits[margins.argmax()]
        is_covered = is_covered & ((feature.values > threshold) == is_above)
        conditions[feature.name, not is_above] = _format_condition(feature, threshold, is_above)
        feature_names.update(feature.source_names)
    text = " and ".join(conditions[key] for key in sorted(conditions))
    return Rule(text, feature_names, is_covered) if conditions else None


def _find_split(values: Array, is_failed: Array) -> _Split:
    """Return the threshold with the largest gain in log-likelihood."""
    order = values.argsort()
    values = values[order]
    boundaries = np.flatnonzero(values[1:] > values[:-1])
    if not len(boundaries):
        return _Split(0, 0, True)
    lower_counts, lower_failures = boundaries + 1, is_failed[order].cumsum()[boundaries]
    upper_counts, upper_failures = len(values) - lower_counts, is_failed.sum() - lower_failures
    gains = (
        _compute_log_likelihood(lower_failures, lower_counts)
        + _compute_log_likelihood(upper_failures, upper_counts)
        - _compute_log_likelihood(is_failed.sum(), len(values))
    )
    best = gains.argmax()
    is_above = upper_failures[best] / upper_counts[best] > is_failed.mean()
    low, high = values[boundaries[best] : boundaries[best] + 2]
    return _Split(gains[best], _round_between(low, high), bool(is_above))


def _compute_log_likelihood(failure_count: Array, count: Array | int) -> Array:
    rate = failure_count / count
    return xlogy(failure_count, rate) + xlogy(count - failure_count, 1 - rate)


def _round_between(low: float, high: float) -> float:
    """Return a number with few digits in [low, high)."""
    candidates = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18))
    return next((value for value in candidates if low < value < high), low)


def _format_condition(feature: _Feature, threshold: float, is_above: bool) -> str:
    name = feature.name
    if INDICATOR_SEPARATOR in name:
        return name if is_above else name.replace(INDICATOR_SEPARATOR, " is not ", 1)
    # Three digits, and more if the feature varies little around a large offset.
    scale = min(abs(threshold), feature.values.std()) or 1
    rounded = round(float(threshold), 2 - math.floor(math.log10(scale)))
    return f"{name} {'above' if is_above else 'below'} {rounded:.15g}"


def _fit_linear_feature(table: DrawTable, is_failed: Array, is_used: Array) -> list[_Feature]:
    """Return the combination that logistic regression finds, if it has several terms."""
    columns = [column for column, name in enumerate(table.names) if INDICATOR_SEPARATOR not in name]
    if not 1 < len(columns) <= MAX_LINEAR_FEATURES:
        return []
    values = table.values[:, columns]
    stds = values.std(axis=0)
    design = np.c_[(values - values.mean(axis=0)) / stds, np.ones(len(values))][is_used]
    weights = np.zeros(design.shape[1])
    for _ in range(NEWTON_STEPS):
        rates = expit(design @ weights)
        hessian = design.T * rates * (1 - rates) @ design + RIDGE_PENALTY * np.eye(len(weights))
        gradient = design.T @ (rates - is_failed[is_used]) + RIDGE_PENALTY * weights
        weights -= np.linalg.solve(hessian, gradient)
    magnitudes = np.abs(weights[:-1])
    terms = np.flatnonzero(magnitudes > MIN_LINEAR_WEIGHT * magnitudes.max())
    if len(terms) < 2:
        return []
    slopes = weights[terms] / stds[terms]
    factors = [float(f"{slope / slopes[0]:.2g}") for slope in slopes]
    names = [table.names[columns[term]] for term in terms]
    text = names[0]
    for factor, name in zip(factors[1:], names[1:], strict=True):
        product = name if abs(factor) == 1 else f"{abs(factor):g} {name}"
        text += f" {'+' if factor > 0 else '-'} {product}"
    return [_Feature(text, values[:, terms] @ factors, names)]


def _are_clustered(values: Array, is_failed: Array) -> bool:
    """Test whether the nearest neighbors of failed draws fail more often than other draws."""
    if is_failed.sum() < 2 or is_failed.all() or not values.size:
        return False
    # The shuffle makes the choice among equally near draws independent of their outcome.
    order = np.random.default_rng(0).permutation(len(values))
    ranks, is_failed = rankdata(values[order], axis=0), is_failed[order]
    queries = np.flatnonzero(is_failed)[:MAX_NEIGHBOR_QUERIES]
    distances = np.square(ranks).sum(axis=1) - 2 * ranks[queries] @ ranks.T
    distances[np.arange(len(queries)), queries] = np.inf
    outcomes = is_failed[np.unique(distances.argmin(axis=1))]
    rate, expected_rate = outcomes.mean(), is_failed.mean()
    divergence = rel_entr(rate, expected_rate) + rel_entr(1 - rate, 1 - expected_rate)
    # Mutual neighbors count each pair twice.
    return bool(rate > expected_rate and len(outcomes) / 2 * divergence > MIN_CLUSTER_GAIN)
