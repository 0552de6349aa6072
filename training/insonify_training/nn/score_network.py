"""The interface between a network and the trainer and samplers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from insonify_sims.problem import Description
from insonify_training.data.batches import Batch
from insonify_training.nn.records import TensorRecord

type PairSampler = Callable[[int], tuple[Tensor, Tensor]]
"""Draws so many pairs of x and noisy y."""
type NormalSampler = Callable[[Sequence[int]], Tensor]
"""Draws standard normal values of this shape for each sample, as [sample, *shape]."""
type DirectSampler = Callable[[int, torch.Generator], Tensor]
"""Draws so many samples of x for one measurement, without diffusion."""


@dataclass(frozen=True, kw_only=True)
class NetworkTraits:
    """How a network is to be trained and sampled."""

    floats_per_pixel: int
    """Size of the widest activation, which bounds the number of samples in one call."""
    sigma_min: float = 0.01
    """Default of the lowest noise level."""
    sigma_max: float | None = None
    """Default of the highest one. If None, the largest distance between two training states."""
    ode_steps: int | None = None
    """If set, sampling spans all levels of training, and the ODE takes so many steps."""
    weight_decay: float | None = 0.01
    """If None, it is derived from the dataset's size."""
    fit_row_count: int = 10_000
    """Maximum number of rows to which the normalization is fitted."""
    needs_calibration: bool = False
    """Whether it overfits, so that its posterior must be widened on held-out rows."""
    supports_cuda_graph: bool = True
    """Whether a CUDA graph can capture its training step and its denoiser."""
    trains_on_missing: bool = True
    """Whether its training batches have missing values."""
    uniform_count: int = 0
    """Number of uniform random values that it needs with each training example."""
    test_time_augmentations: int = 1
    """Number of equivalent encodings of a measurement, among which its samples are divided."""
    training_state_shape: tuple[int, ...] | None = None
    """Shape of one state in training, if that differs from the shape of a normalized x."""


class ScoreNetwork[C: TensorRecord](nn.Module, ABC):
    """A conditional denoiser. `x` and `y` are in physical units, with a leading batch axis.

    A state is x in the network's scale and layout. A condition, of type `C`, is what the network
    keeps of a measurement.
    """

    def __init__(self, description: Description, traits: NetworkTraits) -> None:
        super().__init__()
        self.description = description
        self.traits = traits

    @property
    def has_direct_sampler(self) -> bool:
        """Whether `create_direct_sampler` applies, as the sampler "importance"."""
        return False

    def create_direct_sampler(
        self, y: Tensor, covariates: Tensor, generator: torch.Generator
    ) -> DirectSampler | None:
        """Prepare to sample a batch of one measurement. Return None if it needs diffusion."""
        return None

    def list_decay_epochs(self) -> list[tuple[nn.Module, float]]:
        """Return parts whose weight decay has a time constant of its own, the innermost last."""
        return []

    @abstractmethod
    def fit_normalization(self, x: Tensor, y_clean: Tensor) -> None:
        """Fit the buffers that scale x and y to training rows."""

    @abstractmethod
    def normalize(self, x: Tensor) -> Tensor:
        """Convert x to a state."""

    def compute_target(self, x: Tensor, condition: C) -> Tensor:
        """Return the noise-free state that diffusion recovers, which may depend on y."""
        return self.normalize(x)

    @abstractmethod
    def encode(self, y: Tensor, covariates: Tensor | None = None) -> C:
        """Do the work that all samples and steps of a measurement share.

        `covariates` is [batch, description.covariates.size]. None stands for zeros.
        """

    def encode_augmented(self, y: Tensor, count: int, covariates: Tensor | None = None) -> C:
        """Encode a batch of one measurement under its first `count` test-time augmentations."""
        return self.encode(y, covariates)

    def draw_latents(self, condition: C, draw_normal: NormalSampler) -> C:
        """Add to a condition, which has a row for each sample, any random choices of its own."""
        return condition

    def widen(self, condition: C, factor: float) -> C:
        """Return the condition of a posterior that is about `factor` times as wide."""
        return condition

    @abstractmethod
    def compute_initial_mean(self, condition: C) -> Tensor:
        """Return the state around which sampling starts."""

    @abstractmethod
    def denoise(self, state: Tensor, sigma: Tensor, condition: C) -> Tensor:
        """Return the mean of the noise-free state. `sigma` has one value, or one per example."""

    @abstractmethod
    def decode_samples(self, state: Tensor, sigma: Tensor, condition: C) -> Tensor:
        """Take the last denoising step, and return samples of x."""

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Return the training loss, averaged over the batch."""

    def fit_to_held_out_rows(
        self, draw_rows: PairSampler, row_count: int, generator: torch.Generator
    ) -> None:
        """Fit any part that needs the trained weights' errors on the `row_count` unseen rows."""
