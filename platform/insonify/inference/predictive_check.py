"""The posterior predictive check: solve for sampled x, and compare the residuals with the noise."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, cycle
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from insonify.core.progress import show_progress
from insonify.inference.residual_statistics import Statistic, compare_residuals
from insonify.modalities.registry import get_handler
from insonify.simulation.noise import add_measurement_noise, add_model_errors
from insonify_sims.problem import (
    Array,
    Description,
    Params,
    Problem,
    SolveError,
    Stream,
    extract_params,
    require,
    translate_user_errors,
)

MAX_CHECKED_SAMPLES = 8
NOISE_DRAW_COUNT = 64
MAX_CONCLUSIVE_RATIO = 3.0
"""If even the replicas leave a larger residual, the model is too imprecise to show a fit."""

type Predictor = Callable[[Array, Array], Array]
"""Maps a sampled x and its measurement to the noise-free y."""
type ReplicaSampler = Callable[[Array, Params], Array]
"""Draws one posterior sample for each measurement of a batch, under one condition."""


@dataclass(frozen=True)
class PredictiveCheck:
    """The result of the check. Every array has a leading axis for the measurements."""

    predicted: Array = field(repr=False)
    """The noise-free y of the first sample."""
    noise: Array = field(repr=False)
    """A draw of the noise and the model errors, to compare the residual with."""
    statistics: list[list[Statistic]] = field(repr=False)
    """The tests of the residual's size and then of its structure, each with its `name`, `value`,
    `replica_value` and `limit`."""
    figure_path: Path | None = None
    """The figure of the residuals, if `sample` was given `out`."""

    @property
    def ratio(self) -> Array:
        """The RMS of the samples' residuals, divided by that of the noise and the model errors."""
        return np.array([size.value for size, *_ in self.statistics])

    @property
    def usual(self) -> Array:
        """The same ratio for replicas: measurements that were simulated from the samples."""
        return np.array([size.replica_value for size, *_ in self.statistics])

    @property
    def max_ratio(self) -> Array:
        """The largest `ratio` that passes."""
        return np.array([size.limit for size, *_ in self.statistics])

    @property
    def outcome(self) -> Literal["consistent", "mismatch", "inconclusive"]:
        """The verdict on the worst measurement, in one word."""
        if any(test.value > test.limit for tests in self.statistics for test in tests):
            return "mismatch"
        return "inconclusive" if self.usual.max() > MAX_CONCLUSIVE_RATIO else "consistent"

    @property
    def passed(self) -> bool:
        """Whether no measurement shows a mismatch. An inconclusive check passes too."""
        return self.outcome != "mismatch"

    @property
    def verdict(self) -> str:
        """The outcome for the worst measurement, with its statistic and that statistic's limit."""
        outcome = self.outcome
        excesses = np.array(
            [[test.value / test.limit for test in tests] for tests in self.statistics]
        )
        index = int((self.usual if outcome == "inconclusive" else excesses.max(axis=1)).argmax())
        size, *_ = tests = self.statistics[index]
        text = f"The residual is {size.value:.2f} times the noise"
        if len(self.statistics) > 1:
            text += f" in measurement {index + 1}, the worst"
        text += (
            f", against {size.replica_value:.2f} on simulations and a limit of {size.limit:.2f}."
        )
        if outcome == "consistent":
            return f"{text} Consistent: no mismatch shows in its size or structure."
        if outcome == "inconclusive":
            return (
                f"{text} Inconclusive: above {MAX_CONCLUSIVE_RATIO:g} on simulations, the model is "
                "too imprecise to reveal a mismatch. Train it for longer."
            )
        if (worst := tests[excesses[index].argmax()]) is not size:
            text += (
                f" In its {worst.name} it is {worst.value:.2f}, with a limit of {worst.limit:.2f}."
            )
        return (
            f"{text} Mismatch: the simulator, the prior or the noise does not fit this measurement."
        )


class _MeasurementCheck(NamedTuple):
    predicted: Array
    noise: Array
    statistics: list[Statistic]


def get_predictor(problem: Problem, condition: Params) -> Predictor:
    """Return `problem.predict`, or else a forward solve if x and `condition` complete a draw.

    A `predict` that cannot be told the condition is not used with one: it could contradict it.
    """
    if problem.predict and "condition" in inspect.signature(problem.predict).parameters:
        return partial(problem.predict, condition=condition)
    if problem.predict and not condition:
        return problem.predict
    description = problem.description
    draw = problem.draw(Stream.SIMULATE.create_rng(0, 0))
    predictor = "predict function" + (" with a parameter condition" if condition else "")
    require(
        not description.margin,
        f"A sampled x has no margin, so {description.name} needs a {predictor}.",
    )
    x_names = () if description.x.grid else description.x.channels
    unknown_names = [name for name in extract_params(draw) if name not in (*x_names, *condition)]
    has_x = problem.extract_x(draw) is not None
    advice = f" Or give {', '.join(unknown_names)} with --condition." if has_x else ""
    require(
        has_x and not unknown_names,
        f"{description.name} cannot solve for a sampled x: its prior draws more than x, and it "
        f"has no {predictor}.{advice}",
    )
    if isinstance(draw, Mapping):
        draw = {**draw, **condition}
    dtype = complex if description.x.is_complex else float
    seeds = (Stream.NOISE.create_solve_seed(0, index) for index in count())
    return lambda x, y: problem.solve(problem.replace_x(draw, x.astype(dtype)), next(seeds)).y_clean


def run_predictive_check(
    problem: Problem,
    description: Description,
    batch: Array,
    samples: Array,
    conditions: Sequence[Params],
    sample_replicas: ReplicaSampler,
) -> PredictiveCheck:
    """Check `samples` [batch, sample, *x.shape] of a model with this `description`."""
    samples = samples[:, :MAX_CHECKED_SAMPLES]
    with show_progress("Checking", 2 * samples.shape[1] * len(batch)) as update_progress:

        def predict_and_count(predict: Predictor, x: Array, y: Array) -> Array:
            update_progress(advance=1)
            with translate_user_errors("Predicting y", SolveError):
                return np.asarray(predict(x, y), description.y.dtype)

        checks = [
            _check_measurement(
                problem,
                description,
                partial(predict_and_count, get_predictor(problem, condition)),
                sample_replicas,
                y,
                y_samples,
                condition,
            )
            for y, y_samples, condition in zip(batch, samples, conditions, strict=True)
        ]
    return PredictiveCheck(
        predicted=np.array([check.predicted for check in checks]),
        noise=np.array([check.noise for check in checks]),
        statistics=[check.statistics for check in checks],
    )


def _check_measurement(
    problem: Problem,
    description: Description,
    predict: Predictor,
    sample_replicas: ReplicaSampler,
    y: Array,
    samples: Array,
    condition: Params,
) -> _MeasurementCheck:
    quantity = description.y
    full_predictions, _ = _predict_solvable(predict, samples, [y] * len(samples))
    predictions = description.crop_to_view(full_predictions)
    residuals = quantity.subtract(y, predictions)
    noise = _draw_matching_noise(problem, description, full_predictions, residuals)

    replicas = predictions + noise[: len(predictions)]
    replica_samples = sample_replicas(replicas, condition)
    replica_predictions, replicas = _predict_solvable(predict, replica_samples, list(replicas))
    replica_residuals = quantity.subtract(replicas, description.crop_to_view(replica_predictions))

    statistics = compare_residuals(residuals, replica_residuals, noise, quantity)
    return _MeasurementCheck(predictions[0], noise[0], statistics)


def _predict_solvable(
    predict: Predictor, samples: Array, measurements: list[Array]
) -> tuple[Array, Array]:
    """Return the predictions that succeed, and their measurements. Raise if none does."""
    predictions, solved_measurements, errors = [], [], []
    for x, y in zip(samples, measurements, strict=True):
        try:
            predictions.append(predict(x, y))
            solved_measurements.append(y)
        except SolveError as error:
            errors.append(error)
    if not predictions:
        raise errors[0]
    return np.stack(predictions), np.stack(solved_measurements)


def _draw_matching_noise(
    problem: Problem, description: Description, full_predictions: Array, residuals: Array
) -> Array:
    """Draw noise and model errors for each prediction, with the measurement's NaN and level."""
    declared_noise = description.noise or problem.description.noise
    levels = declared_noise.levels if declared_noise else (1, 1)
    lowest_noise = declared_noise.with_level(levels[0]) if declared_noise else None
    draws, errors = [], []
    for index, y_clean in zip(range(NOISE_DRAW_COUNT), cycle(full_predictions)):
        y_noisy = add_measurement_noise(problem, y_clean, lowest_noise, Stream.NOISE, 0, index)
        draws.append(description.y.subtract(y_noisy, y_clean))
        [y_view] = description.crop_to_view(y_clean[None])
        y_distorted = add_model_errors(description, y_view, Stream.NOISE, 0, index)
        errors.append(description.y.subtract(y_distorted, y_view))
    # The product propagates the NaN.
    noise = description.crop_to_view(np.stack(draws)) + 0 * residuals[0]
    return get_handler(description).match_noise_level(noise, residuals, levels) + errors
