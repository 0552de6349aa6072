"""The `monte-carlo` method of `inclusion`. SciPy's splines are imported on first use."""

from functools import lru_cache
from typing import TYPE_CHECKING

from insonify_sims.problem import Array, Estimate, GaussianNoise
from insonify_sims.problems.inclusion.forward import get_solver
from insonify_sims.problems.inclusion.settings import Settings

if TYPE_CHECKING:
    from insonify_sims.problems.inclusion.reference_posterior import ReferencePosterior


def compute_reference_posterior(settings: Settings, y: Array, noise: GaussianNoise) -> Estimate:
    """Return the posterior mean and std of the modulus at each pixel."""
    return _get_reference_posterior(settings)(y, noise)


@lru_cache(maxsize=1)
def _get_reference_posterior(settings: Settings) -> ReferencePosterior:
    from insonify_sims.problems.inclusion.reference_posterior import ReferencePosterior

    return ReferencePosterior(settings, get_solver(settings).compute_displacement)
