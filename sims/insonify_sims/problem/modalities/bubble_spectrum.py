"""An attenuation spectrum, from which a size distribution of bubbles is inferred."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, override

import numpy as np

from insonify_sims.problem.estimate import Estimate
from insonify_sims.problem.modalities.base import Modality
from insonify_sims.problem.modalities.bubble_cloud import BubbleCloud
from insonify_sims.problem.noise import Noise, RelativeNoise
from insonify_sims.problem.quantity import Array, Quantity
from insonify_sims.problem.validation import require

if TYPE_CHECKING:
    from insonify_sims.problem.description import Description

DETECTION_THRESHOLD = 1e-4
"""Relative gas volumes up to this value have no measurable effect, and count as zero."""


@dataclass(frozen=True)
class BubbleSpectrumModality(Modality):
    """The modality of a description that has a `cloud`."""

    name = "bubble_spectrum"
    noise_types = (RelativeNoise,)

    cloud: BubbleCloud

    @override
    def validate_quantities(self, description: Description) -> None:
        require(
            (description.x, description.y) == (self.cloud.x, self.cloud.y),
            "With a cloud, x and y must be cloud.x and cloud.y.",
        )
        require(not description.symmetries, "With a cloud, symmetries must be empty.")

    @override
    def validate_missing(self, description: Description) -> None:
        require(
            description.missing in (0, 1),
            "missing must be 1, for a model that takes any subset of the frequencies, or 0; got "
            f"{description.missing}.",
        )

    @override
    def validate_noise(self, description: Description) -> None:
        require(description.noise, "With a cloud, noise must be a RelativeNoise, got None.")
        super().validate_noise(description)

    @override
    def suggest_missing(self, description: Description, fraction: float) -> float:
        return 1

    @override
    def get_metric_quantity(self, description: Description) -> Quantity:
        return replace(description.x, name="gas volume", unit="(relative)", total="void_fraction")

    @override
    def to_metric_space(self, description: Description, x: Array, y: Array) -> Array:
        """Return gas volumes relative to the RMS of `y`, so that all void fractions weigh equally.

        They are scaled to approximate the relative attenuation that they cause.
        """
        volumes = self.cloud.volumes
        weights = volumes * np.median(self.cloud.resonant_attenuations / volumes)
        relative_volumes = x * (weights / np.sqrt(np.nanmean(np.square(y, dtype=float))))
        is_detectable = relative_volumes > DETECTION_THRESHOLD
        return np.where(is_detectable, relative_volumes, 0).astype(np.float32)

    def with_frequencies(self, description: Description, frequencies: Array) -> Description:
        """Return `description` for a spectrum at other `frequencies`, increasing and in Hz."""
        cloud = replace(self.cloud, frequencies=tuple(frequencies))
        return replace(description, cloud=cloud, y=cloud.y)


@dataclass(frozen=True)
class SpectralInversion:
    """A classical method that inverts a batch of spectra at once, at any frequencies."""

    solve: Callable[[Array, Array], Estimate]
    """Maps increasing frequencies in Hz and spectra [batch, frequency] to a batched estimate."""
    frequencies: tuple[float, ...]
    """The problem's own frequencies, in Hz."""

    def __call__(self, y: Array, noise: Noise | None) -> Estimate:
        mean, std = self.solve(np.array(self.frequencies), y[None])
        return Estimate(mean[0], None if std is None else std[0])
