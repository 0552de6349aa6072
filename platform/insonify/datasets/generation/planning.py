"""Checks before a campaign: the prior, the cluster, and the dataset that is being resumed."""

import json
import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from insonify.cluster import connection as cluster
from insonify.cluster.resources import describe_node, list_alive_nodes
from insonify.cluster.tasks import parallel_map
from insonify.core.logs import get_logger
from insonify.datasets.generation.actor import draw_row
from insonify.simulation.problem_loader import get_bundle
from insonify_sims.problem import Description, Problem, StorageError, encode_description, require
from insonify_sims.problem.adaptation import adopt_inferred_fields, can_be_table, infer_table
from insonify_sims.problem.schema import convert_to_tuples
from insonify_training.data.dataset import MANIFEST_FILENAME, DamagedShardError, Dataset
from insonify_training.storage.json_files import to_json_value
from insonify_training.storage.paths import Location

logger = get_logger(__name__)

MAX_PRIOR_CHECK_DRAWS = 200


class ShardReport(NamedTuple):
    intact: list[range]
    """The shards that hold at least one row."""
    damaged: list[range]
    missing_rows: dict[range, tuple[int, ...]]
    """The rows that a shard lacks because they failed."""


def validate_user_problem(problem: Problem) -> None:
    """Check that the problem's files can reach workers, and that its prior uses its generator."""
    require(
        get_bundle(problem) or not problem.files,
        "A problem that declares files must be passed as FILE.py:NAME, so that workers get them.",
    )

    def serialize_draw(index: int) -> str:
        return json.dumps(draw_row(problem, 0, index), default=to_json_value)

    # A prior that uses NumPy's global generator could give every worker the same draws.
    first_draw = serialize_draw(0)
    require(
        serialize_draw(0) == first_draw,
        "The prior gave two different draws for one seed. It must take all its randomness from its "
        "generator argument, and return only numbers, arrays, strings, lists and dicts.",
    )
    require(
        any(serialize_draw(index) != first_draw for index in range(1, MAX_PRIOR_CHECK_DRAWS)),
        "The prior gives the same draw for every seed: it must use its generator argument.",
    )


def infer_scalars(problem: Problem) -> Description:
    """Return the problem's description, with names for x if its draws are a table's rows."""
    description = problem.description
    if not can_be_table(description) or problem.extract_x(draw_row(problem, 0, 0)) is None:
        return description
    draws = (draw_row(problem, 0, index) for index in range(MAX_PRIOR_CHECK_DRAWS))
    return infer_table(description, np.array([*map(problem.extract_x, draws)]))


def count_actor_slots(node: dict[str, Any], ranks: int, needs_gpu: bool) -> int:
    """Return how many actors fit on a node, as `describe_node` gives it."""
    slot_count = node["cores"] // ranks
    return min(slot_count, node["gpus"]) if needs_gpu else slot_count


def validate_cluster_capacity(workers: int | None, ranks: int, needs_gpu: bool) -> None:
    """Connect to the cluster. A shared one may scale up, so it does not limit `workers`."""
    cluster.connect()
    nodes = [describe_node(node) for node in list_alive_nodes()]
    max_node_cores = max((node["cores"] for node in nodes), default=0)
    require(
        ranks <= max_node_cores or not max_node_cores,
        f"ranks must be at most {max_node_cores}, the cores of the largest node, as a solve's "
        f"ranks share one node; got {ranks}.",
    )
    max_workers = sum(count_actor_slots(node, ranks, needs_gpu) for node in nodes)
    if needs_gpu and not max_workers:
        require(
            not cluster.is_embedded(),
            "The problem has gpu=True, but Ray finds no GPU on this machine: set RAY_ADDRESS to a "
            "cluster with one, or set gpu=False.",
        )
        logger.warning("The problem has gpu=True: waiting for a node with a GPU to join.")
    if cluster.is_embedded():
        require(
            (workers or 1) <= max_workers,
            f"workers must be between 1 and {max_workers}; got {workers}.",
        )


def plan_dataset(requested: Dataset, problem: Problem) -> Dataset:
    """Return the dataset to produce. Raise if stored rows are incompatible with `requested`."""
    directory = requested.folder
    stored = Dataset.open(requested) if (directory / MANIFEST_FILENAME).exists() else None
    if not stored or not (shards := stored.list_shards()):
        return replace(requested, description=infer_scalars(problem))
    if stored.description.origin == "imported":
        raise StorageError(f"{directory} holds imported pairs: choose another directory.")
    # The noise and shapes derive from the settings, so a changed setting is reported first.
    _require_unchanged(directory, _get_arguments(stored), _get_arguments(requested))
    if stored.description.digest != requested.description.digest:
        raise StorageError(
            f"The problem's files have changed since {directory} was generated: choose another "
            "directory."
        )
    description = adopt_inferred_fields(requested.description, stored.description)
    _require_unchanged(
        directory, encode_description(stored.description), encode_description(description)
    )
    # A smaller n cancels the rest of an interrupted campaign, but removes no row.
    size = max(shards[-1].stop, requested.size)
    return replace(stored, size=size, source=requested.source, lost_prior=None, is_pending=True)


def verify_shards(dataset: Dataset) -> ShardReport:
    """Verify the stored shards' checksums, in parallel."""
    report = ShardReport(intact=[], damaged=[], missing_rows={})
    if shards := dataset.list_shards():
        results = parallel_map("Checking shards", partial(_find_missing_rows, dataset), shards)
        for span, missing_rows in zip(shards, results, strict=True):
            if missing_rows is None:
                report.damaged.append(span)
                continue
            if missing_rows:
                report.missing_rows[span] = missing_rows
            if len(missing_rows) < len(span):
                report.intact.append(span)
    if report.damaged:
        row_count = sum(map(len, report.damaged))
        noun = "shard" if len(report.damaged) == 1 else "shards"
        logger.warning(
            f"Solving the {row_count:,} rows of {len(report.damaged)} damaged {noun} again."
        )
    return report


def _find_missing_rows(dataset: Dataset, span: range) -> tuple[int, ...] | None:
    """Return the rows of `span` that its shard lacks, or None if the shard is damaged."""
    try:
        return tuple(np.setdiff1d(span, dataset.read_shard(span).indices).tolist())
    except DamagedShardError:
        return None


def _get_arguments(dataset: Dataset) -> dict[str, object]:
    description = dataset.description
    return {"problem": description.name, "seed": dataset.seed, **description.settings}


def _require_unchanged(
    directory: Location, stored: dict[str, object], requested: dict[str, object]
) -> None:
    changes = [
        f"{key} = {stored.get(key)!s:.200}, not {value!s:.200}"
        for key, value in convert_to_tuples(requested).items()
        if not _is_close(convert_to_tuples(stored.get(key)), value)
    ]
    if changes:
        raise StorageError(
            f"{directory} was made with {'; '.join(changes)}: match it or choose another directory."
        )


def _is_close(stored: object, requested: object) -> bool:
    """Derived values, such as sensor positions, may be rounded differently on another machine."""
    if isinstance(stored, float) and isinstance(requested, float):
        return math.isclose(stored, requested, rel_tol=1e-12)
    if isinstance(stored, tuple) and isinstance(requested, tuple):
        return len(stored) == len(requested) and all(map(_is_close, stored, requested, strict=True))
    if isinstance(stored, dict) and isinstance(requested, dict):
        keys = stored.keys() | requested.keys()
        return all(_is_close(stored.get(key), requested.get(key)) for key in keys)
    return stored == requested
