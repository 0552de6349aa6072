import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from insonify_sims.problem import (
    Description,
    GaussianNoise,
    InputError,
    Quantity,
    decode_description,
    encode_description,
)
from insonify_training.data.noise import add_noise
from insonify_training.seeding import create_generator
from toys import compute_rms


def sample_noise(noise, shape, count, device="cpu", dtype=torch.float32):
    zeros = torch.zeros(count, *shape, dtype=dtype, device=device)
    return add_noise(zeros, noise, create_generator(device, 0)).cpu().numpy()


def test_correlated_noise_has_expected_covariance_including_edges(device):
    noise = GaussianNoise.correlated(2.0, 3.0, 0.7)
    samples = sample_noise(noise, (7, 5), 40_000, device, torch.complex64)
    row_lags, column_lags = (abs(np.subtract.outer(range(size), range(size))) for size in (7, 5))
    expected = 4 * np.kron(np.exp(-row_lags / 3), np.exp(-column_lags / 0.7))
    parts = np.hstack([part.reshape(len(samples), -1) for part in (samples.real, samples.imag)])
    assert abs(np.cov(parts.T) - np.kron(np.eye(2), expected)).max() < 0.13


def test_from_repeats_recovers_full_covariance_of_few_sensors(device):
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(6, 6)) * np.arange(1, 7)
    scans = 50 + rng.normal(size=(4000, 6)) @ mixing
    samples = sample_noise(GaussianNoise.from_repeats(scans), (6,), 40_000, device)
    assert np.allclose(np.cov((samples @ np.linalg.inv(mixing)).T), np.eye(6), atol=0.15)


def test_from_repeats_recovers_correlation_and_depth_profile_of_image(device):
    rng = np.random.default_rng(1)
    depth_profile = np.linspace(1, 3, 48)[:, None]

    def sample_true_noise(count):
        smooth = gaussian_filter(rng.normal(size=(count, 48, 40)), (0, 2, 0.7), mode="wrap")
        return depth_profile * (4 * smooth + 0.3 * rng.normal(size=smooth.shape))

    noise = GaussianNoise.from_repeats(7 + sample_true_noise(10))
    image = Quantity("y", "", (48, 40))
    decoded = decode_description(encode_description(Description("a", image, image, noise))).noise
    assert decoded == noise
    actual = sample_noise(decoded, (48, 40), 400, device)
    expected = sample_true_noise(400)
    for transform in (
        lambda samples: samples[:, :8],
        lambda samples: samples[:, -8:],
        lambda samples: np.diff(samples, axis=1),
        lambda samples: np.diff(samples, axis=2),
        lambda samples: gaussian_filter(samples, (0, 3, 3)),
    ):
        expected_rms = compute_rms(transform(expected))
        assert compute_rms(transform(actual)) == pytest.approx(expected_rms, rel=0.15)


def test_from_repeats_keeps_white_noise_white():
    noise = GaussianNoise.from_repeats(np.random.default_rng(2).normal(size=(3, 40, 40)))
    samples = sample_noise(noise, (40, 40), 500)
    assert compute_rms(samples.std(axis=0) - 1) < 0.08
    assert compute_rms(np.diff(samples)) == pytest.approx(2**0.5, rel=0.05)
    with pytest.raises(InputError, match="another shape"):
        Description("a", Quantity("x", "", (8,)), Quantity("y", "", (40, 41)), noise)


def test_from_repeats_recovers_drift_between_scans():
    rng = np.random.default_rng(3)
    scans = rng.normal(size=(30, 40, 40)) + 0.2 * rng.normal(size=(30, 1, 1))
    samples = sample_noise(GaussianNoise.from_repeats(scans), (40, 40), 500)
    expected_std = scans.mean(axis=(1, 2)).std()
    assert samples.mean(axis=(1, 2)).std() == pytest.approx(expected_std, rel=0.15)
