import cvxpy
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy.optimize import nnls

from insonify_sims.baselines.square_root_ridge import SquareRootRidge
from insonify_sims.problems.bubbles import Settings, build
from toys import SMALL_CLOUD, compute_rms


def solve_with_cvxpy(matrix, y, weight):
    x = cvxpy.Variable(matrix.shape[1], nonneg=True)
    objective = cvxpy.Minimize(cvxpy.norm(y - matrix @ x) + weight * cvxpy.norm(x))
    cvxpy.Problem(objective).solve("CLARABEL")
    return x.value


@pytest.mark.parametrize("noise_level", [0.3, 0.02])
def test_convex_bubble_inversion_matches_cvxpy(noise_level):
    bubble_settings = Settings(**SMALL_CLOUD)
    problem = build(bubble_settings)
    cloud = bubble_settings.cloud
    rng = np.random.default_rng(0)
    column_norms = np.linalg.norm(cloud.matrix, axis=0)
    y_clean = np.stack([problem.solve(problem.draw(rng)).y_clean for _ in range(4)])
    spectra = y_clean + noise_level * compute_rms(y_clean, 1)[:, None] * rng.normal(
        size=y_clean.shape
    )
    estimate = problem.inversions["convex"].solve(np.array(cloud.frequencies), spectra)
    for actual, y in zip(estimate.mean * column_norms, spectra, strict=True):
        expected = solve_with_cvxpy(
            cloud.matrix / column_norms, y / compute_rms(y), 1
        ) * compute_rms(y)
        assert compute_rms(actual - expected) < 2e-3 * compute_rms(expected)


@given(st.integers(1, 12), st.integers(1, 12), st.floats(0.05, 3), st.integers(0, 10**6))
@settings(max_examples=40, deadline=None, derandomize=True)
def test_solution_is_optimal_and_scales_with_y(rows, columns, weight, seed):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(rows, columns))
    y = rng.normal(size=rows)

    def compute_objective(x):
        return np.linalg.norm(y - matrix @ x) + weight * np.linalg.norm(x)

    solutions = SquareRootRidge(matrix, weight).solve(np.stack([y, 1e-9 * y, 0 * y]))
    expected_objective = compute_objective(solve_with_cvxpy(matrix, y, weight))
    assert compute_objective(solutions[0]) == pytest.approx(expected_objective, rel=1e-5)
    assert solutions.min() >= 0
    assert solutions[1:] == pytest.approx(np.outer([1e-9, 0], solutions[0]), abs=1e-12)


def test_small_weight_gives_nonnegative_least_squares():
    rng = np.random.default_rng(1)
    matrix = rng.normal(size=(30, 8))
    y = rng.normal(size=30)
    actual = SquareRootRidge(matrix, 1e-3).solve(y[None])[0]
    assert actual == pytest.approx(nnls(matrix, y)[0], abs=1e-3)
