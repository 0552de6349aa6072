"""`generate`: solve a dataset's missing rows on a pool of Ray actors."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from insonify.cluster.connection import ray
from insonify.core.config import Settings
from insonify.core.lease import hold_lease, list_contents
from insonify.core.logs import get_logger
from insonify.core.paths import PathLike
from insonify.core.resources import get_package_versions
from insonify.core.workspace import compute_work_key
from insonify.datasets.generation.accounting import finish_dataset, has_nuisances
from insonify.datasets.generation.actor import PILOT_ROW_COUNT
from insonify.datasets.generation.actor_pool import ActorPool
from insonify.datasets.generation.planning import (
    ShardReport,
    plan_dataset,
    validate_cluster_capacity,
    validate_user_problem,
    verify_shards,
)
from insonify.datasets.generation.reporting import log_plan, report_failures, run_with_progress
from insonify.datasets.generation.work_queue import WorkQueue
from insonify.simulation.catalog import (
    ProblemLike,
    adopt_description,
    get_problem_source,
    resolve_problem,
)
from insonify.simulation.solver_process import validate_ranks
from insonify.tracking import runs as tracking
from insonify_sims.problem import (
    Description,
    Problem,
    StorageError,
    require,
    require_integer,
    require_seed,
)
from insonify_sims.problem.adaptation import infer_precision
from insonify_training.data.dataset import FAILURES_FILENAME, MANIFEST_FILENAME, MAX_ROWS, Dataset
from insonify_training.storage.paths import Location

logger = get_logger(__name__)

MAX_WORKERS = 100_000
RECORDED_LIBRARIES = ("insonify", "fenics-dolfinx", "gmsh", "numpy", "pyarrow", "scipy")
"""The manifest records the versions of these."""


def generate(
    problem: ProblemLike,
    n: int,
    out: PathLike,
    *,
    seed: int = 0,
    workers: int | None = None,
    ranks: int = 1,
    solve_minutes: float | None = None,
    settings: Settings = None,
) -> Dataset:
    """Generate a dataset of `n` simulations, or resume, extend or repair the one at `out`.

    A row depends only on the problem, `seed` and its index. After an interrupt or an error, the
    finished rows are kept and the same call resumes. Rows whose solves fail are left out, and the
    same call tries them again.

    Args:
        problem: A built-in problem's name, `FILE.py:NAME`, or a `Problem`.
        n: The number of rows. A smaller `n` than before removes no row.
        out: The dataset's directory or `s3://` URI. It must be new, empty or hold this dataset.
        seed: Seeds the draws from the prior.
        workers: The maximum number of concurrent solves. By default, as many as the cluster fits.
        ranks: The number of MPI ranks, and cores, for each solve. More than 1 requires a parallel
            problem.
        solve_minutes: The timeout for one solve. By default it adapts to the longest solve so far.
        settings: The problem's settings, by name. Not allowed with a built `Problem`.

    Returns:
        The finished dataset. If solves failed, its `lost_prior` says how many, and where.

    Raises:
        InputError: An argument or setting is invalid, or the prior is not reproducible.
        SolveError: Nearly all rows failed, or many consecutive ones. `_failures.json` in the
            dataset lists them.
        StorageError: `out` is in use, cannot be written, holds other files, or holds a dataset of
            another problem, seed or solver.
    """
    resolved_problem = resolve_problem(problem, settings)
    description = resolved_problem.description
    require_integer("n", n, 1, MAX_ROWS)
    require_seed(seed)
    if workers is not None:
        require_integer("workers", workers, 1, MAX_WORKERS)
    validate_ranks(resolved_problem, ranks)
    if description.origin == "own":
        validate_user_problem(resolved_problem)
    require(
        solve_minutes is None or 0 < solve_minutes < math.inf,
        f"solve_minutes must be positive and finite, got {solve_minutes}.",
    )
    directory = Location.parse(out)
    file_names = list_contents(directory)
    if file_names and MANIFEST_FILENAME not in file_names:
        raise StorageError(
            f"{out} holds other files and no {MANIFEST_FILENAME}: choose an empty directory."
        )

    with hold_lease(directory, f"Another campaign is writing to {out}.") as lease:
        library_versions = get_package_versions(RECORDED_LIBRARIES)
        source = get_problem_source(problem)
        requested = Dataset(directory, description, int(seed), int(n), library_versions, source)
        dataset = plan_dataset(replace(requested, is_pending=True), resolved_problem)
        if description.origin == "own":
            dataset = replace(dataset, has_nuisances=has_nuisances(resolved_problem, dataset.seed))
        resolved_problem = adopt_description(resolved_problem, dataset.description)
        solve_timeout = None if solve_minutes is None else 60 * solve_minutes
        work_queue = WorkQueue(dataset, solve_timeout, block_size=resolved_problem.batch_size or 1)
        shards = verify_shards(dataset)
        for span in shards.damaged:
            work_queue.invalidate_span(span)
        for missing_rows in shards.missing_rows.values():
            work_queue.retry_missing_rows(missing_rows)
        if not work_queue.remaining_count:
            (directory / FAILURES_FILENAME).remove()
            dataset = replace(dataset, is_pending=False)
            if dataset != Dataset.open(directory):
                finish_dataset(dataset, resolved_problem, [])
            return dataset

        validate_cluster_capacity(workers, ranks, resolved_problem.gpu)
        run_key = compute_work_key(str(directory), dataset.digest)
        with (
            tracking.start_run("generate", description.name, run_key, resume=True) as run,
            _explain_interruption(directory, work_queue),
        ):
            with ActorPool(resolved_problem, dataset, lease, work_queue, ranks, workers) as pool:
                dataset = _verify_solver(pool, resolved_problem, dataset, shards)
                log_plan(run, dataset, ranks, work_queue.published_count)
                lease.require_held()
                dataset.write_manifest()
                (directory / FAILURES_FILENAME).remove()
                for span in shards.damaged:
                    dataset.get_shard_file(span).remove()
                for span, missing_rows in shards.missing_rows.items():
                    pool.publisher.record_missing_rows(span, missing_rows)
                run_with_progress(pool, lease, run)
            report_failures(dataset, work_queue, run)
            lease.require_held()
            dataset = finish_dataset(dataset, resolved_problem, work_queue.failures)
    if dataset.lost_prior:
        logger.warning(f"{dataset.lost_prior} {directory / FAILURES_FILENAME} lists the errors.")
    return dataset


def _verify_solver(
    pool: ActorPool, problem: Problem, dataset: Dataset, shards: ShardReport
) -> Dataset:
    """Reproduce stored rows, or else solve a few. Return the dataset in the precision it needs."""
    if shards.intact:
        if not pool.reproduces_shard(shards.intact[0]):
            raise StorageError(
                f"The solver or prior has changed since {dataset.folder} was generated, and no "
                "longer reproduces its rows: choose another directory."
            )
    elif dataset.description.origin == "own":
        description = _probe_precision(pool, dataset.description)
        if description != dataset.description and not dataset.list_shards():
            dataset = replace(dataset, description=description)
            pool.restart(adopt_description(problem, description), dataset)
    return dataset


def _probe_precision(pool: ActorPool, description: Description) -> Description:
    """Two rows show whether offsets may be needed. Only then are more rows solved."""
    for row_count in (2, PILOT_ROW_COUNT):
        x_rows, y_rows = map(np.stack, zip(*pool.probe_solver(row_count), strict=True))
        if (inferred := infer_precision(description, x_rows, y_rows)) == description:
            break
    return inferred


@contextmanager
def _explain_interruption(directory: Location, work_queue: WorkQueue) -> Iterator[None]:
    """Unwrap an actor's error. After a storage error or Ctrl-C, say how to resume."""
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, OSError):
            raise _make_storage_error(error.cause, directory) from None
        raise error.cause from None
    except OSError as error:
        raise _make_storage_error(error, directory) from error
    except KeyboardInterrupt:
        row_count = work_queue.published_count
        logger.warning(f"Stopped with {row_count:,} rows kept; the same command resumes.")
        raise


def _make_storage_error(error: OSError, directory: Location) -> StorageError:
    cause = (error.strerror or str(error)).rstrip(".")
    return StorageError(
        f"Writing to {directory} failed: {cause}. Finished rows are kept; the same command resumes."
    )
