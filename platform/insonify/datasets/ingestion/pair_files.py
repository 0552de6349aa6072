"""Treat several files as one sequence of validated pairs."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from insonify.core.progress import show_progress
from insonify.datasets.ingestion.readers import Column, PairReader, open_reader
from insonify.datasets.ingestion.settings import ImportSettings, Side
from insonify.datasets.ingestion.units import require_consistent_units
from insonify_sims.problem import Array, Description, InputError, Mirror, Params, Quantity, require
from insonify_training.data.dataset import MAX_ROWS, SHARD_BYTES


class Block(NamedTuple):
    """Consecutive pairs, as arrays of shape [pairs, *quantity.shape]."""

    x: Array
    y: Array


class PairFiles:
    """The constructor reads only the files' metadata, from which it derives `description`."""

    def __init__(self, paths: list[Path], settings: ImportSettings) -> None:
        self._paths = paths
        self._settings = settings
        x_names = settings.get_variable_names("x")
        self._x_variable_count = len(x_names)
        self._names = [*x_names, *settings.get_variable_names("y")]
        pair_counts = []
        columns_by_path: dict[Path, list[Column]] = {}
        for path in paths:
            with self._open_reader(path) as reader:
                pair_counts.append(reader.pair_count)
                columns_by_path[path] = reader.columns
            self._require_equal_shapes(reader.columns, columns_by_path[paths[0]], path)
        self._file_offsets = np.cumsum([0, *pair_counts])
        self.pair_count = sum(pair_counts)
        require(
            self.pair_count <= MAX_ROWS,
            f"The files hold {self.pair_count:,} pairs; the limit is {MAX_ROWS:,}.",
        )
        self.description = self._build_description(columns_by_path)

    def read_blocks(self, progress_label: str, description: Description) -> Iterator[Block]:
        """Yield all pairs in file order and in the dtypes of `description`, with a progress bar."""
        block_size = max(1, SHARD_BYTES // 4 // description.row_bytes)
        with show_progress(progress_label, self.pair_count) as update_bar:
            for path in self._paths:
                for block in self._read_file(path, block_size, description):
                    yield block
                    update_bar(advance=len(block.x))

    def locate_pairs(self, pair_indices: Array) -> list[Params]:
        """Return each pair's file name and index within that file."""
        file_indices = np.searchsorted(self._file_offsets, pair_indices, "right") - 1
        local_indices = pair_indices - self._file_offsets[file_indices]
        return [
            {"file": self._paths[file_index].name, "pair": local_index}
            for file_index, local_index in zip(file_indices, local_indices, strict=True)
        ]

    def _open_reader(self, path: Path) -> AbstractContextManager[PairReader]:
        is_only_file = len(self._paths) == 1
        return open_reader(path, self._names, self._settings.pairs, is_only_file)

    def _require_equal_shapes(
        self, columns: list[Column], first_columns: list[Column], path: Path
    ) -> None:
        for name, column, first_column in zip(self._names, columns, first_columns, strict=True):
            require(
                column.shape == first_column.shape,
                f"One {name} has shape {column.shape} in {path}, but {first_column.shape} in "
                f"{self._paths[0]}.",
            )

    def _build_description(self, columns_by_path: dict[Path, list[Column]]) -> Description:
        settings = self._settings
        x_count = self._x_variable_count
        # A variable is complex if it is complex in any file.
        columns = [
            max(versions, key=lambda column: column.is_complex)
            for versions in zip(*columns_by_path.values(), strict=True)
        ]
        x = _build_quantity("x", columns[:x_count], settings).with_support(
            bounds=settings.x_bounds,
            integers=settings.x_integers,
            ordered=settings.x_ordered,
            simplex=settings.x_simplex,
        )
        y = _build_quantity("y", columns[x_count:], settings)
        expected_units = [*_list_units(x, x_count), *_list_units(y, len(columns) - x_count)]
        require_consistent_units(columns_by_path, self._names, expected_units)
        symmetries = (Mirror(),) if settings.mirror else ()
        description = Description(settings.name, x, y, symmetries=symmetries, origin="imported")
        return replace(
            description, noise=settings.build_noise(y), model_errors=settings.model_errors
        )

    def _read_file(self, path: Path, block_size: int, description: Description) -> Iterator[Block]:
        x_count = self._x_variable_count
        support = description.x.support
        with self._open_reader(path) as reader:
            offset = 0
            for arrays in reader.read_blocks(block_size):
                x = _join_arrays(arrays[:x_count], description.x, reader.columns[0], path, offset)
                y = _join_arrays(arrays[x_count:], description.y, reader.columns[-1], path, offset)
                if support and (violation := support.find_violation(x)):
                    pair_number = offset + violation.row_index + 1
                    raise InputError(
                        f"Pair {pair_number} of {path} has {violation.message}: correct the pair, "
                        "or the declaration."
                    )
                yield Block(x, y)
                offset += len(x)


def _build_quantity(side: Side, columns: list[Column], settings: ImportSettings) -> Quantity:
    shapes = {column.shape for column in columns}
    require(len(shapes) == 1, f"The variables of {side} must have one shape, got {shapes}.")
    shape = shapes.pop()
    require(
        len(shape) < 2 or not getattr(settings, f"{side}_shape"),
        f"{side}_shape is for flat arrays, but one {side} has shape {shape}.",
    )
    quantity = settings.build_quantity(side, shape, any(column.is_complex for column in columns))
    require(
        math.prod(quantity.shape) == len(columns) * math.prod(shape),
        f"{side}_shape is {quantity.shape}, but one {side} has shape {shape}.",
    )
    return quantity


def _list_units(quantity: Quantity, variable_count: int) -> list[str]:
    """Return the unit of each variable that the quantity is made of."""
    return list(quantity.units) if variable_count > 1 else [quantity.unit]


def _join_arrays(
    arrays: list[Array], quantity: Quantity, column: Column, path: Path, offset: int
) -> Array:
    """Join a block's variables as [pairs, *quantity.shape], and require finite float32 values.

    `offset` is the index of the block's first pair in its file.
    """
    require(
        all(array.shape[1:] == column.shape for array in arrays),
        f"The pairs in {path} differ in shape.",
    )
    variable_shape = quantity.shape[1:] if len(arrays) > 1 else quantity.shape
    if len(column.shape) == 1 and column.from_matlab:
        # MATLAB flattens in column-major order.
        arrays = [array.reshape(len(array), *variable_shape, order="F") for array in arrays]
    elif len(column.shape) > 1 and column.shape != variable_shape:
        # The channels are stored last.
        arrays = [np.moveaxis(array, -1, 1) for array in arrays]
    values = np.stack(arrays, axis=1).reshape(len(arrays[0]), -1)
    is_finite = (np.abs(values) <= np.finfo(np.float32).max).all(axis=1)
    require(
        is_finite.all(),
        f"Pair {offset + is_finite.argmin() + 1} of {path} has a value of {quantity.name} that is "
        "missing or infinite.",
    )
    return values.astype(quantity.dtype, "C").reshape(-1, *quantity.shape)
