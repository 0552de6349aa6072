"""Progress bars. They go to standard error, so that standard output holds only results."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Protocol

from rich.console import Console
from rich.progress import Progress, Task, TextColumn, TimeElapsedColumn

LOG_INTERVAL_SECONDS = 30.0

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


class ProgressUpdater(Protocol):
    def __call__(self, *, advance: float = ..., completed: float = ..., note: str = ...) -> None:
        """Add `advance` to the completed amount or set it, and set the text beside the bar."""


def format_duration(seconds: float) -> str:
    """Return H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def show_progress(
    label: str, total: float, completed: int = 0, enabled: bool = True
) -> Iterator[ProgressUpdater]:
    """Show a progress bar, and yield the function that updates it.

    If standard error is not a terminal, print a line every `LOG_INTERVAL_SECONDS` instead.
    """
    columns = (
        *Progress.get_default_columns(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}"),
    )
    last_line_time = time.monotonic()

    def update_progress(**changes: Any) -> None:
        nonlocal last_line_time
        bar.update(task_id, **changes)
        is_line_due = time.monotonic() - last_line_time > LOG_INTERVAL_SECONDS
        if enabled and is_line_due and not console.is_terminal:
            last_line_time = time.monotonic()
            console.print(_format_progress_line(bar.tasks[0]))

    with Progress(
        *columns, console=console, refresh_per_second=2, redirect_stdout=False, disable=not enabled
    ) as bar:
        task_id = bar.add_task(label, total=total, completed=completed, note="")
        yield update_progress


def _format_progress_line(task: Task) -> str:
    remaining = f", {format_duration(task.time_remaining)} left" if task.time_remaining else ""
    return f"{task.description}: {task.percentage:.0f}%{remaining}. {task.fields['note']}"
