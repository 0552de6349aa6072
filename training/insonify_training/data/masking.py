"""Random missing values, so that one model handles any subset of a measurement."""

import torch
from torch import Tensor

from insonify_sims.problem import Description

COMPLETE_FRACTION = 0.4
"""The fraction of training examples that have no missing values."""
MAX_SORTED_SIDE = 64


def mask_randomly(
    y: Tensor,
    description: Description,
    generator: torch.Generator,
    complete_fraction: float = COMPLETE_FRACTION,
) -> Tensor:
    """Set up to `description.missing` of each measurement to NaN.

    Four patterns are combined: columns of y's table (sensors), rows (frequencies), single values,
    and a rectangle or a scan's border. Usually one of them takes nearly all of an example's budget.
    """
    row_count, column_count = description.table_shape

    def draw_uniform(*shape: int) -> Tensor:
        return draw_per_example(y, shape, generator)

    def draw_interval(length: Tensor, size: int) -> Tensor:
        positions = (torch.arange(size, device=y.device) + 0.5) / size
        # Starts are drawn from a wider range and clamped, so that many intervals touch an end.
        start = (1 - length) * (1.4 * draw_uniform(1, 1) - 0.2)
        start = start.clamp_min(0).minimum(1 - length)
        return (positions >= start) & (positions < start + length)

    severity = ((draw_uniform(1, 1) - complete_fraction) / (1 - complete_fraction)).clamp_min(0)
    pattern_weights = (12 * draw_uniform(4, 1)).softmax(dim=1)
    fractions = 1 - (1 - description.missing * severity) ** pattern_weights
    column_fraction, row_fraction, value_fraction, area = fractions.split(1, dim=1)
    aspect = (2 * draw_uniform(1, 1) - 0.5).clamp(0, 1)
    is_missing = (
        (draw_uniform(1, column_count) < column_fraction)
        | (draw_uniform(row_count, 1) < row_fraction)
        | (draw_uniform(row_count, column_count) < value_fraction)
    )
    region_rows = draw_interval(area ** (1 - aspect), row_count).mT
    region = region_rows & draw_interval(area**aspect, column_count)
    grid = description.y.grid
    if len(grid) == 2 and not (description.modality.is_table or description.few_parameters):
        border = _build_border(grid, area, draw_uniform(4, 1)).repeat(1, row_count // grid[0], 1)
        region = border.where(draw_uniform(1, 1) < 0.6, region)
    is_missing |= region
    # A small table can lose nearly all its values by chance.
    max_count = row_count * column_count * (1 + description.missing) / 2
    is_missing &= is_missing.sum(dim=(1, 2), keepdim=True) <= max_count
    return y.masked_fill(is_missing.view(y.shape), torch.nan)


def draw_per_example(batch: Tensor, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Draw uniform values of this shape for each example."""
    return torch.rand(len(batch), *shape, generator=generator, device=batch.device)


def fill_missing_with_zeros(y: Tensor) -> tuple[Tensor, Tensor]:
    """Return y with zeros in place of NaN, and the mask of its measured values."""
    is_missing = y.isnan()
    return y.masked_fill(is_missing, 0), ~is_missing


def _build_border(grid: tuple[int, ...], fraction: Tensor, uniform: Tensor) -> Tensor:
    """Mark this fraction of an image, outside a superellipse between a diamond and a rectangle."""
    row_offset, column_offset, stretch, squareness = (2 * uniform - 1).split(1, dim=1)
    rows, columns = (torch.linspace(-1, 1, size, device=fraction.device) for size in grid)
    exponent = 4 * 4**squareness
    distance = ((rows[:, None] - 0.4 * row_offset).abs() * 1.5**stretch) ** exponent
    distance = distance + (columns - 0.4 * column_offset).abs() ** exponent
    step = 1 + min(grid) // MAX_SORTED_SIDE
    sorted_distances = distance[:, step // 2 :: step, step // 2 :: step].flatten(1).sort().values
    threshold_index = ((1 - fraction.flatten(1)) * (sorted_distances.shape[1] - 1)).long()
    return distance > sorted_distances.gather(1, threshold_index)[..., None]
