"""Run one function on a group of Ray Train workers that share a PyTorch process group."""

import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from insonify.cluster import connection, ray_compat, resources
from insonify.core.env import MALLOC_VARIABLES, OPENMP_SPIN_VARIABLES, get_thread_limit_variables
from insonify.core.logs import get_logger
from insonify.core.resources import find_gpu_variable, select_device
from insonify.training.rendezvous import FileRendezvousConfig
from insonify_sims.problem import InsonifyError, summarize_error

from ray import train  # isort: skip
from ray.train.torch import TorchConfig, get_device  # isort: skip

logger = get_logger(__name__)

RELEASE_TIMEOUT_SECONDS = 5
"""How long to wait for work that has just ended to release its resources."""
MAX_THREADS = 8
"""A batch is too small to keep more threads of one worker busy."""

type WorkerFunction = Callable[[torch.device], None]


class WorkerLostError(InsonifyError):
    """A worker failed, and neither the data nor the settings are the cause."""


def plan_scaling(
    requested_workers: int | None, batch_size: int, default_cpu_workers: int = 1
) -> train.ScalingConfig:
    """Wait for free resources, and divide them among the workers.

    By default there is one worker per GPU. Without GPUs, one worker uses a node's free cores.
    """
    resource = resources.get_device_resource()
    use_gpu = resource == "GPU"
    if not use_gpu and (variable := find_gpu_variable()):
        # Raises a more specific error if PyTorch cannot use the GPUs.
        select_device()
        raise InsonifyError(f"This process was given GPUs ({variable}), but Ray's nodes have none.")
    default_count = resources.get_resource_count("GPU") if use_gpu else default_cpu_workers
    worker_count = resources.resolve_worker_count(
        requested_workers, min(batch_size, default_count), resource
    )
    free_per_node = _wait_for_free_resources(worker_count, resource)
    if use_gpu:
        return train.ScalingConfig(num_workers=worker_count, use_gpu=True)
    core_count = min(_compute_cores_per_worker(free_per_node, worker_count), MAX_THREADS)
    return train.ScalingConfig(num_workers=worker_count, resources_per_worker={"CPU": core_count})


def _compute_cores_per_worker(free_per_node: list[int], worker_count: int) -> int:
    """Return the most cores that each worker can have, given that a worker is on one node."""
    core_count = max(free_per_node)
    while sum(free // core_count for free in free_per_node) < worker_count:
        core_count -= 1
    return core_count


def _wait_for_free_resources(worker_count: int, resource: str) -> list[int]:
    """Return the free amount on each node: once all is free, or after a timeout, enough."""
    deadline = time.monotonic() + RELEASE_TIMEOUT_SECONDS
    has_logged = False
    while True:
        free_per_node = ray_compat.list_available_per_node(resource)
        total = resources.get_resource_count(resource)
        # The cluster may shrink during the wait.
        resources.require_worker_count(worker_count, resource)
        timed_out = time.monotonic() > deadline
        if sum(free_per_node) >= (worker_count if timed_out else total):
            return free_per_node
        if timed_out and not has_logged:
            logger.info("Waiting for %d of the cluster's %ss to be free.", worker_count, resource)
            has_logged = True
        time.sleep(0.2)


def run_worker_group(function: WorkerFunction, scaling: train.ScalingConfig) -> None:
    """Call `function` with its device on every worker, and wait until all have returned.

    A worker's `InsonifyError` or `OSError` is raised as it is, any other as a `WorkerLostError`.
    """
    is_embedded = connection.is_embedded()
    for name, value in ray_compat.INTERNAL_VARIABLES["train"].items():
        os.environ.setdefault(name, value)
    if is_embedded:
        os.environ.update(ray_compat.INTERNAL_VARIABLES["private_train"])
    with tempfile.TemporaryDirectory() as directory:
        if is_embedded or scaling.num_workers == 1:
            torch_config = FileRendezvousConfig()
            rendezvous_file = Path(directory, "rendezvous")
        else:
            torch_config = TorchConfig(_get_backend_name(scaling.use_gpu))
            rendezvous_file = None
        worker_main = partial(_run_in_process_group, function, rendezvous_file)
        trainer = ray_compat.get_trainer_class(is_embedded)(
            # As `train_loop_config`, the function would be unpickled in the controller too.
            lambda: worker_main(),
            torch_config=torch_config,
            scaling_config=scaling,
            run_config=_build_run_config(directory, scaling),
        )
        try:
            trainer.fit()
        except train.TrainingFailedError as error:
            causes = list(getattr(error, "worker_failures", {}).values()) or [error]
            for cause in causes:
                if isinstance(cause, InsonifyError | OSError):
                    raise cause from None
            raise WorkerLostError(summarize_error(causes[0])) from error


def _build_run_config(temporary_directory: str, scaling: train.ScalingConfig) -> train.RunConfig:
    thread_count = int((scaling.resources_per_worker or {}).get("CPU", 1))
    variables = get_thread_limit_variables(thread_count) | MALLOC_VARIABLES | OPENMP_SPIN_VARIABLES
    return train.RunConfig(
        # Workers write their own checkpoints, which a kill cannot leave half registered.
        storage_path=temporary_directory,
        # A retry would wait forever for a lost node. The caller retries with fewer workers.
        failure_config=train.FailureConfig(controller_failure_limit=0),
        worker_runtime_env={"env_vars": variables},
    )


def _get_backend_name(use_gpu: bool) -> str:
    return "nccl" if use_gpu else "gloo"


def _run_in_process_group(function: WorkerFunction, rendezvous_file: Path | None) -> None:
    """Run on each worker. Without `rendezvous_file`, Ray has set up the process group."""
    context = train.get_context()
    world_size = context.get_world_size()
    device = get_device() if select_device().type == "cuda" else torch.device("cpu")
    # Saturated sigmoids produce subnormal numbers, which some CPUs handle 100 times slower.
    torch.set_flush_denormal(True)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if rendezvous_file and world_size > 1:
        dist.init_process_group(
            _get_backend_name(device.type == "cuda"),
            store=dist.FileStore(str(rendezvous_file), world_size),
            rank=context.get_world_rank(),
            world_size=world_size,
        )
    try:
        function(device)
    except torch.OutOfMemoryError as error:
        raise InsonifyError("A GPU ran out of memory: lower batch_size or --memory.") from error
