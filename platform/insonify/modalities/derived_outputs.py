"""Values that a modality computes from a posterior or an estimate."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True, eq=False)
class DerivedOutputs:
    """A result's `derived` attribute. It is empty unless the modality defines such outputs."""

    arrays: Mapping[str, ArrayLike] = field(default_factory=dict)
    """Real numbers, booleans or arrays of them, with a leading axis for a batch. Each is a key of
    the result file, of `--json` and of the HTTP response, so it must not be named like theirs."""
    summary: str = ""
    """Lines of text for the CLI and the web page."""
    objects: Mapping[str, object] = field(default_factory=dict)
    """Structured values, which only Python results have."""

    def __post_init__(self) -> None:
        # The service's JSON encoder takes neither strided nor 0-d arrays.
        arrays = {name: np.asarray(value, order="C")[()] for name, value in self.arrays.items()}
        object.__setattr__(self, "arrays", arrays)

    def to_json(self) -> dict[str, object]:
        """Return `arrays` as numbers, booleans and nested lists."""
        return {name: np.asarray(value).tolist() for name, value in self.arrays.items()}
