"""The settings of `bubbles`."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal

import numpy as np

from insonify_sims.problem import BubbleCloud, Medium, NoiseLevel, require, require_integer
from insonify_sims.problem.modalities.bubble_cloud import MAX_FREQUENCY_COUNT

BROAD_NOISE = (0.01, 0.5)
BROAD_VOID_FRACTION = (1e-8, 1e-4)
PAPER_NOISE = 10**-0.5
"""A signal-to-noise ratio of 10 dB."""
PAPER_VOID_FRACTION = 1e-4


@dataclass(frozen=True)
class Settings(Medium):
    radii: tuple[float, float] = (580.0, 15_000.0)
    """Smallest and largest bubble radius, um."""
    radius_count: int = 1500
    """Number of evenly spaced radii."""
    band: tuple[float, float] = (200.0, 8000.0)
    """Lowest and highest frequency, Hz."""
    frequency_count: int = 781
    """Number of evenly spaced frequencies."""
    frequencies: tuple[float, ...] = ()
    """A list of frequencies in Hz, which replaces band and frequency_count."""
    prior: Literal["broad", "paper", "gaussian", "narrow", "power-law"] = "broad"
    """broad mixes peaks and power laws; paper is Ko et al.'s training set, gaussian their test."""
    void_fraction: float | tuple[float, float] | None = None
    """One value or a range. Default: 1e-8 to 1e-4 for the broad prior, else 1e-4."""
    noise: NoiseLevel | None = None
    """Noise std over the spectrum's RMS. Default: 0.01 to 0.5 for the broad prior, else 10 dB."""
    convex_weight: float = 1.0
    """Weight of the norm of x in the convex method."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("frequency_count", self.frequency_count, 2, MAX_FREQUENCY_COUNT)
        require(
            0 < self.band[0] < self.band[1],
            f"band must be an increasing pair of positive frequencies in Hz, got {self.band}.",
        )
        low, high = self.void_fraction_range
        require(
            0 < low <= high <= 0.01,
            "void_fraction must be a value or an increasing pair in (0, 0.01], "
            f"got {self.void_fraction}.",
        )
        require(
            self.convex_weight > 0, f"convex_weight must be positive, got {self.convex_weight:g}."
        )
        min_resonance, max_resonance = self.cloud.resonances[[-1, 0]]
        min_frequency, *_, max_frequency = self.cloud.frequencies
        require(
            min_frequency < max_resonance and min_resonance < max_frequency,
            f"At a depth of {self.depth:g} m these radii resonate from {min_resonance:,.0f} to "
            f"{max_resonance:,.0f} Hz, outside the frequencies ({min_frequency:,g} to "
            f"{max_frequency:,g} Hz): change radii (um) or band (Hz).",
        )

    @cached_property
    def cloud(self) -> BubbleCloud:
        frequencies = sorted(self.frequencies) or np.linspace(*self.band, self.frequency_count)
        medium = Medium(**{field.name: getattr(self, field.name) for field in fields(Medium)})
        return BubbleCloud(tuple(frequencies), self.radii, self.radius_count, medium)

    @property
    def void_fraction_range(self) -> tuple[float, float]:
        default = BROAD_VOID_FRACTION if self.prior == "broad" else PAPER_VOID_FRACTION
        bounds = np.ravel(default if self.void_fraction is None else self.void_fraction)
        return float(bounds[0]), float(bounds[-1])

    @property
    def noise_level(self) -> NoiseLevel:
        default = BROAD_NOISE if self.prior == "broad" else PAPER_NOISE
        return default if self.noise is None else self.noise
