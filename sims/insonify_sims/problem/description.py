"""The description of a problem, which is stored with its datasets and models."""

import math
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from numpy.typing import ArrayLike

from insonify_sims.problem import measurement_validation
from insonify_sims.problem.covariates import Covariates
from insonify_sims.problem.errors import InputError
from insonify_sims.problem.measurement_validation import MeasurementBatch
from insonify_sims.problem.modalities.base import Modality
from insonify_sims.problem.modalities.bubble_cloud import BubbleCloud
from insonify_sims.problem.modalities.resolver import resolve_modality
from insonify_sims.problem.modalities.sensor_array import SensorArray
from insonify_sims.problem.model_error import MAX_MODEL_ERRORS, ModelError, Pattern
from insonify_sims.problem.noise import Noise, NoiseLevel
from insonify_sims.problem.quantity import Array, Quantity
from insonify_sims.problem.splits import is_test, is_validation
from insonify_sims.problem.validation import require
from insonify_sims.problem.views import FULL_VIEW, Mirror, View

NAME_PATTERN = re.compile(r"\w[\w .-]{0,99}")
MAX_SIDE_LENGTH = 4096
MAX_CHANNEL_COUNT = 64
MAX_FLOAT_COUNT = 2**22


class StoredQuantities(NamedTuple):
    """The quantities x and y, including the margin."""

    x: Quantity
    y: Quantity


@dataclass(frozen=True)
class Description:
    """The data that defines a problem's shapes, units and noise, and selects its network.

    It holds no code, and is stored with every dataset and model. The fields are the arguments.

    Raises:
        InputError: If a field is invalid, or the fields contradict each other.
    """

    name: str
    """The problem's name: up to 100 letters, digits, spaces, dots and dashes."""
    x: Quantity
    """The unknown."""
    y: Quantity
    """The measurement."""
    noise: Noise | None = None
    """The noise that training adds to y. If None, y is stored with its noise."""
    symmetries: tuple[Mirror, ...] = ()
    """Reflections that leave the prior and the physics unchanged, for data augmentation."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The settings that rebuild the problem from its name."""
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Training settings that override each named preset. `default` applies if none is named."""
    array: SensorArray | None = None
    """The sensor geometry, if y holds the echoes of a plane wave."""
    cloud: BubbleCloud | None = None
    """The linear model, if x is a size distribution of bubbles and y is their attenuation."""
    views: Mapping[str, View] = field(default_factory=dict)
    """Named subsets of y on which a model can be trained."""
    missing: float = 0.0
    """The largest fraction of y that may be NaN: a model's limit, and a dataset's default limit."""
    view: str = FULL_VIEW
    """The name of the view that `y` describes. `with_view` sets it."""
    full_shape: tuple[int, ...] | None = None
    """The shape from which y was cropped, or None for the full view. `with_view` sets it."""
    few_parameters: bool = False
    """Whether so few parameters determine the image x that 1,000 examples cover the prior."""
    relative: bool = False
    """Whether the offset and gain of y carry no information about x."""
    margin: int = 0
    """The pixels that are simulated beyond each side of x and y, for random shifts in training."""
    origin: Literal["own", "built-in", "imported"] = "own"
    """Whether the data come from a user's problem, a built-in problem or imported files."""
    digest: str = ""
    """The hash of the user's files: the problem's source files, or the imported files."""
    custom_modality: Modality | None = None
    """A modality from another package. It excludes `array`, `cloud` and a wrapped y."""
    nuisances: tuple[str, ...] | None = None
    """The prior's parameters that `condition` may set. If None, a user's problem offers each number
    or text of a draw other than x, and a built-in problem none."""
    covariates: Covariates = field(default=Covariates(), compare=False)
    """The nuisances and the number of repeats that a model accepts. Training sets it."""
    model_errors: tuple[ModelError, ...] = ()
    """What the instrument adds to y before the noise, in this order. Training draws them anew."""

    def __post_init__(self) -> None:
        self._validate_types()
        if self.nuisances is not None:
            self._normalize_nuisances(self.nuisances)
        self.modality.validate(self)
        self._validate_sizes()
        require(
            not self.relative or (self.y.grid and not self.y.is_complex),
            f"relative=True needs y to be a real line or image, got {self.y}.",
        )
        require(
            not self.y.support,
            f"bounds, integers, ordered and simplex are for x, but y ({self.y.name}) declares one.",
        )
        if self.margin:
            self._validate_margin()
        if self.noise:
            self.noise.validate_shape(self.y)
        object.__setattr__(self, "symmetries", tuple(map(self._normalize_mirror, self.symmetries)))
        self._normalize_model_errors()

    @cached_property
    def modality(self) -> Modality:
        """The kind of measurement. Each layer looks up its own part by `modality.name`."""
        return resolve_modality(self)

    @cached_property
    def error_patterns(self) -> tuple[Pattern, ...]:
        """How each of `model_errors` varies along the axes of y."""
        return tuple(error.resolve_pattern(self) for error in self.model_errors)

    @property
    def table_shape(self) -> tuple[int, int]:
        """The (rows, columns) of y, as views, mirrors and missing-value masks index it."""
        return self.modality.get_table_shape(self)

    @property
    def is_symmetric(self) -> bool:
        """Whether a pair stays valid when the last axes of x and y are both reversed."""
        return self._normalize_mirror(Mirror()) in self.symmetries

    @cached_property
    def stored(self) -> StoredQuantities:
        """The quantities x and y as they are simulated and stored, including the margin."""
        if not self.margin:
            return StoredQuantities(self.x, self.y)
        return StoredQuantities(self.x.with_margin(self.margin), self.y.with_margin(self.margin))

    @property
    def row_bytes(self) -> int:
        """The size of one stored pair (x, y), in bytes."""
        return sum(quantity.dtype.itemsize * math.prod(quantity.shape) for quantity in self.stored)

    @property
    def metric_quantity(self) -> Quantity:
        """The quantity in which errors and calibration of x are measured."""
        return self.modality.get_metric_quantity(self)

    def to_metric_space(self, x: Array, y: Array) -> Array:
        """Convert values of x to `metric_quantity`.

        Args:
            x: The true x, or samples [sample, *x.shape].
            y: The one measurement to which they belong.

        Returns:
            An array with the shape of `x`.
        """
        return self.modality.to_metric_space(self, x, y)

    def crop_margin(self, values: Array) -> Array:
        """Remove the margin from the last two axes of stored `values` of x or y."""
        if not self.margin:
            return values
        interior = slice(self.margin, -self.margin)
        return values[..., interior, interior].copy()

    def is_held_out(self, indices: Array) -> Array:
        """Return a mask of the dataset rows, among `indices`, that are never trained on."""
        return is_validation(indices) | (is_test(indices) & (self.origin == "imported"))

    def with_noise(self, level: NoiseLevel | None) -> Self:
        """Return this description at another noise level.

        Args:
            level: One level or a (low, high) range. None changes nothing.

        Returns:
            The new description.

        Raises:
            InputError: If the description declares no noise, or `level` is invalid.
        """
        if level is None:
            return self
        if self.noise is None:
            raise InputError(f"{self.name}'s y comes with its own noise, so no level can be set.")
        return replace(self, noise=self.noise.with_level(level))

    def with_view(self, name: str) -> Self:
        """Return the description of a model that receives only one view of y.

        Args:
            name: A key of `views`, or the current `view`.

        Returns:
            The new description. It keeps the symmetries that map the view onto itself.

        Raises:
            InputError: If there is no such view.
        """
        if name == self.view:
            return self
        require(name in self.views, f"{self.name} has no view {name!r}.")
        view = self.views[name]
        return replace(
            self,
            symmetries=_restrict_symmetries(self.symmetries, view),
            view=name,
            full_shape=self.y.shape,
            **self.modality.get_view_fields(self, view),
        )

    def crop_to_view(self, full_batch: Array) -> Array:
        """Crop full measurements [batch, *full_shape] to [batch, *y.shape]."""
        return self.modality.crop_to_view(self, full_batch) if self.full_shape else full_batch

    def to_batch(self, measurement: ArrayLike) -> MeasurementBatch:
        """Validate a measurement, and give it a leading batch axis.

        Args:
            measurement: One measurement or a batch, of this view or of the full one.

        Returns:
            The values [batch, *y.shape], and whether the input had a batch axis.

        Raises:
            InputError: If the dtype or shape is wrong, a value is infinite, or all are NaN.
        """
        return measurement_validation.convert_to_batch(self, measurement)

    def require_missing_within_limit(self, batch: Array) -> None:
        """Raise `InputError` if a measurement in `batch` has more NaN than `missing` allows."""
        measurement_validation.require_missing_within_limit(self, batch)

    def _validate_types(self) -> None:
        require(
            isinstance(self.name, str) and NAME_PATTERN.fullmatch(self.name),
            f"name must be up to 100 letters, digits, spaces, dots and dashes, got {self.name!r}.",
        )
        require(
            isinstance(self.x, Quantity) and isinstance(self.y, Quantity),
            f"x and y must each be a Quantity, got {type(self.x).__name__} and "
            f"{type(self.y).__name__}.",
        )
        require(
            isinstance(self.noise, Noise | None),
            f"noise must be a GaussianNoise or a PhaseNoise, got {type(self.noise).__name__}. "
            "Pass a function as Problem(noise=...).",
        )

    def _normalize_nuisances(self, names: tuple[str, ...]) -> None:
        require(
            isinstance(names, list | tuple) and all(isinstance(name, str) for name in names),
            f"nuisances must be a list of the names of the prior's parameters, got {names!r}.",
        )
        object.__setattr__(self, "nuisances", tuple(dict.fromkeys(names)))

    def _normalize_model_errors(self) -> None:
        errors = self.model_errors
        require(
            isinstance(errors, list | tuple)
            and len(errors) <= MAX_MODEL_ERRORS
            and all(isinstance(error, ModelError) for error in errors),
            f"model_errors must be a list of at most {MAX_MODEL_ERRORS} ModelError objects, got "
            f"{reprlib.repr(errors)}.",
        )
        object.__setattr__(self, "model_errors", tuple(errors))
        _ = self.error_patterns  # It validates them against y.

    def _validate_sizes(self) -> None:
        for role, quantity in (("x", self.x), ("y", self.y)):
            require(
                quantity.float_count <= MAX_FLOAT_COUNT,
                f"{role} ({quantity.name}) has {quantity.float_count:,} numbers; the limit is "
                f"{MAX_FLOAT_COUNT:,}.",
            )
        require(
            max(self.x.shape) <= MAX_SIDE_LENGTH and len(self.x.channels) <= MAX_CHANNEL_COUNT,
            f"x may have at most {MAX_SIDE_LENGTH} values along an axis and {MAX_CHANNEL_COUNT} "
            f"channels or scalars, got shape {self.x.shape}.",
        )

    def _validate_margin(self) -> None:
        require(
            self.modality.shares_image_grid(self) and not self.views,
            "margin needs x and y to be images on one grid, with no views; got shapes "
            f"{self.x.shape} and {self.y.shape}.",
        )
        require(
            0 < self.margin <= min(self.x.grid),
            f"margin must be in [0, {min(self.x.grid)}] pixels, got {self.margin}.",
        )

    def _normalize_mirror(self, mirror: Mirror) -> Mirror:
        """Validate `mirror`, and give it a nonnegative axis and an explicit permutation."""
        columns = list(range(self.table_shape[1]))
        axis_count = len(self.x.shape)
        permutation = tuple(map(int, mirror.y_columns)) or tuple(reversed(columns))
        require(
            -axis_count <= mirror.x_axis < axis_count,
            f"A Mirror's x_axis must be in [{-axis_count}, {axis_count - 1}], got {mirror.x_axis}.",
        )
        require(
            sorted(permutation) == columns,
            f"A Mirror's y_columns must be a permutation of y's {len(columns)} columns, got "
            f"{permutation}.",
        )
        axis = mirror.x_axis % axis_count
        require(
            len(mirror.y_columns) or axis == axis_count - 1,
            f"A Mirror needs y_columns unless x_axis is the last axis, got x_axis={mirror.x_axis}.",
        )
        return Mirror(axis, permutation)


def _restrict_symmetries(symmetries: tuple[Mirror, ...], view: View) -> tuple[Mirror, ...]:
    """Return the symmetries that map `view` onto itself, in the view's column indices."""
    view_indices = {column: index for index, column in enumerate(view.columns)}
    restricted = []
    for mirror in symmetries:
        mirrored_columns = [mirror.y_columns[column] for column in view.columns]
        if all(column in view_indices for column in mirrored_columns):
            permutation = tuple(view_indices[column] for column in mirrored_columns)
            restricted.append(Mirror(mirror.x_axis, permutation))
    return tuple(restricted)
