"""Processing a phase as phasors: complex numbers [..., row, column], with NaN where missing.

The unwrapping and the coherence are those of `insonify_sims.baselines.phase_unwrapping`.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from insonify_sims.problem import Array, Description, PhaseNoise, Quantity, require

FILL_VALUE_RATIO = 5
"""A value that is this many times as frequent as the fourth most frequent marks missing pixels."""
MIN_RELATIVE_AMPLITUDE = 0.25
"""As a fraction of the mean amplitude in a window of `SPECKLE_WINDOW_WIDTH` pixels."""
SPECKLE_WINDOW_WIDTH = 9
MIN_COHERENCE = 0.35
"""Noise with k = 1 has a coherence of 0.56."""
MIN_COHERENT_FRACTION = 0.05


def compute_conjugate_product(b_scans: Array) -> Array:
    """Return phasors whose angle is the phase difference of two B-scans.

    `b_scans` is [..., 2, row, column], with the scan before compression first, or else one image
    that already is such a product.
    """
    require(
        b_scans.ndim == 2 or (b_scans.ndim in (3, 4) and b_scans.shape[-3] == 2),
        f"Complex values of shape {b_scans.shape} are neither a pair of B-scans "
        "(2, rows, columns), nor a batch of pairs, nor one product of two.",
    )
    product = b_scans
    if b_scans.ndim > 2:
        product = b_scans[..., 1, :, :].astype(complex) * b_scans[..., 0, :, :].conj()
    return np.where(product == 0, np.nan, product)


def to_phasors(values: Array) -> Array:
    """Validate a phase in rad or a conjugate product, and return it as phasors."""
    require(
        values.ndim >= 2 and values.size,
        f"A phase must be an image or a batch of images; got shape {values.shape}.",
    )
    require(not np.isinf(values).any(), "The scan has infinite values.")
    if np.iscomplexobj(values):
        return values
    phase = _mask_fill_value(values.astype(float))
    _require_radians(phase)
    return np.exp(1j * phase)


def _mask_fill_value(phase: Array) -> Array:
    distinct_values, counts = np.unique(phase[~np.isnan(phase)], return_counts=True)
    require(
        len(distinct_values) > 4,
        f"A phase must have at least 5 distinct values; got {len(distinct_values)}.",
    )
    # In a noisy phase, no value is far more frequent than the others.
    if counts.max() > FILL_VALUE_RATIO * np.sort(counts)[-4] + 10:
        return np.where(phase == distinct_values[counts.argmax()], np.nan, phase)
    return phase


def _require_radians(phase: Array) -> None:
    span = np.nanmax(phase) - np.nanmin(phase)
    is_wrap = np.abs(np.diff(phase, axis=-2)) > 0.8 * span
    # A correction, or a difference of two phases, widens the span to at most two periods.
    require(
        0.95 < span / math.tau < 2.2 or is_wrap.mean() < 1e-3,
        f"One period of the phase spans {span:.3g}, not 2 pi: multiply its scale by "
        f"{math.tau / span:.4g}.",
    )


def mask_incoherent_regions(phasors: Array, description: Description) -> Array:
    """Set regions of pure noise to NaN, if the model accepts NaN and was trained without them."""
    noise = description.noise
    if not (isinstance(noise, PhaseNoise) and min(noise.snr) >= noise.levels[1]):
        return phasors
    from scipy.ndimage import minimum_filter

    from insonify_sims.baselines.phase_unwrapping import SMOOTHING_WINDOW, compute_coherence

    min_coherence = _map_images(
        lambda image: minimum_filter(compute_coherence(image), SMOOTHING_WINDOW), phasors
    )
    is_measured = ~np.isnan(phasors)
    is_coherent = (min_coherence > MIN_COHERENCE) & is_measured
    min_counts = MIN_COHERENT_FRACTION * is_measured.sum(axis=(-2, -1))
    require(
        (is_coherent.sum(axis=(-2, -1)) > min_counts).all(),
        "The phase is nearly all noise. It must be the difference of two B-scans, in rad.",
    )
    return np.where(is_coherent, phasors, np.nan) if description.missing else phasors


def regrid_phasors(phasors: Array, edges: Array, target: Quantity) -> Array:
    """Resample `phasors`, whose extent is `edges`, on the grid of `target`.

    A smooth, unwrapped trend has no noise, so it is interpolated. The remainder is binned as
    complex numbers, which weights each pixel by its amplitude.
    """
    from scipy.interpolate import make_interp_spline

    from insonify.io.regridding import regrid_scan
    from insonify_sims.baselines.phase_unwrapping import estimate_smooth_phase

    trend = _map_images(estimate_smooth_phase, phasors)
    remainder = regrid_scan(phasors * np.exp(-1j * trend), edges, target, correct_slope=False)
    scan = replace(target, shape=phasors.shape[-2:], extent=tuple(edges))
    scan_x, scan_y = scan.pixel_centres()
    target_x, target_y = target.pixel_centres()
    trend = make_interp_spline(scan_x[0], trend, k=1, axis=-1)(target_x[0])
    trend = make_interp_spline(-scan_y[:, 0], trend, k=1, axis=-2)(-target_y[:, 0])
    return remainder * np.exp(1j * trend)


def extract_phase(phasors: Array, max_missing: float) -> Array:
    """Return the angles, with NaN for dark speckle, which is far noisier than the rest.

    Dark speckle is kept in an image whose fraction of NaN would exceed `max_missing`.
    """
    from scipy.ndimage import uniform_filter

    is_missing = np.isnan(phasors)
    amplitude = np.nan_to_num(np.abs(phasors))
    window_amplitude = uniform_filter(amplitude, SPECKLE_WINDOW_WIDTH, axes=(-2, -1))
    window_coverage = uniform_filter(1.0 * ~is_missing, SPECKLE_WINDOW_WIDTH, axes=(-2, -1))
    is_dark = amplitude * window_coverage < MIN_RELATIVE_AMPLITUDE * window_amplitude
    is_unusable = is_missing | is_dark
    is_within_limit = is_unusable.mean(axis=(-2, -1), keepdims=True) <= max_missing
    return np.where(is_unusable & is_within_limit, np.nan, np.angle(phasors))


def _map_images(function: Callable[[Array], Array], phasors: Array) -> Array:
    """Apply `function` to each image, with 0 in place of NaN."""
    images = np.nan_to_num(phasors).reshape(-1, *phasors.shape[-2:])
    return np.reshape([function(image) for image in images], phasors.shape)
