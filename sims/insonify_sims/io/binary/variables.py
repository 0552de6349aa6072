"""An array in a binary file, described before it is loaded."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, NoReturn

import numpy as np

from insonify_sims.problem import Array, InputError, require

type Variables = dict[str, Variable]

NUMERIC_KINDS = "biufc"


class Role(Enum):
    """What a file's metadata declares a variable to be."""

    UNDECLARED = auto()
    SIGNAL = auto()
    AUXILIARY = auto()
    """A coordinate, an uncertainty or a mask."""


class UnitVariable(NamedTuple):
    """A string variable that declares a unit, such as `y_unit`."""

    key: str
    units: tuple[str, ...]
    """One unit, or one for each channel."""


@dataclass(frozen=True)
class Variable:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[..., Array]
    """If `is_sliceable`, it takes a slice for each axis."""
    from_matlab: bool = False
    is_sliceable: bool = False
    unit: str = ""
    role: Role = Role.UNDECLARED
    notes: tuple[str, ...] = ()
    """How `load` decodes the stored values."""
    channel_units: tuple[str, ...] = ()
    """If the file declares several units."""
    is_unit_shared: bool = False
    """Whether `unit` is declared for all arrays of the variable's group."""
    ambiguous_units: tuple[UnitVariable, ...] = ()
    """Declarations that may describe this variable. None of them may contradict its unit."""
    ascending_rows: str = ""
    """The name of the rows' declared coordinate, if it ascends."""
    error: str = ""
    """Why it cannot be loaded; empty if it can."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def make_unsupported(error: str, from_matlab: bool = False) -> Variable:
    """Keep the name of a variable that cannot be loaded, so that selecting it reports the cause."""

    def raise_error(*_: slice) -> NoReturn:
        raise InputError(error)

    return Variable((), np.dtype(float), raise_error, from_matlab, error=error)


def load_variable(variable: Variable, file_name: str, max_bytes: float) -> Array:
    # Preprocessing converts to double precision, whatever the stored type.
    item_bytes = np.result_type(variable.dtype, float).itemsize
    require(
        item_bytes * variable.size <= max_bytes,
        f"{file_name} unpacks to more than {max_bytes:,} bytes: it has an array of shape "
        f"{variable.shape}, at {item_bytes} bytes for each value.",
    )
    return np.asarray(variable.load())
