"""Declared support and double precision, from a problem's file to the posterior."""

import csv

import numpy as np
import pytest

import insonify
from insonify import Description, GaussianNoise, InputError, Problem, Quantity
from local_service import TOKEN, run_local_service

RESONATOR = """
import numpy as np
from insonify import Description, GaussianNoise, Problem, Quantity

x = Quantity("theta", "", (2,), bounds=[(1e9, 1e9 + 100), (0, 1e-32)])
description = Description("resonator", x, Quantity("y", "Hz", (2,)), GaussianNoise(2.0))
problem = Problem(
    description,
    lambda rng: np.array([1e9 + rng.uniform(0, 100), rng.uniform(0, 1e-32)]),
    lambda theta: np.array([3e9 + theta[0], 1e34 * theta[1]]),
)
"""


def build_problem(x):
    description = Description("sorted", x, Quantity("y", "", (3,)), GaussianNoise(0.5))
    return Problem(
        description,
        lambda rng: np.r_[np.sort(rng.uniform(size=2)), rng.integers(4)],
        lambda values: values,
    )


@pytest.mark.slow
def test_large_offsets_and_tiny_units_are_resolved(tmp_path, command):
    (tmp_path / "resonator.py").write_text(RESONATOR)
    command("generate resonator.py -n 500 -o data")
    rows = insonify.generate("resonator.py", 1500, "data").read()
    assert np.array_equal(rows.y[:, 0], 3e9 + rows.x[:, 0])
    assert rows.x[:, 0].std() == pytest.approx(100 / 12**0.5, rel=0.05)
    command("train data --name resonator --steps 100")

    case = insonify.simulate("resonator.py", x=[1e9 + 41.5, 6e-33], out="case.npz")
    assert case.y_clean[0] == 4e9 + 41.5
    posterior = insonify.sample("resonator", "case.npz", 1000, seed=0, check=True, out="out.csv")
    # Far from its bounds, the exact posterior is the noise around the measurement.
    expected_mean = np.array([case.y[0] - 3e9, 1e-34 * case.y[1]])
    expected_std = np.array([2, 2e-34])
    assert np.abs((posterior.mean - expected_mean) / expected_std).max() < 0.5
    assert posterior.std / expected_std == pytest.approx([1, 1], abs=0.3)
    assert posterior.check.ratio < 2
    with (tmp_path / "out.csv").open() as file:
        assert float(next(csv.DictReader(file))["mean"]) == posterior.mean[0]
    assert " 10000000" in command("sample resonator case.npz -o out.npz")

    with run_local_service(["resonator"]) as service:
        served = insonify.Client(service.url, token=TOKEN).sample(case.y, 1000, seed=0)
    assert np.abs((served.samples - posterior.samples) / expected_std).max() < 0.01

    at_bound = insonify.sample("resonator", [4e9 + 100, 0], 1000, seed=0, warn=False).samples
    assert at_bound[:, 0].max() <= 1e9 + 100
    assert at_bound[:, 1].min() >= 0
    with pytest.raises(insonify.AtypicalError, match="value 1 of 2"):
        insonify.sample("resonator", [4.00000005, 50])


def test_samples_of_an_untrained_network_stay_in_the_support(tmp_path):
    x = Quantity.scalars(a="", b="", k="").with_support(
        bounds={"a": (0, 1), "b": (0, 1), "k": (0, 3)}, ordered=["a", "b"], integers=["k"]
    )
    dataset = insonify.generate(build_problem(x), 100, tmp_path / "data")
    assert dataset.read().x.dtype == np.float32
    model = insonify.train(dataset, "sorted", steps=2, settings={"width": 8})
    a, b, k = model.sample([0.5, 0.5, 1.5], 300, seed=0).samples.T
    assert ((a >= 0) & (a <= b) & (b <= 1)).all()
    assert {1, 2} <= set(k) <= {0, 1, 2, 3}


def test_row_outside_the_support_is_refused(tmp_path):
    problem = build_problem(Quantity.scalars(a="", b="", k="").with_support(bounds=(0, 2)))
    with pytest.raises(InputError, match=r"Row \d+ has k = 3, outside its bounds \[0, 2\]"):
        insonify.generate(problem, 50, tmp_path / "data")


def test_ordinary_simulation_stays_in_single_precision():
    case = insonify.simulate(build_problem(Quantity("theta", "", (3,))))
    assert (case.x.dtype, case.y_clean.dtype, case.y.dtype) == (np.float32,) * 3
