"""Common mistakes in a measurement, and the search for those that explain an outlier."""

import math
from collections.abc import Callable, Mapping
from itertools import combinations

import torch
from torch import Tensor

from insonify_sims.problem import Description

type Correction = Callable[[Tensor], Tensor]
"""Undoes a mistake in a batch of measurements."""

OFFSET_MISTAKE = "it has a constant offset"
MAX_MISTAKES = 3


def list_value_mistakes(description: Description) -> dict[str, Correction]:
    mistakes: dict[str, Correction] = {"its sign is reversed": torch.neg}
    if description.y.is_complex:
        mistakes["it is conjugated (time must go as exp(-i omega t))"] = torch.conj_physical
    return mistakes


def is_reversal_a_symmetry(description: Description) -> bool:
    """Return whether y with its last axis reversed is another valid measurement."""
    columns = torch.arange(description.table_shape[1]).view(-1, description.y.shape[-1])
    reversed_order = tuple(columns.flip(1).ravel().tolist())
    return any(mirror.y_columns == reversed_order for mirror in description.symmetries)


def round_unit_factor(factor: float) -> float:
    """Round to a power of ten if one is near, as units differ by those."""
    power_of_ten = 10.0 ** round(math.log10(factor))
    if power_of_ten != 1 and 0.5 < factor / power_of_ten < 2:
        return power_of_ten
    return float(f"{factor:.2g}")


def find_explanation(
    y: Tensor, mistakes: Mapping[str, Correction], compute_misfit: Callable[[Tensor], float | None]
) -> str | None:
    """Name the fewest mistakes whose correction turns one measurement into an inlier.

    `compute_misfit` takes a batch of one, and returns None for an outlier.
    """
    candidates = [
        names for count in range(1, MAX_MISTAKES + 1) for names in combinations(mistakes, count)
    ]
    for cost in range(1, MAX_MISTAKES + 1):
        misfits = {}
        for names in candidates:
            # An offset can imitate other mistakes, so it counts as two.
            if len(names) + (OFFSET_MISTAKE in names) != cost:
                continue
            corrected = y[None]
            for name in names:
                corrected = mistakes[name](corrected)
            if (misfit := compute_misfit(corrected)) is not None:
                misfits[" and ".join(names)] = misfit
        if misfits:
            threshold = 1.05 * min(misfits.values())
            return "; or ".join([text for text in misfits if misfits[text] <= threshold][:2])
    return None
