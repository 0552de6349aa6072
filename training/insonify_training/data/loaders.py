"""Load a worker's rows onto its device: the whole dataset if it fits, or else a partition."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal, Self, override

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from insonify_sims.problem import Array, Description, Params, Quantity, is_validation, require
from insonify_training.data.batches import DatasetSplit
from insonify_training.data.dataset import Dataset, Rows
from insonify_training.data.nuisances import fit_nuisances, iterate_params
from insonify_training.seeding import derive_seed
from insonify_training.settings import TrainingSettings

MIN_ROWS = 64
GPU_MEMORY_FRACTION = 0.5
MAX_BUFFER_BYTES = 2**30
"""Rows are independent draws, so a larger buffer would only delay the start of training."""
MAX_VALIDATION_ROWS = 512
TARGET_REUSE = 2
"""The mean number of times that a streamed row is sampled before it is replaced."""
MAX_REUSE = 32
"""The limit on that number when storage is slow. Beyond it, training blocks on reads."""


def get_rank_and_world_size() -> tuple[int, int]:
    """Return this worker's rank and the number of workers, or (0, 1) with no process group."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class Loader:
    """The training and validation splits of one worker, as views of tensors on its device."""

    mode: Literal["whole", "part", "streamed"]
    """Which rows the device holds. A model stores this value as `rows_held`."""

    def __init__(self, training: DatasetSplit, validation: DatasetSplit, dataset_size: int) -> None:
        self.training = training
        self.validation = validation
        self.dataset_size = dataset_size

    def advance(self, example_count: float) -> None:
        """Record that this worker has sampled `example_count` more training examples."""


class InMemoryLoader(Loader):
    """Holds the whole dataset on the device."""

    mode = "whole"

    @classmethod
    def from_arrays(
        cls,
        description: Description,
        x: Array,
        y: Array,
        settings: TrainingSettings,
        device: torch.device,
        params: Sequence[Params] = (),
        indices: Array | None = None,
        has_nuisances: bool = True,
    ) -> Self:
        """Split all rows of a dataset. `y` must already be cropped to `settings.view`.

        `indices` are the rows' indices in the dataset, by default their positions.
        """
        require_min_rows(len(x))
        model_description = fit_nuisances(settings.apply_to(description), params, has_nuisances)
        nuisances = model_description.covariates.encode_nuisances(params)
        arrays = (description.x.to_network_units(x), description.y.to_network_units(y), nuisances)
        columns = [torch.as_tensor(array, device=device) for array in arrays]
        if indices is None:
            indices = np.arange(len(x))
        return cls(
            _create_split(model_description, columns, ~description.is_held_out(indices)),
            _create_split(model_description, columns, is_validation(indices)),
            dataset_size=len(x),
        )


class StreamingLoader(Loader):
    """Holds this worker's partition of the rows, in a ring buffer if it does not fit either.

    Each of `columns` (x, y and the nuisances) holds `buffer_size` training rows, followed by the
    validation rows.

    Args:
        dataset: A finished dataset.
        settings: The training settings.
        device: The device of the tensors.
        max_rows: The number of rows that fit in memory.
        start_step: The step at which training starts or resumes.
    """

    def __init__(
        self,
        dataset: Dataset,
        settings: TrainingSettings,
        device: torch.device,
        max_rows: int,
        start_step: int,
    ) -> None:
        dataset.require_finished()
        self.dataset = dataset
        self.description = fit_nuisances(
            settings.apply_to(dataset.description), iterate_params(dataset), dataset.has_nuisances
        )
        rank, world_size = get_rank_and_world_size()
        self.partition = range(
            dataset.size * rank // world_size, dataset.size * (rank + 1) // world_size
        )
        shards = dataset.list_shards()

        validation_capacity = min(MAX_VALIDATION_ROWS, max_rows // 8)
        training_capacity = max_rows - validation_capacity
        if len(self.partition) <= training_capacity:
            self.mode = "part"
            is_held_out = self.description.is_held_out(
                dataset.select_solved(np.array(self.partition))
            )
            self.buffer_size = int(np.count_nonzero(~is_held_out))
        else:
            self.mode = "streamed"
            target_size = MAX_BUFFER_BYTES // self.description.row_bytes
            self.buffer_size = min(training_capacity, max(target_size, 16 * settings.batch_size))

        # Only rank 0 validates.
        validation = self._read_validation_rows(shards, validation_capacity if rank == 0 else 0)
        row_count = self.buffer_size + len(validation[0])
        self.columns = _allocate_columns(row_count, self.description, device)
        for buffer, rows in zip(self.columns, validation, strict=True):
            buffer[self.buffer_size :] = rows
        is_training = np.arange(row_count) < self.buffer_size
        super().__init__(
            _create_split(self.description, self.columns, is_training),
            _create_split(self.description, self.columns, ~is_training),
            dataset.row_count,
        )

        partition_shards = [
            span
            for span in shards
            if span.stop > self.partition.start and span.start < self.partition.stop
        ]
        # The seed includes the step, so that a resumed run does not start with the same shards.
        rng = np.random.default_rng(derive_seed(settings.seed, rank, start_step))
        self._shard_order = _cycle_shuffled(partition_shards, rng)
        self._executor = ThreadPoolExecutor(1)
        self.rows_read = 0
        self.rows_due = 0.0
        """The number of rows that must be replaced to keep the reuse at `TARGET_REUSE`."""
        self.next_shard = self._prefetch_shard()
        while self.rows_read < self.buffer_size:
            self._insert_next_shard()

    @override
    def advance(self, example_count: float) -> None:
        if self.mode != "streamed":
            return
        self.rows_due += example_count / TARGET_REUSE
        while self.rows_due > 0:
            must_block = self.rows_due * TARGET_REUSE > MAX_REUSE * self.buffer_size
            if not (must_block or self.next_shard.done()):
                break
            row_count = self._insert_next_shard()
            self.rows_due -= row_count * (MAX_REUSE / TARGET_REUSE if must_block else 1)

    def _prefetch_shard(self) -> Future[list[Tensor]]:
        return self._executor.submit(self._read_training_rows, next(self._shard_order))

    def _insert_next_shard(self) -> int:
        """Overwrite the oldest rows with the prefetched shard, and return the number of rows."""
        columns = self.next_shard.result()
        self.next_shard = self._prefetch_shard()
        # A shard may be larger than the buffer.
        row_count = min(len(columns[0]), self.buffer_size)
        start = self.rows_read % self.buffer_size
        tail_count = min(row_count, self.buffer_size - start)
        # Copy in place, because a CUDA graph holds the buffers' addresses.
        for buffer, rows in zip(self.columns, columns, strict=True):
            buffer[start : start + tail_count] = rows[:tail_count]
            buffer[: row_count - tail_count] = rows[tail_count:row_count]
        self.rows_read += row_count
        return row_count

    def _read_training_rows(self, span: range) -> list[Tensor]:
        rows = self.dataset.read_shard(span)
        in_partition = (rows.indices >= self.partition.start) & (rows.indices < self.partition.stop)
        offsets = np.flatnonzero(in_partition & ~self.description.is_held_out(rows.indices))
        if len(offsets) > self.buffer_size:
            offsets = np.random.default_rng([span.start, self.rows_read]).permutation(offsets)
        return self._select_rows(rows, offsets)

    def _read_validation_rows(self, shards: list[range], max_rows: int) -> list[Tensor]:
        """Read the dataset's first validation rows, which do not depend on the world size."""
        chunks = [_allocate_columns(0, self.description, "cpu")]
        remaining_count = max_rows
        for span in shards:
            if not remaining_count:
                break
            if is_validation(np.array(span)).any():
                rows = self.dataset.read_shard(span)
                offsets = np.flatnonzero(is_validation(rows.indices))[:remaining_count]
                chunks.append(self._select_rows(rows, offsets))
                remaining_count -= len(offsets)
        return [torch.cat(column) for column in zip(*chunks, strict=True)]

    def _select_rows(self, rows: Rows, offsets: Array) -> list[Tensor]:
        x = self.description.x.to_network_units(rows.x)
        y = self.description.y.to_network_units(self.description.crop_to_view(rows.y))
        nuisances = self.description.covariates.encode_nuisances(rows.params)
        return [torch.from_numpy(array[offsets]) for array in (x, y, nuisances)]


def create_loader(
    dataset: Dataset, settings: TrainingSettings, device: torch.device, memory: int, step: int = 0
) -> Loader:
    """Return a loader that holds at most `memory` bytes of rows, for training from `step`.

    All workers of a process group must call this, and they choose the same class of loader.
    """
    description = settings.apply_to(dataset.description)
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        memory = min(memory, int(GPU_MEMORY_FRACTION * free_bytes))
    max_rows = torch.tensor(memory // description.row_bytes, device=device)
    if dist.is_initialized():
        dist.all_reduce(max_rows, dist.ReduceOp.MIN)
    if dataset.row_count <= max_rows:
        rows = dataset.read(settings.view)
        return InMemoryLoader.from_arrays(
            dataset.description,
            rows.x,
            rows.y,
            settings,
            device,
            rows.params,
            rows.indices,
            dataset.has_nuisances,
        )
    _, world_size = get_rank_and_world_size()
    require_memory(dataset, settings, memory, world_size)
    return StreamingLoader(dataset, settings, device, int(max_rows), step)


def require_min_rows(row_count: int) -> None:
    """Raise `InputError` if a dataset of `row_count` rows is too small to train on."""
    require(
        row_count >= MIN_ROWS, f"Training needs at least {MIN_ROWS} simulations, got {row_count}."
    )


def require_memory(
    dataset: Dataset, settings: TrainingSettings, memory: float, worker_count: int
) -> None:
    """Raise `InputError` if `memory` bytes per worker are too few even for streaming."""
    min_rows = min(dataset.size, max(4 * MIN_ROWS, 2 * settings.batch_size // worker_count))
    required_bytes = min_rows * settings.apply_to(dataset.description).row_bytes
    require(
        memory >= required_bytes,
        f"A worker needs memory for at least {min_rows} rows, {required_bytes / 1e9:.2g} GB; "
        f"it has {memory / 1e9:.2g} GB.",
    )


def _create_split(description: Description, columns: list[Tensor], mask: Array) -> DatasetSplit:
    x, y, nuisances = columns
    rows = torch.as_tensor(np.flatnonzero(mask), device=x.device)
    return DatasetSplit(description, x, y, rows, nuisances)


def _allocate_columns(
    row_count: int, description: Description, device: torch.device | str
) -> list[Tensor]:
    x, y = (_allocate_rows(row_count, quantity, device) for quantity in description.stored)
    return [x, y, torch.empty(row_count, description.covariates.nuisance_size, device=device)]


def _allocate_rows(row_count: int, quantity: Quantity, device: torch.device | str) -> Tensor:
    rows = np.empty((row_count, *quantity.shape), quantity.network_dtype)
    return torch.as_tensor(rows, device=device)


def _cycle_shuffled(shards: list[range], rng: np.random.Generator) -> Iterator[range]:
    """Yield `shards` endlessly, in a new random order in every epoch."""
    while True:
        for index in rng.permutation(len(shards)):
            yield shards[index]
