"""Every use of Ray's private APIs and internal variables. Review this module on each upgrade.

Each use has a test in `test_ray_compat.py` that fails if Ray renames or ignores it. Ray is imported
only inside functions, so importing this module is cheap.
"""

import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from insonify.core.env import override_environment

INTERNAL_VARIABLES: Mapping[str, dict[str, str]] = {
    # After one task's error has been reported, Ray would print the others' tracebacks.
    "driver": {"RAY_IGNORE_UNHANDLED_ERRORS": "1"},
    # Bind to loopback. Despite its name, it applies to Linux too.
    "private_head": {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"},
    # With usage statistics disabled, a head still sends one report to say so.
    "shared_node": {"RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1"},
    # The time between SIGTERM and SIGKILL, in which a stopped job saves its work.
    "job": {"RAY_JOB_STOP_WAIT_TIME_S": "120"},
    "train": {
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "180",
        # The controller detects the end of a run only at a health check.
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    },
    # The watcher is one more process to start, and a private cluster is never preempted.
    "private_train": {"RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"},
    # Lower the overhead per request.
    "serve": {
        "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
        "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
        "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    },
}
"""Ray's internal environment variables, by the kind of process that they are set for."""

BOOTSTRAP_CONFIG_NAME = "ray_bootstrap_config.yaml"
JOB_CLIENT_LOGGERS = ("ray.dashboard.modules.dashboard_sdk", "ray._private.runtime_env.packaging")
GCS_TIMEOUT_SECONDS = 30
DRAIN_POLL_SECONDS = 0.1


# Ray Core


def disable_cloud_lookup(home_directory: Path) -> None:
    """Write the file without which a head queries the cloud providers' metadata addresses."""
    (home_directory / BOOTSTRAP_CONFIG_NAME).write_text("{}\n")


def get_private_head_options(temporary_directory: Path) -> dict[str, Any]:
    """Return the private keyword arguments of `ray.init` for the head of a private cluster."""
    return {
        # Prestarted workers lack the driver's runtime environment, and would never be used.
        "_system_config": {"enable_worker_prestart": False, "prestart_worker_first_driver": False},
        "_temp_dir": str(temporary_directory),
    }


def bind_driver_to_loopback() -> None:
    """Set the constant that Ray reads from its environment on import, which may have happened."""
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False


@contextmanager
def use_auth_token(token: str) -> Iterator[None]:
    """Make a `ray.init` in the block authenticate with `token`, for the rest of the connection.

    Ray caches the mode and the token, so the user's own variables are restored.
    """
    import ray

    with override_environment(RAY_AUTH_MODE="token"):
        ray._raylet.Config.initialize("")
        with override_environment(RAY_AUTH_TOKEN=token):
            token_loader = ray._raylet.AuthenticationTokenLoader.instance()
            token_loader.reset_cache()
            token_loader.has_token()
        yield


def disable_worker_log_printing() -> None:
    """Even with `log_to_driver=False`, Ray prints task retries on standard output."""
    from ray._private import worker

    worker._worker_logs_enabled = False


def wait_for_local_node(address: str, timeout: float) -> bool:
    """Return whether this machine is, or within `timeout` seconds becomes, a node at `address`."""
    import ray

    client = ray._raylet.GcsClient(address)
    deadline = time.monotonic() + timeout
    while True:
        for node in client.get_all_node_info(timeout=GCS_TIMEOUT_SECONDS).values():
            if node.state == node.ALIVE and os.access(node.raylet_socket_name, os.F_OK):
                return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.5)


def list_available_per_node(resource: str) -> list[int]:
    """Return the unused amount of `resource` on each node. The public API has only the total."""
    from ray._private.state import available_resources_per_node

    return [int(node.get(resource, 0)) for node in available_resources_per_node().values()]


def disable_job_client_logging() -> None:
    """Disable loggers that report each upload. One sets its own level, ignoring that of `ray`."""
    for name in JOB_CLIENT_LOGGERS:
        logging.getLogger(name).disabled = True


# Ray Train


def get_trainer_class(is_embedded: bool) -> type:
    """Return a `TorchTrainer` that starts no unused helper actors, each of which takes seconds."""
    from ray.train.torch import TorchTrainer
    from ray.train.v2._internal.callbacks import DatasetsCallback
    from ray.train.v2._internal.callbacks.placement_group_callback import (
        PlacementGroupCleanerCallback,
    )
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy

    # Workers read their own rows, and a private cluster ends with its driver.
    unused_callbacks = [DatasetsCallback]
    if is_embedded:
        unused_callbacks.append(PlacementGroupCleanerCallback)

    class NoAutoscalingPolicy(FixedScalingPolicy):
        def after_controller_start(self, train_run_context: object) -> None:
            """Do not start the actor that sends resource requests to the autoscaler."""

        def _maybe_send_resource_request(self) -> None:
            """Do not call that actor."""

    class LeanTrainer(TorchTrainer):
        def _initialize_and_run_controller(self, **controller_options: Any) -> Any:
            if is_embedded:
                controller_options["scaling_policy"] = NoAutoscalingPolicy(self.scaling_config)
            return super()._initialize_and_run_controller(**controller_options)

        def _create_default_callbacks(self) -> list[object]:
            return [
                callback
                for callback in super()._create_default_callbacks()
                if not isinstance(callback, tuple(unused_callbacks))
            ]

    return LeanTrainer


# Ray Serve


def bind_replica_grpc_to_loopback() -> None:
    """Call in a replica's constructor. Serve binds its gRPC port on all interfaces otherwise."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, "127.0.0.1:0")


def is_serve_running() -> bool:
    """Return whether a Serve controller exists. `serve.status()` cannot tell an idle one."""
    from ray.serve.context import _get_global_client

    return _get_global_client(raise_if_no_controller_running=False) is not None


def drain_proxies(timeout: float) -> None:
    """Stop accepting connections, and wait until every response is written to its socket.

    A replica's request ends when the proxy has the response, not when the client has. On shutdown
    Serve then kills the proxy, and whatever uvicorn still buffers for a slow client is lost.
    """
    import ray
    from ray.serve.context import _get_global_client

    # Nested, so that it is pickled by value and the proxy imports nothing of this package.
    def request_exit(proxy: Any) -> bool:
        """Run in the proxy, and return whether its uvicorn server has exited."""
        if proxy._running_http_server_task is None:
            return True
        task, server = proxy._start_http_server_task.result()
        server.should_exit = True
        return task.done()

    deadline = time.monotonic() + timeout
    controller = _get_global_client()._controller
    try:
        proxies = ray.get(controller.get_proxies.remote(), timeout=timeout).values()
        while (remaining := deadline - time.monotonic()) > 0:
            calls = [proxy.__ray_call__.remote(request_exit) for proxy in proxies]
            if all(ray.get(calls, timeout=remaining)):
                return
            time.sleep(DRAIN_POLL_SECONDS)
    except ray.exceptions.RayActorError, ray.exceptions.GetTimeoutError:
        # A proxy that is dead or hung has nothing left to deliver.
        return
