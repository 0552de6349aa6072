"""Ellipses in the plane. Points and vectors are complex numbers, x + i y."""

from typing import NamedTuple

import numpy as np

from insonify_sims.problem import Array

DIRECTIONS = np.exp(2j * np.pi * np.arange(720) / 720)
"""Unit vectors at which support functions are sampled."""


class Ellipse(NamedTuple):
    """The curve center + rotation * (semi_major cos t + i semi_minor sin t)."""

    center: complex
    semi_major: float
    semi_minor: float
    rotation: complex
    """The unit vector along the major axis."""

    def compute_points(self, t: Array) -> Array:
        return self.center + self._from_unit_circle(np.exp(1j * t))

    def compute_tangents(self, t: Array) -> Array:
        """Return d point / d t, which points counterclockwise."""
        return self._from_unit_circle(1j * np.exp(1j * t))

    def compute_normalized_radius(self, points: Array) -> Array:
        """Return a value below 1 for points inside, and above 1 for points outside."""
        return np.abs(self._to_unit_circle(points - self.center))

    def compute_support(self, directions: Array) -> Array:
        """Return the support function: the largest projection onto each unit vector."""
        local = directions / self.rotation
        half_width = np.hypot(self.semi_major * local.real, self.semi_minor * local.imag)
        return (self.center * directions.conj()).real + half_width

    def compute_support_points(self, directions: Array) -> Array:
        """Return the points at which the support function is attained."""
        local = directions / self.rotation
        t = np.arctan2(self.semi_minor * local.imag, self.semi_major * local.real)
        return self.compute_points(t)

    def cast_rays(self, origins: Array, directions: Array) -> Array:
        """Return the distance along each ray from an outside origin to the ellipse, or infinity."""
        start = self._to_unit_circle(origins - self.center)
        step = self._to_unit_circle(directions)
        to_midpoint = -(start / step).real
        half_chord_squared = to_midpoint**2 - (np.abs(start) ** 2 - 1) / np.abs(step) ** 2
        hits = (to_midpoint > 0) & (half_chord_squared > 0)
        return np.where(hits, to_midpoint - np.sqrt(np.abs(half_chord_squared)), np.inf)

    def find_intersections(self, other: Ellipse) -> Array:
        """Return the values of t at which this ellipse intersects `other`."""
        # radius^2 - 1 is a trigonometric polynomial of degree 2, hence a quartic in exp(i t).
        points = self.compute_points(2 * np.pi * np.arange(5) / 5)
        values = other.compute_normalized_radius(points) ** 2 - 1
        coefficients = np.fft.fftshift(np.fft.fft(values) / 5)[::-1]
        coefficients[np.abs(coefficients) < 1e-12] = 0
        roots = np.roots(coefficients)
        return np.angle(roots[np.abs(np.abs(roots) - 1) < 1e-7]) % (2 * np.pi)

    def compute_signed_distance(self, other: Ellipse) -> float:
        """Return the distance to `other`, or the negative penetration depth if they overlap."""
        return float(np.max(-self.compute_support(DIRECTIONS) - other.compute_support(-DIRECTIONS)))

    def _from_unit_circle(self, vectors: Array) -> Array:
        scaled = self.semi_major * vectors.real + 1j * self.semi_minor * vectors.imag
        return self.rotation * scaled

    def _to_unit_circle(self, vectors: Array) -> Array:
        local = vectors / self.rotation
        return local.real / self.semi_major + 1j * local.imag / self.semi_minor
