"""The exponential moving average of a network, which is what a model keeps."""

import copy

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from insonify_training.nn.features.custom import list_custom_modules


def copy_frozen[N: nn.Module](source: N) -> N:
    """Return a copy in evaluation mode that takes no gradients."""
    network = copy.deepcopy(source).requires_grad_(False).eval()
    for module in network.modules():
        # A copy's weights are not contiguous, of which cuDNN would warn in every call.
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    return network


class ExponentialMovingAverage[N: nn.Module]:
    """`network` is a frozen copy of the source, in evaluation mode."""

    def __init__(self, source: N) -> None:
        self.network = copy_frozen(source)
        self._source_parameters: list[Tensor] = []
        self._averages: list[Tensor] = []
        for parameter, average in zip(source.parameters(), self.network.parameters(), strict=True):
            if parameter.requires_grad:
                self._source_parameters.append(parameter)
                self._averages.append(average)
        self._custom_modules = list(
            zip(list_custom_modules(source), list_custom_modules(self.network), strict=True)
        )

    @torch.no_grad()
    def update(self, decay: float) -> None:
        get_ema_multi_avg_fn(decay)(self._averages, self._source_parameters, None)
        # Only a user's module has buffers that change in training, such as BatchNorm's statistics.
        for source_module, module in self._custom_modules:
            for buffer, average in zip(source_module.buffers(), module.buffers(), strict=True):
                if buffer.is_floating_point():
                    # An unchanged infinity, as in an attention mask, would interpolate to NaN.
                    average.copy_(average.lerp(buffer, 1 - decay).where(average != buffer, buffer))
                else:
                    average.copy_(buffer)
