"""The forms of `forward`: with a generator, with shared generators, and vectorized."""

# ruff: noqa: NPY002

import random
from functools import partial, wraps

import numpy as np
import pytest
import torch

from insonify_sims.problem import (
    Description,
    GaussianNoise,
    InputError,
    Problem,
    Quantity,
    SolveError,
    Stream,
)

DESCRIPTION = Description(
    "pair", Quantity.scalars(a="", b=""), Quantity("y", "", (2,)), GaussianNoise(0.1)
)
DRAW = {"a": 1.0, "b": 2.0}
DRAWS = [{"a": float(index), "b": 2.0} for index in range(16)]
MODULE_RNG = np.random.default_rng(0)
LEGACY_RNG = np.random.RandomState(0)


def create_problem(forward, **arguments):
    return Problem(DESCRIPTION, lambda rng: DRAW, forward, **arguments)


def solve_row(problem, index):
    return problem.solve(DRAW, Stream.DATASET.create_solve_seed(0, index)).y_clean.tolist()


def forward_arguments(function):
    @wraps(function)
    def wrapper(*arguments):
        return function(*arguments)

    return wrapper


def inject_gain(function):
    @wraps(function)
    def wrapper(draw):
        return function(draw, 3)

    return wrapper


def apply_gain(draw, gain):
    return [gain * draw["a"], gain * draw["b"]]


class Simulator:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, draw):
        return torch.rand(2, generator=self.generator)


@pytest.mark.parametrize(
    "forward",
    [
        lambda draw, rng: rng.random(2),
        forward_arguments(lambda draw, rng: rng.spawn(1)[0].random(2)),
        lambda draw: np.random.random(2),
        lambda draw: [random.random(), random.random()],
        lambda draw: torch.rand(2),
        lambda draw: MODULE_RNG.random(2),
        lambda draw: LEGACY_RNG.rand(2),
        partial(lambda source, draw: [source.random(), source.random()], random.Random(0)),
        Simulator(),
    ],
)
def test_each_row_has_its_own_reproducible_stream(forward):
    rows = [solve_row(create_problem(forward), index) for index in range(20)]
    assert len(np.unique(rows)) == 40
    assert solve_row(create_problem(forward), 7) == rows[7]


def test_solve_keeps_generators_independent_and_restores_them():
    def draw_from_all():
        return [np.random.random(), LEGACY_RNG.rand(), MODULE_RNG.random(), random.random()]

    values = []
    problem = create_problem(lambda draw, rng: values.extend([rng.random(), *draw_from_all()]))
    with problem.preserve_random_state():
        expected = draw_from_all()
    with pytest.raises(SolveError):
        solve_row(problem, 0)
    assert draw_from_all() == expected
    assert len({*values, *expected}) == 9


@pytest.mark.parametrize(
    "forward",
    [
        lambda draw, gain=3: apply_gain(draw, gain),
        lambda draw, *others: apply_gain(draw, 3 + len(others)),
        partial(apply_gain, gain=3),
        inject_gain(apply_gain),
    ],
)
def test_optional_or_bound_parameter_gets_no_generator(forward):
    assert solve_row(create_problem(forward), 0) == [3, 6]


def test_function_without_signature_gets_no_generator():
    problem = Problem(DESCRIPTION, lambda rng: rng.random(2), memoryview)
    assert problem.solve(np.array([1.0, 2.0])).y_clean.tolist() == [1, 2]


def test_safer_forward_gets_the_stream_from_its_start():
    def forward(draw, rng):
        return rng.random(2)

    problem = create_problem(lambda draw, rng: np.nan * rng.random(2), safer_forward=forward)
    assert solve_row(problem, 3) == solve_row(create_problem(forward), 3)


@pytest.mark.parametrize("fault", ["nan", "all nan", "exception"])
def test_bad_row_does_not_cost_its_batch(fault):
    batch_sizes = []

    def forward(batch):
        batch_sizes.append(len(batch["a"]))
        y = torch.tensor(np.stack([batch["a"], batch["b"]], axis=1), requires_grad=True) * 2
        is_bad = torch.from_numpy(batch["a"] == 5)
        if is_bad.any() and fault == "exception":
            raise RuntimeError("diverged")
        return y.masked_fill(is_bad[:, None] if fault == "nan" else is_bad.any(), np.nan)

    results = create_problem(forward, batch_size=16).solve_batch(DRAWS, None)
    assert "{'a': 5.0, 'b': 2.0}" in str(results.pop(5))
    assert [result.y_clean[0] for result in results] == [2 * a for a in range(16) if a != 5]
    assert len(batch_sizes) == (1 if fault == "nan" else 9)


def test_safer_forward_solves_failed_rows_with_other_random_values():
    def forward(batch, rng):
        return np.where(batch["a"][:, None] > 11, np.nan, rng.random((len(batch["a"]), 2)))

    problem = create_problem(
        forward, safer_forward=lambda batch, rng: rng.random((4, 2)), batch_size=16
    )
    results = problem.solve_batch(DRAWS, Stream.DATASET.create_solve_seed(0, 0))
    assert len(np.unique([result.y_clean for result in results])) == 32


def test_vectorized_forward_may_return_x_and_named_values():
    def forward(batch):
        return {"b": batch["size"], "a": -batch["size"]}, np.outer(batch["size"], [1, 2])

    results = create_problem(forward, batch_size=2).solve_batch([{"size": 1}, {"size": 3}], None)
    assert np.array_equal(results, [([-1, 1], [1, 2]), ([-3, 3], [3, 6])])


def test_batch_mistakes_are_explained():
    problem = create_problem(lambda batch: np.array([batch["a"], batch["b"]]), batch_size=4)
    with pytest.raises(SolveError, match=r"shape \(2, 1\) for a batch of 1.*first axis"):
        problem.solve(DRAW)
    with pytest.raises(InputError, match="values of 'c' differ in shape"):
        problem.solve_batch([DRAW | {"c": [1]}, DRAW | {"c": [1, 2]}], None)
    with pytest.raises(InputError, match="batch_size"):
        create_problem(apply_gain, batch_size=0)
