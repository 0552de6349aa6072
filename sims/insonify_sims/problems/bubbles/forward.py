"""The forward model of `bubbles`."""

from insonify_sims.problem import Array, BubbleCloud, Params
from insonify_sims.problems.bubbles.size_distributions import compute_density
from insonify_sims.problems.bubbles.solver import compute_attenuation


def simulate_pair(cloud: BubbleCloud, params: Params) -> tuple[Array, Array]:
    """Return the number density x [radius] and the attenuation y [frequency]."""
    density = compute_density(params, cloud)
    return density, compute_attenuation(cloud, density)


def predict_measurement(cloud: BubbleCloud, x: Array, y: Array) -> Array:
    """Return the attenuation for `x`. There is no nuisance parameter to fit to `y`."""
    return compute_attenuation(cloud, x)
