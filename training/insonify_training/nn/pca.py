"""Principal components of centered rows. They are returned as columns, strongest first."""

import torch
from torch import Tensor

MAX_EXACT_COLUMNS = 3072


def compute_principal_components(rows: Tensor, count: int) -> Tensor:
    """Compute them exactly if the covariance is small, and otherwise approximate them."""
    if rows.shape[1] > MAX_EXACT_COLUMNS:
        return approximate_principal_components(rows, count)
    rows = rows.double()
    return torch.linalg.eigh(rows.T @ rows)[1].flip(1)[:, :count].float()


def approximate_principal_components(rows: Tensor, count: int) -> Tensor:
    """Use a randomized SVD, which draws from PyTorch's global generator."""
    return torch.svd_lowrank(rows, q=count, niter=1)[2]
