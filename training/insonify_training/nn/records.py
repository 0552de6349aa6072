"""Named groups of tensors that share a leading batch axis."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class TensorRecord:
    """Base class of dataclasses whose fields are tensors, other records or None."""


def map_tensors[T: TensorRecord](function: Callable[..., Tensor], *records: T) -> T:
    """Apply `function` to the corresponding tensors of `records`, field by field."""

    def map_field(*values: Any) -> Any:
        if values[0] is None:
            return None
        if isinstance(values[0], TensorRecord):
            return map_tensors(function, *values)
        return function(*values)

    fields = {
        name: map_field(*(getattr(record, name) for record in records)) for name in vars(records[0])
    }
    return type(records[0])(**fields)
