"""The MLflow store works at any path, and recovers from deletion and outages."""

import gzip
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from botocore.exceptions import NoCredentialsError

import insonify
from insonify.tracking import metric_logger
from insonify.tracking.registry import register_model
from insonify.tracking.runs import start_run
from insonify.tracking.store import open_store
from processes import wait_until
from stored_files import STORED


def register_stored_model(name):
    with start_run("train", name) as run:
        return register_model(run, name, insonify.load(STORED / "models/scalar").core)


def test_workspace_path_may_contain_uri_characters(tmp_path, monkeypatch):
    directory = tmp_path / "what? my%20work #1 100% é"
    monkeypatch.setenv("INSONIFY_HOME", str(directory))
    assert register_stored_model("odd") == insonify.load("odd").label == "odd/1"
    assert list(tmp_path.iterdir()) == [directory]
    assert (directory / "mlflow.db").exists()
    assert list(directory.glob("artifacts/*/artifacts/model/model.json"))


def test_deleted_experiment_is_restored_with_its_models(tmp_path, monkeypatch):
    # A copy is faster than MLflow's migrations.
    database = gzip.decompress((STORED / "workspace/mlflow.db.gz").read_bytes())
    (tmp_path / "mlflow.db").write_bytes(database)
    monkeypatch.setenv("INSONIFY_HOME", str(tmp_path))
    register_stored_model("kept")
    with open_store() as store:
        store.client.delete_experiment(store.experiment_id)
    assert register_stored_model("kept") == "kept/2"
    assert insonify.load("kept/1").label == "kept/1"


def test_unauthorized_response_names_login_variables(monkeypatch):
    class UnauthorizedHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(HTTPStatus.UNAUTHORIZED)

    with HTTPServer(("127.0.0.1", 0), UnauthorizedHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        try:
            with pytest.raises(insonify.InsonifyError, match="set MLFLOW_TRACKING_USERNAME"):
                insonify.models()
        finally:
            server.shutdown()


def test_metric_logger_retries_after_any_error(monkeypatch):
    monkeypatch.setattr(metric_logger, "MIN_FLUSH_INTERVAL_SECONDS", 0.02)
    with start_run("train", "outage") as run:
        errors = [NoCredentialsError()]
        log_artifact = run.client.log_artifact

        def fail_once(*arguments):
            if errors:
                raise errors.pop()
            log_artifact(*arguments)

        monkeypatch.setattr(run.client, "log_artifact", fail_once)
        run.metric_logger.add_file("samples/a.png", b"image")
        wait_until(lambda: not run.metric_logger.pending_files)
        run.metric_logger.add_metrics(1, {"loss": 0.5})
    assert run.client.get_run(run.id).data.metrics == {"loss": 0.5}
    assert [file.path for file in run.client.list_artifacts(run.id, "samples")] == ["samples/a.png"]
