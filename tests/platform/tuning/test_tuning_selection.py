"""The rule by which a candidate replaces the current settings."""

import numpy as np
import pytest

from insonify.tuning.selection import confirm_candidate
from insonify.tuning.settings import TuningSettings
from insonify_training.metrics.tuning_objective import Scores


@pytest.mark.parametrize(
    ("score_ratio", "evaluations", "coverage", "expected_better"),
    [
        pytest.param(0.9, 10, 0.9, True, id="better score"),
        pytest.param(0.9, 10, 0.8, False, id="lower coverage"),
        pytest.param(0.999, 10, 0.9, False, id="insignificant gain"),
        pytest.param(1.0, 5, 0.9, True, id="equal score and cheaper"),
        pytest.param(1.05, 2, 0.9, False, id="cheaper but beyond tolerance"),
        pytest.param(0.98, 80, 0.9, False, id="gain below the added cost"),
    ],
)
def test_confirmation_weighs_score_cost_and_coverage(
    score_ratio, evaluations, coverage, expected_better
):
    current_parts, candidate_parts = 1 + 0.1 * np.random.default_rng(0).normal(size=(2, 500, 2))
    candidate_parts *= score_ratio * current_parts.mean(axis=0) / candidate_parts.mean(axis=0)
    current = Scores(current_parts, coverage=0.9, evaluation_count=10)
    candidate = Scores(candidate_parts, coverage=coverage, evaluation_count=evaluations)
    assert confirm_candidate("ode", candidate, current, TuningSettings()).better == expected_better
