"""The models that a replica has loaded, and their synchronization with the registry."""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from insonify.core.paths import PathLike
from insonify.inference.encoders import EncoderLike
from insonify.inference.model import Model, load_models, read_model
from insonify.serving.errors import UnknownModelError
from insonify.tracking import registry
from insonify_sims.problem import InsonifyError, require
from insonify_training.nn.features.custom import CustomEncoder
from insonify_training.storage.paths import Location

# Ray Serve writes this logger's records to the replica's log file.
logger = logging.getLogger("ray.serve")


class ModelSource(NamedTuple):
    """Where a served model is loaded from."""

    name: str
    """The model's name in requests."""
    reference: str
    """`name`, `name@alias`, `name/3`, or a directory's absolute path or URI."""
    initial_label: str | None
    """The `name/version` that the reference resolved to at startup; None for a directory."""
    encoder: CustomEncoder | None = None
    """The encoder of the version at startup. It holds its files, so any node can load it."""

    @property
    def is_registered(self) -> bool:
        return self.initial_label is not None

    @property
    def is_pinned(self) -> bool:
        """Whether the reference names one version, and so always resolves to it."""
        return self.initial_label == self.reference

    def load_version(self, reference: str) -> Model:
        return read_model(reference, None, self.encoder)


def resolve_model_sources(
    models: PathLike | Sequence[PathLike], encoder: EncoderLike | None = None
) -> list[ModelSource]:
    """Check that each model loads, and give it a unique name.

    The name is that of the registered model or the directory. Registered models whose names
    collide use their full references instead.
    """
    references = [models] if isinstance(models, str | os.PathLike) else models
    require(references, "models is empty: name at least one model to serve.")
    unique_references = list(dict.fromkeys(map(str, references)))
    loaded_models = load_models(unique_references, "cpu", encoder)
    sources = list(map(_describe_source, unique_references, loaded_models, strict=True))
    name_counts = Counter(source.name for source in sources)
    for index, source in enumerate(sources):
        if source.is_registered and name_counts[source.name] > 1:
            sources[index] = source._replace(name=source.reference)
    ((name, count),) = Counter(source.name for source in sources).most_common(1)
    require(count == 1, f"{count} models would be served as {name!r}: rename a model's directory.")
    return sources


def _describe_source(reference: str, model: Model) -> ModelSource:
    if model.registered:
        return ModelSource(
            re.split("[@/]", reference)[0], reference, model.label, model.core.encoder
        )
    directory = Location.parse(reference if "://" in reference else Path(reference).resolve())
    return ModelSource(directory.name, str(directory), None, model.core.encoder)


class ModelCache:
    """The loaded version of each served model."""

    def __init__(self, sources: Sequence[ModelSource]) -> None:
        self.sources = sources
        self.models: dict[str, Model] = {}
        self._refresh_errors: dict[str, str] = {}
        self.refresh_models()
        for source in sources:
            if source.initial_label is None:
                # The default label would disclose a local path to clients.
                self.models[source.name] = replace(
                    source.load_version(source.reference), label=source.name
                )
            elif source.name not in self.models:
                self.models[source.name] = source.load_version(source.initial_label)

    def get_model(self, name: str) -> Model:
        """Look up a name from a request. It is only compared, and never used as a path."""
        for source in self.sources:
            if name == source.name or (source.is_registered and name == source.reference):
                return self.models[source.name]
        served_names = ", ".join(source.name for source in self.sources)
        raise UnknownModelError(f"No such model is served; choose from {served_names}.")

    def get_stale_names(self) -> list[str]:
        """Return the models whose last refresh failed."""
        return list(self._refresh_errors.copy())

    def refresh_models(self) -> None:
        """Load each reference's current version. Requests in progress keep the previous one."""
        for source in self.sources:
            if not source.is_registered or (source.is_pinned and source.name in self.models):
                continue
            try:
                self._refresh_model(source)
            except Exception as error:
                self._record_refresh_error(source, error)

    def _refresh_model(self, source: ModelSource) -> None:
        label = registry.resolve_reference(source.reference)
        if source.name not in self.models or label != self.models[source.name].label:
            self.models[source.name] = source.load_version(label)
        self._refresh_errors.pop(source.name, None)

    def _record_refresh_error(self, source: ModelSource, error: Exception) -> None:
        """Log an error only if it differs from the previous one, since polling repeats it."""
        if self._refresh_errors.get(source.name) != str(error):
            is_unexpected = not isinstance(error, InsonifyError)
            logger.warning("Cannot refresh %s: %s", source.reference, error, exc_info=is_unexpected)
        self._refresh_errors[source.name] = str(error)
