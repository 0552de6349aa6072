"""`head`, `join` and `nodes`: a shared Ray cluster that requires a token and sends no telemetry."""

import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from insonify.cluster import connection, ray_compat
from insonify.cluster.resources import describe_node, list_alive_nodes
from insonify.core.env import RAY_ADDRESS_VARIABLE, copy_environment, get_ray_address
from insonify.core.network import require_listening
from insonify.core.resources import get_slurm_memory
from insonify.core.supervisor import run_supervised
from insonify_sims.problem import InsonifyError, require, require_integer

MIN_TOKEN_LENGTH = 32
MAX_CORES = 4096
OBJECT_STORE_BYTES = 2**30
JOIN_TIMEOUT_SECONDS = 300


def head(port: int = 6379, cores: int | None = None, ray_options: Sequence[str] = ()) -> NoReturn:
    """Run the head of a new cluster until it is stopped, then exit with Ray's status.

    `RAY_AUTH_TOKEN`, or the file at `RAY_AUTH_TOKEN_PATH`, must hold the cluster's secret.

    Args:
        port: The port on which other nodes join.
        cores: The number of cores to offer for work; 0 keeps work off this node. Default: Slurm's
            allocation, or else all.
        ray_options: Further arguments of `ray start`.

    Raises:
        InputError: If the secret is shorter than 32 characters, or `cores` is out of range.
    """
    environment = _build_node_environment()
    ray_directory = _create_ray_directory()
    environment["HOME"] = str(_create_head_home(ray_directory))
    options = [
        "--head",
        f"--port={port}",
        "--dashboard-host=0.0.0.0",
        f"--temp-dir={ray_directory}",
    ]
    _run_node([*options, *ray_options], cores, environment)


def join(address: str, cores: int | None = None, ray_options: Sequence[str] = ()) -> NoReturn:
    """Run a node of a cluster until it or the head is stopped, then exit with Ray's status.

    `RAY_AUTH_TOKEN`, or the file at `RAY_AUTH_TOKEN_PATH`, must hold the cluster's secret.

    Args:
        address: The head, as `HOST:PORT`.
        cores: The number of cores to offer for work. Default: Slurm's allocation, or else all.
        ray_options: Further arguments of `ray start`.

    Raises:
        InputError: If `address` is a URL, the secret is shorter than 32 characters, or `cores` is
            out of range.
        InsonifyError: If the head accepts no connection within five minutes.
    """
    require("://" not in address, f"address must be the head as HOST:6379, got {address}.")
    environment = _build_node_environment()
    _create_ray_directory()
    _wait_for_head(address, "join")
    _run_node([f"--address={address}", *ray_options], cores, environment)


def nodes(wait: int = 0) -> list[dict[str, Any]]:
    """List the live nodes of the cluster. On a shared cluster, call it on one of the nodes.

    Args:
        wait: First wait, for up to five minutes, until there are this many nodes.

    Returns:
        For each node, its `host` name, its numbers of `cores` and `gpus`, and `memory` in bytes.

    Raises:
        InsonifyError: If the cluster cannot be joined, or fewer than `wait` nodes join it in time.
    """
    deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
    if wait:
        address = get_ray_address()
        if address and address != "auto":
            _wait_for_head(address, RAY_ADDRESS_VARIABLE)
        connection.connect(node_timeout=JOIN_TIMEOUT_SECONDS)
    else:
        connection.connect()
    while len(alive_nodes := list_alive_nodes()) < wait:
        if time.monotonic() > deadline or connection.is_embedded():
            raise InsonifyError(f"Only {len(alive_nodes)} of {wait} nodes have joined the cluster.")
        time.sleep(0.5)
    return [describe_node(node) for node in alive_nodes]


def _wait_for_head(address: str, source: str) -> None:
    deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
    while True:
        try:
            require_listening(address, source)
            return
        except InsonifyError:
            if time.monotonic() > deadline:
                raise
        time.sleep(1)


def _read_token() -> str:
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token
    if token_path := os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return Path(token_path).read_text()
    return ""


def _build_node_environment() -> dict[str, str]:
    require(
        len(_read_token().strip()) >= MIN_TOKEN_LENGTH,
        "Any client of a cluster can run code on it, so it needs a secret of at least "
        f"{MIN_TOKEN_LENGTH} characters: set RAY_AUTH_TOKEN, or RAY_AUTH_TOKEN_PATH to a file.",
    )
    return copy_environment(RAY_ADDRESS_VARIABLE) | {
        "RAY_AUTH_MODE": "token",
        **ray_compat.INTERNAL_VARIABLES["shared_node"],
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
    }


def _create_ray_directory() -> Path:
    """Create Ray's temporary directory."""
    # Short enough for socket paths, and the same on all nodes, which use the head's path.
    directory = Path(f"/tmp/insonify-ray-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    require(directory.lstat().st_uid == os.getuid(), f"{directory} belongs to another account.")
    return directory


def _create_head_home(ray_directory: Path) -> Path:
    """Mirror the user's home with symbolic links, and disable the cloud lookup in the mirror."""
    home = ray_directory / "home"
    home.mkdir(exist_ok=True)
    ray_compat.disable_cloud_lookup(home)
    for entry in Path.home().glob("*"):
        link = home / entry.name
        if not link.exists(follow_symlinks=False):
            link.symlink_to(entry)
    return home


def _run_node(options: list[str], cores: int | None, environment: dict[str, str]) -> NoReturn:
    # Ray detects a container's limits, but not Slurm's.
    if cores is None and (slurm_cores := os.environ.get("SLURM_CPUS_ON_NODE")):
        cores = int(slurm_cores)
    default_options = [
        "--block",
        "--disable-usage-stats",
        "--min-worker-port=0",
        "--max-worker-port=0",
        f"--object-store-memory={OBJECT_STORE_BYTES}",
    ]
    if cores is not None:
        require_integer("cores", cores, 0, MAX_CORES)
        default_options.append(f"--num-cpus={cores}")
    if memory := get_slurm_memory():
        default_options.append(f"--memory={memory}")
    sys.exit(run_supervised(["ray", "start", *default_options, *options], env=environment))
