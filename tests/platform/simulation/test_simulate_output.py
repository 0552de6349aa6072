"""The reader applies the units that `simulate` writes beside its arrays."""

from dataclasses import replace

import numpy as np
import pytest

import insonify
from insonify import Description, GaussianNoise, Problem, Quantity
from insonify_sims.io.api import ArraySpec, load_path

X = Quantity.scalars(frequency="kHz", damping="", length="mm")
Y = Quantity("displacement", "um", (5,), extent=(0, 1), length_unit="m")
PROBLEM = Problem(
    Description("rod", X, Y, GaussianNoise(0.1)),
    prior=lambda rng: rng.normal(size=3),
    forward=lambda x: np.resize(x, 5),
)


@pytest.mark.parametrize("suffix", ["npz", "mat", "h5"])
def test_saved_case_is_read_in_any_unit(tmp_path, suffix):
    path = tmp_path / f"case.{suffix}"
    case = insonify.simulate(PROBLEM, out=path)
    values, notes = load_path(path, ArraySpec(Y))
    assert np.array_equal(values, case.y)
    assert "onvert" not in " ".join(notes)
    assert np.array_equal(insonify.simulate(PROBLEM, x=path).x, case.x)

    y_in_mm = replace(Y, unit="mm")
    np.testing.assert_allclose(insonify.read(path, y_in_mm), 1e-3 * case.y)
    np.testing.assert_allclose(insonify.read(f"{path}:y_clean", y_in_mm), 1e-3 * case.y_clean)
    x_in_si = Quantity.scalars(frequency="Hz", damping="", length="m")
    np.testing.assert_allclose(insonify.read(f"{path}:x", x_in_si), case.x * [1e3, 1, 1e-3])
