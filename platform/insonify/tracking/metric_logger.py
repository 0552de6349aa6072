"""Log metrics from a background thread, so that work neither waits for MLflow nor fails with it."""

import json
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from insonify.tracking.store import MlflowClient, entities, ignore_errors

PROGRESS_TAG = "news"
MIN_FLUSH_INTERVAL_SECONDS = 3.0
MAX_FLUSH_INTERVAL_SECONDS = 30.0
FLUSH_INTERVAL_GROWTH = 1.02

type MetricRecord = tuple[int, Mapping[str, float]]
"""A step, and the metrics' values at that step."""


def log_metric_records(client: MlflowClient, run_id: str, records: Iterable[MetricRecord]) -> None:
    timestamp = int(time.time() * 1000)
    metrics = [
        entities.Metric(key, value, timestamp, step)
        for step, values in records
        for key, value in values.items()
    ]
    client.log_batch(run_id, metrics=metrics)


class AsyncMetricLogger:
    """Buffer a run's metrics and files. What fails to be sent is retried at the next flush."""

    def __init__(self, client: MlflowClient, run_id: str) -> None:
        self.client = client
        self.run_id = run_id
        self.pending_records: list[MetricRecord] = []
        self.pending_files: dict[str, bytes] = {}
        """Contents by artifact path."""
        self.latest_records: list[MetricRecord] = []
        """Sent at every flush, for metrics that change too often to log each change."""
        self.progress: dict[str, float] = {}
        """The progress that `status` shows. It is sent with a timestamp, as the run's heartbeat."""

    def add_metrics(self, step: int, values: Mapping[str, float]) -> None:
        self.pending_records.append((step, values))

    def add_file(self, artifact_path: str, content: bytes) -> None:
        self.pending_files[artifact_path] = content

    @contextmanager
    def flush_in_background(self) -> Iterator[None]:
        """Flush periodically within the block, and once more at its end."""
        stopped = threading.Event()
        thread = threading.Thread(target=self._flush_until_stopped, args=(stopped,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join(MAX_FLUSH_INTERVAL_SECONDS)

    def _flush_until_stopped(self, stopped: threading.Event) -> None:
        interval = MIN_FLUSH_INTERVAL_SECONDS
        is_last_flush = False
        while not is_last_flush:
            interval = min(FLUSH_INTERVAL_GROWTH * interval, MAX_FLUSH_INTERVAL_SECONDS)
            is_last_flush = stopped.wait(interval)
            with ignore_errors():
                self._flush_buffers()

    def _flush_buffers(self) -> None:
        records = self.pending_records.copy()
        progress = json.dumps(self.progress | {"time": time.time()})
        self.client.log_batch(self.run_id, tags=[entities.RunTag(PROGRESS_TAG, progress)])
        if records or self.latest_records:
            log_metric_records(self.client, self.run_id, [*records, *self.latest_records])
        del self.pending_records[: len(records)]
        for artifact_path in list(self.pending_files):
            self._upload_file(Path(artifact_path), self.pending_files[artifact_path])
            del self.pending_files[artifact_path]

    def _upload_file(self, artifact_path: Path, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as directory:
            file = Path(directory, artifact_path.name)
            file.write_bytes(content)
            self.client.log_artifact(self.run_id, str(file), str(artifact_path.parent))
