"""Mixtures' densities and samples, and importance sampling from them."""

import pytest
import torch

from insonify_training.nn.importance import ImportanceSampler
from insonify_training.nn.mixture import MixtureLayout
from insonify_training.seeding import seed_global_rng


def build_mixture(size, output_std):
    with seed_global_rng(0):
        layout = MixtureLayout(size, max_outputs=100)
        return layout(output_std * torch.randn(1, layout.output_size))


def test_density_integrates_to_one_and_matches_the_samples():
    mixture = build_mixture(2, 0.4)
    axis = torch.linspace(-25, 25, 501)
    points = torch.cartesian_prod(axis, axis)
    masses = mixture.compute_log_density(points[None])[0].exp() * 0.1**2
    assert masses.sum() == pytest.approx(1, abs=2e-3)
    samples = mixture.sample(torch.randn(1, 50_000, 3, generator=torch.manual_seed(0)))[0]
    for statistic in (
        lambda v: v[:, 0].tanh(),
        lambda v: v.prod(dim=1).tanh(),
        lambda v: v[:, 1].cos(),
    ):
        assert statistic(samples).mean() == pytest.approx(
            float(masses @ statistic(points)), abs=0.012
        )


def test_importance_sampler_finds_narrow_modes_with_their_weights():
    modes = torch.tensor([[-1.0, 0.5, 0.0], [1.0, 0.0, -0.5]])
    std = 0.1

    def compute_log_density(points):
        exponents = -(points[:, :, None] - modes).square().sum(dim=-1) / (2 * std**2)
        return (exponents + torch.tensor([0.3, 0.7]).log()).logsumexp(dim=-1)

    generator = torch.manual_seed(0)
    sampler = ImportanceSampler(build_mixture(3, 0), compute_log_density, generator)
    samples = sampler.draw(4000, generator)
    is_second = samples[:, 0] > 0
    assert is_second.float().mean() == pytest.approx(0.7, abs=0.025)
    assert (samples - modes[is_second.long()]).std() == pytest.approx(std, rel=0.04)
    assert len(samples.unique(dim=0)) > 3800
