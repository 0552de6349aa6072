"""Report a campaign's plan, progress and failures to the console, the lease and MLflow."""

import json

from insonify.core.lease import Lease
from insonify.core.progress import show_progress
from insonify.datasets.generation.actor_pool import ActorPool
from insonify.datasets.generation.work_queue import WorkQueue
from insonify.tracking import runs as tracking
from insonify_sims.problem import SolveError
from insonify_training.data.dataset import FAILURES_FILENAME, Dataset
from insonify_training.storage.json_files import to_json_value

MAX_LISTED_FAILURES = 10_000


def log_plan(run: tracking.Run, dataset: Dataset, ranks: int, existing_row_count: int) -> None:
    description = dataset.description
    run.log_settings(
        {"problem": description.name, "n": dataset.size, "seed": dataset.seed}
        | dict(description.settings)
    )
    run.log_tags({"ranks": ranks, "rows_before": existing_row_count, "subject": dataset.folder})
    run.log_dataset(dataset, "generated")


def run_with_progress(pool: ActorPool, lease: Lease, run: tracking.Run) -> None:
    """Drain the pool's work queue while reporting its progress."""
    work_queue = pool.work_queue
    with show_progress(
        "Simulating", work_queue.row_count, work_queue.published_count
    ) as update_bar:

        def report_progress() -> None:
            row_count = work_queue.published_count
            pool_metrics = {"workers": pool.ready_count, "workers_lost": pool.death_count}
            metrics = work_queue.get_metrics() | pool_metrics
            lease.progress = metrics
            run.metric_logger.progress = metrics
            run.metric_logger.latest_records = [(row_count, metrics)]
            failure_count = len(work_queue.failures)
            note = f"{row_count:,} rows, {failure_count} failed, {pool.ready_count} workers"
            update_bar(completed=row_count, note=note)

        try:
            pool.drain_queue(report_progress)
        finally:
            report_progress()


def report_failures(dataset: Dataset, work_queue: WorkQueue, run: tracking.Run) -> None:
    """Write the failure log, or remove an old one. Raise `SolveError` if the solver is broken."""
    failures = work_queue.failures
    log_file = dataset.folder / FAILURES_FILENAME
    if not failures:
        log_file.remove()
        return
    listed = sorted(failures, key=lambda failure: failure["index"])[:MAX_LISTED_FAILURES]
    # The round trip converts NumPy values, which MLflow cannot serialize.
    failure_log = json.loads(json.dumps({"failures": listed}, default=to_json_value))
    log_file.write_json(failure_log)
    with tracking.ignore_errors():
        run.client.log_dict(run.id, failure_log, FAILURES_FILENAME)
    if not (symptom := work_queue.diagnose_broken_solver()):
        return
    first_failure = work_queue.get_run_failure()
    row_label = f"Row {first_failure['index']}"
    # An error from `Problem.solve` already quotes the parameters.
    if first_failure["params"] and "solve for" not in first_failure["error"]:
        row_label += f", {json.dumps(first_failure['params'], default=to_json_value):.300}"
    error = SolveError(
        f"{len(failures):,} solves failed, {symptom}, so the dataset is unfinished; {log_file} "
        f"lists them. {row_label}: {first_failure['error']}"
    )
    error.details = first_failure.get("details", "")
    raise error
