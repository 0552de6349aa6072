"""Move staged shards into the dataset. A row that a retry has solved joins its original shard."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from insonify.core.lease import Lease
from insonify.datasets.generation.messages import StagedShard
from insonify_training.data.dataset import Dataset
from insonify_training.storage.paths import Location
from insonify_training.storage.retry import call_with_retries

PUBLISHER_THREADS = 16


class ShardPublisher:
    def __init__(self, dataset: Dataset, lease: Lease) -> None:
        self._dataset = dataset
        self._lease = lease
        self._executor = ThreadPoolExecutor(PUBLISHER_THREADS)
        self._span_by_missing_row: dict[int, range] = {}
        self._latest_writes: dict[range, Future[None]] = {}

    def record_missing_rows(self, span: range, indices: Sequence[int]) -> None:
        """Record that the shard of `span` lacks the rows `indices`."""
        self._span_by_missing_row.update(dict.fromkeys(indices, span))

    def publish_shard(self, shard: StagedShard) -> Future[None]:
        if span := self._span_by_missing_row.get(shard.span.start):
            future = self._executor.submit(self._merge, shard, span, self._latest_writes.get(span))
        else:
            span = shard.span
            self.record_missing_rows(span, shard.failed_rows)
            future = self._executor.submit(self._move, shard.file, span)
        if shard.span.start in self._span_by_missing_row or shard.failed_rows:
            self._latest_writes[span] = future
        return future

    def flush(self) -> None:
        """Wait for the shards with missing rows, which may hold no row to wait for."""
        for future in self._latest_writes.values():
            future.result()

    def shutdown(self) -> None:
        self._executor.shutdown()

    def _merge(self, shard: StagedShard, span: range, previous_write: Future[None] | None) -> None:
        if previous_write:
            previous_write.result()
        if shard.solved_count:
            old_rows = self._dataset.read_shard(span)
            new_rows = self._dataset.read_shard(shard.span, shard.file)
            indices = np.r_[old_rows.indices, new_rows.indices]
            order = indices.argsort()
            params = old_rows.params + new_rows.params
            content = self._dataset.encode_shard(
                indices[order].tolist(),
                [params[offset] for offset in order],
                np.r_[old_rows.x, new_rows.x][order],
                np.r_[old_rows.y, new_rows.y][order],
            )
            call_with_retries(lambda: shard.file.write(content))
            self._move(shard.file, span)
        else:
            call_with_retries(shard.file.remove)

    def _move(self, file: Location, span: range) -> None:
        """Only the lease's holder publishes, so an orphaned actor cannot duplicate a row."""
        self._lease.require_held()
        target = self._dataset.get_shard_file(span)
        try:
            call_with_retries(lambda: file.move(target))
        except OSError:
            self._lease.require_held()
            # An earlier attempt may have succeeded, with only its response lost.
            if file.exists() or not target.exists():
                raise
