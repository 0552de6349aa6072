"""One conformal p-value from several statistics, by their ranks among calibration rows."""

import torch
from torch import Tensor


def build_reference(statistics: Tensor) -> Tensor:
    """From [row, statistic], return each statistic sorted, and then the rows' sorted ranks."""
    sorted_statistics = statistics.T.sort().values.contiguous()
    # A row does not count itself, as a new measurement would not.
    ranks = _compute_min_rank(sorted_statistics, statistics).sort().values - 1
    return torch.cat([sorted_statistics, ranks[None]])


def compute_conformal_p_value(references: Tensor, statistics: Tensor, y: Tensor) -> Tensor:
    """`references` are those of complete measurements, and of those with missing values."""
    complete_counts, masked_counts = (
        torch.searchsorted(reference[-1], _compute_min_rank(reference[:-1], statistics), right=True)
        for reference in references
    )
    counts = masked_counts.where(y.isnan().flatten(1).any(dim=1), complete_counts)
    return (counts + 1) / (references.shape[2] + 1)


def _compute_min_rank(sorted_statistics: Tensor, statistics: Tensor) -> Tensor:
    """Count the calibration rows that reach each measurement's most extreme statistic."""
    smaller_counts = torch.searchsorted(sorted_statistics, statistics.T.contiguous())
    return (sorted_statistics.shape[1] - smaller_counts.amax(dim=0)).float()
