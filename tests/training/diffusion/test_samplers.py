"""Both samplers, given the exact denoiser of a posterior that is known in closed form."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from insonify_training.diffusion import samplers, schedules
from insonify_training.settings import SamplerSettings

THESIS_ALD = SamplerSettings("ald", 20.0, 0.01, 2, 20.0, 0.01, 128, 5, 0.057, ald_rescale=False)
SHORT_ALD = SamplerSettings("ald", 20.0, 0.01, 2, 20.0, 0.01, 78, 1, 0.1, ald_rescale=True)
ODE = replace(THESIS_ALD, sampler="ode", ode_steps=24)
LONG_ALD = replace(THESIS_ALD, ald_steps=30)
for_each_sampler = pytest.mark.parametrize(
    "settings", [pytest.param(LONG_ALD, marks=pytest.mark.slow), SHORT_ALD, ODE]
)


def draw_samples(denoise, shape, settings, device="cpu"):
    generator = torch.Generator(device).manual_seed(0)

    def draw_noise():
        return torch.randn(shape, generator=generator, device=device, dtype=torch.float64)

    return denoise(
        samplers.run_sampler(denoise, 0 * draw_noise(), draw_noise, settings), settings.sigmas[-1]
    )


@for_each_sampler
def test_linear_gaussian_posterior_is_exact(settings, device):
    operator = torch.tensor([[1.0, 1.0, 0.0], [0.0, 2.0, -1.0]], device=device).double()
    y, eye = operator.new_tensor([0.4, -0.6]), torch.eye(3, device=device).double()
    covariance = (eye + operator.T @ operator / 0.3**2).inverse()
    mean = covariance @ operator.T @ y / 0.3**2

    def denoise(x, sigma):
        return mean + (x - mean) @ (covariance + sigma**2 * eye).inverse() @ covariance

    samples = draw_samples(denoise, (20_000, 3), settings, device)
    whitened = (samples - mean) @ torch.linalg.cholesky(covariance).inverse().T
    assert whitened.mean(dim=0).abs().max() < 0.04
    assert (torch.linalg.eigvalsh(whitened.T.cov()).sqrt() - 1).abs().max() < 0.06


@for_each_sampler
def test_mixture_weights_are_exact(settings):
    def denoise(x, sigma):
        return (torch.tensor(0.3).logit() + (x - 0.5) / sigma**2).sigmoid()

    samples = draw_samples(denoise, (20_000,), settings)
    assert (samples - samples.round()).abs().max() < 1e-6
    assert samples.mean() == pytest.approx(0.3, abs=0.025)


def test_thesis_chain_variance_follows_its_recursion():
    """On a standard normal. With five steps a level, its std is 12% too large."""
    variance = 20.0**2
    for sigma in np.geomspace(20, 0.01, 128).repeat(5):
        step = 5.7e-6 * (sigma / 0.01) ** 2
        variance = (1 - step / (1 + sigma**2)) ** 2 * variance + 2 * step
    samples = draw_samples(lambda x, sigma: x / (1 + sigma**2), (50_000,), THESIS_ALD)
    assert float(samples.std()) == pytest.approx(variance**0.5, rel=0.01)
    assert variance**0.5 == pytest.approx(1.12, abs=0.01)


@pytest.mark.parametrize("spacing", [0, 0.2, -0.1])
def test_ode_converges_at_second_order(spacing):
    def compute_error(steps):
        settings = replace(ODE, ode_steps=steps, ode_spacing=spacing)
        final_state = samplers.run_sampler(
            lambda x, s: x / (1 + s**2), torch.zeros(1).double(), lambda: 1, settings
        )
        return abs(float(final_state) - 20 * (1.0001 / 401) ** 0.5)

    assert compute_error(40) / compute_error(80) == pytest.approx(4, rel=0.2)


@for_each_sampler
def test_evaluation_count_matches_denoiser_calls(settings):
    calls = []
    draw_samples(lambda x, sigma: calls.append(sigma) or x, (1,), settings)
    assert len(calls) == settings.evaluation_count
    assert (calls[0], calls[-1]) == (20, 0.01)


def test_schedules_match_the_thesis():
    assert schedules.compute_level_count(20, 0.01, 56**2) == 198
    assert schedules.compute_level_count(12, 0.0005, 2) == 3
    assert schedules.compute_level_count(50, 0.01, 256**2) == 1025
    assert schedules.compute_langevin_step_size(50, 0.01, 256, 5) * 0.01**2 == pytest.approx(
        5.7e-6, 0.005
    )
    assert schedules.compute_max_distance(torch.tensor([[0.0, 0], [3, 4], [1, 1]])) == 5
