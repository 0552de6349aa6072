"""Echoes of a plane wave, recorded by an array of sensors at several frequencies."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, override

import numpy as np

from insonify_sims.problem.modalities.base import Modality
from insonify_sims.problem.quantity import Array

if TYPE_CHECKING:
    from insonify_sims.problem.description import Description
    from insonify_sims.problem.views import View


@dataclass(frozen=True)
class SensorArray:
    """The geometry of a measurement y [frequency, sensor], which may be reshaped in that order.

    Lengths are in the unit of x's extent. The time convention is exp(-i omega t).
    """

    wavenumbers: tuple[float, ...]
    """The wavenumber k of each frequency, in radians per unit length."""
    positions: tuple[tuple[float, float], ...]
    """The (x, y) coordinates of each sensor."""
    direction: tuple[float, float]
    """The unit vector along which the incident wave, exp(i k direction . r), travels."""

    @property
    def complex_positions(self) -> Array:
        """The sensor positions as x + i y."""
        return np.array(self.positions) @ [1, 1j]

    def select_subarray(self, frequencies: Iterable[int], sensors: Iterable[int]) -> Self:
        """Return the array that has only these frequency indices and sensor indices."""
        return replace(
            self,
            wavenumbers=tuple(self.wavenumbers[index] for index in frequencies),
            positions=tuple(self.positions[index] for index in sensors),
        )

    def compute_bearings(self, points: Array) -> Array:
        """Return the angle [sensor, point] from the source to each sensor, seen from `points`.

        `points` is [2, point].
        """
        offsets = self.complex_positions[:, None] - [1, 1j] @ points
        return np.angle(offsets / -complex(*self.direction))

    def steering(self, points: Array) -> Iterator[Array]:
        """Yield each frequency's steering matrix [sensor, point] for `points` [2, point].

        The entries bring a point's echo into phase:
        exp(-i k (|sensor - point| + direction . point)) / sqrt(|sensor - point|).
        """
        distances = np.hypot(*(np.array(self.positions).T[:, :, None] - points[:, None]))
        path_lengths = distances + self.direction @ points
        for wavenumber in self.wavenumbers:
            # The far-field law fails within about a radian of the sensor.
            spreading = np.sqrt(distances + 1 / wavenumber, dtype=np.float32)
            phases = (wavenumber * path_lengths).astype(np.float32)
            yield np.cos(phases) / spreading - 1j * (np.sin(phases) / spreading)


@dataclass(frozen=True)
class SensorArrayModality(Modality):
    """The modality of a description that has an `array`."""

    name = "sensor_array"
    is_table = True

    array: SensorArray

    @override
    def get_table_shape(self, description: Description) -> tuple[int, int]:
        frequency_count = len(self.array.wavenumbers)
        return frequency_count, math.prod(description.y.shape) // frequency_count

    @override
    def get_view_fields(self, description: Description, view: View) -> dict[str, Any]:
        subarray = self.array.select_subarray(view.rows, view.columns)
        return super().get_view_fields(description, view) | {"array": subarray}
