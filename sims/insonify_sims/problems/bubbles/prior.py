"""Priors over bubble size distributions. Each draws a list of components."""

from collections.abc import Callable
from functools import partial

import numpy as np

from insonify_sims.problem import BubbleCloud, Params, sample_log_uniform
from insonify_sims.problems.bubbles.settings import Settings
from insonify_sims.problems.bubbles.size_distributions import Component

COMPONENT_COUNT_PROBABILITIES = {1: 0.5, 2: 0.3, 3: 0.2}
POWER_LAW_PROBABILITY = 0.35
MIN_RELATIVE_WIDTH = 0.01
"""Lower bound on a peak's std over its radius: about half the width of a resonance."""
PAPER_RADIUS_RANGE = (580.0, 15_000.0)


def draw_params(settings: Settings, rng: np.random.Generator) -> Params:
    """Draw components from `settings.prior`, and divide a total void fraction among them."""
    components = PRIORS[settings.prior](settings.cloud, rng)
    weights = np.array([sample_log_uniform(rng, 0.05, 1) for _ in components])
    void_fractions = (
        sample_log_uniform(rng, *settings.void_fraction_range) * weights / weights.sum()
    )
    for component, void_fraction in zip(components, void_fractions.tolist(), strict=True):
        component["void_fraction"] = void_fraction
    return {"components": components}


def _draw_mixture(cloud: BubbleCloud, rng: np.random.Generator) -> list[Component]:
    """Draw peaks, and at most one power law."""
    component_count = rng.choice(
        list(COMPONENT_COUNT_PROBABILITIES), p=list(COMPONENT_COUNT_PROBABILITIES.values())
    )
    power_laws = _draw_power_law(cloud, rng) if rng.random() < POWER_LAW_PROBABILITY else []
    return power_laws + [_draw_peak(cloud, rng) for _ in range(component_count - len(power_laws))]


def _draw_peak(cloud: BubbleCloud, rng: np.random.Generator) -> Component:
    radius = sample_log_uniform(rng, *cloud.radius_range)
    min_width = min(max(MIN_RELATIVE_WIDTH, cloud.radius_step / radius), 0.5)
    if rng.random() < 0.5:
        return {
            "shape": "lognormal",
            "median": radius,
            "spread": sample_log_uniform(rng, min_width, 0.8),
        }
    std = radius * sample_log_uniform(rng, min_width, 1.5)
    return {"shape": "gaussian", "mean": radius, "deviation": std}


def _draw_power_law(cloud: BubbleCloud, rng: np.random.Generator) -> list[Component]:
    component: Component = {"shape": "power-law", "exponent": rng.uniform(1, 6)}
    if rng.random() >= 0.5:
        component["knee"] = sample_log_uniform(rng, *cloud.radius_range)
        component["steepening"] = rng.uniform(0, 4)
    return [component]


def _draw_rough_window(cloud: BubbleCloud, rng: np.random.Generator) -> list[Component]:
    """Draw from the paper's prior: all 1,500 radii, or with probability 0.5 a run of 100 to 750."""
    count = cloud.radius_count
    width = count if rng.random() < 0.5 else rng.integers(count // 15, count // 2 + 1)
    first_index = rng.integers(count - width + 1)
    start, end = cloud.radii[[first_index, first_index + width - 1]].tolist()
    return [{"shape": "rough", "start": start, "end": end, "seed": int(rng.integers(2**48))}]


def _draw_gaussian(
    std_range: tuple[float, float], cloud: BubbleCloud, rng: np.random.Generator
) -> list[Component]:
    """Draw one peak for `PAPER_RADIUS_RANGE`, and map it linearly to the cloud's radius range."""
    mean = float(np.interp(rng.uniform(2000, 10_000), PAPER_RADIUS_RANGE, cloud.radius_range))
    scale = float(np.ptp(cloud.radius_range) / np.ptp(PAPER_RADIUS_RANGE))
    return [{"shape": "gaussian", "mean": mean, "deviation": scale * rng.uniform(*std_range)}]


PRIORS: dict[str, Callable[[BubbleCloud, np.random.Generator], list[Component]]] = {
    "broad": _draw_mixture,
    "paper": _draw_rough_window,
    "gaussian": partial(_draw_gaussian, (500, 2500)),
    "narrow": partial(_draw_gaussian, (50, 200)),
    "power-law": _draw_power_law,
}
