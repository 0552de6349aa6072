"""Refine a displacement by warping the second frame onto the first, and reading their phase.

Warping stretches each window by its local strain. The remaining phase difference is then uniform
in a window, so its estimate does not depend on where in the window the echoes are strongest.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter, maximum_filter

from insonify_sims.problem import Array, require
from insonify_sims.speckle_tracking.block_matching import match_envelopes
from insonify_sims.speckle_tracking.frames import PIXELS_PER_SPECKLE, FramePair
from insonify_sims.speckle_tracking.grids import fill_invalid, resample_field

SPECKLES_PER_WINDOW = 12
CELLS_PER_WINDOW = 2.5
"""Along each axis. There is one estimate for each cell."""
MIN_CELLS = 4
WINDOW_STD = 0.7
"""In cells."""
ENVELOPE_WINDOW_STD = 1.8
"""The envelope is less sensitive than the phase, so it needs a larger window."""
WARP_SMOOTHING = 1.0
MAX_ENVELOPE_STEP = 1.5
"""In pixels: half a speckle, beyond which a linearization fails."""
ENVELOPE_PASSES = 2
PHASE_PASSES = 3
MIN_CORRELATION = 0.7
MIN_WARP_CORRELATION = 0.5
"""A cell with less does not steer the warp."""
MIN_VALID_FRACTION = 0.1
MAX_PADDED_FRACTION = 0.3
"""Of a cell. Padding is zero in both frames, and its edge correlates without moving."""
SCATTER_TO_STD = 0.65
"""From the scatter of cells about their window's phase to that phase's std, by simulation."""
CARRIER_RANGE = (0.2, 4.0)
"""In cycles per pixel: bandwidths from 167% to 8%."""
SHIFT_BIN = 1 / 64
CARRIER_OVERSAMPLING = 128


class Motion(NamedTuple):
    """Estimates for a grid of cells that tile the first frame, in samples and lines."""

    displacement: Array
    """[axial or lateral, *grid], toward higher indices. NaN where the frames do not correlate."""
    std: Array
    """Of the axial displacement."""
    correlation: Array
    cell_size: Array
    envelope: Array
    """Of the first frame, on a finer grid of the same extent."""


class _Residual(NamedTuple):
    """What remains after a warp, for each cell."""

    phasor: Array
    """The complex correlation coefficient."""
    envelope_shift: Array
    """[axis, *grid], in pixels."""
    frequency: Array
    """The local center of the axial spectrum, in cycles per pixel."""
    phase_std: Array


class _CellGrid:
    """Divides a frame into cells, and holds the first frame's terms of the least-squares fit."""

    def __init__(self, frame: Array, cell_size: Array) -> None:
        self.shape = np.rint(frame.shape / cell_size.clip(1)).astype(int).clip(MIN_CELLS)
        self.cell_size = frame.shape / self.shape
        self.pixels = [np.arange(length) for length in frame.shape]
        self.centers = [
            (np.arange(count) + 0.5) * size - 0.5
            for count, size in zip(self.shape, self.cell_size, strict=True)
        ]
        self._starts = [
            np.rint(np.arange(count) * size).astype(int)
            for count, size in zip(self.shape, self.cell_size, strict=True)
        ]
        self._conjugates = np.stack([frame, *np.gradient(frame)]).conj()
        self._frame_products = self.sum_by_cell(self._conjugates * frame)
        self._gradient_energy = self.sum_by_cell(np.square(np.abs(self._conjugates[1:])))

    def sum_by_cell(self, values: Array) -> Array:
        rows, columns = self._starts
        return np.add.reduceat(np.add.reduceat(values, rows, axis=-2), columns, axis=-1)

    def interpolate(self, field: Array, width: float) -> Array:
        return resample_field(field, self.centers, self.pixels, width)

    def smooth(self, field: Array, width: float) -> Array:
        return resample_field(field, self.centers, self.centers, width)

    def compare(self, warped: Array) -> _Residual:
        """Fit `warped` = gain * (frame - shift . gradient), with a complex gain."""
        cell_products = self.sum_by_cell(self._conjugates * warped)
        products = _sum_window(cell_products)
        own_products = _sum_window(self._frame_products)
        energy = own_products[0].real + 1e-12
        warped_energy = _sum_window(self.sum_by_cell(np.square(np.abs(warped)))) + 1e-12
        phasor = products[0] / np.sqrt(energy * warped_energy)
        deviations = (cell_products[0] * products[0].conj()).imag / (
            np.abs(products[0]) ** 2 + 1e-24
        )
        scatter = gaussian_filter(np.square(deviations).clip(max=1), ENVELOPE_WINDOW_STD) ** 0.5
        # The part of the gradient along the frame itself only changes the gain.
        projections = own_products[1:] / energy
        numerators = (products[1:] - projections * products[0]) * phasor.conj()
        numerators = numerators.real / np.sqrt(energy * warped_energy)
        denominators = _sum_window(self._gradient_energy) / energy - np.square(np.abs(projections))
        shift = -_sum_window(numerators, ENVELOPE_WINDOW_STD) / (
            _sum_window(denominators * np.abs(phasor), ENVELOPE_WINDOW_STD) + 1e-3
        )
        return _Residual(
            phasor,
            shift.clip(-MAX_ENVELOPE_STEP, MAX_ENVELOPE_STEP),
            -gaussian_filter(projections[0].imag, ENVELOPE_WINDOW_STD) / math.tau,
            SCATTER_TO_STD * scatter,
        )


def track_speckle(before: Array, after: Array, pixel: Array, window: float | None) -> Motion:
    """Estimate the motion between two frames [sample, line].

    `pixel` is the spacing of samples and lines, and `window` the side of a window in the same
    unit. By default a window holds `SPECKLES_PER_WINDOW`.
    """
    pair = FramePair.from_frames(before, after)
    spacing = pair.pixel_size * pixel
    window = window or PIXELS_PER_SPECKLE * math.sqrt(SPECKLES_PER_WINDOW * spacing.prod())
    grid = _CellGrid(pair.before, window / CELLS_PER_WINDOW / spacing)
    pixel_counts = grid.sum_by_cell(np.ones(pair.before.shape))
    estimate = grid.sum_by_cell(match_envelopes(pair)) / pixel_counts
    carrier = pair.carrier
    is_padded = grid.sum_by_cell(pair.is_padding.astype(float)) > MAX_PADDED_FRACTION * pixel_counts
    is_reliable = has_echo = ~maximum_filter(is_padded, 5)
    for index in range(ENVELOPE_PASSES + PHASE_PASSES):
        _require_correlated(is_reliable)
        estimate = fill_invalid(estimate, is_reliable)
        warp = grid.interpolate(estimate, WARP_SMOOTHING)
        warped = pair.warp_after(warp)
        if pair.is_demodulated and index <= ENVELOPE_PASSES:
            products = grid.sum_by_cell(pair.before.conj() * warped)
            carrier = _estimate_carrier(products, grid.smooth(estimate[0], WARP_SMOOTHING))
        angles = np.float32(math.tau * carrier) * warp[0]
        rotated = warped * (np.cos(angles) + 1j * np.sin(angles))
        phasor, shift, frequency, phase_std = grid.compare(rotated)
        if index >= ENVELOPE_PASSES:
            period = 1 / (carrier + frequency.clip(-abs(carrier) / 2, abs(carrier) / 2))
            phase_shift = -np.angle(phasor) / math.tau * period
            # The envelope tells which cycle of the carrier the phase belongs to.
            shift[0] = phase_shift + period * np.rint((shift[0] - phase_shift) / period)
        estimate = grid.smooth(estimate, WARP_SMOOTHING) + shift
        is_reliable = has_echo & (np.abs(phasor) > MIN_WARP_CORRELATION)

    correlation = np.abs(phasor).clip(0, 1) * has_echo
    is_valid = correlation >= MIN_CORRELATION
    _require_correlated(is_valid)
    return Motion(
        displacement=np.where(is_valid, estimate, np.nan) * pair.pixel_size[:, None, None],
        std=np.where(is_valid, phase_std, np.nan) / (math.tau * abs(carrier)) * pair.pixel_size[0],
        correlation=correlation,
        cell_size=grid.cell_size * pair.pixel_size,
        envelope=np.abs(pair.before),
    )


def _sum_window(values: Array, std: float = WINDOW_STD) -> Array:
    return gaussian_filter(values, std, mode="constant", axes=(-2, -1))


def _estimate_carrier(products: Array, shift: Array) -> float:
    """Return the frequency whose phase over the envelope's `shift` explains that of `products`."""
    # A periodogram, by the FFT of the phasors binned by shift.
    bins = np.rint(shift / SHIFT_BIN).astype(int)
    sums = np.zeros(CARRIER_OVERSAMPLING * 2 ** int(np.abs(bins).max() + 64).bit_length(), complex)
    np.add.at(sums, bins, np.exp(1j * np.angle(products)))
    frequencies = np.fft.fftfreq(len(sums), SHIFT_BIN)
    is_plausible = np.abs(frequencies) == np.abs(frequencies).clip(*CARRIER_RANGE)
    return float(frequencies[is_plausible][np.fft.ifft(sums).real[is_plausible].argmax()])


def _require_correlated(is_correlated: Array) -> None:
    require(
        is_correlated.mean() >= MIN_VALID_FRACTION,
        f"The frames correlate in only {is_correlated.mean():.0%} of their windows: the probe may "
        "have left the plane, or the strain may be over 6%. Choose two frames that are closer.",
    )
