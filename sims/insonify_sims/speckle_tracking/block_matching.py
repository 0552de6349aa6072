"""A first estimate from the envelopes, which need no stretching and have no phase ambiguity."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from scipy.ndimage import median_filter, uniform_filter

from insonify_sims.problem import Array, require
from insonify_sims.speckle_tracking.frames import FramePair
from insonify_sims.speckle_tracking.grids import fill_invalid, resample_field

SEARCH_FRACTIONS = (0.08, 0.05)
"""The largest displacement along each axis, as a fraction of the frame, beyond `MIN_SEARCH`."""
MIN_SEARCH = 6
BLOCK_SIZE = 32
MAX_BLOCKS = 14
"""Along each axis, in the wide search. It bounds the cost, which grows with the search area."""
FINE_BLOCK_SIZE = 20
CONTRAST_WINDOW = 15
MIN_PEAK = 0.3
OUTLIER_DISTANCE = 2.5
MIN_MATCHED_FRACTION = 0.2


def match_envelopes(pair: FramePair) -> Array:
    """Return the displacement [axis, *grid] of every pixel, to about a pixel."""
    shape = np.array(pair.before.shape)
    before = _normalize_envelope(pair.before)
    displacement = np.zeros((2, *shape), np.float32)
    wide_search = np.ceil(SEARCH_FRACTIONS * shape).astype(int) + MIN_SEARCH
    for block_size, search, max_count in (
        (BLOCK_SIZE, wide_search, MAX_BLOCKS),
        (FINE_BLOCK_SIZE, np.full(2, MIN_SEARCH), np.inf),
    ):
        counts = (shape / block_size).clip(4, max_count).astype(int)
        starts = [
            np.arange(count) * ((length - block_size) // (count - 1))
            + (length - block_size) % (count - 1) // 2
            for length, count in zip(shape, counts, strict=True)
        ]
        after = _normalize_envelope(pair.warp_after(displacement))
        shifts, peaks = _match_blocks(before, after, starts, block_size, search)
        shifts = _replace_outliers(shifts, peaks > MIN_PEAK)
        centers = [start + (block_size - 1) / 2 for start in starts]
        displacement += resample_field(shifts, centers, [*map(np.arange, shape)], 0.6)
    return displacement


def _normalize_envelope(frame: Array) -> Array:
    """Return the envelope with zero mean and about unit variance, and no bright structures."""
    envelope = np.abs(frame)
    mean = uniform_filter(envelope, CONTRAST_WINDOW)
    return (2 * (envelope - mean) / (mean + 1e-3 * mean.mean())).clip(max=3) * (envelope > 0)


def _match_blocks(
    before: Array, after: Array, starts: list[Array], block_size: int, search: Array
) -> tuple[Array, Array]:
    """Return each block's best shift [axis, *blocks], and its correlation there."""
    region_shape = [fft.next_fast_len(block_size + 2 * radius, real=True) for radius in search]
    padded = np.pad(after, np.column_stack([search, region_shape]))
    regions = sliding_window_view(padded, region_shape)[np.ix_(*starts)]
    blocks = sliding_window_view(before, (block_size, block_size))[np.ix_(*starts)]
    spectra = fft.rfft2(regions) * fft.rfft2(blocks, region_shape).conj()
    scores = fft.irfft2(spectra, region_shape)[..., : 2 * search[0] + 1, : 2 * search[1] + 1]
    interior = scores[..., 1:-1, 1:-1]
    best = interior.reshape(*interior.shape[:2], -1).argmax(axis=-1)
    row, column = np.add(np.unravel_index(best, interior.shape[2:]), 1)
    i, j = np.indices(best.shape)
    peak = scores[i, j, row, column]
    shifts = []
    for index, radius, (di, dj) in zip((row, column), search, np.eye(2, dtype=int), strict=True):
        low, high = scores[i, j, row - di, column - dj], scores[i, j, row + di, column + dj]
        vertex = (high - low) / (2 * (2 * peak - low - high).clip(1e-6))
        shifts.append(index - radius + vertex.clip(-1, 1))
    return np.array(shifts), peak / block_size**2


def _replace_outliers(shifts: Array, is_valid: Array) -> Array:
    """Keep the shifts that agree with their neighbors, after any linear trend is removed."""
    trend = sum(
        np.median(np.diff(shifts, axis=axis), axis=(1, 2), keepdims=True) * indices
        for axis, indices in enumerate(np.indices(is_valid.shape), 1)
    )
    residuals = shifts - trend
    distances = np.abs(residuals - median_filter(residuals, 3, mode="mirror", axes=(1, 2)))
    is_valid = is_valid & (distances.max(axis=0) < OUTLIER_DISTANCE)
    require(
        is_valid.mean() >= MIN_MATCHED_FRACTION,
        f"The frames' speckle matches in only {is_valid.mean():.0%} of the image: they must show "
        f"one plane, with a displacement under {SEARCH_FRACTIONS[0]:.0%} of the depth and "
        f"{SEARCH_FRACTIONS[1]:.0%} of the width.",
    )
    return fill_invalid(shifts, is_valid)
