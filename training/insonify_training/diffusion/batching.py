"""Sampling requests, split into chunks that share network calls with those of other requests.

A chunk has its own noise and encoding, so its samples do not depend on the rest of the call.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from insonify_sims.problem import require
from insonify_training.data.units import to_network_units, to_physical_units
from insonify_training.diffusion.samplers import Denoiser, run_sampler
from insonify_training.nn.cuda_graphs import capture_denoiser
from insonify_training.nn.records import TensorRecord, map_tensors
from insonify_training.nn.score_network import DirectSampler, ScoreNetwork
from insonify_training.seeding import create_generator
from insonify_training.settings import SamplerSettings

MAX_CALL_FLOATS = {"cpu": 2**19, "cuda": 2**26}
"""The largest activation of one network call. A CPU is fastest when it stays in cache."""
MIN_CALL_ROWS = 4
"""MKL multiplies fewer rows with other kernels, whose rounding could flip a pixel."""


class SampleRange(NamedTuple):
    """Consecutive samples of one measurement."""

    measurement_index: int
    start: int
    size: int


class SamplingRequest:
    """`n` samples for each of a batch of measurements. Both are in physical units."""

    def __init__(
        self,
        network: ScoreNetwork[Any],
        y: Tensor,
        n: int,
        seed: int,
        covariates: Tensor | None = None,
    ) -> None:
        x = network.description.x
        self.network = network
        self.y = to_network_units(y, network.description.y)
        if covariates is None:
            covariates = torch.zeros(len(y), network.description.covariates.size)
        self.covariates = covariates
        self.n = n
        self.seed = seed
        self.device = next(network.parameters()).device
        sample_floats = math.prod(x.shape) * network.traits.floats_per_pixel
        self.max_call_size = max(1, MAX_CALL_FLOATS[self.device.type] // sample_floats)
        self.pending = deque(
            SampleRange(index, start, min(self.max_call_size, n - start))
            for index in range(len(y))
            for start in range(0, n, self.max_call_size)
        )
        self.samples = torch.empty(len(y), n, *x.shape, dtype=getattr(torch, x.dtype.name))
        self.is_finite = True
        self._encoded_index = -1
        self._encoded = TensorRecord()
        self._direct_samplers: dict[int, DirectSampler | None] = {}

    def get_samples(self) -> Tensor:
        require(
            self.is_finite,
            "Sampling gave values that are not finite: check that the measurement is in "
            f"{self.network.description.y.unit}, and any sampler settings that you changed.",
        )
        return self.samples

    def store_samples(self, samples: SampleRange, values: Tensor) -> None:
        """Convert a network's samples to physical units, and project them into x's support."""
        x = self.network.description.x
        values = to_physical_units(values, x)
        if x.support:
            values = torch.from_numpy(x.support.project(values.cpu().numpy()))
        index, start, size = samples
        self.samples[index, start : start + size] = values

    def sample_directly(self, samples: SampleRange) -> bool:
        """Store samples from the network's direct sampler. Return False if it does not apply."""
        index, start, size = samples
        if index not in self._direct_samplers:
            y = self.y[index, None].to(self.device)
            covariates = self.covariates[index, None].to(self.device)
            generator = create_generator(self.device, self.seed, index)
            sampler = self.network.create_direct_sampler(y, covariates, generator)
            self._direct_samplers = {index: sampler}
        if (draw_samples := self._direct_samplers[index]) is None:
            return False
        values = draw_samples(size, create_generator(self.device, self.seed, index, start))
        self.store_samples(samples, values)
        self.is_finite &= bool(values.isfinite().all())
        return True

    def build_condition(self, samples: SampleRange) -> TensorRecord:
        """Return a row for each sample. The latest measurement's encoding is cached."""
        count = min(self.n, self.network.traits.test_time_augmentations)
        if self._encoded_index != samples.measurement_index:
            y = self.y[samples.measurement_index, None].to(self.device)
            covariates = self.covariates[samples.measurement_index, None].to(self.device)
            self._encoded = self.network.encode_augmented(y, count, covariates)
            self._encoded_index = samples.measurement_index
        if count == 1:
            return _repeat_first_row(self._encoded, samples.size)
        rows = torch.arange(samples.start, samples.start + samples.size, device=self.device) % count
        return map_tensors(lambda tensor: tensor[rows], self._encoded)


class Chunk(NamedTuple):
    request: SamplingRequest
    samples: SampleRange

    @property
    def size(self) -> int:
        return self.samples.size


def take_chunks(requests: Iterable[SamplingRequest]) -> list[Chunk]:
    """Take as many chunks as fit in one call, from requests on one network, in their order."""
    chunks = []
    row_count = 0
    for request in requests:
        while request.pending and row_count + request.pending[0].size <= request.max_call_size:
            chunks.append(Chunk(request, request.pending.popleft()))
            row_count += chunks[-1].size
    return chunks


@torch.inference_mode()
def sample_chunks(chunks: Sequence[Chunk], settings: SamplerSettings) -> None:
    """Sample the chunks together, and store each one's samples in its request."""
    if settings.sampler == "importance":
        chunks = [chunk for chunk in chunks if not chunk.request.sample_directly(chunk.samples)]
    if chunks:
        _diffuse_chunks(chunks, settings)


def _diffuse_chunks(chunks: Sequence[Chunk], settings: SamplerSettings) -> None:
    network = chunks[0].request.network
    device = chunks[0].request.device
    sizes = [chunk.size for chunk in chunks]
    row_count = sum(sizes)
    conditions = [request.build_condition(samples) for request, samples in chunks]
    padding = min(MIN_CALL_ROWS, chunks[0].request.max_call_size) - row_count
    if padding > 0:
        conditions.append(_repeat_first_row(conditions[0], padding))
    condition = conditions[0]
    if len(conditions) > 1:
        condition = map_tensors(lambda *tensors: torch.cat(tensors), *conditions)
    condition = network.widen(condition, settings.widening)
    generators = [
        create_generator(device, request.seed, samples.measurement_index, samples.start)
        for request, samples in chunks
    ]

    def draw_normal(shape: Sequence[int]) -> Tensor:
        noise = torch.zeros(row_count + max(padding, 0), *shape, device=device)
        for rows, generator in zip(noise[:row_count].split(sizes), generators, strict=True):
            rows.normal_(generator=generator)
        return noise

    condition = network.draw_latents(condition, draw_normal)
    mean = network.compute_initial_mean(condition)
    draw_noise = partial(draw_normal, mean.shape[1:])
    state = run_sampler(_bind_denoiser(network, condition, mean), mean, draw_noise, settings)
    x = network.decode_samples(state, state.new_full((1,), settings.sigmas[-1]), condition)
    is_finite = state.flatten(1).sum(dim=1).isfinite().cpu()
    results = zip(
        chunks, x[:row_count].split(sizes), is_finite[:row_count].split(sizes), strict=True
    )
    for (request, samples), values, flags in results:
        request.store_samples(samples, values)
        request.is_finite &= bool(flags.all())


def _repeat_first_row(condition: TensorRecord, count: int) -> TensorRecord:
    return map_tensors(lambda tensor: tensor[:1].expand(count, *tensor.shape[1:]), condition)


def _bind_denoiser(network: ScoreNetwork[Any], condition: TensorRecord, mean: Tensor) -> Denoiser:
    if mean.is_cuda and network.traits.supports_cuda_graph:
        return capture_denoiser(lambda x, sigma: network.denoise(x, sigma, condition), mean)
    return lambda x, sigma: network.denoise(x, x.new_full((1,), sigma), condition)
