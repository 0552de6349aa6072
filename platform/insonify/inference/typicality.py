"""The tests that precede sampling: whether a measurement resembles a model's training data."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from insonify_sims.problem import Array, AtypicalError
from insonify_training.data.units import to_network_units
from insonify_training.model import ScoreModel
from insonify_training.ood.base import OODDetector
from insonify_training.ood.lost_region import WARNING_PROBABILITY
from insonify_training.ood.repeats import explain_disagreement

WARNING_TYPICALITY = 0.003
"""A typicality under this gets a warning, as does the lowest that a model's calibration gives."""


class TypicalityResult(NamedTuple):
    p_values: Array
    warning: str


@dataclass(frozen=True)
class TypicalityChecker:
    core: ScoreModel
    ood_detector: OODDetector
    label: str

    def check(
        self, batch: Array, is_batched: bool, repeats: torch.Tensor | None, allow_atypical: bool
    ) -> TypicalityResult:
        """Return each measurement's p-value and any warning, or raise `AtypicalError`."""
        lost_warning, is_lost = self._check_lost_region(batch, is_batched, repeats is not None)
        # If both checks reject the measurement, the error gives both causes.
        if repeats is None:
            typicality = self._check_typicality(batch, is_batched, allow_atypical or is_lost)
        else:
            typicality = self._check_repeats(repeats, allow_atypical or is_lost)
        if typicality.warning and lost_warning:
            lost_warning = (
                f"If its unit and layout are right, {lost_warning[0].lower()}{lost_warning[1:]}"
            )
        warning = f"{typicality.warning} {lost_warning}".strip()
        if is_lost:
            _require_allowed(warning, allow_atypical)
        return TypicalityResult(typicality.p_values, warning)

    def _check_typicality(
        self, batch: Array, is_batched: bool, allow_atypical: bool, noun: str = "Measurement"
    ) -> TypicalityResult:
        y = to_network_units(torch.from_numpy(batch), self.core.description.y)
        p_values, is_outlier = self.ood_detector.compute_scores(y)
        min_p_values = self.ood_detector.compute_min_p_value(y)
        is_unusual = (p_values < WARNING_TYPICALITY) | (p_values <= min_p_values)
        # Outliers rank first, then unusual measurements, each by their p-value.
        worst_index = int((p_values - is_unusual.float() - 2 * is_outlier.float()).argmin())
        subject = f"{noun} {worst_index + 1} of {len(batch)}" if is_batched else "The measurement"
        warning = ""
        if is_outlier[worst_index]:
            cause = self.ood_detector.explain_outlier(y[worst_index])
            warning = f"{subject} is far outside what {self.label} was trained on: {cause}."
            _require_allowed(warning, allow_atypical)
        elif is_unusual[worst_index]:
            warning = (
                f"{subject} is stranger than all that {self.label} was trained on: "
                f"{self.ood_detector.explain_low_score(y[worst_index])}. The posterior may be "
                "wrong by far more than its error bars."
            )
        return TypicalityResult(p_values.numpy(), warning)

    def _check_lost_region(self, batch: Array, is_batched: bool, is_mean: bool) -> tuple[str, bool]:
        """Return a warning if failed solves cut a posterior, and whether to reject the batch."""
        detector = self.core.lost_region_detector
        if not detector or not (lost_prior := self.core.lost_prior):
            return "", False
        probability, index = detector.compute_probabilities(torch.from_numpy(batch)).max(dim=0)
        if probability < WARNING_PROBABILITY:
            return "", False
        subject = f"Measurement {index + 1} of {len(batch)}" if is_batched else "The measurement"
        region = f"the part of the prior that {self.label} lacks because its solves failed"
        region += f" ({lost_prior.location})"
        # The detector knows the noise of one measurement. A mean of repeats that it puts near the
        # edge may lie wholly beyond it.
        if is_mean and probability > detector.rejection_threshold / 2:
            return f"The repeats' mean is at or in {region}: its posterior may be wrong.", True
        if probability > detector.rejection_threshold:
            return f"{subject} probably comes from {region}, so its posterior would be wrong.", True
        part = "part" if is_mean else f"about {probability:.0%}"
        cut = f"{part} of its posterior may lie there, and is cut off"
        return f"{subject} is near {region}: {cut}.", False

    def _check_repeats(self, repeats: torch.Tensor, allow_atypical: bool) -> TypicalityResult:
        """Test each repeat and their agreement. The typicality is that of the median repeat."""
        stack = repeats.numpy()
        repeats = to_network_units(repeats, self.core.description.y)
        p_values, warning = self._check_typicality(stack, True, allow_atypical, "Repeat")
        median_index = int(p_values.argsort()[(len(stack) - 1) // 2])
        # Among many repeats, one often has the lowest p-value by chance.
        if warning and not self.ood_detector.compute_scores(repeats).is_outlier.any():
            warning = self._check_typicality(stack[median_index, None], False, True).warning
        if len(stack) > 1 and (cause := explain_disagreement(repeats, self.ood_detector)):
            warning = f"The {len(stack)} repeats do not fit the declared noise: {cause}."
            _require_allowed(warning, allow_atypical)
        return TypicalityResult(p_values[median_index, None], warning)


def _require_allowed(warning: str, allow_atypical: bool) -> None:
    if not allow_atypical:
        raise AtypicalError(
            f"{warning} To sample it all the same, allow atypical input (--allow-atypical)."
        )
