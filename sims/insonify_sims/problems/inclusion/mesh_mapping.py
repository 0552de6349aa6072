"""A map from a fixed reference square onto the specimen, for any position of the disc.

Ring r is the square of half-side r in reference coordinates. Ring 1 maps to a square inside the
disc, ring 2 to the disc's boundary, ring 3 to a box around the disc, and ring 5 to the specimen's
boundary. One mesh therefore fits every disc, and the closed-form inverse map replaces the search
for the cell that contains each pixel.
"""

import numpy as np

from insonify_sims.problem import Array

DISC_RING = 2
BOX_RING = 3
BOUNDARY_RING = 5


class MeshMapping:
    """Maps points [x or y, point] between reference and physical coordinates."""

    def __init__(self, center: Array, radius: float, size: float) -> None:
        self.center = center[:, None]
        self.radius = radius
        clearance = min(center.min(), size - center.max()) - radius
        self.box_half_side = radius + min(0.6 * clearance, 0.6 * radius)
        outer_rings = np.arange(BOX_RING, BOUNDARY_RING + 1)
        self.reference_knots = np.concatenate([-outer_rings[::-1], outer_rings])
        self.offset_knots = [self._compute_offset_knots(coordinate, size) for coordinate in center]

    def to_physical(self, reference: Array) -> Array:
        offsets = np.stack(
            [np.interp(reference[i], self.reference_knots, self.offset_knots[i]) for i in range(2)]
        )
        ring = np.abs(reference).max(axis=0)
        in_box = (ring > 0) & (ring < BOX_RING)
        directions = reference[:, in_box] / ring[in_box]
        ring_widths = np.diff(self._compute_ring_distances(directions), axis=0)
        ring_fractions = np.clip(ring[in_box] - np.arange(BOX_RING)[:, None], 0, 1)
        offsets[:, in_box] = directions * (ring_fractions * ring_widths).sum(axis=0)
        return self.center + offsets

    def to_reference(self, physical: Array) -> Array:
        offsets = physical - self.center
        reference = np.stack(
            [np.interp(offsets[i], self.offset_knots[i], self.reference_knots) for i in range(2)]
        )
        distance = np.abs(offsets).max(axis=0)
        in_box = (distance > 0) & (distance < self.box_half_side)
        directions = offsets[:, in_box] / distance[in_box]
        ring_distances = self._compute_ring_distances(directions)
        ring_widths = np.diff(ring_distances, axis=0)
        ring_fractions = np.clip((distance[in_box] - ring_distances[:-1]) / ring_widths, 0, 1)
        reference[:, in_box] = directions * ring_fractions.sum(axis=0)
        return reference

    def _compute_offset_knots(self, coordinate: float, size: float) -> Array:
        """Return the signed offsets of the outer rings from the center, along one axis.

        They grow geometrically, because the disc's perturbation decays with distance.
        """
        exponents = np.linspace(0, 1, BOUNDARY_RING - BOX_RING + 1)
        negative = -((coordinate / self.box_half_side) ** exponents[::-1])
        positive = ((size - coordinate) / self.box_half_side) ** exponents
        return self.box_half_side * np.concatenate([negative, positive])

    def _compute_ring_distances(self, directions: Array) -> Array:
        """Return the maximum-norm distance of rings 0 to 3 along each direction, [ring, point]."""
        distances = np.zeros((BOX_RING + 1, directions.shape[1]))
        distances[1] = 0.45 * self.radius
        distances[DISC_RING] = self.radius / np.hypot(*directions)
        distances[BOX_RING] = self.box_half_side
        return distances
