"""Error and speed of the `spheroid` solver, compared with a plain gmsh + LinearProblem script.

Usage: ./run exec python benchmarks/sims/spheroid_forward.py
"""

import os
import time
from functools import partial
from itertools import product

os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"

import numpy as np

from insonify.simulation.catalog import resolve_problem
from insonify_sims.problem import wrap_phase
from plain_spheroid import evaluate_phase, solve_plain

TARGET_ERROR_RAD = 0.02
CASE_COUNT = 12
PLAIN_MESHES = [
    *product([1], [False], [2.5, 3]),
    *product([2], [False], [4, 5, 6]),
    *product([2], [True], [6, 9, 14]),
]
"""Element degree, whether edges are curved, and cell size in um."""


def time_calls(function, inputs):
    """Return the results and the mean milliseconds per call, after one warm-up call."""
    function(inputs[0])
    start = time.perf_counter()
    results = [function(value) for value in inputs]
    return results, 1000 * (time.perf_counter() - start) / len(inputs)


def compute_rms_errors(phases, references):
    return np.sqrt(np.mean(wrap_phase(phases - references[: len(phases)]) ** 2, axis=(1, 2)))


def format_errors(errors):
    return f"error {np.sqrt(np.mean(errors**2)):.4f} rad, worst {errors.max():.4f}"


def main():
    problem = resolve_problem("spheroid")
    rng = np.random.default_rng(2027)
    draws = [problem.draw(rng) for _ in range(2000)]
    counts = np.array([len(params["cells"]) for params in draws])
    areas = np.array([np.pi / 4 * params["width"] * params["height"] for params in draws])
    print(f"{counts.mean():.1f} nuclei, {np.mean(1e6 * counts / areas):.0f} per mm^2")

    # The error grows with the load, so the last case has the prior's largest compression.
    cases = [*draws[: CASE_COUNT - 1], draws[CASE_COUNT] | {"compression": 4.0}]
    references = np.array([evaluate_phase(solve_plain(params, 2.5, 3)) for params in cases])
    refined = [evaluate_phase(solve_plain(params, 1.5, 3)) for params in cases[:2]]
    errors = compute_rms_errors(refined, references)
    print(f"the reference against a finer one: {format_errors(errors)}")

    phases, insonify_ms = time_calls(lambda params: problem.solve(params).y_clean, cases)
    errors = compute_rms_errors(problem.description.crop_margin(np.array(phases)), references)
    print(f"insonify: {format_errors(errors)}, {insonify_ms:.0f} ms")

    for degree, curved, cell_size in PLAIN_MESHES:
        name = f"plain P{degree}, {'curved' if curved else 'straight'}, size {cell_size}"
        solve = partial(solve_plain, cell_size=cell_size, degree=degree, curved=curved)
        solutions, solve_ms = time_calls(solve, cases)
        try:
            phases, evaluation_ms = time_calls(evaluate_phase, solutions)
        except RuntimeError as error:
            print(f"{name}: {solve_ms:.0f} ms, then {error}")
            continue
        errors = compute_rms_errors(phases, references)
        if errors.max() <= TARGET_ERROR_RAD:
            comparison = (
                f"{(solve_ms + evaluation_ms) / insonify_ms:.1f}x slower, "
                f"{solve_ms / insonify_ms:.1f}x without point evaluation"
            )
        else:
            comparison = f"over {TARGET_ERROR_RAD} rad"
        timing = f"{solve_ms:.0f} + {evaluation_ms:.0f} ms"
        print(f"{name}: {format_errors(errors)}, {timing}, {comparison}")


if __name__ == "__main__":
    main()
