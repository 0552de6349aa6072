"""A refined `inclusion` solve on one and on two MPI ranks: time, memory and difference."""

import math
import statistics

import numpy as np
import psutil

from insonify.simulation.catalog import resolve_problem
from insonify.simulation.solver_process import SolveRequest, SolverProcess
from insonify_sims.problem import Stream

REFINEMENT = 16
SOLVE_COUNT = 6


def benchmark_solver(problem, draws, rank_count):
    """Print the time and the memory, and return the displacements [draw, *y.shape]."""
    solver = SolverProcess(problem, rank_count, math.inf)
    simulations, durations = zip(*solver.solve_all(list(map(SolveRequest, draws))), strict=True)
    max_rss = max(child.memory_info().rss for child in psutil.Process().children(recursive=True))
    solver.stop()
    print(
        f"{rank_count} ranks: {statistics.median(durations[1:]):.2f} s a solve after a first of "
        f"{durations[0]:.1f} s; {max_rss / 1e6:.0f} MB in the largest process"
    )
    return np.stack([simulation.y_clean for simulation in simulations])


def main():
    problem = resolve_problem("inclusion", {"refinement": REFINEMENT})
    draws = [problem.prior(Stream.DATASET.create_rng(1, index)) for index in range(SOLVE_COUNT)]
    serial_y = benchmark_solver(problem, draws, rank_count=1)
    parallel_y = benchmark_solver(problem, draws, rank_count=2)
    difference = np.abs(parallel_y - serial_y).max() / np.abs(serial_y).max()
    print(f"largest difference: {difference:.1e} of the largest displacement")


if __name__ == "__main__":
    main()
