import numpy as np
import pytest
import tifffile

from insonify_sims.baselines.strain_imaging import compute_axial_strain, estimate_noise_std
from insonify_sims.problem import AtypicalError, InputError, Stream
from insonify_sims.problems.elastography import Settings, build
from toys import compute_rms

SMALL_SETTINGS = {"rows": 20, "columns": 13, "width": 26.0, "height": 30.0, "components": "both"}
FRICTIONLESS_LOAD = {
    "compression": 0.01,
    "offset": 0.0,
    "tilt": 0.0,
    "top_slip": 1.0,
    "bottom_slip": 1.0,
}


def compute_displacement(x, load_overrides=None, **overrides):
    problem = build(Settings(**SMALL_SETTINGS | overrides))
    return problem.solve(FRICTIONLESS_LOAD | (load_overrides or {}) | {"x": x}).y_clean


@pytest.mark.parametrize("loading", ["plate", "pressure"])
@pytest.mark.parametrize(("plane", "strain_ratio"), [("strain", 0.495 / 0.505), ("stress", 0.495)])
def test_homogeneous_frictionless_specimen_has_uniform_strain(loading, plane, strain_ratio):
    pixel_x, pixel_y = Settings(**SMALL_SETTINGS).x_quantity.pixel_centres()
    x = np.zeros(pixel_x.shape)
    lateral, axial = compute_displacement(x, {"offset": 0.5}, loading=loading, plane=plane)
    assert np.allclose(axial, 0.01 * (15 - pixel_y), atol=1e-6)
    assert np.allclose(lateral, 0.01 * strain_ratio * (pixel_x - 13), atol=1e-5)


@pytest.mark.parametrize("loading", ["plate", "pressure"])
def test_tilt_gives_pure_bending_of_homogeneous_specimen(loading):
    pixel_x, pixel_y = Settings(**SMALL_SETTINGS).x_quantity.pixel_centres()
    x = np.zeros(pixel_x.shape)
    axial = compute_displacement(x, {"tilt": 0.3}, loading=loading, refinement=2)[1]
    assert np.allclose(axial, -0.01 * pixel_y * (1 + 0.3 * (pixel_x / 13 - 1)), atol=4e-4)


def test_layer_strain_is_inversely_proportional_to_modulus():
    x = np.repeat([0, 0.6, -0.3, 0.2], 5)[:, None] * np.ones(13)
    increments = 10 ** -x[::-1, 0] / np.sum(10 ** -x[:, 0])
    expected = -0.3 * (increments.cumsum() - increments / 2)[::-1]
    assert np.allclose(compute_displacement(x, poisson=0)[1], expected[:, None], atol=1e-6)


def test_small_disc_matches_eshelby_strain_without_locking():
    settings = Settings(rows=128, columns=128, poisson=0.4999)
    pixel_x, pixel_y = settings.x_quantity.pixel_centres()
    radius = np.hypot(pixel_x - 20, pixel_y - 20)
    y = build(settings).solve(FRICTIONLESS_LOAD | {"x": np.log10(4) * (radius < 2.5)}).y_clean
    relative_strain = compute_axial_strain(y, 1.0)[radius < 1].mean() / (0.01 * 40 / 128)
    assert relative_strain == pytest.approx(2 / (1 + 4), rel=0.05)


def test_friction_constrains_top_edge_and_mesh_converges():
    params = build(Settings(components="both")).draw(Stream.DATASET.create_rng(0, 2))
    params |= {"compression": 0.01, "top_slip": 0.0, "bottom_slip": 1}
    coarse, medium, fine = (
        build(Settings(components="both", refinement=refinement)).solve(params).y_clean
        for refinement in (1, 2, 4)
    )
    assert compute_rms(coarse[0, 0]) < 0.1 * compute_rms(coarse[0, -1])
    assert compute_rms(medium - fine) < 0.5 * compute_rms(coarse - fine) < 0.5 * 0.002 * 0.4


def test_mirrored_specimen_gives_mirrored_displacement():
    problem = build(Settings(rows=16, columns=20))
    params = problem.draw(Stream.DATASET.create_rng(0, 2))
    y = problem.solve(params).y_clean
    mirrored = problem.solve(params | {"x": params["x"][:, ::-1], "tilt": -params["tilt"]}).y_clean
    assert np.allclose(mirrored, y[:, ::-1], atol=1e-6)


def test_prior_covers_load_ranges_and_has_zero_mean_background():
    problem = build(Settings(rows=16, columns=20))
    draws = [problem.draw(Stream.DATASET.create_rng(0, index)) for index in range(200)]
    for key, (low, high) in {"compression": (0.005, 0.02), "top_slip": (0, 1)}.items():
        values = [params[key] for params in draws]
        assert low <= min(values) < max(values) <= high < 1.1 * max(values)
    background = build(Settings(inclusions=(0, 0))).draw(Stream.DATASET.create_rng(0, 0))["x"]
    assert abs(background.mean()) < 1e-12 < background.std() <= 0.06


def test_predict_fits_load_and_algebraic_method_recovers_inclusion():
    problem = build(Settings(rows=32, columns=32))
    pixel_x, pixel_y = problem.description.x.pixel_centres()
    x = 0.6 * (np.hypot(pixel_x - 14, pixel_y - 22) < 6)
    load = {"compression": 0.017, "offset": 0.8, "tilt": 0.1, "top_slip": 0.1, "bottom_slip": 0.7}
    y_clean = problem.solve(load | {"x": x}).y_clean
    y = y_clean + 0.001 * np.random.default_rng(0).normal(size=x.shape)
    assert estimate_noise_std(y) == pytest.approx(0.001, rel=0.2)
    y[:4, :9] = np.nan
    assert compute_rms(problem.predict(x, y) - y_clean) < 0.0002

    untilted_problem = build(Settings(rows=32, columns=32, tilt=0))
    y += untilted_problem.solve(load | {"x": x, "tilt": 0}).y_clean - y_clean
    estimate = untilted_problem.inversions["algebraic"](y, None).mean
    # The strain in the disc is only 2.5 times lower, and smoothing reduces the contrast further.
    assert 0.2 < estimate[x > 0].mean() < np.log10(2.5)
    assert compute_rms(estimate - x) < 0.85 * compute_rms(x)


def test_empirical_prior_holds_out_examples_and_rejects_zero_modulus(tmp_path):
    moduli = np.full((24, 32, 48), 7.0, np.float32)
    moduli[:, 8:16, 12:36] *= np.arange(2, 26)[:, None, None]
    path = tmp_path / "phantoms.tif"
    tifffile.imwrite(path, moduli)
    problem = build(Settings(rows=16, columns=16, examples=str(path)))
    training_contrasts, held_out_contrasts = set(), set()
    for index in range(400):
        rng = Stream.DATASET.create_rng(0, index)
        x = problem.draw(rng)["x"]
        contrasts = held_out_contrasts if rng.is_held_out else training_contrasts
        contrasts.add(round(10 ** x.max()))
        assert x[0, 0] == 0
    assert training_contrasts == set(range(2, 23))
    assert held_out_contrasts == {23, 24, 25}
    assert 10 ** problem.draw(Stream.EVALUATE.create_rng(0, 0))["x"].max() > 22.5

    tifffile.imwrite(path, moduli - 7)
    with pytest.raises(InputError, match=r"Image 1 .* not above 0"):
        build(Settings(examples=str(path)))


def test_algebraic_method_refuses_an_rf_frame():
    problem = build(Settings(rows=16, columns=16))
    frame = np.random.default_rng(0).normal(0, 100, (16, 16))
    with pytest.raises(AtypicalError, match="run `insonify track` first"):
        problem.inversions["algebraic"](frame, problem.description.noise)
