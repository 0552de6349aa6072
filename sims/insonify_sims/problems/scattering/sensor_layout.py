"""Views and symmetries that follow from the sensor positions and the incident direction."""

import numpy as np

from insonify_sims.problem import Mirror, SensorArray, View


def build_views(array: SensorArray) -> dict[str, View]:
    """Return the views of the sensors within 45 degrees of the source, if there are any.

    `back` has all frequencies, and `single` only the highest.
    """
    bearings = array.compute_bearings(np.zeros((2, 1)))
    sensor_indices = tuple(np.flatnonzero(np.abs(bearings) < np.pi / 4 + 1e-4).tolist())
    if not sensor_indices:
        return {}
    frequency_indices = tuple(range(len(array.wavenumbers)))
    sensor_count = len(sensor_indices)
    return {
        "back": View(frequency_indices, sensor_indices, (len(frequency_indices), sensor_count)),
        "single": View(frequency_indices[-1:], sensor_indices, (sensor_count,)),
    }


def find_mirror_symmetries(array: SensorArray, domain_size: float) -> tuple[Mirror, ...]:
    """Return the reflection about the incident direction, or nothing if it is not a symmetry.

    The direction must lie along an image axis, and the reflection must permute the sensors.
    """
    for image_axis, signs in ((0, (1, -1)), (1, (-1, 1))):
        if not np.allclose(np.multiply(array.direction, signs), array.direction, rtol=0, atol=1e-4):
            continue
        reflected = np.multiply(array.positions, signs) @ [[1], [1j]]
        distances = np.abs(reflected - array.complex_positions)
        if distances.min(axis=1).max() < 1e-6 * domain_size:
            return (Mirror(image_axis, tuple(distances.argmin(axis=1).tolist())),)
    return ()
