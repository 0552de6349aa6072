"""Wrapped phases: their noise, augmentation, features and the network."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage, special, stats

from calibration import use_small_calibration
from insonify_sims.problem import (
    Description,
    InputError,
    Mirror,
    PhaseNoise,
    Quantity,
    decode_description,
    encode_description,
    wrap_phase,
)
from insonify_training.data.batches import DatasetSplit
from insonify_training.data.loaders import InMemoryLoader
from insonify_training.data.noise import add_noise
from insonify_training.engine.loop import run_training
from insonify_training.engine.trainer import Trainer
from insonify_training.modalities.wrapped_phase import ood as phase_ood
from insonify_training.modalities.wrapped_phase.gradients import compute_gradients
from insonify_training.modalities.wrapped_phase.mixture_head import MixtureHead
from insonify_training.model import ScoreModel
from insonify_training.nn.interfaces import EncoderOutput
from insonify_training.seeding import create_generator
from insonify_training.serialization.architectures import build_network
from insonify_training.settings import Budget, TrainingSettings
from toys import compute_rms

SHAPE, MARGIN = (34, 45), 3
DISCS = Description(
    "discs",
    Quantity("thickness", "", SHAPE),
    Quantity("phase", "rad", SHAPE, wrapped=True),
    PhaseNoise(1.0, (8, 4)),
    (Mirror(),),
    missing=0.3,
    relative=True,
    margin=MARGIN,
)


def simulate_discs(count, seed):
    """A disc with a core. The phase is a ramp, and the blurred image, times any gain."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices(DISCS.stored.x.shape)
    row, column, rim, core, gain = rng.uniform(
        (16, 16, 0.8, 2.7, 0.7), (24, 35, 1.2, 3.3, 1.3), (count, 5)
    ).T[..., None, None]
    distance = np.hypot(rows - row, columns - column)
    x = np.where(distance < 4, core, rim) * (distance < 9)
    y = wrap_phase(gain * (0.3 * rows + 0.15 * ndimage.gaussian_filter(x, (0, 2, 2))))
    return x.astype(np.float32), y.astype(np.float32)


def simulate_measurements(count, seed):
    x, y = map(DISCS.crop_margin, simulate_discs(count, seed))
    return x, add_noise(torch.tensor(y), DISCS.noise, create_generator("cpu", seed))


def train_model(device, steps, rows, **settings):
    training_settings = TrainingSettings(**{"width": 12, "batch_size": 16} | settings)
    trainer = Trainer(
        InMemoryLoader.from_arrays(DISCS, *simulate_discs(rows, 0), training_settings, device),
        training_settings,
    )
    run_training(trainer, Budget(steps=steps))
    return trainer.build_final_model()


@pytest.fixture(scope="module")
def model():
    """Its features and detector need no training."""
    with use_small_calibration(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(phase_ood, "CALIBRATION_ROWS", 256)
        return train_model(torch.device("cpu"), 2, 600, width=4)


@pytest.mark.parametrize(("row", "k"), [(0, 5.0), (1, np.sqrt(2.5)), (2, 0.5)])
def test_noise_follows_equation_4_41(device, row, k):
    clean = torch.full((200, 3, 100), 3.0, device=device)
    y = add_noise(clean, PhaseNoise(2.0, (10, 1)), create_generator(device, 0)).cpu().numpy()
    phi = np.linspace(-np.pi, np.pi, 4001)
    along = k * np.cos(phi)
    bulk = along * np.exp(-((k * np.sin(phi)) ** 2) / 2) * (1 + special.erf(along / np.sqrt(2)))
    density = np.exp(-(k**2) / 2) / (2 * np.pi) + bulk / np.sqrt(8 * np.pi)
    cdf = (density.cumsum() - density / 2) * (phi[1] - phi[0])
    assert np.abs(y).max() <= np.pi + 1e-6
    assert (
        stats.kstest(wrap_phase(y[:, row] - 3).ravel(), lambda v: np.interp(v, phi, cdf)).pvalue
        > 0.003
    )


def test_augmentation_shifts_and_mirrors_x_and_y_together(device):
    numbered = torch.arange(40 * 51.0, device=device).view(1, 40, 51)
    rows = torch.zeros(2000, dtype=torch.long, device=device)
    x, y = DatasetSplit(DISCS, numbered, -numbered, rows).augment(rows, create_generator(device, 0))
    assert x.shape[1:] == SHAPE
    assert torch.equal(x, -y)
    assert (x.diff(dim=1) == 51).all()
    assert (x.diff(dim=2).abs() == 1).all()
    assert len(x[:, 0, 0].unique()) == 2 * (2 * MARGIN + 1) ** 2


def test_description_keeps_its_noise_and_margin():
    assert decode_description(encode_description(DISCS)) == DISCS
    with pytest.raises(InputError, match="on one grid"):
        replace(DISCS, x=Quantity("x", "", (8, 8)))
    with pytest.raises(InputError, match="wrapped=True"):
        replace(DISCS, y=replace(DISCS.y, wrapped=False))


def test_slope_and_noise_are_estimated(device):
    rows, columns = np.indices((200, 160))
    clean = torch.tensor(0.7 * rows - 0.1 * columns, dtype=torch.float32, device=device)
    y = add_noise(clean.expand(2, -1, -1), PhaseNoise(1.0, (12, 4)), create_generator(device, 0))
    y[1][torch.rand(200, 160, generator=create_generator(device, 1), device=device) < 0.5] = (
        torch.nan
    )
    gradients = compute_gradients(y)
    assert gradients.slope.cpu().numpy() == pytest.approx(np.array([[0.7, -0.1]] * 2), abs=2e-3)
    stds = gradients.variance.mean(dim=2).sqrt()[:, 15:85].cpu().numpy()
    assert stds * np.geomspace(12, 4, 100)[15:85] == pytest.approx(1.03, abs=0.12)


def test_smoothing_does_not_reduce_estimated_noise():
    noise = np.random.default_rng(0).normal(0, 0.2, (1, 256, 256)).astype(np.float32)
    raw, smoothed = (
        float(
            compute_gradients(
                torch.tensor(ndimage.gaussian_filter(noise, (0, s, s)))
            ).cell_variance.sqrt()
        )
        for s in (0, 1)
    )
    assert smoothed > 0.55 * raw


def test_features_ignore_offset_sign_tilt_and_wraps(model):
    y, features = simulate_measurements(4, 1)[1], model.network.encoder.features
    turns = 2 * torch.pi * torch.randint(-3, 4, y.shape, generator=create_generator("cpu", 0))
    for other in (y + 2.2, 0.4 - y, y + turns):
        assert (features(other) - features(y)).abs().max() < 1e-3
    assert (features(y + 0.05 * torch.arange(SHAPE[1])) - features(y)).abs().max() < 0.02


def test_mixture_head_applies_bayes_rule():
    """With noise far above a material's std, the pixels of a patch are nearly independent."""
    head = MixtureHead(DISCS.x)
    head.material_means.copy_(torch.tensor([1.0, 3.0]).view(2, 1, 1, 1))
    head.material_stds.fill_(0.05)
    estimate = head.build_estimate(EncoderOutput(torch.zeros(1, 1, 1, 64)))
    state, sigma = torch.linspace(-2, 5, 16).view(1, 1, 1, 16), torch.full((1, 1, 1, 1), 1.5)
    values = np.array([[0], [1], [3]])
    weights = [[2], [1], [1]] * stats.norm.pdf(state.ravel(), values, 1.5)
    actual = head.observe(state, sigma, estimate).summary.ravel().numpy()
    assert actual == pytest.approx((weights * values).sum(axis=0) / weights.sum(axis=0), abs=0.02)


@pytest.mark.slow
def test_posterior_is_sharp_and_calibrated():
    model = train_model(torch.device("cpu"), 300, 600)
    x, y = simulate_measurements(40, 2)
    samples = model.sample(y, 19, 0).numpy()
    inside = x != 0
    assert compute_rms((samples.mean(axis=1) - x)[inside]) < 0.5 * x[inside].std()
    covered = (samples.min(axis=1) <= x) & (x <= samples.max(axis=1))
    assert 0.82 < covered[inside].mean() < 0.98
    assert (samples != 0).mean() == pytest.approx(inside.mean(), rel=0.1)
    assert ((samples > 1.6) & (samples < 2.4)).mean() < 0.002


def test_detector_names_mistakes(model):
    y = simulate_measurements(100, 3)[1]
    scores, is_outlier = model.ood_detector.compute_scores(y)
    assert not is_outlier.any()
    assert 0.3 < (scores < 0.5).float().mean() < 0.7
    assert not model.ood_detector.compute_scores(1 - y).is_outlier.any()
    noisy = add_noise(y[:1], PhaseNoise(1, (1,)), create_generator("cpu", 0))
    ramp = 0.3 * torch.arange(SHAPE[0])[:, None].expand(1, *SHAPE)
    flat = add_noise(ramp, PhaseNoise(1, (99,)), create_generator("cpu", 0))
    rough = np.random.default_rng(0).normal(size=(1, *SHAPE)).astype(np.float32)
    smoothed = torch.tensor(
        DISCS.crop_margin(simulate_discs(1, 3)[1]) + ndimage.gaussian_filter(rough, (0, 3, 3))
    )
    for outlier, cause in [(noisy, "too noisy"), (flat, "hardly anything"), (smoothed, "smoothed")]:
        assert model.ood_detector.compute_scores(outlier).is_outlier
        assert cause in model.ood_detector.explain_outlier(outlier[0])


def test_samples_unlike_training_rows_give_a_warning(model):
    x, y = simulate_measurements(1, 6)
    x, check_samples = torch.tensor(x), model.ood_detector.check_samples
    assert not check_samples(y[0], x)
    assert "window's edge" in check_samples(y[0], x.index_fill(1, torch.tensor(0), 1))
    assert "2 separate bodies" in check_samples(
        y[0], x.index_fill(2, x[0].any(dim=0).nonzero()[8], 0)
    )
    assert "no signal" in check_samples(y[0].index_fill(0, torch.arange(16), torch.nan), x)


def test_saved_model_gives_the_same_samples(device, tmp_path):
    with use_small_calibration():
        model, y = train_model(device, 5, 100, width=4), simulate_measurements(2, 4)[1]
    model.save(tmp_path)
    loaded = ScoreModel.load(tmp_path, device)
    assert torch.equal(loaded.sample(y, 3, 0), model.sample(y, 3, 0))
    assert torch.equal(
        loaded.ood_detector.compute_scores(y).p_value, model.ood_detector.compute_scores(y).p_value
    )


def test_ncsnv2_ignores_offset_and_sign():
    network, (x, y) = (
        build_network(DISCS, {"network": "ncsnv2", "width": 4}),
        simulate_measurements(2, 5),
    )
    network.fit_normalization(torch.tensor(x), y)
    channels, other = network.encode(y).channels, network.encode(9 - y).channels
    assert channels[:, 0].min() < 0.01 and channels[:, 0].max() > 0.99
    assert (channels - other).abs().quantile(0.99) < 1e-4
