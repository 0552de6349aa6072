"""The connection to Ray: the cluster at RAY_ADDRESS, or a private one that ends with this process.

Importing this module sets Ray's environment variables. Call `connect` before any function of Ray,
which would otherwise start a cluster with its own defaults.
"""

import atexit
import logging
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

from insonify.cluster import ray_compat

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ.update(ray_compat.INTERNAL_VARIABLES["driver"])
if os.environ.get("CUDA_VISIBLE_DEVICES") == "-1":
    # CUDA reads -1 as no GPU, but Ray reads it as the ID of one.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import ray

from insonify.cluster.private_head import PrivateHead
from insonify.core.env import RAY_ADDRESS_VARIABLE, get_ray_address
from insonify.core.failure_log import add_log_source, log_failures
from insonify.core.network import require_listening
from insonify.core.startup import configure_gc
from insonify_sims.finite_elements import SINGLE_NODE_MPI_ENV
from insonify_sims.problem import InsonifyError, require, summarize_error

__all__ = ["ray"]

NODE_START_TIMEOUT_SECONDS = 10
LOOPBACK_VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

_private_head: PrivateHead | None = None


def connect(node_timeout: float = NODE_START_TIMEOUT_SECONDS) -> None:
    """Connect to Ray, unless already connected. A private cluster lasts as long as this process.

    On a shared cluster, wait up to `node_timeout` seconds for this machine's node to start.
    """
    if ray.is_initialized():
        return
    ray_compat.disable_worker_log_printing()
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    if address := get_ray_address():
        _stop_private_head()
        _connect_to_shared_cluster(address, node_timeout)
    else:
        with log_failures():
            _connect_to_private_head()
    # Ray's own handler exits with no time to save a checkpoint.
    if callable(sigterm_handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, sigterm_handler)


def is_embedded() -> bool:
    """Return whether the cluster is private to this process."""
    return _private_head is not None


def get_private_head() -> PrivateHead | None:
    return _private_head


def format_token_error(address: str) -> str:
    return f"Ray at {address} requires its token: set RAY_AUTH_TOKEN."


def _connect_to_shared_cluster(address: str, node_timeout: float) -> None:
    require(
        "://" not in address,
        f"RAY_ADDRESS={address} cannot be joined. On a node, set it to HEAD:6379. From elsewhere, "
        "set it to http://HEAD:8265, where generate, train, evaluate, tune and check run as jobs "
        "(in Python, through insonify.submit).",
    )
    try:
        if address != "auto":
            require_listening(address, RAY_ADDRESS_VARIABLE)
            # Without a local node, ray.init would take a minute to fail.
            require(
                ray_compat.wait_for_local_node(address, node_timeout),
                f"This machine is not a node of the cluster at {address}: from here, set "
                f"RAY_ADDRESS to http://{address.rpartition(':')[0]}:8265.",
            )
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except ray.exceptions.AuthenticationError as error:
        raise InsonifyError(format_token_error(address)) from error
    except InsonifyError:
        raise
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        cause = summarize_error(error)
        raise InsonifyError(f"Cannot join Ray at RAY_ADDRESS={address}: {cause}.") from error


def _connect_to_private_head() -> None:
    global _private_head
    _stop_private_head()
    _private_head = PrivateHead()
    atexit.register(_stop_private_head)
    ray_compat.bind_driver_to_loopback()
    address = _private_head.wait_for_address()
    runtime_env = {
        "env_vars": {"HOME": str(Path.home()), **LOOPBACK_VARIABLES, **SINGLE_NODE_MPI_ENV},
        "worker_process_setup_hook": f"{configure_gc.__module__}.{configure_gc.__name__}",
    }
    with ray_compat.use_auth_token(_private_head.token):
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, runtime_env=runtime_env)


def _stop_private_head() -> None:
    global _private_head
    if _private_head:
        ray.shutdown()
        _private_head.stop()
        _private_head = None


def _read_ray_logs() -> Iterator[str]:
    if _private_head:
        yield from _private_head.read_log_tails()
    elif get_ray_address():
        yield "Ray's own logs are on each node, in session_latest/logs of its temporary directory."


add_log_source(_read_ray_logs)
