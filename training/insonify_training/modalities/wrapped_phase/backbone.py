"""A U-Net backbone that, in sampling, skips the patches that are certainly background."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from insonify_training.modalities.wrapped_phase.encoder import PhaseCondition
from insonify_training.nn.backbones.unet import UNetBackbone
from insonify_training.nn.interfaces import Condition, Head, Prediction


class RegionBackbone(UNetBackbone):
    def predict_state(
        self,
        state: Tensor,
        sigma: Tensor,
        condition: Condition,
        head: Head[Any, Any],
        readout: Callable[[Prediction[Any]], Tensor],
    ) -> Tensor:
        assert isinstance(condition, PhaseCondition)
        sigma = sigma.expand(len(state), -1, -1, -1)
        result = torch.zeros_like(state)
        start = 0
        # Consecutive examples with the same box share a call.
        for (top, bottom, left, right), group in groupby(condition.boxes.tolist()):
            examples = slice(start, start + len(list(group)))
            start = examples.stop
            box = (slice(top, bottom), slice(left, right))
            region = (examples, *box)
            cropped = Condition(condition.estimate[examples, :, *box], condition.context[region])
            result[region] = readout(self(state[region], sigma[examples], cropped, head))
        return result
