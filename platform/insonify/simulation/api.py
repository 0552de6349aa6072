"""`simulate`: one forward solve, with noise."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from insonify.core.config import Settings, require_known
from insonify.core.paths import PathLike
from insonify.io.measurement_sources import Measurement, load_source
from insonify.io.parameter_files import read_params
from insonify.io.result_files import (
    ARRAY_SUFFIXES,
    get_quantity_metadata,
    prepare_output_path,
    write_results,
)
from insonify.modalities.registry import get_handler
from insonify.simulation.catalog import ProblemLike, adopt_description, resolve_problem
from insonify.simulation.noise import simulate_instrument
from insonify.simulation.solver_process import SolveRequest, SolverProcess, validate_ranks
from insonify_sims.io.api import ArraySpec
from insonify_sims.problem import (
    Array,
    Draw,
    Noise,
    Params,
    Problem,
    SolveError,
    Stream,
    extract_params,
    require,
    require_seed,
    sample_log_uniform,
)
from insonify_sims.problem.adaptation import infer_precision, with_double_precision
from insonify_training.storage.json_files import to_json_value

MAX_DRAW_ATTEMPTS = 64
REDRAW_INDEX_STRIDE = 2**32
"""Larger than any case's index, so that a redraw repeats no other case."""
SPREAD_DRAW_COUNT = 4


@dataclass(frozen=True)
class Case:
    """A ground truth and its simulated measurement."""

    params: Params
    """The draw's parameters, by name."""
    x: Array
    """The ground truth, in the shape and unit of the description's x."""
    y_clean: Array | None
    """The measurement without noise or model error. None for a row that is stored with noise."""
    y: Array
    """The noisy measurement, in the shape and unit of the description's y."""
    noise: float | None
    """The level of the declared noise in y. None if the problem has a noise function."""


def simulate(
    problem: ProblemLike,
    *,
    params: Params | PathLike | None = None,
    x: Measurement | None = None,
    seed: int = 0,
    ranks: int = 1,
    out: PathLike | None = None,
    settings: Settings = None,
) -> Case:
    """Run one forward solve and add noise.

    With neither `params` nor `x`, the solve is for a draw from the prior.

    Args:
        problem: A built-in problem's name, `FILE.py:NAME`, or a `Problem`.
        params: The parameters to solve for, as a mapping or the path of a JSON file. If the
            problem's draws contain x, omitted parameters are drawn from the prior.
        x: The unknown to solve for, as an array or a file, in the shape and unit of the
            description's x. Only for a problem whose solver accepts an arbitrary x.
        seed: Seeds the draw, the solver's own randomness, the noise level and the noise.
        ranks: The number of MPI ranks for the solve. More than 1 requires a parallel problem.
        out: An npz, MATLAB or HDF5 file to write the case to.
        settings: The problem's settings, by name. Not allowed with a built `Problem`.

    Returns:
        The parameters, x, the noise-free and noisy y, and the noise level.

    Raises:
        InputError: An argument or setting is invalid.
        SolveError: The solve failed, or returned values that are not finite.
    """
    problem = resolve_problem(problem, settings)
    description = problem.description
    output_path = None if out is None else prepare_output_path(out, x, suffixes=ARRAY_SUFFIXES)
    require_seed(seed)
    draw = None if params is None and x is None else _build_draw(problem, seed, params, x)
    validate_ranks(problem, ranks)
    core_count = len(os.sched_getaffinity(0))
    require(
        ranks <= core_count,
        f"ranks must be at most {core_count}, the number of cores; got {ranks}.",
    )
    precise_problem = adopt_description(problem, with_double_precision(description))
    solver = SolverProcess(precise_problem, ranks, math.inf) if ranks > 1 else None
    try:
        case = draw_case(precise_problem, description.noise, Stream.SIMULATE, seed, 0, draw, solver)
    finally:
        if solver:
            solver.stop()
    if precise_problem is not problem:
        case = _reduce_precision(case, problem, precise_problem, seed)
    if output_path:
        arrays = vars(case) | {"params": json.dumps(case.params, default=to_json_value)}
        labels = get_quantity_metadata(description.x, "x_") | get_quantity_metadata(
            description.y, "y_"
        )
        write_results(output_path, arrays | labels, description.x, {})
    return case


def _reduce_precision(case: Case, problem: Problem, precise_problem: Problem, seed: int) -> Case:
    """Return `case` in single precision, unless the prior's or the noise's spread needs double."""
    assert case.y_clean is not None
    description = problem.description
    x_rows = [case.x]
    y_rows = [case.y]
    for index in range(1, SPREAD_DRAW_COUNT):
        rng = Stream.SIMULATE.create_rng(seed, index)
        y_rows.append(precise_problem.apply_noise_function(case.y_clean, rng))
        if (x := problem.extract_x(problem.draw(rng))) is not None:
            x_rows.append(description.crop_margin(x))
    inferred = infer_precision(description, np.stack(x_rows), np.stack(y_rows))
    y_clean = case.y_clean.astype(inferred.y.dtype)
    noise = description.with_noise(case.noise).noise
    problem = adopt_description(problem, inferred)
    y = simulate_instrument(problem, inferred, y_clean, noise, Stream.SIMULATE, seed, 0)
    return replace(case, x=case.x.astype(inferred.x.dtype), y_clean=y_clean, y=y)


def _build_draw(
    problem: Problem, seed: int, params: Params | PathLike | None, x: Measurement | None
) -> Draw:
    """Combine the user's `params` and `x`. If draws contain x, the prior supplies the rest."""
    name = problem.description.name
    quantity = problem.description.stored.x
    draw = problem.draw(Stream.SIMULATE.create_rng(seed, 0))
    overrides = {} if params is None else read_params(params)
    if problem.extract_x(draw) is None:
        x_parameter = get_handler(problem.description).x_parameter
        if x_parameter and x is not None and not overrides:
            return {x_parameter: load_source(x, ArraySpec(quantity, "x")).values}
        require(x is None, f"{name} solves for parameters, not for any x: pass params instead.")
        return overrides
    if isinstance(draw, Mapping):
        for key in overrides:
            require_known(key, draw, "parameter")
        draw = {**draw, **overrides}
    else:
        require(not overrides, f"{name} has no parameters: pass x instead of params.")
    if x is None:
        return draw
    values = load_source(x, ArraySpec(quantity, "x")).values
    require(
        values.shape == quantity.shape, f"x must have shape {quantity.shape}, got {values.shape}."
    )
    require(np.isfinite(values).all(), "x must be finite, but contains NaN or infinity.")
    return problem.replace_x(draw, values.astype(np.result_type(values, float)))


def draw_solvable_case(
    problem: Problem, noise: Noise | None, stream: Stream, seed: int, index: int
) -> Case:
    """Simulate as `draw_case`, but redraw if the solve fails: datasets lack such draws too."""
    errors = []
    for attempt in range(MAX_DRAW_ATTEMPTS):
        try:
            return draw_case(problem, noise, stream, seed, index + attempt * REDRAW_INDEX_STRIDE)
        except SolveError as error:
            errors.append(error)
    raise errors[0]


def draw_case(
    problem: Problem,
    noise: Noise | None,
    stream: Stream,
    seed: int,
    index: int,
    draw: Draw | None = None,
    solver: SolverProcess | None = None,
) -> Case:
    """Simulate case `index` of a random stream.

    Args:
        problem: Supplies the prior and the solver.
        noise: The declared noise, whose level is drawn log-uniformly from its range. If None, the
            problem's noise function applies.
        stream: Keeps the draws for different purposes independent.
        seed: The stream's seed.
        index: The case's index in the stream.
        draw: Replaces the draw from the prior.
        solver: Runs the solve. By default it runs in this process.

    Returns:
        The case, with any margin removed from x and y.
    """
    rng = stream.create_rng(seed, index)
    if draw is None:
        draw = problem.draw(rng)
    if solver:
        simulation = solver.solve(SolveRequest(draw, stream, seed, index))
    else:
        simulation = problem.solve(draw, stream.create_solve_seed(seed, index))
    x, y_clean = map(problem.description.crop_margin, simulation)
    noise_level = sample_log_uniform(rng, *noise.levels) if noise else None
    fixed_noise = noise.with_level(noise_level) if noise and noise_level else None
    y = simulate_instrument(problem, problem.description, y_clean, fixed_noise, stream, seed, index)
    return Case(extract_params(draw), x, y_clean, y, noise_level)
