import numpy as np
import pytest

from insonify_sims.baselines.phase_unwrapping import unwrap_phase
from insonify_sims.problem import wrap_phase


@pytest.mark.parametrize("seed", range(6))
def test_unwrap_phase_preserves_noise_and_missing_values(seed):
    rng = np.random.default_rng(seed)
    rows, columns = np.indices(rng.integers(80, 200, 2))
    bump = 8 * np.exp(-((rows - 40) ** 2 + (columns - 50) ** 2) / 1500)
    expected = bump + rng.uniform(-0.7, 0.7) * rows + rng.uniform(-0.2, 0.2) * columns
    expected += rng.normal(0, 0.4, expected.shape)
    expected[(rng.random(expected.shape) < 0.3) | (rows < 5)] = np.nan
    if seed % 2:
        expected[1::2] = np.nan
    actual = unwrap_phase(wrap_phase(expected))
    assert np.array_equal(np.isnan(actual), np.isnan(expected))
    assert np.nanstd(actual - expected) < 1e-9
