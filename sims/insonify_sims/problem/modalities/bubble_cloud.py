"""The attenuation of sound by bubbles in water.

The model follows Medwin and Clay, Fundamentals of Acoustical Oceanography, chapter 8. Frequencies
are in Hz, radii in um, and densities in bubbles per m^3 per um of radius.
"""

import math
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from insonify_sims.problem.quantity import Array, Quantity
from insonify_sims.problem.validation import require, require_integer

DECIBELS_PER_E_FOLD = 10 / math.log(10)
"""The change in dB when the intensity changes by a factor of e."""
METERS_PER_MICROMETER = 1e-6
GRAVITY = 9.81
ATMOSPHERIC_PRESSURE = 101_325.0
RESONANCE_ITERATIONS = 6
MAX_RADIUS_COUNT = 4096
MAX_FREQUENCY_COUNT = 20_000
MAX_QUADRATURE_POINTS = 64
"""The limit within one radius bin."""
FREQUENCY_BLOCK_SIZE = 32
MAX_LINEAR_ERROR = 0.05
"""The linear model is valid while the relative error of its attenuation is below this."""
LINEAR_ERROR_SAMPLE_COUNT = 16
MIN_INTERVAL_SAMPLE_COUNT = 39
"""The fewest samples whose range is a 95% interval."""


class Oscillator(NamedTuple):
    """A bubble as a damped harmonic oscillator."""

    natural_frequency: Array
    damping: Array
    """The dimensionless sum of radiation, thermal and viscous damping."""


@dataclass(frozen=True)
class Medium:
    """The properties of the water and the gas. The defaults are air in fresh water at 20 C."""

    depth: float = 10.0
    """The depth of the bubbles, in m."""
    surface_pressure: float = ATMOSPHERIC_PRESSURE
    """The pressure at the surface, in Pa."""
    water_density: float = 1000.0
    """The water's density, in kg/m^3."""
    sound_speed: float = 1500.0
    """The sound speed in water without bubbles, in m/s."""
    viscosity: float = 1e-3
    """The water's dynamic viscosity, in Pa s."""
    surface_tension: float = 0.072
    """The surface tension, in N/m."""
    gas_density: float = 1.2
    """The gas's density at one atmosphere, in kg/m^3."""
    gas_heat_capacity: float = 1005.0
    """The gas's specific heat at constant pressure, in J/(kg K)."""
    gas_conductivity: float = 0.026
    """The gas's thermal conductivity, in W/(m K)."""
    gas_gamma: float = 1.4
    """The gas's ratio of specific heats."""

    def __post_init__(self) -> None:
        # Subclasses add fields of their own.
        for name in (medium_field.name for medium_field in fields(Medium)):
            value = getattr(self, name)
            if name in ("depth", "viscosity", "surface_tension"):
                require(value >= 0, f"{name} must not be negative, got {value}.")
            else:
                require(value > 0, f"{name} must be positive, got {value}.")
        require(self.gas_gamma >= 1, f"gas_gamma must be at least 1, got {self.gas_gamma}.")

    @property
    def pressure(self) -> float:
        """The ambient pressure at `depth`, in Pa."""
        return self.surface_pressure + self.water_density * GRAVITY * self.depth

    def compute_oscillator(self, frequency: Array, radius: Array) -> Oscillator:
        """Return the parameters of a bubble of `radius` that is driven at `frequency`."""
        omega = math.tau * frequency
        radius_m = METERS_PER_MICROMETER * radius
        gamma = self.gas_gamma
        laplace_pressure = 2 * self.surface_tension / radius_m
        gas_pressure = self.pressure + laplace_pressure
        volumetric_heat_capacity = (
            self.gas_density * gas_pressure / ATMOSPHERIC_PRESSURE * self.gas_heat_capacity
        )
        inverse_diffusion_length = np.sqrt(
            omega * volumetric_heat_capacity / (2 * self.gas_conductivity)
        )
        z = (1 - 1j) * radius_m * inverse_diffusion_length
        polytropic_index = gamma / (1 + 3 * (gamma - 1) * (z / np.tanh(z) - 1) / z**2)
        stiffness = (3 * polytropic_index * gas_pressure - laplace_pressure) / (
            self.water_density * radius_m**2
        )
        radiation_damping = omega * radius_m / self.sound_speed
        thermal_damping = -stiffness.imag / omega**2
        viscous_damping = 4 * self.viscosity / (self.water_density * omega * radius_m**2)
        return Oscillator(
            np.sqrt(stiffness.real) / math.tau,
            radiation_damping + thermal_damping + viscous_damping,
        )

    def compute_resonance(self, radius: Array) -> Oscillator:
        """Return the parameters of a bubble at its resonance, found by fixed-point iteration."""
        frequency = 3 / (METERS_PER_MICROMETER * radius)
        for _ in range(RESONANCE_ITERATIONS):
            frequency, damping = self.compute_oscillator(frequency, radius)
        return Oscillator(frequency, damping)

    def compute_susceptibility(self, frequency: Array, radius: Array) -> Array:
        """Return the contribution of one bubble per cubic meter to (k / k0)^2.

        Its imaginary part times k0 is the extinction cross-section.
        """
        natural_frequency, damping = self.compute_oscillator(frequency, radius)
        detuning = (natural_frequency / frequency) ** 2 - 1
        scattering_amplitude = METERS_PER_MICROMETER * radius / (detuning - 1j * damping)
        return 4 * math.pi * scattering_amplitude / self.compute_wavenumber(frequency) ** 2

    def compute_wavenumber(self, frequency: Array) -> Array:
        """Return k0, the wavenumber in water without bubbles, in rad/m."""
        return math.tau * frequency / self.sound_speed


class VoidFraction(NamedTuple):
    """The gas fraction of the volume. For a batch, each array has a leading batch axis."""

    value: Array
    """The median over the samples."""
    interval: Array | None
    """The central 95% interval as (low, high), or None if there are too few samples."""
    linear_error: Array
    """The relative error of the linear model's attenuation, against multiple scattering."""
    depth: float
    """The depth at which the volume is measured, in m."""

    @property
    def holds(self) -> Array:
        """Whether the linear model is valid."""
        return self.linear_error < MAX_LINEAR_ERROR

    def to_dict(self) -> dict[str, Array]:
        """Return the arrays under the keys of result files and HTTP responses."""
        interval = {} if self.interval is None else {"void_fraction_interval": self.interval}
        return {
            "void_fraction": self.value,
            **interval,
            "linear_error": self.linear_error,
            "linear_model_holds": self.holds,
        }

    def __str__(self) -> str:
        max_error = np.max(self.linear_error)
        error_text = f"{max_error:.0%}" if max_error >= 0.01 else "under 1%"
        if np.ndim(self.value):
            return (
                f"Void fractions at a depth of {self.depth:g} m: {self.value.min():.4g} to "
                f"{self.value.max():.4g}. The linear model holds for {self.holds.sum()} of "
                f"{len(self.value)}; at worst it is {error_text} off."
            )
        interval_text = ""
        if self.interval is not None:
            low, high = self.interval
            interval_text = f" (95%: {low:.4g} to {high:.4g})"
        validity_text = "holds" if self.holds else "does not hold"
        return (
            f"Void fraction at a depth of {self.depth:g} m: {self.value:.4g}{interval_text}. "
            f"The linear model {validity_text}: it is {error_text} off."
        )


@dataclass(frozen=True)
class BubbleCloud:
    """The linear model y = A x, from a size distribution x to the attenuation y in dB/m."""

    frequencies: tuple[float, ...] = field(repr=False)
    """The frequencies of y, increasing."""
    radius_range: tuple[float, float]
    """The centers of the first and the last radius bin."""
    radius_count: int
    """The number of evenly spaced radius bins."""
    medium: Medium = Medium()

    def __post_init__(self) -> None:
        for field_name in ("frequencies", "radius_range"):
            object.__setattr__(self, field_name, tuple(map(float, getattr(self, field_name))))
        require_integer("radius_count", self.radius_count, 16, MAX_RADIUS_COUNT)
        require_integer("The number of frequencies", len(self.frequencies), 2, MAX_FREQUENCY_COUNT)
        require(
            (np.diff(self.frequencies, prepend=0) > 0).all(),
            "Frequencies must be above 0, and strictly increasing.",
        )
        require(
            0.1 <= self.radius_range[0] < self.radius_range[1] <= 1e6,
            f"radii must be a rising range in um, from 0.1 to 1e6; got {list(self.radius_range)}.",
        )

    @property
    def radii(self) -> Array:
        """The centers of the radius bins."""
        return np.linspace(*self.radius_range, self.radius_count)

    @property
    def radius_step(self) -> float:
        """The width of a radius bin."""
        return (self.radius_range[1] - self.radius_range[0]) / (self.radius_count - 1)

    @property
    def x(self) -> Quantity:
        low, high = self.radius_range
        extent = (low - self.radius_step / 2, high + self.radius_step / 2)
        shape = (self.radius_count,)
        return Quantity("density", "1/(m^3 um)", shape, extent=extent, length_unit="um")

    @property
    def y(self) -> Quantity:
        return Quantity("attenuation", "dB/m", (len(self.frequencies),))

    @cached_property
    def resonances(self) -> Array:
        """The resonance frequency of each radius."""
        return self.medium.compute_resonance(self.radii).natural_frequency

    @property
    def volumes(self) -> Array:
        """The weights [radius] whose dot product with a density is the void fraction."""
        return 4 / 3 * math.pi * (METERS_PER_MICROMETER * self.radii) ** 3 * self.radius_step

    @property
    def resonant_attenuations(self) -> Array:
        """The approximate attenuation at each radius's resonance, per unit of a smooth density."""
        scattering = 2 * math.pi**2 * METERS_PER_MICROMETER * self.radii**2
        return DECIBELS_PER_E_FOLD * scattering / self.medium.compute_wavenumber(self.resonances)

    @property
    def matrix(self) -> Array:
        """A [frequency, radius]. It is cached and read-only."""
        return _compute_operators(self).attenuation

    def is_resonant_between(self, low: float, high: float) -> Array:
        """Return a mask of the radii whose resonance frequency is in [low, high]."""
        return (self.resonances >= low) & (self.resonances <= high)

    def compute_foldy_attenuation(self, density: Array) -> Array:
        """Return the attenuation [..., frequency] of `density`, with multiple scattering.

        It follows from Foldy's effective wavenumber, whose first-order term is `matrix`.
        """
        k0 = self.medium.compute_wavenumber(np.array(self.frequencies))
        operators = _compute_operators(self)
        real_part = density @ operators.real_susceptibility.T
        imaginary_part = 1j * (density @ operators.attenuation.T) / (DECIBELS_PER_E_FOLD * k0)
        susceptibility = real_part + imaginary_part
        return 2 * DECIBELS_PER_E_FOLD * k0 * np.sqrt(1 + susceptibility).imag

    def compute_linear_error(self, density: Array) -> Array:
        """Return the linear model's largest error, relative to its largest attenuation."""
        linear = density @ self.matrix.T
        difference = self.compute_foldy_attenuation(density) - linear
        return np.abs(difference).max(axis=-1) / linear.max(axis=-1).clip(1e-300)

    def compute_void_fraction(self, samples: Array) -> VoidFraction:
        """Summarize the void fractions of the densities `samples` [..., sample, radius]."""
        fractions = np.einsum("...r,r", samples, self.volumes)
        interval = None
        if samples.shape[-2] >= MIN_INTERVAL_SAMPLE_COUNT:
            bounds = np.quantile(fractions, [0.025, 0.975], axis=-1, method="inverted_cdf")
            interval = bounds.T.copy()
        subset = samples[..., :LINEAR_ERROR_SAMPLE_COUNT, :]
        errors = self.compute_linear_error(subset.reshape(-1, self.radius_count))
        return VoidFraction(
            value=np.median(fractions, axis=-1),
            interval=interval,
            linear_error=np.median(errors.reshape(subset.shape[:-1]), axis=-1),
            depth=self.medium.depth,
        )


class _Operators(NamedTuple):
    """Matrices [frequency, radius] that act on a density."""

    attenuation: Array
    real_susceptibility: Array


@lru_cache(maxsize=4)
def _compute_operators(cloud: BubbleCloud) -> _Operators:
    medium = cloud.medium
    radii = cloud.radii
    step = cloud.radius_step
    # A bin as wide as a resonance would miss some peaks and overweight others, so each bin is
    # integrated by the midpoint rule.
    resonance_widths = medium.compute_resonance(radii).damping * radii
    point_counts = np.ceil(2 * step / resonance_widths).astype(int)
    require(
        point_counts.max() <= MAX_QUADRATURE_POINTS and step < 2 * radii[0],
        f"Steps of {step:.3g} um are too coarse for bubbles of {radii[0]:g} um: raise "
        "radius_count, or narrow radii.",
    )
    offsets = np.concatenate([(np.arange(count) + 0.5) / count - 0.5 for count in point_counts])
    points = radii.repeat(point_counts) + step * offsets
    bin_starts = point_counts.cumsum() - point_counts

    frequencies = np.array(cloud.frequencies)[:, None]
    block_starts = range(FREQUENCY_BLOCK_SIZE, len(frequencies), FREQUENCY_BLOCK_SIZE)
    bin_sums = [
        np.add.reduceat(medium.compute_susceptibility(block, points), bin_starts, axis=1)
        for block in np.split(frequencies, block_starts)
    ]
    susceptibility = np.concatenate(bin_sums) * (step / point_counts)
    attenuation = DECIBELS_PER_E_FOLD * medium.compute_wavenumber(frequencies) * susceptibility.imag
    attenuation.flags.writeable = False
    return _Operators(attenuation, susceptibility.real.copy())
