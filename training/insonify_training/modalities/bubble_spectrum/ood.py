"""The detector for an attenuation spectrum. It ignores the scale, as any void fraction is valid."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from insonify_sims.problem import BubbleCloud
from insonify_training.data.batches import DatasetSplit
from insonify_training.data.noise import add_noise
from insonify_training.modalities.bubble_spectrum.features import NormalizedSpectrum
from insonify_training.modalities.bubble_spectrum.masking import subsample_frequencies
from insonify_training.ood.base import OODDetector, OODStatistics
from insonify_training.ood.conformal import build_reference

CALIBRATION_ROWS = 2048
EXAMPLE_COUNT = 8
OUTLIER_RATIO = 2.0
"""In multiples of the largest value in calibration."""
CUTOFF_FRACTION = 0.75
"""Below this fraction of the lowest resonance frequency, bubbles cause no attenuation."""
MIN_SUM_IN_STDS = -4.5
"""Of a sum of noise alone."""
CHECKED_SAMPLES = 16
MIN_MISFIT = 0.03
"""As a fraction of the spectrum's RMS."""
EXPLANATIONS = (
    "it is negative where attenuation must be positive",
    "it is noisier or rougher",
    "it has attenuation below the resonance of the largest bubble, so the order of its "
    "frequencies, its zero, the depth or the radii may be wrong",
)
"""One for each statistic."""


@dataclass(frozen=True)
class SpectrumDetector(OODDetector):
    block_size: ClassVar[int] = 256

    @property
    def cloud(self) -> BubbleCloud:
        assert self.description.cloud
        return self.description.cloud

    @classmethod
    @torch.no_grad()
    def fit(
        cls, training: DatasetSplit, validation: DatasetSplit, generator: torch.Generator
    ) -> Self:
        noise = training.description.noise
        examples = add_noise(validation.y[validation.rows[:EXAMPLE_COUNT]], noise, generator)
        detector = cls(training.description, torch.empty(0), examples.cpu())
        clean = training.augment(training.cycle_rows(CALIBRATION_ROWS), generator).y
        complete = add_noise(clean, noise, generator)
        is_measured, _ = subsample_frequencies(
            clean, detector.cloud, generator, complete_fraction=0
        )
        masked = complete.where(is_measured, torch.nan)
        references = [
            build_reference(detector._compute_values(y.cpu())) for y in (complete, masked)
        ]
        return replace(detector, references=torch.stack(references))

    def compute_statistics(self, y: Tensor) -> OODStatistics:
        values = self._compute_values(y)
        is_extreme = (self._compute_ratios(values) > OUTLIER_RATIO).any(dim=1)
        return OODStatistics(values, is_extreme | _is_negative(y))

    def explain_outlier(self, y: Tensor) -> str:
        if not y.nan_to_num(0).any():
            return "it holds only zeros"
        return EXPLANATIONS[0] if _is_negative(y[None]) else self.explain_low_score(y)

    def explain_low_score(self, y: Tensor) -> str:
        return EXPLANATIONS[int(self._compute_ratios(self._compute_values(y[None])).argmax())]

    def check_samples(self, y: Tensor, samples: Tensor) -> str:
        """Check for multiple scattering, clipped noise, and a residual that is not noise."""
        densities = samples[:CHECKED_SAMPLES].numpy()
        if not self.cloud.compute_void_fraction(densities).holds:
            return "so many bubbles scatter each other's sound, which the error bars leave out"
        if (y == 0).sum() > max(8, 0.1 * int(y.isfinite().sum())) and not (y < 0).any():
            return "its noise seems cut off at zero, which adds gas; keep the negative values"
        predicted = torch.from_numpy(densities @ self.cloud.matrix.T).float()
        spectrum = NormalizedSpectrum.from_measurement(y[None])
        residuals = NormalizedSpectrum.from_measurement(y - predicted)
        misfit = residuals.rms / spectrum.rms
        # For white noise the estimated std equals the RMS, with more scatter for fewer rows.
        is_smooth = residuals.estimate_noise_std() * (1.3 + 12 / spectrum.row_count.sqrt()) < 1
        if (is_smooth & (misfit > MIN_MISFIT)).float().mean() > 0.5:
            return (
                f"the samples leave a smooth misfit of {misfit.median():.0%}, so the set-up or the "
                "prior may be wrong, or the noise is not white"
            )
        return ""

    def _compute_values(self, y: Tensor) -> Tensor:
        spectrum = NormalizedSpectrum.from_measurement(y)
        row_count = spectrum.row_count[:, 0]
        noise_std = spectrum.estimate_noise_std()[:, 0]
        negativity = spectrum.values.clamp_max(0).square().sum(dim=1) / (row_count + 16)
        roughness = noise_std * (row_count / (row_count + 64)).sqrt()
        is_low = torch.tensor(self.cloud.frequencies) < CUTOFF_FRACTION * self.cloud.resonances[-1]
        low_count = spectrum.measured_mask[:, is_low].sum(dim=1).clamp_min(1)
        low_mean = spectrum.values[:, is_low].sum(dim=1) / low_count
        low_attenuation = low_mean / (0.1 + 2 * noise_std / low_count.sqrt())
        return torch.stack([negativity, roughness, low_attenuation], dim=1)

    def _compute_ratios(self, values: Tensor) -> Tensor:
        return values / self.references[:, :-1, -1].amax(dim=0).clamp_min(0.1)


def _is_negative(y: Tensor) -> Tensor:
    """Calibration cannot detect this, as its rows of pure noise are half negative."""
    values = y.double().nan_to_num(0)
    return (values.sum(dim=1) < MIN_SUM_IN_STDS * values.norm(dim=1)) | ~(y > 0).any(dim=1)
