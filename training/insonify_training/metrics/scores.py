"""Scores and statistics of posterior samples, shared by evaluation and tuning."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np

from insonify_sims.problem import Array, Quantity, is_table

MAX_TABLE_LENGTH = 64
MAX_SCALE_RATIO = 100
"""Entries of a table whose prior deviations differ by more than this are scaled separately."""


def compute_crps(samples: Array, truth: Array) -> float:
    """Return E|X - truth| - E|X - X'| / 2 for `samples` [sample, ...], averaged over pixels.

    The estimate is unbiased for any number of samples.
    """
    return float(np.abs(samples - truth).mean() - compute_half_mean_differences(samples).mean())


def compute_prior_crps(truths: Array) -> float:
    """Return the expected CRPS of the prior, estimated from its draws `truths` [case, ...]."""
    # The truth and the samples are then identically distributed: E|X - truth| = E|X - X'|.
    return float(compute_half_mean_differences(truths).mean())


def compute_half_mean_differences(samples: Array) -> Array:
    """Return the unbiased estimate of E|X - X'| / 2 for each pixel, from order statistics."""
    count = len(samples)
    order_statistics = np.sort(samples.reshape(count, -1).T, axis=1)
    weights = (2 * np.arange(count) - count + 1) / (count * (count - 1))
    return np.einsum("ps,s->p", order_statistics, weights)


def compute_ranks(samples: Array, truth: Array, rng: np.random.Generator) -> Array:
    """Return the rank in (0, 1) of each value of `truth` among `samples` [sample, ...].

    Ties are broken at random, so that even discrete values have uniform ranks if calibrated.
    """
    below_count = (samples < truth).sum(axis=0)
    tie_count = (samples == truth).sum(axis=0)
    return (below_count + rng.random(np.shape(truth)) * (tie_count + 1)) / (len(samples) + 1)


def compute_iou(samples: Array, truth: Array, x: Quantity) -> float | None:
    """Return the mean intersection over union of the regions of `truth` and of their estimate.

    The estimate is each pixel's most probable region. A continuous x has none, and gives None.
    """
    true_masks = _segment_regions(truth[None], x)
    if not true_masks:
        return None
    if x.phases and len(x.phases) == 2:
        samples = samples.mean(axis=0, keepdims=True)
    votes = np.array([mask.mean(axis=0) for mask in _segment_regions(samples, x).values()])
    estimated_masks = [votes[0] > 0.5]
    if len(votes) > 1:
        estimated_masks = [votes.argmax(axis=0) == index for index in range(len(votes))]
    ious = [
        (estimated & true).sum() / union
        for estimated, true in zip(estimated_masks, true_masks.values(), strict=True)
        if (union := (estimated | true).sum())
    ]
    return float(np.mean(ious)) if ious else 1.0


def compute_summaries(fields: Array, x: Quantity) -> dict[str, Array]:
    """Return named summary statistics [field] of `fields` [field, *x.shape].

    Each depends on many pixels, and so tests their joint distribution.
    """
    summaries = {} if x.phases else _compute_part_means(fields, x)
    for suffix, mask in _segment_regions(fields, x).items():
        mask = mask.reshape(len(fields), -1, x.shape[-1])
        area = mask.sum(axis=(1, 2))
        row, column = (
            counts @ np.arange(counts.shape[1]) / np.maximum(area, 1)
            for counts in (mask.sum(axis=2), mask.sum(axis=1))
        )
        geometry = {"area": area, "centroid_row": row, "centroid_column": column}
        if len(x.grid) <= 1:
            geometry = {"length": area, "centroid": column}
        summaries |= {name + suffix: values for name, values in geometry.items()}
    return summaries


def name_entries(x: Quantity) -> list[str]:
    """Name the entries of an unnamed real vector that may be a table of parameters, else none."""
    if len(x.shape) > 1 or x.shape[0] > MAX_TABLE_LENGTH or x.channels or x.is_complex or x.phases:
        return []
    return [f"{to_metric_name(x.name)}[{index}]" for index in range(x.shape[0])]


def to_metric_name(name: str) -> str:
    """Replace the characters that MLflow does not allow in a metric's name."""
    return re.sub(r"\W+", "_", name)


@dataclass(frozen=True)
class PartScaler:
    """Splits values of x into real parts on a common scale, so their scores can be averaged.

    With more than two phases, the parts are their indicators, so that no score depends on the
    order of the labels.
    """

    x: Quantity
    scales: Array
    """The divisors: the prior's standard deviations of channels or a table's entries, else 1."""
    unit: str
    """The unit of the scaled values."""
    scalar_names: list[str]
    """The names of the values if x is scalars or a table of them, and empty if it is a field."""

    @classmethod
    def fit(cls, truths: Array, x: Quantity) -> Self:
        """Estimate the scales from draws of the prior, `truths` [case, *x.shape]."""
        names = name_entries(x) if x.grid else [part.name for part in x.parts]
        if x.grid and names and (x.extent or not is_table(truths.astype(float))):
            names = []
        if x.channels or names:
            variances = x.as_parts(truths).var(axis=0, dtype=float)
            if x.channels:
                variances = variances.mean(axis=tuple(range(1, variances.ndim)), keepdims=True)
            stds = np.sqrt(variances)
            if x.channels or stds.max() > MAX_SCALE_RATIO * stds[stds > 0].min(initial=np.inf):
                scales = np.where(stds > 0, stds, 1).astype(np.finfo(x.dtype).dtype)
                return cls(x, scales, "prior deviations", names)
        unit = "" if x.has_labels else x.unit
        return cls(x, np.ones(1, np.float32), unit, names)

    def transform(self, values: Array) -> Array:
        """Convert `values` [..., *x.shape] to scaled parts [..., part, *x.grid]."""
        if self.x.has_labels:
            masks = list(_segment_regions(values, self.x).values())
            return np.stack(masks, axis=-1 - len(self.x.shape), dtype=np.float32)
        return self.x.as_parts(values) / self.scales


def _compute_part_means(fields: Array, x: Quantity) -> dict[str, Array]:
    parts = x.as_parts(fields)
    means = parts.reshape(*parts.shape[:2], -1).mean(axis=2, dtype=float).T
    if len(x.parts) == 1 and x.grid:
        return {x.total or "field_mean": means[0]}
    prefix = "mean_of_" if x.grid else ""
    names = (prefix + to_metric_name(part.name) for part in x.parts)
    return dict(zip(names, means, strict=True))


def _segment_regions(fields: Array, x: Quantity) -> dict[str, Array]:
    """Return masks [..., *x.grid] of `fields` [..., *x.shape], by the suffix of their summaries.

    The regions are the second of two phases, each of more phases, or all but the background.
    """
    if not x.phases:
        if x.background is None or not x.grid:
            return {}
        return {"": (x.as_parts(fields) != x.background).any(axis=-1 - len(x.grid))}
    if not x.has_labels:
        return {"": np.abs(fields - x.phases[1]) < np.abs(fields - x.phases[0])}
    phases = np.sort(x.phases)
    labels = np.searchsorted((phases[:-1] + phases[1:]) / 2, fields)
    return {
        f"_of_{phase:.8g}".replace("+", ""): labels == index for index, phase in enumerate(phases)
    }
