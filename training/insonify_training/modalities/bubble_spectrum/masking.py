"""Random subsets of a spectrum's frequencies, as measured tables have them."""

from functools import lru_cache

import torch
from torch import Tensor

from insonify_sims.problem import BubbleCloud
from insonify_training.data.masking import COMPLETE_FRACTION, draw_per_example

MIN_FREQUENCIES = 2


def subsample_frequencies(
    spectra: Tensor,
    cloud: BubbleCloud,
    generator: torch.Generator,
    complete_fraction: float = COMPLETE_FRACTION,
) -> tuple[Tensor, Tensor]:
    """Return the mask of measured frequencies, and the spectra as a table would give them.

    A table covers all or part of the band, possibly with a hole, in few or many rows, spaced
    linearly, logarithmically or at random. Its frequencies are rounded by up to half a step.
    """
    frequency_count = spectra.shape[1]
    positions, steps = _compute_log_positions(cloud, spectra.device)
    (
        completeness,
        count_exponent,
        spacing,
        regularity,
        phase,
        truncation,
        length,
        start,
        hole_size,
        hole_center,
        rounding,
    ) = draw_per_example(spectra, (11,), generator).split(1, dim=1)
    length = length.sqrt().where(truncation < 0.5, 1)
    start = (1.4 * start - 0.2).clamp(0, 1) * (1 - length)
    is_in_band = (positions >= start) & (positions <= start + length)
    is_in_band &= (positions - hole_center).abs() >= 1.5 * (hole_size - 0.85)
    density = is_in_band * steps ** (2 * spacing - 0.5).clamp(0, 1)
    row_count = MIN_FREQUENCIES * frequency_count**count_exponent
    density *= row_count / density.sum(dim=1, keepdim=True).clamp_min(1e-30)

    random_mask = draw_per_example(spectra, (frequency_count,), generator) < density
    row_numbers = (density.cumsum(dim=1) + phase).floor()
    regular_mask = row_numbers.diff(prepend=torch.zeros_like(phase)) > 0
    is_measured = regular_mask.where(regularity < 0.7, random_mask)
    is_complete = (completeness < complete_fraction) | ~is_measured.any(dim=1, keepdim=True)
    shifts = draw_per_example(spectra, (frequency_count,), generator) - 0.5
    shifts = shifts * ((rounding < 0.5) & ~is_complete)
    return is_measured | is_complete, spectra + shifts * torch.gradient(spectra, dim=1)[0]


@lru_cache(maxsize=4)
def _compute_log_positions(cloud: BubbleCloud, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the frequencies on a logarithmic scale from 0 to 1, and their steps on that scale."""
    logarithms = torch.tensor(cloud.frequencies, device=device).log()
    positions = (logarithms - logarithms[0]) / (logarithms[-1] - logarithms[0])
    return positions, torch.gradient(positions)[0]
