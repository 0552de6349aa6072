"""Settings of `tune`."""

from dataclasses import dataclass

from insonify.evaluation.settings import MAX_CASES, MIN_CASES
from insonify_sims.problem import require, require_integer
from insonify_training.settings import Budget

LARGE_X_DEFAULTS = {"cases": 24, "samples": 4, "confirmation_cases": 96}


@dataclass(frozen=True)
class TuningSettings:
    """The keys of `tune`'s `settings`."""

    cases: int = 192
    """Number of validation cases on which every trial is scored."""
    samples: int = 16
    """Number of posterior samples per case."""
    confirmation_cases: int = 768
    """Number of separate cases on which the best trial is compared with the current settings."""
    price: float = 0.01
    """The fraction of the score that halving the number of network evaluations is worth."""
    tolerance: float = 0.02
    """The maximum fraction by which the score may worsen in return for fewer evaluations."""
    max_evaluations: int = 64
    """Maximum number of network evaluations per sample in a trial, except the initial trials."""
    trial_minutes: float = 1.0
    """The budget of a training trial, in minutes."""
    trial_steps: int | None = None
    """The budget of a training trial, in optimizer steps. Overrides `trial_minutes`."""

    def __post_init__(self) -> None:
        require_integer("cases", self.cases, MIN_CASES, MAX_CASES)
        require_integer("confirmation_cases", self.confirmation_cases, MIN_CASES, MAX_CASES)
        require_integer("samples", self.samples, 4, 1000)
        require_integer("max_evaluations", self.max_evaluations, 4, 10_000)
        require(0 <= self.price <= 1, f"price must be in [0, 1], got {self.price}.")
        require(0 <= self.tolerance <= 1, f"tolerance must be in [0, 1], got {self.tolerance}.")
        require(
            self.trial_minutes > 0, f"trial_minutes must be positive, got {self.trial_minutes}."
        )
        require(
            self.trial_steps is None or self.trial_steps >= 4,
            f"trial_steps must be at least 4, got {self.trial_steps}.",
        )

    @property
    def trial_budget(self) -> Budget:
        return Budget(steps=self.trial_steps) if self.trial_steps else Budget(self.trial_minutes)
