"""The `backprojection` method of `scattering`."""

from insonify_sims.baselines.backprojection import compute_backprojection
from insonify_sims.problem import Array, Estimate, Noise
from insonify_sims.problems.scattering.settings import Settings


def invert_by_backprojection(settings: Settings, y: Array, noise: Noise | None) -> Estimate:
    """Return the delay-and-sum image of `y`, which does not depend on `noise`."""
    return Estimate(compute_backprojection(settings.sensor_array, settings.x_quantity, y))
