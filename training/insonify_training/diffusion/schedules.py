"""Noise levels and step sizes. Equation numbers are those of Ramaswamy's thesis."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from insonify_sims.problem import require
from insonify_training.data.noise import map_to_log_uniform
from insonify_training.nn.score_network import NetworkTraits
from insonify_training.settings import Sampler, SamplerSettings, TrainingSettings

MAX_LEVEL_RATIO = 100
THESIS_LANGEVIN_STEPS = 5
ODE_STEPS_PER_E_FOLD = 2
ALD_LEVELS_PER_E_FOLD = 10
ALD_STEP_SIZE = 0.1


@dataclass(frozen=True)
class NoiseSchedule:
    """The noise levels of training: a continuous range, or `count` geometric levels."""

    sigma_max: float
    sigma_min: float
    count: int | None
    skew: float = 1.0

    def compute_sigmas(self, uniform: Tensor) -> Tensor:
        """Map uniform values in [0, 1) to levels."""
        uniform = uniform**self.skew
        if self.count:
            uniform = (uniform * self.count).floor().clamp_max(self.count - 1) / (self.count - 1)
        return map_to_log_uniform(uniform, self.sigma_min, self.sigma_max)


def build_noise_schedule(
    settings: TrainingSettings, traits: NetworkTraits, states: Tensor
) -> NoiseSchedule:
    sigma_min = settings.sigma_min or traits.sigma_min
    sigma_max = settings.sigma_max or traits.sigma_max or compute_max_distance(states)
    require(
        sigma_max > sigma_min,
        f"sigma_min ({sigma_min:g}) must be under sigma_max ({sigma_max:.3g}), which by default is "
        "the largest distance between two training fields.",
    )
    count = settings.levels
    if count is None and settings.network == "ncsnv2":
        count = compute_level_count(sigma_max, sigma_min, states[0].numel())
    return NoiseSchedule(sigma_max, sigma_min, count, settings.sigma_skew)


def build_sampler_settings(
    settings: TrainingSettings,
    schedule: NoiseSchedule,
    initial_error: float,
    ode_steps: int | None = None,
) -> SamplerSettings:
    """`initial_error` is the RMS distance from the state where sampling starts to the truth.

    `ode_steps` is that of the network's traits.
    """
    sigma_max, sigma_min = schedule.sigma_max, schedule.sigma_min
    sampler: Sampler
    if schedule.count:
        sampler = "ald"
        ald_levels = schedule.count
        ald_steps = THESIS_LANGEVIN_STEPS
        step_size = compute_langevin_step_size(sigma_max, sigma_min, ald_levels, ald_steps)
    else:
        sampler = "ode"
        if ode_steps is None:
            # Noise well above the initial error masks it, so higher levels would add only cost.
            sigma_max = min(sigma_max, max(3 * initial_error, 10 * sigma_min))
        ald_levels = 1 + math.ceil(ALD_LEVELS_PER_E_FOLD * math.log(sigma_max / sigma_min))
        ald_steps = 1
        step_size = ALD_STEP_SIZE
    return SamplerSettings(
        sampler=sampler if settings.method == "score" else "ensemble",
        ode_sigma_max=sigma_max,
        ode_sigma_min=sigma_min,
        ode_steps=ode_steps
        or 1 + math.ceil(ODE_STEPS_PER_E_FOLD * math.log(sigma_max / sigma_min)),
        ald_sigma_max=sigma_max,
        ald_sigma_min=sigma_min,
        ald_levels=ald_levels,
        ald_steps=ald_steps,
        ald_step_size=settings.ald_step_size or step_size,
        ald_rescale=not schedule.count,
    )


def compute_max_distance(x: Tensor) -> float:
    """Return the largest distance between two examples, which is the default sigma_max."""
    points = x.flatten(1)
    return float(torch.cdist(points, points).max())


def compute_level_count(sigma_max: float, sigma_min: float, dimension: int) -> int:
    """Return the number of geometric levels at which neighbors overlap by one half (Eq. 4.32):

    Phi(sqrt(2 N) (beta - 1) + 3 beta) - Phi(sqrt(2 N) (beta - 1) - 3 beta) = 0.5
    """
    from scipy.optimize import brentq
    from scipy.special import ndtr

    def compute_excess_overlap(beta: float) -> float:
        shift = math.sqrt(2 * dimension) * (beta - 1)
        return float(ndtr(shift + 3 * beta) - ndtr(shift - 3 * beta) - 0.5)

    # In up to four dimensions, neighbors overlap by more than one half at any ratio.
    has_root = compute_excess_overlap(MAX_LEVEL_RATIO) < 0
    beta = brentq(compute_excess_overlap, 1, MAX_LEVEL_RATIO) if has_root else MAX_LEVEL_RATIO
    return max(2, 1 + round(math.log(sigma_max / sigma_min) / math.log(beta)))


def compute_langevin_step_size(
    sigma_max: float, sigma_min: float, level_count: int, step_count: int
) -> float:
    """Return the r = eps / sigma_min^2 that best matches the variance to each level (Eq. 4.33):

    (1 - r)^(2 T) (beta^2 - v) + v = 1, where v = 2 r / (1 - (1 - r)^2)
    """
    beta = (sigma_max / sigma_min) ** (1 / (level_count - 1))
    r = np.geomspace(1e-4, 0.99, 10_000)
    stationary_variance = 2 * r / (1 - (1 - r) ** 2)
    variance = (1 - r) ** (2 * step_count) * (beta**2 - stationary_variance) + stationary_variance
    return float(r[np.abs(variance - 1).argmin()])
