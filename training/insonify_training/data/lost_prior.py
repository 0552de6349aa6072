"""The record of a dataset's failed solves, and of the part of the prior that they removed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from insonify_sims.problem import Array


class FailureRegion(NamedTuple):
    condition: str
    """Text such as "a above 0.98"."""
    prior_fraction: float
    """The fraction of all draws that failed here, and in no earlier region."""
    failure_rate: float
    """The fraction of the region's draws that failed."""


class FailureSample(NamedTuple):
    """Draws whose solves failed or succeeded, as one table of numeric features [draw, feature]."""

    failed_indices: Array
    """Of all failed rows."""
    failed_features: Array
    """Of the first failed rows."""
    solved_indices: Array
    """Of the first solved rows."""
    solved_features: Array


@dataclass(frozen=True)
class LostPrior:
    """How many of a dataset's solves failed, and where in the prior. `str` gives a summary."""

    failed_count: int
    """The number of draws whose solve failed."""
    draw_count: int
    """The number of all draws."""
    regions: tuple[FailureRegion, ...]
    """Where the failures concentrate. Empty if they show no dependence on the draw."""
    background_rate: float
    """The rate of failures that do not depend on x, and so cut no posterior."""
    has_crashes: bool
    """Whether any of the failures ended or hung the solver's process."""

    @property
    def fraction(self) -> float:
        """The fraction of the draws whose solve failed."""
        return self.failed_count / self.draw_count

    @property
    def location(self) -> str:
        """The regions' conditions, as one phrase."""
        return "; or ".join(region.condition for region in self.regions)

    def __str__(self) -> str:
        total = f"{self.failed_count:,} of {self.draw_count:,} solves failed"
        total += f" ({format_percentage(self.fraction)})"
        if not self.regions:
            return f"{total}. They show no dependence on the draw, so the prior is unchanged."
        losses = "; and ".join(
            f"{format_percentage(prior_fraction)} with {condition}, where "
            f"{format_percentage(failure_rate)} of the solves fail"
            for condition, prior_fraction, failure_rate in self.regions
        )
        return f"{total}. The prior lost {losses}."

    def to_record(self) -> dict[str, Any]:
        """Return the stored form, which is JSON-compatible."""
        region_keys = ("condition", "prior_fraction", "failure_rate")
        return {
            "failed_count": self.failed_count,
            "draw_count": self.draw_count,
            "regions": [dict(zip(region_keys, region, strict=True)) for region in self.regions],
            "background_rate": self.background_rate,
            "has_crashes": self.has_crashes,
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any] | None) -> Self | None:
        """Invert `to_record`. A missing record gives None."""
        if record is None:
            return None
        regions = tuple(
            FailureRegion(region["condition"], region["prior_fraction"], region["failure_rate"])
            for region in record["regions"]
        )
        counts = record["failed_count"], record["draw_count"]
        return cls(*counts, regions, record["background_rate"], record["has_crashes"])


def format_percentage(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction >= 0.1 else f"{100 * fraction:.2g}%"
