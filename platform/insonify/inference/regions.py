"""`measure`: the mean, contrast and area of a region, from the samples of a posterior."""

from __future__ import annotations  # Otherwise inspect.signature fails on the lazy imports.

import math
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from insonify.core.config import require_known
from insonify.core.paths import PathLike
from insonify.inference.posterior import Posterior
from insonify.io.measurement_sources import Measurement, load_source
from insonify.modalities.option_values import parse_number, split_numbers
from insonify_sims.io.api import ArraySpec
from insonify_sims.problem import Array, Quantity, require


class Interval(NamedTuple):
    """A posterior median and a central interval. For a batch, each is a list."""

    median: Any
    low: Any
    high: Any


@dataclass(frozen=True)
class RegionSummary:
    """The result of `measure`. A statistic that does not apply is None."""

    mean: Interval
    """Of x over the region, in `unit`."""
    difference: Interval | None
    """That mean minus the mean of the rest of the field."""
    contrast: Interval | None
    """Their ratio, if both are positive. Where x is or was a logarithm, that of geometric means."""
    area: Interval | None
    """Of the part of the region that is beyond `threshold`, in `area_unit`. A length for a line."""
    threshold: Any
    """In `unit`."""
    below: Any
    """Whether "beyond" means below `threshold`, and not above."""
    probability: Any
    """That the region's mean is beyond `threshold`."""
    level: float
    """The probability that each interval holds."""
    unit: str
    area_unit: str

    def to_json(self) -> dict[str, Any]:
        """Return the fields by name, with each interval as its `median`, `low` and `high`."""
        return {
            name: value._asdict() if isinstance(value, Interval) else value
            for name, value in asdict(self).items()
        }


def measure(
    posterior: Posterior | PathLike,
    *,
    disc: ArrayLike | None = None,
    box: ArrayLike | None = None,
    mask: Measurement | None = None,
    channel: str | None = None,
    threshold: float | str | None = None,
    below: bool = False,
    level: float = 0.9,
) -> RegionSummary:
    """Compute a region's mean, contrast and area, with intervals, from every sample.

    Coordinates are those of x's extent, as on the posterior's figure, or else pixels from the
    bottom left corner. With no `disc`, `box` or `mask`, the region is the whole field.

    Args:
        posterior: A posterior, or the .npz, .mat or .h5 file that it was saved to.
        disc: The region's center and radius, (x, y, radius), in an image.
        box: Its edges: (left, right, bottom, top) in an image, or (start, end) on a line.
        mask: An array or a file on x's grid that is nonzero in the region.
        channel: The name of the channel or scalar, if x has several.
        threshold: A value of x. By default it is midway between the rest of the field and the
            region's extreme in the posterior mean, and that extreme decides `below`.
        below: Whether `area` and `probability` count values below `threshold`.
        level: The probability that each interval holds.

    Returns:
        The statistics of the region.

    Raises:
        InputError: If an argument is invalid, the region is empty, or x is complex.
    """
    if not isinstance(posterior, Posterior):
        posterior = Posterior.load(posterior)
    x = posterior.description.x
    require(0 < level < 1, f"level must be a probability in (0, 1), such as 0.9; got {level}.")
    require(threshold is not None or not below, "below needs a threshold.")
    values, unit = _select_channel(posterior.samples, x, channel)
    is_inside = _build_region(x, disc, box, mask).ravel()
    inside, outside = values[..., is_inside], values[..., ~is_inside]

    def summarize(statistic: Array) -> Interval:
        quantiles = np.quantile(statistic, [0.5, (1 - level) / 2, (1 + level) / 2], axis=-1)
        return Interval(*quantiles.tolist())

    means = inside.mean(axis=-1, dtype=float)
    limit = None if threshold is None else np.array(parse_number("threshold", threshold))
    is_below = np.array(below)
    difference = ratios = area = probability = None
    if outside.size:
        difference = summarize(means - outside.mean(axis=-1, dtype=float))
        ratios = _compute_contrast(inside, outside, x)
        if limit is None:
            limit, is_below = _find_half_maximum(inside, outside, x)
    if limit is not None:
        sign = np.where(is_below, -1, 1)[..., None]
        probability = (sign * (means - limit[..., None]) > 0).mean(axis=-1).tolist()
        if x.grid:
            counts = (sign[..., None] * (inside - limit[..., None, None]) > 0).sum(axis=-1)
            extent_area = np.diff(x.extent)[::2].prod() if x.extent else is_inside.size
            area = summarize(counts * extent_area / is_inside.size)
    length_unit = x.length_unit + "^2" * (len(x.grid) == 2 and bool(x.length_unit))
    return RegionSummary(
        mean=summarize(means),
        difference=difference,
        contrast=None if ratios is None else summarize(ratios),
        area=area,
        threshold=None if limit is None else limit.tolist(),
        below=is_below.tolist(),
        probability=probability,
        level=level,
        unit=unit,
        area_unit=length_unit if x.extent else "pixels",
    )


def _select_channel(samples: Array, x: Quantity, channel: str | None) -> tuple[Array, str]:
    """Return [..., sample, pixel] and its unit."""
    require(not x.is_complex, f"measure needs a real x, and {x.name} is complex.")
    index = 0
    if channel is None:
        require(len(x.channels) < 2, f"channel must name one of {', '.join(x.channels)}.")
    else:
        require_known(channel, x.channels, "channel")
        index = x.channels.index(channel)
    values = samples.reshape(*samples.shape[: -len(x.shape)], -1, math.prod(x.grid))
    return values[..., index, :], x.units[index]


def _build_region(
    x: Quantity, disc: ArrayLike | None, box: ArrayLike | None, mask: Measurement | None
) -> Array:
    """Return whether each pixel's center is in the region."""
    region_count = sum(region is not None for region in (disc, box, mask))
    if not region_count:
        return np.ones(x.grid, bool)
    require(region_count == 1, "Give one of disc, box and mask.")
    require(x.grid, f"x holds scalars ({x}), which have no region: give only channel.")
    centers = np.moveaxis(x.pixel_centres(), 0, -1)
    if mask is not None:
        values = load_source(mask, ArraySpec(Quantity("mask", "", x.grid), "mask")).values
        require(
            values.shape == x.grid and values.dtype.kind in "biuf",
            f"mask must be numbers on x's grid {x.grid}, got {values.shape} of {values.dtype}.",
        )
        is_inside = np.nan_to_num(values) != 0
    elif box is not None:
        edges = np.sort(_parse_numbers("box", box, 2 * len(x.grid)).reshape(-1, 2))
        is_inside = ((edges[:, 0] <= centers) & (centers <= edges[:, 1])).all(axis=-1)
    else:
        require(len(x.grid) == 2, f"disc needs an image, and x is {x}: give box=START,END.")
        *center, radius = _parse_numbers("disc", disc, 3)
        is_inside = np.linalg.norm(centers - center, axis=-1) <= radius
    span = f" Its extent is {x.extent} {x.length_unit}".rstrip() + "." if x.extent else ""
    require(is_inside.any(), f"The region holds the center of no pixel of x.{span}")
    return is_inside


def _parse_numbers(name: str, value: object, count: int) -> Array:
    return np.array([parse_number(name, item) for item in split_numbers(name, value, (count,))])


def _is_geometric(x: Quantity, *arrays: Array) -> bool:
    return x.log_scale and all((values > 0).all() for values in arrays)


def _compute_contrast(inside: Array, outside: Array, x: Quantity) -> Array | None:
    is_logarithm = bool(x.log_of)
    if _is_geometric(x, inside, outside):
        inside, outside, is_logarithm = np.log10(inside), np.log10(outside), True
    first, second = (values.mean(axis=-1, dtype=float) for values in (inside, outside))
    if is_logarithm:
        return 10 ** (first - second)
    return first / second if (first > 0).all() and (second > 0).all() else None


def _find_half_maximum(inside: Array, outside: Array, x: Quantity) -> tuple[Array, Array]:
    """Return the threshold for each measurement, and whether the region's extreme is below it."""
    is_geometric = _is_geometric(x, inside, outside)
    inside, outside = (
        (np.log(values) if is_geometric else values).mean(axis=-2, dtype=float)
        for values in (inside, outside)
    )
    background = np.median(outside, axis=-1)
    rise, fall = inside.max(axis=-1) - background, background - inside.min(axis=-1)
    threshold = background + np.where(fall > rise, -fall, rise) / 2
    return np.asarray(np.exp(threshold) if is_geometric else threshold), np.asarray(fall > rise)
