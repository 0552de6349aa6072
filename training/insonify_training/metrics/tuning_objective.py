"""The objective of tuning: one proper score for a whole posterior, and paired comparisons of it."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from insonify_sims.problem import Array, Quantity
from insonify_training.metrics.scores import (
    PartScaler,
    compute_crps,
    compute_prior_crps,
    compute_ranks,
    compute_summaries,
)
from insonify_training.model import ScoreModel
from insonify_training.seeding import derive_seed
from insonify_training.settings import SamplerSettings

SCORE_FLOOR = 1e-3
"""Added to each term, because a term near zero would dominate the geometric mean."""
CASE_BATCH_SIZE = 16
COVERAGE_LEVEL = 0.9


class Cases(NamedTuple):
    """True values x [case, *x.shape] and their noisy measurements y [case, *y.shape]."""

    x: Array
    y: Array


class ScoreChange(NamedTuple):
    """The log ratio of two scores on the same cases."""

    mean: float
    standard_error: float


class Scores(NamedTuple):
    """The scores of one model and sampler on a set of cases. Lower is better."""

    terms: Array
    """[case, term]: the CRPS of the pixels, then of each summary, relative to the prior's."""
    coverage: float
    """The lowest coverage of the 90% intervals of the summaries that `evaluate` reports."""
    evaluation_count: int
    """The number of network evaluations per sample."""

    @property
    def weights(self) -> Array:
        """The terms' weights: half for the pixels' marginals, and half for the summaries."""
        summary_count = self.terms.shape[1] - 1
        return np.array([0.5, *[0.5 / summary_count] * summary_count])

    @property
    def value(self) -> float:
        """The terms' weighted geometric mean. The true posterior minimizes each, and so this."""
        return math.exp(np.log(self.terms.mean(axis=0)) @ self.weights)

    def compare_to(self, baseline: "Scores") -> ScoreChange:
        """Return the change from `baseline`, which must have been scored on the same cases."""
        normalized_terms = self.terms / self.terms.mean(axis=0)
        baseline_terms = baseline.terms / baseline.terms.mean(axis=0)
        differences = (normalized_terms - baseline_terms) @ self.weights
        standard_error = float(differences.std(ddof=1)) / math.sqrt(len(differences))
        return ScoreChange(math.log(self.value / baseline.value), standard_error)


def score_model(
    model: ScoreModel, settings: SamplerSettings, cases: Cases, sample_count: int, seed: int
) -> Scores:
    """Draw `sample_count` posterior samples for each of `cases`, and score them."""
    description = model.description

    def sample_posteriors() -> Iterator[Array]:
        for start in range(0, len(cases.y), CASE_BATCH_SIZE):
            y = cases.y[start : start + CASE_BATCH_SIZE]
            batch_seed = derive_seed(seed, start) // 2  # A sampling seed has 63 bits.
            samples = model.sample(np.array(y), sample_count, batch_seed, settings).numpy()
            yield from map(description.to_metric_space, samples, y)

    truths = np.stack(list(map(description.to_metric_space, cases.x, cases.y)))
    return score_posteriors(
        sample_posteriors(), truths, description.metric_quantity, settings.evaluation_count
    )


def score_posteriors(
    posteriors: Iterable[Array], truths: Array, x: Quantity, evaluation_count: int = 0
) -> Scores:
    """Score each case's samples [sample, *x.shape] against `truths` [case, *x.shape]."""
    rng = np.random.default_rng(0)
    scaler = PartScaler.fit(truths, x)
    scaled_truths = scaler.transform(truths)
    all_true_summaries = _stack_summaries(truths, scaler)
    case_scores = []
    case_ranks = []
    for samples, truth, true_summaries in zip(
        posteriors, scaled_truths, all_true_summaries, strict=True
    ):
        summaries = _stack_summaries(samples, scaler)
        pixel_score = compute_crps(scaler.transform(samples), truth)
        case_scores.append([pixel_score, *map(compute_crps, summaries.T, true_summaries)])
        case_ranks.append(compute_ranks(summaries, true_summaries, rng))

    prior_scores = np.array(list(map(compute_prior_crps, (scaled_truths, *all_true_summaries.T))))
    relative_scores = np.array(case_scores) / np.where(prior_scores > 1e-12, prior_scores, 1)
    # `evaluate` does not report the last summary, the total variation.
    is_covered = np.abs(np.array(case_ranks)[:, :-1] - 0.5) < COVERAGE_LEVEL / 2
    min_coverage = float(is_covered.mean(axis=0).min())
    return Scores(relative_scores + SCORE_FLOOR, min_coverage, evaluation_count)


def _stack_summaries(fields: Array, scaler: PartScaler) -> Array:
    """Return the summary statistics [field, summary], with the total variation as the last one.

    Ragged boundaries raise the total variation. For scalars it is taken between consecutive
    scalars, and so tests their joint distribution.
    """
    parts = scaler.transform(fields)
    total_variation = np.zeros(len(parts))
    for axis in range(max(1, len(scaler.x.grid))):
        differences = np.abs(np.diff(parts, axis=-1 - axis))
        total_variation += differences.reshape(len(parts), -1).sum(axis=1, dtype=float)
    return np.stack([*compute_summaries(fields, scaler.x).values(), total_variation], axis=1)
