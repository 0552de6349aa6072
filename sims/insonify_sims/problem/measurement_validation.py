"""Check a measurement against the description of a problem or a model."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from insonify_sims.problem.errors import InputError
from insonify_sims.problem.quantity import Array
from insonify_sims.problem.validation import require
from insonify_sims.problem.views import FULL_VIEW

if TYPE_CHECKING:
    from insonify_sims.problem.description import Description


class MeasurementBatch(NamedTuple):
    """Validated measurements."""

    values: Array
    """[batch, *y.shape], in y's dtype. Missing values are NaN."""
    is_batched: bool
    """Whether the input had a batch axis."""


def convert_to_batch(description: Description, measurement: ArrayLike) -> MeasurementBatch:
    """Validate one measurement or a batch, and crop full measurements to the description's view."""
    y = np.asarray(measurement)
    dtype_kinds, number_type = ("c", "complex") if description.y.is_complex else ("fiu", "real")
    require(
        y.dtype.kind in dtype_kinds,
        f"The measurement must hold {number_type} numbers, not {y.dtype}.",
    )
    item_shape = _match_shape(description, y.shape)
    _require_unambiguous_shape(description, y.shape)
    is_batched = y.shape != item_shape
    batch = y.reshape(-1, *item_shape)
    if item_shape != description.y.shape:
        batch = description.crop_to_view(batch)

    overflow_indices = np.argwhere(
        np.abs(batch if is_batched else batch[0]) > np.finfo(np.float32).max
    )
    if len(overflow_indices):
        raise InputError(
            f"The measurement has infinite values ({len(overflow_indices)} of them, "
            f"the first at {overflow_indices[0].tolist()})."
        )
    require(
        _compute_max_missing_fraction(batch) < 1,
        f"The measurement's {description.view} view is all NaN.",
    )
    return MeasurementBatch(batch.astype(description.y.dtype), is_batched)


def require_missing_within_limit(description: Description, batch: Array) -> None:
    """Raise `InputError` if any measurement in `batch` has more NaN than `description.missing`."""
    fraction = _compute_max_missing_fraction(batch)
    limit = description.missing
    if fraction <= limit:
        return
    first_index = np.argwhere(np.isnan(batch if len(batch) > 1 else batch[0]))[0].tolist()
    training = f"for at most {limit:.0%}" if limit else "on whole measurements"
    setting = description.modality.suggest_missing(description, fraction)
    advice = "" if setting is None else f": train one with --set missing={setting:g}"
    message = (
        f"The measurement has NaN in {math.ceil(1e4 * fraction) / 100:g}% of its values "
        f"(the first at {first_index}), but this model was trained {training}{advice}."
    )
    if description.y.extent:
        message += " Pixels that a coarse or small scan does not cover count as NaN."
    raise InputError(message)


def _match_shape(description: Description, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of one measurement in an array of `shape`: the view's or the full one."""
    accepted_shapes = [description.y.shape]
    if description.full_shape not in (None, description.y.shape):
        accepted_shapes.append(description.full_shape or ())
    for accepted_shape in accepted_shapes:
        if math.prod(shape) and accepted_shape in (shape, shape[1:]):
            return accepted_shape

    message = (
        f"The measurement has shape {shape}, but this set-up of {description.name} needs "
        f"{' or '.join(map(str, accepted_shapes))}, or one more leading axis for a batch."
    )
    if description.y.extent and not description.modality.is_table:
        message += " A scan on another grid needs its pixel or extent."
    for name, view in description.views.items():
        if view.shape == shape:
            message += f" That is its {name} view, which needs a model of that view."
    raise InputError(message)


def _require_unambiguous_shape(description: Description, shape: tuple[int, ...]) -> None:
    """Refuse a batch that has the shape of one measurement of a larger view."""
    if shape[1:] != description.y.shape:
        return
    view_shapes = {name: view.shape for name, view in description.views.items()}
    view_shapes[FULL_VIEW] = description.full_shape or description.y.shape
    for name, view_shape in view_shapes.items():
        require(
            shape != view_shape,
            f"The shape {shape} could be one {name} measurement or a batch of {description.view} "
            f"views. Pass the {description.view} view alone, or split the batch.",
        )


def _compute_max_missing_fraction(batch: Array) -> float:
    return float(np.isnan(batch).reshape(len(batch), -1).mean(axis=1).max())
