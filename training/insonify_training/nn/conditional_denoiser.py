"""The network behind `network=fast`, for every problem."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from insonify_sims.problem import Description
from insonify_training.data.batches import Batch
from insonify_training.data.noise import broadcast_per_example
from insonify_training.nn.constants import ConstantValues
from insonify_training.nn.interfaces import Backbone, Condition, Encoder, Head
from insonify_training.nn.score_network import NetworkTraits, ScoreNetwork


class ConditionalDenoiser(ScoreNetwork[Condition]):
    """A residual denoiser around an initial estimate of the posterior.

    The encoder gives the estimate, the head updates it exactly with the noisy state, and the
    backbone corrects the result. The estimate has a loss of its own.
    """

    def __init__(
        self,
        description: Description,
        encoder: Encoder[Any, Any],
        backbone: Backbone[Any],
        head: Head[Any, Any],
        traits: NetworkTraits,
        constants: ConstantValues | None = None,
    ) -> None:
        super().__init__(description, traits)
        self.encoder = encoder
        self.backbone = backbone
        self.head = head
        self.constants = constants

    def fit_normalization(self, x: Tensor, y_clean: Tensor) -> None:
        if self.constants:
            self.constants.fit(x)
        self.head.fit(x)
        residuals = self.encoder.fit(x, y_clean, self.head)
        if residuals is not None and (sigma_max := self.head.fit_residuals(residuals)):
            self.traits = replace(self.traits, sigma_max=sigma_max)

    def normalize(self, x: Tensor) -> Tensor:
        return self.head.normalize(x)

    def compute_target(self, x: Tensor, condition: Condition) -> Tensor:
        return self.head.compute_target(self.normalize(x), condition.estimate)

    def encode(self, y: Tensor, covariates: Tensor | None = None) -> Condition:
        return self.encoder(y, self.head, covariates)

    def encode_augmented(
        self, y: Tensor, count: int, covariates: Tensor | None = None
    ) -> Condition:
        return self.encoder.encode_augmented(y, count, self.head, covariates)

    def widen(self, condition: Condition, factor: float) -> Condition:
        return replace(condition, estimate=self.head.widen(condition.estimate, factor))

    def compute_initial_mean(self, condition: Condition) -> Tensor:
        return self.head.compute_mean(condition.estimate)

    def denoise(self, state: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        sigma = broadcast_per_example(sigma, state)
        return self.backbone.predict_state(state, sigma, condition, self.head, self.head.denoise)

    def decode_samples(self, state: Tensor, sigma: Tensor, condition: Condition) -> Tensor:
        sigma = broadcast_per_example(sigma, state)
        state = self.backbone.predict_state(state, sigma, condition, self.head, self.head.finalize)
        x = self.encoder.invert_augmentation(state, condition, self.head)
        return self.constants(x) if self.constants else x

    def forward(self, batch: Batch) -> Tensor:
        return self.compute_loss(batch, *self.encoder.encode_training_batch(batch, self.head))

    def compute_loss(self, batch: Batch, condition: Condition, state: Tensor) -> Tensor:
        target = self.head.compute_target(state, condition.estimate)
        sigma = broadcast_per_example(batch.sigma, target)
        prediction = self.backbone(target + sigma * batch.noise, sigma, condition, self.head)
        denoising_loss = self.head.compute_denoising_loss(prediction, target)
        return self.head.compute_estimate_loss(condition.estimate, target) + denoising_loss
