"""`track`: displacement from two RF or IQ frames."""

import numpy as np
from numpy.typing import ArrayLike

from insonify.core.paths import PathLike
from insonify.io.displacement_files import DisplacementField
from insonify.io.measurement_sources import Measurement, load_source
from insonify.io.result_files import ARRAY_SUFFIXES, prepare_output_path
from insonify.modalities.option_values import parse_factor, split_numbers
from insonify_sims.io.api import ArraySpec, LoadedArray
from insonify_sims.problem import require

MIN_FRAME_SHAPE = (64, 16)
MAX_FRAME_SHAPE = (16_384, 2048)
MAX_SPACING_RATIO = 2
"""Samples are nearly always closer than lines, so a larger ratio is taken for a swapped pair."""


def track(
    before: Measurement,
    after: Measurement,
    pixel: ArrayLike,
    *,
    window: float | str | None = None,
    out: PathLike | None = None,
) -> DisplacementField:
    """Estimate the axial and lateral displacement between two ultrasound frames.

    Args:
        before: The first frame, as an array, `PATH` or `PATH:VARIABLE`: beamformed RF or complex
            IQ, with a row for each depth sample and a column for each line.
        after: The second frame, of the same shape.
        pixel: The spacing of the samples and of the lines, in mm.
        window: The side of a window, in mm. By default it holds 12 speckles.
        out: A .npz, .mat, .h5 or .hdf5 file to write, with a .png figure beside it.

    Returns:
        The displacement, with its estimated error and the correlation of each window.

    Raises:
        InputError: If an argument is invalid, or the frames do not correlate.
    """
    spacing = np.array(
        [parse_factor("pixel", size) for size in split_numbers("pixel", pixel, (2,))]
    )
    require(
        spacing[0] <= MAX_SPACING_RATIO * spacing[1],
        f"pixel is the spacing of the samples and then of the lines, got {spacing[0]:g} and "
        f"{spacing[1]:g} mm: swap them, and transpose the frames if their rows are lines.",
    )
    window_size = None if window is None else parse_factor("window", window)
    path = None if out is None else prepare_output_path(out, before, after, suffixes=ARRAY_SUFFIXES)
    frames = [_load_frame(before, "before"), _load_frame(after, "after")]
    first, second = (frame.values for frame in frames)
    require(
        first.shape == second.shape and np.iscomplexobj(first) == np.iscomplexobj(second),
        f"The frames must have one shape and both be RF or IQ, got {first.shape} of {first.dtype} "
        f"and {second.shape} of {second.dtype}.",
    )
    require(
        not np.array_equal(first, second),
        "before and after are the same frame: name two, as in FILE:before and FILE:after.",
    )
    from insonify_sims.speckle_tracking.tracker import track_speckle

    motion = track_speckle(first, second, spacing, window_size)
    downward, rightward = motion.displacement * spacing[:, None, None]
    height, width = (motion.cell_size * spacing).tolist()
    note = " ".join(dict.fromkeys(note for frame in frames for note in frame.notes))
    std = motion.std * spacing[0]
    field = DisplacementField(-downward, rightward, std, motion.correlation, (height, width), note)
    if path:
        from insonify.ultrasound.plotting import plot_tracking

        field.save(path)
        plot_tracking(field, motion.envelope).savefig(path.with_suffix(".png"))
    return field


def _load_frame(source: Measurement, name: str) -> LoadedArray:
    values, notes = load_source(source, ArraySpec(None, name))
    values = values.squeeze()
    require(
        values.dtype.kind in "iufc" and values.ndim == 2,
        f"{name} must be one frame of numbers, [sample, line]; got {values.shape} of "
        f"{values.dtype}. Save each frame as its own variable or file.",
    )
    require(
        np.array_equal(values.shape, np.clip(values.shape, MIN_FRAME_SHAPE, MAX_FRAME_SHAPE)),
        f"{name} must have {MIN_FRAME_SHAPE[0]} to {MAX_FRAME_SHAPE[0]:,} samples and "
        f"{MIN_FRAME_SHAPE[1]} to {MAX_FRAME_SHAPE[1]:,} lines, got shape {values.shape}.",
    )
    if values.dtype.kind in "fc":
        require(not np.isinf(values).any(), f"{name} has infinite values.")
        # Padding is zero.
        values = np.nan_to_num(values)
    require((values != values[:1]).any(), f"{name} does not vary with depth, so it holds no echo.")
    return LoadedArray(values, notes)
