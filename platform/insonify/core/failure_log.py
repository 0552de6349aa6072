"""Failure logs. An error's message is one line; its tracebacks go to a file in the workspace."""

import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex

from insonify.core.workspace import get_workspace

NOTE_PREFIX = "Full log: "

type LogSource = Callable[[], Iterable[str]]

_log_sources: list[LogSource] = []


def add_log_source(source: LogSource) -> None:
    """Register a function that returns further sections for every failure log."""
    _log_sources.append(source)


@contextmanager
def log_failures() -> Iterator[None]:
    """Write the log of any error that the block raises."""
    try:
        yield
    except Exception as error:
        write_failure_log(error)
        raise


def write_failure_log(error: BaseException) -> Path | None:
    """Write the error's log once, and add its path as a note. Return None if that fails."""
    if path := get_log_path(error):
        return path
    with suppress(OSError):
        path = get_workspace() / "logs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{token_hex(3)}.log"
        path.parent.mkdir(exist_ok=True)
        sections = list(_format_causes(error))
        for source in _log_sources:
            sections.extend(source())
        path.write_text("\n".join(sections), encoding="utf-8", errors="backslashreplace")
        error.add_note(f"{NOTE_PREFIX}{path}")
        return path
    return None


def get_log_path(error: BaseException) -> Path | None:
    for note in getattr(error, "__notes__", ()):
        if note.startswith(NOTE_PREFIX):
            return Path(note.removeprefix(NOTE_PREFIX))
    return None


def _format_causes(error: BaseException) -> Iterator[str]:
    """Include suppressed contexts, which hold the tracebacks of Ray's workers."""
    visited: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in visited:
        yield "===== Caused by =====" if visited else "===== Error ====="
        visited.add(id(cause))
        yield "".join(traceback.format_exception(cause, chain=False))
        if details := getattr(cause, "details", ""):
            yield details
        cause = cause.__cause__ or cause.__context__
