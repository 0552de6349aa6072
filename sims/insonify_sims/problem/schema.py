"""Explicit maps from Python names to stored keys, so that a rename cannot change a format."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np


def convert_to_tuples(value: Any) -> Any:
    """Replace lists and arrays with tuples, recursively, and inside dictionaries too."""
    if isinstance(value, dict):
        return {key: convert_to_tuples(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(convert_to_tuples, value))
    return value


def map_names(*entries: str | tuple[str, str]) -> dict[str, str]:
    """Map Python names to stored keys, in stored order.

    An entry is a stored key that is also the Python name, or a pair (Python name, stored key).
    """
    return dict((entry, entry) if isinstance(entry, str) else entry for entry in entries)


class RecordText(str):
    """Text whose repr has no quotes, so that it can be nested in a container's repr."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Schema[T]:
    """The stored form of one dataclass."""

    cls: type[T]
    stored_name: str
    keys: Mapping[str, str]
    """From each field's name to its stored key."""
    added: Collection[str] = ()
    """Fields added after the format's release. They are omitted at their defaults, so that
    existing digests stay valid."""

    def __post_init__(self) -> None:
        if unmatched := set(self._get_defaults()) ^ set(self.keys):
            raise TypeError(
                f"The fields of {self.cls.__name__} and its schema differ in {sorted(unmatched)}: "
                "map each field to its stored key."
            )

    def encode(self, value: T, **encoded_fields: Any) -> dict[str, Any]:
        """Return the stored record. `encoded_fields` replace the values of nested fields."""
        defaults = self._get_defaults()
        return {
            key: encoded_fields.get(name, getattr(value, name))
            for name, key in self.keys.items()
            if name not in self.added or getattr(value, name) != defaults[name]
        }

    def decode(self, record: Mapping[str, Any], **decoded_fields: Any) -> T:
        """Invert `encode`. An unknown key raises KeyError."""
        names = {key: name for name, key in self.keys.items()}
        return self.cls(**{names[key]: value for key, value in record.items()} | decoded_fields)

    def format_record(self, value: T, **encoded_fields: Any) -> RecordText:
        """Return the text whose hash names the directory of resumable work."""
        items = (f"{key}={item!r}" for key, item in self.encode(value, **encoded_fields).items())
        return RecordText(f"{self.stored_name}({', '.join(items)})")

    def _get_defaults(self) -> dict[str, Any]:
        return {field.name: field.default for field in fields(self.cls)}  # type: ignore[arg-type]
