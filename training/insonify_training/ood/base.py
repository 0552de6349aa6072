"""The interface of out-of-distribution detectors, which give a posterior's `typicality`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from insonify_sims.problem import Description
from insonify_training.data.batches import DatasetSplit
from insonify_training.ood.conformal import compute_conformal_p_value


class OODScores(NamedTuple):
    p_value: Tensor
    """The fraction of true measurements that are at least as extreme."""
    is_outlier: Tensor
    """Whether the mismatch is large. With many values, even a slight one gives a tiny p-value."""


class OODStatistics(NamedTuple):
    values: Tensor
    """[measurement, statistic]. Larger is more extreme."""
    is_outlier: Tensor


@dataclass(frozen=True)
class OODDetector(ABC):
    """Compares measurements, on the CPU, with the training data. Its tensor fields are stored."""

    block_size: ClassVar[int]
    """Measurements that are scored at a time."""

    description: Description
    references: Tensor
    """[complete or with missing values, statistic, row], from `build_reference`."""
    examples: Tensor
    """A few held-out measurements."""

    @classmethod
    @abstractmethod
    def fit(
        cls, training: DatasetSplit, validation: DatasetSplit, generator: torch.Generator
    ) -> Self:
        """Calibrate on the training rows, and take the examples from the validation rows."""

    @abstractmethod
    def compute_statistics(self, y: Tensor) -> OODStatistics:
        """Test a block of measurements."""

    @abstractmethod
    def explain_outlier(self, y: Tensor) -> str:
        """Name the likely cause for one measurement that is an outlier."""

    @abstractmethod
    def explain_low_score(self, y: Tensor) -> str:
        """Describe one measurement that has a low p-value but is no outlier."""

    def check_samples(self, y: Tensor, samples: Tensor) -> str:
        """Return a warning about one measurement's samples, or an empty string."""
        return ""

    def get_example(self, index: int) -> Tensor:
        return self.examples[index % len(self.examples)]

    @torch.inference_mode()
    def compute_scores(self, y: Tensor) -> OODScores:
        blocks = [self.compute_statistics(block) for block in y.split(self.block_size)]
        values = torch.cat([block.values for block in blocks])
        is_outlier = torch.cat([block.is_outlier for block in blocks])
        return OODScores(compute_conformal_p_value(self.references, values, y), is_outlier)

    def compute_min_p_value(self, y: Tensor) -> Tensor:
        """Return the p-value that each measurement would get beyond every calibration row.

        It grows with the number of statistics, since each has its own most extreme row.
        """
        values = torch.full((len(y), self.references.shape[1] - 1), torch.inf)
        return compute_conformal_p_value(self.references, values, y)
