"""The forward model of `inclusion`. `pixel_centers` is [x or y, row, column], in cm."""

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from insonify_sims.finite_elements import communicator
from insonify_sims.problem import Array, Params
from insonify_sims.problems.inclusion.prior import parse_center
from insonify_sims.problems.inclusion.settings import Settings

if TYPE_CHECKING:
    from insonify_sims.problems.inclusion.solver import Solver


def simulate_pair(settings: Settings, pixel_centers: Array, params: Params) -> tuple[Array, Array]:
    """Return the shear modulus x in kPa and the vertical displacement y in cm."""
    center = parse_center(params, settings)
    squared_distances = (pixel_centers[0] - center[0]) ** 2 + (pixel_centers[1] - center[1]) ** 2
    disc_mask = squared_distances <= settings.radius**2
    modulus = np.where(disc_mask, settings.inclusion_modulus, settings.background_modulus)
    return modulus, get_solver(settings).compute_displacement(center)


def predict_measurement(settings: Settings, pixel_centers: Array, x: Array, y: Array) -> Array:
    """Return the displacement for a disc at the centroid of the inclusion's pixels in `x`.

    If `x` has no such pixel, the disc is at the center of the specimen. `y` is not used.
    """
    mask = np.isclose(x, settings.inclusion_modulus)
    if not mask.any():
        mask = ~mask
    center = pixel_centers[:, mask].mean(axis=1).clip(*settings.center_bounds)
    return get_solver(settings).compute_displacement(center)


@lru_cache(maxsize=2)
def get_solver(settings: Settings) -> Solver:
    comm = communicator()
    from insonify_sims.problems.inclusion.solver import CholmodSolver, MumpsSolver

    if comm.size == 1 and settings.refinement == 1:
        return CholmodSolver(settings, comm)
    return MumpsSolver(settings, comm)
