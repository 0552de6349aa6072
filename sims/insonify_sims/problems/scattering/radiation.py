"""The Kirchhoff-Helmholtz integral for rigid bodies, from the total pressure on their boundary:

p_s(s) = integral of p(r) dG(s, r)/dn over the boundary, with G = (i / 4) H0(k |s - r|)
"""

import math

import numpy as np
from scipy import special

from insonify_sims.problem import Array

PHASE_STEP = 0.05
"""Spacing of the lookup table in radians, for a relative interpolation error of 2e-4."""
CHUNK_SIZE = 2**16
"""Number of kernel values to evaluate at once."""


class RadiationIntegral:
    """Interpolates the kernel from a table, as Hankel functions would cost more than the solve."""

    def __init__(self, sensors: Array, wavenumbers: Array, domain_size: float) -> None:
        self.sensors = sensors
        self.step = min(PHASE_STEP / wavenumbers.max(), domain_size / 1000)
        sensor_radii = np.abs(sensors)
        half_diagonal = domain_size / math.sqrt(2)
        self.first_index = max(0, math.floor((sensor_radii.min() - half_diagonal) / self.step))
        last_index = math.ceil((sensor_radii.max() + half_diagonal) / self.step) + 1
        distances = self.step * np.arange(self.first_index, last_index + 1).clip(1e-9)
        self.table = np.empty((len(distances), len(wavenumbers)), np.complex64)
        for column, k in zip(self.table.T, wavenumbers, strict=True):
            # Multiplied by the distance, the kernel is finite and smooth down to distance zero.
            column[:] = 0.25j * k * distances * special.hankel1(1, k * distances)
            # Compensate for the mean loss of amplitude in linear interpolation of a wave.
            column *= 1 + (k * self.step) ** 2 / 12

    def __call__(self, points: Array, normals: Array, pressure: Array) -> Array:
        """Return the scattered pressure [frequency, sensor].

        Args:
            points: Quadrature points on the boundary, as x + i y.
            normals: Normals that point into the fluid, multiplied by the quadrature weights.
            pressure: Total pressure [point, frequency].
        """
        pressure = pressure.astype(np.complex64)
        chunk_count = math.ceil(len(self.sensors) * pressure.size / CHUNK_SIZE)
        chunks = []
        for sensors in np.array_split(self.sensors, min(chunk_count, len(self.sensors))):
            offsets = sensors[:, None] - points
            fractions, whole_steps = np.modf(np.abs(offsets) / self.step - self.first_index)
            rows = whole_steps.astype(int)
            obliquity = (normals / offsets).real
            lower = self._sum_over_points(rows, obliquity * (1 - fractions), pressure)
            upper = self._sum_over_points(rows + 1, obliquity * fractions, pressure)
            chunks.append(lower + upper)
        return np.concatenate(chunks).T

    def _sum_over_points(self, rows: Array, weights: Array, pressure: Array) -> Array:
        """Return [sensor, frequency], given table rows and weights that are [sensor, point]."""
        return (weights[:, None].astype(np.complex64) @ (self.table[rows] * pressure))[:, 0]
