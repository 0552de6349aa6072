"""Steps that several accuracy benchmarks share."""

import numpy as np

import insonify
from insonify.core.workspace import get_workspace
from insonify.simulation.api import draw_case
from insonify_sims.problem import Stream

SEED = 2027
"""The seed of the evaluation cases."""


def generate_dataset(problem, row_count, name, settings=None):
    """Generate the workspace's dataset `name`, or open it if it is complete."""
    return insonify.generate(
        problem, row_count, get_workspace() / "datasets" / name, settings=settings
    )


def is_registered(model_name):
    return any(version["name"] == model_name for version in insonify.models())


def load_or_train_model(dataset, name, **train_options):
    if not is_registered(name):
        insonify.train(dataset, name, **train_options)
    return insonify.load(name)


def draw_cases(problem, count, noise=None):
    """Simulate the first `count` evaluation cases, by default with the problem's noise."""
    noise = noise or problem.description.noise
    return [draw_case(problem, noise, Stream.EVALUATE, SEED, index) for index in range(count)]


def draw_parameters(problem, count):
    """Return the prior's draws for the first `count` evaluation cases."""
    return [problem.draw(Stream.EVALUATE.create_rng(SEED, index)) for index in range(count)]


def compute_rms(values, axis=None):
    return np.sqrt(np.mean(np.square(values), axis))


def round_metrics(evaluation, digits=3):
    return {name: round(value, digits) for name, value in evaluation.metrics.items()}
