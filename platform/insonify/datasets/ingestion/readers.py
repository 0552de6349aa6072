"""Read the pairs in one file, a block at a time."""

import math
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from insonify.core.workspace import get_workspace
from insonify.datasets.ingestion.settings import PairLayout
from insonify_sims.io.array_spec import Shape, squeeze_shape
from insonify_sims.io.binary.formats import list_variables
from insonify_sims.io.binary.selection import find_variable
from insonify_sims.io.binary.variables import Variable
from insonify_sims.io.errors import translate_errors
from insonify_sims.problem import Array, InputError, require

PARQUET_SIGNATURE = b"PAR1"
PAIR_AXES: dict[PairLayout, int] = {"first": 0, "last": -1}
MIN_UNAMBIGUOUS_PAIR_COUNT = 64
MAX_CHANNEL_COUNT = 4


class Column(NamedTuple):
    """The metadata of one variable, with the shape that it has in one pair."""

    shape: Shape
    is_complex: bool
    from_matlab: bool = False
    unit: str = ""
    """As the file declares it."""


class PairReader(Protocol):
    pair_count: int
    columns: list[Column]

    def read_blocks(self, block_size: int) -> Iterator[list[Array]]:
        """Yield an array of up to `block_size` pairs for each column, pairs first."""
        ...


@contextmanager
def open_reader(
    path: Path, names: Sequence[str], layout: PairLayout | None, is_only_file: bool
) -> Iterator[PairReader]:
    """Open the named variables. A `layout` of None is inferred from their shapes."""
    with path.open("rb") as file:
        with translate_errors(str(path)):
            is_parquet = file.read(len(PARQUET_SIGNATURE)) == PARQUET_SIGNATURE
            file.seek(0)
            if is_parquet:
                reader: PairReader = _ParquetReader(path, names)
            elif variables := list_variables(file, str(path), math.inf):
                reader = _ArrayReader(path, variables, names, layout, is_only_file)
            else:
                raise InputError(
                    f"{path} is not an npz, HDF5, netCDF, MATLAB or Parquet file with arrays."
                )
        yield reader


def _resolve_names(names: Sequence[str], available: Collection[str], path: Path) -> list[str]:
    try:
        return [find_variable(name, available, str(path)) for name in names]
    except InputError as error:
        raise InputError(f"{error} Name them with --set x=NAME --set y=NAME.") from None


class _ArrayReader:
    """Reads npz, HDF5, netCDF and MATLAB files."""

    def __init__(
        self,
        path: Path,
        variables: dict[str, Variable],
        names: Sequence[str],
        layout: PairLayout | None,
        is_only_file: bool,
    ) -> None:
        self._path = path
        self._keys = _resolve_names(names, variables, path)
        self._variables = [variables[key] for key in self._keys]
        for variable in self._variables:
            require(not variable.error, variable.error)
        from_matlab = self._variables[0].from_matlab
        shapes = [variable.shape for variable in self._variables]
        if from_matlab:
            # MATLAB pads every array to at least two axes.
            shapes = list(map(squeeze_shape, shapes))
        summary = f"The arrays in {path} have shapes {' and '.join(map(str, shapes))}"
        layout = layout or _infer_layout(shapes, from_matlab, is_only_file)
        if layout is None:
            raise InputError(
                f"{summary}. Either they hold different numbers of pairs, or their layout is "
                "ambiguous: pass --set pairs=first, last or single."
            )
        self._layout = layout
        if layout == "single":
            self.pair_count = 1
        else:
            counts = {shape[PAIR_AXES[layout]] if shape else 0 for shape in shapes}
            require(
                len(counts) == 1 and 0 not in counts, f"{summary}, so their {layout} axes differ."
            )
            self.pair_count = counts.pop()
            shapes = [shape[1:] if layout == "first" else shape[:-1] for shape in shapes]
        self.columns = [
            _describe_column(shape, variable, from_matlab)
            for shape, variable in zip(shapes, self._variables, strict=True)
        ]

    def read_blocks(self, block_size: int) -> Iterator[list[Array]]:
        with ExitStack() as cleanup, translate_errors(str(self._path)):
            if self._layout == "single":
                yield [
                    variable.load().reshape(1, *column.shape)
                    for variable, column in zip(self._variables, self.columns, strict=True)
                ]
                return
            loaders = [
                variable.load if variable.is_sliceable else self._extract_array(key, cleanup)
                for key, variable in zip(self._keys, self._variables, strict=True)
            ]
            for start in range(0, self.pair_count, block_size):
                pairs = slice(start, start + block_size)
                yield [
                    self._load_pairs(load, variable.shape, pairs).reshape(-1, *column.shape)
                    for load, variable, column in zip(
                        loaders, self._variables, self.columns, strict=True
                    )
                ]

    def _load_pairs(self, load: Callable[..., Array], stored_shape: Shape, pairs: slice) -> Array:
        # Axes of length 1 may precede or follow the pair axis.
        axes = [axis for axis, length in enumerate(stored_shape) if length == self.pair_count]
        pair_axis = axes[PAIR_AXES[self._layout]]
        slices = [slice(None)] * len(stored_shape)
        slices[pair_axis] = pairs
        return np.moveaxis(load(*slices), pair_axis, 0)

    def _extract_array(self, key: str, cleanup: ExitStack) -> Callable[..., Array]:
        """Extract an npz member, which has no random access, and return a loader of its slices."""
        directory = cleanup.enter_context(
            tempfile.TemporaryDirectory(dir=get_workspace(), prefix=".import-")
        )
        with zipfile.ZipFile(self._path) as archive:
            npy_path = archive.extract(f"{key}.npy", directory)
        # Each block gets a new memory map, or resident pages would accumulate.
        return lambda *slices: np.array(np.load(npy_path, mmap_mode="r")[slices])


def _describe_column(shape: Shape, variable: Variable, from_matlab: bool) -> Column:
    # A unit for the whole file cannot be attributed to either x or y.
    unit = "" if variable.is_unit_shared else variable.unit
    return Column(squeeze_shape(shape), variable.dtype.kind == "c", from_matlab, unit)


def _infer_layout(shapes: list[Shape], from_matlab: bool, is_only_file: bool) -> PairLayout | None:
    """Return the layout that the variables' shapes imply, or None if it is ambiguous."""
    full_shape = max(shapes, key=len)
    layouts: list[PairLayout] = ["first", "last"] if len(full_shape) > 1 else ["first"]
    layouts = [layout for layout in layouts if _have_equal_length(shapes, PAIR_AXES[layout])]
    if not layouts:
        return None if is_only_file else "single"
    if len(full_shape) == 3 and len(set(full_shape)) == 2 and full_shape[0] != full_shape[2]:
        # In a stack of square images, the axis of the other length indexes the pairs.
        stack_layout = "first" if full_shape[1] == full_shape[2] else "last"
        layouts = [layout for layout in layouts if layout == stack_layout]
    if not layouts or (len(layouts) == 2 and from_matlab):
        return None
    pair_count = full_shape[PAIR_AXES[layouts[0]]]
    # A short axis may instead index the rows or channels of a single pair.
    if is_only_file:
        is_certain = pair_count >= MIN_UNAMBIGUOUS_PAIR_COUNT or pair_count == max(full_shape)
    else:
        is_certain = len(full_shape) > 2 and pair_count > MAX_CHANNEL_COUNT
    return layouts[0] if is_certain else None


def _have_equal_length(shapes: list[Shape], axis: int) -> bool:
    return all(shapes) and len({shape[axis] for shape in shapes}) == 1


class _ParquetReader:
    """Reads one pair from each row."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self._path = path
        self._file = pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20)
        self._keys = _resolve_names(names, self._file.schema_arrow.names, path)
        self.pair_count: int = self._file.metadata.num_rows
        require(self.pair_count, f"{path} has no rows.")
        first_block = next(self.read_blocks(1))
        self.columns = [Column(array.shape[1:], is_complex=False) for array in first_block]

    def read_blocks(self, block_size: int) -> Iterator[list[Array]]:
        with translate_errors(str(self._path)):
            for batch in self._file.iter_batches(block_size, columns=self._keys, use_threads=False):
                yield [self._convert_column(batch[key], key) for key in self._keys]

    def _convert_column(self, values: pa.Array, key: str) -> Array:
        if isinstance(values.type, pa.FixedShapeTensorType):
            return values.to_numpy_ndarray()
        shape = [len(values)]
        while values.type.num_fields == 1 and not pa.types.is_struct(values.type):
            lengths = pc.unique(pc.list_value_length(values)).to_pylist()
            require(
                len(lengths) == 1 and lengths[0],
                f"The lists in column {key} of {self._path} differ in length.",
            )
            shape.append(lengths[0])
            values = values.flatten()
        array = values.to_numpy(zero_copy_only=False)
        require(
            array.dtype.kind in "biuf",
            f"Column {key} of {self._path} must hold numbers, got {values.type}.",
        )
        return array.reshape(shape)
