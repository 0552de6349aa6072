"""The exceptions that users see, and helpers that format their messages."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

PACKAGE_NAMES = {"insonify", "insonify_sims", "insonify_training"}
MAX_MESSAGE_LENGTH = 1000
MAX_SUMMARY_LENGTH = 400


class InsonifyError(Exception):
    """The base class of expected failures. The command line shows them without a traceback."""

    details = ""
    """The traceback or output of another process, for the failure log."""
    names_user_line = False
    """Whether the message already names the line of the user's code that failed."""


class InputError(InsonifyError, ValueError):
    """A setting, parameter or measurement is invalid.

    Args:
        message: The explanation. The middle of a very long one is elided.
    """

    def __init__(self, message: str = "") -> None:
        # A message that quotes the input would otherwise be as long as the input.
        super().__init__(shorten_text(str(message), MAX_MESSAGE_LENGTH))


class AtypicalError(InputError):
    """A measurement is so far out of the training distribution that its posterior would mislead."""


class EncoderError(InputError):
    """The user's encoder that a stored model needs is missing, has changed or fails."""


class ModalityNotInstalledError(InputError):
    """No installed package registers the modality that a description names."""


class StorageError(InsonifyError):
    """A dataset or model is missing, damaged, unfinished, or in a newer format."""


class SolveError(InsonifyError):
    """A forward solve failed, or returned invalid values."""


class TransientSolveError(SolveError):
    """A solver timed out or was killed. Unlike other solve errors, a retry may succeed."""


def shorten_text(text: str, max_length: int) -> str:
    """Elide the middle: a message starts with its subject and ends with its advice."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 4]} ... {text[-max_length // 4 :]}"


def summarize_error(error: BaseException) -> str:
    """Return the cause of a library's error as one line, with no final period."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # A message that embeds a traceback ends with its cause.
    has_traceback = any(line.startswith(("Traceback", 'File "')) for line in lines)
    text = " ".join(lines[-1:] if has_traceback else lines)
    return shorten_text(text, MAX_SUMMARY_LENGTH).rstrip(".") or type(error).__name__


@contextmanager
def translate_user_errors(subject: str, error_type: type[InsonifyError]) -> Iterator[None]:
    """Re-raise an exception from a user's code with a message that names the failing line.

    Args:
        subject: The start of the message, such as "The prior".
        error_type: The class to raise. An `InsonifyError` keeps its own class.

    Raises:
        InsonifyError: If the block raises an `Exception` or `SystemExit`.
    """  # noqa: DOC501
    try:
        yield
    except (Exception, SystemExit) as error:
        location = _format_user_location(error)
        if not isinstance(error, InsonifyError):
            translated = error_type(f"{subject} failed{location}: {_format_exception(error)}")
        elif location and not error.names_user_line:
            translated = type(error)(f"{subject} failed{location}: {error}")
        else:
            raise
        translated.names_user_line = bool(location)
        raise translated from error


def _format_exception(error: BaseException) -> str:
    message = error.msg if isinstance(error, SyntaxError) else str(error)
    return " ".join([f"{type(error).__name__}: {message}", *getattr(error, "__notes__", ())])


def _format_user_location(error: BaseException) -> str:
    """Return " at FILE, line N (`CODE`)" for the innermost frame in user code, or ""."""
    frames = [
        (frame.filename, frame.lineno, frame.line)
        for frame in traceback.extract_tb(error.__traceback__)
    ]
    if isinstance(error, SyntaxError):
        frames.append((error.filename or "", error.lineno, error.text))
    for filename, line_number, source_line in reversed(frames):
        if source_line and is_user_file(filename):
            return f" at {Path(filename).name}, line {line_number} (`{source_line.strip()}`)"
    return ""


@lru_cache(maxsize=1024)
def is_user_file(filename: str) -> bool:
    """Return whether the file belongs to neither insonify, a library nor Python itself."""
    file = Path(filename)
    if "site-packages" in file.parts or file.is_relative_to(sysconfig.get_path("stdlib")):
        return False
    # A user's directory may be named like an insonify package, but it has no __init__.py.
    return not any(
        parent.name in PACKAGE_NAMES and (parent / "__init__.py").exists()
        for parent in file.parents
    )
