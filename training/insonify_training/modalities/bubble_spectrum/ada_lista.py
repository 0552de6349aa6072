"""An ensemble of Ada-LISTA networks (Ko et al., Eqs. 4 and 5), whose members run as one batch:

    x <- relu(x - lambda_k A^T W2^T W2 A x + lambda_k A^T W1^T y - theta_k)

A has columns of unit norm. With A = U S V^T, the weights are stored as U^T W U, on the first `rank`
singular vectors. With all of them, this is the paper's network.
"""

import torch
from torch import Tensor, nn

from insonify_sims.problem import BubbleCloud
from insonify_training.nn.precision import use_mixed_precision

INPUT_RMS = 5.0
"""Spectra are scaled to this RMS, about that of a void fraction of 1e-4 in dB/m."""
INITIAL_STD = 0.01
THRESHOLD_SCALE = 0.1
"""The unit of theta."""


class AdaLista(nn.Module):
    column_norms: Tensor
    left_vectors: Tensor
    """U."""
    reduced_matrix: Tensor
    """S V^T."""

    def __init__(self, cloud: BubbleCloud, member_count: int, layer_count: int, rank: int) -> None:
        super().__init__()
        self.cloud = cloud
        full_rank = min(len(cloud.frequencies), cloud.radius_count)
        rank = min(rank or full_rank, full_rank)
        self.register_buffer("column_norms", torch.ones(cloud.radius_count))
        self.register_buffer("left_vectors", torch.zeros(len(cloud.frequencies), rank))
        self.register_buffer("reduced_matrix", torch.zeros(rank, cloud.radius_count))
        perturbation = INITIAL_STD * torch.randn(2, member_count, rank, rank)
        self.weights = nn.Parameter(torch.eye(rank) + perturbation)
        self.log_steps = nn.Parameter(0.1 * torch.randn(layer_count, member_count, 1, 1))
        self.thresholds = nn.Parameter(0.01 * torch.rand(layer_count, member_count, 1, 1))

    def decompose_matrix(self) -> None:
        """The factors are stored with the weights, as their signs differ between libraries."""
        matrix = torch.tensor(self.cloud.matrix)
        norms = matrix.norm(dim=0)
        self.column_norms.copy_(norms)
        left, singular_values, right = torch.linalg.svd(matrix / norms, full_matrices=False)
        rank = len(self.reduced_matrix)
        self.left_vectors.copy_(left[:, :rank])
        self.reduced_matrix.copy_((singular_values[:, None] * right)[:rank])

    def forward(self, y: Tensor) -> Tensor:
        """Return [member, example, radius] times the column norms, for y of RMS `INPUT_RMS`."""
        matrix = self.reduced_matrix
        w1, w2 = self.weights
        steps = self.log_steps.exp() / matrix[0].square().sum()
        data = y @ self.left_vectors @ w1
        gram = w2.mT @ w2
        # An extra row applies the threshold, which saves a pass over x.
        extended_matrix = torch.cat([matrix, -THRESHOLD_SCALE * torch.ones_like(matrix[:1])])
        x = None
        for step, threshold in zip(steps, self.thresholds, strict=True):
            gradient = step * (data if x is None else data - x @ matrix.T @ gram)
            update = torch.cat([gradient, threshold.expand(-1, len(y), 1)], dim=-1).flatten(0, 1)
            if x is None:
                updated = update @ extended_matrix
            else:
                updated = x.flatten(0, 1).addmm(update, extended_matrix)
            x = updated.relu_().view(*gradient.shape[:2], -1)
        assert x is not None
        return x

    def compute_losses(self, y: Tensor, x: Tensor, supervision: float, use_noisy_y: bool) -> Tensor:
        """Return Eq. 5 by member and example. Its physics term has the noisy or the clean y."""
        matrix = self.reduced_matrix
        with use_mixed_precision(y.device, on_cpu=True):
            errors = self(y) - x
            residuals = (errors @ matrix.T).float()
        orthogonal_power = y.new_full((), 1e-6)
        if use_noisy_y:
            projected = y @ self.left_vectors
            residuals = residuals + (x @ matrix.T - projected)
            orthogonal_power = (y - projected @ self.left_vectors.T).square().sum(dim=1)
        physics = (residuals.square().sum(dim=2) + orthogonal_power).sqrt()
        return supervision * torch.linalg.vector_norm(errors, dim=2).square() + physics
