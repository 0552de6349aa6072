"""The general detector: it compares a measurement with the training data's principal components."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from insonify_sims.problem import Description
from insonify_training.data.batches import DatasetSplit
from insonify_training.data.masking import mask_randomly
from insonify_training.data.noise import add_noise, flatten_to_real
from insonify_training.nn.pca import approximate_principal_components
from insonify_training.ood import diagnosis
from insonify_training.ood.base import OODDetector, OODStatistics
from insonify_training.ood.conformal import build_reference
from insonify_training.ood.diagnosis import Correction
from insonify_training.ood.distances import DistanceTest
from insonify_training.seeding import seed_global_rng

MAX_COMPONENTS = 512
MAX_BASIS_FLOATS = 2**23
MIN_VARIANCE_FRACTION = 0.25
"""Components with less than this fraction of the noise's variance are dropped."""
FIT_ROWS = 2048
CALIBRATION_ROWS = 2048
MIN_DISTANCE_ROWS = 256
EXAMPLE_COUNT = 8
IMPUTATION_ITERATIONS = 4
MISFIT_MARGIN = 0.25
"""By which a misfit may exceed all those of calibration, relative to a measurement's RMS."""
SCALE_MARGINS = (1.2, 2.0)
"""The range of the factor by which a scale may exceed those of calibration."""
MAX_ZERO_FRACTION = 0.015
IMPROVEMENT_MARGIN = 0.05
DISTANCE_MARGIN = 2.0
IMPORTED_DISTANCE_MARGIN = 1.2
"""It is smaller, as no simulator can check a posterior of imported pairs."""
MAX_VALUES_NEAR_ZERO = 3
"""So few values can all be near zero by chance, so a small measurement suggests no wrong unit."""


class Projection(NamedTuple):
    """A batch of measurements in relation to the principal components."""

    misfit: Tensor
    """RMS of what components within their bounds do not explain."""
    expected_rms: Tensor
    """RMS of the training data over the measured values."""
    scale: Tensor
    """The measurement's RMS over `expected_rms`."""
    statistics: Tensor


class Limits(NamedTuple):
    """The extremes of calibration."""

    max_misfit: Tensor
    min_scale: Tensor
    max_scale: Tensor
    max_improvements: Tensor
    """For each common mistake."""


@dataclass(frozen=True)
class PCADetector(OODDetector):
    """`examples` are stored as rows of real numbers."""

    block_size: ClassVar[int] = 128
    zeroed_part: ClassVar[str] = "a part of it"

    channel_scales: Tensor
    """Divide y, so that channels in different units count alike."""
    noise_variances: Tensor
    """The minimum and the maximum."""
    mean: Tensor
    power: Tensor
    """Each value's mean square, noise included."""
    basis: Tensor
    variances: Tensor
    bounds: Tensor
    """Each component's largest magnitude."""
    packed_limits: Tensor
    """The fields of `Limits`, concatenated."""
    value_moments: Tensor | None = None
    """This and the next two are the fields of a `DistanceTest`, if the detector has one."""
    whitening: Tensor | None = None
    distance_limits: Tensor | None = None

    @classmethod
    @torch.no_grad()
    def fit(
        cls, training: DatasetSplit, validation: DatasetSplit, generator: torch.Generator
    ) -> Self:
        """Find the components on half of the training rows, and calibrate on the other half."""
        description = training.description
        noise = description.noise
        y_clean = _draw_fit_rows(training, generator)
        y_noisy = add_noise(y_clean, noise, generator).cpu()
        y_clean = y_clean.cpu()
        channel_scales = _compute_channel_scales(y_noisy, description)
        rows = flatten_to_real(y_clean / channel_scales)
        power = flatten_to_real(y_noisy / channel_scales).square().mean(dim=0)
        mean = rows.mean(dim=0)
        centered = rows - mean
        rank = max(1, min(MAX_COMPONENTS, MAX_BASIS_FLOATS // len(mean), min(rows.shape) // 2))
        with seed_global_rng(generator.initial_seed()):
            basis = approximate_principal_components(centered, rank)
        components = centered @ basis

        if noise:
            noise_power = flatten_to_real((y_noisy - y_clean) / channel_scales).square().mean()
            unit_variance = noise_power / np.mean(np.square(noise.levels))
            noise_variances = unit_variance * torch.tensor(noise.levels).square()
            min_variance = noise_variances[0] * MIN_VARIANCE_FRACTION
        else:
            # Stored noise is at most what the components do not explain.
            residual_variance = (centered - components @ basis.T).square().mean() + 1e-12
            noise_variances = torch.stack([residual_variance, residual_variance])
            # The Marchenko-Pastur bound on the components of noise alone.
            min_variance = residual_variance * (1 + math.sqrt(len(mean) / len(rows))) ** 2
        variances = components.square().mean(dim=0)
        rank = max(1, int((variances > min_variance).sum()))
        examples = add_noise(validation.y[validation.rows[:EXAMPLE_COUNT]], noise, generator)
        detector = cls(
            description=description,
            references=torch.empty(0),
            examples=flatten_to_real(examples).cpu(),
            channel_scales=channel_scales,
            noise_variances=noise_variances,
            mean=mean,
            power=power,
            basis=basis[:, :rank].contiguous(),
            variances=variances[:rank],
            bounds=components[:, :rank].abs().amax(dim=0) + 5 * noise_variances[1].sqrt(),
            packed_limits=torch.empty(0),
        )
        min_clean_scale = (rows.square().mean(dim=1).min() / power.mean()).sqrt()
        calibration_split = replace(training, rows=training.rows[1::2])
        detector = detector._calibrate(calibration_split, min_clean_scale, generator)
        if description.relative or (noise and len(description.y.shape) > 1):
            return detector
        return detector._add_distance_test(flatten_to_real(y_noisy), calibration_split, generator)

    def get_example(self, index: int) -> Tensor:
        y = self.description.y
        values = super().get_example(index)
        return (values.view(torch.complex64) if y.is_complex else values).view(y.shape)

    def compute_statistics(self, y: Tensor) -> OODStatistics:
        projection = self.project(y)
        is_outlier = self._exceeds_limits(y, projection) | self.has_zeroed_part(y)
        is_distant = self._exceeds_distances(y)
        statistics = projection.statistics.masked_fill(is_distant[:, None], torch.inf)
        if self._distance_test and not self.limits.min_scale:
            statistics[:, -1] = -torch.inf
        return OODStatistics(statistics, is_outlier | is_distant)

    @torch.inference_mode()
    def explain_outlier(self, y: Tensor) -> str:
        if self.description.y.offsets:
            # A change of unit or sign does not commute with the removal of the offsets.
            return self._explain_distance(y) or "its values differ from those of training"
        if _compute_rms(y) == 0:
            return "it holds only zeros"
        if _compute_rms(_remove_offset(y, self.description)) == 0:
            return "all its values are the same"
        if self.has_zeroed_part(y[None]):
            return f"{self.zeroed_part} is exactly zero (what was not measured must be NaN)"
        if self._exceeds_limits(y[None], self.project(y[None])):
            mistakes = self._list_unit_mistakes(y, SCALE_MARGINS[0]) | self._mistakes
            if not self.description.y.is_complex and not self.description.relative:
                mistakes[diagnosis.OFFSET_MISTAKE] = self._correct_offset
        else:
            # Any small correction could bring a noisy measurement within the distances' limits.
            mistakes = self._list_unit_mistakes(y, min_factor=10)
        return (
            diagnosis.find_explanation(y, mistakes, self._compute_inlier_misfit)
            or self._explain_distance(y)
            or "no change of unit, sign or orientation explains it, so it may be from another "
            "problem or set-up, or far noisier than the model was trained for"
        )

    @torch.inference_mode()
    def explain_low_score(self, y: Tensor) -> str:
        projection = self.project(y[None])
        if not self.limits.min_scale <= projection.scale <= self.limits.max_scale:
            excess = float(projection.scale) - 1
            direction = "larger" if excess > 0 else "smaller"
            return f"its values are {abs(excess):.0%} {direction} than usual"
        if projection.misfit > self.limits.max_misfit:
            return "it is noisier or rougher"
        return "its pattern or gain differs"

    @property
    def limits(self) -> Limits:
        max_misfit, min_scale, max_scale = self.packed_limits[:3]
        return Limits(max_misfit, min_scale, max_scale, self.packed_limits[3:])

    def list_orientation_mistakes(self) -> dict[str, Correction]:
        """Each correction is its own inverse. Their order indexes the stored limits."""
        quantity = self.description.y
        is_image = len(quantity.grid) == 2
        mistakes: dict[str, Correction] = {}
        if is_image:
            mistakes["it is upside down (row 0 must be on top)"] = lambda y: y.flip(-2)
        if len(quantity.channels) > 1 and quantity.grid:
            mistakes["its channels are in reverse order"] = lambda y: y.flip(1)
        if not diagnosis.is_reversal_a_symmetry(self.description):
            text = "left and right are swapped" if is_image else "it is in reverse order"
            mistakes[text] = lambda y: y.flip(-1)
        if is_image and quantity.grid[0] == quantity.grid[1]:
            mistakes["its rows and columns are swapped"] = lambda y: y.mT
        return mistakes

    def has_zeroed_part(self, y: Tensor) -> Tensor:
        """Zeros may be rounded values, so they count only where the model expects other values."""
        zero_counts = (y == 0).flatten(1).sum(dim=1)
        has_many_zeros = zero_counts > max(4, MAX_ZERO_FRACTION * y[0].numel())
        if not has_many_zeros.any():
            return has_many_zeros
        return has_many_zeros & (self.project(y).misfit > self.limits.max_misfit)

    def project(self, y: Tensor) -> Projection:
        values = flatten_to_real(_remove_offset(y, self.description) / self.channel_scales)
        is_missing = values.isnan()
        measured_mask = (~is_missing).float()
        measured_count = measured_mask.sum(dim=1)
        centered = values - self.mean
        if is_missing.any():
            centered = self._impute(centered, is_missing)
        components = centered @ self.basis
        residual = centered.addmm(components, self.basis.T, alpha=-1) * measured_mask
        residual_power = residual.square().sum(dim=1) / measured_count
        excess = (components.abs() - self.bounds).clamp_min(0)
        excess_power = excess.square().sum(dim=1) / measured_count
        noise_variance = residual_power[:, None].clamp_min(self.noise_variances[0])
        distance = (components.square() / (self.variances + noise_variance)).mean(dim=1)
        expected_power = measured_mask @ self.power / measured_count
        scale = (values.square().nansum(dim=1) / measured_count / expected_power).sqrt()
        statistics = torch.stack([distance, residual_power, scale, -scale], dim=1)
        return Projection(
            misfit=(residual_power + excess_power).sqrt(),
            expected_rms=expected_power.sqrt(),
            scale=scale,
            statistics=statistics.nan_to_num(torch.inf),
        )

    def _calibrate(
        self, split: DatasetSplit, min_clean_scale: Tensor, generator: torch.Generator
    ) -> Self:
        description = self.description
        complete, masked, improvements = [], [], []
        for index, rows in enumerate(split.cycle_rows(CALIBRATION_ROWS).split(self.block_size)):
            y = add_noise(split.augment(rows, generator).y, description.noise, generator)
            projection = self.project(y.cpu())
            complete.append(projection)
            if description.missing:
                y = mask_randomly(y, description, generator, complete_fraction=0)
                projection = self.project(y.cpu())
            masked.append(projection)
            if index % 4 == 0:
                improvements.append(self._compute_improvements(y.cpu(), projection.misfit))
        combined = Projection(*map(torch.cat, zip(*complete, *masked, strict=True)))
        limits = Limits(
            max_misfit=combined.misfit.max(),
            min_scale=combined.scale.min().minimum(min_clean_scale),
            max_scale=combined.scale.max(),
            max_improvements=torch.cat(improvements).amax(dim=0).clamp_min(1),
        )
        references = [build_reference(statistics) for statistics in combined.statistics.chunk(2)]
        return replace(self, references=torch.stack(references), packed_limits=torch.hstack(limits))

    def _add_distance_test(
        self, fit_rows: Tensor, split: DatasetSplit, generator: torch.Generator
    ) -> Self:
        description = self.description
        # The test works in double precision, on several copies of the rows.
        row_count = min(
            CALIBRATION_ROWS, max(MIN_DISTANCE_ROWS, MAX_BASIS_FLOATS // len(self.mean))
        )
        y = split.augment(split.rows[:row_count], generator).y
        rows = flatten_to_real(add_noise(y, description.noise, generator)).cpu()
        margin = IMPORTED_DISTANCE_MARGIN if description.origin == "imported" else DISTANCE_MARGIN
        test = DistanceTest.fit(fit_rows[:row_count], rows, margin)
        limits = self.limits
        spans_zero = (rows.amin(dim=0) <= 0) & (rows.amax(dim=0) >= 0)
        if rows.shape[1] <= MAX_VALUES_NEAR_ZERO and spans_zero.all():
            limits = limits._replace(min_scale=torch.tensor(0.0))
        return replace(
            self,
            packed_limits=torch.hstack(limits),
            value_moments=test.moments,
            whitening=test.whitening,
            distance_limits=test.limits,
        )

    @property
    def _distance_test(self) -> DistanceTest | None:
        if self.value_moments is None or self.whitening is None or self.distance_limits is None:
            return None
        return DistanceTest(self.value_moments, self.whitening, self.distance_limits)

    def _exceeds_distances(self, y: Tensor) -> Tensor:
        test = self._distance_test
        return (
            test.find_outliers(flatten_to_real(y))
            if test
            else torch.zeros(len(y), dtype=torch.bool)
        )

    def _explain_distance(self, y: Tensor) -> str | None:
        test = self._distance_test
        if not test or not self._exceeds_distances(y[None]):
            return None
        remedy = "train with --set noise=STD"
        if not self.description.noise:
            is_imported = self.description.origin == "imported"
            remedy = (
                "import the pairs with --set noise=STD" if is_imported else "simulate that noise"
            )
        return test.explain_single_value(flatten_to_real(y[None])[0]) or (
            "it is noisier than the training data, or from another problem or set-up (if its "
            f"noise has standard deviation STD, {remedy})"
        )

    def _impute(self, centered: Tensor, is_missing: Tensor) -> Tensor:
        """Iterate a Wiener filter, as the exact conditional mean is too slow for this basis."""
        measured = centered.masked_fill(is_missing, 0)
        shrinkage = self.variances / (self.variances + self.noise_variances[1])
        imputed = measured
        for _ in range(IMPUTATION_ITERATIONS):
            filtered = ((imputed @ self.basis) * shrinkage) @ self.basis.T
            imputed = filtered.where(is_missing, measured)
        return imputed

    def _exceeds_limits(self, y: Tensor, projection: Projection) -> Tensor:
        limits = self.limits
        # The margin is larger where the calibration rows' scales vary more.
        scale_margin = SCALE_MARGINS[0] * (limits.max_scale / limits.min_scale).sqrt()
        scale_margin = scale_margin.clamp_max(SCALE_MARGINS[1])
        # A measurement that fits clearly better once a mistake is corrected has that mistake.
        improvements = self._compute_improvements(y, projection.misfit) - 1
        allowed_improvements = 2 * (limits.max_improvements - 1) + IMPROVEMENT_MARGIN
        return ~(
            (projection.misfit <= limits.max_misfit + MISFIT_MARGIN * projection.expected_rms)
            & (projection.scale >= limits.min_scale / scale_margin)
            & (projection.scale <= limits.max_scale * scale_margin)
            & (improvements <= allowed_improvements).all(dim=1)
        )

    def _compute_improvements(self, y: Tensor, misfit: Tensor) -> Tensor:
        """Return [measurement, mistake]: the factor by which the correction reduces the misfit."""
        corrected = torch.cat([correct(y) for correct in self._mistakes.values()])
        corrected_misfits = self.project(corrected).misfit.view(-1, len(y)).T
        noise_std = self.noise_variances[0].sqrt()
        return misfit[:, None].clamp_min(noise_std) / corrected_misfits.clamp_min(noise_std)

    def _compute_inlier_misfit(self, y: Tensor) -> float | None:
        projection = self.project(y)
        is_outlier = self._exceeds_limits(y, projection) | self._exceeds_distances(y)
        return None if is_outlier else float(projection.misfit)

    @cached_property
    def _mistakes(self) -> dict[str, Correction]:
        return diagnosis.list_value_mistakes(self.description) | self.list_orientation_mistakes()

    def _list_unit_mistakes(self, y: Tensor, min_factor: float) -> dict[str, Correction]:
        rms = _compute_rms(_remove_offset(y, self.description) / self.channel_scales)
        scale = rms / float(self.power.mean().sqrt())
        if test := self._distance_test:
            scale = float(test.compute_gains(flatten_to_real(y[None]))) or scale
        factor = diagnosis.round_unit_factor(max(scale, 1 / scale))
        if factor < min_factor:
            return {}
        text = f"its values are about {factor:,.10g} times too {'large' if scale > 1 else 'small'}"
        if unit := self.description.y.unit:
            text += f" (they must be in {unit})"
        return {text: lambda y: y / factor if scale > 1 else y * factor}

    def _correct_offset(self, y: Tensor) -> Tensor:
        offset = (self.mean - flatten_to_real(y / self.channel_scales)).nanmean()
        return y + self.channel_scales * offset


def _draw_fit_rows(training: DatasetSplit, generator: torch.Generator) -> Tensor:
    description = training.description
    y = training.augment(training.rows[::2][:FIT_ROWS], generator).y
    y = _remove_offset(y, description)
    if not description.relative:
        return y
    # In a measurement with missing values, part of the offset remains.
    dim = len(description.y.grid)
    offsets = torch.randn(*y.shape[: y.ndim - dim], generator=generator, device=y.device)
    return y + 0.25 * y.std() * offsets[..., *[None] * dim]


def _remove_offset(y: Tensor, description: Description) -> Tensor:
    if not description.relative:
        return y
    return y - y.nanmean(dim=tuple(range(-len(description.y.grid), 0)), keepdim=True)


def _compute_channel_scales(y: Tensor, description: Description) -> Tensor:
    channels = y.reshape(len(y), max(1, len(description.y.channels)), -1)
    scales = channels.abs().double().square().mean(dim=(0, 2)).sqrt().float()
    return scales.where(scales > 0, 1).view(-1, *[1] * (y.ndim - 2))


def _compute_rms(y: Tensor) -> float:
    return float(flatten_to_real(y[None]).double().square().nanmean().sqrt())
