"""`Posterior`: samples of x given a measurement, and their statistics."""

from __future__ import annotations  # Otherwise inspect.signature fails on the lazy imports.

import json
import secrets
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from insonify.core.paths import PathLike
from insonify.io.option_records import OptionRecord
from insonify.io.result_files import (
    get_quantity_metadata,
    open_results,
    prepare_output_path,
    write_results,
)
from insonify.modalities.derived_outputs import DerivedOutputs
from insonify.modalities.option_values import parse_reference
from insonify.modalities.phases import compute_phase_probabilities, find_most_probable
from insonify.modalities.registry import get_handler
from insonify_sims.problem import (
    Array,
    Description,
    decode_description,
    encode_description,
    require,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from insonify.inference.predictive_check import PredictiveCheck
    from insonify.modalities.preprocessing import PreprocessedMeasurement
    from insonify_sims.problem import VoidFraction

DEFAULT_SAMPLES = 100


def generate_seed() -> int:
    """Return a random seed that a float64, as in JavaScript and spreadsheets, holds exactly."""
    return secrets.randbits(48)


@dataclass(frozen=True, eq=False)
class Posterior:
    """Samples of x given a measurement, as `sample`, `Model.sample` and `Client.sample` return.

    Samples and their statistics are in the unit of `description.x`. For a batch of measurements,
    every array has an additional leading axis.
    """

    samples: Array = field(repr=False)
    """Of shape [n, *x.shape]."""
    measurement: Array = field(repr=False)
    """The preprocessed measurement, in y's shape and unit, with NaN where missing."""
    description: Description = field(repr=False)
    """The model's description. After a `reference` is applied, its x is the absolute quantity."""
    model: str
    """The model's `name/version`, or its directory."""
    sampler: str
    """The sampler's name: "ald", "ode", "importance" or "ensemble"."""
    seed: int
    """The seed that reproduces `samples`."""
    typicality: float | Array
    """A p-value: the fraction of simulated measurements that are at least as atypical."""
    warning: str
    """Why the posterior may be misleading, or ""."""
    check: PredictiveCheck | None = None
    """The posterior predictive check, if `sample` was called with `check=True`."""
    note: str = ""
    """What the reader and the preprocessing chose, dropped or converted."""
    options: OptionRecord = field(default_factory=dict)
    """The preprocessing options that were applied, with any `condition` and number of `repeats`."""
    repeats: Array | None = field(default=None, repr=False)
    """The repeated measurements [repeat, *y.shape], if `measurement` is their mean."""

    @cached_property
    def mean(self) -> Array:
        """The mean of the samples, of x's shape."""
        accumulator_dtype = np.result_type(self.samples, float)
        mean = self.samples.mean(axis=self._sample_axis, dtype=accumulator_dtype)
        return mean.astype(self.samples.dtype)

    @cached_property
    def std(self) -> Array:
        """The standard deviation, of x's shape. For a complex x, the RMS distance from the mean."""
        # Accumulated per sample, to avoid a temporary copy of all samples.
        samples = np.moveaxis(self.samples, self._sample_axis, 0)
        squares = sum(np.square(np.abs(sample - self.mean), dtype=float) for sample in samples)
        return np.sqrt(squares / len(samples)).astype(self.mean.real.dtype)

    @cached_property
    def phase_probabilities(self) -> Array:
        """The probability of each of `x.phases` at each pixel, of shape [phase, *x.shape]."""
        return compute_phase_probabilities(self.samples, self.description.x)

    @property
    def most_probable(self) -> Array:
        """The most probable of `x.phases` at each pixel, of x's shape."""
        return find_most_probable(self.phase_probabilities, self.description.x)

    @cached_property
    def derived(self) -> DerivedOutputs:
        """The outputs that the modality computes from the samples. Most modalities have none."""
        return get_handler(self.description).compute_derived_outputs(self.samples, self.measurement)

    @property
    def void_fraction(self) -> VoidFraction | None:
        """The derived output of that name, or None if the modality has none."""
        return cast("VoidFraction | None", self.derived.objects.get("void_fraction"))

    def quantile(self, q: ArrayLike) -> Array:
        """Compute quantiles of each value of x, without interpolating between samples.

        Args:
            q: A probability in [0, 1], or a sequence of them.

        Returns:
            An array of the shape of `mean`, with a leading axis if `q` is a sequence. For a
            complex x, the real and imaginary parts are treated separately.
        """

        def compute_quantiles(values: Array) -> Array:
            return np.quantile(values, np.asarray(q), self._sample_axis, method="inverted_cdf")

        if self.description.x.is_complex:
            return compute_quantiles(self.samples.real) + 1j * compute_quantiles(self.samples.imag)
        return compute_quantiles(self.samples)

    def probability_above(self, threshold: ArrayLike) -> Array:
        """Compute the probability that each value of x exceeds a threshold.

        Args:
            threshold: A number in x's unit, or an array that broadcasts to x's shape.

        Returns:
            An array of the shape of `mean`.

        Raises:
            InputError: If x is complex.
        """
        require(not self.description.x.is_complex, "probability_above needs a real x.")
        return np.greater(self.samples, threshold).mean(axis=self._sample_axis)

    def absolute(self, reference: float) -> Self:
        """Convert the posterior of an x that is log10 of a ratio.

        Args:
            reference: The ratio's denominator, such as the background's modulus in kPa.

        Returns:
            The posterior of `reference * 10 ** x`, in the unit that `x.log_of` names.

        Raises:
            InputError: If x is not such a logarithm, or `reference` is not in [1e-15, 1e15].
        """
        reference = parse_reference(reference)
        handler = get_handler(self.description)
        return replace(
            self,
            description=handler.get_absolute_description(reference),
            samples=handler.to_absolute(self.samples, reference),
            options=self.options | {"reference": reference},
        )

    def with_preprocessing(self, measurement: PreprocessedMeasurement) -> Self:
        """Record the options, note and repeats of `measurement`, and apply its `reference`."""
        posterior = replace(
            self, options=measurement.options, note=measurement.note, repeats=measurement.repeats
        )
        reference = measurement.options.get("reference")
        return posterior if reference is None else posterior.absolute(cast("float", reference))

    def to_dict(self, include_samples: bool = True) -> dict[str, Any]:
        """Collect the contents of a result file or an HTTP response.

        Args:
            include_samples: Whether to include `samples`.

        Returns:
            `mean`, `std`, x's unit and extent, the metadata, and the derived outputs, by key.
        """
        contents: dict[str, Any] = {"samples": self.samples} if include_samples else {}
        return contents | {
            "mean": self.mean,
            "std": self.std,
            **get_quantity_metadata(self.description.x),
            "model": self.model,
            "sampler": self.sampler,
            "seed": self.seed,
            "typicality": self.typicality,
            "warning": self.warning,
            "options": self.options,
            "note": self.note,
            **self.derived.arrays,
        }

    def save(self, out: PathLike) -> None:
        """Write the posterior to a file.

        Args:
            out: A path that ends in .npz, .mat, .h5, .hdf5 or .csv. A CSV file has percentiles in
                place of the samples.

        Raises:
            InputError: If `out` has another suffix, or is not a local file.
        """
        path = prepare_output_path(out)
        contents = self.to_dict()
        contents |= {
            "description": encode_description(self.description),
            "measurement": self.measurement,
            "repeats": self.repeats,
        }
        if self.check:
            prediction = self.check.predicted.reshape(self.measurement.shape)
            contents["residual"] = self.description.y.subtract(self.measurement, prediction)
            contents["residual_ratio"] = self.check.ratio.reshape(np.shape(self.typicality))
        csv_fields = {"mean": self.mean, "std": self.std}
        if self.description.x.has_labels:
            contents["phase_probabilities"] = self.phase_probabilities
            contents["most_probable"] = csv_fields["most_probable"] = self.most_probable
        if path.suffix.lower() == ".csv":
            for percentile in get_handler(self.description).csv_percentiles:
                csv_fields[f"{percentile}%"] = self.quantile(percentile / 100)
        write_results(path, contents, self.description.x, csv_fields)

    @classmethod
    def load(cls, source: PathLike) -> Self:
        """Read a posterior that `save` or `sample` wrote. It has no `check`.

        Args:
            source: A .npz, .mat, .h5 or .hdf5 file.

        Returns:
            The posterior.

        Raises:
            InputError: If the file is damaged, or holds no posterior with its description.
            OSError: If it cannot be opened.
        """
        path = Path(source).expanduser()
        with open_results(path, ("samples", "measurement", "description")) as contents:
            description = decode_description(json.loads(contents["description"]))
            y_shape = description.y.shape
            typicality = np.asarray(contents["typicality"], float)
            batch = np.reshape(contents["measurement"], (-1, *y_shape))
            samples = np.reshape(contents["samples"], (len(batch), -1, *description.x.shape))
            index = slice(None) if typicality.ndim else 0
            repeats = contents.get("repeats")
            return cls(
                samples=samples[index],
                measurement=batch[index],
                description=description,
                seed=int(contents["seed"]),
                typicality=typicality if typicality.ndim else float(typicality),
                options=json.loads(contents["options"]),
                repeats=None if repeats is None else np.reshape(repeats, (-1, *y_shape)),
                **{name: contents[name] for name in ("model", "sampler", "warning", "note")},
            )

    def plot(self, out: PathLike | None = None) -> Figure:
        """Plot the measurement, the mean, the spread and a few samples.

        Args:
            out: An image file to write. By default, the figure is shown in a window or notebook.

        Returns:
            The Matplotlib figure.
        """
        from insonify.modalities.figures import plot_posterior
        from insonify.plotting.display import show_figure

        figure = plot_posterior(
            self.description, self.measurement, self.samples, on_screen=out is None
        )
        if out is None:
            show_figure(figure)
        else:
            Path(out).parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(out)
        return figure

    @property
    def _sample_axis(self) -> int:
        return self.samples.ndim - len(self.description.x.shape) - 1
