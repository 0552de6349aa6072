"""`status`: the progress of datasets, MLflow runs and Ray jobs."""

import json
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from insonify.cluster.jobs import Job, JobSummary, is_job_id, list_jobs
from insonify.core.config import require_known
from insonify.core.env import get_ray_address
from insonify.core.paths import PathLike

if TYPE_CHECKING:
    from mlflow.entities import Run as MlflowRun

MAX_RECENT_ENTRIES = 10
MAX_ACTIVE_RUNS = 200
HEARTBEAT_TIMEOUT_SECONDS = 120
RATE_UNITS = ("rows", "examples")
RUN_STATES = {
    "RUNNING": "running",
    "FINISHED": "finished",
    "FAILED": "failed",
    "KILLED": "stopped",
}
JOB_STATES = {"pending": "starting", "running": "starting", "succeeded": "finished"}
"""Ray's states that have another name here. A job is starting until it has an MLflow run."""

type StatusEntry = dict[str, Any]


def status(what: PathLike | None = None) -> list[StatusEntry]:
    """Report the progress of a dataset, of a job, or of recent work.

    Args:
        what: A dataset's directory or `s3://` URI, or a job's ID. Default: all active work, and
            whatever else is among the ten latest.

    Returns:
        One entry for each piece of work, newest first. A value that does not apply is None.

        - `what`: the command and its subject.
        - `state`: "starting", "running", "finished", "failed", "stopped", or "silent" for a run
          that has sent no heartbeat for two minutes.
        - `progress`: the completed fraction, from 0 to 1.
        - `rate`, `unit`: the throughput per second, in "rows" or "examples".
        - `failures`, `workers`, `seconds_left`, `job`, `error`.
        - For a dataset, `rows` finished out of `size`. Otherwise `began`, in seconds since the
          epoch, and the MLflow `run` ID once there is one.

    Raises:
        InputError: If the cluster has no such job.
        StorageError: If `what` is not a dataset.
        InsonifyError: If MLflow or Ray's job service cannot be reached.
    """
    job_id = str(what) if is_job_id(str(what)) else None
    if what is not None and not job_id:
        return [_get_dataset_entry(what)]
    jobs = list_jobs() if get_ray_address() else []
    if job_id:
        require_known(job_id, [job.id for job in jobs], "job")
        jobs = [job for job in jobs if job.id == job_id]
    entries = [_get_run_entry(run) for run in _search_runs(job_id)]
    for job in jobs:
        _merge_job(entries, job)
    entries.sort(key=lambda entry: -entry["began"])
    return [
        entry
        for index, entry in enumerate(entries)
        if index < MAX_RECENT_ENTRIES or entry["state"] in ("running", "starting")
    ]


def _build_entry(
    what: str, state: str, progress: Mapping[str, float], **fields: object
) -> StatusEntry:
    is_running = state == "running"
    unit = next((unit for unit in RATE_UNITS if f"{unit}_per_second" in progress), None)
    return {
        "what": what,
        "state": state,
        "progress": 1.0 if state == "finished" else progress.get("progress"),
        "rate": progress.get(f"{unit}_per_second") if is_running else None,
        "unit": unit,
        "failures": progress.get("failures"),
        "workers": progress.get("workers") if is_running else None,
        "seconds_left": progress.get("seconds_left") if is_running else None,
        "job": None,
        "error": None,
        **fields,
    }


def _get_dataset_entry(path: PathLike) -> StatusEntry:
    """Read only the dataset's storage, so that neither Ray nor MLflow is needed."""
    from insonify.core.lease import read_holder_progress
    from insonify_training.data.dataset import FAILURES_FILENAME, Dataset
    from insonify_training.storage.paths import Location

    progress = read_holder_progress(Location.parse(path))
    dataset = Dataset.open(path)
    row_count = dataset.size - sum(map(len, dataset.find_missing_spans()))
    failures_file = dataset.folder / FAILURES_FILENAME
    failures = []
    if progress is None and failures_file.exists():
        failures = json.loads(failures_file.read())["failures"]

    if progress is not None:
        state = "running" if progress else "starting"
    elif row_count == dataset.size and not dataset.is_pending:
        state = "finished"
        row_count = dataset.row_count
    else:
        state = "failed" if failures else "stopped"
    failure_count = max(len(failures), dataset.size - dataset.row_count)
    return _build_entry(
        f"generate {dataset.folder}",
        state,
        {"failures": failure_count, **(progress or {}), "progress": row_count / dataset.size},
        rows=row_count,
        size=dataset.size,
        error=failures[0]["error"] if state == "failed" else None,
    )


def _search_runs(job_id: str | None) -> list[MlflowRun]:
    """Return the active and the latest runs, of one job or of all."""
    from insonify.tracking.store import open_store

    # The runs of trials have no subject.
    query = f"tags.job = '{job_id}'" if job_id else "tags.subject LIKE '%'"
    with open_store() as store:

        def search_latest(query: str, max_results: int) -> list[MlflowRun]:
            return store.client.search_runs(
                [store.experiment_id], query, max_results=max_results, order_by=["tags.began DESC"]
            )

        active_runs = search_latest(f"{query} and attributes.status = 'RUNNING'", MAX_ACTIVE_RUNS)
        latest_runs = search_latest(query, MAX_RECENT_ENTRIES)
    runs_by_id = {run.info.run_id: run for run in [*active_runs, *latest_runs]}
    return list(runs_by_id.values())


def _get_run_entry(run: MlflowRun) -> StatusEntry:
    from insonify.tracking.metric_logger import PROGRESS_TAG

    tags = run.data.tags
    progress = json.loads(tags.get(PROGRESS_TAG) or "{}")
    start_time = float(tags.get("began", 0))
    heartbeat_age = time.time() - progress.get("time", start_time)
    state = RUN_STATES.get(run.info.status, "starting")
    if state == "running" and heartbeat_age > HEARTBEAT_TIMEOUT_SECONDS:
        state = "silent"
    return _build_entry(
        f"{tags['kind']} {tags['subject']}",
        state,
        progress,
        run=run.info.run_id,
        began=start_time,
        job=tags.get("job") or None,
        error=tags.get("error") if state == "failed" else None,
    )


def _merge_job(entries: list[StatusEntry], job: JobSummary) -> None:
    """Add Ray's view, which has a job before its run starts, and a kill as soon as it happens."""
    state = JOB_STATES.get(job.state, job.state)
    job_entries = [entry for entry in entries if entry["job"] == job.id]
    if not job_entries:
        job_entries = [_build_entry(job.command, state, {}, job=job.id, began=job.start_time)]
        entries.extend(job_entries)
    if state not in ("failed", "stopped"):
        return
    for entry in job_entries:
        if entry["state"] != "finished":
            entry.update(state=state, rate=None, workers=None, seconds_left=None)
            if state == "failed" and not entry["error"]:
                entry["error"] = Job(job.id).read_error()
