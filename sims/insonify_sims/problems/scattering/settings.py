"""The settings of `scattering`, and the frequencies and sensor positions that they define."""

import math
import reprlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from insonify_sims.problem import NoiseLevel, Quantity, SensorArray, require

MAX_ELLIPSES = 8
MAX_FREQUENCIES = 1024
MAX_SENSORS = 2048
MAX_DOMAIN_WAVELENGTHS = 80
MAX_SENSOR_WAVELENGTHS = 500
"""Limit on the distance from the origin to a sensor."""
MIN_MAJOR_WAVELENGTHS = 0.01
"""The field that a smaller ellipse scatters is lost in rounding errors."""
MAX_REFINEMENT = 4
MIN_ASPECT = 0.1
MIN_MAJOR_FRACTION = 0.01
"""Smallest major axis, relative to the domain's size."""
MIN_GAP_FRACTION = 0.002
"""Smallest distance to a sensor or to another ellipse, relative to the domain's size."""


@dataclass(frozen=True)
class Settings:
    size: float = 2.0
    """Side of the square domain, which is centred on the origin, m."""
    pixels: int = 56
    """Pixels along each side of x."""
    density: float = 997.0
    """Density of the medium, kg/m^3."""
    bulk_modulus: float = 2.15e9
    """Bulk modulus of the medium, Pa."""
    band: tuple[float, float] = (16_000 / math.tau, 45_000 / math.tau)
    """Lowest and highest frequency, Hz."""
    frequencies: int | tuple[float, ...] = 56
    """Number of evenly spaced frequencies; or an increasing list in Hz, which replaces band."""
    sensors: int | tuple[tuple[float, float], ...] = 56
    """Number of sensors on each side of the domain; or a list of positions [x, y], m."""
    incidence: float = 0.0
    """Direction from which the plane wave arrives, rad counterclockwise from the right."""
    ellipses: int | tuple[float, ...] = (1.0, 3.0)
    """Number of ellipses; or a list of the odds of 1, 2, ... ellipses."""
    reach: float = 0.65
    """Each coordinate of a centre is uniform between -reach and reach, m."""
    major: tuple[float, float] = (0.4, 0.6)
    """Range of the full length of the major axis, m."""
    aspect: tuple[float, float] = (0.5, 1.0)
    """Range of the ratio of the minor to the major axis."""
    clearance: float = 0.05
    """The prior rejects a draw in which the gap or overlap of two ellipses is below this, m."""
    noise: NoiseLevel = 0.11
    """Noise std relative to the incident amplitude: one level or a range."""
    refinement: float = 1.0
    """Factor by which the mesh's cell size is divided."""

    def __post_init__(self) -> None:
        for name in ("size", "density", "bulk_modulus"):
            value = getattr(self, name)
            require(value > 0, f"{name} must be positive, got {value:g}.")
        require(8 <= self.pixels <= 512, f"pixels must be in [8, 512], got {self.pixels}.")
        require(
            1 <= self.refinement <= MAX_REFINEMENT,
            f"refinement must be in [1, {MAX_REFINEMENT}], got {self.refinement:g}.",
        )
        require(
            abs(self.incidence) <= math.tau + 1e-3,
            f"incidence is in radians and must be in [-2 pi, 2 pi], got {self.incidence:g}.",
        )
        require(
            isinstance(self.frequencies, int) or self.band == Settings.band,
            f"Set band or a list of frequencies, not both; got band={self.band}.",
        )
        self._validate_prior()
        self._validate_frequencies()
        self._validate_sensors()

    @property
    def ellipse_count_weights(self) -> tuple[float, ...]:
        """Unnormalized probabilities of 1, 2, ... ellipses."""
        if isinstance(self.ellipses, tuple):
            return self.ellipses
        return tuple(int(count == self.ellipses) for count in range(1, self.ellipses + 1))

    @property
    def wavenumbers(self) -> tuple[float, ...]:
        frequencies = self.frequencies
        if isinstance(frequencies, int):
            # Spaced from the upper end, so that a single frequency is the highest of the band.
            frequencies = tuple(np.linspace(self.band[1], self.band[0], frequencies)[::-1].tolist())
        slowness = math.sqrt(self.density / self.bulk_modulus)
        return tuple(math.tau * frequency * slowness for frequency in frequencies)

    @property
    def sensor_positions(self) -> tuple[tuple[float, float], ...]:
        """For a count: the right, top, left and bottom sides, each by increasing coordinate."""
        if isinstance(self.sensors, tuple):
            return self.sensors
        half_size = self.size / 2
        offsets = [
            half_size * (2 * index + 1 - self.sensors) / self.sensors
            for index in range(self.sensors)
        ]
        right = [(half_size, offset) for offset in offsets]
        top = [(offset, half_size) for offset in offsets]
        left = [(-half_size, offset) for offset in offsets]
        bottom = [(offset, -half_size) for offset in offsets]
        return (*right, *top, *left, *bottom)

    @cached_property
    def sensor_array(self) -> SensorArray:
        direction = -math.cos(self.incidence), -math.sin(self.incidence)
        return SensorArray(self.wavenumbers, self.sensor_positions, direction)

    @property
    def x_quantity(self) -> Quantity:
        half_size = self.size / 2
        return Quantity(
            "scatterer",
            "",
            (self.pixels, self.pixels),
            phases=(0.0, 1.0),
            extent=(-half_size, half_size, -half_size, half_size),
            length_unit="m",
        )

    @property
    def y_shape(self) -> tuple[int, ...]:
        """[frequency, side, sensor], or [frequency, sensor] for a list of positions."""
        frequency_count = _count_items(self.frequencies)
        if isinstance(self.sensors, tuple):
            return frequency_count, len(self.sensors)
        return frequency_count, 4, self.sensors

    def _validate_prior(self) -> None:
        max_count = _count_items(self.ellipses)
        require(
            1 <= max_count <= MAX_ELLIPSES
            and min(self.ellipse_count_weights) >= 0
            and max(self.ellipse_count_weights) > 0,
            f"ellipses must be a count from 1 to {MAX_ELLIPSES}, or a list of at most that many "
            f"odds, such as [1, 3]; got {self.ellipses}.",
        )
        min_major = MIN_MAJOR_FRACTION * self.size
        require(
            min_major <= self.major[0] <= self.major[1],
            f"major must be an increasing pair of at least {min_major:g} m, got {self.major}.",
        )
        require(
            MIN_ASPECT <= self.aspect[0] <= self.aspect[1] <= 1,
            f"aspect must be an increasing pair in [{MIN_ASPECT}, 1], got {self.aspect}.",
        )
        require(self.reach >= 0, f"reach must not be negative, got {self.reach:g}.")
        max_extent = self.reach + self.major[1] / 2
        require(
            max_extent <= self.size / 2,
            f"An ellipse could extend {max_extent:g} m from the origin, outside the domain, which "
            f"ends at {self.size / 2:g} m: lower reach or major, or raise size.",
        )
        min_gap = MIN_GAP_FRACTION * self.size
        min_minor = self.major[0] * self.aspect[0]
        require(
            max_count == 1 or min_gap <= self.clearance <= max(min_gap, min_minor),
            f"clearance must be between {min_gap:g} m and the shortest minor axis, "
            f"{min_minor:g} m; got {self.clearance:g}.",
        )

    def _validate_frequencies(self) -> None:
        count = _count_items(self.frequencies)
        require(
            1 <= count <= MAX_FREQUENCIES,
            f"There must be 1 to {MAX_FREQUENCIES} frequencies, got {count}. "
            "Write a single frequency in Hz as a list: [5000].",
        )
        k = np.array(self.wavenumbers)
        name = "frequencies" if isinstance(self.frequencies, tuple) else "band"
        require(
            k[0] > 0 and np.all(np.diff(k) > 0),
            f"{name} must be positive and increasing, got {reprlib.repr(getattr(self, name))}.",
        )
        min_wavelength = math.tau / k[-1]
        max_wavelength = math.tau / k[0]
        units_hint = "Frequencies are in Hz, bulk_modulus in Pa and lengths in m."
        require(
            self.size <= MAX_DOMAIN_WAVELENGTHS * min_wavelength,
            f"The domain is {self.size / min_wavelength:.0f} wavelengths across, and the limit is "
            f"{MAX_DOMAIN_WAVELENGTHS}. {units_hint}",
        )
        require(
            self.major[0] >= MIN_MAJOR_WAVELENGTHS * max_wavelength,
            f"The longest wavelength, {max_wavelength:.3g} m, is over "
            f"{1 / MIN_MAJOR_WAVELENGTHS:.0f} times the smallest major axis, {self.major[0]:g} m. "
            f"{units_hint}",
        )

    def _validate_sensors(self) -> None:
        count = len(self.sensors) if isinstance(self.sensors, tuple) else 4 * self.sensors
        require(
            1 <= count <= MAX_SENSORS,
            f"There must be 1 to {MAX_SENSORS} sensors in total, got {count}.",
        )
        max_distance = MAX_SENSOR_WAVELENGTHS * math.tau / self.wavenumbers[-1]
        for position in self.sensor_positions:
            offsets = (max(abs(coordinate) - self.reach, 0) for coordinate in position)
            nearest_center_distance = math.hypot(*offsets)
            require(
                nearest_center_distance >= self.major[1] / 2 + MIN_GAP_FRACTION * self.size,
                f"An ellipse could cover the sensor at {list(position)}: move it outward, or "
                "lower reach or major.",
            )
            require(
                math.hypot(*position) <= max_distance,
                f"The sensor at {list(position)} is over {MAX_SENSOR_WAVELENGTHS} wavelengths "
                f"({max_distance:.3g} m) from the origin. Positions are in m.",
            )


def _count_items(count_or_items: int | tuple[float, ...]) -> int:
    return len(count_or_items) if isinstance(count_or_items, tuple) else count_or_items
