"""A user's function of x, whose coverage `evaluate` measures."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from insonify.core.paths import PathLike
from insonify.simulation.user_code import (
    CodeBundle,
    create_bundle,
    enter_script_directory,
    import_object,
    parse_reference,
)
from insonify_sims.problem import Array, InputError, require, translate_user_errors
from insonify_training.metrics.scores import to_metric_name

type QuantityLike = PathLike | Callable[[Array], Any]
"""`FILE.py:NAME`, or the function itself."""


@dataclass(frozen=True)
class UserQuantity:
    """A function from one x to a number, or to a mapping of names to numbers."""

    name: str
    code: CodeBundle | Callable[[Array], Any]
    """A function from a file is pickled as that file."""

    @classmethod
    def load(cls, quantity: QuantityLike) -> Self:
        if callable(quantity):
            name = getattr(quantity, "__name__", "")
            return cls(name if name.isidentifier() else "quantity", quantity)
        require(
            isinstance(quantity, str | os.PathLike),
            f"quantity must be FILE.py:NAME or a function of x, got {type(quantity).__name__}.",
        )
        user_object = import_object(parse_reference(os.fspath(quantity), "quantity"))
        require(
            callable(user_object.value),
            f"quantity must name a function of x, but {user_object.reference} is of type "
            f"{type(user_object.value).__name__}.",
        )
        return cls(user_object.reference.object_name, create_bundle(user_object))

    def compute_values(self, fields: Array) -> dict[str, Array]:
        """Return the values [field] by name, for `fields` [field, *x.shape]."""
        directory: AbstractContextManager[None] = nullcontext()
        if isinstance(self.code, CodeBundle):
            user_object = self.code.load()
            function, directory = user_object.value, enter_script_directory(user_object.directory)
        else:
            function = self.code
        with directory, translate_user_errors(f"The quantity {self.name}", InputError):
            results = [function(x.copy()) for x in fields]
        rows = list(map(self._validate_result, results))
        for row in rows:
            require(
                row.keys() == rows[0].keys(),
                f"The quantity {self.name} returned the names {list(rows[0])} and then "
                f"{list(row)}: return the same names for every x.",
            )
        return {name: np.array([row[name] for row in rows]) for name in rows[0]}

    def _validate_result(self, result: object) -> dict[str, float]:
        values = {}
        for name, value in (result if isinstance(result, Mapping) else {self.name: result}).items():
            array = np.asarray(value, dtype=object if isinstance(value, list | tuple) else None)
            if array.size != 1 or array.dtype.kind not in "biuf" or not np.isfinite(array):
                actual = repr(array.item()) if array.size == 1 else f"shape {array.shape}"
                raise InputError(
                    f"The quantity {name} must be one finite real number for every x, got "
                    f"{actual}. For several, return a dictionary of them."
                )
            values[to_metric_name(str(name))] = float(array.item())
        return values
