"""Child processes and temporary directories that end with this process, even after a SIGKILL."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_CLEANUP_SCRIPT = "exec 3<&0 </dev/null; (trap '' HUP INT TERM; cat <&3; {}) >/dev/null 2>&1 &"
"""Runs a command in the background once standard input, a pipe from the owner, is closed."""


def start_session(command: Sequence[str], **popen_options: Any) -> subprocess.Popen[bytes]:
    """Start a session leader whose `stdin` is a pipe, which closes when this process ends."""
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **popen_options)


def start_process_group(command: Sequence[str], **popen_options: Any) -> subprocess.Popen[bytes]:
    """Start a program whose whole process group is killed once its `stdin` is closed."""
    script = _CLEANUP_SCRIPT.format("kill -9 0") + ' exec "$@" 3<&-'
    return start_session(["sh", "-c", script, "insonify", *command], **popen_options)


def remove_at_exit(directory: str | Path) -> None:
    """Remove the directory when this process ends."""
    # The write end stays open for as long as this process lives.
    read_end, _ = os.pipe()
    # The delay is for programs that are still being killed.
    script = _CLEANUP_SCRIPT.format('sleep 0.2; rm -rf "$0"')
    subprocess.run(
        ["sh", "-c", script, directory],
        stdin=read_end,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )
    os.close(read_end)
