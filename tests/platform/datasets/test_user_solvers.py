"""Solvers that are stochastic, vectorized, or fail on part of the prior."""

import os
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import norm

import insonify
from insonify import Description, GaussianNoise, Problem, Quantity
from insonify.core.lease import hold_lease
from insonify.datasets.generation.actor import SimulatorActor, draw_row
from insonify.evaluation.cases import select_case_source
from insonify.simulation.catalog import resolve_problem
from insonify_sims.problem import Stream, is_validation
from insonify_training.data.loaders import create_loader
from insonify_training.settings import TrainingSettings
from insonify_training.storage.paths import Location

NOISE_STD = 0.05
DESCRIPTION = Description(
    "pair", Quantity.scalars(a="", b=""), Quantity("y", "", (2,)), GaussianNoise(NOISE_STD)
)
SEEDED_SCRIPT = """
import numpy as np
from insonify import Description, GaussianNoise, Problem, Quantity

np.random.seed(0)
shared = np.random.default_rng(0)

def forward(draw, rng):
    return [np.random.random(), shared.random(), rng.random()]

description = Description("walk", Quantity.scalars(a=""), Quantity("y", "", 3), GaussianNoise(1))
problem = Problem(description, lambda rng: {"a": rng.random()}, forward)
"""


def create_problem(forward, **arguments):
    return Problem(
        DESCRIPTION, lambda rng: {"a": rng.uniform(), "b": rng.uniform()}, forward, **arguments
    )


def solve_below_limit(batch):
    return np.where(batch["a"] > 0.8, np.nan, [batch["a"], batch["b"]]).T


FAILING_PROBLEM = create_problem(solve_below_limit, batch_size=256)


@pytest.mark.slow
@pytest.mark.ray
def test_module_level_seeds_do_not_repeat_between_actors(tmp_path):
    script = tmp_path / "walk.py"
    script.write_text(SEEDED_SCRIPT)
    rows = insonify.generate(script, 60, tmp_path / "data").read()
    assert len(np.unique(rows.y)) == rows.y.size
    problem = resolve_problem(script)
    for index, params, y in zip(rows.indices, rows.params, rows.y, strict=True):
        seed = Stream.DATASET.create_solve_seed(0, index)
        assert np.array_equal(problem.solve(params, seed).y_clean, y)


def test_simulate_is_reproducible_and_keeps_the_random_state(tmp_path):
    script = tmp_path / "walk.py"
    script.write_text(SEEDED_SCRIPT)
    state = np.random.get_bit_generator().state["state"]
    y = [insonify.simulate(script, seed=seed).y_clean for seed in (0, 0, 1)]
    assert np.array_equal(y[0], y[1])
    assert len(np.unique(y)) == 6
    np.testing.assert_equal(np.random.get_bit_generator().state["state"], state)


def test_dataset_of_an_unseeded_solver_can_be_extended(tmp_path):
    insonify.generate(create_problem(lambda draw: np.random.default_rng().random(2)), 5, tmp_path)
    assert insonify.generate(create_problem(lambda draw: torch.rand(2)), 9, tmp_path).size == 9


def test_vectorized_rows_do_not_depend_on_the_campaign(tmp_path):
    def forward(batch, rng):
        if (batch["a"] > 0.9).any():
            raise RuntimeError("diverged")
        return rng.random((len(batch["a"]), 2))

    problem = create_problem(forward, batch_size=32)
    insonify.generate(problem, 50, tmp_path / "extended")
    extended = insonify.generate(problem, 150, tmp_path / "extended").read()
    direct = insonify.generate(problem, 150, tmp_path / "direct")
    assert np.array_equal(extended.y, direct.read().y)
    assert len(np.unique(extended.y)) == extended.y.size
    assert 0.88 < extended.x[:, 0].max() <= 0.9
    assert len(extended.x) == direct.row_count < 150


@pytest.mark.slow
@pytest.mark.ray
def test_crash_costs_one_row_of_its_batch(tmp_path):
    fatal_a = draw_row(FAILING_PROBLEM, 0, 1)["a"]

    def forward(batch):
        if fatal_a in batch["a"]:
            os.kill(os.getpid(), signal.SIGKILL)
        return np.c_[batch["a"], batch["b"]]

    dataset = insonify.Dataset(Location.parse(tmp_path), DESCRIPTION, 0, 2, {})
    with hold_lease(dataset.folder, "Busy.") as lease:
        actor = SimulatorActor(create_problem(forward, batch_size=2), dataset, lease, 1, 60)
        result = actor.generate_rows(range(2), 60)
    assert result.shard.solved_count == 1
    assert [(failure["index"], failure["crashed"]) for failure in result.failures] == [(1, True)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_gpu_solver_is_rejected_without_a_gpu(tmp_path):
    with pytest.raises(insonify.InputError, match="gpu=True, but Ray finds no GPU"):
        insonify.generate(replace(FAILING_PROBLEM, gpu=True), 10, tmp_path)


def test_solver_that_breaks_midway_stops_and_resumes(tmp_path):
    licence = tmp_path / "licence"

    def forward(draw):
        licence.write_text(licence.read_text()[1:])
        assert licence.read_text(), "no licence"
        return [draw["a"], draw["b"]]

    licence.write_text("x" * 100)
    with pytest.raises(insonify.SolveError, match=r"consecutively.*no licence"):
        insonify.generate(create_problem(forward), 200, tmp_path / "data")
    assert insonify.status(tmp_path / "data")[0]["state"] == "failed"
    with pytest.raises(insonify.StorageError, match="unfinished"):
        insonify.Dataset.open(tmp_path / "data").read()
    licence.write_text("x" * 200)
    rows = insonify.generate(create_problem(forward), 200, tmp_path / "data").read()
    assert rows.indices.tolist() == list(range(200))
    assert np.array_equal(rows.x, rows.y)


@pytest.mark.parametrize("row_capacity", [1000, 300])
def test_loaders_split_by_row_index(tmp_path, row_capacity):
    dataset = insonify.generate(FAILING_PROBLEM, 400, tmp_path)
    assert len(dataset.list_shards()) == 2
    rows = dataset.read()
    memory = row_capacity * DESCRIPTION.row_bytes
    loader = create_loader(dataset, TrainingSettings(batch_size=16), torch.device("cpu"), memory)
    validation_x, training_x = (
        split.x[split.rows] for split in (loader.validation, loader.training)
    )
    assert np.array_equal(validation_x, rows.x[is_validation(rows.indices)])
    assert np.isin(training_x, rows.x[~is_validation(rows.indices)]).all()


@pytest.mark.slow
def test_model_knows_the_lost_prior(tmp_path):
    dataset = insonify.generate(FAILING_PROBLEM, 2000, tmp_path / "data")
    [region] = dataset.lost_prior.regions
    assert region.condition == "a above 0.8"
    assert region.prior_fraction == pytest.approx(0.2, abs=0.02)
    insonify.train(dataset, "lossy", steps=100).save(tmp_path / "model")
    model = insonify.load(tmp_path / "model")
    assert model.lost_prior == dataset.lost_prior

    a = np.linspace(0.1, 0.95, 18)
    y = torch.tensor(np.c_[a, np.full_like(a, 0.5)])
    below_zero, below_limit, below_one = (norm.cdf(edge, a, NOISE_STD) for edge in (0, 0.8, 1))
    expected = (below_one - below_limit) / (below_one - below_zero)
    detector = model.core.lost_region_detector
    assert detector.compute_probabilities(y).numpy() == pytest.approx(expected, abs=0.12)
    y[:, 1] = torch.nan
    assert detector.compute_probabilities(y).numpy() == pytest.approx(expected, abs=0.12)

    assert not model.sample([0.5, 0.5], 4).warning
    assert "is cut off" in model.sample([0.78, 0.5], 4, warn=False).warning
    with pytest.raises(insonify.AtypicalError, match=r"Measurement 2 of 2 .*\(a above 0.8\)"):
        model.sample([[0.5, 0.5], [0.92, 0.5]], 4)
    assert "above 0.8" in model.sample([0.92, 0.5], 4, allow_atypical=True, warn=False).warning
    checked = insonify.sample(model, [0.78, 0.5], check=True, problem=FAILING_PROBLEM, warn=False)
    assert checked.check.passed

    for problem, source_dataset in [(FAILING_PROBLEM, None), (None, dataset)]:
        cases = select_case_source(model, problem, source_dataset).draw_cases(
            DESCRIPTION.noise, Stream.EVALUATE, 0, 40
        )
        assert len({case.x[0] for case in cases}) == 40
        assert max(case.x[0] for case in cases) <= 0.8
