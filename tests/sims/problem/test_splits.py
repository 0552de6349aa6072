import numpy as np
import pytest

from insonify_sims.problem import is_validation


def test_validation_split_is_fixed_and_holds_one_row_in_32():
    mask = is_validation(np.arange(100_000))
    assert mask.mean() == pytest.approx(1 / 32, rel=0.01)
    assert np.flatnonzero(mask[:100]).tolist() == [0, 34, 68, 89]
