"""Read versioned JSON headers, and serialize NumPy values."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from insonify_sims.problem import EncoderError, ModalityNotInstalledError, ModelError, StorageError

if TYPE_CHECKING:
    from insonify_training.storage.paths import Location


@contextmanager
def open_versioned_json(file: Location, max_version: int) -> Iterator[dict[str, Any]]:
    """Yield the record in `file`. A missing or ill-typed field in the block is reported as damage.

    Raises:
        StorageError: If the file is damaged, or its `format_version` exceeds `max_version`.
        ModalityNotInstalledError: If the block decodes a description that needs another package.
        EncoderError: If the block loads a model without the encoder that it needs.
    """
    try:
        record = json.loads(file.read())
        if record["format_version"] > max_version:
            raise StorageError(
                f"{file} has format version {record['format_version']}, but this insonify reads up "
                f"to version {max_version}: upgrade insonify."
            )
        yield record
    except (ModalityNotInstalledError, EncoderError):
        raise  # Each is a ValueError, but the file is intact.
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise StorageError(f"{file} is damaged ({type(error).__name__}: {error}).") from error


def to_json_value(value: object) -> object:
    """Convert an array or a model error, or else give text. For `json.dumps(default=...)`."""
    if isinstance(value, ModelError):
        return asdict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
