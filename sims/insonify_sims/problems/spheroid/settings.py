"""The settings of `spheroid`: the prior, the specimen and the scan."""

import math
from dataclasses import dataclass

from insonify_sims.problem import NoiseLevel, PhaseNoise, Quantity, require

type NormalRange = tuple[float, float]
"""The bounds of a normal distribution that is truncated at three standard deviations."""

MAX_PIXELS = 512
MAX_WINDOW_CELLS = 512
MAX_SPECIMEN_CELLS = 4000
"""Both are mesh cells along one side."""
MAX_NUCLEI = 2000
MAX_PHASE_STEP = 0.8
"""Between adjacent pixels, in radians."""
RANGE_LIMITS = {
    "width": (1, 1e4),
    "aspect": (0.3, 1),
    "position": (-1e4, 1e4),
    "density": (1e-3, 1e6),
    "radius": (0.1, 1e3),
    "nucleus": (1e-3, 1e6),
    "cytoplasm": (1e-3, 1e6),
    "hydrogel": (1e-3, 1e6),
    "compression": (1e-3, 1e3),
}


@dataclass(frozen=True)
class Settings:
    width: NormalRange = (80.0, 130.0)
    """Width of a spheroid, um. Each such pair bounds a normal distribution truncated at 3 std."""
    aspect: NormalRange = (0.85, 0.95)
    """Ratio of a spheroid's height to its width."""
    position: NormalRange = (-40.0, 40.0)
    """Offset of a spheroid's centre from the window's along each axis, um."""
    density: NormalRange = (4000.0, 5500.0)
    """Requested nuclei per mm^2. Placement stops when the spheroid is full."""
    radius: NormalRange = (6.0, 9.0)
    """Radius of a nucleus, um."""
    spacing: float = 2.0
    """Minimum gap between two nuclei, and between a nucleus and the spheroid's boundary, um."""
    nucleus: NormalRange = (15.0, 50.0)
    """Young's modulus of each nucleus, kPa."""
    cytoplasm: NormalRange = (5.0, 15.0)
    """Young's modulus of each cell's cytoplasm, kPa."""
    hydrogel: NormalRange = (5.0, 10.0)
    """Young's modulus of the hydrogel, kPa."""
    compression: NormalRange = (0.4, 4.0)
    """Downward displacement of the specimen's top edge, um."""
    poisson: float = 0.49
    """Poisson's ratio."""
    specimen: float = 800.0
    """Side of the square hydrogel specimen, um."""
    window: float = 256.0
    """Side of the scanned window, at the specimen's centre, um."""
    pixels: int = 256
    """Pixels along each side of x and y."""
    shift: float = 20.0
    """Maximum random translation of the window during training, um."""
    wavelength: float = 0.8
    """Vacuum wavelength of the light, um."""
    refractive_index: float = 1.4
    """Refractive index of the hydrogel."""
    snr: tuple[float, ...] = (10.0, 3.0)
    """k of the phase noise at evenly spaced depths, top first; about 1 / its std in rad."""
    noise: NoiseLevel = 1.0
    """Factor by which snr is divided: one level or a range."""
    cell: float = 2.0
    """Side of a mesh cell within the window, um."""

    def __post_init__(self) -> None:
        self._validate_ranges()
        self._validate_grid()
        self._validate_prior()
        phase_step = self.radians_per_um * self.compression[1] / self.specimen * self.pixel_size
        require(
            phase_step <= MAX_PHASE_STEP,
            f"The phase could change by {phase_step:.2g} rad from one pixel to the next, and the "
            f"limit is {MAX_PHASE_STEP}: lower compression, or raise pixels.",
        )
        # The constructor validates noise and snr.
        PhaseNoise(self.noise, self.snr)

    @property
    def pixel_size(self) -> float:
        return self.window / self.pixels

    @property
    def margin_pixels(self) -> int:
        return round(self.shift / self.pixel_size)

    @property
    def radians_per_um(self) -> float:
        """Phase per displacement, from the thesis's Eq. 4.40."""
        return 4 * math.pi * self.refractive_index / self.wavelength

    @property
    def x_quantity(self) -> Quantity:
        """The description of x. The origin is the window's center."""
        half_size = self.window / 2
        return Quantity(
            "log10 of modulus over the hydrogel's",
            "",
            (self.pixels, self.pixels),
            extent=(-half_size, half_size, -half_size, half_size),
            length_unit="um",
            log_of=("Young's modulus", "kPa"),
        )

    def _validate_ranges(self) -> None:
        for name, (minimum, maximum) in RANGE_LIMITS.items():
            low, high = getattr(self, name)
            require(
                minimum <= low <= high <= maximum,
                f"{name} must be an increasing pair in [{minimum:g}, {maximum:g}], "
                f"got [{low:g}, {high:g}].",
            )
        for name in ("wavelength", "refractive_index", "window", "cell"):
            value = getattr(self, name)
            require(value > 0, f"{name} must be positive, got {value:g}.")
        for name in ("spacing", "shift"):
            value = getattr(self, name)
            require(value >= 0, f"{name} must not be negative, got {value:g}.")
        require(
            0 <= self.poisson <= 0.4999, f"poisson must be in [0, 0.4999], got {self.poisson:g}."
        )

    def _validate_grid(self) -> None:
        require(
            32 <= self.pixels <= MAX_PIXELS,
            f"pixels must be in [32, {MAX_PIXELS}], got {self.pixels}.",
        )
        window_cells = self.window / self.cell
        specimen_cells = self.specimen / self.cell
        require(
            16 <= window_cells <= MAX_WINDOW_CELLS and specimen_cells <= MAX_SPECIMEN_CELLS,
            f"cell must divide window into 16 to {MAX_WINDOW_CELLS} cells and specimen into at "
            f"most {MAX_SPECIMEN_CELLS:,}; cell={self.cell:g} gives {window_cells:g} and "
            f"{specimen_cells:g}.",
        )
        require(
            self.shift <= self.window / 2,
            f"shift must be at most half the window ({self.window / 2:g} um), got {self.shift:g}.",
        )
        min_specimen = 1.25 * (self.window + 2 * self.shift)
        require(
            self.specimen >= min_specimen,
            f"specimen must be at least 1.25 (window + 2 shift) = {min_specimen:g} um, "
            f"got {self.specimen:g}.",
        )

    def _validate_prior(self) -> None:
        min_width, max_width = self.width
        max_extent = max(map(abs, self.position)) + max_width / 2
        require(
            max_extent <= self.window / 2,
            f"A spheroid could extend {max_extent:g} um from the origin, outside the window: "
            "lower width or position, or raise window.",
        )
        require(
            min_width * self.aspect[0] ** 2 > 2.2 * (self.radius[1] + self.spacing),
            f"A nucleus of radius {self.radius[1]:g} um does not fit in a spheroid of width "
            f"{min_width:g} um: raise width or aspect, or lower radius or spacing.",
        )
        max_packed_count = (max_width / (2 * self.radius[0] + self.spacing)) ** 2
        max_requested_count = self.density[1] * 1e-6 * max_width**2
        max_count = min(max_packed_count, max_requested_count)
        require(
            max_count <= MAX_NUCLEI,
            f"A spheroid could have {max_count:,.0f} nuclei, and the limit is {MAX_NUCLEI:,}: "
            "lower density or width.",
        )
