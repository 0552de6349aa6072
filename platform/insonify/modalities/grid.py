"""The preprocessing steps of values on a grid, which `ModalityHandler` uses by default."""

import numpy as np

from insonify.io.measurement_sources import Measurement, Upload, load_source
from insonify.modalities.options import PreprocessingOptions
from insonify_sims.io.api import LoadedArray
from insonify_sims.io.array_spec import ArraySpec
from insonify_sims.problem import Array, Description, Quantity, require

MAX_FLOAT32 = float(np.finfo(np.float32).max)
NUMERIC_KINDS = "biufc"


def build_array_spec(description: Description, options: PreprocessingOptions) -> ArraySpec:
    """Describe the arrays that the reader may accept as a measurement."""
    view_shapes = (view.shape for view in description.views.values())
    return ArraySpec(
        description.y,
        other_shapes=(description.full_shape or description.y.shape, *view_shapes),
        any_grid=options.needs_regridding,
        any_sign=description.relative,
        scale=options.scale,
    )


def load_scan(
    source: Measurement | Upload, description: Description, options: PreprocessingOptions
) -> LoadedArray:
    """Read a numeric array, on its own grid and not yet scaled."""
    scan = load_source(source, build_array_spec(description, options))
    dtype = scan.values.dtype
    require(dtype.kind in NUMERIC_KINDS, f"The measurement must hold numbers, not {dtype}.")
    return scan


def apply_scale(values: Array, scale: float | None) -> Array:
    if scale is None or scale == 1:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = values * np.float64(scale)
    require(
        not ((np.abs(scaled) > MAX_FLOAT32) & (np.abs(values) <= MAX_FLOAT32)).any(),
        f"scale={scale:g} takes the measurement beyond the range of float32.",
    )
    return scaled


def load_mask(source: Measurement, scan_shape: tuple[int, ...], y: Quantity) -> LoadedArray:
    """Read a mask as booleans that broadcast to `scan_shape`, true where the scan is valid."""
    scan_grid = scan_shape[-len(y.grid) :]
    mask, notes = load_source(
        source, ArraySpec(Quantity("mask", "", scan_grid), "mask", (scan_shape,))
    )
    require(mask.dtype.kind in NUMERIC_KINDS, f"The mask must hold numbers, not {mask.dtype}.")
    require(
        mask.shape == scan_shape[-mask.ndim :] and mask.ndim >= len(scan_grid),
        f"The mask has shape {mask.shape}, but the measurement has {scan_shape}.",
    )
    return LoadedArray(np.nan_to_num(mask) != 0, notes)


def get_scan_grid(
    values: Array, description: Description, options: PreprocessingOptions
) -> tuple[int, ...]:
    """Return the grid of a scan, or of a batch of scans, that is to be regridded."""
    spec = build_array_spec(description, options)
    require(
        spec.matches_shape(values.shape) or (values.size and spec.matches_shape(values.shape[1:])),
        f"The scan has shape {values.shape}, which cannot be regridded to {description.y}.",
    )
    return values.shape[-len(description.y.grid) :]


def compute_edges(scan_grid: tuple[int, ...], y: Quantity, options: PreprocessingOptions) -> Array:
    """Return the scan's extent in y's coordinates.

    With `pixel`, a line starts where y does, and an image is centered and aligned with y's top.
    """
    assert y.extent
    if options.pixel is None:
        return np.array(options.extent)
    lengths = np.multiply(options.pixel, scan_grid)
    if len(scan_grid) == 1:
        return y.extent[0] + lengths * (0, 1)
    height, width = lengths
    left, right, _, top = y.extent
    return np.array([(left + right - width) / 2, (left + right + width) / 2, top - height, top])


def describe_regridding(scan_grid: tuple[int, ...], edges: Array, y: Quantity) -> str:
    """State the pixel size, so that the user notices if `7,5` was read as height and width."""
    pixel_sizes = np.diff(edges)[::2][::-1] / scan_grid
    sizes = [f"{size:.4g} {y.length_unit}".rstrip() for size in pixel_sizes]
    if len(scan_grid) == 1:
        return f"Regridded from {scan_grid[0]} pixels of {sizes[0]}."
    return (
        f"Regridded from {scan_grid[0]} x {scan_grid[1]} pixels, each {sizes[0]} high and "
        f"{sizes[1]} wide."
    )
