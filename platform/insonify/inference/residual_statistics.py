"""Tests of a residual's size and structure against simulated null distributions.

The structure is the residual's power in bands of spatial frequency. A misfit is smooth, so it
stands out in a low band long before it changes the size of thousands of noisy values.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.fft import dctn

from insonify_sims.problem import Array, Quantity, require

MIN_POWER = 1e-8
"""Of a band, relative to the noise. Below it, rounding errors would dominate."""
FIRST_BAND_SIZE = 4
BAND_GROWTH = 4
CRITICAL_VALUE = 4.0
"""In standard deviations of the power's cube root, which is nearly normal."""
EXCESS_FACTOR = 2.0
"""A replica comes from a sample, which a network fits more easily than a true specimen. So the
power that its residual has beyond the noise counts this many times."""


class Statistic(NamedTuple):
    """Each value is an RMS, over that of the noise and the model errors."""

    name: str
    value: float
    replica_value: float
    limit: float


def compare_residuals(
    residuals: Array, replica_residuals: Array, noise: Array, y: Quantity
) -> list[Statistic]:
    """Return the test of the size, and then one for each band.

    Args:
        residuals: The measurement minus its predictions, [sample, *y.shape].
        replica_residuals: The same for simulated measurements, one prediction each.
        noise: Draws of the noise and the model errors. All three arrays have the same NaN.
        y: The measured quantity.
    """
    channel_shape = (max(1, len(y.channels)), -1)
    squares = np.nan_to_num(np.abs(noise).astype(float) ** 2).reshape(len(noise), *channel_shape)
    # All channels count alike, and one that is missing or has no noise does not count.
    channel_rms = np.sqrt(squares.mean(axis=(0, 2)))
    require(channel_rms.any(), "The check needs noise to compare with, and the problem adds none.")
    weights = np.divide(1, channel_rms, out=np.zeros_like(channel_rms), where=channel_rms > 0)
    bands = _list_bands(y.grid)

    def compute_powers(batch: Array) -> Array:
        """Return [draw, statistic]."""
        values = np.nan_to_num(batch).reshape(len(batch), *channel_shape) * weights[:, None]
        grid_axes = range(2, 2 + len(y.grid))
        spectra = dctn(values.reshape(*values.shape[:2], *y.grid), axes=grid_axes, norm="ortho")
        power = np.square(np.abs(spectra)).mean(axis=1).reshape(len(batch), -1)
        return np.column_stack([power[:, indices].mean(axis=1) for indices in bands.values()])

    measured, replicas, null = map(compute_powers, (residuals, replica_residuals, noise))
    unit = null.mean(axis=0).clip(MIN_POWER)
    measured, replicas, null = measured / unit, replicas / unit, null / unit
    center = np.maximum(np.cbrt(null).mean(axis=0), np.cbrt(replicas).mean(axis=0))
    std = np.maximum(np.cbrt(null).std(axis=0), np.cbrt(replicas).std(axis=0))
    excess = (replicas.mean(axis=0) - 1).clip(0)
    limits = (center + CRITICAL_VALUE * std).clip(1) ** 3 + (EXCESS_FACTOR - 1) * excess
    rows = np.sqrt([measured.mean(axis=0), replicas.mean(axis=0), limits]).T.tolist()
    return [Statistic(name, *row) for name, row in zip(bands, rows, strict=True)]


def _list_bands(grid: tuple[int, ...]) -> dict[str, Array]:
    """Return the flat indices of all cosine modes, and then of bands from smooth to fine."""
    size = math.prod(grid)
    frequencies = sum(
        np.square(index / length) for index, length in zip(np.indices(grid), grid, strict=True)
    )
    order = np.argsort(np.ravel(frequencies), kind="stable")
    bands = {"size": order}
    start, stop = 0, FIRST_BAND_SIZE
    while size >= 2 * FIRST_BAND_SIZE and start < size:
        stop = stop if 2 * stop <= size else size
        bands[f"cosine modes {start + 1} to {stop}"] = order[start:stop]
        start, stop = stop, BAND_GROWTH * stop
    return bands
