"""The three parts of a `ConditionalDenoiser`, and the records that pass between them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from insonify_training.data.batches import Batch
from insonify_training.nn.records import TensorRecord


@dataclass(frozen=True)
class EncoderOutput:
    """What a head builds its initial estimate from."""

    values: Tensor
    """Laid out like a state, with the head's `estimate_channels` on the last axis."""
    linear_estimate: Tensor | None = None
    """Of the centered x, [batch, *spatial, part]. `values` correct it."""
    sharpness: Tensor | float = 1.0
    """Divides the estimate's width."""
    covariates: Tensor | None = None


@dataclass(frozen=True)
class Condition(TensorRecord):
    """The encoding of a measurement. Encoders may add fields for their own backbone."""

    estimate: Any
    """The initial estimate of the posterior, in the head's parameterization."""
    context: Tensor
    """Features for the backbone."""


@dataclass(frozen=True)
class Observation:
    """The initial estimate after its exact update with a noisy state. Heads add their fields."""

    innovation: Tensor
    """Deviation of the state from the initial estimate: of order one, with zero mean."""
    summary: Tensor
    """The updated estimate, scaled to order one."""

    @property
    def features(self) -> Tensor:
        return torch.cat([self.innovation, self.summary], dim=-1)


@dataclass(frozen=True)
class Prediction[O]:
    observation: O
    correction: Tensor
    """The backbone's output, which may be in half precision."""


class Head[E, O](nn.Module, ABC):
    """A family of distributions of x, whose estimates have type `E` and observations type `O`.

    The head knows the exact denoiser for an x that follows the initial estimate, so the backbone
    learns only the residual. Channel counts are sizes of the last axis.
    """

    estimate_channels: int
    observation_channels: int
    correction_channels: int

    @abstractmethod
    def fit(self, x: Tensor) -> None:
        """Fit the normalization to training rows."""

    def fit_residuals(self, residuals: Tensor) -> float | None:
        """Adapt to the errors of the encoder's linear estimate; return any default sigma_max."""
        return None

    @abstractmethod
    def normalize(self, x: Tensor) -> Tensor:
        """Convert x to a state."""

    @abstractmethod
    def denormalize(self, state: Tensor) -> Tensor:
        """Convert a state to x."""

    def compute_target(self, state: Tensor, estimate: E) -> Tensor:
        """Map a state to the variable on which diffusion runs."""
        return state

    def decode_target(self, target: Tensor, estimate: E) -> Tensor:
        """Invert `compute_target` and `normalize`."""
        return self.denormalize(target)

    @abstractmethod
    def build_estimate(self, output: EncoderOutput) -> E:
        """Parameterize the initial estimate."""

    @abstractmethod
    def compute_mean(self, estimate: E) -> Tensor:
        """Return the estimate's mean."""

    def widen(self, estimate: E, factor: float) -> E:
        """Widen the estimate, if more sampling noise alone would not widen the posterior."""
        return estimate

    @abstractmethod
    def compute_estimate_loss(self, estimate: E, target: Tensor) -> Tensor:
        """Return a proper score of the initial estimate."""

    @abstractmethod
    def observe(self, state: Tensor, sigma: Tensor, estimate: E) -> O:
        """Update the estimate with a noisy state. `sigma` broadcasts against the state."""

    @abstractmethod
    def denoise(self, prediction: Prediction[O]) -> Tensor:
        """Return the mean of the noise-free state."""

    def finalize(self, prediction: Prediction[O]) -> Tensor:
        """Return the state after the last step of sampling."""
        return self.denoise(prediction)

    @abstractmethod
    def compute_denoising_loss(self, prediction: Prediction[O], target: Tensor) -> Tensor:
        """Return the loss that trains the backbone."""


class Encoder[H: Head[Any, Any], C: Condition](nn.Module, ABC):
    """Runs once per measurement, and gives the initial estimate and the backbone's context."""

    @abstractmethod
    def fit(self, x: Tensor, y_clean: Tensor, head: H) -> Tensor | None:
        """Fit buffers to training rows; return the errors of any linear estimate of the states."""

    @abstractmethod
    def forward(self, y: Tensor, head: H, covariates: Tensor | None = None) -> C:
        """Encode a batch of measurements."""

    def encode_training_batch(self, batch: Batch, head: H) -> tuple[C, Tensor]:
        """Return the condition and the noise-free states, after any random shift or crop."""
        return self(batch.y, head, batch.covariates), head.normalize(batch.x)

    def encode_augmented(
        self, y: Tensor, count: int, head: H, covariates: Tensor | None = None
    ) -> C:
        """Encode a batch of one measurement under its first `count` test-time augmentations."""
        return self(y, head, covariates)

    def invert_augmentation(self, state: Tensor, condition: C, head: H) -> Tensor:
        """Return the x of a sampled state, in the frame of the original measurement."""
        return head.decode_target(state, condition.estimate)


class Backbone[C: Condition](nn.Module, ABC):
    """Runs for each sample and step, and corrects the head's exact update."""

    @abstractmethod
    def forward(
        self, state: Tensor, sigma: Tensor, condition: C, head: Head[Any, Any]
    ) -> Prediction[Any]:
        """Observe the state through the head, and predict the correction."""

    def predict_state(
        self,
        state: Tensor,
        sigma: Tensor,
        condition: C,
        head: Head[Any, Any],
        readout: Callable[[Prediction[Any]], Tensor],
    ) -> Tensor:
        """Return `readout` of the prediction in sampling, where known regions may be skipped."""
        return readout(self(state, sigma, condition, head))
