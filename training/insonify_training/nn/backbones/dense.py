"""The backbone for scalars."""

from typing import Any

import torch
from torch import Tensor, nn

from insonify_training.nn.embeddings import SIGMA_EMBEDDING_SIZE, embed_sigma
from insonify_training.nn.interfaces import Backbone, Condition, Head, Prediction
from insonify_training.nn.layers import ResidualBlock, build_zero_linear


class DenseBackbone(Backbone[Condition]):
    """A residual MLP. The context is [batch, width]."""

    def __init__(self, head: Head[Any, Any], width: int, depth: int = 3) -> None:
        super().__init__()
        self.input = nn.Linear(head.observation_channels + SIGMA_EMBEDDING_SIZE, width)
        self.blocks = nn.Sequential(*(ResidualBlock(width) for _ in range(depth)))
        self.output = build_zero_linear(width, head.correction_channels)

    def forward(
        self, state: Tensor, sigma: Tensor, condition: Condition, head: Head[Any, Any]
    ) -> Prediction[Any]:
        observation = head.observe(state, sigma, condition.estimate)
        embedding = embed_sigma(sigma).expand(len(state), -1)
        hidden = condition.context + self.input(torch.cat([observation.features, embedding], dim=1))
        return Prediction(observation, self.output(self.blocks(hidden)))
