"""The locations of persistent state: the workspace, shared storage and reports."""

import hashlib
import os
from pathlib import Path
from secrets import token_hex

from insonify.core import env
from insonify.core.paths import PathLike
from insonify_sims.problem import require
from insonify_training.storage.paths import Location, ObjectPath

DEFAULT_WORKSPACE = "insonify-work"
DATASET_STORAGE_DIRECTORY = "_training"
"""Holds checkpoints and models inside a dataset that is in an object store."""


def get_workspace() -> Path:
    """Return the workspace directory, which is created if it is missing."""
    path = Path(os.environ.get(env.HOME_VARIABLE) or DEFAULT_WORKSPACE).expanduser().resolve()
    path.mkdir(parents=True, exist_ok=True)
    return path


def get_shared_storage(dataset: Location | None = None) -> Location | None:
    """Return the storage for checkpoints and models, or None if that is the workspace.

    Nodes that read `dataset` from an object store may share no disk.
    """
    if storage := os.environ.get(env.STORAGE_VARIABLE):
        return Location.parse(storage)
    if isinstance(dataset, ObjectPath):
        return dataset / DATASET_STORAGE_DIRECTORY
    return None


def compute_work_key(*inputs: object) -> str:
    """Hash the inputs of resumable work, so that the same command finds its state again."""
    parts = (value if isinstance(value, bytes) else repr(value).encode() for value in inputs)
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def create_report_directory(out: PathLike | None, prefix: str) -> Path:
    """Create `out`, or by default a new directory in the workspace whose name has `prefix`."""
    require(
        "s3:/" not in str(out)[:5],
        f"out must be a local directory, got {out}. The report is also stored in MLflow.",
    )
    directory = Path(out or get_workspace() / "reports" / f"{prefix}-{token_hex(4)}").absolute()
    require(not directory.is_file(), f"out must be a directory, got the file {out}.")
    directory.mkdir(parents=True, exist_ok=True)
    return directory
