"""The offsets and scales that a dataset's first rows call for."""

import numpy as np
import pytest

from insonify_sims.problem import Description, GaussianNoise, Mirror, Quantity
from insonify_sims.problem.adaptation import infer_precision

UNIFORM = np.random.default_rng(0).uniform(size=(50, 3))
LINE = Quantity("u", "", (3,))


@pytest.mark.parametrize(
    "y",
    [
        [5e9, 0, 0] + UNIFORM * [100, 1e30, 1e-30],
        1e-40 * UNIFORM,
        1e9 * np.arange(1, 4) + UNIFORM,
    ],
)
def test_every_column_keeps_its_spread_in_single_precision(y):
    quantity = infer_precision(Description("a", LINE, LINE), UNIFORM, y).y
    values = quantity.to_network_units(y)
    assert values.dtype == np.float32
    assert ((values.std(axis=0) > 0.1) & (values.std(axis=0) < 100)).all()
    assert (np.abs(quantity.to_physical_units(values) - y) < 1e-6 * y.std(axis=0)).all()


@pytest.mark.parametrize(
    ("y", "noise"),
    [
        (300 + UNIFORM, None),
        (UNIFORM * [1, 1e-20, 1e-40], None),
        ((3.3 + UNIFORM) - UNIFORM, None),
        (1 + 1e-9 * UNIFORM, GaussianNoise(0.01)),
    ],
)
def test_ordinary_rows_change_nothing(y, noise):
    description = Description("a", LINE, LINE, noise)
    assert infer_precision(description, UNIFORM, y) == description


def test_mirrored_values_share_one_offset():
    description = Description("a", LINE, LINE, symmetries=(Mirror(),))
    inferred = infer_precision(description, 1e9 + UNIFORM, 1e9 + UNIFORM)
    assert len(inferred.x.offsets) == len(inferred.y.offsets) == 1
