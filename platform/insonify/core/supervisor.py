"""Run a program so that none of its processes outlives the caller, even after a SIGKILL.

The program runs in a new session, where signals for the caller's process group do not reach it.
The script `supervisor_main.py` leads that session. Unlike `start_process_group`, it also kills
descendants that have a process group of their own, as Ray's workers do.
"""

import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from insonify_sims.processes import start_session

_SCRIPT = Path(__file__).with_name("supervisor_main.py")


def start_supervised(command: Sequence[str], **popen_options: Any) -> subprocess.Popen[bytes]:
    """Return the supervisor, which forwards SIGTERM and exits with the program's status."""
    interpreter = [sys.executable, "-I", "-S"]
    return start_session([*interpreter, str(_SCRIPT), *command], bufsize=0, **popen_options)


def kill_supervised(supervisor: subprocess.Popen[bytes]) -> None:
    """Kill the program and every process that it started."""
    assert supervisor.stdin
    # Closing the pipe is not enough while a fork of this process holds it open.
    with supervisor.stdin, suppress(BrokenPipeError):
        supervisor.stdin.write(b"\n")
    supervisor.wait()


def run_supervised(command: Sequence[str], **popen_options: Any) -> int:
    """Return the program's exit status. An interrupt stops it with SIGTERM; a second kills it."""
    supervisor = start_supervised(command, **popen_options)
    try:
        return supervisor.wait()
    except KeyboardInterrupt:
        supervisor.terminate()
        supervisor.wait()
        raise
    finally:
        kill_supervised(supervisor)
