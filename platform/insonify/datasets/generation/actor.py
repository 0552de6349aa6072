"""The Ray actor that solves rows. It is long-lived, to reuse meshes and compiled forms."""

import math
import socket
import statistics
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple, cast

import numpy as np

from insonify.core.lease import Lease, require_visible
from insonify.datasets.generation.messages import RowFailure, RowSpan, StagedShard, TaskResult
from insonify.simulation.solver_process import (
    SolveRequest,
    SolverLostError,
    SolverProcess,
    TimedSolve,
)
from insonify_sims.problem import (
    SOLVE_ATTEMPTS,
    Draw,
    InputError,
    InsonifyError,
    Params,
    Problem,
    Simulation,
    Stream,
    extract_params,
)
from insonify_sims.problem.adaptation import with_double_precision
from insonify_training.data.dataset import Dataset
from insonify_training.storage.retry import call_with_retries

PILOT_ROW_COUNT = 8
"""The trial rows to which offsets are fitted."""
MAX_VERIFIED_ROWS = 3
MAX_VERIFICATION_SECONDS = 60
REPRODUCTION_TOLERANCE = 1e-5
"""The rounding error allowed between machines, relative to an array's largest magnitude."""
TARGET_BATCH_SECONDS = 0.1
"""Fast solves are sent in batches: one message for each would add a tenth to their time."""
BATCH_GROWTH_FACTOR = 4
MAX_CONSECUTIVE_CRASHES = 20
"""After this many, the rest of a vectorized batch has failed without being split further."""


class _Row(NamedTuple):
    row_index: int
    params: Params
    result: Simulation | InsonifyError
    seconds: float


class SimulatorActor:
    """Runs two `generate_rows` calls concurrently, so that solving overlaps with writing."""

    def __init__(
        self, problem: Problem, dataset: Dataset, lease: Lease, ranks: int, solve_timeout: float
    ) -> None:
        self._problem = problem
        self._dataset = dataset
        self._lease = lease
        # Trial rows must show whether the dataset needs double precision.
        self._probed_problem = replace(
            problem, description=with_double_precision(problem.description)
        )
        self._solver = SolverProcess(self._probed_problem, ranks, solve_timeout)
        self._solver_lock = threading.Lock()

    def check_ready(self) -> str:
        """Verify that this node can see the dataset's directory, and return its host name."""
        require_visible(self._lease.file, self._dataset.folder)
        return socket.gethostname()

    def set_solve_timeout(self, seconds: float) -> None:
        self._solver.timeout = seconds

    def generate_rows(self, span: RowSpan, budget_seconds: float) -> TaskResult:
        """Solve rows until the budget runs out, and stage the successes as one shard."""
        with self._solver_lock:
            start_time = time.perf_counter()
            rows = self._solve_rows(span, start_time + budget_seconds)
            rows = [_finish_row(row, self._problem, self._dataset.seed) for row in rows]
            elapsed_seconds = time.perf_counter() - start_time
        durations = [row.seconds for row in rows if not isinstance(row.result, SolverLostError)]
        is_vectorized = bool(self._problem.batch_size)
        task_result = TaskResult(
            unsolved_rows=span[len(rows) :],
            seconds_per_row=(
                elapsed_seconds / len(rows)
                if is_vectorized
                else statistics.median_low(durations or [0])
            ),
            max_solve_seconds=max(durations, default=0),
            shard=self._stage_shard(rows),
        )
        for row in rows:
            # `_solve_block` has already repeated a vectorized solve that crashed.
            if isinstance(row.result, SolverLostError) and not is_vectorized:
                task_result.crashes.append(_describe_failure(row))
            elif not isinstance(row.result, Simulation):
                task_result.failures.append(_describe_failure(row))
        return task_result

    def probe_rows(self, span: range) -> list[Simulation] | InsonifyError:
        """Solve a row or a block in double precision, without storing it.

        Return the first rows that succeed, or the first error if none does.
        """
        results = [row.result for row in self._solve_with_retries(span, self._probed_problem)]
        simulations = [result for result in results if isinstance(result, Simulation)]
        return simulations[:PILOT_ROW_COUNT] or cast(InsonifyError, results[0])

    def reproduces_shard(self, span: range) -> bool:
        """Whether the current prior and solver reproduce the first rows of a stored shard.

        If the solver fails on each of them, raise its error.
        """
        shard = self._dataset.read_shard(span)
        start_time = time.perf_counter()
        results = []
        for attempt in range(MAX_VERIFIED_ROWS):
            offset = attempt % len(shard.indices)
            index = int(shard.indices[offset])
            [row] = self._solve_with_retries([index], self._problem)
            results.append(row.result)
            if not isinstance(row.result, Simulation):
                continue
            if not _is_close(row.result, Simulation(shard.x[offset], shard.y[offset])):
                # A stochastic solver is exempt: it may be unseeded, as all were in release 0.1.0.
                [repeat] = self._solve_with_retries([index], self._problem, Stream.SIMULATE)
                return not (
                    isinstance(repeat.result, Simulation) and _is_close(row.result, repeat.result)
                )
            is_last_row = offset + 1 == len(shard.indices)
            if is_last_row or time.perf_counter() - start_time > MAX_VERIFICATION_SECONDS:
                break
        if all(isinstance(result, InsonifyError) for result in results):
            raise cast(InsonifyError, results[0])
        return True

    def _solve_rows(
        self, span: RowSpan, deadline: float, solve_stream: Stream = Stream.DATASET
    ) -> list[_Row]:
        """Solve at least one row of `span`, in order."""
        if self._problem.batch_size:
            solves = self._solve_blocks(span, self._problem.batch_size, deadline, solve_stream)
        else:
            # Drawing all rows first is much faster, as each solve evicts the CPU's caches.
            requests = self._create_requests(span, solve_stream)
            solves = zip(requests, self._solve_until(requests, deadline), strict=False)
        return [
            _Row(index, extract_params(draw), result, seconds)
            for (draw, _, _, index), (result, seconds) in solves
        ]

    def _create_requests(self, span: RowSpan, solve_stream: Stream) -> list[SolveRequest]:
        seed = self._dataset.seed
        return [
            SolveRequest(draw_row(self._problem, seed, index), solve_stream, seed, index)
            for index in span
        ]

    def _solve_with_retries(
        self, span: RowSpan, problem: Problem, solve_stream: Stream = Stream.DATASET
    ) -> list[_Row]:
        for _ in range(SOLVE_ATTEMPTS):
            rows = self._solve_rows(span, math.inf, solve_stream)
            if self._problem.batch_size or not isinstance(rows[0].result, SolverLostError):
                break
        return [_finish_row(row, problem, self._dataset.seed) for row in rows]

    def _solve_blocks(
        self, span: RowSpan, block_size: int, deadline: float, solve_stream: Stream
    ) -> Iterator[tuple[SolveRequest, TimedSolve]]:
        """Solve whole, aligned blocks: a row's random values and rounding depend on its batch."""
        for start, indices in groupby(span, key=lambda index: index - index % block_size):
            requests = self._create_requests(range(start, start + block_size), solve_stream)
            solves = self._solve_block(requests)
            yield from ((requests[index - start], solves[index - start]) for index in indices)
            if time.perf_counter() > deadline:
                return

    def _solve_block(self, requests: list[SolveRequest]) -> list[TimedSolve]:
        """Repeat a vectorized solve that crashes, then halve it to find the rows at fault."""
        solves: list[TimedSolve] = []
        pending = [requests]
        crash_count = 0
        while pending:
            batch = pending.pop()
            batch_solves = self._solver.solve_all(batch)
            if not isinstance(batch_solves[0].result, SolverLostError):
                crash_count = 0
                solves += batch_solves
                continue
            crash_count += 1
            if crash_count == MAX_CONSECUTIVE_CRASHES:
                return solves + batch_solves * (len(requests) - len(solves))
            if batch is requests and crash_count < SOLVE_ATTEMPTS:
                pending.append(batch)
            elif middle := len(batch) // 2:
                pending += [batch[middle:], batch[:middle]]
            else:
                solves += batch_solves
        return solves

    def _solve_until(self, draws: list[SolveRequest], deadline: float) -> list[TimedSolve]:
        """Solve at least one of the draws, in order and in batches of adaptive size."""
        solves: list[TimedSolve] = []
        batch_size = 1
        unbatched_stop = 0
        while len(solves) < len(draws) and (not solves or time.perf_counter() < deadline):
            batch = draws[len(solves) : len(solves) + batch_size]
            start_time = time.perf_counter()
            batch_solves = self._solver.solve_all(batch)
            if len(batch) > 1 and isinstance(batch_solves[0].result, SolverLostError):
                # Repeat the batch one draw at a time, to find which one caused the crash.
                unbatched_stop = len(solves) + len(batch)
                deadline += batch_solves[0].seconds
            else:
                solves += batch_solves
            seconds_per_solve = (time.perf_counter() - start_time) / len(batch_solves)
            if len(solves) < unbatched_stop:
                batch_size = 1
            else:
                target_size = int(TARGET_BATCH_SECONDS / seconds_per_solve)
                batch_size = max(1, min(BATCH_GROWTH_FACTOR * batch_size, target_size))
        return solves

    def _stage_shard(self, rows: list[_Row]) -> StagedShard:
        span = range(rows[0].row_index, rows[-1].row_index + 1)
        solved_rows = [row for row in rows if isinstance(row.result, Simulation)]
        simulations = [cast(Simulation, row.result) for row in solved_rows]
        support = self._dataset.description.x.support
        if support and simulations:
            violation = support.find_violation(np.stack([x for x, _ in simulations]))
            if violation:
                raise InputError(
                    f"Row {solved_rows[violation.row_index].row_index} has {violation.message}: "
                    "correct the prior, or the declaration."
                )
        content = self._dataset.encode_shard(
            [row.row_index for row in solved_rows],
            [row.params for row in solved_rows],
            [simulation.x for simulation in simulations],
            [simulation.y_clean for simulation in simulations],
        )
        file = self._lease.make_staging_path()
        call_with_retries(lambda: file.write(content))
        failed_rows = tuple(row.row_index for row in rows if not isinstance(row.result, Simulation))
        return StagedShard(span, file, len(solved_rows), failed_rows)


def draw_row(problem: Problem, seed: int, index: int) -> Draw:
    """Return a dataset row's draw from the prior, which depends only on `seed` and `index`."""
    return problem.draw(Stream.DATASET.create_rng(seed, index))


def _finish_row(row: _Row, problem: Problem, seed: int) -> _Row:
    """Cast to the problem's dtypes, and apply any noise function: training cannot call it."""
    if not isinstance(row.result, Simulation):
        return row
    x = row.result.x.astype(problem.description.x.dtype, copy=False)
    y = row.result.y_clean.astype(problem.description.y.dtype, copy=False)
    if problem.noise:
        try:
            y = problem.apply_noise_function(y, Stream.NOISE.create_rng(seed, row.row_index))
        except InsonifyError as error:
            return row._replace(result=error)
    return row._replace(result=Simulation(x, y))


def _describe_failure(row: _Row) -> RowFailure:
    assert isinstance(row.result, InsonifyError)
    failure = RowFailure(
        index=row.row_index, params=row.params, error=str(row.result), details=row.result.details
    )
    return failure | {"crashed": True} if isinstance(row.result, SolverLostError) else failure


def _is_close(actual: Simulation, reference: Simulation) -> bool:
    return all(
        np.abs(values - expected).max() <= REPRODUCTION_TOLERANCE * np.abs(expected).max()
        for values, expected in zip(actual, reference, strict=True)
    )
