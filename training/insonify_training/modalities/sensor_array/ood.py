"""The general detector, with the mistakes that a table of frequencies by sensors can have."""

import torch
from torch import Tensor

from insonify_training.ood.diagnosis import Correction, is_reversal_a_symmetry
from insonify_training.ood.pca import PCADetector


class SensorArrayDetector(PCADetector):
    zeroed_part = "a sensor or a frequency"

    def list_orientation_mistakes(self) -> dict[str, Correction]:
        quantity = self.description.y
        mistakes: dict[str, Correction] = {}
        if self.description.table_shape[0] > 1:
            mistakes["its frequencies are in reverse order"] = lambda y: y.flip(1)
        if len(quantity.channels) > 1 and quantity.grid:
            mistakes["its channels are in reverse order"] = lambda y: y.flip(1)
        if not is_reversal_a_symmetry(self.description):
            mistakes["its sensors are in reverse order"] = lambda y: y.flip(-1)
        if len(quantity.shape) == 3:
            mistakes["its sides go round the other way"] = lambda y: y.flip(2).roll(1, 2)
        if len(quantity.grid) == 2 and quantity.grid[0] == quantity.grid[1]:
            mistakes["its rows and columns are swapped"] = lambda y: y.mT
        return mistakes

    def has_zeroed_part(self, y: Tensor) -> Tensor:
        """With noise, no working sensor or frequency is exactly zero."""
        is_zero = (y == 0).reshape(len(y), *self.description.table_shape)
        return torch.cat([is_zero.all(dim=1), is_zero.all(dim=2)], dim=1).any(dim=1)
