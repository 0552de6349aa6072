"""The head of a private Ray cluster: on loopback, behind a token, and with no outgoing request.

It runs under a supervisor with an environment of its own, so it ends with the process that
started it, and only then.
"""

import logging
import os
import secrets
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from insonify.cluster import ray_compat
from insonify.core.env import RAY_ADDRESS_VARIABLE, copy_environment
from insonify.core.supervisor import kill_supervised, start_supervised
from insonify_sims.problem import InsonifyError
from insonify_sims.processes import remove_at_exit

OBJECT_STORE_BYTES = 2**28
"""Data is exchanged through files, so the object store holds only small messages."""
STOP_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}
ADDRESS_FILE = "address"
HEAD_LOG_FILE = "head.log"
LOG_PATTERNS = ("raylet.*", "gcs_server.err", "worker-*", "serve/*", "train/*")
MAX_LOG_COUNT = 40
LOG_TAIL_BYTES = 2**15


class PrivateHead:
    def __init__(self) -> None:
        # Not under TMPDIR or the workspace: Ray's socket paths must fit 107 bytes.
        self.directory = Path(tempfile.mkdtemp(prefix="insonify-", dir="/tmp"))
        remove_at_exit(self.directory)
        ray_compat.disable_cloud_lookup(self.directory)
        self.token = secrets.token_hex(32)
        token_file = self.directory / "token"
        token_file.write_text(self.token)
        environment = copy_environment("RAY_AUTH_TOKEN", RAY_ADDRESS_VARIABLE) | {
            "HOME": str(self.directory),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(token_file),
            "RAY_USAGE_STATS_ENABLED": "0",
            **ray_compat.INTERNAL_VARIABLES["private_head"],
            # Python would look for the user's packages under the private home.
            "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE") or str(Path.home() / ".local"),
        }
        with (self.directory / HEAD_LOG_FILE).open("wb") as log:
            self.supervisor = start_supervised(
                [sys.executable, "-P", "-m", __name__, str(self.directory)],
                env=environment,
                stdout=log,
                stderr=log,
            )

    def wait_for_address(self) -> str:
        address_file = self.directory / ADDRESS_FILE
        while not address_file.exists():
            if (status := self.supervisor.poll()) is not None:
                output = (self.directory / HEAD_LOG_FILE).read_text(errors="replace")
                last_line = output.strip().rpartition("\n")[2] or f"exit status {status}"
                raise InsonifyError(f"Ray did not start: {last_line}")
            time.sleep(0.02)
        return address_file.read_text()

    def read_log_tails(self) -> Iterator[str]:
        """Yield the end of each recently written log, under a heading with its name."""
        logs = list(self.directory.glob(HEAD_LOG_FILE))
        for pattern in LOG_PATTERNS:
            logs.extend((self.directory / "session_latest" / "logs").glob(pattern))
        logs = [log for log in logs if log.is_file() and log.stat().st_size]
        logs.sort(key=lambda log: log.stat().st_mtime)
        for log in logs[-MAX_LOG_COUNT:]:
            with log.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                file.seek(max(0, size - LOG_TAIL_BYTES))
                yield f"===== {log.name} =====\n{file.read().decode(errors='replace')}"

    def stop(self) -> None:
        kill_supervised(self.supervisor)
        shutil.rmtree(self.directory, ignore_errors=True)


def _run_head(directory: Path) -> None:
    # Every Ray process inherits the mask. Slurm and systemd signal all of a job's processes, and
    # the workers must live until the driver has had them save a checkpoint.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    import ray

    context = ray.init(
        "local",
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
        object_store_memory=OBJECT_STORE_BYTES,
        **ray_compat.get_private_head_options(directory),
    )
    partial_file = directory / f"{ADDRESS_FILE}.partial"
    partial_file.write_text(context.address_info["gcs_address"])
    partial_file.replace(directory / ADDRESS_FILE)
    threading.Event().wait()


if __name__ == "__main__":
    _run_head(Path(sys.argv[1]))
