"""Track failures per node, to distinguish a broken node from rows that fail everywhere.

Failed rows are retried on other nodes, and a failing node is suspended with exponential backoff.
"""

from collections import defaultdict
from dataclasses import dataclass

from insonify.core.clock import SYSTEM_CLOCK, Clock
from insonify_sims.problem import SOLVE_ATTEMPTS

INITIAL_BACKOFF_SECONDS = 2.0
MAX_BACKOFF_SECONDS = 600.0
MAX_NODES_PER_ROW = 3
"""A row that has failed on this many nodes is not retried."""


@dataclass
class _NodeState:
    failure_count: int = 0
    """Since the node's last success."""
    backoff_seconds: float = 0.0
    suspended_until: float = 0.0


class NodeHealthTracker:
    def __init__(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self._clock = clock
        self._states: dict[str, _NodeState] = defaultdict(_NodeState)
        self.verified_nodes: set[str] = set()
        """Nodes that have solved at least one row."""

    def is_suspended(self, node: str) -> bool:
        return self._clock.get_time() < self._states[node].suspended_until

    def is_healthy(self, node: str) -> bool:
        """Whether the node has solved a row, and has not been suspended since."""
        return node in self.verified_nodes and not self._states[node].backoff_seconds

    def record_success(self, node: str) -> None:
        self._states.pop(node, None)
        self.verified_nodes.add(node)

    def record_failures(self, node: str, failure_count: int, other_nodes: set[str]) -> None:
        """Record a task in which every row failed. The last active node is never suspended."""
        state = self._states[node]
        state.failure_count += failure_count
        if (
            state.failure_count >= SOLVE_ATTEMPTS
            and not self.is_suspended(node)
            and not all(map(self.is_suspended, other_nodes))
        ):
            backoff_seconds = max(2 * state.backoff_seconds, INITIAL_BACKOFF_SECONDS)
            state.backoff_seconds = min(backoff_seconds, MAX_BACKOFF_SECONDS)
            state.suspended_until = self._clock.get_time() + state.backoff_seconds

    def should_retry(self, failed_nodes: frozenset[str], available_nodes: set[str]) -> bool:
        """Whether to retry a row elsewhere, given the nodes on which it has failed."""
        untried_nodes = available_nodes - failed_nodes
        if untried_nodes & self.verified_nodes:
            # While a verified node is untried, failures on unverified nodes do not count.
            failed_nodes &= self.verified_nodes
        return bool(untried_nodes) and len(failed_nodes) < MAX_NODES_PER_ROW
