"""Back-propagation onto the grid of x, split by frequency band and by direction.

A direction is the angle between the source and a sensor, as seen from a point. A shape then gives
nearly the same images at any position, unlike images that are split by sensor. Small blocks of
neighboring sensors and frequencies are steered first, and then mixed for each point.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from insonify_sims.problem import Array, Quantity, SensorArray, require
from insonify_training.data.masking import fill_missing_with_zeros
from insonify_training.nn.patching import PATCH_SIZE, count_patches

MAX_BANDS = 3
MAX_FREQUENCY_BLOCKS = 6
MAX_DIRECTIONS = 8
RADIANS_PER_DIRECTION = 0.4
SENSOR_BLOCKS_PER_DIRECTION = 2.4
RADIANS_PER_POINT = 2.4
"""At the highest frequency. The images are complex and narrowband, so this loses little."""
MAX_STEERING_BYTES = 2**31


class _Operator(NamedTuple):
    indices: Tensor
    """Into the flattened y, [block, entry]. A short block repeats some."""
    steering: Tensor
    """[block, point, entry]: real parts and then imaginary parts, with zeros for repeats."""
    mixing: Tensor
    """[point, image, block]."""
    mixing_sums: Tensor


class Beamformer:
    def __init__(self, array: SensorArray, image: Quantity) -> None:
        self.array = array
        self.image = image
        centers = image.pixel_centres()
        origin = centers[:, :1, :1]
        row_step = centers[:, 1:2, :1] - origin
        column_step = centers[:, :1, 1:2] - origin
        radians_per_patch = PATCH_SIZE * float(np.abs(column_step).max()) * max(array.wavenumbers)
        needs_every_pixel = radians_per_patch > PATCH_SIZE / 2 * RADIANS_PER_POINT
        self.points_per_patch = PATCH_SIZE if needs_every_pixel else PATCH_SIZE // 2
        """Along each side."""
        stride = PATCH_SIZE // self.points_per_patch
        rows, columns = (
            np.arange(0, PATCH_SIZE * count, stride) + (stride - 1) / 2
            for count in count_patches(image.shape)
        )
        self.grid = (len(rows), len(columns))
        self.points = (origin + row_step * rows[:, None] + column_step * columns).reshape(2, -1)
        byte_count = 8 * len(array.wavenumbers) * len(array.positions) * math.prod(self.grid)
        require(
            byte_count <= MAX_STEERING_BYTES,
            f"Back-propagation would take {byte_count / 2**30:.1f} GiB, and the limit is "
            f"{MAX_STEERING_BYTES / 2**30:g}: use fewer frequencies, sensors or pixels.",
        )
        bearings = np.exp(1j * array.compute_bearings(self.points))
        # Angles are relative to the array's mean bearing, if it has one, to avoid the branch cut.
        mean_bearing = bearings.mean()
        self.angles = np.angle(bearings / mean_bearing if abs(mean_bearing) > 0.1 else bearings)
        """[sensor, point]."""
        low, high = np.quantile(self.angles, [0.12, 0.88])
        direction_count = min(1 + math.ceil((high - low) / RADIANS_PER_DIRECTION), MAX_DIRECTIONS)
        self.directions = np.linspace(low, high, direction_count)
        self.band_count = min(MAX_BANDS, len(array.wavenumbers))

    def __call__(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return images [real or imaginary, band, direction, point, batch], and the fraction of
        each one's data that was measured."""
        operator = _build_operator(self.array, self.image, y.device)
        values, is_measured = fill_missing_with_zeros(y.flatten(1).T[operator.indices])
        # A complex product written as a real one, which is faster on blocks this small.
        stacked = torch.cat([values, 1j * values], dim=1)
        blocks = operator.steering @ torch.cat([stacked.real, stacked.imag], dim=2)
        images = (operator.mixing @ blocks.transpose(0, 1)).unflatten(2, (2, -1))
        images = images.permute(2, 1, 0, 3).unflatten(1, (self.band_count, -1))
        missing = operator.mixing @ (~is_measured).float().mean(dim=1) / operator.mixing_sums
        return images, 1 - missing.movedim(0, 1).unflatten(0, (self.band_count, -1))


@lru_cache(maxsize=3)
def _build_operator(array: SensorArray, image: Quantity, device: torch.device) -> _Operator:
    """It is large, so networks share it and model files omit it."""
    beamformer = Beamformer(array, image)
    sensor_count = len(array.positions)
    point_count = beamformer.points.shape[1]
    sensor_order = np.argsort(np.angle(np.exp(1j * beamformer.angles).mean(axis=1)))
    aperture_count = math.ceil(SENSOR_BLOCKS_PER_DIRECTION * len(beamformer.directions))
    apertures = np.array_split(sensor_order, min(aperture_count, sensor_count))
    k = np.array(array.wavenumbers)
    subbands = np.array_split(np.arange(len(k)), min(MAX_FREQUENCY_BLOCKS, len(k)))

    blocks = [(subband, aperture) for subband in subbands for aperture in apertures]
    block_size = len(subbands[0]) * len(apertures[0])
    indices = np.zeros((len(blocks), block_size), int)
    steering = np.zeros((len(blocks), point_count, block_size), np.complex64)
    for block_index, (subband, aperture) in enumerate(blocks):
        block_indices = (subband[:, None] * sensor_count + aperture).ravel()
        indices[block_index] = np.resize(block_indices, block_size)
        vectors = np.vstack([*array.select_subarray(subband, aperture).steering(beamformer.points)])
        steering[block_index, :, : len(block_indices)] = vectors.T

    band_weights = _build_windows(k, np.linspace(k.min(), k.max(), beamformer.band_count))
    direction_weights = _build_windows(beamformer.angles, beamformer.directions)
    mixing = np.einsum(
        "fb,adp->pbdfa",
        [band_weights[:, subband].mean(axis=1) for subband in subbands],
        [direction_weights[:, aperture].mean(axis=1) for aperture in apertures],
    )
    mixing = mixing.reshape(point_count, -1, len(blocks)).astype(np.float32)
    real_steering = np.concatenate([steering.real, steering.imag], axis=2)
    return _Operator(
        indices=torch.as_tensor(indices, device=device),
        steering=torch.as_tensor(real_steering, device=device),
        mixing=torch.as_tensor(mixing, device=device),
        mixing_sums=torch.as_tensor(mixing.sum(axis=2, keepdims=True) + 1e-6, device=device),
    )


def _build_windows(values: Array, centers: Array) -> Array:
    """Return smooth weights [center, ...] that sum to one. The outer two extend to infinity."""
    positions = np.interp(values, centers, np.arange(len(centers)))
    distances = np.stack([(positions - index).clip(-1, 1) for index in range(len(centers))])
    return np.cos(np.pi / 2 * distances) ** 2
