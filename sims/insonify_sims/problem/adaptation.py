"""What the first rows of a dataset add to its description: precision, columns, a background."""

from dataclasses import replace

import numpy as np

from insonify_sims.problem.description import MAX_CHANNEL_COUNT, MAX_SIDE_LENGTH, Description
from insonify_sims.problem.modalities.grid import GridModality
from insonify_sims.problem.noise import GaussianNoise
from insonify_sims.problem.quantity import Array, Quantity

MAX_CENTER_TO_SPREAD = 1e4
"""Up to this ratio, float32 resolves a thousandth of the spread."""
MAX_CENTER_TO_NOISE = 1e5
MIN_RELATIVE_SPREAD = 1e-14
"""A smaller spread is the rounding residue of a constant."""
MAGNITUDE_RANGE = (1e-15, 1e15)
"""Beyond it, float32 cannot hold the squares of values and of their errors."""
MIN_LINE_LENGTH = 5
MIN_ROUGH_LINE_LENGTH = 21
"""From this length, uncorrelated values of one scale are a line too."""
MIN_NEIGHBOR_CORRELATION = 0.5
MAX_NEIGHBOR_SCALE_RATIO = 10
BACKGROUND_PIXELS = 2**14
MIN_BACKGROUND_FRACTION = 0.1
MIN_BODY_CONTRAST = 0.05
"""Of three quarters of the bodies' values, relative to their RMS. A smooth tail that rounds to the
background has less."""


def infer_precision(description: Description, x_rows: Array, y_rows: Array) -> Description:
    """Give x and y offsets and scales if float32 would lose their rows, which are in double."""
    if not _is_adaptable(description):
        return description
    x, y = description.x, description.y
    mirrors_first_axis = any(mirror.x_axis == 0 for mirror in description.symmetries)
    if not x.phases and x.background is None:
        x = _fit_offsets(x, x_rows, 1 if mirrors_first_axis else len(x.channels) or 1)
    # The offsets must commute with every operation on y: a mirror, a view or a gain.
    is_fixed = not (description.symmetries or description.views or description.relative)
    group_count = len(y.channels) or 1
    if len(y.shape) == 1:
        group_count = y.shape[0] if is_fixed and y.shape[0] <= MAX_SIDE_LENGTH else 1
    noise = description.noise if isinstance(description.noise, GaussianNoise) else None
    return replace(description, x=x, y=_fit_offsets(y, y_rows, group_count, noise))


def with_double_precision(description: Description) -> Description:
    """Return the description under which rows are read for `infer_precision`."""
    if not _is_adaptable(description):
        return description
    x, y = (
        quantity if quantity.is_complex or quantity.offsets else replace(quantity, offsets=(0.0,))
        for quantity in (description.x, description.y)
    )
    return replace(description, x=x, y=y)


def can_be_table(description: Description) -> bool:
    """Return whether x is a short vector of which nothing says that it is a line."""
    x = description.x
    return (
        _is_adaptable(description)
        and len(x.shape) == 1
        and x.shape[0] <= MAX_CHANNEL_COUNT
        and x.background is None
        and not (x.channels or x.extent or x.phases or x.is_complex or x.total)
        and not description.symmetries
    )


def infer_table(description: Description, x_rows: Array) -> Description:
    """Name the values of x as scalars, if its rows are a table of parameters and not a line."""
    if not can_be_table(description) or not is_table(x_rows.astype(float)):
        return description
    return replace(description, x=_name_columns(description.x))


def adopt_inferred_fields(declared: Description, stored: Description) -> Description:
    """Copy to a problem's description what its dataset or model has inferred from the rows."""
    if (declared.x.shape, declared.y.shape) != (
        stored.x.shape,
        stored.full_shape or stored.y.shape,
    ):
        return declared
    x, y = (
        quantity
        if quantity.offsets
        else replace(quantity, offsets=source.offsets, scales=source.scales)
        for quantity, source in ((declared.x, stored.x), (declared.y, stored.y))
    )
    if can_be_table(declared) and _name_columns(x).channels == stored.x.channels:
        x = _name_columns(x)
    return replace(declared, x=x, y=y)


def has_mixed_scales(rows: Array) -> bool:
    """Return whether neighboring columns of `rows` [row, column] seem to be in different units."""
    magnitudes = np.abs(rows).mean(axis=0)
    log_ratios = np.diff(np.log(magnitudes[magnitudes > 0]))
    return bool((np.abs(log_ratios) > np.log(MAX_NEIGHBOR_SCALE_RATIO)).any())


def find_background(pixels: Array) -> list[float] | None:
    """Return the most frequent of `pixels` [pixel, part], if the others stand out from it."""
    if not len(pixels):
        return None
    subset = pixels[np.random.default_rng(0).permutation(len(pixels))[:BACKGROUND_PIXELS]]
    values, counts = np.unique(subset, axis=0, return_counts=True)
    background = values[counts.argmax()]
    bodies = subset[(subset != background).any(axis=1)].astype(float)
    if counts.max() - 1 < MIN_BACKGROUND_FRACTION * len(subset) or not len(bodies):
        return None
    distances = np.linalg.norm(bodies - background, axis=1)
    has_contrast = np.quantile(distances, 0.25) > MIN_BODY_CONTRAST * np.mean(distances**2) ** 0.5
    return background.tolist() if has_contrast else None


def _is_adaptable(description: Description) -> bool:
    return isinstance(description.modality, GridModality) and description.origin != "built-in"


def _name_columns(x: Quantity) -> Quantity:
    return replace(x, channels=tuple(f"{x.name}{index + 1}" for index in range(x.shape[0])))


def is_table(rows: Array) -> bool:
    """Return whether `rows` [row, column] hold separate parameters, and not a line."""
    length = rows.shape[1]
    if length < MIN_LINE_LENGTH:
        return True
    varying = rows[:, np.ptp(rows, axis=0) > 0]
    if varying.shape[1] < 2:
        return True
    correlations = np.corrcoef(varying, rowvar=False).diagonal(1)
    if np.median(correlations) >= MIN_NEIGHBOR_CORRELATION:
        return False
    return length < MIN_ROUGH_LINE_LENGTH or has_mixed_scales(varying)


def _fit_offsets(
    quantity: Quantity, rows: Array, group_count: int, noise: GaussianNoise | None = None
) -> Quantity:
    """The values form `group_count` groups along the first axis, each with one offset."""
    if quantity.offsets or quantity.is_complex:
        return quantity
    groups = rows.reshape(len(rows), group_count, -1).astype(float)
    centers = np.median(groups, axis=(0, 2))
    spreads = (groups - centers[:, None]).std(axis=(0, 2))
    magnitudes = np.abs(centers)
    is_lost = magnitudes > MAX_CENTER_TO_SPREAD * spreads
    if noise:
        noise_std = noise.std_range[0] * np.prod([min(profile) for profile in noise.profiles])
        is_lost = (magnitudes > MAX_CENTER_TO_NOISE * noise_std) & (magnitudes > 10 * spreads)
    else:
        is_lost &= spreads > MIN_RELATIVE_SPREAD * magnitudes
    offsets = np.where(is_lost, centers, 0)
    sizes = np.abs(groups - offsets[:, None]).max(axis=(0, 2))
    # The tail of a line may be tiny in any unit, so its largest value decides.
    common_scale = _choose_scales(sizes if quantity.channels else sizes.max())
    if not is_lost.any() and (common_scale == 1).all():
        return quantity
    scales = common_scale * _choose_scales(sizes / common_scale)
    # Training adds declared noise in y's own unit.
    is_scaled = (scales != 1).any() and not noise
    return replace(
        quantity,
        offsets=tuple(offsets.tolist()),
        scales=tuple(scales.tolist() if is_scaled else ()),
    )


def _choose_scales(sizes: Array) -> Array:
    """Return 1 for an ordinary size, and else a power of two near it, which rounds nothing."""
    is_extreme = (sizes > 0) & (sizes != np.clip(sizes, *MAGNITUDE_RANGE))
    return np.where(is_extreme, 2.0 ** np.frexp(sizes)[1], 1)
