"""Delay-and-sum imaging for a sensor array."""

import numpy as np

from insonify_sims.problem import Array, Quantity, SensorArray


def compute_backprojection(array: SensorArray, image: Quantity, y: Array) -> Array:
    """Return the magnitude of the coherent sum of `y` at each pixel, scaled to a maximum of 1.

    Each term is weighted by 1 + cos(bearing), which is zero for forward scattering: that carries
    no range information and would streak the image. NaN values of `y` are ignored.
    """
    points = image.pixel_centres().reshape(2, -1)
    angular_weights = 1 + np.cos(array.compute_bearings(points), dtype=np.float32)
    pressures = np.where(np.isnan(y), 0, y).reshape(len(array.wavenumbers), -1)
    coherent_sum = sum(
        pressure @ (angular_weights * steering)
        for pressure, steering in zip(pressures, array.steering(points), strict=True)
    )
    magnitude = np.abs(coherent_sum).reshape(image.shape)
    return magnitude / (magnitude.max() or 1)
