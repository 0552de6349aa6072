"""The default modality: named scalars, or values on a line or an image."""

from dataclasses import dataclass

from insonify_sims.problem.modalities.base import Modality


@dataclass(frozen=True)
class GridModality(Modality):
    """The modality of a description that declares no other."""

    name = "grid"
