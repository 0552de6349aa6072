"""Declared bounds, integers, order and simplices: their validation and the projection."""

import json

import numpy as np
import pytest

from insonify_sims.problem import (
    Description,
    InputError,
    Quantity,
    decode_description,
    encode_description,
)

SCALARS = Quantity.scalars(a="", b="", c="", d="", e="", f="")
COMBINED = SCALARS.with_support(
    bounds={"a": (0.1, 0.3), "c": (None, 0.6), "e": (-2.5, 7.5), "f": (-np.inf, 3.2)},
    integers=["e", "f"],
    ordered=[["a", "b"], ["e", "f"]],
    simplex=["a", "b", "c", "d"],
)


@pytest.mark.parametrize("scale", [1e-3, 1, 100])
def test_projection_satisfies_combined_declarations(scale):
    samples = scale * np.random.default_rng(0).normal(size=(5000, 6))
    projected = COMBINED.support.project(samples)
    assert projected.dtype == np.float32
    a, b, c, d, e, f = projected.astype(float).T
    assert ((a >= 0.1) & (a <= 0.3) & (a <= b) & (c >= 0) & (c <= 0.6) & (d >= 0)).all()
    assert np.abs(a + b + c + d - 1).max() < 2e-7
    assert set(e) | set(f) <= set(range(-2, 4))
    assert (e <= f).all()
    assert COMBINED.support.find_violation(projected) is None
    assert np.allclose(COMBINED.support.project(projected), projected, rtol=0, atol=2e-7)


def test_scalars_are_reflected_and_fields_are_clipped():
    samples = np.array([[-0.25, 0.5, 1.125]])
    scalars = Quantity.scalars(a="", b="", c="").with_support(bounds=(0, 1))
    assert scalars.support.project(samples).tolist() == [[0.25, 0.5, 0.875]]
    line = Quantity("x", "", (3,), bounds=(0, 1))
    assert line.support.project(samples).tolist() == [[0, 0.5, 1]]


def test_simplex_over_channels_holds_in_every_pixel():
    fractions = Quantity("x", "", (3, 4, 5), channels=("oil", "gas", "water"), simplex=True)
    samples = np.random.default_rng(1).uniform(size=(7, 3, 4, 5))
    expected = samples / samples.sum(axis=1, keepdims=True)
    assert np.allclose(fractions.support.project(samples), expected)
    expected[4, 1, 2, 3] += 0.5
    assert fractions.support.find_violation(expected) == (
        4,
        "a sum of 1.5, not 1, in the simplex oil[2, 3] to water[2, 3]",
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0.2, 0.3, 0.25, 0.25, 1.5, 2], "e = 1.5, which is declared an integer"),
        ([0.3, 0.2, 0.25, 0.25, 1, 2], "a = 0.3 and b = 0.2, against their declared order"),
        ([0.2, 0.3, 0.25, 0.35, 1, 2], "a sum of 1.1, not 1, in the simplex a to d"),
        ([0.05, 0.45, 0.25, 0.25, 1, 2], "a = 0.05, outside its bounds [0.1, 0.3]"),
    ],
)
def test_violation_names_row_and_value(row, message):
    on_bounds = np.float32([0.3, 0.3, 0.4, 0, 3, 3])
    assert COMBINED.support.find_violation(np.array([on_bounds, row])) == (1, message)


@pytest.mark.parametrize(
    ("declarations", "message"),
    [
        ({"bounds": (1, 0)}, "No value of parameters satisfies bounds="),
        ({"bounds": (0.2, 0.8), "integers": True}, "No value"),
        ({"bounds": (0.2, 1), "simplex": True}, "No value"),
        ({"bounds": {"a": (2, 3), "b": (0, 1)}, "ordered": ["a", "b"]}, "No value"),
        ({"bounds": (0, 1, 2)}, r"must be \(low, high\)"),
        ({"bounds": {"a": 1}}, r"must be \(low, high\)"),
        ({"bounds": {"z": (0, 1)}}, r"got \['z'\]"),
        ({"ordered": [["a", "b"], ["a", "c"]]}, "at most once"),
        ({"integers": "a"}, "True or a list of names"),
        ({"integers": ["a"], "ordered": ["a", "b"]}, "integers or none"),
        ({"integers": ["a"], "simplex": True}, "must not share"),
    ],
)
def test_invalid_declarations_are_refused(declarations, message):
    with pytest.raises(InputError, match=message):
        SCALARS.with_support(**declarations)


def test_declarations_survive_json_and_are_refused_on_y():
    description = Description("a", COMBINED, SCALARS)
    record = json.loads(json.dumps(encode_description(description), allow_nan=False))
    assert decode_description(record) == description
    assert "bounds" not in record["y"]
    with pytest.raises(InputError, match="are for x"):
        Description("a", SCALARS, COMBINED)
