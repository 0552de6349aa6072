import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from insonify_sims import finite_elements
from insonify_sims.problem import InputError, Stream
from insonify_sims.problems.inclusion import Settings, build
from insonify_sims.problems.inclusion.mesh_mapping import MeshMapping
from insonify_sims.problems.inclusion.reference_posterior import ReferencePosterior
from toys import compute_rms

COMPRESSION = 0.01
CENTERS = st.tuples(st.floats(0.2, 0.8), st.floats(0.2, 0.8))
few_examples = settings(max_examples=15, deadline=None, derandomize=True, database=None)


def compute_displacement(center, **overrides):
    return build(Settings(**overrides)).forward({"centre": center})[1]


def test_homogeneous_specimen_has_linear_displacement():
    height = Settings().x_quantity.pixel_centres()[1]
    y = compute_displacement([0.3, 0.7], inclusion_modulus=0.1 + 1e-12)
    # The remaining error comes from the cubic approximation of the mesh mapping.
    assert compute_rms(y + COMPRESSION * height) < 1e-4 * COMPRESSION


def test_small_disc_matches_eshelby_strain():
    """In a circular inclusion, the far-field dilatation and shear each have a constant factor."""
    contrast = 15
    kappa = 5 / 3
    dilatation = (kappa + 1) / (2 * contrast + kappa - 1)
    shear = (kappa + 1) / (contrast * kappa + 1)
    # The far-field strain is -0.01 along y and +0.005 along x.
    expected = -COMPRESSION * (0.25 * dilatation + 0.75 * shear)
    y = compute_displacement([0.5, 0.5], radius=0.02, pixels=200, refinement=3)
    assert (y[98, 100] - y[101, 100]) / (3 / 200) == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
def test_error_converges_at_rate_of_cubic_elements():
    coarse, medium, fine = (compute_displacement([0.27, 0.62], refinement=r) for r in (2, 4, 8))
    assert compute_rms(coarse - medium) / compute_rms(medium - fine) > 2**3.3


@few_examples
@given(CENTERS)
def test_default_mesh_is_accurate_across_prior(center):
    refined = compute_displacement(center, refinement=3)
    assert compute_rms(compute_displacement(center) - refined) < 5e-4 * COMPRESSION


@few_examples
@given(CENTERS)
def test_mirrored_disc_gives_mirrored_displacement(center):
    mirrored = compute_displacement([1 - center[0], center[1]])[:, ::-1]
    assert np.abs(compute_displacement(center) - mirrored).max() < 1e-9 * COMPRESSION


@few_examples
@given(CENTERS)
def test_mesh_mapping_round_trip_is_exact(center):
    mapping = MeshMapping(np.array(center), 0.12, 1.0)
    points = np.random.default_rng(0).random((2, 500))
    reference = mapping.to_reference(points)
    assert np.allclose(mapping.to_physical(reference), points, atol=1e-12)
    in_disc = np.hypot(*(points - mapping.center)) < 0.12
    assert np.array_equal(np.abs(reference).max(axis=0) < 2, in_disc)


def test_row_zero_is_top_edge():
    x, y = build(Settings()).solve({"centre": [0.25, 0.75]})
    assert np.argwhere(x == 1.5).mean(axis=0) == pytest.approx([13.5, 13.5])
    assert (y[0].mean(), y[-1].mean()) == pytest.approx((-COMPRESSION, 0), abs=2e-4)


def test_prior_is_uniform_within_margin():
    prior = build(Settings()).prior
    draws = np.array([prior(Stream.DATASET.create_rng(0, i))["centre"] for i in range(2000)])
    assert np.quantile(draws, [0, 0.25, 0.5, 1]) == pytest.approx([0.2, 0.35, 0.5, 0.8], abs=0.015)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"center": [0.5, 0.5]},
        {"centre": [0.5]},
        {"centre": "ab"},
        {"centre": [5, 5]},
        {"centre": [np.nan, 0.5]},
    ],
)
def test_invalid_params_raise_input_error(params):
    with pytest.raises(InputError, match="centre"):
        build(Settings()).solve(params)


def simulate_noisy_measurement(center, noise_level):
    noise = noise_level * COMPRESSION * np.random.default_rng(1).normal(size=(56, 56))
    return compute_displacement(center) + noise


@pytest.mark.slow
def test_reference_posterior_matches_importance_sampling():
    problem = build(Settings())
    center = np.array([0.41, 0.66])
    noise_level = 0.1
    y = simulate_noisy_measurement(center, noise_level)
    # A Fibonacci lattice, which aligns with neither the pixels nor the quadrature grid.
    offsets = (np.outer(np.arange(987), [1, 610]) / 987 % 1 - 0.5) * 0.1
    pairs = [problem.forward({"centre": center + offset}) for offset in offsets]
    x, y_clean = np.stack(pairs, axis=1)
    misfit = ((y - y_clean) ** 2).sum(axis=(1, 2)) / (2 * (noise_level * COMPRESSION) ** 2)
    weights = np.exp(misfit.min() - misfit)
    mean = np.average(x, 0, weights)
    std = np.sqrt(np.average((x - mean) ** 2, 0, weights))
    estimate = problem.inversions["monte-carlo"](
        y, problem.description.noise.with_level(noise_level)
    )
    assert compute_rms(estimate.mean - mean) < 0.003 * 1.4
    assert compute_rms(estimate.std - std) < 0.003 * 1.4


@pytest.mark.parametrize("noise_level", [0.025, 0.1])
@pytest.mark.slow
def test_reference_posterior_converges_and_infers_noise_level(noise_level):
    y = simulate_noisy_measurement([0.21, 0.48], noise_level)
    noise = build(Settings()).description.noise
    default = ReferencePosterior(Settings(), compute_displacement)
    finer = ReferencePosterior(Settings(), compute_displacement, max_spacing=0.5)
    expected = finer(y, noise.with_level(noise_level))
    for estimate in (default(y, noise.with_level(noise_level)), default(y, noise)):
        assert compute_rms(np.subtract(estimate, expected)) < 0.001 * 1.4


def test_reference_posterior_equals_prior_for_uninformative_measurement():
    problem = build(Settings(inclusion_modulus=0.1 + 1e-6))
    y = problem.forward({"centre": [0.3, 0.3]})[1]
    estimate = problem.inversions["monte-carlo"](y, problem.description.noise)
    disc_probability = (estimate.mean - 0.1) / 1e-6
    assert disc_probability[28, 28] == pytest.approx(np.pi * 0.12**2 / 0.6**2, rel=0.002)


def test_interrupted_compilation_does_not_block_form_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    comm = finite_elements.communicator()
    from insonify_sims.problems.inclusion.solver import CholmodSolver

    CholmodSolver(Settings(), comm)
    for artifact in [*tmp_path.rglob("*.cached"), *tmp_path.rglob("*.so")]:
        artifact.unlink()
    actual = CholmodSolver(Settings(), comm).compute_displacement(np.array([0.5, 0.5]))
    assert np.allclose(actual, compute_displacement([0.5, 0.5]))


def test_mumps_matches_cholmod():
    comm = finite_elements.communicator()
    from insonify_sims.problems.inclusion.solver import MumpsSolver

    actual = MumpsSolver(Settings(), comm).compute_displacement(np.array([0.3, 0.6]))
    assert np.abs(actual - compute_displacement([0.3, 0.6])).max() < 1e-12
