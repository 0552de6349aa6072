"""The MLflow store: the one at MLFLOW_TRACKING_URI, or else SQLite in the workspace.

Import MLflow through this module, which sets its environment variables first.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote

# Without these, MLflow sends telemetry and fetches a catalog of language models.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
# MLflow's defaults block a command, and Ctrl-C, for four minutes while the server is down.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "4")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "1")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")

from filelock import FileLock
from mlflow import MlflowClient, entities
from mlflow.exceptions import MlflowException

from insonify.core.env import TRACKING_URI_VARIABLE, get_tracking_uri
from insonify.core.failure_log import log_failures
from insonify.core.logs import get_logger
from insonify.core.network import require_listening
from insonify.core.workspace import get_workspace
from insonify.tracking import sqlite_compat
from insonify_sims.problem import InsonifyError, summarize_error

__all__ = ["MlflowClient", "MlflowException", "entities"]

logger = get_logger(__name__)

EXPERIMENT_NAME = "insonify"


@dataclass(frozen=True)
class Store:
    client: MlflowClient
    experiment_id: str


@contextmanager
def open_store() -> Iterator[Store]:
    """Yield the store. An MLflow error in the block is raised as an `InsonifyError`."""
    with translate_errors():
        workspace = get_workspace()
        with FileLock(workspace / ".mlflow.lock"):
            store = _connect_to_store(workspace)
        yield store


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raise an MLflow error as an `InsonifyError`."""
    try:
        yield
    except MlflowException as error:
        if error.get_http_status_code() == HTTPStatus.UNAUTHORIZED:
            raise InsonifyError(
                "MLflow requires a login: set MLFLOW_TRACKING_USERNAME and "
                "MLFLOW_TRACKING_PASSWORD."
            ) from error
        with log_failures():
            raise InsonifyError(f"MLflow failed: {summarize_error(error)}.") from error


@contextmanager
def ignore_errors() -> Iterator[None]:
    """Suppress errors of logging that must not stop the work. MLflow raises any library's."""
    try:
        yield
    except Exception:
        logger.debug("Logging to MLflow failed.", exc_info=True)


def _connect_to_store(workspace: Path) -> Store:
    shared_uri = get_tracking_uri()
    uri = shared_uri or f"sqlite:///{quote(str(workspace / sqlite_compat.DATABASE_NAME))}"
    is_server = uri.startswith("http")
    if is_server:
        require_listening(uri, TRACKING_URI_VARIABLE)
    if not shared_uri:
        sqlite_compat.recover_misplaced_database(workspace)
    client = MlflowClient(uri, uri)
    # A server chooses where artifacts go; a bare database would use the working directory.
    artifact_uri = None if is_server else sqlite_compat.get_artifact_uri(workspace)

    experiment = client.get_experiment_by_name(EXPERIMENT_NAME)
    if not experiment:
        return Store(client, client.create_experiment(EXPERIMENT_NAME, artifact_uri))
    if experiment.lifecycle_stage != entities.LifecycleStage.ACTIVE:
        # Its name cannot be reused, and its runs hold the registered models.
        client.restore_experiment(experiment.experiment_id)
        logger.info("Restored the deleted MLflow experiment %r.", EXPERIMENT_NAME)
    if not shared_uri and experiment.artifact_location != artifact_uri:
        sqlite_compat.relocate_artifacts(workspace, experiment.artifact_location)
    return Store(client, experiment.experiment_id)
