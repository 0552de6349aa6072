"""The type of path arguments, and how to tell a URL from a path."""

from pathlib import Path

type PathLike = str | Path


def is_url(reference: object) -> bool:
    """Return whether `reference` is a string that starts with `http://` or `https://`."""
    return isinstance(reference, str) and reference.lower().startswith(("http://", "https://"))
