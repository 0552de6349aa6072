"""RF frames of point scatterers that move between the two, under a Gaussian pulse and beam."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter

SCATTERERS_PER_SPECKLE = 12
LATERAL_OVERSAMPLING = 4
MARGIN_FRACTION = 0.1


@dataclass(frozen=True)
class Scanner:
    """Lengths are in mm. Depth runs down from the probe, and x to the right from the left edge."""

    shape: tuple[int, int] = (768, 128)
    pixel: tuple[float, float] = (0.01925, 0.1)
    carrier: float = 0.155
    """In cycles per sample."""
    bandwidth: float = 0.6
    """At -6 dB, as a fraction of the carrier."""
    beam_width: float = 0.45
    """At -6 dB."""
    snr_db: float = 30.0

    @property
    def size(self):
        return np.multiply(self.shape, self.pixel)

    def simulate_frames(self, compute_displacement, seed=0, echogenicity=None):
        """Return two analytic signals, whose real parts are RF frames.

        `compute_displacement(depth, x)` returns the scatterers' (downward, rightward) motion.
        """
        rng = np.random.default_rng(seed)
        speckle_area = self.pixel[0] / (self.carrier * self.bandwidth) * self.beam_width
        area = self.size.prod() * (1 + 2 * MARGIN_FRACTION) ** 2
        count = round(SCATTERERS_PER_SPECKLE * area / speckle_area)
        fractions = rng.uniform(-MARGIN_FRACTION, 1 + MARGIN_FRACTION, (2, count))
        positions = self.size[:, None] * fractions
        amplitudes = rng.normal(size=count) * (echogenicity(*positions) if echogenicity else 1)
        moved = positions + np.array(np.broadcast_arrays(*compute_displacement(*positions)))
        frames = np.array([self._render_frame(points, amplitudes) for points in (positions, moved)])
        noise = rng.normal(size=(2, *frames.shape)) * frames.real.std() / 10 ** (self.snr_db / 20)
        return frames + noise[0] + 1j * noise[1]

    def demodulate(self, frames, decimation):
        """Return baseband IQ, with one sample for every `decimation`."""
        frames = frames * np.exp(-2j * np.pi * self.carrier * np.arange(self.shape[0]))[:, None]
        return frames.reshape(2, -1, decimation, self.shape[1]).mean(axis=2)

    def _render_frame(self, points, amplitudes):
        """Spread each scatterer over its four nearest nodes, with its exact phase, and blur."""
        padding = 40
        factors = np.array([1, LATERAL_OVERSAMPLING])
        rows, columns = (points.T / self.pixel - 0.5).T
        weights = amplitudes * np.exp(-2j * np.pi * self.carrier * rows)
        shape = factors * np.add(self.shape, 2 * padding)
        nodes = factors[:, None] * (np.array([rows, columns]) + padding)
        is_inside = ((nodes >= 0) & (nodes < shape[:, None] - 1)).all(axis=0)
        nodes, weights = nodes[:, is_inside], weights[is_inside]
        image = np.zeros(shape, complex)
        for offset in np.ndindex(2, 2):
            corners = nodes.astype(int) + np.array(offset)[:, None]
            np.add.at(image, tuple(corners), weights * (1 - np.abs(nodes - corners)).prod(axis=0))
        width_in_stds = 2 * np.sqrt(2 * np.log(2))
        beam_std = self.beam_width / self.pixel[1] * LATERAL_OVERSAMPLING / width_in_stds
        image = gaussian_filter(image, beam_std, axes=1)[:, ::LATERAL_OVERSAMPLING]
        pulse_std = width_in_stds / (2 * np.pi * self.carrier * self.bandwidth)
        image = gaussian_filter(image, pulse_std, axes=0)[padding:-padding, padding:-padding]
        return image * np.exp(2j * np.pi * self.carrier * np.arange(self.shape[0]))[:, None]
