"""Least-squares unwrapping of a noisy phase image that is a linear ramp plus a smooth field.

A phasor image holds amplitude * exp(i phase), and 0 at missing pixels.
"""

import math

import numpy as np
from scipy.fft import dctn, idctn, next_fast_len
from scipy.ndimage import distance_transform_edt, uniform_filter

from insonify_sims.problem import Array, wrap_phase

SMOOTHING_WINDOW = 7
"""Side of the averaging window that determines each pixel's multiple of 2 pi, in pixels."""


def unwrap_phase(phase: Array) -> Array:
    """Add a multiple of 2 pi to each pixel. Noise and NaN values are preserved."""
    smooth_phase = estimate_smooth_phase(np.nan_to_num(np.exp(1j * phase.astype(float))))
    return smooth_phase + wrap_phase(phase - smooth_phase)


def estimate_smooth_phase(phasors: Array) -> Array:
    """Return the unwrapped, low-pass filtered phase of a phasor image, with no missing pixels."""
    ramp = _estimate_ramp(phasors)
    filtered = uniform_filter(phasors * np.exp(-1j * ramp), SMOOTHING_WINDOW)
    missing_mask = np.abs(filtered) < 1e-9 * np.abs(filtered).max()
    if missing_mask.any():
        nearest = distance_transform_edt(missing_mask, return_distances=False, return_indices=True)
        filtered = filtered[*nearest]
    smooth_phase = _integrate_wrapped_gradient(np.angle(filtered)) + ramp
    offset = np.angle(np.vdot(np.exp(1j * smooth_phase), phasors))
    return smooth_phase + offset


def compute_coherence(phasors: Array) -> Array:
    """Return the local phase coherence: near 0 for pure noise, and 1 in missing regions."""
    detrended = np.sign(phasors) * np.exp(-1j * _estimate_ramp(phasors))
    measured_fraction = uniform_filter(np.abs(detrended), SMOOTHING_WINDOW)
    local_mean = uniform_filter(detrended, SMOOTHING_WINDOW)
    return (np.abs(local_mean) + 1e-6) / (np.abs(measured_fraction) + 1e-6)


def _estimate_ramp(phasors: Array) -> Array:
    """Return the linear phase ramp at the peak of the spatial spectrum.

    A periodic pattern of missing pixels aliases that peak to steeper slopes, so those are damped.
    """
    shape = [next_fast_len(size) for size in phasors.shape]
    row_slopes, column_slopes = (math.tau * np.fft.fftfreq(size) for size in shape)
    damping = 1 + np.add.outer(row_slopes**2, column_slopes**2) / 4
    spectrum = np.abs(np.fft.fft2(np.sign(phasors), shape)) / damping
    peak_row, peak_column = np.unravel_index(spectrum.argmax(), shape)
    rows, columns = map(np.arange, phasors.shape)
    return np.add.outer(row_slopes[peak_row] * rows, column_slopes[peak_column] * columns)


def _integrate_wrapped_gradient(phase: Array) -> Array:
    """Solve Poisson's equation for the image whose gradient best fits the wrapped gradient."""
    divergence = sum(
        np.diff(wrap_phase(np.diff(phase, axis=axis)), axis=axis, prepend=0, append=0)
        for axis in (0, 1)
    )
    row_eigenvalues, column_eigenvalues = (
        2 * np.cos(np.pi * np.arange(size) / size) - 2 for size in phase.shape
    )
    eigenvalues = np.add.outer(row_eigenvalues, column_eigenvalues)
    eigenvalues[0, 0] = np.inf
    return idctn(dctn(divergence) / eigenvalues)
