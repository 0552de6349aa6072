"""An elastic pool of actors: it follows the cluster's capacity, and replaces actors that die.

All state changes happen on the driver's thread. Futures only enqueue events for its loop.
"""

import queue
import re
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from insonify.cluster import connection as cluster
from insonify.cluster.connection import ray
from insonify.cluster.resources import describe_node, list_alive_nodes
from insonify.core.env import MALLOC_VARIABLES, get_thread_limit_variables
from insonify.core.lease import Lease
from insonify.core.logs import get_logger
from insonify.datasets.generation.actor import SimulatorActor, draw_row
from insonify.datasets.generation.messages import RowSpan, TaskResult
from insonify.datasets.generation.node_health import NodeHealthTracker
from insonify.datasets.generation.planning import count_actor_slots
from insonify.datasets.generation.publisher import ShardPublisher
from insonify.datasets.generation.work_queue import WorkQueue
from insonify_sims.problem import (
    InsonifyError,
    Params,
    Problem,
    Simulation,
    extract_params,
    summarize_error,
)
from insonify_training.data.dataset import Dataset
from insonify_training.storage.retry import RETRY_TIMEOUT_SECONDS

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

logger = get_logger(__name__)

RECONCILE_INTERVAL_SECONDS = 1.0
MIN_PROBE_COUNT = 3
MAX_PROBED_ROWS = 30
MAX_PROBE_SECONDS = 120
"""After this time, `MIN_PROBE_COUNT` failures suffice to reject a solver."""
TASK_BUDGET_FACTOR = 3
"""A task's time budget, as a multiple of its expected duration."""
UNRESPONSIVE_FACTOR = 6
"""An actor is replaced after this multiple of the solve and storage timeouts with no response."""
MAX_CONSECUTIVE_DEATHS_PER_ACTOR = 8
"""More deaths than this, with no task completed in between, indicate a systematic failure."""
MISSING_FILE_PATTERN = re.compile("FileNotFoundError|ModuleNotFoundError|No such file|not found")
"""Matched against text, because the error may come from an external program."""
ARROW_SYSTEM_ALLOCATOR = {"ARROW_DEFAULT_MEMORY_POOL": "system"}
ACTOR_LOST_ERRORS = (
    ray.exceptions.RayActorError,
    ray.exceptions.ObjectLostError,
    ray.exceptions.OutOfMemoryError,
)


@dataclass(eq=False)
class ActorState:
    handle: ActorHandle
    solve_timeout: float
    node: str = ""
    is_ready: bool = False
    is_warm: bool = False
    """Whether it has completed a task, and so has imported and compiled the solver."""
    assigned_spans: list[RowSpan] = field(default_factory=list)
    last_response_time: float = 0.0


class ActorPool:
    def __init__(
        self,
        problem: Problem,
        dataset: Dataset,
        lease: Lease,
        work_queue: WorkQueue,
        ranks: int,
        max_workers: int | None,
    ) -> None:
        self.work_queue = work_queue
        self.publisher = ShardPublisher(dataset, lease)
        self.actors: set[ActorState] = set()
        self.ready_count = 0
        self.death_count = 0
        self._problem = problem
        self._dataset = dataset
        self._lease = lease
        self._ranks = ranks
        self._max_workers = max_workers
        self._clock = work_queue.clock
        self._actor_class = ray.remote(
            num_cpus=ranks,
            # Ray sets the actor's CUDA_VISIBLE_DEVICES, which its solver process inherits.
            num_gpus=int(problem.gpu),
            # Two tasks, and a call that changes their timeout.
            max_concurrency=3,
            runtime_env={
                "env_vars": get_thread_limit_variables(1)
                | MALLOC_VARIABLES
                | ARROW_SYSTEM_ALLOCATOR
            },
        )(SimulatorActor)
        self._actor_arguments = (ray.put(problem), ray.put(dataset), lease, ranks)
        self._node_health = NodeHealthTracker(self._clock)
        self._alive_nodes: set[str] = set()
        self._reported_nodes: set[str] = set()
        self._consecutive_deaths = 0
        self._peak_ready_count = 0
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._next_reconcile_time = 0.0
        self._is_dispatching = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for actor in self.actors:
            ray.kill(actor.handle)
        self.publisher.shutdown()

    def restart(self, problem: Problem, dataset: Dataset) -> None:
        """Replace all actors with ones for another description, before dispatching starts."""
        for actor in list(self.actors):
            self._remove_actor(actor)
        self.publisher.shutdown()
        self.publisher = ShardPublisher(dataset, self._lease)
        self._problem = problem
        self._dataset = dataset
        self._actor_arguments = (ray.put(problem), ray.put(dataset), self._lease, self._ranks)

    def probe_solver(self, row_count: int = 1) -> list[Simulation]:
        """Return about `row_count` of the first rows, in double precision, or fewer if time is up.

        Raise the first row's error if the solver fails on each of the first few rows.
        """
        errors: list[InsonifyError] = []
        simulations: list[Simulation] = []
        deadline = self._clock.get_time() + MAX_PROBE_SECONDS
        block_size = self._problem.batch_size or 1
        for start in range(0, max(MAX_PROBED_ROWS, MIN_PROBE_COUNT * block_size), block_size):
            if start >= self._dataset.size and not simulations:
                break
            span = range(start, start + block_size)
            result = self._call_actor("probe_rows", span, node_index=len(errors))
            if isinstance(result, InsonifyError):
                errors.append(result)
            else:
                simulations += result
            is_decided = simulations or len(errors) >= MIN_PROBE_COUNT
            if len(simulations) >= row_count or (is_decided and self._clock.get_time() > deadline):
                break
        if simulations:
            # A few fast solves are too little evidence to shorten the timeout.
            self.work_queue.max_solve_seconds = 0
            return simulations
        first_error = errors[0]
        message = str(first_error)
        if MISSING_FILE_PATTERN.search(message):
            message += " Workers have only the files that the problem declares."
        raise type(first_error)(message) from first_error

    def reproduces_shard(self, span: range) -> bool:
        return self._call_actor("reproduces_shard", span)

    def drain_queue(self, report_progress: Callable[[], None]) -> None:
        """Process the work queue, and call `report_progress` about once a second."""
        self._is_dispatching = True
        self._next_reconcile_time = 0
        while self.work_queue.remaining_count and not self.work_queue.failure_limit_exceeded:
            if self._run_loop_iteration():
                report_progress()
        self.publisher.flush()

    def _call_actor(self, method_name: str, argument: object, node_index: int = 0) -> Any:
        """Make a blocking call before dispatching starts. `node_index` cycles through the nodes."""
        while True:
            while not self.ready_count:
                self._run_loop_iteration()
            actors_by_node = {actor.node: actor for actor in self.actors if actor.is_ready}
            nodes = sorted(actors_by_node)
            actor = actors_by_node[nodes[node_index % len(nodes)]]
            with suppress(*ACTOR_LOST_ERRORS):
                start_time = self._clock.get_time()
                result = ray.get(getattr(actor.handle, method_name).remote(argument))
                # If all remaining rows hang, no other solve would set their timeout.
                self.work_queue.max_solve_seconds = self._clock.get_time() - start_time
                return result
            self._handle_actor_death(actor, "it died on a trial row")

    def _run_loop_iteration(self) -> bool:
        """Reconcile the pool if that is due, and handle one event. Return whether it was due."""
        is_due = self._clock.get_time() >= self._next_reconcile_time
        if is_due:
            self._next_reconcile_time = self._clock.get_time() + RECONCILE_INTERVAL_SECONDS
            self._check_actors()
            self._resize_pool()
        try:
            timeout = max(0, self._next_reconcile_time - self._clock.get_time())
            handle_event = self._events.get(timeout=timeout)
        except queue.Empty:
            return is_due
        handle_event()
        return is_due

    def _on_completion[T](self, future: Future[T], handler: Callable[[Future[T]], None]) -> None:
        future.add_done_callback(lambda _: self._events.put(partial(handler, future)))

    def _on_actor_response[T](
        self, actor: ActorState, call: ObjectRef, handler: Callable[[T], None]
    ) -> None:
        """Pass the call's result to `handler`, unless the actor has died or been removed."""

        def handle_response(future: Future[T]) -> None:
            if actor not in self.actors:
                return
            if isinstance(error := future.exception(), ACTOR_LOST_ERRORS):
                self._handle_actor_death(actor, summarize_error(error))
            else:
                handler(future.result())

        self._on_completion(call.future(), handle_response)

    def _check_actors(self) -> None:
        """Remove unresponsive actors. Update the others' timeouts, and dispatch tasks to them."""
        now = self._clock.get_time()
        for actor in list(self.actors):
            solve_timeout = self.work_queue.get_solve_timeout(actor.is_warm)
            # An actor stops its own hung solver, so this only catches an actor that itself hangs.
            response_timeout = UNRESPONSIVE_FACTOR * (solve_timeout + RETRY_TIMEOUT_SECONDS)
            if actor.assigned_spans and now - actor.last_response_time > response_timeout:
                self._handle_actor_death(actor, "it stopped responding")
            elif actor.is_ready:
                if actor.solve_timeout != solve_timeout:
                    actor.solve_timeout = solve_timeout
                    actor.handle.set_solve_timeout.remote(solve_timeout)
                self._dispatch_tasks(actor)

    def _resize_pool(self) -> None:
        nodes = [describe_node(node) for node in list_alive_nodes()]
        self._alive_nodes = {node["host"] for node in nodes}
        capacity = sum(count_actor_slots(node, self._ranks, self._problem.gpu) for node in nodes)
        target_size = self._compute_target_size(capacity)
        # Removing idle actors lets an autoscaler release their nodes. Unusable ones go first.
        idle_actors = [actor for actor in self.actors if not actor.assigned_spans]
        idle_actors.sort(
            key=lambda actor: actor.is_ready and not self._node_health.is_suspended(actor.node)
        )
        surplus_count = max(0, len(self.actors) - target_size)
        for actor in idle_actors[:surplus_count]:
            self._remove_actor(actor)
        for _ in range(target_size - len(self.actors)):
            self._start_actor()

    def _compute_target_size(self, capacity: int) -> int:
        """`capacity` is the number of actors that fit on the cluster's current nodes."""
        # Actors that cannot be scheduled yet are what makes an autoscaler add nodes.
        headroom = 0 if cluster.is_embedded() else 1 + capacity // 4
        demand = self.work_queue.pending_count + self._count_busy_actors()
        if not self._is_dispatching:
            # The calls before dispatching need an actor.
            demand += 1
        if self._max_workers:
            demand = min(demand, self._max_workers)
        # Blocked actors keep their cores, so that their replacements start on other nodes.
        blocked_count = sum(map(self._is_blocked, self.actors))
        return min(capacity + headroom, demand + blocked_count)

    def _is_blocked(self, actor: ActorState) -> bool:
        """Whether its node is suspended, or it is idle while retries wait for other nodes."""
        is_idle = actor.is_ready and not actor.assigned_spans
        has_retries = bool(self.work_queue.retries)
        return self._node_health.is_suspended(actor.node) or (is_idle and has_retries)

    def _count_busy_actors(self) -> int:
        return sum(1 for actor in self.actors if actor.assigned_spans)

    def _is_at_worker_limit(self) -> bool:
        """Replacements for blocked actors can make the pool larger than `max_workers`."""
        if not self._max_workers or len(self.actors) <= self._max_workers:
            return False
        return self._count_busy_actors() >= self._max_workers

    def _get_available_nodes(self) -> set[str]:
        """Return the nodes on which a row could be retried."""
        ready_nodes = {actor.node for actor in self.actors if actor.is_ready}
        return ready_nodes | (self._node_health.verified_nodes & self._alive_nodes)

    def _start_actor(self) -> None:
        solve_timeout = self.work_queue.get_solve_timeout(is_warm=False)
        handle = self._actor_class.remote(*self._actor_arguments, solve_timeout)
        actor = ActorState(handle, solve_timeout)
        self.actors.add(actor)
        call = handle.check_ready.remote()
        self._on_actor_response(actor, call, partial(self._handle_actor_ready, actor))

    def _remove_actor(self, actor: ActorState) -> None:
        ray.kill(actor.handle)
        self.actors.remove(actor)
        if actor.is_ready:
            self.ready_count -= 1

    def _dispatch_tasks(self, actor: ActorState) -> None:
        """Assign the actor a task, and prefetch a second one while many rows are pending."""
        if not self._is_dispatching or self._node_health.is_suspended(actor.node):
            return
        if not actor.assigned_spans and self._is_at_worker_limit():
            return
        work_queue = self.work_queue
        actor_count = max(self.ready_count, 1) if work_queue.seconds_per_row else len(self.actors)
        is_healthy = self._node_health.is_healthy(actor.node)
        max_tasks = 2 if is_healthy and work_queue.pending_count > 2 * actor_count else 1
        while len(actor.assigned_spans) < max_tasks:
            if not actor.assigned_spans:
                actor.last_response_time = self._clock.get_time()
            elif not work_queue.can_prefetch(actor.assigned_spans):
                return
            span = work_queue.take_retry(partial(self._may_retry_on, actor.node))
            if span is None:
                if not work_queue.pending_spans:
                    return
                span = work_queue.take_span(actor_count, is_healthy)
            actor.assigned_spans.append(span)
            budget_seconds = TASK_BUDGET_FACTOR * work_queue.get_task_seconds(actor_count)
            call = actor.handle.generate_rows.remote(span, budget_seconds)
            self._on_actor_response(actor, call, partial(self._handle_task_result, actor, span))

    def _may_retry_on(self, node: str, failed_nodes: frozenset[str]) -> bool:
        """A row returns to a node on which it failed only if no other node remains."""
        return node not in failed_nodes or self._get_available_nodes() <= failed_nodes

    def _handle_actor_ready(self, actor: ActorState, node: str) -> None:
        actor.node = node
        actor.is_ready = True
        self.ready_count += 1
        self._peak_ready_count = max(self._peak_ready_count, self.ready_count)
        self._dispatch_tasks(actor)

    def _handle_task_result(self, actor: ActorState, span: RowSpan, result: TaskResult) -> None:
        actor.assigned_spans.remove(span)
        actor.last_response_time = self._clock.get_time()
        actor.is_warm = True
        self._consecutive_deaths = 0
        previous_failure_count = len(self.work_queue.failures)
        self.work_queue.record_result(result)
        self._update_node_health(actor.node, span, result)
        self._retry_new_failures(previous_failure_count, actor.node)
        self._dispatch_tasks(actor)
        future = self.publisher.publish_shard(result.shard)
        self._on_completion(future, partial(self._handle_published, result.shard.solved_count))

    def _handle_published(self, row_count: int, future: Future[None]) -> None:
        future.result()
        self.work_queue.record_published(row_count)

    def _handle_actor_death(self, actor: ActorState, cause: str) -> None:
        self._remove_actor(actor)
        previous_failure_count = len(self.work_queue.failures)
        for span in actor.assigned_spans:
            self.work_queue.record_actor_death(span, cause, self._get_row_params)
        self._retry_new_failures(previous_failure_count, actor.node)
        self.death_count += 1
        self._consecutive_deaths += 1
        death_limit = MAX_CONSECUTIVE_DEATHS_PER_ACTOR * max(self._peak_ready_count, 2)
        if self._consecutive_deaths > death_limit:
            raise InsonifyError(
                f"{self._consecutive_deaths} actors died with no row finished; the last cause: "
                f"{cause}"
            )

    def _get_row_params(self, index: int) -> Params:
        return extract_params(draw_row(self._problem, self._dataset.seed, index))

    def _update_node_health(self, node: str, span: RowSpan, result: TaskResult) -> None:
        if result.shard.solved_count:
            self._node_health.record_success(node)
            return
        if self.work_queue.has_failed_before(span):
            # These rows may fail everywhere, so they are no evidence against this node.
            return
        failures = [*result.failures, *result.crashes]
        other_nodes = self._get_available_nodes() - {node}
        self._node_health.record_failures(node, len(failures), other_nodes)
        if self._node_health.is_suspended(node) and node not in self._reported_nodes:
            self._reported_nodes.add(node)
            logger.warning(
                "Other nodes will try the rows that fail on %s: %s", node, failures[0]["error"]
            )

    def _retry_new_failures(self, previous_failure_count: int, node: str) -> None:
        if len(self.work_queue.failures) > previous_failure_count:
            available_nodes = self._get_available_nodes()
            should_retry = partial(self._node_health.should_retry, available_nodes=available_nodes)
            self.work_queue.retry_on_other_nodes(previous_failure_count, node, should_retry)
