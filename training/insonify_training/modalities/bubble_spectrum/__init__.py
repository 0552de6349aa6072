"""Bubble size distributions from attenuation spectra."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from insonify_sims.problem import BubbleCloud
from insonify_training.data.noise import add_noise
from insonify_training.modalities.base import TrainingModality
from insonify_training.modalities.bubble_spectrum.architecture import build_spectrum_network
from insonify_training.modalities.bubble_spectrum.ensemble import AdaListaEnsemble
from insonify_training.modalities.bubble_spectrum.masking import subsample_frequencies
from insonify_training.modalities.bubble_spectrum.ood import SpectrumDetector
from insonify_training.nn.score_network import ScoreNetwork


class BubbleSpectrumTraining(TrainingModality):
    ood_detector_class = SpectrumDetector
    # In a spectrum of few rows, one unobserved peak would outweigh all other errors.
    calibrates_squared_error = False

    @property
    def cloud(self) -> BubbleCloud:
        assert self.description.cloud
        return self.description.cloud

    @property
    def ignores_scale(self) -> bool:
        return True

    def select_recipe(self) -> str:
        return "spectrum"

    def build_network(self, recipe: str, options: Mapping[str, Any]) -> ScoreNetwork[Any]:
        if recipe == "spectrum":
            return build_spectrum_network(self.description, self.cloud, options["width"])
        if recipe == "ada-lista":
            return AdaListaEnsemble(self.description, self.cloud, options)
        return super().build_network(recipe, options)

    def simulate_measurement(self, y_clean: Tensor, generator: torch.Generator) -> Tensor:
        if not self.description.missing:
            return super().simulate_measurement(y_clean, generator)
        is_measured, y_clean = subsample_frequencies(y_clean, self.cloud, generator)
        return add_noise(y_clean, self.description.noise, generator).where(is_measured, torch.nan)
