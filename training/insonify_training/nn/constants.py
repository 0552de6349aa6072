"""The values of x that are equal in all training rows."""

import torch
from torch import Tensor, nn

from insonify_sims.problem import Quantity
from insonify_training.nn.patching import FieldLayout


class ConstantValues(nn.Module):
    """Restores them exactly in samples."""

    is_constant: Tensor
    values: Tensor

    def __init__(self, x: Quantity) -> None:
        super().__init__()
        self.layout = FieldLayout(x)
        self.register_buffer("is_constant", torch.zeros(self.layout.shape, dtype=torch.bool))
        self.register_buffer("values", torch.zeros(self.layout.shape))

    def fit(self, x: Tensor) -> None:
        field = self.layout.pack(x)
        self.is_constant.copy_(find_constants(field))
        self.values.copy_(field[0])

    def forward(self, x: Tensor) -> Tensor:
        return self.layout.unpack(self.values.where(self.is_constant, self.layout.pack(x)))


def find_constants(rows: Tensor) -> Tensor:
    """Return a mask, of one row's shape, of the values that are equal in all `rows`."""
    return (rows == rows[0]).all(dim=0)
