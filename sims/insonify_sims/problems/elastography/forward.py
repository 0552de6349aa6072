"""The forward model of `elastography`."""

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from insonify_sims.finite_elements import start_dolfinx
from insonify_sims.problem import Array, Params
from insonify_sims.problems.elastography.settings import Settings, get_bounds, validate_specimen

if TYPE_CHECKING:
    from insonify_sims.problems.elastography.solver import Solver


def simulate_measurement(settings: Settings, params: Params) -> Array:
    """Return the displacement in mm: [rows, columns], or [2, rows, columns] for both components."""
    uniform_response, tilt_response = _compute_unit_responses(
        settings, params["x"], params["top_slip"], params["bottom_slip"]
    )
    u = uniform_response + params["tilt"] * tilt_response
    u[-1] += params["offset"]
    displacement = params["compression"] * settings.height * u
    return displacement if settings.components == "both" else displacement[0]


def predict_measurement(settings: Settings, x: Array, y: Array) -> Array:
    """Return the displacement for `x`, with the load, offsets and slips fitted to `y`."""
    from scipy.optimize import least_squares

    measured_mask = ~np.isnan(y.ravel())
    offset_columns = np.repeat(np.eye(y.size // x.size), x.size, axis=0)
    load_count = 2 if settings.tilt else 1

    def fit_linear_terms(slips: Array) -> Array:
        responses = _compute_unit_responses(settings, x, *slips).reshape(2, -1)[:load_count]
        design_matrix = np.column_stack([*responses, offset_columns])
        coefficients = np.linalg.lstsq(design_matrix[measured_mask], y.ravel()[measured_mask])[0]
        return design_matrix @ coefficients

    def compute_residual(slips: Array) -> Array:
        return (fit_linear_terms(slips) - y.ravel())[measured_mask] / np.nanstd(y)

    low, high = get_bounds(settings.slip)
    slips = np.full(2, (low + high) / 2)
    if low < high:
        slips = least_squares(
            compute_residual, slips, bounds=(low, high), diff_step=1e-3, ftol=1e-3, max_nfev=8
        ).x
    return fit_linear_terms(slips).reshape(y.shape)


def _compute_unit_responses(
    settings: Settings, x: Array, top_slip: float, bottom_slip: float
) -> Array:
    """Return displacements [uniform or tilt load, measured component, row, column]."""
    validate_specimen(x, top_slip, bottom_slip)
    modulus = 10.0 ** np.asarray(x, float)
    responses = _get_solver(settings).compute_displacement(modulus, top_slip, bottom_slip)
    return responses if settings.components == "both" else responses[:, 1:]


@lru_cache(maxsize=2)
def _get_solver(settings: Settings) -> Solver:
    start_dolfinx()
    from insonify_sims.problems.elastography.solver import Solver

    return Solver(settings)
