"""A classifier that tells true pairs (x, y) from sampled ones, as an exact two-sample test.

A case's candidates are its truth, at index 0, and its samples. They are exchangeable under an exact
posterior. Their features are computed symmetrically, and each case is scored by a classifier that
was fitted to the earlier cases only. The ranks of the truths' scores are then independent and
uniform, whatever the problem.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from insonify_sims.problem import Array
from insonify_training.metrics.scores import compute_ranks

MAX_CASES = 1000
"""Bounds the memory, and the classifier's power to find errors that are too small to matter."""
MAX_CANDIDATES = 64
MAX_COORDINATES = 64
MAX_WHITENED_COORDINATES = 16
MAX_MEASUREMENT_VALUES = 1024
MAX_CONTEXT_COMPONENTS = 16
BLOCK_COUNT = 9
HARMONIC_COUNT = 6
DITHER = 0.2
"""The noise that is added to features, in posterior deviations, so that smaller errors pass."""
DENSE_WEIGHT = 0.02
"""The fraction of its evidence that a feature gets as weight when it is not significant alone."""


class ClassifierResult(NamedTuple):
    ranks: Array
    """The sorted ranks of the truths' scores among those of their samples."""

    @property
    def distance(self) -> float:
        """A lower estimate of the total variation distance: the one-sided Kolmogorov statistic."""
        return float((self.ranks - np.arange(len(self.ranks)) / len(self.ranks)).max())

    @property
    def p_value(self) -> float:
        return math.exp(-2 * len(self.ranks) * self.distance**2)


def compute_scalar_features(candidates: Array, rng: np.random.Generator) -> Array:
    """Return the features [candidate, feature] of `candidates` [candidate, scalar]."""
    coordinates = _standardize_columns(candidates[:MAX_CANDIDATES])
    geometry = [_compute_geometry(coordinates, rng)]
    if 1 < coordinates.shape[1] <= MAX_WHITENED_COORDINATES:
        # Whitening exposes errors across a thin ridge.
        variances, axes = np.linalg.eigh(coordinates.T @ coordinates / len(coordinates))
        coordinates = coordinates @ (axes / np.sqrt(variances + 1e-3)) @ axes.T
        geometry.append(_compute_geometry(coordinates, rng))
    return _rank_with_dither(np.hstack([coordinates, *geometry]), rng)


def compute_field_features(deviations: Array, summaries: Array, rng: np.random.Generator) -> Array:
    """Return the features of `deviations` [candidate, part, *grid] from the candidates' mean.

    They are the `summaries` [candidate, summary], the means of coarse blocks, and the geometry.
    """
    deviations = blocks = deviations[:MAX_CANDIDATES]
    for axis, length in enumerate(deviations.shape[2:], 2):
        count = min(length, round(BLOCK_COUNT ** (1 / (deviations.ndim - 2))))
        blocks = np.add.reduceat(blocks, np.arange(count) * length // count, axis)
    blocks = blocks.reshape(len(blocks), -1) / (blocks.std() or 1)
    coordinates = np.hstack([_standardize_columns(summaries[:MAX_CANDIDATES]), blocks])
    geometry = _compute_geometry(deviations, rng)
    return _rank_with_dither(np.hstack([coordinates[:, :MAX_COORDINATES], geometry]), rng)


def find_central_candidates(deviations: Array, rng: np.random.Generator) -> Array:
    """Return a mask of the candidates in the middle third of their range on their principal axis.

    That holds about 40% of a normal distribution, and nothing of two separate modes.
    """
    coordinates = _project_on_principal_axis(_compute_gram(deviations[:MAX_CANDIDATES]), rng)
    low, high = np.quantile(coordinates, [0.05, 0.95])
    return np.abs(coordinates - (low + high) / 2) < (high - low) / 6 - 1e-3


def subsample_measurement(y: Array) -> Array:
    """Return real values of `y`, at the same indices in every case."""
    values = y.ravel()
    if len(values) > MAX_MEASUREMENT_VALUES:
        values = np.random.default_rng(0).choice(values, MAX_MEASUREMENT_VALUES, replace=False)
    return np.append(values.real, values.imag) if np.iscomplexobj(values) else values


def classify_by_shape(features: Sequence[Array], rng: np.random.Generator) -> ClassifierResult:
    """Test where in its posterior the truth lies, by harmonics of features and their products."""
    rows, columns = np.triu_indices(features[0].shape[1], 1)

    def expand_features() -> Iterator[Array]:
        for ranks in features:
            harmonics = _compute_harmonics(ranks, HARMONIC_COUNT)
            yield np.hstack([harmonics, harmonics[:, rows] * harmonics[:, columns]])

    return _classify_online(((values, np.ones(1)) for values in expand_features()), rng)


def classify_by_measurement(
    features: Sequence[Array], measurements: Array, rng: np.random.Generator
) -> ClassifierResult:
    """Test whether `measurements` [case, value] predict where in its posterior the truth lies."""
    harmonics = (_compute_harmonics(ranks, 2) for ranks in features)
    return _classify_online(zip(harmonics, _compute_context(measurements), strict=True), rng)


def _classify_online(
    cases: Iterable[tuple[Array, Array]], rng: np.random.Generator
) -> ClassifierResult:
    """Score each case's candidates by a bilinear form, then update its weights with the case.

    A case is the candidates' features [candidate, feature] and a context vector. A weight is the
    z-score of its term in the truths so far, under a sparse prior.
    """
    sums, variances = np.zeros(1), np.full(1, 1e-12)
    ranks = []
    for features, context in cases:
        features = features - features.mean(axis=0)
        if sums.ndim == 2:
            z_scores = sums / np.sqrt(variances)
            weights = z_scores * (DENSE_WEIGHT + 1 / (1 + sums.size * np.exp(-(z_scores**2) / 2)))
            scores = features @ (weights @ context)
            # Rounding in the product may depend on the row, and must not break ties.
            scores += 1e-6 * np.abs(scores).max() * rng.random(len(scores))
            ranks.append(compute_ranks(scores[1:], scores[0], rng))
        sums = sums + np.outer(features[0], context)
        variances = variances + np.outer(np.square(features).mean(axis=0), context**2)
    # The first eighth of the cases meet an untrained classifier.
    return ClassifierResult(np.sort(ranks[len(ranks) // 8 :]))


def _compute_context(measurements: Array) -> Array:
    """Return harmonics [case, term] of y's principal components, and of its values if few."""
    values = np.ma.masked_invalid(measurements.astype(float))
    values = (values - np.ma.median(values, axis=0)).filled(0)
    scales = np.quantile(np.abs(values), 0.9, axis=0)
    values = np.clip(values / np.where(scales > 0, scales, 1), -4, 4)
    vectors = np.linalg.svd(values - values.mean(axis=0), full_matrices=False)[0]
    components = vectors[:, :MAX_CONTEXT_COMPONENTS]
    if values.shape[1] <= MAX_CONTEXT_COMPONENTS:
        components = np.hstack([components, values])
    return _compute_harmonics(_rank_columns(components), 3)


def _compute_geometry(points: Array, rng: np.random.Generator) -> Array:
    """Return three features of centered `points`.

    They are the log distances from the origin and from the nearest other point, and the absolute
    coordinate on the first principal axis.
    """
    gram = _compute_gram(points)
    norms = gram.diagonal()
    distances = norms[:, None] + norms - 2 * gram
    np.fill_diagonal(distances, np.inf)
    log_distances = np.log(np.stack([norms, distances.min(axis=1)], axis=1) + 0.01) / 2
    return np.column_stack([log_distances, np.abs(_project_on_principal_axis(gram, rng))])


def _compute_gram(points: Array) -> Array:
    points = points.reshape(len(points), -1) / (np.abs(points).max() or 1)
    gram = (points @ points.T).astype(float)
    return gram / (gram.diagonal().mean() or 1)


def _project_on_principal_axis(gram: Array, rng: np.random.Generator) -> Array:
    return _standardize_columns(np.linalg.matrix_power(gram, 8) @ rng.normal(size=len(gram)))


def _standardize_columns(values: Array) -> Array:
    deviations = np.subtract(values, values.mean(axis=0, dtype=float), dtype=float)
    scales = np.sqrt(np.square(deviations).mean(axis=0))
    return deviations / np.where(scales > 0, scales, 1)


def _rank_with_dither(features: Array, rng: np.random.Generator) -> Array:
    return _rank_columns(features + DITHER * rng.normal(size=features.shape))


def _rank_columns(values: Array) -> Array:
    return ((values.argsort(axis=0).argsort(axis=0) + 0.5) / len(values)).astype(np.float32)


def _compute_harmonics(ranks: Array, count: int) -> Array:
    """Return `count` cosines of each column of `ranks`, which are orthogonal if it is uniform."""
    return np.hstack([np.cos(order * math.pi * ranks) for order in range(1, count + 1)])
