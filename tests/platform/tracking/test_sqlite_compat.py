"""Direct access to MLflow's tables agrees with `MlflowClient`."""

import gzip
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote

import pytest

import insonify
from insonify.tracking import sqlite_compat
from insonify.tracking.registry import register_model
from insonify.tracking.runs import start_run
from insonify.tracking.store import open_store
from stored_files import STORED


def test_sql_lookup_and_client_find_same_version(model, workspace, monkeypatch):
    for _ in range(11):
        with start_run("train", "many") as run:
            register_model(run, "many", model.core)
    insonify.alias("many/3", "best")
    run.client.delete_model_version("many", "11")

    # `load` would hide a failing query by falling back to the client.
    for alias, version, expected in [(None, None, 10), ("best", None, 3), (None, "2", 2)]:
        location = sqlite_compat.find_model_version(workspace, "many", alias, version)
        assert location.version == expected
        run_id = run.client.get_model_version("many", str(expected)).run_id
        artifact_uri = run.client.get_run(run_id).info.artifact_uri
        assert location.artifact_directory == Path.from_uri(artifact_uri)

    # With a tracking URI, only the client is used.
    for tracking_uri in ("", f"sqlite:///{workspace / 'mlflow.db'}"):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
        labels = [insonify.load(reference).label for reference in ("many", "many@best", "many/2")]
        assert labels == ["many/10", "many/3", "many/2"]
        for reference in ("many/11", "many/02", "many@worst", "Many"):
            with pytest.raises(insonify.InputError, match="Unknown"):
                insonify.load(reference)


def test_moved_workspace_keeps_its_models(model, workspace, tmp_path, monkeypatch):
    destination = shutil.copytree(workspace, tmp_path / "moved")
    monkeypatch.setenv("INSONIFY_HOME", str(destination))
    assert insonify.load("small/1").label == "small/1"

    with open_store() as store:
        version = store.client.get_model_version("small", "1")
        uris = [
            store.client.get_experiment(store.experiment_id).artifact_location,
            store.client.get_run(version.run_id).info.artifact_uri,
            store.client.get_model_version_download_uri("small", "1"),
            version.source,
        ]
    for uri in uris:
        assert Path.from_uri(uri).is_relative_to(destination / "artifacts")

    for weights in tmp_path.rglob("weights.safetensors"):
        weights.write_bytes(b"")
    with pytest.raises(insonify.StorageError, match=r"moved/artifacts.*checksum"):
        insonify.load("small/1")


@pytest.mark.parametrize("name", ["what?", "my%20work"])
def test_database_misplaced_by_first_release_is_recovered(tmp_path, monkeypatch, name):
    directory = shutil.copytree(STORED / "workspace", tmp_path / name)
    misplaced_file = tmp_path / unquote(f"{name}/mlflow.db".partition("?")[0])
    misplaced_file.parent.mkdir(exist_ok=True)
    misplaced_file.write_bytes(gzip.decompress((directory / "mlflow.db.gz").read_bytes()))
    with closing(sqlite3.connect(misplaced_file)) as database, database:
        location = (directory / "artifacts").as_uri()
        database.execute("UPDATE experiments SET artifact_location = ?", [location])
    monkeypatch.setenv("INSONIFY_HOME", str(directory))
    assert [version["name"] for version in insonify.models()] == ["finished"]
    assert insonify.load("finished@production").label == "finished/1"
