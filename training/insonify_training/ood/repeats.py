"""Whether repeated measurements agree within the declared noise."""

import math

import torch
from torch import Tensor

from insonify_training.data.noise import flatten_to_real
from insonify_training.data.repeats import (
    compute_deviations,
    estimate_degrees_of_freedom,
    get_gaussian_noise,
    simulate_noise_reference,
)
from insonify_training.ood.base import OODDetector

SIGNIFICANCE = 1e-4
MAX_VARIANCE_RATIO = 1.5
"""Real noise is never exactly as declared, so only an excess over this factor is tested."""
MIN_VARIANCE_RATIO = 1 / 16
DRAWS_PER_DIRECTION = 16


def explain_disagreement(repeats: Tensor, detector: OODDetector) -> str:
    """Say why `repeats` [repeat, *y.shape] are not of one specimen, or return an empty string.

    Their deviations are compared with simulated noise: over all values, and along the directions
    in which specimens differ. The latter find other specimens at any noise level.
    """
    description = detector.description
    noise = get_gaussian_noise(description)
    reference = simulate_noise_reference(noise, description.y)
    deviations = compute_deviations(repeats, description)
    is_measured = deviations[0].isfinite()
    deviations = deviations[:, is_measured]
    draws = reference.draws[:, is_measured]
    direction_count = min(len(detector.examples), len(draws) // DRAWS_PER_DIRECTION)
    examples = torch.stack([*map(detector.get_example, range(direction_count))])
    differences = flatten_to_real(examples - repeats.mean(dim=0)) / reference.std
    directions = differences[:, is_measured].T
    # Whitened, or one strong direction of correlated noise would hide the others.
    whitening = torch.linalg.pinv(torch.linalg.qr(draws @ directions).R)
    projections = (deviations @ directions @ whitening, draws @ directions @ whitening)

    low, high = noise.std_range
    scatter = math.sqrt(deviations.square().mean())
    level = min(max(scatter, low), high)
    count = len(repeats)
    for actual, simulated in ((deviations, draws), projections):
        powers = simulated.square().sum(dim=1)
        ratios = (actual / level).square().sum(dim=1) / powers.mean()
        freedom = estimate_degrees_of_freedom(powers)
        pooled_freedom = (count - 1) * freedom
        p_value = min(
            _compute_tail(ratios.mean() / MAX_VARIANCE_RATIO, pooled_freedom),
            _compute_tail(ratios.max() / MAX_VARIANCE_RATIO, freedom) * count,
        )
        if p_value < SIGNIFICANCE:
            subject = f"repeat {int(ratios.argmax()) + 1} differs" if count > 2 else "they differ"
            return (
                f"{subject} by {ratios.max().sqrt():.2g} times the noise, so the specimen or the "
                "set-up has changed"
            )
        lower_tail = 1 - _compute_tail(ratios.mean() / MIN_VARIANCE_RATIO, pooled_freedom)
        if lower_tail < SIGNIFICANCE:
            return (
                f"they differ by only {ratios.mean().sqrt():.2g} times the noise, so they are "
                "copies or share their noise"
            )
    return ""


def _compute_tail(ratio: Tensor, degrees_of_freedom: float) -> float:
    """Return the probability that a chi-squared variable exceeds `ratio` times its mean."""
    shape = ratio.new_tensor(degrees_of_freedom / 2)
    return float(torch.special.gammaincc(shape, shape * ratio))
