"""Retry storage operations through transient failures."""

import time
from collections.abc import Callable

RETRY_TIMEOUT_SECONDS = 60.0
"""How long running work waits for a full disk or an unreachable object store."""
INITIAL_DELAY_SECONDS = 0.25
MAX_DELAY_SECONDS = 4.0


def call_with_retries[T](operation: Callable[[], T]) -> T:
    """Call `operation`, and retry it on `OSError` with exponential backoff until the timeout.

    A missing file or a denied permission is not transient, and is raised at once.
    """
    deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
    delay = INITIAL_DELAY_SECONDS
    while True:
        try:
            return operation()
        except (FileNotFoundError, PermissionError):
            raise
        except OSError:
            if time.monotonic() + delay > deadline:
                raise
        time.sleep(delay)
        delay = min(2 * delay, MAX_DELAY_SECONDS)
