"""The environment variables that insonify reads, and those that it sets for its workers.

The command line imports this module at startup, so it uses only the standard library.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

HOME_VARIABLE = "INSONIFY_HOME"
STORAGE_VARIABLE = "INSONIFY_STORAGE"
JOB_VARIABLE = "INSONIFY_JOB"
"""Inside a Ray job, its ID."""
JOB_REQUEST_VARIABLE = "INSONIFY_ORDER"
"""Inside a Ray job, the submitted command and its context, as base64-encoded JSON."""
RAY_ADDRESS_VARIABLE = "RAY_ADDRESS"
TRACKING_URI_VARIABLE = "MLFLOW_TRACKING_URI"

MALLOC_VARIABLES = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**29),
}
"""Keep freed memory in the heap. Page faults for each shard or batch cost a third of the time."""
OPENMP_SPIN_VARIABLES = {"KMP_BLOCKTIME": "200us"}
"""By default idle OpenMP threads spin longer, which halves the speed on a busy machine."""


def get_ray_address() -> str | None:
    """Return the address of the shared Ray cluster, or None if a private one is to be used."""
    address = os.environ.get(RAY_ADDRESS_VARIABLE, "").strip()
    return None if address in ("", "local") else address


def get_tracking_uri() -> str | None:
    """Return the URI of the shared MLflow store, or None if the workspace's is to be used."""
    return os.environ.get(TRACKING_URI_VARIABLE) or None


def get_server_variables() -> dict[str, str]:
    """Return the addresses of MLflow and S3 to forward to Ray's workers and jobs.

    Ray logs the variables that it forwards, so an address with credentials is left out.
    """
    names = (TRACKING_URI_VARIABLE, "AWS_ENDPOINT_URL")
    addresses = {name: os.environ.get(name, "") for name in names}
    return {name: address for name, address in addresses.items() if address and "@" not in address}


def get_thread_limit_variables(thread_count: int) -> dict[str, str]:
    """Return explicit thread limits. An inherited limit would override Ray's per-worker value."""
    names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    return dict.fromkeys(names, str(thread_count))


def copy_environment(*excluded_names: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in excluded_names}


@contextmanager
def override_environment(**values: str) -> Iterator[None]:
    previous = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - previous.keys():
            del os.environ[name]
        os.environ.update(previous)
