"""`evaluate` of a real model whose samples lie between the two modes of its posterior."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import insonify
from insonify.evaluation.next_step import recommend_next_step
from insonify.evaluation.quantities import UserQuantity
from insonify_sims.problem import InputError, Problem
from insonify_training.metrics.checks import Defect
from insonify_training.serialization.architectures import resolve_architecture
from posteriors import draw_moon_offsets

TWO_MOONS_MODEL = Path(__file__).parents[2] / "fixtures" / "two_moons_unimodal"


@pytest.fixture(scope="module")
def two_moons():
    model = insonify.load(TWO_MOONS_MODEL)
    problem = Problem(
        model.description,
        prior=lambda rng: rng.uniform(-1, 1, 2),
        forward=lambda x: np.array([-abs(x[0] + x[1]), x[1] - x[0]]) / 2**0.5,
        noise=lambda y, rng: y + draw_moon_offsets(rng, ()),
    )
    return model, problem


@pytest.mark.slow
def test_samples_between_two_moons_have_the_wrong_shape(two_moons, tmp_path):
    model, problem = two_moons
    samples = model.sample([-0.45, 0], 200, seed=0).samples
    # The modes are at sums of about -1.1 and 1.1.
    assert (np.abs(samples.sum(axis=1)) < 0.55).mean() > 0.2

    result = insonify.evaluate(model, problem=problem, out=tmp_path)
    assert not result.passed
    assert result.metrics["classifier_accuracy"] > 0.6
    assert "A classifier tells truths from samples" in " ".join(result.failures)
    assert result.diagnosis == "wrong shape"
    assert result.verdict.startswith("Failed: wrong shape. ")
    assert "network of an earlier release" in result.next_step
    assert result.verdict in result.report.read_text()
    assert json.loads((tmp_path / "evaluation.json").read_text())["next_step"] == result.next_step


@pytest.mark.slow
def test_miscalibrated_quantity_fails(two_moons):
    model, problem = two_moons
    result = insonify.evaluate(
        model,
        problem=problem,
        quantity=lambda x: {"offset": abs(x[0] + x[1])},
        settings={"cases": 120, "samples": 30},
    )
    assert result.metrics["coverage_50/offset"] > 0.7
    assert "50% intervals of offset cover" in " ".join(result.failures)


@pytest.mark.slow
def test_command_takes_named_quantities_from_a_file(model, command, tmp_path):
    (tmp_path / "lab.py").write_text(
        "def quantity(x):\n    return {'left half': x[:, :12].mean(), 'is_stiff': x[9, 9] > 1}\n"
    )
    sizes = "--set cases=10 --set samples=10 --set reference_cases=0"
    metrics = json.loads(command(f"evaluate small/1 --quantity lab.py {sizes} --json"))["metrics"]
    assert {"coverage_90/left_half", "coverage_50/is_stiff", "coverage_90/area"} <= set(metrics)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x, r"one finite real number for every x, got shape \(2,\)"),
        (lambda x: np.nan, "one finite real number for every x, got nan"),
        (lambda x: None, "one finite real number for every x, got None"),
        (lambda x: {x[0]: 1}, "return the same names for every x"),
        (lambda x: x[5], "The quantity.*IndexError"),
        (3, "quantity must be FILE.py:NAME or a function of x, got int"),
    ],
)
def test_invalid_quantity_is_refused(function, message):
    with pytest.raises(InputError, match=message):
        UserQuantity.load(function).compute_values(np.eye(2))


@pytest.mark.parametrize(
    ("record", "defect", "is_training_setup", "expected"),
    [
        ({"overfitted": True}, Defect.NARROW, True, "add rows"),
        ({"converged": False}, Defect.SHAPE, True, "larger --minutes"),
        ({"converged": True}, Defect.SUPPORT, True, "declare the support"),
        ({"converged": True}, Defect.UNINFORMATIVE, True, "check that y depends on x"),
        ({"converged": True}, Defect.NARROW, False, "the problem and the noise of these cases"),
    ],
)
def test_next_step_follows_the_training_record(
    two_moons, record, defect, is_training_setup, expected
):
    core = two_moons[0].core
    architecture = resolve_architecture(core.description, core.architecture)
    core = replace(core, architecture=architecture, training=record)
    assert expected in recommend_next_step(defect, core, is_training_setup)
