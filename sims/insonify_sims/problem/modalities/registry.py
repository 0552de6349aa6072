"""Look up one layer's part of a modality by its name."""

from collections.abc import Mapping
from pkgutil import resolve_name

from insonify_sims.problem.errors import ModalityNotInstalledError


class ModalityRegistry[T]:
    """Maps a modality's name to an object, which is imported on first use.

    Other distributions add modalities as entry points, so every process finds them.

    Args:
        group: The entry point group.
        built_in: The `module:attribute` of each built-in modality.
        default: The built-in modality that serves those without an entry in this group.
    """

    def __init__(self, group: str, built_in: Mapping[str, str], default: str | None = None) -> None:
        self.group = group
        self.built_in = built_in
        self.default = default
        self._loaded: dict[str, T] = {}

    def get(self, name: str) -> T:
        """Return the object that is registered under `name`."""
        if name not in self._loaded:
            self._loaded[name] = resolve_name(self._find_reference(name))
        return self._loaded[name]

    def _find_reference(self, name: str) -> str:
        if name in self.built_in:
            return self.built_in[name]
        from importlib.metadata import entry_points  # Slow to import, and seldom needed.

        for entry_point in entry_points(group=self.group, name=name):
            return entry_point.value
        if self.default is None:
            raise ModalityNotInstalledError(
                f"The modality {name!r} is not installed. Install the package that has an entry "
                f"point of that name in the group {self.group!r}."
            )
        return self.built_in[self.default]
