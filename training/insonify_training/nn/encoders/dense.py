"""The encoder for scalars."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from insonify_training.nn.features.base import FeatureExtractor
from insonify_training.nn.heads.full_gaussian import FullGaussianHead
from insonify_training.nn.heads.scalar_mixture import ScalarMixtureHead
from insonify_training.nn.interfaces import Condition, Encoder, EncoderOutput
from insonify_training.nn.layers import ResidualBlock, build_zero_linear, normalize_rms

type ScalarHead = FullGaussianHead | ScalarMixtureHead


class DenseEncoder(Encoder[ScalarHead, Condition]):
    """A residual MLP on the extractor's vector and linear estimate."""

    def __init__(
        self,
        extractor: FeatureExtractor,
        head: ScalarHead,
        width: int,
        depth: int = 4,
        block: Callable[[int], nn.Module] = ResidualBlock,
    ) -> None:
        super().__init__()
        self.extractor = extractor
        self.layers = nn.Sequential(
            nn.Linear(extractor.vector_size + head.scalar_count, width),
            *(block(width) for _ in range(depth)),
        )
        self.output = build_zero_linear(width, head.estimate_channels)
        self.context = nn.Linear(width, width)

    def fit(self, x: Tensor, y_clean: Tensor, head: ScalarHead) -> Tensor:
        return self.extractor.fit(head.normalize(x)[:, None, None], y_clean)

    def forward(self, y: Tensor, head: ScalarHead, covariates: Tensor | None = None) -> Condition:
        features = self.extractor(y, covariates)
        linear_estimate = features.linear_estimate.flatten(1)
        hidden = self.layers(torch.cat([features.vector, linear_estimate], dim=1))
        estimate = head.build_estimate(EncoderOutput(self.output(hidden), linear_estimate))
        return Condition(estimate, self.context(normalize_rms(hidden)))
