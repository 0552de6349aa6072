from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

from insonify_sims.problem import GaussianNoise, Mirror, Quantity
from insonify_training.architectures.ncsnv2 import NCSNv2
from insonify_training.data.batches import DatasetSplit
from insonify_training.data.noise import add_noise
from insonify_training.diffusion.schedules import NoiseSchedule
from insonify_training.engine.batches import BatchSampler
from insonify_training.modalities.base import get_training_modality
from insonify_training.nn.heads.bernoulli import BernoulliHead
from insonify_training.nn.interfaces import Prediction
from insonify_training.nn.patching import FieldLayout, patchify, unpatchify
from insonify_training.nn.score_network import NetworkTraits
from insonify_training.seeding import create_generator
from toys import Squares, simulate_rows


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(1, 13), st.integers(1, 4)), min_size=1, max_size=3))
def test_patches_round_trip_at_any_size_and_dimension(axes):
    shape, patch = zip(*axes, strict=True)
    field = torch.arange(2.0 * np.prod(shape) * 3).view(2, *shape, 3)
    patches = patchify(field, patch)
    assert torch.equal(unpatchify(patches, patch, shape), field)
    first_patch = patches[(0,) * (1 + len(shape))].view(*patch, 3)
    overlap = tuple(slice(min(size, side)) for size, side in axes)
    assert torch.equal(first_patch[overlap], field[0][overlap])


@pytest.mark.parametrize("phases", [(2.0, 5.0), (5.0, 2.0)])
def test_bernoulli_head_applies_bayes_rule(phases):
    head = BernoulliHead(phases, FieldLayout(Quantity("x", "", (2,))))
    prior, sigma, state = torch.tensor([0.2]), torch.tensor(0.7), torch.tensor([0.9])
    high, low = ((-((state - value) ** 2) / (2 * sigma**2)).exp() for value in (1, 0))
    observation = head.observe(state, sigma, prior.logit())
    expected = prior * high / (prior * high + (1 - prior) * low)
    assert torch.allclose(head.denoise(Prediction(observation, torch.zeros(1))), expected)
    states = head.normalize(torch.tensor([phases]))
    assert states.ravel().tolist() == [0, 1]
    assert head.denormalize(states).tolist() == [list(phases)]


def test_ncsnv2_has_its_published_size():
    with torch.device("meta"):
        network = NCSNv2(Squares.create_problem().description, 128, torch.nn.Identity())
    assert round(sum(weight.numel() for weight in network.parameters()) / 1e6, 1) == 29.7


def test_noise_is_truncated_and_log_uniform_in_level(device):
    noise = GaussianNoise((0.025, 0.1), scale=0.01, cut=3.0)
    clean = torch.zeros(2000, 3000, device=device)
    # A normal law truncated at three stds has this std.
    truncated_std = 0.98658
    fixed = add_noise(clean, noise.with_level(0.05), create_generator(device, 0)) / 0.0005
    assert float(fixed.std()) == pytest.approx(truncated_std, rel=0.002)
    assert 2.99 < fixed.abs().max() < 3.001
    levels = (
        add_noise(clean, noise, create_generator(device, 0)).std(dim=1).cpu() / 0.01 / truncated_std
    )
    quantiles = levels.quantile(torch.tensor([0.01, 0.5, 0.99])).tolist()
    assert quantiles == pytest.approx([0.025, 0.05, 0.1], rel=0.05)


def test_mirror_takes_its_order_as_an_array():
    description = replace(
        Squares.create_problem().description, symmetries=[Mirror(0, np.arange(10))]
    )
    assert description.symmetries == (Mirror(0, tuple(range(10))),)


def test_batches_are_fresh_and_mirror_x_and_y_together():
    problem = Squares.create_problem()
    description = replace(problem.description, noise=GaussianNoise((0.01, 0.01)))
    split = DatasetSplit(
        description, *map(torch.tensor, simulate_rows(problem, 4)), torch.tensor([2])
    )
    generator, shape = create_generator("cpu", 0), torch.Size([3])
    modality, traits = get_training_modality(description), NetworkTraits(floats_per_pixel=1)
    sampler = BatchSampler(modality, traits, NoiseSchedule(8, 1, 4), shape)
    first, second = (sampler.draw(split, 64, generator) for _ in range(2))
    assert len(first.x.unique(dim=0)) == 2
    assert (first.y - first.x / 3).abs().max() < 0.06
    assert len(torch.cat([first.y, second.y]).unique(dim=0)) == 128
    assert first.sigma.unique().tolist() == pytest.approx([1, 2, 4, 8])
