"""The forward model of `spheroid`.

The grids are square and centered on the origin. For increasing horizontal `coordinates` of the
columns, the vertical coordinates of the rows are therefore `-coordinates`.
"""

from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from insonify_sims.finite_elements import start_dolfinx
from insonify_sims.problem import Array, Params, Quantity
from insonify_sims.problems.spheroid.prior import Spheroid
from insonify_sims.problems.spheroid.settings import Settings

if TYPE_CHECKING:
    from insonify_sims.problems.spheroid.solver import Solver


def simulate_pair(settings: Settings, coordinates: Array, params: Params) -> tuple[Array, Array]:
    """Return log10 of the relative modulus, and the unwrapped phase, on the grid `coordinates`."""
    spheroid = Spheroid.from_params(params, settings)
    solver = _get_solver(settings)
    log_modulus = spheroid.compute_log_modulus(solver.sample_points, -solver.sample_points)
    unit_displacement = solver.compute_displacement(log_modulus, coordinates, -coordinates)
    unit_phase = settings.radians_per_um * unit_displacement
    x = spheroid.compute_log_modulus(coordinates, -coordinates)
    return x, spheroid.compression * unit_phase


def predict_measurement(settings: Settings, x: Array, y: Array) -> Array:
    """Return the unwrapped phase for `x`, with the compression, offset and tilt fitted to `y`."""
    from insonify_sims.baselines.phase_unwrapping import unwrap_phase

    solver = _get_solver(settings)
    coordinates = compute_pixel_coordinates(settings.x_quantity)
    pixel_edges = coordinates[:-1] + settings.pixel_size / 2
    nearest_pixels = np.searchsorted(pixel_edges, solver.sample_points)
    log_modulus = x[np.ix_(nearest_pixels, nearest_pixels)].astype(float)
    unit_displacement = solver.compute_displacement(log_modulus, coordinates, -coordinates)
    design_matrix = np.stack([unit_displacement, np.ones(y.shape), np.indices(y.shape)[1]], axis=-1)
    measured_mask = ~np.isnan(y)
    coefficients = np.linalg.lstsq(design_matrix[measured_mask], unwrap_phase(y)[measured_mask])[0]
    return design_matrix @ coefficients


def compute_pixel_coordinates(image: Quantity) -> Array:
    """Return the horizontal coordinates of the pixel centers [column], in um."""
    return replace(image, shape=(1, image.shape[1])).pixel_centres()[0, 0]


@lru_cache(maxsize=2)
def _get_solver(settings: Settings) -> Solver:
    start_dolfinx()
    from insonify_sims.problems.spheroid.solver import Solver

    return Solver(settings)
