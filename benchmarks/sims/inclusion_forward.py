"""Error and speed of the `inclusion` solver, compared with a plain gmsh + LinearProblem script.

Usage: ./run exec python benchmarks/sims/inclusion_forward.py
"""

import itertools
import os
import time
from functools import partial

os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"

import numpy as np

from insonify.simulation.catalog import resolve_problem
from plain_inclusion import solve_plain

TARGET_ERROR_PERCENT = 0.05
PLAIN_CELL_SIZES = {2: [0.06, 0.08, 0.1, 0.13, 0.16, 0.2], 3: [0.1, 0.13, 0.2, 0.3]}
"""By element degree."""


def compute_max_error(solve, centers, references):
    """Return the largest RMS error of a solve, in percent of the applied displacement."""
    pairs = zip(centers, references, strict=True)
    errors = [np.sqrt(np.mean((solve(center) - reference) ** 2)) for center, reference in pairs]
    return 1e4 * np.max(errors)


def measure_milliseconds(solve, centers):
    start = time.perf_counter()
    for center in centers:
        solve(center)
    return 1000 * (time.perf_counter() - start) / len(centers)


def main():
    rng = np.random.default_rng(2027)
    # The corners, edge midpoints and center of the prior's support, then random draws.
    centers = [*itertools.product([0.2, 0.5, 0.8], repeat=2), *rng.uniform(0.2, 0.8, (41, 2))]
    references = [solve_plain(center, 0.02, degree=3) for center in centers]
    timing_centers = rng.uniform(0.2, 0.8, (100, 2))
    problem = resolve_problem("inclusion")

    def solve_insonify(center):
        return problem.solve({"centre": center}).y_clean

    error = compute_max_error(solve_insonify, centers, references)
    insonify_ms = measure_milliseconds(solve_insonify, timing_centers)
    print(f"insonify: worst error {error:.3f}%, {insonify_ms:.1f} ms")
    for degree, cell_sizes in PLAIN_CELL_SIZES.items():
        for cell_size in cell_sizes:
            solve = partial(solve_plain, cell_size=cell_size, degree=degree)
            error = compute_max_error(solve, centers, references)
            plain_ms = measure_milliseconds(solve, timing_centers)
            if error <= TARGET_ERROR_PERCENT:
                comparison = f"{plain_ms / insonify_ms:.1f}x slower"
            else:
                comparison = f"over {TARGET_ERROR_PERCENT}%"
            print(
                f"plain P{degree}, size {cell_size}: worst error {error:.3f}%, "
                f"{plain_ms:.1f} ms, {comparison}"
            )


if __name__ == "__main__":
    main()
