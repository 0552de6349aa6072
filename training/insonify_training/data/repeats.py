"""Repeated measurements of one specimen under declared Gaussian noise.

Their mean, their number and their scatter are sufficient for x and the noise level, so a network
gets the mean as y, and the other two as covariates.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from insonify_sims.problem import Description, GaussianNoise, Quantity
from insonify_training.data.noise import add_gaussian_noise, flatten_to_real, map_to_log_uniform
from insonify_training.seeding import create_generator

REPEATED_FRACTION = 1 / 3
"""The fraction of training examples that are a mean of several repeats."""
REFERENCE_DRAW_RANGE = (16, 1024)
REFERENCE_FLOATS = 2**22


class NoiseReference(NamedTuple):
    """Simulated noise of unit level, as rows of real numbers."""

    std: Tensor
    """Of each value."""
    draws: Tensor
    """[draw, value], divided by `std`."""
    degrees_of_freedom: float
    """Of the mean square of one draw. Correlations reduce it."""


def draw_repeats(
    y_clean: Tensor, description: Description, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return the mean of a random number of repeats of each example, and its covariates."""
    noise = get_gaussian_noise(description)
    shape, device = (len(y_clean),), y_clean.device
    level_uniform, count_uniform = torch.rand(2, *shape, generator=generator, device=device)
    stds = map_to_log_uniform(level_uniform, *noise.std_range)
    max_repeats = description.covariates.max_repeats
    counts = map_to_log_uniform(count_uniform / REPEATED_FRACTION, 2, max_repeats + 1).floor()
    counts = counts.where(count_uniform < REPEATED_FRACTION, 1)
    y = add_gaussian_noise(y_clean, noise, stds * counts.rsqrt(), generator)
    if not description.covariates.has_scatter:
        return y, encode_repeats(description, counts, stds)
    # The cube root of a chi-squared variable is nearly normal (Wilson and Hilferty).
    reference = simulate_noise_reference(noise, description.y)
    variance = 2 / (9 * reference.degrees_of_freedom * (counts - 1).clamp_min(1))
    normal = torch.randn(shape, generator=generator, device=device)
    scatter = stds * (1 - variance + variance.sqrt() * normal).clamp_min(0) ** 1.5
    return y, encode_repeats(description, counts, scatter)


def encode_repeats(description: Description, counts: Tensor, scatter: Tensor) -> Tensor:
    """Return the covariates [example, entry] of repeats whose std is `scatter`, in y's unit."""
    entries = [counts.log() / 2]
    if description.covariates.has_scatter:
        low, high = get_gaussian_noise(description).std_range
        half_range = math.log(high / low) / 2
        level = (scatter / math.sqrt(low * high)).log().clamp(-half_range - 1, half_range + 1)
        is_repeated = counts > 1
        entries += [is_repeated.float(), is_repeated * level / max(1, half_range)]
    return torch.stack(entries, dim=1)


def decode_repeat_counts(covariates: Tensor, description: Description) -> Tensor:
    return (2 * covariates[:, description.covariates.nuisance_size]).exp()


def encode_measured_repeats(repeats: Tensor | None, description: Description) -> Tensor:
    """Return the covariates [1, entry] of `repeats` [repeat, *y.shape], or of no repeats."""
    layout = description.covariates
    if repeats is None or len(repeats) == 1:
        return torch.zeros(1, layout.size - layout.nuisance_size)
    scatter = compute_deviations(repeats, description).square().nanmean().sqrt()
    return encode_repeats(description, torch.tensor([float(len(repeats))]), scatter[None]).float()


def compute_deviations(repeats: Tensor, description: Description) -> Tensor:
    """Return [repeat, real value]: each repeat's deviation from the mean, scaled to the law of the
    reference's draws times the noise's std. It is NaN where any repeat is missing."""
    reference = simulate_noise_reference(get_gaussian_noise(description), description.y)
    values = flatten_to_real(repeats).double()
    deviations = (values - values.mean(dim=0)) / math.sqrt(1 - 1 / len(repeats))
    return deviations / reference.std


def estimate_degrees_of_freedom(powers: Tensor) -> float:
    """Return those of the scaled chi-squared law with the mean and variance of `powers`."""
    return float(2 * powers.mean().square() / powers.var())


@lru_cache(maxsize=4)
def simulate_noise_reference(noise: GaussianNoise, y: Quantity) -> NoiseReference:
    min_count, max_count = REFERENCE_DRAW_RANGE
    count = min(max_count, max(min_count, REFERENCE_FLOATS // y.float_count))
    zeros = torch.zeros(2 * count, *y.shape, dtype=getattr(torch, y.network_dtype.name))
    rows = add_gaussian_noise(zeros, noise, torch.ones(2 * count), create_generator("cpu", 0))
    first_half, second_half = flatten_to_real(rows).double().chunk(2)
    std = first_half.square().mean(dim=0).sqrt()
    # A value with no noise has no deviation to compare.
    std = std.where(std > 0, torch.nan)
    std *= (second_half / std).square().nanmean().sqrt()
    draws = second_half / std
    return NoiseReference(std, draws, estimate_degrees_of_freedom(draws.square().nanmean(dim=1)))


def get_gaussian_noise(description: Description) -> GaussianNoise:
    assert isinstance(description.noise, GaussianNoise)
    return description.noise
