import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve

from insonify_sims.frequency_sweep import sweep
from insonify_sims.problem import SolveError

NODE_COUNT = 400


def build_damped_string(wavenumbers):
    """Return K, M and frequency-dependent loads of a unit string with many resonances."""
    stiffness = sparse.diags_array(
        [-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(NODE_COUNT, NODE_COUNT)
    )
    mass = sparse.eye_array(NODE_COUNT) * (1 + 0.02j) / NODE_COUNT**2
    loads = np.exp(1j * np.outer(np.linspace(0, 1, NODE_COUNT), wavenumbers))
    return stiffness.tocsc(), mass, loads


@pytest.mark.parametrize("tolerance", [1e-2, 1e-4, 1e-7])
def test_all_residuals_are_within_tolerance(tolerance):
    k = np.random.default_rng(0).uniform(5, 40, 200)
    stiffness, mass, loads = build_damped_string(k)
    result = sweep(stiffness, mass, k, loads, tolerance)
    residual_vectors = loads - stiffness @ result.solutions + mass @ result.solutions * k**2
    residuals = np.linalg.norm(residual_vectors, axis=0) / np.linalg.norm(loads, axis=0)
    assert residuals.max() <= tolerance
    assert np.allclose(result.residuals, residuals, atol=1e-9)
    assert result.factorisations < 40
    expected = spsolve((stiffness - k[7] ** 2 * mass).tocsc(), loads[:, 7])
    error = np.linalg.norm(result.solutions[:, 7] - expected)
    assert error < 10 * tolerance * np.linalg.norm(expected)


def test_each_independent_nonzero_load_needs_one_factorization():
    k = np.array([5.0, 6.0, 7.0, 8.0])
    stiffness, mass, _ = build_damped_string(k)
    loads = np.random.default_rng(0).normal(size=(NODE_COUNT, 4)) * [1, 1, 1, 0]
    result = sweep(stiffness, mass, k, loads, 1e-8)
    assert result.factorisations == 3
    assert not result.solutions[:, 3].any()


def test_unattainable_tolerance_raises_solve_error():
    k = np.array([5.0, 6.0])
    stiffness, mass, loads = build_damped_string(k)
    with pytest.raises(SolveError, match="too near singular"):
        sweep(stiffness, mass, k, loads, 1e-20)
