"""The `architecture` record of model.json, and the network that it stands for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from insonify_sims.problem import Covariates, Description, EncoderError, require
from insonify_training.architectures.field_options import FieldOptions
from insonify_training.architectures.grid import build_grid_network
from insonify_training.architectures.scalar import build_scalar_network
from insonify_training.architectures.scalar_mixture import build_scalar_mixture_network
from insonify_training.modalities.base import get_training_modality
from insonify_training.nn.features.custom import CustomEncoder, CustomFeatureExtractor
from insonify_training.nn.score_network import ScoreNetwork
from insonify_training.seeding import seed_global_rng

CUSTOM_ENCODER_RECIPES = {
    "scalar": build_scalar_network,
    "scalar_mixture": build_scalar_mixture_network,
}
RELEASED_RECIPES = {"scalar_mixture": "scalar"}
"""Release 0.1.0 stored no recipe. For each newer default, the one that this release selected."""


def resolve_architecture(
    description: Description, requested: Mapping[str, Any], encoder: CustomEncoder | None = None
) -> dict[str, Any]:
    """Add to the settings' record the `recipe` that builds it, and any user's `encoder`."""
    network = requested["network"]
    modality = get_training_modality(description)
    if encoder:
        require(
            network == "fast", f"An encoder needs network=fast and method=score, got {network}."
        )
        require(
            not modality.ignores_scale,
            f"A model of {description.name} must accept y at any scale, which the encoder "
            f"{encoder.name} would not learn from the training rows: omit --encoder.",
        )
        return {
            **requested,
            "recipe": "grid" if description.x.grid else "scalar_mixture",
            "encoder": encoder.to_record(),
        }
    recipe = modality.select_recipe() if network == "fast" else network
    return {**requested, "recipe": recipe}


def resolve_released_architecture(
    description: Description, stored: Mapping[str, Any], encoder: CustomEncoder | None = None
) -> dict[str, Any]:
    """Add the `recipe` that a model or checkpoint of release 0.1.0 leaves out."""
    architecture = resolve_architecture(description, stored, encoder)
    recipe = architecture["recipe"]
    return architecture | {"recipe": RELEASED_RECIPES.get(recipe, recipe)}


def build_network(
    description: Description,
    architecture: Mapping[str, Any],
    seed: int = 0,
    encoder: CustomEncoder | None = None,
) -> ScoreNetwork[Any]:
    """Build the network of an `architecture` record, with seeded initial weights."""
    if "recipe" not in architecture:
        architecture = resolve_released_architecture(description, architecture, encoder)
    recipe = architecture["recipe"]
    modality = get_training_modality(description)
    with seed_global_rng(seed):
        if encoder is None:
            return modality.build_network(recipe, architecture)
        options = FieldOptions.from_record(description.x, architecture)
        part_count = options.count_state_channels(description.x)
        extractor = CustomFeatureExtractor(description, encoder, modality.preprocess, part_count)
        if recipe == "grid":
            return build_grid_network(description, architecture["width"], extractor, options)
        return CUSTOM_ENCODER_RECIPES[recipe](description, architecture["width"], extractor)


def drop_unused_covariates(
    description: Description, architecture: Mapping[str, Any]
) -> Description:
    """Remove the covariates if the recipe has no weights for them, and so would ignore them."""
    if not description.covariates.size or "encoder" in architecture:
        return description
    plain = replace(description, covariates=Covariates())
    weight_counts = {
        sum(weights.numel() for weights in build_network(variant, architecture).parameters())
        for variant in (description, plain)
    }
    return description if len(weight_counts) > 1 else plain


def validate_architecture(
    description: Description, requested: Mapping[str, Any], encoder: CustomEncoder | None
) -> None:
    """Raise `InputError` if the network of a new run cannot be built."""
    architecture = resolve_architecture(description, requested, encoder)
    build_network(description, architecture, encoder=encoder)


def verify_encoder(record: Mapping[str, str], encoder: CustomEncoder | None) -> CustomEncoder:
    """Return `encoder` if it is the one that a stored model was trained with."""
    if encoder is None:
        raise EncoderError(
            f"The model was trained with the encoder {record['name']}, and holds none of its code: "
            "name the file with --encoder FILE.py:NAME (encoder= in Python)."
        )
    if not encoder.matches(record):
        raise EncoderError(
            f"The code of the encoder {encoder.name} differs from that of {record['name']} when "
            "the model was trained: pass that version with --encoder, or train again."
        )
    return encoder
