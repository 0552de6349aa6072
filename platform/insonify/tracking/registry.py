"""Named and versioned models in MLflow's registry.

A reference is `name` for the newest version, `name/N` or `name@alias`. A label is `name/N`.
"""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from insonify.core.config import require_known
from insonify.core.env import get_tracking_uri
from insonify.core.workspace import get_workspace
from insonify.tracking import sqlite_compat
from insonify_sims.problem import StorageError, require
from insonify_training.storage.paths import Location
from insonify_training.storage.retry import call_with_retries

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion, RegisteredModel

    from insonify.tracking.runs import Run
    from insonify_training.model import ScoreModel

MODEL_ARTIFACT_PATH = "model"
NAME_PATTERN = r"\w[\w.-]{0,99}"
REFERENCE_PATTERN = re.compile(
    rf"(?P<name>{NAME_PATTERN})(?:@(?P<alias>[\w-]+)|/(?P<version>[0-9]+))?"
)


class FetchedModel(NamedTuple):
    """A registered version whose files are on this machine."""

    label: str
    directory: Path


def models() -> list[dict[str, Any]]:
    """List every version of every registered model.

    Returns:
        For each version, its `name`, `version` number, `aliases`, `created` time in ISO 8601 and
        MLflow `run` ID, and its tags as strings: `problem`, `network`, `noise`, `view`, `missing`,
        `sampler`, `steps`, `x`, `y` and, if it has a copy in shared storage, `folder`.

    Raises:
        InsonifyError: If MLflow cannot be reached.
    """
    with _open_client() as client:
        return [
            _describe_version(model, version)
            for name, model in _get_registered_models(client).items()
            for version in _list_versions(client, name)
        ]


def alias(model: str, name: str) -> str:
    """Point an alias at a version of a model, so that `MODEL@name` refers to it.

    Args:
        model: The version, as `MODEL/N`, as `MODEL@alias`, or as `MODEL` for the newest.
        name: The alias to create or move.

    Returns:
        The version's label, `MODEL/N`.

    Raises:
        InputError: If the registry has no such model, alias or version.
        StorageError: If `model` is not a valid reference.
        InsonifyError: If MLflow cannot be reached, or rejects `name`.
    """
    with _open_client() as client:
        version = _find_version(client, model)
        client.set_registered_model_alias(version.name, name, version.version)
    return _format_label(version)


def require_model_name(name: str) -> None:
    """Raise an `InputError` unless a model can be registered under `name`."""
    require(
        re.fullmatch(NAME_PATTERN, name),
        f"A model's name must be up to 100 letters, digits, '_', '.' and '-'; got {name!r}.",
    )


def register_model(run: Run, name: str, model: ScoreModel, storage: Location | None = None) -> str:
    """Log a model to its run, and register it as the next version of `name`.

    Args:
        run: The run that produced the model.
        name: The registered name.
        model: The model to save.
        storage: If given, shared storage that gets a copy, which loads without MLflow.

    Returns:
        The version's label.
    """
    with tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory))
        run.log_directory(Path(directory), MODEL_ARTIFACT_PATH)
    tags = _build_tags(model)
    if storage:
        copy_directory = storage / "models" / name / run.id
        call_with_retries(lambda: model.save(copy_directory))
        tags["folder"] = copy_directory
    if name not in _get_registered_models(run.client):
        run.client.create_registered_model(name)
    # A resumed run may have been killed just after it registered its version.
    for version in _list_versions(run.client, name):
        if version.run_id == run.id:
            return _format_label(version)
    source = f"{run.client.get_run(run.id).info.artifact_uri}/{MODEL_ARTIFACT_PATH}"
    return _format_label(run.client.create_model_version(name, source, run.id, tags))


def resolve_reference(reference: str) -> str:
    """Return the label of the version that `reference` currently refers to."""
    if local_model := _find_in_workspace(reference):
        return local_model.label
    with _open_client() as client:
        return _format_label(_find_version(client, reference))


@contextmanager
def fetch_model(reference: str) -> Iterator[FetchedModel]:
    """Yield the label and directory of a version. A downloaded copy is removed after the block."""
    if local_model := _find_in_workspace(reference):
        yield local_model
        return
    with _open_client() as client, tempfile.TemporaryDirectory() as download_directory:
        version = _find_version(client, reference)
        path = client.download_artifacts(version.run_id, MODEL_ARTIFACT_PATH, download_directory)
        try:
            yield FetchedModel(_format_label(version), Path(path))
        except StorageError as error:
            # Name the stored files, not their temporary copy.
            raise StorageError(str(error).replace(path, version.source)) from error


def _find_in_workspace(reference: str) -> FetchedModel | None:
    """Skip MLflow, which takes longer to load than sampling does. On None, the client explains."""
    match = REFERENCE_PATTERN.fullmatch(reference)
    if not match or get_tracking_uri():
        return None
    location = sqlite_compat.find_model_version(get_workspace(), **match.groupdict())
    if location and (directory := location.artifact_directory / MODEL_ARTIFACT_PATH).is_dir():
        return FetchedModel(f"{match['name']}/{location.version}", directory)
    return None


@contextmanager
def _open_client() -> Iterator[MlflowClient]:
    from insonify.tracking.store import open_store

    with open_store() as store:
        yield store.client


def _find_version(client: MlflowClient, reference: str) -> ModelVersion:
    match = REFERENCE_PATTERN.fullmatch(reference)
    if match is None:
        message = f"{reference} is not a model's folder, name, name@alias or name/version."
        if ":" in reference:
            message += " A service's URL starts with http://."
        raise StorageError(message)
    name = match["name"]
    registered_models = _get_registered_models(client)
    require_known(name, registered_models, "model")
    versions = {str(version.version): version for version in _list_versions(client, name)}
    if match["alias"]:
        aliases = registered_models[name].aliases
        require_known(match["alias"], aliases, "alias")
        number = str(aliases[match["alias"]])
    else:
        number = match["version"] or max(versions, key=int, default="1")
    require_known(number, versions, "version")
    return versions[number]


def _format_label(version: ModelVersion) -> str:
    return f"{version.name}/{version.version}"


def _build_tags(model: ScoreModel) -> dict[str, object]:
    description = model.description
    noise_levels = sorted(set(description.noise.levels)) if description.noise else []
    return {
        "problem": description.name,
        "network": model.architecture["network"],
        "noise": " to ".join(f"{level:g}" for level in noise_levels) or "stored",
        "view": description.view,
        "missing": f"{description.missing:g}",
        "sampler": model.sampler.sampler,
        "steps": model.training["steps"],
        "x": str(description.x),
        "y": str(description.y),
    }


def _describe_version(model: RegisteredModel, version: ModelVersion) -> dict[str, Any]:
    number = int(version.version)
    return {
        "name": model.name,
        "version": number,
        "aliases": [name for name, target in model.aliases.items() if int(target) == number],
        "created": datetime.fromtimestamp(version.creation_timestamp // 1000, UTC).isoformat(),
        "run": version.run_id,
        **version.tags,
    }


def _get_registered_models(client: MlflowClient) -> dict[str, RegisteredModel]:
    return {model.name: model for model in _iterate_pages(client.search_registered_models)}


def _list_versions(client: MlflowClient, name: str) -> list[ModelVersion]:
    # Other programs may register names that cannot be quoted in a filter.
    if not re.fullmatch(NAME_PATTERN, name):
        return []
    versions = _iterate_pages(client.search_model_versions, filter_string=f"name = '{name}'")
    return sorted(versions, key=lambda version: int(version.version))


def _iterate_pages(search: Callable[..., Any], **query: str) -> Iterator[Any]:
    """Yield the items on all pages of one of the client's searches."""
    page = search(**query)
    yield from page
    while page.token:
        page = search(**query, page_token=page.token)
        yield from page
