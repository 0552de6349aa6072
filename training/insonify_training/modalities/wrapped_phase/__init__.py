"""Wrapped phase images."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from insonify_training.data.masking import mask_randomly
from insonify_training.data.noise import add_noise
from insonify_training.modalities.base import TrainingModality
from insonify_training.modalities.wrapped_phase.architecture import build_phase_network
from insonify_training.modalities.wrapped_phase.gradients import remove_phase_offset
from insonify_training.modalities.wrapped_phase.ood import PhaseDetector
from insonify_training.nn.score_network import ScoreNetwork


class WrappedPhaseTraining(TrainingModality):
    ood_detector_class = PhaseDetector

    @property
    def ignores_scale(self) -> bool:
        return self.description.relative

    def select_recipe(self) -> str:
        return "phase"

    def build_network(self, recipe: str, options: Mapping[str, Any]) -> ScoreNetwork[Any]:
        if recipe == "phase":
            return build_phase_network(self.description, options["width"])
        return super().build_network(recipe, options)

    def simulate_measurement(self, y_clean: Tensor, generator: torch.Generator) -> Tensor:
        y = add_noise(y_clean, self.description.noise, generator)
        if not self.description.missing:
            return y
        # The features interpolate missing values, so masking a quarter of the batch suffices.
        selected, complete = y.tensor_split([math.ceil(len(y) / 4)])
        masked = mask_randomly(selected, self.description, generator, complete_fraction=0)
        return torch.cat([masked, complete])

    def preprocess(self, y: Tensor) -> Tensor:
        return remove_phase_offset(y, normalize_sign=self.description.relative)
