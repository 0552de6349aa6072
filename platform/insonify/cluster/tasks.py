"""Map a function over items: as Ray tasks, or in this process when that is cheaper."""

import math
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import batched
from typing import TYPE_CHECKING

from insonify.core.env import MALLOC_VARIABLES, get_ray_address, get_thread_limit_variables
from insonify.core.failure_log import log_failures
from insonify.core.progress import show_progress
from insonify_sims.problem import InsonifyError, summarize_error

if TYPE_CHECKING:
    from ray import ObjectRef

MAX_CHUNK_SIZE = 64
CHUNKS_PER_WORKER = 4
MAX_TASK_RETRIES = 10


def parallel_map[I, R](
    label: str, function: Callable[[I], R], items: Sequence[I], prefer_gpu: bool = False
) -> Iterator[R]:
    """Yield the results in order, under a progress bar. Uses Ray only if RAY_ADDRESS is set.

    If `prefer_gpu` is true, each call gets a GPU where the cluster has any.
    """
    if get_ray_address():
        results = _map_on_cluster(function, items, prefer_gpu)
    else:
        results = map(function, items)
    with show_progress(label, len(items)) as update_progress:
        for result in results:
            update_progress(advance=1)
            yield result


def map_unordered[I, R](
    function: Callable[[I], R], items: Sequence[I], workers: int | None
) -> Iterator[tuple[int, R]]:
    """Yield each item's index and result as it completes. For calls that are worth starting Ray."""
    is_serial = not get_ray_address() and (workers == 1 or len(items) == 1)
    if not items or is_serial:
        yield from enumerate(map(function, items))
        return
    from insonify.cluster import resources
    from insonify.cluster.connection import connect, ray

    connect()
    resources.wait_for_cores()
    core_count = resources.get_resource_count("CPU")
    worker_count = resources.resolve_worker_count(workers, core_count, "CPU")
    pending = deque(enumerate(items))
    running: dict[ObjectRef, int] = {}
    with log_failures(), _manage_tasks(function, "CPU", running) as submit_chunk:
        while pending or running:
            while pending and len(running) < worker_count:
                index, item = pending.popleft()
                running[submit_chunk([item])] = index
            (finished,), _ = ray.wait(list(running))
            yield running.pop(finished), ray.get(finished)[0]


def _map_on_cluster[I, R](
    function: Callable[[I], R], items: Sequence[I], prefer_gpu: bool
) -> Iterator[R]:
    from insonify.cluster import resources
    from insonify.cluster.connection import connect, ray

    connect()
    resource = resources.get_device_resource() if prefer_gpu else "CPU"
    max_running = CHUNKS_PER_WORKER * max(1, resources.get_resource_count(resource))
    chunk_size = min(MAX_CHUNK_SIZE, math.ceil(max(1, len(items)) / max_running))
    running: deque[ObjectRef] = deque()
    with log_failures(), _manage_tasks(function, resource, running) as submit_chunk:
        for chunk in batched(items, chunk_size, strict=False):
            running.append(submit_chunk(chunk))
            if len(running) > max_running:
                yield from ray.get(running.popleft())
        while running:
            yield from ray.get(running.popleft())


@contextmanager
def _manage_tasks[I](
    function: Callable[[I], object], resource: str, running: Iterable[ObjectRef]
) -> Iterator[Callable[[Sequence[I]], ObjectRef]]:
    """Yield a function that submits a chunk of items. On exit, cancel the tasks in `running`."""
    from insonify.cluster.connection import ray

    task = ray.remote(
        num_gpus=int(resource == "GPU"),
        max_retries=MAX_TASK_RETRIES,
        # Reuse the workers, with their compiled forms and GPU contexts.
        max_calls=0,
        runtime_env={"env_vars": get_thread_limit_variables(1) | MALLOC_VARIABLES},
    )(_map_chunk)
    try:
        yield partial(task.remote, ray.put(function))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise InsonifyError(f"A worker crashed repeatedly: {summarize_error(error)}.") from error
    finally:
        for call in running:
            ray.cancel(call)


def _map_chunk[I, R](function: Callable[[I], R], chunk: Sequence[I]) -> list[R]:
    try:
        return list(map(function, chunk))
    except InsonifyError as error:
        raise type(error)(f"On {socket.gethostname()}: {error}") from error
