"""Shuffle imported pairs.

Files are often sorted, as by a parameter sweep, but a dataset's rows must be independent draws.
"""

import tempfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from insonify.core.workspace import get_workspace
from insonify.datasets.ingestion.pair_files import Block
from insonify_sims.problem import Array, Description, is_test, is_validation
from insonify_training.data.dataset import SHARD_BYTES

MIN_GROUP_COUNT = 64
"""With fewer distinct x, the prior is discrete, and each of its values is needed for training."""


class Shard(NamedTuple):
    span: range
    x: Array
    y: Array


def assign_rows(x_hashes: Array) -> Array:
    """Return each pair's row index. Pairs with equal x go to the same split, to prevent leakage."""
    rng = np.random.default_rng(0)
    rows = np.arange(len(x_hashes))
    if len(np.unique(x_hashes)) >= MIN_GROUP_COUNT:
        pair_order = np.argsort(x_hashes, kind="stable")
    else:
        pair_order = rng.permutation(rows)
    validation_mask = is_validation(rows)
    test_mask = is_test(rows)
    split_masks = (validation_mask, ~validation_mask & ~test_mask, test_mask)
    row_indices = np.empty_like(rows)
    # Only the two groups at the boundaries between splits are divided.
    row_indices[pair_order] = np.concatenate([rng.permutation(rows[mask]) for mask in split_masks])
    return row_indices


def shuffle_into_shards(
    blocks: Iterable[Block], row_indices: Array, description: Description
) -> Iterator[Shard]:
    """Move each pair to its row through a temporary file, so that memory use is bounded."""
    x, y = description.x, description.y
    row_dtype = np.dtype([("x", x.dtype, x.shape), ("y", y.dtype, y.shape)])
    with tempfile.TemporaryFile(dir=get_workspace()) as file:
        remaining_indices = iter(row_indices)
        for block in blocks:
            for x_row, y_row, row_index in zip(block.x, block.y, remaining_indices, strict=False):
                file.seek(int(row_index) * row_dtype.itemsize)
                file.write(x_row.tobytes() + y_row.tobytes())
        file.seek(0)
        shard_size = max(1, SHARD_BYTES // 2 // row_dtype.itemsize)
        for start in range(0, len(row_indices), shard_size):
            rows = np.frombuffer(file.read(shard_size * row_dtype.itemsize), row_dtype)
            yield Shard(range(start, start + len(rows)), rows["x"], rows["y"])
