"""The defaults that depend on the size of x."""

import pytest

from insonify.core.config import validate_settings
from insonify.evaluation.settings import (
    LARGE_X_DEFAULTS,
    EvaluationSettings,
    apply_large_x_defaults,
)
from insonify_sims.problem import Description, Quantity


@pytest.mark.parametrize(
    ("pixels", "user_settings", "expected_cases", "expected_samples"),
    [(128, None, 200, 100), (256, None, 100, 20), (256, {"cases": 200}, 200, 20)],
)
def test_large_x_lowers_only_the_omitted_settings(
    pixels, user_settings, expected_cases, expected_samples
):
    image = (pixels, pixels)
    description = Description("image", Quantity("x", "", image), Quantity("y", "", image))
    settings = apply_large_x_defaults(
        validate_settings(EvaluationSettings, user_settings),
        user_settings,
        description,
        LARGE_X_DEFAULTS,
    )
    assert (settings.cases, settings.samples) == (expected_cases, expected_samples)
