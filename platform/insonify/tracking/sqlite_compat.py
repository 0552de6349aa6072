"""Every direct access to MLflow's SQLite tables and artifact layout. Review it on each upgrade.

`test_sqlite_compat.py` checks each against `MlflowClient`. This module does not import MLflow.
"""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from insonify_training.storage.paths import write_atomically

DATABASE_NAME = "mlflow.db"
ARTIFACT_DIRECTORY = "artifacts"

_NEWEST_VERSION_QUERY = """
    SELECT version, run_id FROM model_versions
    WHERE name = :name AND current_stage != 'Deleted_Internal'
      AND (:version IS NULL OR CAST(version AS TEXT) = :version)
      AND (:alias IS NULL OR version IN (
        SELECT version FROM registered_model_aliases WHERE name = :name AND alias = :alias))
    ORDER BY version DESC LIMIT 1
"""
_ARTIFACT_URI_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "storage_location"),
    ("model_versions", "source"),
)


class VersionLocation(NamedTuple):
    version: int
    artifact_directory: Path
    """The artifacts of the run that registered the version."""


def get_artifact_uri(workspace: Path) -> str:
    return (workspace / ARTIFACT_DIRECTORY).as_uri()


def find_model_version(
    workspace: Path, name: str, alias: str | None, version: str | None
) -> VersionLocation | None:
    """Return the newest matching version, or None if there is none or the query fails."""
    uri = f"{(workspace / DATABASE_NAME).as_uri()}?mode=ro"
    parameters = {"name": name, "alias": alias, "version": version}
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as database:
        if row := database.execute(_NEWEST_VERSION_QUERY, parameters).fetchone():
            number, run_id = row
            run_directory = workspace / ARTIFACT_DIRECTORY / str(run_id)
            return VersionLocation(number, run_directory / "artifacts")
    return None


def relocate_artifacts(workspace: Path, old_uri: str) -> None:
    """Update the absolute URIs in a moved or copied workspace, for which MLflow has no API."""
    new_uri = get_artifact_uri(workspace)
    with closing(sqlite3.connect(workspace / DATABASE_NAME)) as database, database:
        for table, column in _ARTIFACT_URI_COLUMNS:
            statement = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
            database.execute(statement, (old_uri, new_uri))


def recover_misplaced_database(workspace: Path) -> None:
    """Migrate a workspace of 0.1.0 with `?` or `%` in its path, whose database was elsewhere."""
    database_file = workspace / DATABASE_NAME
    misplaced_file = Path(unquote(str(database_file).partition("?")[0]))
    if database_file.exists() or not misplaced_file.is_file():
        return
    query = "SELECT 1 FROM experiments WHERE artifact_location = ?"
    with suppress(sqlite3.Error), closing(sqlite3.connect(misplaced_file)) as source:
        if source.execute(query, [get_artifact_uri(workspace)]).fetchone():
            write_atomically(database_file, lambda file: file.write(source.serialize()))
