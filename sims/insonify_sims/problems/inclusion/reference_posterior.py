"""The reference posterior: the likelihood-weighted average over all positions of the disc.

The posterior has two parameters, so a grid of solves replaces random draws. The grid is refined
around the probable centers until it resolves them, and the log-likelihood is interpolated between
its nodes. The likelihood is Gaussian: it ignores the truncation of the noise.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from scipy.interpolate import RectBivariateSpline

from insonify_sims.problem import Array, Estimate, GaussianNoise
from insonify_sims.problems.inclusion.settings import Settings

INITIAL_INTERVAL_COUNT = 12
INITIAL_STRIDE = 2**12
"""All grids are subsets of one integer lattice, so they share cached solves."""
MAX_LATTICE_INDEX = INITIAL_INTERVAL_COUNT * INITIAL_STRIDE
MAX_GRID_NODES = 64**2
NEGLIGIBLE_LOG_WEIGHT = -18.0
QUADRATURE_POINTS = 400
CACHE_BYTES = 2**28


class ReferencePosterior:
    """Computes the posterior mean and std of the modulus by adaptive quadrature.

    Args:
        settings: The problem's settings.
        compute_displacement: Maps the disc's center [x, y] to the noise-free measurement.
        max_spacing: Largest accepted grid spacing, in posterior standard deviations.
    """

    def __init__(
        self,
        settings: Settings,
        compute_displacement: Callable[[Array], Array],
        max_spacing: float = 2.0,
    ) -> None:
        self.settings = settings
        self.max_spacing = max_spacing
        self.lattice_step = (settings.size - 2 * settings.margin) / MAX_LATTICE_INDEX

        @lru_cache(maxsize=CACHE_BYTES // (8 * settings.pixels**2))
        def solve_at_node(i: int, j: int) -> Array:
            if 2 * i > MAX_LATTICE_INDEX:
                return solve_at_node(MAX_LATTICE_INDEX - i, j)[:, ::-1]
            return compute_displacement(settings.margin + self.lattice_step * np.array([i, j]))

        self._solve_at_node = solve_at_node

    def __call__(self, y: Array, noise: GaussianNoise) -> Estimate:
        probability = self._compute_disc_probability(*self._compute_center_posterior(y, noise))
        contrast = self.settings.inclusion_modulus - self.settings.background_modulus
        return Estimate(
            mean=self.settings.background_modulus + contrast * probability,
            std=abs(contrast) * np.sqrt(probability * (1 - probability)),
        )

    def _compute_center_posterior(self, y: Array, noise: GaussianNoise) -> tuple[Array, Array]:
        """Return bin edges [x or y, edge] in cm, and the probabilities [x bin, y bin]."""
        stride = INITIAL_STRIDE
        nodes: list[Array] = [np.arange(0, MAX_LATTICE_INDEX + 1, stride)] * 2
        while True:
            log_likelihoods = [
                [self._compute_log_likelihood(y, noise, i, j) for j in nodes[1]] for i in nodes[0]
            ]
            edges = np.array([np.linspace(n[0], n[-1], QUADRATURE_POINTS + 1) for n in nodes])
            points = (edges[:, 1:] + edges[:, :-1]) / 2
            log_weights = RectBivariateSpline(*nodes, log_likelihoods)(*points)
            log_weights -= log_weights.max()
            weights = np.exp(log_weights)
            weights /= weights.sum()

            min_variance = min(
                float(np.cov(points[axis], aweights=weights.sum(axis=1 - axis), ddof=0))
                for axis in range(2)
            )
            if stride <= max(1, self.max_spacing * np.sqrt(min_variance)):
                break
            stride //= 2
            is_probable = log_weights > NEGLIGIBLE_LOG_WEIGHT
            nodes = [
                _select_nodes(points[axis][is_probable.any(axis=1 - axis)], stride)
                for axis in range(2)
            ]
            if len(nodes[0]) * len(nodes[1]) > MAX_GRID_NODES:
                break
        return self.settings.margin + self.lattice_step * edges, weights

    def _compute_log_likelihood(self, y: Array, noise: GaussianNoise, i: int, j: int) -> float:
        residual = (y - self._solve_at_node(int(i), int(j)))[~np.isnan(y)]
        mean_square = np.mean(residual**2)
        # If the noise level is a range, use its maximum-likelihood value within that range.
        variance = np.clip(mean_square, *np.square(noise.std_range))
        return float(-residual.size / 2 * (mean_square / variance + np.log(variance)))

    def _compute_disc_probability(self, edges: Array, weights: Array) -> Array:
        """Return the probability that each pixel lies in the disc.

        That is the posterior mass within one radius of the pixel, summed over horizontal chords.
        """
        pixel_x, pixel_y = self.settings.x_quantity.pixel_centres()
        cumulative_weights = np.pad(weights.cumsum(axis=0), ((1, 0), (0, 0)))
        bin_heights = (edges[1, 1:] + edges[1, :-1]) / 2
        probability = np.zeros(pixel_x.shape)
        for height, cdf in zip(bin_heights, cumulative_weights.T, strict=True):
            half_chord = np.sqrt(np.maximum(self.settings.radius**2 - (pixel_y - height) ** 2, 0))
            probability += np.interp(pixel_x + half_chord, edges[0], cdf)
            probability -= np.interp(pixel_x - half_chord, edges[0], cdf)
        return probability.clip(0, 1)


def _select_nodes(points: Array, stride: int) -> Array:
    """Return lattice indices that cover the sorted `points`, with one more at each end.

    There are at least four, as a cubic spline requires.
    """
    interval_count = MAX_LATTICE_INDEX // stride
    first = int(np.clip(np.floor(points[0] / stride) - 1, 0, interval_count - 3))
    last = int(np.clip(np.ceil(points[-1] / stride) + 1, first + 3, interval_count))
    return stride * np.arange(first, last + 1)
