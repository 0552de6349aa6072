"""Widens a posterior that is too narrow on held-out rows, if a proper score then improves."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from insonify_sims.problem import Array, Quantity
from insonify_training.metrics.calibration import MetricAccumulator
from insonify_training.metrics.scores import PartScaler, compute_summaries
from insonify_training.metrics.tail_score import compute_gain_statistic, compute_tail_scores
from insonify_training.model import ScoreModel

MAX_CASES = 256
MAX_CASES_PER_ROW = 8
SAMPLE_COUNT = 16
MAX_CANDIDATES = 2
CRITICAL_VALUE = 1.28
"""One-sided, at the 10% level."""
MIN_DIAGNOSIS_CASES = 10
MAX_WIDENING = 1.6
MAX_SAMPLE_FLOATS = 2**22
"""Over all samples of a continuous x, whose every pixel is a test."""
TOLERANCE = 0.02
MAX_PIXELS = 2048


class Statistics(NamedTuple):
    """Each is [truth and then samples, case, statistic]."""

    pixels: Array
    summaries: Array


def compute_case_count(held_out_count: int, x: Quantity) -> int:
    count = min(MAX_CASES, MAX_CASES_PER_ROW * held_out_count)
    if x.phases:
        return count
    return min(count, max(16, MAX_SAMPLE_FLOATS // (SAMPLE_COUNT * x.float_count)))


def calibrate_widening(
    model: ScoreModel, x: Tensor, y: Tensor, row_count: int, use_squared_error: bool
) -> ScoreModel:
    """Return the model with its `widening`, and with the checks that it fails on held-out rows.

    The cases `x` and `y` cycle through `row_count` rows.
    """
    description = model.description
    quantity = description.metric_quantity

    def sample_fields(widening: float) -> Array:
        samples = model.sample(y, SAMPLE_COUNT, 0, replace(model.sampler, widening=widening))
        fields = np.concatenate([x.cpu().numpy()[:, None], samples], axis=1)
        return np.stack([*map(description.to_metric_space, fields, y.cpu().numpy())])

    widening, fields = select_widening(sample_fields, quantity, row_count, use_squared_error)
    return replace(
        model,
        sampler=replace(model.sampler, widening=widening),
        training=model.training | {"diagnosis": _find_defect(fields[:row_count], quantity)},
    )


def select_widening(
    sample_fields: Callable[[float], Array], x: Quantity, row_count: int, use_squared_error: bool
) -> tuple[float, Array]:
    """Return a widening that improves a proper score beyond chance, or else 1, and its fields.

    `sample_fields` returns [case, truth and then samples, ...] for a widening, always from the same
    noise. The candidates aim at samples that are as dispersed as the truths.
    """
    selected = 1.0, sample_fields(1.0)
    initial_ratio = compute_max_dispersion_ratio(selected[1], x, use_squared_error)
    widening = min(initial_ratio, MAX_WIDENING)
    baseline = _stack_statistics(selected[1], x)
    for _ in range(MAX_CANDIDATES):
        if abs(widening - selected[0]) <= TOLERANCE or widening < 1:
            break
        fields = sample_fields(widening)
        gains = _compute_gains(_stack_statistics(fields, x), baseline)
        if compute_gain_statistic(gains, row_count) <= CRITICAL_VALUE:
            widening = math.sqrt(widening)
            continue
        selected = widening, fields
        ratio = compute_max_dispersion_ratio(fields, x, use_squared_error)
        if ratio < initial_ratio:
            # The secant method, on the logarithms.
            exponent = math.log(initial_ratio) / math.log(initial_ratio / max(ratio, TOLERANCE))
            widening = math.exp(min(exponent * math.log(widening), math.log(MAX_WIDENING)))
    return selected


def _stack_statistics(fields: Array, x: Quantity) -> Statistics:
    scaler = PartScaler.fit(fields[:, 0], x)
    pixels = []
    summaries = []
    for case in fields:
        values = scaler.transform(case).reshape(len(case), -1)
        pixels.append(values[:, :: 1 + values.shape[1] // MAX_PIXELS].astype(float))
        summaries.append(np.stack([*compute_summaries(case, x).values()], axis=1, dtype=float))
    return Statistics(np.stack(pixels, axis=1), np.stack(summaries, axis=1))


def _compute_gains(widened: Statistics, baseline: Statistics) -> Array:
    """Return the fall of the score [case, term]: of the pixels' mean, then of each summary."""
    pixel_gains, summary_gains = (
        compute_tail_scores(before, before) - compute_tail_scores(after, before)
        for before, after in zip(baseline, widened, strict=True)
    )
    return np.column_stack([pixel_gains.mean(axis=1), summary_gains])


def _find_defect(fields: Array, x: Quantity) -> str | None:
    """Return the defect that the checks of `evaluate` find in the cases `fields`, if any."""
    if len(fields) < MIN_DIAGNOSIS_CASES:
        return None
    accumulator = MetricAccumulator(x, fields[:, 0], seed=0)
    for index, case in enumerate(fields):
        accumulator.add(accumulator.evaluator.evaluate_case(case[1:], case[0], index))
    diagnosis = accumulator.compute_report().diagnosis
    return str(diagnosis) if diagnosis else None


def compute_max_dispersion_ratio(fields: Array, x: Quantity, use_squared_error: bool) -> float:
    """`fields` is [case, truth and then samples, ...]."""
    values = np.array([list(compute_summaries(case, x).values()) for case in fields])
    summary_ratio = max(compute_dispersion_ratio(summary) for summary in values.swapaxes(0, 1))
    if x.phases:
        return summary_ratio
    parts = x.as_parts(fields)
    by_case = np.moveaxis(parts, 1, -1).reshape(len(fields), -1, fields.shape[1])
    pixels = by_case[:, :: 1 + by_case.shape[1] // MAX_PIXELS].reshape(-1, fields.shape[1])
    # The ratio of many pixels is precise. A summary's counts only beyond its sampling error.
    ratios = [compute_dispersion_ratio(pixels), summary_ratio - math.sqrt(2 / len(fields))]
    if use_squared_error:
        ratios += map(_compute_error_ratio, np.moveaxis(parts, 2, 0))
    return max(ratios)


def compute_dispersion_ratio(values: Array) -> float:
    """Return the first column's RMS distance from the row means, over that of the other columns.

    Each row is scaled by its own std, first column included, so that no row dominates.
    """
    rows = values[np.ptp(values, axis=1) > 0].astype(float)
    if not len(rows):
        return 1.0
    squares = (rows - rows.mean(axis=1, keepdims=True)) ** 2 / rows.var(axis=1)[:, None]
    return float(np.sqrt(squares[:, 0].mean() / squares[:, 1:].mean()))


def _compute_error_ratio(fields: Array) -> float:
    """Return the RMS error over the expected one, less its standard error.

    It detects a few large errors, as on an unfamiliar shape, which ranks miss.
    """
    fields = fields.reshape(*fields.shape[:2], -1).astype(float)
    truths, samples = fields[:, 0], fields[:, 1:]
    errors = np.mean((samples.mean(axis=1) - truths) ** 2, axis=1)
    expected = samples.var(axis=1, ddof=1).mean(axis=1) * (1 + 1 / samples.shape[1])
    if not expected.any():
        return 1.0
    ratio = errors.mean() / expected.mean()
    standard_error = np.std(errors - ratio * expected) / expected.mean() / math.sqrt(len(errors))
    return math.sqrt(max(0, ratio - standard_error))
