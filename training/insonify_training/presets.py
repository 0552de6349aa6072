"""Named sets of training settings."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "thesis": {
        "network": "ncsnv2",
        "width": 128,
        "batch_size": 128,
        "optimiser": "adam",
        "learning_rate": 1e-4,
        "schedule": "constant",
        "ema": 0.999,
        "sigma_min": 0.01,
        "missing": 0.0,
    },
    "paper": {
        "method": "ada-lista",
        "rank": 0,
        "supervision": 0.05,
        "robustness": 0.0,
        "physics": "noisy",
        "noise": 10**-0.5,
        "batch_size": 100,
        "learning_rate": 1e-4,
        "schedule": "constant",
        "ema": 0.0,
        "steps": 75_000,
    },
}
"""Overrides of `TrainingSettings` by preset name. `steps` sets the budget. A problem's description
may add its own values."""

SCALAR_DEFAULTS: dict[str, Any] = {"batch_size": 256}
"""For an x of scalars, whose small network spends most of a smaller step on overhead."""

METHOD_DEFAULTS: dict[str, dict[str, Any]] = {
    "ada-lista": {"optimiser": "adam", "batch_size": 32, "learning_rate": 4e-3}
}
"""Defaults that replace those of `TrainingSettings` for a `method`."""
