"""`import`: create a dataset from existing pairs of x and y."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from insonify.core.config import Settings, validate_settings
from insonify.core.lease import hold_lease, list_contents
from insonify.core.logs import get_logger
from insonify.core.paths import PathLike
from insonify.core.resources import get_package_versions
from insonify.datasets.ingestion.noise_free import infer_default_noise
from insonify.datasets.ingestion.pair_files import Block, PairFiles
from insonify.datasets.ingestion.scan import infer_description, scan_pairs
from insonify.datasets.ingestion.settings import ImportSettings
from insonify.datasets.ingestion.shuffle import assign_rows, shuffle_into_shards
from insonify_sims.problem import Description, StorageError, require
from insonify_training.data.dataset import MANIFEST_FILENAME, Dataset
from insonify_training.storage.paths import Location

logger = get_logger(__name__)


def import_pairs(
    files: PathLike | Sequence[PathLike], out: PathLike, *, settings: Settings = None
) -> Dataset:
    """Create a dataset from the pairs of x and y in these files.

    All pairs are validated before any is written, and the rows are shuffled. No unit is converted.
    The pairs show whether x is a table of scalars, has a few phases or has an exact background.

    Args:
        files: One or more npz, HDF5, netCDF, MATLAB or Parquet files. Each holds one pair, or many
            along the first or last axis of its arrays.
        out: The dataset's directory or `s3://` URI. It must be new or empty, or hold an import that
            is unfinished or of the same pairs, which is then replaced.
        settings: The fields of `ImportSettings`, by name: which variables are `x` and `y`, their
            units, channels, shapes and extents, the support of x, and the noise to add.

    Returns:
        The dataset. Each row's `params` has the `file` and the index `pair` that it came from.

    Raises:
        InputError: A setting is invalid, a variable is absent, shapes or units are inconsistent,
            a value is not finite, or an x is outside its declared support.
        StorageError: `out` is in use, or holds other files or other pairs.
    """
    import_settings = validate_settings(ImportSettings, settings)
    pair_files = PairFiles(_validate_paths(files), import_settings)
    directory = Location.parse(out)
    with hold_lease(directory, f"Another command is writing to {out}.") as lease:
        previous = _open_previous_import(directory)
        # A full pass precedes any write, so that an invalid pair leaves the directory unchanged.
        description = pair_files.description
        scan = scan_pairs(pair_files, description)
        if import_settings.noise is None and not import_settings.repeats:
            description = _add_default_noise(description, scan.sample)
        description = infer_description(description, scan)
        # Earlier releases hashed all pairs in single precision.
        single_precision_digest = scan.digest
        if description.x.offsets or description.y.offsets:
            scan = scan_pairs(pair_files, description)
        description = replace(description, digest=scan.digest)
        dataset = Dataset(
            directory, description, 0, pair_files.pair_count, get_package_versions(["insonify"])
        )
        if previous:
            if (
                previous.description.digest not in (description.digest, single_precision_digest)
                and not previous.find_missing_spans()
            ):
                raise StorageError(f"{out} holds other imported pairs: choose another directory.")
            for span in previous.list_shards():
                previous.get_shard_file(span).remove()
        dataset.write_manifest()
        row_indices = assign_rows(scan.x_hashes)
        pair_indices = np.argsort(row_indices)
        blocks = pair_files.read_blocks("Importing", description)
        for span, x, y in shuffle_into_shards(blocks, row_indices, description):
            lease.require_held()
            params = pair_files.locate_pairs(pair_indices[span.start : span.stop])
            dataset.get_shard_file(span).write(dataset.encode_shard(span, params, x, y))
    return dataset


def _validate_paths(files: PathLike | Sequence[PathLike]) -> list[Path]:
    paths = [Path(files)] if isinstance(files, str | Path) else list(map(Path, files))
    require(paths, "files must name at least one file.")
    resolved_paths: set[Path] = set()
    for path in paths:
        require(
            path.suffix != ".npy",
            f"{path} holds only one array: save both with numpy.savez(FILE, x=..., y=...).",
        )
        require(path.resolve() not in resolved_paths, f"files lists {path} twice.")
        resolved_paths.add(path.resolve())
    return paths


def _open_previous_import(directory: Location) -> Dataset | None:
    """Return the imported dataset in `directory`, or None if it is empty."""
    file_names = list_contents(directory)
    if not file_names:
        return None
    if MANIFEST_FILENAME in file_names:
        dataset = Dataset.open(directory)
        if dataset.description.origin == "imported":
            return dataset
    raise StorageError(f"{directory} holds other files: choose an empty directory.")


def _add_default_noise(description: Description, sample: Block) -> Description:
    noise = infer_default_noise(*sample)
    if noise:
        low, high = noise.levels
        levels = (
            "0.5% to 5% of each value's spread" if noise.profiles else f"{low:.2g} to {high:.2g}"
        )
        logger.warning(
            f"{description.y.name} is an exact function of {description.x.name}, so training will "
            f"add noise of {levels}. Give your instrument's with --set noise=STD, or noise=0 for "
            "none."
        )
    return replace(description, noise=noise)
