"""`track` against normalized cross-correlation (NCC) with parabolic peaks, on simulated speckle.

    PYTHONPATH=tests ./run exec python benchmarks/platform/speckle_tracking.py

NCC is told the true displacement to the nearest sample and line, so it never picks a wrong peak,
and it gets the best of six window sizes for each pair of frames.
"""

import time
from functools import partial
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import insonify
from speckle import Scanner

CASES = [(0.001, 30), (0.003, 15), (0.01, 30), (0.03, 30), (0.06, 30)]
"""The strain and the signal-to-noise ratio in dB."""
NCC_WINDOWS = list(product((24, 48, 96), (5, 11)))
"""In samples and lines."""
NCC_LAGS = np.arange(-3, 4)
BORDER_MM = 3.5
POINT_COUNT = 1500


def compute_displacement(strain, depth, x):
    """Return the (downward, rightward) motion around a stiff inclusion, in mm."""
    inclusion = 0.75 * np.exp(-((depth - 24) ** 2 + (x - 17) ** 2) / 24)
    return -strain * (depth - (depth - 24) * inclusion), strain * (
        x - 19 - (x - 17) * inclusion
    ) / 2


def compute_ncc_errors(frames, pixel, motion, points, window):
    """Return the axial errors in mm, of windows near `points` [axis, point]."""
    corners = np.rint(points / pixel - np.array(window)[:, None] / 2).astype(int)
    shifts = np.array(motion(*(corners + np.array(window)[:, None] / 2) * pixel)) / pixel
    rows, columns = corners + np.rint(shifts).astype(int)
    before, after = (sliding_window_view(frame, window) for frame in frames)
    candidates = after[rows[:, None] + NCC_LAGS, columns[:, None]]
    scores = np.einsum("pij,plij->pl", before[*corners], candidates)
    scores /= np.linalg.norm(candidates, axis=(2, 3))
    best = 1 + scores[:, 1:-1].argmax(axis=1)
    low, peak, high = np.take_along_axis(scores, best[:, None] + (-1, 0, 1), axis=1).T
    vertex = ((high - low) / (2 * (2 * peak - low - high))).clip(-1, 1)
    return (np.rint(shifts[0]) + NCC_LAGS[best] + vertex - shifts[0]) * pixel[0]


def format_error(errors):
    return f"{1000 * np.sqrt(np.nanmean(np.square(errors))):.2f} um"


def main():
    rng = np.random.default_rng(0)
    for strain, snr_db in CASES:
        scanner = Scanner((2304, 384), snr_db=snr_db)
        motion = partial(compute_displacement, strain)
        frames = scanner.simulate_frames(motion, seed=11).real
        start_time = time.perf_counter()
        field = insonify.track(*frames, scanner.pixel)
        seconds = time.perf_counter() - start_time
        centers = (np.indices(field.y.shape) + 0.5) * np.reshape(field.pixel, (2, 1, 1))
        distances = np.minimum(centers, scanner.size[:, None, None] - centers).min(axis=0)
        is_interior = distances > BORDER_MM
        errors = (field.y + motion(*centers)[0])[is_interior]
        points = rng.permutation(centers[:, is_interior], axis=1)[:, :POINT_COUNT]
        pixel = np.array(scanner.pixel)[:, None]
        ncc_errors = min(
            (compute_ncc_errors(frames, pixel, motion, points, window) for window in NCC_WINDOWS),
            key=np.linalg.norm,
        )
        print(
            f"strain {strain:.1%}, {snr_db} dB: {format_error(errors)} in {seconds:.2f} s, "
            f"{np.isfinite(errors).mean():.1%} valid; NCC {format_error(ncc_errors)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
