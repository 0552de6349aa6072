"""The parameters and the forward model of `elastography` with `loading=probe`.

Displacements are relative to the probe, as in the frames that it records.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import chain, product
from typing import TYPE_CHECKING

import numpy as np

from insonify_sims.finite_elements import start_dolfinx
from insonify_sims.problem import Array, Params, require, sample_log_uniform
from insonify_sims.problems.elastography.probe_grid import ProbeGrid
from insonify_sims.problems.elastography.settings import Settings, get_bounds, validate_specimen

if TYPE_CHECKING:
    from insonify_sims.problems.elastography.probe_solver import LoadSolver, ProbeSolver

MAX_CONFINEMENT = 3.0
"""In Young's moduli. At 0, the sheet is in plane stress."""
MAX_ROUNDING = 0.3
MAX_SCREENING = 12.0
"""The image's width over the inclusions' reach across its plane. Long cylinders have 0."""
LATERAL_FRACTIONS = (0.2, 1.0)
"""Of the volume that a bulge displaces. It is 0.5 in a free cylinder, and 1 in plane strain."""
GEOMETRY_NAMES = ("probe_width", "probe_thickness", "body_depth", "wall_distance", "coupling")
"""Each is a setting with a range, and a parameter with a value."""
SLIP_NAMES = ("top_slip", "bottom_slip")
OUTSIDE_DISTANCE = 0.4
"""Of a disc's center from the image, at most, relative to the image's size."""
EDGE_RADIUS = 0.02
"""Relative to the image's width."""
FITTED_CONFINEMENTS = (1.5, 0.3, 2.7)
FITTED_SCREENINGS = (6.0, 2.0, 10.0)
MAX_FIT_ITERATIONS = 10


def draw_params(
    settings: Settings, draw_x: Callable[[np.random.Generator], Array], rng: np.random.Generator
) -> Params:
    """Draw x with `draw_x`, and then the load, the probe and the body."""
    params = {
        "x": draw_x(rng),
        "compression": sample_log_uniform(rng, *get_bounds(settings.compression)),
        "tilt": rng.triangular(-1, 0, 1) * settings.tilt,
        "slide": rng.triangular(-1, 0, 1) * settings.slide,
        **{name: rng.uniform(*get_bounds(settings.slip)) for name in SLIP_NAMES},
        "bulge": float(np.interp(rng.random() ** 2, (0, 1), get_bounds(settings.bulge))),
        "eccentricity": rng.triangular(-1, 0, 1),
        "rounding": rng.uniform(0, MAX_ROUNDING),
        "lateral_fraction": rng.uniform(*LATERAL_FRACTIONS),
        "confinement": rng.uniform(0, MAX_CONFINEMENT),
        "screening": rng.uniform(0, MAX_SCREENING),
        "outside": [
            _draw_outside_disc(settings, rng)
            for _ in range(rng.integers(settings.inclusions[1] + 1))
        ],
    }
    for name in GEOMETRY_NAMES:
        low, high = get_bounds(getattr(settings, name))
        params[name] = sample_log_uniform(rng, low, high) if low > 0 else rng.uniform(low, high)
    return params


def simulate_measurement(settings: Settings, params: Params) -> Array:
    """Return the displacement in mm: [rows, columns], or [2, rows, columns] for both components."""
    validate_specimen(params["x"], params["top_slip"], params["bottom_slip"])
    settings.validate_ranges({name: params[name] for name in (*GEOMETRY_NAMES, "bulge")})
    for name in ("confinement", "screening"):
        require(params[name] >= 0, f"{name} must not be negative, got {params[name]}.")
    confined = 1 - params["bulge"]
    weights = [
        confined,
        params["bulge"],
        confined * params["rounding"],
        params["tilt"],
        params["slide"],
    ]
    load = np.tensordot([weights], _compute_unit_loads(settings, params), 1)
    [response] = _convert_to_y(settings, _build_load_solver(settings, params)(load))
    return params["compression"] * settings.height * response


def predict_measurement(settings: Settings, x: Array, y: Array) -> Array:
    """Return the displacement for `x`, with the load, the probe and the body fitted to `y`."""
    from scipy.optimize import least_squares

    validate_specimen(x, 0, 0)
    is_measured = ~np.isnan(y.ravel())
    offset_columns = np.repeat(np.eye(y.size // x.size), x.size, axis=0)
    ranges = {name: get_bounds(getattr(settings, name)) for name in GEOMETRY_NAMES}
    ranges |= dict.fromkeys(SLIP_NAMES, get_bounds(settings.slip)) | {"eccentricity": (-1, 1)}
    low, high = np.transpose([*ranges.values()])

    def fit_loads(fractions: Array, solve_loads: LoadSolver) -> Array:
        params = dict(zip(ranges, low + fractions * (high - low), strict=True))
        loads = _compute_unit_loads(
            settings, params | {"lateral_fraction": np.mean(LATERAL_FRACTIONS)}
        )
        responses = _convert_to_y(settings, solve_loads(loads))
        design_matrix = np.column_stack([*responses.reshape(len(responses), -1), offset_columns])
        return (
            design_matrix @ np.linalg.lstsq(design_matrix[is_measured], y.ravel()[is_measured])[0]
        )

    def compute_residual(fractions: Array, solve_loads: LoadSolver) -> Array:
        return (fit_loads(fractions, solve_loads) - y.ravel())[is_measured] / np.nanstd(y)

    specimen = {"x": x, "outside": (), "top_slip": np.mean(settings.slip)}
    # One at a time, as each holds a factorization.
    solvers = (
        _build_load_solver(
            settings, specimen | {"confinement": confinement, "screening": screening}
        )
        for confinement, screening in product(FITTED_CONFINEMENTS, FITTED_SCREENINGS)
    )
    first_solver = next(solvers)
    fractions = least_squares(
        compute_residual,
        np.full(len(ranges), 0.4),
        bounds=(0, 1),
        diff_step=1e-2,
        ftol=1e-2,
        max_nfev=MAX_FIT_ITERATIONS,
        args=(first_solver,),
    ).x
    predictions = (fit_loads(fractions, solver) for solver in chain([first_solver], solvers))
    return min(predictions, key=lambda values: np.nansum((values - y.ravel()) ** 2)).reshape(
        y.shape
    )


def _draw_outside_disc(settings: Settings, rng: np.random.Generator) -> list[float]:
    """Draw [x, depth, radius, contrast] of a disc beside or below the image."""
    radius = min(settings.width, settings.height) * rng.uniform(*get_bounds(settings.radius))
    distance, position = rng.uniform(0, OUTSIDE_DISTANCE), rng.random()
    side = rng.integers(-1, 2)
    center = (side * (0.5 + distance), position) if side else (position - 0.5, 1 + distance)
    contrast = sample_log_uniform(rng, *get_bounds(settings.contrast))
    return [*np.multiply(center, (settings.width, settings.height)).tolist(), radius, contrast]


def _build_load_solver(settings: Settings, params: Params) -> LoadSolver:
    solver = _get_solver(settings)
    moduli = solver.grid.extend_modulus(np.asarray(params["x"], float), params["outside"])
    screening = params["screening"] / settings.width
    return solver.factorize(*moduli, params["confinement"], screening, params["top_slip"])


def _compute_unit_loads(settings: Settings, params: Params) -> Array:
    """Return a homogeneous body's displacement [load, rightward or upward, *nodes] for five loads.

    A confined and a bulging compression each shorten the image by 1 on average. The third load
    rounds the contact's ends. A tilt lowers the probe by 1 at the image's right edge, and a slide
    moves it to the right by 1.
    """
    from insonify_sims.problems.elastography import punch

    grid = _get_solver(settings).grid
    body = punch.Body(
        contact_width=params["probe_width"] * settings.width,
        contact_thickness=params["probe_thickness"] * settings.width,
        edge_radius=EDGE_RADIUS * settings.width,
        depth=params["body_depth"] * settings.height,
        wall_distance=params["wall_distance"] * settings.width,
        top_slip=params["top_slip"],
        bottom_slip=params["bottom_slip"],
    )
    z = grid.z - params["coupling"] * settings.height
    x = grid.x - params["eccentricity"] * (body.contact_width - settings.width) / 2
    confined, tilted, rounded, slid = punch.compute_confined_displacement(body, x, z)
    bulging = punch.compute_squeeze_displacement(body, grid.x, z, params["lateral_fraction"])
    confined[1] -= 1
    bulging[1] -= 1
    tilted -= np.meshgrid(-z.clip(0), x, indexing="ij")
    slid /= slid[0, 0, grid.contact_mask].mean()
    slid[0] -= 1
    loads = np.array([confined, bulging, rounded, tilted / (settings.width / 2), slid])
    loads[:, 1] *= -1
    upward = grid.crop_nodes(loads[[0, 1, 0], 1])
    loads[:3] /= (upward[:, -1] - upward[:, 0]).mean(axis=1).reshape(-1, 1, 1, 1)
    return loads


def _convert_to_y(settings: Settings, displacements: Array) -> Array:
    """Convert [load, rightward or upward, *nodes] to [load, *y.shape]."""
    from insonify_sims.fem.banded import interpolate_to_pixels

    nodal_values = _get_solver(settings).grid.crop_nodes(displacements)
    measured = nodal_values if settings.components == "both" else nodal_values[:, 1]
    return interpolate_to_pixels(measured, settings.refinement)


@lru_cache(maxsize=2)
def _get_solver(settings: Settings) -> ProbeSolver:
    start_dolfinx()
    from insonify_sims.problems.elastography.probe_solver import ProbeSolver

    return ProbeSolver(ProbeGrid(settings))
