"""A size distribution on knots that are uniform in log radius, where resonances are equally sharp.

A state is the fourth root of the attenuation that each knot's bubbles cause. The root brings five
decades within one noise level, doubles the width of a peak, and excludes negative densities.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from insonify_sims.problem import Array, BubbleCloud

ROOT_DEGREE = 4
MAX_KNOT_SPACING = 0.0128
"""In log radius."""
KNOT_MULTIPLE = 64
MAX_KNOTS = 512


class SplineBasis(nn.Module):
    strengths: Tensor
    """The attenuation per density at each radius's resonance, if its neighbors cause the same."""
    interpolation: Tensor
    """[knot, radius]."""
    projection: Tensor
    """[radius, knot]: the least-squares inverse of the interpolation."""
    operator: Tensor
    """[knot, frequency], for the fourth power of a state."""
    log_resonances: Tensor
    """Of the knots."""
    log_frequencies: Tensor

    def __init__(self, cloud: BubbleCloud) -> None:
        super().__init__()
        log_radii = np.log(cloud.radii)
        multiples = math.ceil(np.ptp(log_radii) / MAX_KNOT_SPACING / KNOT_MULTIPLE)
        self.knot_count = min(MAX_KNOTS, KNOT_MULTIPLE * multiples)
        knots = np.linspace(log_radii[0], log_radii[-1], self.knot_count)
        positions = np.interp(log_radii, knots, np.arange(self.knot_count))
        interpolation = _compute_cubic_weights(positions, self.knot_count)
        # A slight curvature penalty determines the knots that are denser than the radii.
        curvature = np.diff(np.eye(self.knot_count), 2, axis=0)
        normal_matrix = interpolation @ interpolation.T + 1e-4 * curvature.T @ curvature
        strengths = cloud.resonant_attenuations
        arrays = {
            "strengths": strengths,
            "interpolation": interpolation,
            "projection": np.linalg.solve(normal_matrix, interpolation).T,
            "operator": interpolation / strengths @ cloud.matrix.T,
            "log_resonances": np.interp(knots, log_radii, np.log(cloud.resonances)),
            "log_frequencies": np.log(np.array(cloud.frequencies)),
        }
        for name, values in arrays.items():
            flushed = np.where(np.abs(values) > 1e-12 * np.abs(values).max(), values, 0)
            self.register_buffer(name, torch.tensor(flushed, dtype=torch.float32), persistent=False)

    def take_root(self, x: Tensor) -> Tensor:
        """Clamped, as the subnormal numbers in a peak's tails are slow."""
        return (x * self.strengths).clamp_min(1e-36).sqrt().sqrt()

    def to_state(self, x: Tensor) -> Tensor:
        return self.take_root(x) @ self.projection

    def to_density(self, state: Tensor) -> Tensor:
        return invert_root(state @ self.interpolation) / self.strengths

    def predict_attenuation(self, state: Tensor) -> Tensor:
        return invert_root(state) @ self.operator

    def build_smoothers(self, widths: tuple[float, ...]) -> Tensor:
        """Return [knot, width x smoothed knot]: local linear regressions, with widths in knots."""
        smoothers = []
        for width in widths:
            indices = torch.arange(self.knot_count)
            offsets = (indices[:, None] - indices) / width
            weights = _compute_gaussian(offsets)
            first_moment = (weights * offsets).sum(dim=0)
            second_moment = (weights * offsets**2).sum(dim=0)
            weights = weights * (second_moment - first_moment * offsets)
            smoothers.append(weights / weights.sum(dim=0))
        return torch.cat(smoothers, dim=1)

    def build_windows(self, widths: tuple[float, ...]) -> Tensor:
        """Return [frequency, width x knot]: Gaussians in log frequency around each resonance."""
        offsets = self.log_frequencies[:, None] - self.log_resonances
        return torch.cat([_compute_gaussian(offsets / width) for width in widths], dim=1)


def invert_root(state: Tensor) -> Tensor:
    return state.where(state > 1e-5, 0).square().square()


def _compute_gaussian(offsets: Tensor) -> Tensor:
    return (-offsets.square() / 2).exp().where(offsets.abs() < 5, 0)


def _compute_cubic_weights(positions: Array, knot_count: int) -> Array:
    """Return [knot, position]: Keys's cubic interpolation, extrapolated linearly at the ends."""
    d = np.abs(positions - np.arange(-1, knot_count + 1)[:, None])
    weights = np.where(d < 1, (1.5 * d - 2.5) * d**2 + 1, -0.5 * (d - 1) * (d - 2) ** 2 * (d < 2))
    weights[[1, -2]] += 2 * weights[[0, -1]]
    weights[[2, -3]] -= weights[[0, -1]]
    return weights[1:-1]
