"""The dataset format: a directory with a manifest and Parquet shards of consecutive rows."""

import hashlib
import io
import json
import re
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike

from insonify_sims.problem import (
    FULL_VIEW,
    Array,
    Description,
    Params,
    Quantity,
    StorageError,
    decode_description,
    encode_description,
    summarize_error,
)
from insonify_training.data.lost_prior import FailureSample, LostPrior
from insonify_training.storage.json_files import open_versioned_json, to_json_value
from insonify_training.storage.paths import LocalPath, Location
from insonify_training.storage.retry import call_with_retries

FORMAT_VERSION = 1
MANIFEST_FILENAME = "_manifest.json"
FAILURES_FILENAME = "_failures.json"
FAILURE_SAMPLE_FILENAME = "_lost_prior.npz"
MAX_ROWS = 10**8
SHARD_BYTES = 2**25
"""The limit on a shard's uncompressed size."""
READER_THREAD_COUNT = 2
SHARD_NAME_PATTERN = re.compile(r"rows-(\d+)-(\d+)\.parquet")
"""The groups are the indices of the shard's first and last row, counting rows that failed."""


class DamagedShardError(StorageError):
    """A shard was read completely, but does not hold the rows that its name declares."""


class Rows(NamedTuple):
    """Rows of a dataset. The arrays x and y include any margin."""

    indices: Array
    """The index of each row in the dataset."""
    params: list[Params]
    """The parameters that the prior drew for each row, other than x."""
    x: Array
    """The unknowns [row, *x.shape], in x's unit."""
    y: Array
    """The measurements [row, *y.shape], in y's unit. Declared noise is not included."""


@dataclass(frozen=True)
class Dataset:
    """Pairs (x, y) in a directory or an object store. Get one from `Dataset.open`."""

    folder: Location
    """The directory that holds the manifest and the shards."""
    description: Description
    """The shapes, units and noise of the rows."""
    seed: int
    """The seed from which the rows are drawn."""
    size: int
    """The requested number of rows. The shards' names show which of them exist."""
    libraries: dict[str, str]
    """The version of each library that produced the rows."""
    source: str = ""
    """The `file.py:object` from which the user's problem was last loaded."""
    lost_prior: LostPrior | None = None
    """The account of the solves that failed, if any did. No shard holds their rows."""
    is_pending: bool = False
    """Whether a campaign has started and has not yet accounted for every row."""
    has_nuisances: bool = False
    """Whether the prior draws x itself and further parameters, which thus do not determine x."""

    @classmethod
    def open(cls, source: "str | Path | Location | Dataset") -> Self:
        """Read a dataset's manifest.

        Args:
            source: The dataset's directory or s3:// URI, or a dataset to reopen.

        Returns:
            The dataset. No rows are read yet.

        Raises:
            StorageError: If the manifest is missing, damaged or in a newer format.
            InputError: If `source` is an invalid URI, or the dataset's modality is not installed.
        """
        directory = source.folder if isinstance(source, Dataset) else Location.parse(source)
        manifest_file = directory / MANIFEST_FILENAME
        if not manifest_file.exists():
            raise StorageError(f"{directory} is not a dataset: it has no {MANIFEST_FILENAME}.")
        with open_versioned_json(manifest_file, FORMAT_VERSION) as manifest:
            return cls(
                directory,
                decode_description(manifest["description"]),
                seed=int(manifest["seed"]),
                size=int(manifest["size"]),
                libraries=manifest["libraries"],
                source=manifest["source"],
                lost_prior=LostPrior.from_record(manifest.get("lost_prior")),
                is_pending=manifest.get("pending", False),
                has_nuisances=manifest.get("has_nuisances", False),
            )

    @property
    def path(self) -> Path | str:
        """The directory's local path, or its URI."""
        return Path(str(self.folder)) if isinstance(self.folder, LocalPath) else str(self.folder)

    @property
    def row_count(self) -> int:
        """The number of rows once it is finished: `size` less those whose solves failed."""
        return self.size - (self.lost_prior.failed_count if self.lost_prior else 0)

    @property
    def digest(self) -> str:
        """A hash that identifies the rows, regardless of their location and sharding."""
        identity = [encode_description(self.description), self.seed, self.size]
        if self.lost_prior:
            identity.append(self.row_count)
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]

    def read(self, view: str = FULL_VIEW, indices: Array | None = None) -> Rows:
        """Read rows into memory.

        Args:
            view: The name of the view to which y is cropped.
            indices: The indices of the rows, in ascending order. By default, all rows. Those whose
                solves failed are left out.

        Returns:
            The rows' `indices`, `params`, `x` [row, *x.shape] and `y` [row, *y.shape].

        Raises:
            StorageError: If the dataset is unfinished, or a shard is damaged.
            InputError: If the problem has no such view.
        """
        self.require_finished()
        description = self.description.with_view(view)
        row_indices = self.select_solved(np.arange(self.size) if indices is None else indices)
        x, y = (
            np.empty((len(row_indices), *quantity.shape), quantity.dtype)
            for quantity in description.stored
        )

        def copy_from_shard(span: range) -> list[Params]:
            destination = slice(*np.searchsorted(row_indices, [span.start, span.stop]))
            expected_indices = row_indices[destination]
            if not len(expected_indices):
                return []
            shard = self.read_shard(span)
            offsets = np.flatnonzero(np.isin(shard.indices, expected_indices))
            if len(offsets) < len(expected_indices):
                raise self._create_damage_error(self.get_shard_file(span), "it lacks rows")
            # Indexing with an array would make one more copy of a whole shard.
            selection = slice(None) if len(offsets) == len(shard.indices) else offsets
            x[destination] = shard.x[selection]
            y[destination] = description.crop_to_view(shard.y[selection])
            return [shard.params[offset] for offset in offsets]

        with ThreadPoolExecutor(READER_THREAD_COUNT) as executor:
            params = list(chain.from_iterable(executor.map(copy_from_shard, self.list_shards())))
        return Rows(row_indices, params, x, y)

    def select_solved(self, indices: Array) -> Array:
        """Return the row `indices` without those whose solves failed."""
        if not self.lost_prior:
            return indices
        return indices[~np.isin(indices, self.read_failure_sample().failed_indices)]

    def read_failure_sample(self) -> FailureSample:
        """Read the file that accompanies `lost_prior`. Raise `StorageError` if it is damaged."""
        file = self.folder / FAILURE_SAMPLE_FILENAME
        try:
            with np.load(io.BytesIO(call_with_retries(file.read))) as arrays:
                return FailureSample(**arrays)
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile) as error:
            raise self._create_damage_error(file, summarize_error(error)) from error

    def write_failure_sample(self, sample: FailureSample | None) -> None:
        """Write the file that accompanies `lost_prior`, or remove it if `sample` is None."""
        file = self.folder / FAILURE_SAMPLE_FILENAME
        if sample is None:
            file.remove()
            return
        buffer = io.BytesIO()
        np.savez(buffer, **sample._asdict())
        file.write(buffer.getvalue())

    def write_manifest(self) -> None:
        """Write `_manifest.json` atomically."""
        (self.folder / MANIFEST_FILENAME).write_json(
            {
                "format_version": FORMAT_VERSION,
                "description": encode_description(self.description),
                "seed": self.seed,
                "size": self.size,
                "libraries": self.libraries,
                "source": self.source,
                **({"lost_prior": self.lost_prior.to_record()} if self.lost_prior else {}),
                **({"pending": True} if self.is_pending else {}),
                **({"has_nuisances": True} if self.has_nuisances else {}),
            },
        )

    def list_shards(self) -> list[range]:
        """Return the span of rows of each existing shard, in ascending order."""
        matches = map(SHARD_NAME_PATTERN.fullmatch, call_with_retries(self.folder.list_names))
        spans = [range(int(match[1]), int(match[2]) + 1) for match in matches if match]
        spans.sort(key=lambda span: span.start)
        # If the dataset was extended after it was opened, ignore the new shards.
        if spans and self.size < spans[-1].stop <= Dataset.open(self).size:
            return [span for span in spans if span.start < self.size]
        return spans

    def find_missing_spans(self) -> list[range]:
        """Return the row indices that no shard spans. Raise `StorageError` if shards overlap."""
        gaps = []
        next_index = 0
        for span in self.list_shards():
            if span.start < next_index or span.stop > self.size:
                raise StorageError(
                    f"{self.get_shard_file(span)} overlaps another shard or lies past the "
                    f"dataset's {self.size} rows: move it out of the dataset."
                )
            gaps.append(range(next_index, span.start))
            next_index = span.stop
        gaps.append(range(next_index, self.size))
        return [gap for gap in gaps if gap]

    def require_finished(self) -> None:
        """Raise `StorageError` unless every row exists or is known to have failed."""
        missing_count = sum(map(len, self.find_missing_spans()))
        if missing_count or self.is_pending:
            cause = "its campaign has not ended"
            if missing_count:
                cause = f"{missing_count} of its {self.size} rows are missing"
            raise StorageError(
                f"{self.folder} is unfinished: {cause}. Run the same {self._command_name} command "
                "again to finish it."
            )

    def get_shard_file(self, span: range) -> Location:
        """Return the location of the shard that holds the rows `span`."""
        return self.folder / f"rows-{span[0]:09d}-{span[-1]:09d}.parquet"

    def encode_shard(
        self, indices: Sequence[int], params: Sequence[Params], x: ArrayLike, y: ArrayLike
    ) -> memoryview:
        """Return the Parquet file for the rows `indices`. Each argument has one entry a row."""
        quantities = self.description.stored
        table = pa.table(
            {
                "index": pa.array(indices, pa.int64()),
                "params": pa.array(
                    [json.dumps(row, default=to_json_value) for row in params], pa.string()
                ),
                "x": _encode_column(x, quantities.x),
                self._y_column_name: _encode_column(y, quantities.y),
            }
        )
        sink = pa.BufferOutputStream()
        pq.write_table(
            table,
            sink,
            compression="zstd",
            use_dictionary=False,
            use_byte_stream_split=[f"{self._y_column_name}.list.element"],
            write_statistics=["index"],
            write_page_checksum=True,
            write_batch_size=2**16,
        )
        return memoryview(sink.getvalue())

    def read_shard(self, span: range, file: Location | None = None) -> Rows:
        """Read the shard of `span`, or a staged `file`. Raise `DamagedShardError` if corrupt."""
        file = file or self.get_shard_file(span)
        quantities = self.description.stored
        # Read outside the try block, so that a storage failure is never reported as damage.
        reader = pa.BufferReader(call_with_retries(file.read))
        try:
            table = pq.ParquetFile(reader, page_checksum_verification=True).read(use_threads=False)
            rows = Rows(
                indices=table["index"].to_numpy(),
                params=[json.loads(text) for text in table["params"].to_pylist()],
                x=_decode_column(table["x"], quantities.x, len(table)),
                y=_decode_column(table[self._y_column_name], quantities.y, len(table)),
            )
            expected_indices = np.arange(span.start, span.stop)
            if self.lost_prior or self.is_pending:
                expected_indices = expected_indices[np.isin(expected_indices, rows.indices)]
            if not np.array_equal(rows.indices, expected_indices):
                raise ValueError("it holds other rows than its name says")
        except MemoryError:
            raise  # Arrow's MemoryError is also an ArrowException.
        except (OSError, ValueError, KeyError, pa.ArrowException) as error:
            raise self._create_damage_error(file, summarize_error(error)) from error
        return rows

    def _create_damage_error(self, file: Location, cause: str) -> DamagedShardError:
        return DamagedShardError(
            f"The file {file} is damaged ({cause}): "
            f"the {self._command_name} command that made the dataset repairs it."
        )

    @property
    def _command_name(self) -> str:
        return "import" if self.description.origin == "imported" else "generate"

    @property
    def _y_column_name(self) -> str:
        return "y_clean" if self.description.noise else "y"


def _encode_column(values: ArrayLike, quantity: Quantity) -> pa.FixedSizeListArray:
    # A complex value is stored as two floats: its real part, then its imaginary part.
    array = np.ascontiguousarray(values, quantity.dtype)
    floats = array.view(array.real.dtype)
    return pa.FixedSizeListArray.from_arrays(floats.ravel(), quantity.float_count)


def _decode_column(column: pa.ChunkedArray, quantity: Quantity, row_count: int) -> Array:
    floats = column.combine_chunks().flatten().to_numpy()
    return floats.view(quantity.dtype).reshape(row_count, *quantity.shape)
