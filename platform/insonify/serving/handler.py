"""The state of one replica, and its path from a request's body to an encoded posterior."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from insonify.inference.http_protocol import JSON_MEDIA_TYPE, NUMPY_MEDIA_TYPE
from insonify.inference.model import Model, ValidatedRequest
from insonify.serving.batcher import Batcher
from insonify.serving.media_types import FORM_MEDIA_TYPE
from insonify.serving.metrics import MetricsRecorder, ReplicaReport, RequestRecord
from insonify.serving.model_cache import ModelCache, ModelSource
from insonify.serving.request_parsing import parse_request
from insonify.serving.schemas import RequestOptions
from insonify.serving.serialization import EncodedResponse, encode_posterior
from insonify.serving.settings import ServiceSettings
from insonify_sims.problem import require
from insonify_training.diffusion.batching import SamplingRequest

MAX_JSON_VALUES = 2**22


class RequestBody(NamedTuple):
    content: bytes
    content_type: str
    response_type: str
    """The media type that was negotiated for the response."""


class RequestHandler:
    """A replica's models, sampling queue and metrics. It does not depend on Ray."""

    def __init__(self, sources: Sequence[ModelSource], settings: ServiceSettings) -> None:
        self.settings = settings
        self.model_cache = ModelCache(sources)
        self.recorder = MetricsRecorder()
        self._batcher = Batcher(settings, self.recorder)
        # Matplotlib is not thread-safe.
        self._plot_executor = ThreadPoolExecutor(1)

    async def sample_posterior(
        self, model: Model, body: RequestBody, query_options: RequestOptions, record: RequestRecord
    ) -> EncodedResponse:
        """Validate, sample and encode, and add the result's counts to `record`."""
        request, options = await asyncio.to_thread(
            self._validate_request, model, body, query_options
        )
        y = torch.from_numpy(request.batch)
        sampling_request = SamplingRequest(
            model.core.network, y, request.n, request.seed, request.covariates
        )
        samples = await asyncio.wrap_future(self._batcher.submit(sampling_request, request.sampler))
        posterior = model.build_posterior(request, samples)
        executor = self._plot_executor if body.response_type == FORM_MEDIA_TYPE else None
        response = await asyncio.get_running_loop().run_in_executor(
            executor, encode_posterior, posterior, body.response_type, options.samples
        )
        record.sample_count = len(y) * request.n
        record.has_warning = bool(posterior.warning)
        return response

    def collect_report(self, replica_id: str) -> ReplicaReport:
        """Return the replica's gauges, and the events since the previous call."""
        return ReplicaReport(
            replica_id=replica_id,
            requests=self.recorder.drain_requests(),
            batches=self.recorder.drain_batches(),
            stale_names=self.model_cache.get_stale_names(),
            waiting_count=len(self._batcher.get_pending_entries()),
        )

    def _validate_request(
        self, model: Model, body: RequestBody, query_options: RequestOptions
    ) -> tuple[ValidatedRequest, RequestOptions]:
        """Run every check before queuing, so that an invalid request never joins a batch."""
        measurement, options = parse_request(
            body.content, body.content_type, query_options, model, self.settings.max_body_bytes
        )
        batch, _ = model.description.to_batch(measurement.values)
        sample_count = len(batch) * options.n
        require(
            sample_count <= self.settings.max_samples,
            f"{sample_count:,} samples are over the limit of {self.settings.max_samples:,} in a "
            "request (max_samples): reduce n or the batch size.",
        )
        if body.response_type == JSON_MEDIA_TYPE:
            # A mean and a std for each measurement.
            array_count = 2 * len(batch) + (sample_count if options.samples else 0)
            _require_json_size(array_count * model.description.x.float_count)
        sampler = model.resolve_sampler_settings(options.sampler)
        request = model.validate_request(
            measurement, options.n, options.seed, sampler, options.allow_atypical
        )
        return request, options


def _require_json_size(value_count: int) -> None:
    require(
        value_count <= MAX_JSON_VALUES,
        f"The response would have {value_count:,} numbers, over the limit of {MAX_JSON_VALUES:,} "
        f"in JSON: reduce n or the batch size, or send the header Accept: {NUMPY_MEDIA_TYPE}.",
    )
