"""A phase image that is known only modulo 2 pi, as in optical coherence elastography."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, override

from insonify_sims.problem.modalities.base import Modality
from insonify_sims.problem.noise import PhaseNoise
from insonify_sims.problem.validation import require

if TYPE_CHECKING:
    from insonify_sims.problem.description import Description

MIN_SIDE_LENGTH = 32


@dataclass(frozen=True)
class WrappedPhaseModality(Modality):
    """The modality of a description whose y has `wrapped=True`."""

    name = "wrapped_phase"
    noise_types = (PhaseNoise,)

    @override
    def validate_quantities(self, description: Description) -> None:
        super().validate_quantities(description)
        x, y = description.x, description.y
        require(not x.wrapped, f"Only y may be a wrapped phase, but x ({x.name}) has wrapped=True.")
        require(
            self.shares_image_grid(description) and x.is_image and y.is_image,
            "With a wrapped phase, x and y must be real images on one grid, got shapes "
            f"{x.shape} and {y.shape}.",
        )
        require(
            min(y.shape) >= MIN_SIDE_LENGTH,
            f"A wrapped phase needs at least {MIN_SIDE_LENGTH} pixels on a side, got {y.shape}.",
        )
