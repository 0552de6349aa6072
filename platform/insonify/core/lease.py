"""An exclusive write lease on a directory, for any storage. It expires if its holder is killed.

Object stores and many network file systems have no locks. The holder therefore writes a lease
file, and keeps rewriting a heartbeat file beside it. Another process may remove a lease whose
heartbeat has stopped, so the holder checks that its lease file exists before each change.
"""

import json
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from insonify.core.clock import SYSTEM_CLOCK, Clock
from insonify.core.env import STORAGE_VARIABLE
from insonify.core.logs import get_logger
from insonify_sims.problem import StorageError
from insonify_training.storage.paths import Location
from insonify_training.storage.retry import call_with_retries

logger = get_logger(__name__)

LEASE_DIRECTORY = "_claims"
LEASE_SUFFIX = ".claim"
HEARTBEAT_SECONDS = 1.0
LEASE_TIMEOUT_SECONDS = 15.0
VISIBILITY_ATTEMPTS = 10


@dataclass
class Lease:
    directory: Location
    """Where the lease, heartbeat and staging files are."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    progress: dict[str, Any] = field(default_factory=dict)
    """The holder's progress, which is written with each heartbeat."""

    @property
    def file(self) -> Location:
        return self.directory / f"{self.id}{LEASE_SUFFIX}"

    @property
    def heartbeat_file(self) -> Location:
        return self.directory / f"{self.id}.beat"

    def make_staging_path(self) -> Location:
        """Return a unique path. The next holder removes it, so an expired one cannot publish it."""
        return self.directory / f"{self.id}-{uuid.uuid4().hex}.staged"

    def require_held(self) -> None:
        if not call_with_retries(self.file.exists):
            raise StorageError(
                f"This process wrote no heartbeat for over {LEASE_TIMEOUT_SECONDS:g} s and "
                f"another took its place, or {self.file} was deleted."
            )


@contextmanager
def hold_lease(
    directory: Location, busy_message: str, clock: Clock = SYSTEM_CLOCK
) -> Iterator[Lease]:
    """Be the only writer in `directory`, or raise a `StorageError` with `busy_message`."""
    lease = Lease(directory / LEASE_DIRECTORY)
    released = threading.Event()
    heartbeat_thread = threading.Thread(
        target=_write_heartbeats, args=(lease, released), daemon=True
    )
    acquired = False
    try:
        _acquire_lease(lease, busy_message, clock)
        acquired = True
        heartbeat_thread.start()
        # Do this before the caller reads what a previous holder has published.
        _remove_stale_files(lease)
        yield lease
    finally:
        released.set()
        if heartbeat_thread.is_alive():
            heartbeat_thread.join()
        with suppress(OSError):
            _release_lease(lease, is_holder=acquired and lease.file.exists())


def list_contents(directory: Location) -> set[str]:
    """Return the names in `directory`, except for hidden files and the lease directory."""
    return {
        name
        for name in directory.list_names()
        if name != LEASE_DIRECTORY and not name.startswith(".")
    }


def require_visible(file: Location, directory: Location, clock: Clock = SYSTEM_CLOCK) -> None:
    """Check that a worker sees `file`. Its node may have a local directory of the same name."""
    for _ in range(VISIBILITY_ATTEMPTS):
        if call_with_retries(file.exists):
            return
        # A network file system caches a failed lookup until the directory is listed again.
        clock.sleep(1)
        directory.list_names()
    raise StorageError(
        f"The node {socket.gethostname()} does not see {directory}: datasets and "
        f"{STORAGE_VARIABLE} need a path that all nodes share, or an s3:// URI."
    )


def read_holder_progress(directory: Location) -> dict[str, Any] | None:
    """Return the latest progress of the process that holds `directory`, or None if none does."""
    for lease in _list_leases(directory / LEASE_DIRECTORY):
        if _is_alive(lease, SYSTEM_CLOCK):
            return _read_record(lease.heartbeat_file).get("news", {})
    return None


def _acquire_lease(lease: Lease, busy_message: str, clock: Clock) -> None:
    while True:
        for other in _list_leases(lease.directory):
            if _is_alive(other, clock):
                host = _read_record(other.file).get("host", "another machine")
                raise StorageError(f"{busy_message} It runs on {host}.")
            other.file.remove()
        owner = {"host": socket.gethostname(), "machine": _get_machine_id(), "process": os.getpid()}
        lease.file.write_json(owner)
        # If two processes write at once, at least one of them sees both files and backs off.
        if [other.id for other in _list_leases(lease.directory)] == [lease.id]:
            return
        lease.file.remove()
        clock.sleep(random.random())


def _release_lease(lease: Lease, is_holder: bool) -> None:
    for name in lease.directory.list_names():
        if name.startswith(lease.id) or (is_holder and name.endswith(".partial")):
            (lease.directory / name).remove()
    lease.directory.remove_if_empty()


def _remove_stale_files(lease: Lease) -> None:
    """Remove the heartbeat and staging files of previous holders."""
    for name in lease.directory.list_names():
        if not name.endswith(LEASE_SUFFIX) and not name.startswith((lease.id, ".")):
            (lease.directory / name).remove()


def _list_leases(lease_directory: Location) -> list[Lease]:
    return [
        Lease(lease_directory, name.removesuffix(LEASE_SUFFIX))
        for name in lease_directory.list_names()
        if name.endswith(LEASE_SUFFIX)
    ]


def _is_alive(lease: Lease, clock: Clock) -> bool:
    """Wait for the heartbeat to change. Its timestamp is from another clock, and is not used."""
    owner = _read_record(lease.file)
    is_local = owner.get("machine") == _get_machine_id()
    if is_local and not Path(f"/proc/{owner['process']}").exists():
        return False
    first_heartbeat = _read_record(lease.heartbeat_file)
    start_time = clock.get_time()
    has_logged = False
    while (elapsed := clock.get_time() - start_time) < LEASE_TIMEOUT_SECONDS:
        if not lease.file.exists():
            break
        clock.sleep(HEARTBEAT_SECONDS / 4)
        if _read_record(lease.heartbeat_file) not in (first_heartbeat, {}):
            return True
        if elapsed > 3 * HEARTBEAT_SECONDS and not has_logged:
            logger.info("Making sure that a silent process on %s has ended.", owner.get("host"))
            has_logged = True
    return False


def _write_heartbeats(lease: Lease, released: threading.Event) -> None:
    while not released.is_set():
        with suppress(OSError):
            lease.heartbeat_file.write_json({"time": time.time(), "news": lease.progress})
        released.wait(HEARTBEAT_SECONDS)


def _read_record(file: Location) -> dict[str, Any]:
    """Return the JSON object in `file`, or {} while the file is being replaced or removed."""
    try:
        return json.loads(call_with_retries(file.read))
    except FileNotFoundError, ValueError:
        return {}


def _get_machine_id() -> str:
    """Return an ID that is equal only for processes that see the same PIDs."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot_id} {Path('/proc/self/ns/pid').readlink()} {os.getuid()}"
