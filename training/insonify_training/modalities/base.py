"""What training and sampling need to know about one kind of measurement."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from insonify_sims.problem import Description, InputError, ModalityRegistry
from insonify_training.architectures.field_options import FieldOptions, detect_field_options
from insonify_training.architectures.grid import build_grid_network
from insonify_training.architectures.latent import build_latent_network
from insonify_training.architectures.ncsnv2 import NCSNv2
from insonify_training.architectures.scalar import build_scalar_network
from insonify_training.architectures.scalar_mixture import build_scalar_mixture_network
from insonify_training.data.batches import DatasetSplit
from insonify_training.data.masking import mask_randomly
from insonify_training.data.noise import add_noise
from insonify_training.nn.score_network import ScoreNetwork
from insonify_training.ood.base import OODDetector
from insonify_training.ood.pca import PCADetector


class TrainingModality:
    """The defaults implement a plain grid.

    Another package registers a subclass under its modality's name, in the entry point group
    `insonify.training_modalities`.

    Args:
        description: The problem as the model sees it.
    """

    ood_detector_class: ClassVar[type[OODDetector]] = PCADetector
    calibrates_squared_error: ClassVar[bool] = True
    """Whether the posterior is also widened to match its mean squared error on held-out rows."""
    image_recipes: ClassVar[tuple[str, ...]] = ("latent",)
    """The recipes that have heads only for a continuous image and for one of two values."""

    def __init__(self, description: Description) -> None:
        self.description = description

    @property
    def ignores_scale(self) -> bool:
        """Whether its own network and detector accept any scale of y, unlike a user's encoder."""
        return False

    def select_recipe(self) -> str:
        """Return the name of the architecture behind `network=fast`, which the model stores.

        A model of release 0.1.0 stores no name, so a new built-in default needs an entry in
        `RELEASED_RECIPES`.

        Returns:
            A name that `build_network` accepts.
        """
        description = self.description
        noise = description.noise
        if not description.x.grid:
            return "scalar_mixture"
        has_real_white_noise = noise and noise.is_white and not description.y.is_complex
        if description.few_parameters and description.x.is_image and has_real_white_noise:
            return "latent"
        return "grid"

    def adapt_architecture(
        self, architecture: dict[str, Any], training: DatasetSplit, generator: torch.Generator
    ) -> dict[str, Any]:
        """Add to a new run's architecture the options that the training rows of a field call for.

        Args:
            architecture: The record with the result of `select_recipe`.
            training: The training rows.
            generator: The source of their augmentations.

        Returns:
            The record to store. Its recipe is `grid` if the selected one has no head for x.
        """
        is_image_recipe = architecture["recipe"] in self.image_recipes
        if architecture["recipe"] != "grid" and not is_image_recipe:
            return architecture
        if is_image_recipe and len(self.description.x.phases or ()) == 2:
            return architecture
        options = detect_field_options(training, generator)
        if is_image_recipe and not options.background and len(options.phases or ()) <= 2:
            return architecture | FieldOptions(phases=options.phases).to_record()
        return architecture | {"recipe": "grid"} | options.to_record()

    def build_network(self, recipe: str, options: Mapping[str, Any]) -> ScoreNetwork[Any]:
        """Build an untrained network.

        Args:
            recipe: A result of `select_recipe`, or the name of a published network.
            options: The stored architecture, with the network's `width`.

        Returns:
            The network, on the CPU.

        Raises:
            InputError: If the recipe is for another modality.
            ValueError: If the recipe is unknown.
        """
        field_options = FieldOptions.from_record(self.description.x, options)
        match recipe:
            case "scalar_mixture":
                return build_scalar_mixture_network(self.description, options["width"])
            case "scalar":
                return build_scalar_network(self.description, options["width"])
            case "grid":
                return build_grid_network(self.description, options["width"], None, field_options)
            case "latent":
                return build_latent_network(self.description, options["width"], field_options)
            case "ncsnv2":
                return NCSNv2(self.description, options["width"], self.preprocess)
            case "ada-lista":
                raise InputError(
                    f"method=ada-lista is for bubbles, not for {self.description.name}: "
                    "use method=score."
                )
        raise ValueError(f"its network {recipe!r} is unknown")

    def simulate_measurement(self, y_clean: Tensor, generator: torch.Generator) -> Tensor:
        """Add fresh noise to a training batch, and missing values if the model takes any.

        Args:
            y_clean: [batch, *y.shape], as stored.
            generator: The source of all randomness.

        Returns:
            Measurements of the same shape, with NaN where values are missing.
        """
        y = add_noise(y_clean, self.description.noise, generator)
        return mask_randomly(y, self.description, generator) if self.description.missing else y

    def preprocess(self, y: Tensor) -> Tensor:
        """Remove from a batch what carries no information, for NCSNv2 or a user's encoder."""
        return y


REGISTRY = ModalityRegistry[type[TrainingModality]](
    "insonify.training_modalities",
    {
        "grid": f"{__name__}:TrainingModality",
        "sensor_array": f"{__package__}.sensor_array:SensorArrayTraining",
        "wrapped_phase": f"{__package__}.wrapped_phase:WrappedPhaseTraining",
        "bubble_spectrum": f"{__package__}.bubble_spectrum:BubbleSpectrumTraining",
    },
    default="grid",
)


def get_training_modality(description: Description) -> TrainingModality:
    """Return the training part of the description's modality."""
    return REGISTRY.get(description.modality.name)(description)
