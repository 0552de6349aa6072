"""Convert between single draws and the batches that a vectorized `forward` takes and returns."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from insonify_sims.problem.errors import InputError, SolveError


def stack_draws(draws: Sequence[Any], name: str = "draws") -> Any:
    """Return a new array with a leading batch axis, or for dictionaries a dictionary of such."""
    try:
        if not isinstance(draws[0], Mapping):
            return np.array(draws)
        keys = dict.fromkeys(key for draw in draws for key in draw)
        columns = {key: [draw[key] for draw in draws] for key in keys}
    except (ValueError, KeyError) as error:
        raise InputError(
            f"The prior's {name} differ in shape or keys, so they cannot form a batch: pad them, "
            "or omit batch_size."
        ) from error
    return {key: stack_draws(column, f"values of {key!r}") for key, column in columns.items()}


def unstack_output(output: Any, row_count: int, is_pair: bool) -> list[Any]:
    """Split a batch's `output` into one per row. If `is_pair`, it may be a pair (x, y)."""
    if is_pair and isinstance(output, tuple | list) and len(output) == 2:
        return list(zip(*(unstack_output(part, row_count, False) for part in output), strict=True))
    if isinstance(output, Mapping):
        columns = [unstack_output(column, row_count, False) for column in output.values()]
        return [dict(zip(output, row, strict=True)) for row in zip(*columns, strict=True)]
    shape = (len(output),) if isinstance(output, list | tuple) else np.shape(output)
    if shape[:1] != (row_count,):
        raise SolveError(
            f"forward gave shape {shape} for a batch of {row_count}: with batch_size, the first "
            "axis must be the batch."
        )
    return list(output)


def convert_tensors(output: Any) -> Any:
    """Replace PyTorch tensors on any device with arrays, in `output` or its direct members."""
    if isinstance(output, np.ndarray) or not (torch := sys.modules.get("torch")):
        return output
    if isinstance(output, torch.Tensor):
        # NumPy has no bfloat16.
        return (output.float() if output.dtype == torch.bfloat16 else output).numpy(force=True)
    if isinstance(output, Mapping):
        return {key: convert_tensors(value) for key, value in output.items()}
    return list(map(convert_tensors, output)) if isinstance(output, tuple | list) else output
