"""Error and speed of the `scattering` solver on prior draws, compared with a plain script.

Usage: ./run exec python benchmarks/sims/scattering_forward.py
"""

import os
import time

os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"

import numpy as np

from insonify.simulation.catalog import resolve_problem
from insonify_sims.problem import Stream
from insonify_sims.problems.scattering import Settings
from plain_scattering import solve_plain

DRAW_COUNT = 60
PLAIN_DRAW_COUNT = 6
PLAIN_MESH = {"cell_size": 0.03, "pml_width": 0.15}


def measure_solver(solve, draws, references):
    """Return each draw's relative error at its worst frequency, and its duration in seconds."""
    solve(draws[0])
    results = []
    for params, reference in zip(draws, references, strict=False):
        start = time.perf_counter()
        y = solve(params).reshape(reference.shape)
        seconds = time.perf_counter() - start
        errors = np.linalg.norm(y - reference, axis=1) / np.linalg.norm(reference, axis=1)
        results.append((errors.max(), seconds))
    return np.transpose(results)


def main():
    problem = resolve_problem("scattering")
    refined_problem = resolve_problem("scattering", {"refinement": 2})
    array = Settings().sensor_array
    draws = [problem.prior(Stream.EVALUATE.create_rng(2027, index)) for index in range(DRAW_COUNT)]
    references = [refined_problem.solve(params).y_clean.reshape(56, -1) for params in draws]
    errors, seconds = measure_solver(
        lambda params: problem.solve(params).y_clean, draws, references
    )
    print(f"insonify: error {errors.mean():.2%}, worst {errors.max():.2%}; {seconds.mean():.3f} s")
    print(f"  slowest {seconds.max():.3f} s, of {DRAW_COUNT} draws")
    plain_errors, plain_seconds = measure_solver(
        lambda params: solve_plain(params, array, **PLAIN_MESH),
        draws[:PLAIN_DRAW_COUNT],
        references,
    )
    print(
        f"plain: error {plain_errors.mean():.2%}, worst {plain_errors.max():.2%}; "
        f"{plain_seconds.mean():.1f} s on the first {PLAIN_DRAW_COUNT} draws"
    )
    for name, insonify_seconds in (("those", seconds[:PLAIN_DRAW_COUNT]), ("all", seconds)):
        ratio = plain_seconds.mean() / insonify_seconds.mean()
        print(f"  {ratio:.0f} times insonify's mean on {name} draws")


if __name__ == "__main__":
    main()
