"""`invert --method convex` against CVXPY's solvers, on the same spectra."""

import time

import cvxpy
import numpy as np

import insonify
from bubbles_posterior import CLOUD, COLUMN_NORMS, simulate_spectra

TIMED_SOLVE_COUNTS = {"SCS": 3, "CLARABEL": 2}


def compare_with_cvxpy(solver, spectra, estimates, seconds_per_case):
    matrix = CLOUD.matrix / COLUMN_NORMS
    x = cvxpy.Variable(len(COLUMN_NORMS), nonneg=True)
    y = cvxpy.Parameter(spectra.shape[1])
    problem = cvxpy.Problem(cvxpy.Minimize(cvxpy.norm(y - matrix @ x) + cvxpy.norm(x)))
    durations = []
    differences = []
    objective_gaps = []
    # The first solve also compiles the problem, so its duration is discarded.
    solve_count = TIMED_SOLVE_COUNTS[solver] + 1
    for spectrum, estimate in zip(spectra[:solve_count], estimates, strict=False):
        y.value = spectrum.astype(float)
        start_time = time.perf_counter()
        problem.solve(solver)
        durations.append(time.perf_counter() - start_time)
        differences.append(np.linalg.norm(estimate - x.value) / np.linalg.norm(x.value))
        objective = np.linalg.norm(spectrum - matrix @ estimate) + np.linalg.norm(estimate)
        objective_gaps.append(objective / problem.objective.value - 1)
    mean_duration = np.mean(durations[1:])
    print(
        f"  {solver}: {mean_duration:.2f} s, {mean_duration / seconds_per_case:.0f} "
        f"times as long; x differs by {max(differences):.1e}, and our objective is "
        f"{max(objective_gaps):+.1e} of theirs above it"
    )


def main():
    for prior in ("gaussian", "broad"):
        _, spectra = simulate_spectra(prior)
        start_time = time.perf_counter()
        estimates = insonify.invert("bubbles", spectra, method="convex").mean * COLUMN_NORMS
        seconds_per_case = (time.perf_counter() - start_time) / len(spectra)
        print(f"{prior}: {1000 * seconds_per_case:.1f} ms a case, in a batch of {len(spectra)}")
        for solver in TIMED_SOLVE_COUNTS:
            compare_with_cvxpy(solver, spectra, estimates, seconds_per_case)


if __name__ == "__main__":
    main()
