"""Dynamic batching: one thread merges the chunks of many requests into shared network calls."""

import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from insonify.serving.errors import QueueFullError
from insonify.serving.metrics import MetricsRecorder
from insonify.serving.settings import ServiceSettings
from insonify_sims.problem import Array
from insonify_training.diffusion.batching import Chunk, SamplingRequest, sample_chunks, take_chunks
from insonify_training.settings import SamplerSettings


@dataclass(eq=False)
class QueueEntry:
    """A sampling request in the queue, with the future of its samples."""

    request: SamplingRequest
    sampler: SamplerSettings
    future: Future[Array] = field(default_factory=Future)

    @property
    def sample_count(self) -> int:
        return len(self.request.y) * self.request.n

    @property
    def is_large(self) -> bool:
        """Whether it needs more than two network calls."""
        return self.sample_count > 2 * self.request.max_call_size

    def can_batch_with(self, other: QueueEntry) -> bool:
        return self.request.network is other.request.network and self.sampler == other.sampler

    def resolve_future(self) -> None:
        """Set the future to the request's samples, or to the error that reading them raises."""
        try:
            samples = self.request.get_samples().numpy()
        except Exception as error:
            self.reject_future(error)
            return
        # The future is canceled if the client has disconnected.
        with suppress(InvalidStateError):
            self.future.set_result(samples)

    def reject_future(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


class Batcher:
    """A queue of sampling requests, and the thread that runs them in batches.

    Priority alternates between small and large requests. Other requests with the same network
    and sampler fill the batch. A small request thus waits for at most one batch of a large one.
    """

    def __init__(self, settings: ServiceSettings, recorder: MetricsRecorder) -> None:
        self._settings = settings
        self._recorder = recorder
        self._queue: list[QueueEntry] = []
        self._queue_changed = threading.Condition()
        self._prefer_large = False
        threading.Thread(target=self._run_loop, daemon=True).start()

    def submit(self, request: SamplingRequest, sampler: SamplerSettings) -> Future[Array]:
        """Queue a request, and return the future of its samples, `[batch, n, *x.shape]`.

        Canceling the future drops the chunks that have not run.
        """
        entry = QueueEntry(request, sampler)
        with self._queue_changed:
            if entry.is_large:
                self._require_capacity(entry)
            self._queue.append(entry)
            self._queue_changed.notify()
        return entry.future

    def get_pending_entries(self) -> list[QueueEntry]:
        return [entry for entry in self._queue if not entry.future.done()]

    def _require_capacity(self, large_entry: QueueEntry) -> None:
        """Limit large requests to half of `max_requests`, so that small ones are still accepted."""
        large_entries = [entry for entry in self.get_pending_entries() if entry.is_large]
        queued_samples = sum(entry.sample_count for entry in large_entries)
        max_large_requests = (self._settings.max_requests + 1) // 2
        if (
            len(large_entries) >= max_large_requests
            or queued_samples + large_entry.sample_count > self._settings.max_waiting_samples
        ):
            raise QueueFullError(
                f"The queue is full: {len(large_entries)} large requests wait for "
                f"{queued_samples:,} samples. Try again shortly."
            )

    def _run_loop(self) -> None:
        torch.set_flush_denormal(True)
        while True:
            self._run_batch(*self._take_next_batch())

    def _take_next_batch(self) -> tuple[list[QueueEntry], list[Chunk]]:
        with self._queue_changed:
            while not (pending := self.get_pending_entries()):
                self._queue = []
                self._queue_changed.wait()
            self._prefer_large = not self._prefer_large
            pending.sort(key=lambda entry: entry.is_large != self._prefer_large)
            candidates = pending if self._settings.batching else pending[:1]
            compatible = [entry for entry in candidates if entry.can_batch_with(pending[0])]
            chunks = take_chunks(entry.request for entry in compatible)
            scheduled = {chunk.request for chunk in chunks}
            # A large request moves to the back after each batch; a small one keeps its position.
            self._queue = sorted(
                pending, key=lambda entry: entry.is_large and entry.request in scheduled
            )
            return [entry for entry in compatible if entry.request in scheduled], chunks

    def _run_batch(self, entries: list[QueueEntry], chunks: list[Chunk]) -> None:
        self._recorder.record_batch(len(entries), sum(chunk.size for chunk in chunks))
        try:
            sample_chunks(chunks, entries[0].sampler)
        except Exception as error:
            if len(entries) == 1:
                entries[0].reject_future(error)
                return
            # Retry each request separately, so that only the one that caused the error fails.
            for entry in entries:
                entry_chunks = [chunk for chunk in chunks if chunk.request is entry.request]
                self._run_batch([entry], entry_chunks)
            return
        for entry in entries:
            if not entry.request.pending or not entry.request.is_finite:
                entry.resolve_future()
