"""Small calibration sizes, for tests that need a finished model but not an accurate one."""

from contextlib import contextmanager

import pytest

from insonify_training.engine import calibration, trainer
from insonify_training.modalities.bubble_spectrum import (
    ensemble,
    ood as spectrum_ood,
    quantile_copula,
)
from insonify_training.modalities.wrapped_phase import ood as phase_ood
from insonify_training.ood import pca

SMALL_SIZES = [
    (trainer, "VALIDATION_BATCHES", 2),
    (ensemble, "CALIBRATION_CASES", 256),
    (quantile_copula, "FIT_STEPS", 20),
    (calibration, "MAX_CASES", 8),
    (calibration, "SAMPLE_COUNT", 4),
    (pca, "FIT_ROWS", 512),
    (pca, "CALIBRATION_ROWS", 512),
    (phase_ood, "CALIBRATION_ROWS", 64),
    (spectrum_ood, "CALIBRATION_ROWS", 512),
]


@contextmanager
def use_small_calibration():
    with pytest.MonkeyPatch.context() as patch:
        for module, name, size in SMALL_SIZES:
            patch.setattr(module, name, size)
        yield
