"""The settings of `elastography`: the specimen, its loading, the scan and the prior."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from insonify_sims.problem import Array, ModelError, NoiseLevel, Quantity, require

MAX_PIXELS = 256
MAX_CELLS = 300**2
MAX_LOG_CONTRAST = 4.0
LIMITS = {
    "compression": (1e-6, 0.2),
    "offset": (-100, 100),
    "tilt": (0, 1),
    "slip": (0, 1),
    "inclusions": (0, 100),
    "radius": (0.005, 0.5),
    "contrast": (0.001, 1000),
    "variation": (0, 1),
    "gradient": (1, 100),
    "probe_width": (0.3, 4),
    "probe_thickness": (0.02, 4),
    "body_depth": (1, 10),
    "wall_distance": (0.1, 5),
    "bulge": (0, 1),
    "coupling": (-0.3, 0.3),
    "slide": (0, 10),
}
PROBE_SETTINGS = (
    "probe_width",
    "probe_thickness",
    "body_depth",
    "wall_distance",
    "bulge",
    "coupling",
    "slide",
)
ADDED_SETTINGS = (*PROBE_SETTINGS, "gradient", "model_errors")
"""Omitting their defaults keeps the digests of existing datasets."""

type Range = float | tuple[float, float]


@dataclass(frozen=True)
class Settings:
    width: float = 40.0
    """Width of the specimen, mm."""
    height: float = 40.0
    """Height of the specimen, along the compression, mm."""
    rows: int = 48
    """Pixels of x and y, from top to bottom."""
    columns: int = 48
    """Pixels of x and y, from left to right."""
    plane: Literal["strain", "stress"] = "strain"
    """strain for a thick specimen, stress for a thin sheet."""
    poisson: float = 0.495
    """Poisson's ratio."""
    loading: Literal["plate", "pressure", "probe"] = "plate"
    """The load on the top edge: a rigid plate, a uniform pressure, or a probe on a larger body."""
    compression: Range = (0.005, 0.02)
    """Mean displacement of the top edge as a fraction of the height: one value or a range."""
    offset: Range = (-0.5, 1.5)
    """Upward rigid translation of the specimen, as a fraction of that displacement."""
    tilt: float = 0.2
    """Maximum relative difference between the load at an end of the top edge and at its center."""
    slip: Range = (0.0, 1.0)
    """Slip at the top and bottom edges: 0 is bonded, and 1 is frictionless."""
    components: Literal["axial", "both"] = "axial"
    """The measured displacement components; axial is vertical."""
    noise: NoiseLevel = (0.002, 0.01)
    """Noise std as a fraction of 1% of the height: one level or a range."""
    noise_length: float = 0.0
    """Correlation length of the noise, mm."""
    inclusions: tuple[int, int] = (0, 3)
    """Minimum and maximum number of inclusions in a specimen."""
    radius: Range = (0.07, 0.2)
    """Mean radius of an inclusion, as a fraction of the shorter side."""
    contrast: Range = (0.25, 8.0)
    """Ratio of an inclusion's modulus to the background's."""
    variation: float = 0.06
    """Maximum std of the background's log10 modulus."""
    examples: str = ""
    """A file with a stack of modulus images, in any unit, that replaces the default prior."""
    refinement: int = 1
    """Mesh cells along each side of a pixel."""
    gradient: float = 1.0
    """Maximum ratio of the background's modulus at the top and bottom, or the reverse."""
    probe_width: Range = (1.0, 1.7)
    """With a probe: the width of its contact, over the image's."""
    probe_thickness: Range = (0.15, 1.0)
    """With a probe: the contact's extent across the image's plane, over the image's width."""
    body_depth: Range = (1.1, 3.0)
    """With a probe: the depth of the body's rigid base, over the image's height."""
    wall_distance: Range = (0.4, 2.0)
    """With a probe: from the contact to the walls around the body, over the image's width."""
    bulge: Range = (0.0, 1.0)
    """With a probe: the fraction of the compression that free sides allow; 0 is a container."""
    coupling: Range = (-0.03, 0.08)
    """With a probe: the depth of the tissue under a layer that does not strain, over the height."""
    slide: float = 1.0
    """With a probe: its maximum sideways motion, relative to the compression."""
    model_errors: tuple[ModelError, ...] = ()
    """What the instrument adds to y: tables with the fields of a ModelError."""

    def __post_init__(self) -> None:
        require(
            min(self.width, self.height) > 0,
            f"width and height must be positive, got {self.width:g} and {self.height:g}.",
        )
        for name, size in (("rows", self.rows), ("columns", self.columns)):
            require(8 <= size <= MAX_PIXELS, f"{name} must be in [8, {MAX_PIXELS}], got {size}.")
        require(
            0 <= self.poisson <= 0.4999, f"poisson must be in [0, 0.4999], got {self.poisson:g}."
        )
        self.validate_ranges({name: getattr(self, name) for name in LIMITS})
        shorter_side = min(self.width, self.height)
        require(
            0 <= self.noise_length <= shorter_side,
            f"noise_length must be in [0, {shorter_side:g}], got {self.noise_length}.",
        )
        ignored = ("plane", "offset") if self.loading == "probe" else PROBE_SETTINGS
        for name in ignored:
            require(
                getattr(self, name) == getattr(Settings, name),
                f"{name} does not apply with loading={self.loading}: remove it.",
            )
        require(self.refinement >= 1, f"refinement must be at least 1, got {self.refinement}.")
        cell_count = self.rows * self.columns * self.refinement**2
        require(
            cell_count <= MAX_CELLS,
            f"refinement={self.refinement} gives {cell_count:,} cells, and the limit is "
            f"{MAX_CELLS:,}: lower refinement, rows or columns.",
        )

    @staticmethod
    def validate_ranges(values: Mapping[str, Range]) -> None:
        """Raise `InputError` unless each value or range, by name, is within `LIMITS`."""
        for name, value in values.items():
            minimum, maximum = LIMITS[name]
            low, high = get_bounds(value)
            requirement = "an increasing pair in" if isinstance(value, tuple) else "in"
            require(
                minimum <= low <= high <= maximum,
                f"{name} must be {requirement} [{minimum:g}, {maximum:g}], got {value}.",
            )

    def to_record(self) -> dict[str, Any]:
        """Return the settings as a description stores them."""
        return {
            name: value
            for name, value in asdict(self).items()
            if name not in ADDED_SETTINGS or value != getattr(Settings, name)
        }

    @property
    def x_quantity(self) -> Quantity:
        """The description of x. The origin is the bottom-left corner."""
        return Quantity(
            "log10 of modulus over the background's",
            "",
            (self.rows, self.columns),
            extent=(0.0, self.width, 0.0, self.height),
            length_unit="mm",
            log_of=("modulus", "kPa"),
        )


def get_bounds(value: Range) -> tuple[float, float]:
    """Return (low, high), which are equal for a single value."""
    return value if isinstance(value, tuple) else (value, value)


def validate_specimen(x: Array, top_slip: float, bottom_slip: float) -> None:
    for name, slip in (("top_slip", top_slip), ("bottom_slip", bottom_slip)):
        require(0 <= slip <= 1, f"{name} must be in [0, 1], got {slip}.")
    max_magnitude = np.abs(x).max()
    require(
        max_magnitude <= MAX_LOG_CONTRAST,
        "x is log10 of modulus over the background's, and must lie within "
        f"+-{MAX_LOG_CONTRAST:g}; got a magnitude of {max_magnitude:g}.",
    )
