"""A campaign's throughput relative to workers x the bare solver's, and its driver's memory.

Give a directory to keep the dataset, for benchmarks/training/streaming.py.
"""

import multiprocessing
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"

import numpy as np
import psutil

import insonify
from insonify.simulation.catalog import resolve_problem
from insonify_sims.problem import Stream

ROW_COUNT = 100_000
WORKER_COUNT = 2
BARE_SOLVE_COUNT = 300
BASELINE_INTERVAL_SECONDS = 15


class Baseline(NamedTuple):
    """The bare solver's solves per second, measured while the campaign was suspended."""

    single_rate: float
    parallel_rate: float
    """The sum over `WORKER_COUNT` concurrent processes."""
    start_time: float
    end_time: float


def measure_bare_rate():
    """Return the solves per second of this process, without Ray or storage."""
    problem = resolve_problem("inclusion")
    draws = [
        problem.prior(Stream.DATASET.create_rng(1, index)) for index in range(BARE_SOLVE_COUNT)
    ]
    problem.forward(draws[0])
    start_time = time.perf_counter()
    for draw in draws:
        problem.forward(draw)
    return BARE_SOLVE_COUNT / (time.perf_counter() - start_time)


def measure_parallel_rate(executor):
    futures = [executor.submit(measure_bare_rate) for _ in range(WORKER_COUNT)]
    return sum(future.result() for future in futures)


def record_memory(readings):
    """Append (time, this process's RSS in MB) twice a second."""
    while True:
        readings.append((time.time(), psutil.Process().memory_info().rss / 1e6))
        time.sleep(0.5)


def record_baselines(executor, baselines, stop_event):
    """The machine's speed drifts, so suspend the solvers periodically to measure a baseline."""
    while not stop_event.wait(BASELINE_INTERVAL_SECONDS):
        start_time = time.time()
        children = psutil.Process().children(recursive=True)
        solvers = [child for child in children if "solver_process" in " ".join(child.cmdline())]
        for solver in solvers:
            solver.suspend()
        single_rate = executor.submit(measure_bare_rate).result()
        parallel_rate = measure_parallel_rate(executor)
        for solver in solvers:
            with suppress(psutil.NoSuchProcess):
                solver.resume()
        baselines.append(Baseline(single_rate, parallel_rate, start_time, time.time()))


def main(output_directory):
    executor = ProcessPoolExecutor(WORKER_COUNT, multiprocessing.get_context("spawn"))
    measure_parallel_rate(executor)  # Starts the processes and compiles the forms.
    baselines = []
    memory_readings = []
    stop_event = threading.Event()
    threading.Thread(target=record_memory, args=(memory_readings,), daemon=True).start()
    threading.Thread(target=record_baselines, args=(executor, baselines, stop_event)).start()
    start_time = time.time()
    try:
        dataset = insonify.generate(
            "inclusion", ROW_COUNT, output_directory, seed=1, workers=WORKER_COUNT
        )
    finally:
        stop_event.set()
    end_time = time.time()

    single_rate = np.mean([baseline.single_rate for baseline in baselines])
    parallel_rate = np.mean([baseline.parallel_rate for baseline in baselines])
    suspended_seconds = sum(
        min(baseline.end_time, end_time) - baseline.start_time for baseline in baselines
    )
    # Start-up ends with the first shard.
    first_shard_time = min(path.stat().st_mtime for path in dataset.path.glob("*.parquet"))
    timed_row_count = ROW_COUNT - len(dataset.list_shards()[0])
    rate = timed_row_count / (end_time - first_shard_time - suspended_seconds)
    print(
        f"bare solver {single_rate:.0f}/s alone; {WORKER_COUNT} of them at once "
        f"{parallel_rate:.0f}/s"
    )
    print(f"campaign {rate:.0f}/s after {first_shard_time - start_time:.1f} s of start-up")
    print(
        f"{rate / (WORKER_COUNT * single_rate):.1%} of {WORKER_COUNT} x alone, "
        f"{rate / parallel_rate:.1%} of those"
    )
    megabytes = [
        size for timestamp, size in memory_readings if first_shard_time <= timestamp <= end_time
    ]
    peaks = [round(max(quarter)) for quarter in np.array_split(megabytes, 4)]
    print("driver's MB in each quarter:", peaks)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as workspace:
        os.environ["INSONIFY_HOME"] = workspace
        main(Path(sys.argv[1] if len(sys.argv) > 1 else f"{workspace}/data"))
