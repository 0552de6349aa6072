"""A campaign's work queue, node health and lease, with a clock that the test advances."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import insonify
from insonify.cluster import connection as cluster
from insonify.core.clock import Clock
from insonify.core.lease import (
    LEASE_DIRECTORY,
    LEASE_TIMEOUT_SECONDS,
    Lease,
    hold_lease,
    require_visible,
)
from insonify.datasets.generation.actor_pool import ActorPool
from insonify.datasets.generation.messages import StagedShard, TaskResult
from insonify.datasets.generation.node_health import NodeHealthTracker
from insonify.datasets.generation.work_queue import INITIAL_TIMEOUT, WorkQueue
from insonify_training.data.dataset import Dataset
from insonify_training.storage.paths import Location
from toys import Waves, simulate_rows


class ManualClock(Clock):
    def __init__(self):
        self.time = 1000.0

    def get_time(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def empty_dataset(tmp_path):
    return Dataset(Location.parse(tmp_path), Waves.create_problem().description, 0, 100, {})


@pytest.fixture
def queue(empty_dataset, clock):
    return WorkQueue(empty_dataset, None, clock)


def record_failures(queue, indices):
    failures = [{"index": index} for index in indices]
    queue.record_result(TaskResult(range(0), 0, 0, StagedShard(range(0), None, 0), failures))


def test_rate_covers_last_minute(queue, clock):
    for index in range(90):
        clock.sleep(10 if index < 40 else 2)
        queue.record_published(1)
    metrics = queue.get_metrics()
    assert metrics["rows_per_second"] == pytest.approx(0.5)
    assert metrics["seconds_left"] == pytest.approx(20)


def test_row_that_kills_actor_is_isolated(queue):
    queue.record_result(TaskResult(range(0), 0.01, 0.01, StagedShard(range(0), None, 1)))
    while queue.pending_spans:
        span = queue.take_span(actor_count=1, is_node_healthy=True)
        if 21 in span:
            queue.record_actor_death(span, "out of memory", lambda index: {"row": index})
        else:
            queue.record_published(len(span))
    assert queue.published_count == 99
    assert queue.remaining_count == 0
    [failure] = queue.failures
    assert failure["params"] == {"row": 21}
    assert failure["error"] == "After 3 attempts: The solver's actor died: out of memory"


def test_failed_rows_are_retried_on_another_node(queue):
    span = queue.take_span(actor_count=1, is_node_healthy=False)
    record_failures(queue, span)
    queue.retry_on_other_nodes(0, "a", lambda failed_nodes: True)
    assert queue.failures == []
    assert queue.take_retry(lambda failed_nodes: "a" not in failed_nodes) is None
    assert queue.take_retry(lambda failed_nodes: "b" not in failed_nodes) == tuple(span)


@pytest.mark.parametrize(
    ("indices", "symptom", "is_stopped"),
    [
        (range(0, 100, 2), "", False),
        ([7, 8], "", False),
        ([*range(80, 100, 2), *range(81, 100, 2)], "20 consecutively", False),
        (range(10, 74), "64 consecutively", True),
        ([index for index in range(100) if index % 20], "95% of all", False),
    ],
)
def test_broken_solver_is_told_from_failing_draws(queue, indices, symptom, is_stopped):
    record_failures(queue, indices)
    queue.retry_on_other_nodes(0, "a", lambda failed_nodes: False)
    assert queue.diagnose_broken_solver() == symptom
    assert queue.failure_limit_exceeded == is_stopped


def test_row_is_retried_until_three_verified_nodes_fail():
    tracker = NodeHealthTracker()
    nodes = set("abcdefg")
    assert not tracker.should_retry(frozenset("a"), {"a"})
    assert not tracker.should_retry(frozenset("abc"), nodes)
    for node in "defg":
        tracker.record_success(node)
    assert tracker.should_retry(frozenset("abcde"), nodes)
    assert not tracker.should_retry(frozenset("def"), nodes)


def test_last_active_node_is_not_suspended():
    tracker = NodeHealthTracker()
    tracker.record_failures("a", 3, {"b"})
    tracker.record_failures("b", 3, {"a"})
    assert tracker.is_suspended("a")
    assert not tracker.is_suspended("b")


def test_failing_node_is_suspended_with_exponential_backoff(clock):
    tracker = NodeHealthTracker(clock)
    durations = []
    for _ in range(11):
        tracker.record_failures("a", 3, {"b"})
        start_time = clock.time
        while tracker.is_suspended("a"):
            clock.sleep(1)
        durations.append(clock.time - start_time)
    assert durations == [2, 4, 8, 16, 32, 64, 128, 256, 512, 600, 600]


def test_unresponsive_actor_is_replaced_without_losing_rows(empty_dataset, queue, clock):
    cluster.connect()
    with (
        hold_lease(empty_dataset.folder, "Busy.") as lease,
        ActorPool(
            Waves.create_problem(), empty_dataset, lease, queue, ranks=1, max_workers=1
        ) as pool,
    ):
        pool.probe_solver()
        [actor] = pool.actors
        actor.assigned_spans.append(queue.take_span(actor_count=1, is_node_healthy=False))
        actor.last_response_time = clock.time
        clock.sleep(10 * INITIAL_TIMEOUT)
        pool.drain_queue(lambda: None)
    assert pool.death_count == 1
    assert np.array_equal(empty_dataset.read().x, simulate_rows(Waves.create_problem(), 100)[0])


def test_exactly_one_contender_acquires_lease(tmp_path):
    barrier = threading.Barrier(6, timeout=60)

    def try_acquire(_):
        try:
            with hold_lease(Location.parse(tmp_path), "Busy.") as lease:
                barrier.wait()
                lease.require_held()
        except insonify.StorageError as error:
            barrier.wait()
            return str(error)[:5]
        return "held"

    assert sorted(ThreadPoolExecutor(6).map(try_acquire, range(6))) == [*["Busy."] * 5, "held"]
    assert not list(tmp_path.iterdir())


def test_expired_lease_is_taken_over_and_cannot_publish(tmp_path, clock):
    stale_lease = Lease(Location.parse(tmp_path / LEASE_DIRECTORY))
    stale_lease.file.write_json({"host": "elsewhere", "machine": "another", "process": 1})
    staged_file = stale_lease.make_staging_path()
    staged_file.write(b"rows")
    start_time = clock.time
    with hold_lease(Location.parse(tmp_path), "Busy.", clock):
        assert clock.time - start_time == LEASE_TIMEOUT_SECONDS
        with pytest.raises(insonify.StorageError, match="another took its place"):
            stale_lease.require_held()
        with pytest.raises(FileNotFoundError):
            staged_file.move(Location.parse(tmp_path / "rows"))


def test_node_without_shared_directory_is_reported(tmp_path, clock):
    with pytest.raises(insonify.StorageError, match="does not see"):
        require_visible(Location.parse(tmp_path / "absent"), Location.parse(tmp_path), clock)
