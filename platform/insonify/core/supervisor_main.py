"""The supervisor process: run a program, and kill its session when standard input closes.

It is run by path with `-I -S`, so it can import only the standard library.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def _supervise_program(command: Sequence[str]) -> int:
    # These arrive only when every process is signaled, and then the caller handles them.
    for signal_number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(signal_number, lambda *_: None)
    program = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    signal.signal(signal.SIGTERM, lambda *_: program.terminate())

    def kill_when_caller_ends() -> None:
        os.read(sys.stdin.fileno(), 1)
        program.kill()

    threading.Thread(target=kill_when_caller_ends, daemon=True).start()
    status = program.wait()
    _kill_session()
    return status if status >= 0 else 128 - status


def _kill_session() -> None:
    """Repeat the search, since a process may fork just before it is killed."""
    handled = {os.getpid()}
    while members := _list_session_members() - handled:
        handled |= members
        for pid in members:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def _list_session_members() -> set[int]:
    members = set()
    for entry in Path("/proc").iterdir():
        with suppress(ValueError, OSError):
            pid = int(entry.name)
            if os.getsid(pid) == os.getpid():
                members.add(pid)
    return members


if __name__ == "__main__":
    sys.exit(_supervise_program(sys.argv[1:]))
