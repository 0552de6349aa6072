"""Wave fields at an array of sensors."""

from collections.abc import Mapping
from typing import Any

from insonify_training.architectures.field_options import FieldOptions
from insonify_training.modalities.base import TrainingModality
from insonify_training.modalities.sensor_array.architecture import build_beamforming_network
from insonify_training.modalities.sensor_array.ood import SensorArrayDetector
from insonify_training.nn.score_network import ScoreNetwork


class SensorArrayTraining(TrainingModality):
    ood_detector_class = SensorArrayDetector
    image_recipes = ("beamforming",)

    def select_recipe(self) -> str:
        return "beamforming" if self.description.x.is_image else super().select_recipe()

    def build_network(self, recipe: str, options: Mapping[str, Any]) -> ScoreNetwork[Any]:
        if recipe == "beamforming":
            field_options = FieldOptions.from_record(self.description.x, options)
            return build_beamforming_network(self.description, options["width"], field_options)
        return super().build_network(recipe, options)
