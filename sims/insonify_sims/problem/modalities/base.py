"""The interface through which a description reaches what is specific to its measurement."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar

from insonify_sims.problem.noise import GaussianNoise, Noise, PhaseNoise, RelativeNoise
from insonify_sims.problem.quantity import Array, Quantity
from insonify_sims.problem.schema import convert_to_tuples
from insonify_sims.problem.validation import require

if TYPE_CHECKING:
    from insonify_sims.problem.description import Description
    from insonify_sims.problem.views import View

MAX_MISSING = 0.9
"""The largest fraction of a grid's values that may be NaN."""
MAX_GRID_DIMENSIONS = 2

NOISE_REQUIREMENTS: dict[type[Noise], str] = {
    PhaseNoise: "PhaseNoise requires y to be a phase: give its Quantity wrapped=True.",
    RelativeNoise: "RelativeNoise requires a BubbleCloud as the description's cloud.",
}


@dataclass(frozen=True)
class Modality:
    """One kind of measurement. The default methods implement a plain grid.

    To add a modality, define a frozen dataclass that derives from this class, with a `name` and
    with fields that hold JSON values. Register it under that name in the entry point group
    `insonify.problem_modalities`, and pass an instance as `Description(custom_modality=...)`.
    A subclass that defines `__post_init__` must call this class's.
    """

    name: ClassVar[str]
    """The key under which every layer looks up its part of this modality."""
    noise_types: ClassVar[tuple[type[Noise], ...]] = (GaussianNoise,)
    """The noise classes that a description may declare."""
    is_table: ClassVar[bool] = False
    """Whether y is a table of frequencies by sensors, whose axes are not spatial."""

    def __post_init__(self) -> None:
        # JSON has no tuples, so only normalized fields are equal after a round trip.
        for name, value in self.get_parameters().items():
            object.__setattr__(self, name, convert_to_tuples(value))

    def get_parameters(self) -> dict[str, Any]:
        """Return the dataclass fields by name, as datasets and models store them."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def validate(self, description: Description) -> None:
        """Check a new description.

        Args:
            description: The description whose modality this is, as in every method.

        Raises:
            InputError: If the description is not valid for this modality.
        """
        self.validate_quantities(description)
        self.validate_missing(description)
        self.validate_noise(description)

    def validate_quantities(self, description: Description) -> None:
        """Raise `InputError` unless `description.x` and `description.y` are supported."""
        _require_supported_grid("x", description.x)
        if not self.is_table:
            _require_supported_grid("y", description.y)

    def validate_missing(self, description: Description) -> None:
        """Raise `InputError` unless a model can be trained for `description.missing`."""
        require(
            0 <= description.missing <= MAX_MISSING,
            f"missing must be a fraction in [0, {MAX_MISSING}], got {description.missing}.",
        )

    def validate_noise(self, description: Description) -> None:
        """Raise `InputError` unless `description.noise` is None or one of `noise_types`."""
        noise = description.noise
        if noise is None:
            return
        expected = " or ".join(cls.__name__ for cls in self.noise_types)
        advice = NOISE_REQUIREMENTS.get(type(noise), "")
        require(
            isinstance(noise, self.noise_types),
            f"noise must be a {expected} for the modality {self.name!r}, got a "
            f"{type(noise).__name__}. {advice}".rstrip(),
        )

    def shares_image_grid(self, description: Description) -> bool:
        """Return whether x and y are images on the same pixels, so that they can shift together."""
        grid = description.x.grid
        return not self.is_table and len(grid) == 2 and grid == description.y.grid

    def get_table_shape(self, description: Description) -> tuple[int, int]:
        """Return the (rows, columns) of y, as views, mirrors and missing-value masks index it.

        The channels of an image are stacked along its rows, and a line is one row.
        """
        *leading_shape, column_count = description.y.shape
        return math.prod(leading_shape), column_count

    def get_view_fields(self, description: Description, view: View) -> dict[str, Any]:
        """Return the fields of the full `description` that change when y is cropped to `view`."""
        return {"y": replace(description.y, shape=view.shape)}

    def crop_to_view(self, description: Description, batch: Array) -> Array:
        """Crop full measurements [batch, *full_shape] to `description.view`."""
        return description.views[description.view].crop(batch)

    def suggest_missing(self, description: Description, fraction: float) -> float | None:
        """Return the `missing` setting that accepts this `fraction` of NaN, or None if none can."""
        setting = math.ceil(10 * fraction) / 10
        return setting if setting <= MAX_MISSING else None

    def get_metric_quantity(self, description: Description) -> Quantity:
        """Return the quantity in which errors and calibration of x are measured."""
        return description.x

    def to_metric_space(self, description: Description, x: Array, y: Array) -> Array:
        """Convert `x` [..., *x.shape], which belongs to one measurement `y`, to that quantity."""
        return x


def _require_supported_grid(role: str, quantity: Quantity) -> None:
    dimension_count = len(quantity.grid)
    advice = " If its first axis holds channels, name them." if len(quantity.shape) == 3 else ""
    require(
        dimension_count <= MAX_GRID_DIMENSIONS,
        f"{role} ({quantity.name}) has shape {quantity.shape}, and {dimension_count}-D fields are "
        f"not supported.{advice}",
    )
