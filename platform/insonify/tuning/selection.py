"""Selection of the best trial, and the test of whether it beats the current settings."""

import math
from collections.abc import Sequence

from insonify.tuning.result import Confirmation, TrialResult
from insonify.tuning.search_spaces import CURRENT_ORIGIN
from insonify.tuning.settings import TuningSettings
from insonify_training.metrics.tuning_objective import Scores

ONE_SIDED_Z_95 = 1.645
NOMINAL_COVERAGE = 0.9
COVERAGE_TOLERANCE = 0.05
MAX_EVALUATION_RATIO = 0.9
"""A candidate counts as cheaper if it needs at most this fraction of the current evaluations."""


def find_pareto_front(trials: Sequence[TrialResult]) -> list[TrialResult]:
    """Return the complete trials that are Pareto-optimal in cost and score, cheapest first."""
    complete_trials = [trial for trial in trials if trial.state == "complete"]
    complete_trials.sort(key=lambda trial: (trial.evaluations, trial.scores[-1]))
    front: list[TrialResult] = []
    for trial in complete_trials:
        if not front or trial.scores[-1] < front[-1].scores[-1]:
            front.append(trial)
    return front


def select_best_trial(trials: Sequence[TrialResult], price: float) -> TrialResult | None:
    """Return the trial with the lowest cost-penalized score, of those that keep the coverage."""

    def compute_penalized_score(trial: TrialResult) -> float:
        return math.log(trial.scores[-1]) + price * math.log2(trial.evaluations or 1)

    current_coverage = max(
        (trial.coverage or 0 for trial in trials if trial.origin == CURRENT_ORIGIN), default=0
    )
    eligible_trials = [
        trial for trial in trials if _keeps_coverage(trial.coverage or 0, current_coverage)
    ]
    return min(find_pareto_front(eligible_trials), key=compute_penalized_score, default=None)


def confirm_candidate(
    search: str,
    candidate: Scores,
    current: Scores,
    settings: TuningSettings,
    ignore_cost: bool = False,
) -> Confirmation:
    """Decide whether `candidate` is better than `current`, both scored on the same cases.

    With `ignore_cost`, the numbers of network evaluations have no effect on the decision.
    """
    log_ratio = candidate.compare_to(current)
    upper_bound = log_ratio.mean + ONE_SIDED_Z_95 * log_ratio.standard_error
    cost_penalty = 0.0
    is_cheaper = False
    if not ignore_cost:
        cost_penalty = settings.price * math.log2(
            candidate.evaluation_count / current.evaluation_count
        )
        is_cheaper = candidate.evaluation_count <= MAX_EVALUATION_RATIO * current.evaluation_count

    is_better = False
    if not _keeps_coverage(candidate.coverage, current.coverage):
        reason = "its intervals cover less"
    elif upper_bound + max(cost_penalty, 0) < 0:
        is_better = True
        reason = "it scores better"
    elif not is_cheaper:
        reason = "it is not clearly better for its cost"
    elif upper_bound <= settings.tolerance and log_ratio.mean + cost_penalty <= 0:
        is_better = True
        reason = "it scores as well with fewer evaluations"
    else:
        reason = f"it may score {math.expm1(upper_bound):.1%} worse"
    return Confirmation(
        search=search,
        present_score=current.value,
        present_evaluations=current.evaluation_count,
        score=candidate.value,
        evaluations=candidate.evaluation_count,
        error=log_ratio.standard_error,
        present_coverage=current.coverage,
        coverage=candidate.coverage,
        better=is_better,
        reason=reason,
    )


def _keeps_coverage(coverage: float, current_coverage: float) -> bool:
    return coverage >= min(current_coverage, NOMINAL_COVERAGE) - COVERAGE_TOLERANCE
