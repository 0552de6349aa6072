"""`check`: test a cluster's nodes, storage, MLflow and GPUs before real work."""

import socket
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from insonify.cluster import resources
from insonify.cluster.connection import connect, ray
from insonify.core.lease import Lease, hold_lease, require_visible
from insonify.core.paths import PathLike
from insonify.core.resources import get_package_versions
from insonify.core.workspace import get_shared_storage, get_workspace
from insonify.tracking.runs import start_run
from insonify.training.launcher import plan_scaling, run_worker_group
from insonify.training.messages import start_progress_actor
from insonify_sims.problem import Description, GaussianNoise, InsonifyError, Quantity
from insonify_training.data.loaders import InMemoryLoader
from insonify_training.engine.trainer import Trainer
from insonify_training.settings import TrainingSettings
from insonify_training.storage.paths import Location

if TYPE_CHECKING:
    from ray.actor import ActorHandle
    from ray.train import ScalingConfig

PACKAGES = ("insonify", "torch", "numpy", "fenics-dolfinx")
PROBE_DIRECTORY = "_check"
WARMUP_STEPS = 10
CPU_BATCH_SIZE = 64
GPU_BATCH_SIZE = 1024
CPU_GRADIENT_TOLERANCE = 1e-3
GPU_GRADIENT_TOLERANCE = 5e-2
"""Relative to the norm of a single worker's gradient. GPUs compute in bf16."""


def check(storage: PathLike | None = None, workers: int | None = None) -> dict[str, Any]:
    """Test the cluster, in about half a minute.

    Every node must have the same package versions and write access to the storage, and MLflow must
    respond. A group of workers then trains a few steps, and its all-reduced gradient must match
    that of a single worker.

    Args:
        storage: The directory or `s3://` URI to test. Default: `INSONIFY_STORAGE`, or else the
            workspace.
        workers: The number of training workers. Default: one for each GPU, or two without GPUs.

    Returns:
        The tested `storage`; `nodes`, each with its `host`, `cores`, `gpus`, `memory` in bytes and
        package `versions`; and `workers` in rank order, each with its `host`, `device` and relative
        `gradient_difference`.

    Raises:
        InsonifyError: At the first test that fails.
    """
    if storage:
        location = Location.parse(storage)
    else:
        location = get_shared_storage() or Location.parse(get_workspace())
    connect()
    resources.wait_for_cores()
    default_cpu_workers = min(2, resources.get_resource_count("CPU"))
    scaling = plan_scaling(workers, GPU_BATCH_SIZE, default_cpu_workers)
    with start_run("check", str(location)) as run:
        node_reports = _probe_nodes(location)
        _require_same_versions(node_reports)
        worker_reports = _probe_workers(scaling)
        difference = max(report["gradient_difference"] for report in worker_reports)
        reports = {"nodes": node_reports, "workers": worker_reports}
        run.log_metrics((0, {"gradient_difference": difference}))
        run.client.log_dict(run.id, reports, "check.json")
        tolerance = GPU_GRADIENT_TOLERANCE if scaling.use_gpu else CPU_GRADIENT_TOLERANCE
        # Negated, so that NaN fails too.
        if not difference <= tolerance:
            raise InsonifyError(
                f"The gradient of {len(worker_reports)} workers differs from a single worker's by "
                f"{difference:.2g}, over the tolerance of {tolerance:g}: the all-reduce is faulty."
            )
    return {"storage": str(location), **reports}


def _probe_nodes(storage: Location) -> list[dict[str, Any]]:
    """Write to `storage` from every node, and return each node's description and versions."""
    directory = storage / PROBE_DIRECTORY
    with hold_lease(directory, "Another check is running.") as lease:
        versions_by_node = resources.run_on_all_nodes(partial(_probe_node, lease, storage))
    directory.remove_directory()
    reports = []
    for node in resources.list_alive_nodes():
        report = resources.describe_node(node)
        if node["NodeID"] not in versions_by_node:
            raise InsonifyError(
                f"The node {report['host']} hung or crashed while it accessed {storage}."
            )
        reports.append(report | {"versions": versions_by_node[node["NodeID"]]})
    return reports


def _probe_node(lease: Lease, storage: Location) -> dict[str, str]:
    require_visible(lease.file, storage)
    file = lease.make_staging_path()
    file.write(b"probe")
    file.remove()
    return get_package_versions(PACKAGES)


def _require_same_versions(node_reports: list[dict[str, Any]]) -> None:
    reference = node_reports[0]
    for report in node_reports:
        if report["versions"] != reference["versions"]:
            raise InsonifyError(
                f"{report['host']} has {report['versions']}, but {reference['host']} has "
                f"{reference['versions']}."
            )


def _probe_workers(scaling: ScalingConfig) -> list[dict[str, Any]]:
    """Compare the gradients on a worker group, and return the workers' reports in rank order."""
    progress_actor = start_progress_actor()
    run_worker_group(partial(_compare_gradients, progress_actor), scaling)
    messages = ray.get(progress_actor.pop_messages.remote())
    messages.sort(key=lambda message: message.payload["rank"])
    return [message.payload["report"] for message in messages]


def _compare_gradients(progress_actor: ActorHandle, device: torch.device) -> None:
    """Train briefly on noisy images of squares, then compute a gradient alone and all-reduced."""
    image = Quantity("square", "", (16, 16), phases=(0.0, 1.0))
    description = Description("check", image, Quantity("y", "", (16, 16)), GaussianNoise((1, 1)))
    centers = np.random.default_rng(0).integers(3, 13, (256, 2, 1, 1))
    x = (np.abs(np.indices(image.shape) - centers).max(axis=1) <= 2).astype(np.float32)
    is_gpu = device.type == "cuda"
    settings = TrainingSettings(batch_size=GPU_BATCH_SIZE if is_gpu else CPU_BATCH_SIZE)
    trainer = Trainer(InMemoryLoader.from_arrays(description, x, x, settings, device), settings)
    for _ in range(WARMUP_STEPS):
        trainer.step(0.5)
    reference = trainer.compute_gradient(is_distributed=False)
    reduced = trainer.compute_gradient()
    report = {
        "host": socket.gethostname(),
        "device": torch.cuda.get_device_name(device) if is_gpu else "CPU",
        "gradient_difference": float((reduced - reference).norm() / reference.norm()),
    }
    payload = {"rank": trainer.rank, "report": report}
    ray.get(progress_actor.post_message.remote(trainer.steps, payload))
