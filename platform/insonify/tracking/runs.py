"""MLflow runs: start or resume one, and log its settings, metrics, datasets and files."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from insonify.cluster.jobs import STARTED_MARKER
from insonify.core.env import JOB_VARIABLE
from insonify.core.failure_log import write_failure_log
from insonify.core.logs import get_logger
from insonify.tracking.metric_logger import (
    PROGRESS_TAG,
    AsyncMetricLogger,
    MetricRecord,
    log_metric_records,
)
from insonify.tracking.store import (
    MlflowClient,
    MlflowException,
    Store,
    entities,
    ignore_errors,
    open_store,
    translate_errors,
)
from insonify_training.data.dataset import Dataset

logger = get_logger(__name__)

MAX_TAG_LENGTH = 5000


@dataclass(frozen=True)
class Run:
    client: MlflowClient
    id: str

    @cached_property
    def metric_logger(self) -> AsyncMetricLogger:
        """The buffer that `start_run` flushes in the background."""
        return AsyncMetricLogger(self.client, self.id)

    def log_settings(self, values: Mapping[str, object]) -> None:
        params = [entities.Param(key, str(value)) for key, value in values.items()]
        self.client.log_batch(self.id, params=params)

    def log_tags(self, values: Mapping[str, object]) -> None:
        tags = [entities.RunTag(key, str(value)) for key, value in values.items()]
        self.client.log_batch(self.id, tags=tags)

    def log_metrics(self, *records: MetricRecord) -> None:
        log_metric_records(self.client, self.id, records)

    def log_dataset(self, dataset: Dataset, context: str) -> None:
        entity = entities.Dataset(
            dataset.folder.name,
            dataset.digest,
            source_type="local" if isinstance(dataset.path, Path) else "s3",
            source=json.dumps({"uri": str(dataset.folder)}),
            profile=json.dumps({"num_rows": dataset.size, "seed": dataset.seed}),
        )
        tags = [entities.InputTag("mlflow.data.context", context)]
        self.client.log_inputs(self.id, [entities.DatasetInput(entity, tags)])

    def log_files(self, files: Iterable[Path]) -> None:
        for file in files:
            self.client.log_artifact(self.id, str(file))

    def log_directory(self, directory: Path, artifact_path: str) -> None:
        self.client.log_artifacts(self.id, str(directory), artifact_path)

    def start_child(self, name: str) -> Run:
        """Start a nested run for a trial. The caller must end it."""
        tags = {"mlflow.parentRunId": self.id, "kind": "trial"}
        child = self.client.create_run(self._get_experiment_id(), tags=tags, run_name=name)
        return Run(self.client, child.info.run_id)

    def end_children(self) -> None:
        """Mark as killed the nested runs that an interrupt or a crash left running."""
        query = f"tags.mlflow.parentRunId = '{self.id}' and attributes.status = 'RUNNING'"
        for child in self.client.search_runs([self._get_experiment_id()], query):
            self.client.set_terminated(child.info.run_id, "KILLED")

    def end(self, status: str = "FINISHED") -> None:
        self.client.set_terminated(self.id, status)

    def _get_experiment_id(self) -> str:
        return self.client.get_run(self.id).info.experiment_id


@contextmanager
def start_run(kind: str, subject: str, key: str = "", resume: bool = False) -> Iterator[Run]:
    """Yield a run that ends as finished, failed or killed, according to how the block exits.

    `kind` is the command and `subject` what it works on. If `resume` is true and the latest run
    with the same `key` is unfinished, that run is reopened.
    """
    with open_store() as store:
        run = Run(store.client, _create_or_reopen_run(store, kind, subject, key, resume))
        job_id = os.environ.get(JOB_VARIABLE, "")
        run.log_tags({"job": job_id, "began": time.time(), "error": "", PROGRESS_TAG: ""})
        if job_id:
            logger.info("%s %s.", STARTED_MARKER, run.id)
        try:
            # Translating here, before the failure is recorded, gives an MLflow error only one log.
            with translate_errors(), run.metric_logger.flush_in_background():
                yield run
        except BaseException as error:
            _record_failure(run, error)
            raise
        try:
            run.end()
        except MlflowException:
            logger.warning("The work is done, but MLflow cannot be reached to record that.")


def find_dataset_path(digest: str) -> str | None:
    """Return the path or URI at which a run last used the dataset with this digest."""
    with open_store() as store:
        query = f"dataset.digest = '{digest}'"
        matches = store.client.search_runs([store.experiment_id], query, max_results=1)
    if not matches:
        return None
    return json.loads(matches[0].inputs.dataset_inputs[0].dataset.source)["uri"]


def _create_or_reopen_run(store: Store, kind: str, subject: str, key: str, resume: bool) -> str:
    client = store.client
    tags = {"kind": kind, "subject": subject}
    if key:
        tags["key"] = key
        matches = client.search_runs([store.experiment_id], f"tags.key = '{key}'", max_results=1)
        if matches:
            previous = matches[0].info
            if resume and previous.status != "FINISHED":
                client.update_run(previous.run_id, "RUNNING")
                return previous.run_id
            if previous.status == "RUNNING":
                client.set_terminated(previous.run_id, "KILLED")
    created = client.create_run(store.experiment_id, tags=tags, run_name=f"{kind} {subject}")
    return created.info.run_id


def _record_failure(run: Run, error: BaseException) -> None:
    is_interrupt = not isinstance(error, Exception)
    log_path = None if is_interrupt else write_failure_log(error)
    # The cause of the failure, such as a full disk, may make MLflow fail too.
    with ignore_errors():
        run.client.set_tag(run.id, "error", str(error)[:MAX_TAG_LENGTH] or type(error).__name__)
        run.end("KILLED" if is_interrupt else "FAILED")
        if log_path:
            run.log_files([log_path])
