"""Convert RF or IQ frames to baseband on a grid that suits their speckle, and warp them.

Arrays are [axial, lateral]. Unless stated otherwise, lengths are in pixels of that grid.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import fft
from scipy.ndimage import gaussian_filter1d

from insonify_sims.problem import Array, require

PIXELS_PER_SPECKLE = 3
"""A speckle's size is the reciprocal of the bandwidth at -6 dB."""
BAND_LEVEL = 0.25
"""Of the peak power: -6 dB."""
OVERSAMPLING = (3, 2)
"""Of the second frame, so that linear interpolation suffices."""
BORDER = 2
SPECTRUM_LINES = 64
SPECTRUM_SMOOTHING = 0.005
"""In cycles per sample."""
GAIN_SMOOTHING = 0.02
"""As a fraction of the depth."""
MIN_CARRIER = 0.6
"""In bandwidths. The spectrum of an envelope starts at zero, and is centered below 0.5."""
MIN_RELATIVE_POWER = 1e-3
MIN_SPECKLES = 12
"""Along each axis."""


@dataclass(frozen=True)
class FramePair:
    before: Array
    after: Array
    """Oversampled by `OVERSAMPLING`, with a border of zeros."""
    is_padding: Array
    """Where both frames are exactly zero."""
    pixel_size: Array
    """In samples and lines of the input."""
    carrier: float
    """The frequency that was removed, in cycles per pixel."""
    is_demodulated: bool
    """Whether the input lacked its carrier already, so that `carrier` is not the whole."""

    @classmethod
    def from_frames(cls, before: Array, after: Array) -> Self:
        """Prepare two frames of one shape: real RF, analytic signals, or baseband IQ."""
        frames = _equalize_gain(np.stack([before, after]))
        is_complex = np.iscomplexobj(frames)
        if not is_complex:
            frames = _compute_analytic_signal(frames)
        center, axial_bandwidth = _measure_band(frames[0])
        has_carrier = abs(center) > MIN_CARRIER * axial_bandwidth
        require(
            has_carrier or is_complex,
            "The frames have no carrier along their columns: give RF or IQ frames with a row for "
            "each depth sample and a column for each line, not envelopes or B-mode images.",
        )
        depths = np.arange(frames.shape[1])
        frames *= np.exp(-2j * np.pi * center * depths).astype(np.complex64)[:, None]
        spectra = fft.dctn(frames, axes=(1, 2), norm="forward", overwrite_x=True)
        speckle_counts = np.array([axial_bandwidth * len(depths), _count_lateral_modes(spectra)])
        require(
            speckle_counts.min() >= MIN_SPECKLES,
            f"The frames hold only {speckle_counts[0]:.0f} x {speckle_counts[1]:.0f} speckles, "
            f"and {MIN_SPECKLES} are needed along each axis.",
        )
        shape = [fft.next_fast_len(round(PIXELS_PER_SPECKLE * n), True) for n in speckle_counts]
        spectra = spectra[:, : shape[0], : shape[1]]
        pixel_size = np.divide(before.shape, shape)
        nearest = np.ix_(
            *(
                np.linspace(0.5, n - 0.5, count, dtype=int)
                for n, count in zip(before.shape, shape, strict=True)
            )
        )
        return cls(
            before=fft.idctn(spectra[0], s=shape, norm="forward"),
            after=np.pad(
                fft.idctn(spectra[1], s=np.multiply(shape, OVERSAMPLING), norm="forward"), BORDER
            ),
            is_padding=(before[nearest] == 0) & (after[nearest] == 0),
            pixel_size=pixel_size,
            carrier=center * pixel_size[0],
            is_demodulated=not has_carrier,
        )

    def warp_after(self, displacement: Array) -> Array:
        """Read the second frame at each pixel plus `displacement` [axis, *grid]; 0 outside it."""
        corners, fractions = [], []
        pixels = np.indices(self.before.shape, np.float32, sparse=True)
        for axis, factor in enumerate(OVERSAMPLING):
            positions = (pixels[axis] + 0.5 + displacement[axis]) * factor + (BORDER - 0.5)
            positions = positions.clip(0, self.after.shape[axis] - 2)
            corners.append(np.floor(positions))
            fractions.append(positions - corners[-1])
        row_length = self.after.shape[1]
        offsets = corners[0].astype(np.intp) * row_length + corners[1].astype(np.intp)
        lines = []
        for line_offsets in (offsets, offsets + 1):
            upper = self.after.take(line_offsets)
            lines.append(
                upper + fractions[0] * (self.after.take(line_offsets + row_length) - upper)
            )
        return lines[0] + fractions[1] * (lines[1] - lines[0])


def _equalize_gain(frames: Array) -> Array:
    """Divide by the RMS at each depth, so that the strongest echoes do not set the spectrum."""
    frames = frames / np.abs(frames).max()
    frames = frames.astype(np.complex64 if np.iscomplexobj(frames) else np.float32)
    if not np.iscomplexobj(frames):
        frames -= frames.mean(axis=1, keepdims=True)
    power = np.square(np.abs(frames)).mean(axis=(0, 2))
    has_echo = power > 0  # Zero padding may fill most of the depth.
    power = gaussian_filter1d(power, GAIN_SMOOTHING * len(power))
    return frames / np.sqrt(power + MIN_RELATIVE_POWER * np.median(power[has_echo]))[:, None]


def _compute_analytic_signal(frames: Array) -> Array:
    sample_count = frames.shape[1]
    length = fft.next_fast_len(sample_count + 32, real=True)
    return fft.ifft(fft.rfft(frames, length, axis=1), length, axis=1)[:, :sample_count]


def _measure_band(frame: Array) -> tuple[float, float]:
    """Return the axial spectrum's center and its width at -6 dB, in cycles per sample."""
    lines = frame[:, :: 1 + frame.shape[1] // SPECTRUM_LINES]
    power = np.square(np.abs(fft.fft(lines, axis=0))).mean(axis=1)
    power = gaussian_filter1d(power, SPECTRUM_SMOOTHING * len(power), mode="wrap")
    is_in_band = power > BAND_LEVEL * power.max()
    phasors = np.exp(2j * np.pi * fft.fftfreq(len(power)))
    return float(np.angle(power * is_in_band @ phasors) / (2 * np.pi)), float(is_in_band.mean())


def _count_lateral_modes(spectra: Array) -> int:
    """Return the number of cosine modes within -6 dB, which is that of speckles across a frame."""
    power = np.square(np.abs(spectra[0])).sum(axis=0)
    power = gaussian_filter1d(power, 4 * SPECTRUM_SMOOTHING * len(power))
    return int(np.count_nonzero(power > BAND_LEVEL * power.max()))
