"""The forward model of `scattering`."""

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from insonify_sims.finite_elements import start_dolfinx
from insonify_sims.problem import Array, Params
from insonify_sims.problems.scattering.prior import parse_ellipses
from insonify_sims.problems.scattering.settings import Settings

if TYPE_CHECKING:
    from insonify_sims.problems.scattering.solver import Solver


def simulate_pair(
    settings: Settings, pixel_centers: Array, params: Params, refinement_factor: float = 1.0
) -> tuple[Array, Array]:
    """Return the scatterers' mask x at `pixel_centers` (x + i y), and the scattered pressure y."""
    ellipses = parse_ellipses(params, settings, settings.sensor_array.complex_positions)
    refinement = settings.refinement * refinement_factor
    pressure = _get_solver(settings).compute_scattered_pressure(ellipses, refinement)
    radii = [ellipse.compute_normalized_radius(pixel_centers) for ellipse in ellipses]
    return np.min(radii, axis=0) <= 1, pressure.reshape(settings.y_shape)


@lru_cache(maxsize=2)
def _get_solver(settings: Settings) -> Solver:
    start_dolfinx()
    from insonify_sims.problems.scattering.solver import Solver

    return Solver(settings)
