"""The settings of `inclusion`."""

from dataclasses import dataclass

from insonify_sims.problem import NoiseLevel, Quantity, require

MAX_REFINEMENT = 16
MIN_CLEARANCE = 0.25
"""Smallest distance between the disc and an edge that the mesh resolves, in radii."""


@dataclass(frozen=True)
class Settings:
    size: float = 1.0
    """Side of the square specimen, cm."""
    pixels: int = 56
    """Pixels along each side of x and y."""
    radius: float = 0.12
    """Radius of the disc, cm."""
    margin: float = 0.2
    """The disc's centre is uniform over the points at least this far from every edge, cm."""
    background_modulus: float = 0.1
    """Shear modulus around the disc, kPa."""
    inclusion_modulus: float = 1.5
    """Shear modulus of the disc, kPa."""
    compression: float = 0.01
    """Downward displacement of the top edge, cm."""
    noise: NoiseLevel = (0.025, 0.1)
    """Noise std as a fraction of the compression: one level or a range."""
    refinement: int = 1
    """Subdivisions of each side of a mesh cell."""

    def __post_init__(self) -> None:
        for name in ("size", "radius", "background_modulus", "inclusion_modulus", "compression"):
            value = getattr(self, name)
            require(value > 0, f"{name} must be positive, got {value:g}.")
        require(8 <= self.pixels <= 512, f"pixels must be in [8, 512], got {self.pixels}.")
        require(
            1 <= self.refinement <= MAX_REFINEMENT,
            f"refinement must be in [1, {MAX_REFINEMENT}], got {self.refinement}.",
        )
        min_margin = self.center_bounds[0]
        require(
            min_margin <= self.margin < self.size / 2,
            f"margin must be at least {min_margin:g} cm, to keep the disc clear of the edges, and "
            f"less than half the size ({self.size / 2:g} cm); got {self.margin:g}.",
        )
        pixel_size = self.size / self.pixels
        require(
            self.radius >= pixel_size,
            f"radius must be at least one pixel ({pixel_size:.3g} cm), got {self.radius:g}.",
        )
        require(
            self.inclusion_modulus != self.background_modulus,
            "inclusion_modulus must differ from background_modulus, "
            f"got {self.inclusion_modulus:g} for both.",
        )

    @property
    def center_bounds(self) -> tuple[float, float]:
        """The range that the mesh supports for each coordinate of the disc's center, in cm."""
        min_edge_distance = self.radius * (1 + MIN_CLEARANCE)
        return min_edge_distance, self.size - min_edge_distance

    @property
    def x_quantity(self) -> Quantity:
        """The description of x. The origin is the bottom-left corner."""
        return Quantity(
            "shear modulus",
            "kPa",
            (self.pixels, self.pixels),
            phases=(self.background_modulus, self.inclusion_modulus),
            extent=(0.0, self.size, 0.0, self.size),
            length_unit="cm",
        )
