"""The driver's record of a campaign's rows: pending, awaiting a retry, published or failed."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from insonify.core.clock import SYSTEM_CLOCK, Clock
from insonify.datasets.generation.messages import RowFailure, RowSpan, TaskResult
from insonify_sims.problem import SOLVE_ATTEMPTS, Params
from insonify_training.data.dataset import SHARD_BYTES, Dataset

INITIAL_TASK_ROWS = 4
"""The size of a task until the solve time is known and the node has solved a row."""
MIN_TASK_SECONDS = 0.25
"""Long enough to amortize a shard's overhead."""
TARGET_TASK_SECONDS = 3.0
"""Short enough that an interrupt loses little work."""
MAX_SHARDS_PER_SECOND = 20
MAX_TASK_SECONDS = 60.0
"""A large pool gets longer tasks, up to this, to stay under `MAX_SHARDS_PER_SECOND`."""
SUSPECT_SPLIT_COUNT = 8

TIMEOUT_FACTOR = 20
"""The solve timeout, as a multiple of the longest solve so far."""
MIN_WARM_TIMEOUT = 60.0
MIN_COLD_TIMEOUT = 300.0
INITIAL_TIMEOUT = 3600.0

MAX_CONSECUTIVE_FAILURES = 64
"""Draws are independent, so this many adjacent failed rows indicate a broken solver."""
MAX_FAILURE_FRACTION = 0.9
MIN_RUN_PROBABILITY = 1e-6
"""A run of failures that is less likely than this, at their final rate, indicates an outage."""
RATE_WINDOW_SECONDS = 60.0
MIN_RATE_SAMPLES = 32

type NodePredicate = Callable[[frozenset[str]], bool]
"""Takes the nodes on which a row has failed."""


class _Retry(NamedTuple):
    span: RowSpan
    failed_nodes: frozenset[str]


class _ProgressSample(NamedTuple):
    time: float
    published_count: int


class WorkQueue:
    def __init__(
        self,
        dataset: Dataset,
        solve_timeout: float | None,
        clock: Clock = SYSTEM_CLOCK,
        block_size: int = 1,
    ) -> None:
        """If `solve_timeout` is None, it adapts. Tasks end at multiples of `block_size`."""
        self.clock = clock
        self.row_count = dataset.size
        self.pending_spans = deque[RowSpan](dataset.find_missing_spans())
        self.retries: list[_Retry] = []
        """Failed rows that await a node on which they have not failed."""
        self.pending_count = sum(map(len, self.pending_spans))
        """The rows in `pending_spans` and `retries`."""
        self.published_count = self.row_count - self.pending_count
        self.failures: list[RowFailure] = []
        self.seconds_per_row = 0.0
        self.max_solve_seconds = 0.0
        self._longest_run = range(0)
        """The longest run of adjacent rows that have failed with no retry left."""
        self._run_lengths: dict[int, int] = {}
        """By the first and the last index of each run."""
        self._block_size = block_size
        self._fixed_timeout = solve_timeout
        self._max_task_rows = max(1, SHARD_BYTES // dataset.description.row_bytes)
        self._crash_counts: Counter[int] = Counter()
        self._failed_nodes: dict[int, frozenset[str]] = {}
        self._suspect_spans: set[RowSpan] = set()
        """Spans whose actor died. Each is assigned whole, to an actor with no other task."""
        self._progress_samples: deque[_ProgressSample] = deque()

    @property
    def remaining_count(self) -> int:
        """The rows that are neither published nor failed."""
        return self.row_count - self.published_count - len(self.failures)

    @property
    def failure_limit_exceeded(self) -> bool:
        return len(self._longest_run) >= MAX_CONSECUTIVE_FAILURES

    def diagnose_broken_solver(self) -> str:
        """After a campaign, return the evidence that the draws are not at fault, or ""."""
        fraction = len(self.failures) / self.row_count
        if fraction > MAX_FAILURE_FRACTION:
            return f"{fraction:.0%} of all"
        run_length = len(self._longest_run)
        is_outage = self.row_count * fraction**run_length < MIN_RUN_PROBABILITY
        return f"{run_length:,} consecutively" if is_outage or self.failure_limit_exceeded else ""

    def get_run_failure(self) -> RowFailure:
        """Return the first failure of the longest run."""
        return next(entry for entry in self.failures if entry["index"] == self._longest_run.start)

    def get_solve_timeout(self, is_warm: bool) -> float:
        """Return the timeout in seconds. A cold actor's solve also imports and compiles."""
        if self._fixed_timeout:
            return self._fixed_timeout
        if not self.max_solve_seconds:
            return INITIAL_TIMEOUT
        min_timeout = MIN_WARM_TIMEOUT if is_warm else MIN_COLD_TIMEOUT
        return max(min_timeout, TIMEOUT_FACTOR * self.max_solve_seconds)

    def get_task_seconds(self, actor_count: int) -> float:
        seconds = max(TARGET_TASK_SECONDS, actor_count / MAX_SHARDS_PER_SECOND)
        return min(seconds, MAX_TASK_SECONDS)

    def take_span(self, actor_count: int, is_node_healthy: bool) -> RowSpan:
        """Dequeue the next task. Tasks shrink toward the end, so that actors finish together."""
        if is_node_healthy and self.seconds_per_row:
            min_rows = MIN_TASK_SECONDS / self.seconds_per_row
            max_rows = self.get_task_seconds(actor_count) / self.seconds_per_row
            task_rows = min(max(min_rows, self.pending_count / (3 * actor_count)), max_rows)
        else:
            task_rows = min(INITIAL_TASK_ROWS, self.pending_count / actor_count)
        span = self.pending_spans.popleft()
        self.pending_count -= len(span)
        if span in self._suspect_spans:
            return span
        task_size = max(1, min(math.floor(task_rows), self._max_task_rows))
        last_block = span[:task_size][-1] // self._block_size
        task_size = bisect_left(span, (last_block + 1) * self._block_size)
        self._requeue(span[task_size:])
        return span[:task_size]

    def take_retry(self, is_eligible: NodePredicate) -> RowSpan | None:
        """Dequeue the first failed rows for which the calling actor is eligible."""
        for index, retry in enumerate(self.retries):
            if is_eligible(retry.failed_nodes):
                del self.retries[index]
                self.pending_count -= len(retry.span)
                return retry.span
        return None

    def can_prefetch(self, assigned_spans: list[RowSpan]) -> bool:
        """Whether a busy actor may also take the next span: a suspect span must run alone."""
        return self._suspect_spans.isdisjoint([*assigned_spans, *islice(self.pending_spans, 1)])

    def invalidate_span(self, span: range) -> None:
        """Requeue rows that were published, but whose shard is damaged."""
        self.published_count -= len(span)
        self._requeue(span)

    def retry_missing_rows(self, indices: RowSpan) -> None:
        """Queue the rows that a stored shard lacks, as they failed in an earlier campaign."""
        self.published_count -= len(indices)
        self._failed_nodes.update(dict.fromkeys(indices, frozenset()))
        self._queue_retry(indices, frozenset())

    def has_failed_before(self, span: RowSpan) -> bool:
        return span[0] in self._failed_nodes

    def record_result(self, result: TaskResult) -> None:
        if result.shard.solved_count:
            self.seconds_per_row = result.seconds_per_row
            self.max_solve_seconds = max(self.max_solve_seconds, result.max_solve_seconds)
        self._requeue(result.unsolved_rows)
        self.failures += result.failures
        for crash in result.crashes:
            self._record_crash(crash)

    def record_actor_death(
        self, span: RowSpan, cause: str, get_params: Callable[[int], Params]
    ) -> None:
        """Requeue a dead actor's rows.

        Repeated deaths, as from a solve that exhausts memory, split the span down to a single row.
        """
        if span not in self._suspect_spans:
            parts = [span]
        elif len(span) > 1:
            part_size = math.ceil(len(span) / SUSPECT_SPLIT_COUNT)
            parts = [span[start : start + part_size] for start in range(0, len(span), part_size)]
        else:
            error = f"The solver's actor died: {cause}"
            self._record_crash(RowFailure(index=span[0], params=get_params(span[0]), error=error))
            return
        self._suspect_spans.update(parts)
        for part in parts:
            self._requeue(part)

    def retry_on_other_nodes(
        self, first_failure: int, node: str, should_retry: NodePredicate
    ) -> None:
        """Queue for retry those of `failures[first_failure:]`, all from `node`, that qualify."""
        new_failures = self.failures[first_failure:]
        del self.failures[first_failure:]
        indices_by_nodes = defaultdict(list)
        for failure in new_failures:
            index = failure["index"]
            failed_nodes = self._failed_nodes.get(index, frozenset()) | {node}
            self._failed_nodes[index] = failed_nodes
            if should_retry(failed_nodes):
                del self._crash_counts[index]
                indices_by_nodes[failed_nodes].append(index)
            else:
                self.failures.append(failure)
                self._extend_failure_run(index)
        for failed_nodes, indices in indices_by_nodes.items():
            self._queue_retry(tuple(sorted(indices)), failed_nodes)

    def record_published(self, row_count: int) -> None:
        self.published_count += row_count
        now = self.clock.get_time()
        samples = self._progress_samples
        samples.append(_ProgressSample(now, self.published_count))
        while len(samples) > MIN_RATE_SAMPLES and now - samples[1].time > RATE_WINDOW_SECONDS:
            samples.popleft()

    def get_metrics(self) -> dict[str, float]:
        """Return the progress. The rate is over a sliding window, as the cluster may be resized."""
        rows_per_second = 0.0
        if self._progress_samples:
            oldest = self._progress_samples[0]
            elapsed_seconds = max(self.clock.get_time() - oldest.time, 1e-9)
            rows_per_second = (self.published_count - oldest.published_count) / elapsed_seconds
        metrics = {
            "rows": self.published_count,
            "progress": self.published_count / self.row_count,
            "rows_per_second": rows_per_second,
            "failures": len(self.failures),
            "solvers_lost": self._crash_counts.total(),
        }
        if rows_per_second:
            metrics["seconds_left"] = self.remaining_count / rows_per_second
        return metrics

    def _extend_failure_run(self, index: int) -> None:
        first = index - self._run_lengths.get(index - 1, 0)
        last = index + self._run_lengths.get(index + 1, 0)
        self._run_lengths[first] = self._run_lengths[last] = last - first + 1
        self._longest_run = max(self._longest_run, range(first, last + 1), key=len)

    def _queue_retry(self, span: RowSpan, failed_nodes: frozenset[str]) -> None:
        self.retries.append(_Retry(span, failed_nodes))
        self.pending_count += len(span)

    def _requeue(self, span: RowSpan) -> None:
        if span:
            self.pending_spans.appendleft(span)
            self.pending_count += len(span)

    def _record_crash(self, crash: RowFailure) -> None:
        """Retry the same solve, not `safer_forward`: a crash must not change a row's values."""
        index = crash["index"]
        self._crash_counts[index] += 1
        if self._crash_counts[index] < SOLVE_ATTEMPTS:
            self._requeue(range(index, index + 1))
        else:
            error = f"After {SOLVE_ATTEMPTS} attempts: {crash['error']}"
            self.failures.append(crash | {"error": error, "crashed": True})
