"""The rules that describe where in the prior solves fail."""

import re

import numpy as np
import pytest

from insonify.datasets.generation.draw_table import build_draw_table, extract_features
from insonify.datasets.generation.failure_regions import UNDESCRIBED_CONDITION, find_failure_rules

NUMBER_PATTERN = re.compile(r"\d[\d.]*")


def draw_scalars(rng):
    return {"a": rng.uniform(), "b": rng.uniform(), "mesh": str(rng.choice(["fine", "coarse"]))}


def find_conditions(prior, fails):
    rng = np.random.default_rng(0)
    draws = [prior(rng) for _ in range(1500)]
    table = build_draw_table([list(extract_features(draw)) for draw in draws])
    return [rule.text for rule in find_failure_rules(table, np.array(list(map(fails, draws))))]


@pytest.mark.parametrize(
    ("fails", "expected"),
    [
        (lambda draw: draw["a"] > 0.98, ["a above 0.98"]),
        (lambda draw: 0.4 < draw["b"] < 0.5, ["b above 0.4 and b below 0.5"]),
        (lambda draw: draw["a"] > 0.7 or draw["b"] < 0.1, ["a above 0.7", "b below 0.1"]),
        (lambda draw: draw["a"] - 2 * draw["b"] > 0.2, ["a - 2 b above 0.2"]),
        (
            lambda draw: draw["mesh"] == "coarse" and draw["a"] > 0.5,
            ["a above 0.5 and mesh is coarse"],
        ),
        (lambda draw: int(1e9 * draw["a"]) % 5 == 0, []),
    ],
)
def test_rules_state_the_failure_region(fails, expected):
    actual_text = "; ".join(find_conditions(draw_scalars, fails)).replace("not fine", "coarse")
    expected_text = "; ".join(expected)
    assert NUMBER_PATTERN.split(actual_text) == NUMBER_PATTERN.split(expected_text)
    actual_numbers, expected_numbers = (
        list(map(float, NUMBER_PATTERN.findall(text))) for text in (actual_text, expected_text)
    )
    assert actual_numbers == pytest.approx(expected_numbers, rel=0.06, abs=0.02)


def test_checkerboard_is_not_taken_for_random_failures():
    conditions = find_conditions(
        draw_scalars, lambda draw: (int(8 * draw["a"]) + int(8 * draw["b"])) % 2 == 0
    )
    assert conditions[-1] == UNDESCRIBED_CONDITION


def test_rules_cover_fields_and_nested_lists():
    def draw_field(rng):
        return {"x": rng.normal(size=(3, 4)), "discs": [{"r": 1.0}] * rng.integers(1, 5)}

    assert find_conditions(draw_field, lambda draw: draw["x"].min() < -2) == ["min(x) below -2"]
    assert find_conditions(draw_field, lambda draw: len(draw["discs"]) > 3) == [
        "len(discs) above 3.5"
    ]
