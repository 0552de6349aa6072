"""The handler of an attenuation spectrum, whose x is a size distribution of bubbles."""

from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, override

import numpy as np

from insonify.io.measurement_sources import Measurement, Upload
from insonify.modalities.base import InversionTask, ModalityHandler
from insonify.modalities.bubble_spectrum.preprocessing import Spectrum, load_spectrum
from insonify.modalities.derived_outputs import DerivedOutputs
from insonify.modalities.option_values import format_value
from insonify.modalities.options import SPECTRUM_OPTIONS, PreprocessingOptions
from insonify_sims.io.api import LoadedArray
from insonify_sims.io.spectrum import units
from insonify_sims.problem import (
    Array,
    BubbleSpectrumModality,
    Description,
    Problem,
    SpectralInversion,
    require,
)

if TYPE_CHECKING:
    from insonify.plotting.plotter import Plotter

INVERSION_BATCH_SIZE = 512
MAX_RELATIVE_RESIDUAL = 0.6
"""Noise of half the spectrum's size gives a relative residual of 0.45."""
MAX_UNIT_LENGTH = 40


class BubbleSpectrumHandler(ModalityHandler):
    """Takes tables of frequency and loss, and derives the void fraction."""

    accepts_tables = True
    csv_percentiles = (2.5, 50, 97.5)
    x_parameter = "density"

    def __init__(self, description: Description) -> None:
        super().__init__(description)
        assert isinstance(description.modality, BubbleSpectrumModality)
        self.modality = description.modality
        self.cloud = self.modality.cloud

    @property
    @override
    def option_names(self) -> set[str]:
        return {"scale", "reference", *SPECTRUM_OPTIONS}

    @override
    def validate_option_names(self, names: Collection[str]) -> None:
        for name in names:
            require(
                name in self.option_names,
                f"A spectrum takes no {name}: give a table with its frequencies, without the "
                "invalid rows.",
            )

    @override
    def validate_option_values(self, options: PreprocessingOptions) -> None:
        for name, parse_unit, expected in (
            ("frequency_unit", units.parse_frequency_unit, "Hz, kHz, MHz or rad/s"),
            (
                "attenuation_unit",
                units.parse_loss_unit,
                "dB or Np, for a whole path or per length (dB/m)",
            ),
        ):
            unit = getattr(options, name)
            require(
                unit is None
                or (isinstance(unit, str) and len(unit) <= MAX_UNIT_LENGTH and parse_unit(unit)),
                f"{name} must be {expected}; got {format_value(unit)}.",
            )
        sign = options.loss_sign
        require(
            sign is None or (isinstance(sign, str) and sign in ("positive", "negative")),
            f"loss_sign must be positive or negative; got {format_value(sign)}.",
        )

    @override
    def preprocess(
        self, source: Measurement | Upload, options: PreprocessingOptions
    ) -> LoadedArray:
        spectrum = load_spectrum(source, self.cloud, options).bin_to_grid(self.cloud)
        return LoadedArray(spectrum.attenuation, spectrum.notes)

    @override
    def prepare_inversion(
        self,
        problem: Problem,
        method: str,
        source: Measurement | Upload,
        options: PreprocessingOptions,
    ) -> InversionTask:
        """A `SpectralInversion` takes the table at its own frequencies."""
        inversion = problem.inversions[method]
        if not isinstance(inversion, SpectralInversion):
            return super().prepare_inversion(problem, method, source, options)
        spectrum = load_spectrum(source, self.cloud, options)
        notes = (*spectrum.notes, self._describe_resonant_radii(spectrum))
        return InversionTask(
            LoadedArray(spectrum.attenuation, notes),
            self.modality.with_frequencies(self.description, spectrum.frequencies),
            partial(inversion.solve, spectrum.frequencies),
            INVERSION_BATCH_SIZE,
        )

    def _describe_resonant_radii(self, spectrum: Spectrum) -> str:
        """Return a note on the radii that resonate in the measured band, or "" if all do."""
        frequencies = spectrum.measured_frequencies
        require(
            len(frequencies) >= 2,
            f"A spectrum needs at least two frequencies; got {len(frequencies)}.",
        )
        resonances = self.cloud.resonances
        radii = self.cloud.radii[self.cloud.is_resonant_between(frequencies[0], frequencies[-1])]
        require(
            len(radii),
            f"{spectrum.describe_band()}, but these radii resonate from {resonances[-1]:,.0f} to "
            f"{resonances[0]:,.0f} Hz: check the unit, or set radii and band.",
        )
        if len(radii) == self.cloud.radius_count:
            return ""
        return f"Only bubbles of {radii[0]:,.0f} to {radii[-1]:,.0f} um resonate in it, and count."

    @override
    def compute_derived_outputs(self, samples: Array, measurement: Array) -> DerivedOutputs:
        void_fraction = self.cloud.compute_void_fraction(samples)
        return DerivedOutputs(
            arrays=void_fraction.to_dict(),
            summary=str(void_fraction),
            objects={"void_fraction": void_fraction},
        )

    @override
    def diagnose_estimates(self, means: Array, batch: Array) -> str:
        residual_powers = np.nansum((batch - means @ self.cloud.matrix.T) ** 2, axis=1)
        signal_powers = np.nansum(batch**2, axis=1).astype(float).clip(1e-300)
        relative_residuals = np.sqrt(residual_powers / signal_powers)
        worst_index = relative_residuals.argmax()
        if relative_residuals[worst_index] < MAX_RELATIVE_RESIDUAL:
            return ""
        subject = f"measurement {worst_index + 1}" if len(batch) > 1 else "the spectrum"
        return (
            f"The estimate leaves {relative_residuals[worst_index]:.0%} of {subject} unexplained. "
            "Check for bubbles outside radii, a wrong sign or heavy noise."
        )

    @override
    def create_plotter(self) -> Plotter:
        from insonify.modalities.bubble_spectrum.plotting import BubbleSpectrumPlotter

        return BubbleSpectrumPlotter(self.description, self.cloud)

    @override
    def compute_difference_power(self, batch: Array) -> float:
        """Take the measured frequencies as neighbors, since a table may fill only a few."""
        return super().compute_difference_power(batch[..., ~np.isnan(batch[0])])
