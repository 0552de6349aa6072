"""Models of a bubble cloud: noise, masks, the spline basis, the score network and the ensemble."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from insonify_sims.problem import Description, InputError, Quantity
from insonify_sims.problems.bubbles import Settings, build
from insonify_training.data.loaders import InMemoryLoader
from insonify_training.data.noise import add_noise
from insonify_training.engine.loop import run_training
from insonify_training.engine.trainer import Trainer
from insonify_training.modalities.bubble_spectrum.ada_lista import (
    INPUT_RMS,
    THRESHOLD_SCALE,
    AdaLista,
)
from insonify_training.modalities.bubble_spectrum.features import NormalizedSpectrum
from insonify_training.modalities.bubble_spectrum.masking import subsample_frequencies
from insonify_training.modalities.bubble_spectrum.spline_basis import SplineBasis
from insonify_training.model import ScoreModel
from insonify_training.presets import METHOD_DEFAULTS
from insonify_training.seeding import create_generator
from insonify_training.serialization.architectures import build_network
from insonify_training.settings import Budget, TrainingSettings
from toys import SMALL_CLOUD, compute_rms

PROBLEM = build(Settings(**SMALL_CLOUD))
DESCRIPTION, CLOUD = PROBLEM.description, PROBLEM.description.cloud
NORMS = np.linalg.norm(CLOUD.matrix, axis=0)
ENSEMBLE = {"method": "ada-lista", "members": 3, "rank": 64} | METHOD_DEFAULTS["ada-lista"]


def simulate_rows(count, seed, problem=PROBLEM):
    rng = np.random.default_rng(seed)
    return map(
        np.stack, zip(*(problem.solve(problem.draw(rng)) for _ in range(count)), strict=True)
    )


def simulate_measurements(count, noise=0.2):
    x, clean = simulate_rows(count, 1)
    return x, add_noise(
        torch.tensor(clean), DESCRIPTION.noise.with_level(noise), create_generator("cpu", 2)
    ).numpy()


def train_model(device, steps, problem=PROBLEM, row_count=6000, **values):
    settings = TrainingSettings(**values)
    loader = InMemoryLoader.from_arrays(
        DESCRIPTION, *simulate_rows(row_count, 0, problem), settings, device
    )
    run_training(trainer := Trainer(loader, settings), Budget(steps=steps))
    return trainer.build_final_model()


def compute_error_over_convex(estimate, x, y):
    convex = PROBLEM.inversions["convex"].solve(np.array(CLOUD.frequencies), y).mean
    return (
        np.median(compute_rms((estimate - x) * NORMS, 1) / compute_rms((convex - x) * NORMS, 1))
        ** 2
    )


def compute_coverage(samples, x):
    """Of 39 samples, the smallest and the largest bound a 95% interval."""
    covered = (samples.min(axis=1) <= x) & (x <= samples.max(axis=1))
    return covered[x > 0.05 * x.max(axis=-1, keepdims=True)].mean()


def test_noise_is_relative_and_can_be_estimated(device):
    clean = torch.linspace(0, 1, 20_000, device=device) * torch.tensor(
        [[1e-6], [50]], device=device
    )
    y = add_noise(clean, DESCRIPTION.noise.with_level(0.1), create_generator(device, 0))
    noise_rms = compute_rms((y - clean).cpu().numpy(), 1)
    assert noise_rms / compute_rms(clean.cpu().numpy(), 1) == pytest.approx(0.1, rel=0.02)
    y[:, 5::3] = torch.nan
    estimated_std = NormalizedSpectrum.from_measurement(y).estimate_noise_std()
    assert estimated_std.cpu().numpy() == pytest.approx(0.1, rel=0.04)


def test_subsampling_varies_row_count_and_shifts_by_half_a_step_at_most(device):
    ramps = torch.arange(len(CLOUD.frequencies), device=device).float().expand(4000, -1)
    is_measured, shifted = subsample_frequencies(
        ramps, CLOUD, create_generator(device, 0), complete_fraction=0
    )
    counts = is_measured.sum(dim=1).cpu().numpy()
    assert counts.min() >= 1
    assert np.histogram(counts, [1, 5, 12, 40, 200])[0].min() > 400
    assert 0.49 < (shifted - ramps).abs().max() <= 0.5


def test_spline_basis_represents_the_narrowest_peaks_of_the_prior():
    problem = build(Settings())
    x, y = map(torch.tensor, simulate_rows(300, 0, problem))
    basis = SplineBasis(problem.description.cloud)
    state = basis.to_state(x)
    assert ((basis.to_density(state) - x).norm(dim=1) / x.norm(dim=1)).quantile(0.95) < 0.02
    errors = (basis.predict_attenuation(state) - y).norm(dim=1) / y.norm(dim=1)
    assert errors.quantile(0.95) < 0.02


def test_batched_members_follow_the_papers_iteration():
    torch.manual_seed(0)
    members = AdaLista(CLOUD, member_count=3, layer_count=6, rank=0)
    members.decompose_matrix()
    y = simulate_measurements(2)[1]
    y *= INPUT_RMS / compute_rms(y, 1)[:, None]
    a, left = CLOUD.matrix / NORMS, members.left_vectors.numpy()
    for index, actual in enumerate(members(torch.tensor(y)).detach().numpy()):
        w1, w2 = left @ members.weights[:, index].detach().numpy() @ left.T
        x = np.zeros((len(NORMS), len(y)))
        for log_step, threshold in zip(
            members.log_steps.tolist(), members.thresholds.tolist(), strict=True
        ):
            step = np.exp(log_step[index]) / np.linalg.norm(a, 2) ** 2
            x = x - step * a.T @ w2.T @ w2 @ a @ x + step * a.T @ w1.T @ y.T
            x = np.maximum(x - THRESHOLD_SCALE * threshold[index][0][0], 0)
        assert compute_rms(actual - x.T) < 1e-4 * compute_rms(x)


@pytest.mark.slow
def test_score_model_beats_baseline_and_widens_at_unmeasured_frequencies(device, tmp_path):
    train_model(device, 500, width=16, learning_rate=8e-3).save(tmp_path)
    model, (x, y) = ScoreModel.load(tmp_path, device), simulate_measurements(100)
    samples = model.sample(y, 39, 0).numpy()
    assert samples.min() >= 0
    assert compute_error_over_convex(samples.mean(axis=1), x, y) < 0.3
    assert 0.88 < compute_coverage(samples, x) < 0.995
    assert (
        compute_coverage((samples @ CLOUD.volumes)[..., None], (x @ CLOUD.volumes)[:, None]) >= 0.85
    )
    assert model.sample(1024 * y[:1], 39, 0)[0] / 1024 == pytest.approx(
        samples[0], rel=0.02, abs=0.01 * float(samples[0].max())
    )

    low = np.where(np.array(CLOUD.frequencies) < 2500, y, np.nan)
    widths = [np.ptp(values, axis=1) for values in (model.sample(low, 39, 0).numpy(), samples)]
    unobserved, observed = (
        np.median(widths[0][:, band].sum(axis=1) / widths[1][:, band].sum(axis=1))
        for band in (CLOUD.resonances > 3200, CLOUD.resonances < 2000)
    )
    assert unobserved > 3 > 2 > observed > 0.7

    outliers = torch.tensor(np.stack([-y[0], 0 * y[0]]))
    assert model.ood_detector.compute_scores(outliers).is_outlier.all()
    inliers = torch.tensor(np.concatenate([y, low]))
    assert not model.ood_detector.compute_scores(inliers).is_outlier.any()


@pytest.mark.slow
def test_ensemble_quantiles_cover_where_member_std_does_not(device, tmp_path):
    train_model(device, 500, **ENSEMBLE).save(tmp_path)
    model, (x, y) = ScoreModel.load(tmp_path, device), simulate_measurements(100)
    members = model.network.estimates(torch.tensor(y, device=device)).detach().cpu().numpy()
    mean, std = members.mean(axis=0), members.std(axis=0, ddof=1)
    assert compute_error_over_convex(mean, x, y) < 0.8
    assert compute_coverage(np.stack([mean - 2 * std, mean + 2 * std], axis=1), x) < 0.6
    sparse = np.where(np.arange(y.shape[1]) % 15 == 3, y, np.nan)
    for values in (y, sparse):
        samples = model.sample(values, 39, 0).numpy()
        assert samples.min() >= 0
        assert 0.88 < compute_coverage(samples, x) < 0.995


def test_methods_refuse_unsupported_problems():
    with pytest.raises(InputError, match="method=ada-lista"):
        train_model(torch.device("cpu"), 1, build(Settings(prior="paper", **SMALL_CLOUD)), 600)
    line = Quantity("x", "", (8,))
    with pytest.raises(InputError, match="for bubbles"):
        build_network(Description("line", line, line), TrainingSettings(**ENSEMBLE).architecture)
    with pytest.raises(InputError, match="any subset"):
        replace(DESCRIPTION, missing=0.5)
