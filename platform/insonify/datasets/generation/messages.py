"""The results that actors return to the driver."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NotRequired, TypedDict

from insonify_sims.problem import Params
from insonify_training.storage.paths import Location

type RowSpan = Sequence[int]
"""Ascending row indices: a range, or a tuple of rows that one shard lacks."""


class RowFailure(TypedDict):
    """A failed solve. The keys are those of an entry in `_failures.json`."""

    index: int
    params: Params
    error: str
    details: NotRequired[str]
    """The solver's traceback or last output."""
    crashed: NotRequired[bool]
    """Present if the solver's process died or timed out."""


class StagedShard(NamedTuple):
    """A shard in the lease's scratch directory, which the driver has yet to publish."""

    span: range
    file: Location
    solved_count: int
    failed_rows: tuple[int, ...] = ()
    """The rows that were attempted, and that the shard lacks."""


@dataclass
class TaskResult:
    """The result of solving a span of rows within a time budget."""

    unsolved_rows: RowSpan
    """The rows that were left when the budget ran out."""
    seconds_per_row: float
    """The median duration of a solve."""
    max_solve_seconds: float
    """The longest duration of a solve that neither crashed nor timed out."""
    shard: StagedShard
    failures: list[RowFailure] = field(default_factory=list)
    """Rows that another attempt on this node would not solve."""
    crashes: list[RowFailure] = field(default_factory=list)
    """Rows whose solver process died or timed out."""
