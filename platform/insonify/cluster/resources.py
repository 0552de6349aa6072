"""The nodes and resources of the connected Ray cluster."""

import math
from collections.abc import Callable
from typing import Any

import ray

from insonify.core.logs import get_logger
from insonify.core.resources import get_slurm_memory
from insonify_sims.problem import require

logger = get_logger(__name__)

DATA_MEMORY_FRACTION = 0.5
"""The fraction of a node's memory that its workers may fill with dataset rows."""
NODE_TASK_TIMEOUT_SECONDS = 120

type RayNode = dict[str, Any]
"""An entry of `ray.nodes()`."""


def get_resource_count(resource: str) -> int:
    """Return the cluster's total of a resource, such as "CPU" or "GPU"."""
    return int(ray.cluster_resources().get(resource, 0))


def get_device_resource() -> str:
    """Return the resource that networks run on: "GPU" if the cluster has any, else "CPU"."""
    return "GPU" if get_resource_count("GPU") else "CPU"


def list_alive_nodes() -> list[RayNode]:
    return [node for node in ray.nodes() if node["Alive"]]


def describe_node(node: RayNode) -> dict[str, Any]:
    """Return the node's host name, core count, GPU count and memory in bytes."""
    resources = node["Resources"]
    return {
        "host": node["NodeManagerHostname"],
        "cores": int(resources.get("CPU", 0)),
        "gpus": int(resources.get("GPU", 0)),
        "memory": int(resources.get("memory", 0)),
    }


def wait_for_cores() -> None:
    """Block until the cluster has a core; a head may have none."""
    if not get_resource_count("CPU"):
        logger.info("Waiting for a node with cores to join the cluster.")
        # A pending task makes an autoscaler add a node.
        ray.get(ray.remote(num_cpus=1, max_retries=-1)(lambda: None).remote())


def compute_data_memory(worker_count: int, resource: str) -> int:
    """Return the bytes of rows that each worker may hold, under any placement of the workers."""
    slurm_memory = get_slurm_memory() or math.inf
    memory_per_worker = []
    for node in list_alive_nodes():
        if slot_count := node["Resources"].get(resource):
            node_memory = min(node["Resources"]["memory"], slurm_memory)
            memory_per_worker.append(node_memory / min(worker_count, slot_count))
    return int(DATA_MEMORY_FRACTION * min(memory_per_worker))


def resolve_worker_count(requested: int | None, default: int, resource: str) -> int:
    """Return `requested`, or `default` for None, after checking it against the cluster's size."""
    worker_count = default if requested is None else requested
    require_worker_count(worker_count, resource)
    return worker_count


def require_worker_count(worker_count: int, resource: str) -> None:
    """Ray would wait forever for more workers than the cluster can run."""
    total = get_resource_count(resource)
    require(
        1 <= worker_count <= total,
        f"workers must be between 1 and {total}, the number of {resource}s; got {worker_count}.",
    )


def get_node_affinity_options(node_id: str | None = None) -> dict[str, Any]:
    """Return options that pin a task or actor to a node, even a busy one. Default: this node."""
    node_id = node_id or ray.get_runtime_context().get_node_id()
    strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, soft=False)
    return {"num_cpus": 0, "scheduling_strategy": strategy}


def run_on_all_nodes[T](function: Callable[[], T]) -> dict[str, T]:
    """Call `function` on each node, and return the results by node ID.

    A node that times out, or that died before Ray detected it, has no entry.
    """
    task = ray.remote(max_retries=0)(lambda: function())
    calls = {
        node["NodeID"]: task.options(**get_node_affinity_options(node["NodeID"])).remote()
        for node in list_alive_nodes()
    }
    results = {}
    for node_id, call in calls.items():
        try:
            results[node_id] = ray.get(call, timeout=NODE_TASK_TIMEOUT_SECONDS)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError:
            continue
    return results
