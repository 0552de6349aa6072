"""The interface between the platform and one kind of measurement."""

from __future__ import annotations  # Otherwise inspect.signature fails on the lazy imports.

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from insonify.io.measurement_sources import Measurement, Upload, load_displacement_field
from insonify.modalities import grid
from insonify.modalities.derived_outputs import DerivedOutputs
from insonify.modalities.options import OPTION_SCOPES, PreprocessingOptions
from insonify.modalities.phases import summarize_phases
from insonify.modalities.tracked_scan import convert_tracked_scan
from insonify_sims.io.api import LoadedArray
from insonify_sims.problem import Array, Description, Estimate, Problem, require

if TYPE_CHECKING:
    from insonify.plotting.plotter import Plotter


class InversionTask(NamedTuple):
    """A preprocessed measurement, and how a classical method is applied to it."""

    measurement: LoadedArray
    description: Description
    """Describes `measurement`, which need not be on the problem's own grid."""
    solve: Callable[[Array], Estimate]
    """Maps measurements [batch, *y.shape] to estimates [batch, *x.shape]."""
    batch_size: int
    """The largest batch that `solve` takes."""


class ModalityHandler:
    """Preprocessing, derived outputs, warnings and figures. The defaults implement a plain grid.

    To change them for a modality of your own, subclass this class and register the subclass under
    the modality's `name` in the entry point group `insonify.platform_modalities`. Python, the CLI,
    `Client` and the HTTP service all use it.

    Args:
        description: The description of the model or problem.
    """

    accepts_tables: ClassVar[bool] = False
    """Whether a measurement is a table of any length, and not an array of y's shape."""
    csv_percentiles: ClassVar[tuple[float, ...]] = (5, 95)
    """The percentiles that a posterior's CSV file has in place of its samples."""
    x_parameter: ClassVar[str | None] = None
    """The parameter that passes an x to `forward`, for a prior whose draws do not contain x."""

    def __init__(self, description: Description) -> None:
        self.description = description

    # Options

    @property
    def option_names(self) -> set[str]:
        """The fields of `PreprocessingOptions` that apply."""
        names = {"scale", "mask", "reference"}
        return names | {"pixel", "extent"} if self.description.y.extent else names

    def validate_option_names(self, names: Collection[str]) -> None:
        """Raise `InputError` unless all of `names` are in `option_names`."""
        description = self.description
        for name in names:
            scope = OPTION_SCOPES.get(name, "other modalities")
            require(
                name in self.option_names,
                f"{name} is for {scope}, and does not apply to "
                f"{description.name!r}, whose y is {description.y.name}. Remove it.",
            )

    def validate_option_values(self, options: PreprocessingOptions) -> None:
        """Raise `InputError` if the parsed `options` are invalid for this modality."""

    # Preprocessing

    def preprocess(
        self, source: Measurement | Upload, options: PreprocessingOptions
    ) -> LoadedArray:
        """Read a measurement, and convert it to y's unit and grid.

        It runs exactly once per measurement, so it need not be idempotent.

        Args:
            source: A file or an array, with one measurement or a batch.
            options: The validated options.

        Returns:
            The values, [*y.shape] or [batch, *y.shape] with NaN where missing, and a sentence for
            each choice that was made. The caller validates the shape.

        Raises:
            InputError: If `source` cannot be read or converted.
        """
        y = self.description.y
        notes: tuple[str, ...] = ()
        if field := load_displacement_field(source):
            (source, notes), options = convert_tracked_scan(field, self.description, options)
        values, reader_notes = self.read(source, options)
        notes += reader_notes
        if options.mask is not None:
            mask = grid.load_mask(options.mask, values.shape, y)
            values = np.where(mask.values, values, np.nan)
            notes += tuple(f"mask: {note}" for note in mask.notes)
        if not options.needs_regridding:
            return LoadedArray(self.to_model_grid(values, None), notes)
        scan_grid = grid.get_scan_grid(values, self.description, options)
        edges = grid.compute_edges(scan_grid, y, options)
        regridded = self.to_model_grid(values, edges)
        return LoadedArray(regridded, (*notes, grid.describe_regridding(scan_grid, edges, y)))

    def read(self, source: Measurement | Upload, options: PreprocessingOptions) -> LoadedArray:
        """Read `source` on its own grid and apply `scale`: the first step of `preprocess`."""
        values, notes = grid.load_scan(source, self.description, options)
        return LoadedArray(grid.apply_scale(values, options.scale), notes)

    def to_model_grid(self, values: Array, edges: Array | None) -> Array:
        """Convert a masked scan to values of y: the last step of `preprocess`.

        Args:
            values: What `read` returned, with NaN where masked.
            edges: The scan's extent, or None if it is already on y's grid.

        Returns:
            The values on y's grid.
        """
        if edges is None:
            return values
        # SciPy is slow to import, and most measurements need no regridding.
        from insonify.io.regridding import regrid_scan

        return regrid_scan(values, edges, self.description.y)

    def prepare_inversion(
        self,
        problem: Problem,
        method: str,
        source: Measurement | Upload,
        options: PreprocessingOptions,
    ) -> InversionTask:
        """Preprocess a measurement for `invert`.

        Args:
            problem: The problem that this handler's description belongs to.
            method: A key of `problem.inversions`.
            source: As in `preprocess`.
            options: As in `preprocess`.

        Returns:
            By default, a task that calls the method on one measurement at a time.
        """

        def solve_first(batch: Array) -> Estimate:
            mean, std = problem.inversions[method](batch[0], self.description.noise)
            return Estimate(np.array([mean]), None if std is None else np.array([std]))

        measurement = self.preprocess(source, options)
        return InversionTask(measurement, self.description, solve_first, batch_size=1)

    # Results

    def compute_derived_outputs(self, samples: Array, measurement: Array) -> DerivedOutputs:
        """Compute what a result reports in addition to x.

        Args:
            samples: [sample, *x.shape], with a leading axis for a batch. They are values of
                `description.x`, so any `reference` is applied. A classical estimate is one sample.
            measurement: The preprocessed y, with the same leading axis for a batch.

        Returns:
            By default, the fraction that each phase fills if x has more than two.
        """
        x = self.description.x
        return summarize_phases(samples, x) if x.has_labels else DerivedOutputs()

    def diagnose_samples(self, samples: Array, batch: Array) -> str:
        """Return a posterior's warning, if the model's own checks raised none.

        Args:
            samples: [batch, sample, *x.shape], before any `reference` is applied.
            batch: The measurements, [batch, *y.shape].

        Returns:
            A sentence, or "" for no warning.
        """
        return ""

    def diagnose_estimates(self, means: Array, batch: Array) -> str:
        """Return a warning or "", for the classical estimates [batch, *x.shape] of `batch`."""
        return ""

    def get_absolute_description(self, reference: float) -> Description:
        """Return the description of the values that `to_absolute` returns."""
        return replace(self.description, x=self.description.x.to_absolute(reference))

    def to_absolute(self, log_ratios: Array, reference: float) -> Array:
        """Return `reference * 10 ** log_ratios`, or raise `InputError` if that overflows."""
        with np.errstate(over="ignore"):
            values = reference * 10**log_ratios
        require(
            not (np.isinf(values) & np.isfinite(log_ratios)).any(),
            f"With reference={reference:g}, the result is beyond the range of {values.dtype}.",
        )
        return values

    def create_plotter(self) -> Plotter:
        """Return the object that draws the figures. Import it here: Matplotlib loads slowly."""
        from insonify.plotting.plotter import Plotter

        return Plotter(self.description)

    # Simulated measurements

    def group_by_sensor(self, y: Array) -> Array:
        """Reshape one measurement to [value, sensor]. A dead sensor loses a whole column."""
        return y.reshape(1, -1)

    def match_noise_level(
        self, noise: Array, residuals: Array, levels: tuple[float, float]
    ) -> Array:
        """Scale simulated noise to the level of a measurement, for the predictive check.

        Args:
            noise: Draws at the lowest level, [draw, *y.shape], with the measurement's NaN.
            residuals: The measurement minus its predictions, [sample, *y.shape].
            levels: The lowest and the highest level of the declared noise.

        Returns:
            The scaled `noise`.
        """
        low, high = levels
        if low == high:
            return noise
        # Model misfit is smooth, so the differences between neighbors are mostly noise.
        noise_power = self.compute_difference_power(noise)
        if not noise_power:
            return noise * float(high / low)
        gain = math.sqrt(self.compute_difference_power(residuals) / noise_power)
        return noise * float(np.clip(gain, 1, high / low))

    def compute_difference_power(self, batch: Array) -> float:
        """Return the sum of squared differences between neighbors, averaged over `batch`."""
        return np.nansum(np.abs(np.diff(batch)) ** 2) / len(batch)
