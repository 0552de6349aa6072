"""Writing results as npz, MATLAB, HDF5 or CSV files, and reading the first three again."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from insonify.core.paths import PathLike
from insonify.io.csv_writer import write_csv
from insonify.io.option_records import format_options
from insonify_sims.io.api import split_source
from insonify_sims.io.errors import translate_errors
from insonify_sims.problem import Array, Quantity, require
from insonify_training.storage.json_files import to_json_value
from insonify_training.storage.paths import write_atomically

type ResultContents = Mapping[str, Any]
"""A result file's keys and values: arrays, numbers, strings, and lists or dicts of those."""

ARRAY_SUFFIXES = (".npz", ".mat", ".h5", ".hdf5")
RESULT_SUFFIXES = (*ARRAY_SUFFIXES, ".csv")
MAX_MATLAB_ARRAY_BYTES = 2**31
KEYS_WITH_UNITS = ("samples", "mean", "std", "x", "y", "y_clean")


def prepare_output_path(
    out: PathLike, *sources: object, suffixes: tuple[str, ...] = RESULT_SUFFIXES
) -> Path:
    """Validate `out` and create its directory. It must not be one of the input `sources`."""
    path = Path(out)
    require(path.parts[:1] != ("s3:",), "Only datasets and models go to s3://: name a local file.")
    require(
        path.suffix.lower() in suffixes and not path.is_dir(),
        f"The output {out} must be a file of type {', '.join(suffixes[:-1])} or {suffixes[-1]}.",
    )
    for source in sources:
        if isinstance(source, str | Path) and path.exists():
            input_path, _ = split_source(source)
            require(
                not path.samefile(input_path),
                f"The output {out} would overwrite the input {input_path}.",
            )
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def get_quantity_metadata(quantity: Quantity, prefix: str = "") -> dict[str, object]:
    """Return the unit, channels and extent, which make a file readable without its model."""
    metadata: dict[str, object] = {"unit": list(quantity.channel_units) or quantity.unit}
    if quantity.channels:
        metadata["channels"] = list(quantity.channels)
    if quantity.extent:
        metadata["extent"] = list(quantity.extent)
        metadata["length_unit"] = quantity.length_unit
    return {prefix + key: value for key, value in metadata.items()}


def to_stored_values(contents: ResultContents) -> dict[str, Any]:
    """Drop None, and encode each dict as JSON text: npz could store a dict only as a pickle."""
    return {
        name: json.dumps(value, default=to_json_value) if isinstance(value, dict) else value
        for name, value in contents.items()
        if value is not None
    }


def write_results(
    path: Path, contents: ResultContents, x: Quantity, csv_fields: Mapping[str, Array | None]
) -> None:
    """Write `contents` atomically, in the format that the suffix of `path` names.

    A CSV file stores only `csv_fields`, which have x's shape or are batches of it, and the
    `options` and `note` of `contents`.
    """

    def write_file(file: BinaryIO) -> None:
        match path.suffix.lower():
            case ".npz":
                np.savez(file, allow_pickle=False, **to_stored_values(contents))
            case ".mat":
                _write_matlab(file, to_stored_values(contents))
            case ".csv":
                options = format_options(contents.get("options", {}))
                write_csv(
                    file, x, csv_fields, {"options": options, "note": contents.get("note", "")}
                )
            case _:
                _write_hdf5(file, to_stored_values(contents))

    write_atomically(path, write_file)


@contextmanager
def open_results(path: Path, required_keys: Collection[str]) -> Iterator[dict[str, Any]]:
    """Yield what `write_results` stored. MATLAB arrays lose their axes of length one.

    An invalid value that the block meets is reported as damage.
    """
    suffix = path.suffix.lower()
    require(suffix in ARRAY_SUFFIXES, f"{path} must be a file of type {', '.join(ARRAY_SUFFIXES)}.")
    with path.open("rb") as file, translate_errors(str(path)):
        if suffix == ".npz":
            arrays = dict(np.load(file, allow_pickle=False))
        elif suffix == ".mat":
            from scipy.io import loadmat

            arrays = loadmat(file, squeeze_me=True)
        else:
            import h5py

            with h5py.File(file) as hdf5_file:
                arrays = {key: dataset[()] for key, dataset in hdf5_file.items()}
        missing_keys = [key for key in required_keys if key not in arrays]
        require(
            not missing_keys,
            f"{path} has no {' or '.join(missing_keys)}: sample again to write one that does.",
        )
        yield {key: _decode_text(value) for key, value in arrays.items()}


def _decode_text(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    is_text = isinstance(value, np.ndarray) and value.dtype.kind == "U" and value.size <= 1
    return "".join(value.ravel().tolist()) if is_text else value


def _write_matlab(file: BinaryIO, contents: ResultContents) -> None:
    from scipy.io import savemat

    require(
        all(np.asarray(value).nbytes < MAX_MATLAB_ARRAY_BYTES for value in contents.values()),
        "A MATLAB file holds no array over 2 GiB: write an .h5 file, which MATLAB reads too.",
    )
    # The rows of a character matrix would be padded.
    cell_arrays = {
        key: np.array(value, object) for key, value in contents.items() if _is_string_list(value)
    }
    savemat(file, {**contents, **cell_arrays})


def _is_string_list(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(item, str) for item in value[:1])


def _write_hdf5(file: BinaryIO, contents: ResultContents) -> None:
    import h5py

    with h5py.File(file, "w") as hdf5_file:
        for key, value in contents.items():
            hdf5_file[key] = value
            if key in KEYS_WITH_UNITS:
                unit_key = f"{key.partition('_')[0]}_unit"
                hdf5_file[key].attrs["units"] = contents.get(unit_key, contents.get("unit"))
