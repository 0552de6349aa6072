"""Prometheus metrics. Each replica buffers its events, and one aggregator sums them."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

SUCCESS = "ok"
"""The `outcome` label of a request that returned a posterior."""
REPORT_INTERVAL_SECONDS = 1.0
REPLICA_TIMEOUT_SECONDS = 5.0
"""The gauges exclude a replica that has not reported for this long."""
MAX_BUFFERED_EVENTS = 100_000
BATCH_SIZE_BUCKETS = tuple(2**power for power in range(11))
LATENCY_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


@dataclass
class RequestRecord:
    """The metrics of one request for a posterior, filled in as it is handled."""

    model_label: str = ""
    outcome: str = "failed"
    """`SUCCESS`, `cancelled`, or the `code` of an `HTTPError`."""
    seconds: float = 0.0
    sample_count: int = 0
    has_warning: bool = False


class BatchRecord(NamedTuple):
    request_count: int
    sample_count: int


class ReplicaReport(NamedTuple):
    replica_id: str
    requests: list[RequestRecord]
    batches: list[BatchRecord]
    stale_names: list[str]
    """The models whose last refresh from the registry failed."""
    waiting_count: int
    """The requests in the sampling queue."""


class ReplicaState(NamedTuple):
    report_time: float
    stale_names: list[str]
    waiting_count: int


class MetricsRecorder:
    """A replica's events since its last report. A full buffer drops its oldest event."""

    def __init__(self) -> None:
        self._requests: deque[RequestRecord] = deque(maxlen=MAX_BUFFERED_EVENTS)
        self._batches: deque[BatchRecord] = deque(maxlen=MAX_BUFFERED_EVENTS)

    def record_request(self, record: RequestRecord) -> None:
        self._requests.append(record)

    def record_batch(self, request_count: int, sample_count: int) -> None:
        self._batches.append(BatchRecord(request_count, sample_count))

    def drain_requests(self) -> list[RequestRecord]:
        return _drain_buffer(self._requests)

    def drain_batches(self) -> list[BatchRecord]:
        return _drain_buffer(self._batches)


def _drain_buffer[T](events: deque[T]) -> list[T]:
    """Pop events one by one, since another thread may be appending."""
    return [events.popleft() for _ in range(len(events))]


class MetricsAggregator:
    """The sums over all replicas' reports."""

    def __init__(self, model_names: Iterable[str]) -> None:
        self._model_names = list(model_names)
        self._replica_states: dict[str, ReplicaState] = {}
        self._registry = CollectorRegistry()
        counter = partial(Counter, namespace="insonify", registry=self._registry)
        histogram = partial(Histogram, namespace="insonify", registry=self._registry)
        gauge = partial(Gauge, namespace="insonify", registry=self._registry)
        self._requests = counter("requests", "Posterior requests.", ["model", "outcome"])
        self._samples = counter("samples", "Samples drawn.", ["model"])
        self._warnings = counter("warnings", "Responses with a warning.", ["model"])
        self._request_seconds = histogram(
            "request_seconds", "Latency of successful requests.", ["model"], buckets=LATENCY_BUCKETS
        )
        self._batch_requests = histogram(
            "batch_requests", "Requests in a batch.", buckets=BATCH_SIZE_BUCKETS
        )
        self._batch_samples = histogram(
            "batch_samples", "Samples in a batch.", buckets=BATCH_SIZE_BUCKETS
        )
        self._replicas = gauge("replicas", "Running replicas.")
        self._waiting_requests = gauge("waiting_requests", "Requests in the sampling queue.")
        self._stale = gauge("stale", "1 if the last refresh from the registry failed.", ["name"])

    async def add_report(self, report: ReplicaReport) -> None:
        self._replica_states[report.replica_id] = ReplicaState(
            time.monotonic(), report.stale_names, report.waiting_count
        )
        for request in report.requests:
            self._requests.labels(request.model_label, request.outcome).inc()
            if request.outcome == SUCCESS:
                self._request_seconds.labels(request.model_label).observe(request.seconds)
                self._samples.labels(request.model_label).inc(request.sample_count)
                self._warnings.labels(request.model_label).inc(request.has_warning)
        for batch in report.batches:
            self._batch_requests.observe(batch.request_count)
            self._batch_samples.observe(batch.sample_count)

    async def render_metrics(self, report: ReplicaReport) -> bytes:
        """Add the calling replica's report, and return all metrics in Prometheus's text format."""
        await self.add_report(report)
        cutoff_time = time.monotonic() - REPLICA_TIMEOUT_SECONDS
        self._replica_states = {
            replica_id: state
            for replica_id, state in self._replica_states.items()
            if state.report_time > cutoff_time
        }
        states = self._replica_states.values()
        self._replicas.set(len(states))
        self._waiting_requests.set(sum(state.waiting_count for state in states))
        for name in self._model_names:
            self._stale.labels(name).set(any(name in state.stale_names for state in states))
        return generate_latest(self._registry)
