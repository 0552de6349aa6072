"""Loading a user's encoder, for training and for the models that were trained with it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import nn

from insonify.core.paths import PathLike
from insonify.simulation.user_code import (
    CodeBundle,
    create_bundle,
    enter_script_directory,
    import_object,
    parse_reference,
)
from insonify_sims.problem import Description, InputError, require, translate_user_errors
from insonify_training.nn.features.custom import CustomEncoder

type EncoderLike = PathLike | Callable[[Description], nn.Module]
"""`FILE.py:NAME`, or the class or function itself."""


@dataclass(frozen=True)
class BundledFactory:
    """A proxy for the class or function in a user's file, which is pickled as that file."""

    bundle: CodeBundle

    def __call__(self, description: Description) -> nn.Module:
        user_object = self.bundle.load()
        label = f"{self.bundle.object_name}(description)"
        with (
            enter_script_directory(user_object.directory),
            translate_user_errors(label, InputError),
        ):
            return user_object.value(description)


def load_encoder(encoder: EncoderLike | None) -> CustomEncoder | None:
    """Import an encoder that the user has named."""
    if encoder is None:
        return None
    if not isinstance(encoder, str | os.PathLike):
        require(
            callable(encoder) and not isinstance(encoder, nn.Module),
            "encoder must be FILE.py:NAME, or a class or function that builds a torch.nn.Module "
            f"from a description; got an instance of {type(encoder).__name__}.",
        )
        return CustomEncoder(encoder, getattr(encoder, "__name__", type(encoder).__name__))
    reference = parse_reference(os.fspath(encoder), "encoder")
    bundle = create_bundle(import_object(reference))
    name = f"{reference.path.name}:{reference.object_name}"
    return CustomEncoder(BundledFactory(bundle), name, bundle.digest, str(reference))


def select_encoder(
    record: Mapping[str, str], named: CustomEncoder | None, is_registered: bool
) -> CustomEncoder | None:
    """Return the encoder to load a model with: the named one, or else the file of its training.

    A model directory may come from anyone, so the file that it records is never run.
    """
    if named or not (is_registered and record["source"]):
        return named
    path = parse_reference(record["source"], "encoder").path
    require(
        path.exists(),
        f"The model's encoder was in {path}, which no longer exists: name its new location with "
        "--encoder FILE.py:NAME (encoder= in Python).",
    )
    return load_encoder(record["source"])
