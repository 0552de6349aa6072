"""The support that the network for scalars learns from training rows."""

import numpy as np
import pytest
import torch

from insonify_sims.problem import Quantity
from insonify_training.nn.scalar_codec import ScalarCodec

ROW_COUNT = 3000


def draw_columns(rng):
    simplex = rng.dirichlet([1, 2, 3], ROW_COUNT).T
    smaller, larger = np.sort(rng.uniform(size=(2, ROW_COUNT)), axis=0)
    return {
        "constant": np.full(ROW_COUNT, 3.3),
        "choice": rng.choice([0.7, 70.0, 200.5], ROW_COUNT),
        "count": rng.integers(1, 100, ROW_COUNT),
        "clipped": rng.normal(size=ROW_COUNT).clip(0),
        "spike": rng.normal(size=ROW_COUNT) * (rng.random(ROW_COUNT) < 0.5),
        "decades": 10 ** rng.uniform(-3, 3, ROW_COUNT),
        "modulus": rng.uniform(1e9, 3e9, ROW_COUNT),
        "smaller": smaller,
        "larger": larger,
        **{f"fraction{index}": column for index, column in enumerate(simplex)},
    }


@pytest.fixture(scope="module")
def fitted():
    columns = draw_columns(np.random.default_rng(0))
    values = torch.tensor(np.stack(list(columns.values()), axis=1), dtype=torch.float32)
    codec = ScalarCodec(Quantity.scalars(**dict.fromkeys(columns, "")))
    codec.fit(values)
    return codec, values, list(columns)


def test_training_rows_have_unit_scale_and_decode_to_themselves(fitted):
    codec, values, _ = fitted
    uniform = torch.rand(values.shape, generator=torch.Generator().manual_seed(0))
    states = codec.encode(values, uniform.clamp(1e-3, 1 - 1e-3))
    assert ((states.std(dim=0) > 0.1) & (states.std(dim=0) < 2)).all()
    torch.testing.assert_close(codec.decode(states), values, rtol=1e-4, atol=1e-5)
    assert codec.is_supported(states, codec.decode(states)).float().mean() > 0.995


def test_any_state_decodes_into_the_support(fitted):
    codec, _, names = fitted
    states = codec.reflect(2 * torch.randn(20_000, len(names), generator=torch.manual_seed(0)))
    decoded = codec.decode(states)
    columns = dict(zip(names, decoded[codec.is_supported(states, decoded)].T, strict=True))
    assert len(columns["count"]) > 1000
    assert (columns["constant"] == 3.3).all()
    assert torch.equal(columns["choice"].unique(), torch.tensor([0.7, 70.0, 200.5]))
    assert set(columns["count"].tolist()) == set(range(1, 100))
    assert columns["clipped"].min() == 0
    assert (columns["clipped"] == 0).float().mean() > 0.02
    assert (columns["spike"] == 0).float().mean() > 0.02
    assert 1e-3 <= columns["decades"].min() < columns["decades"].max() <= 1e3
    assert 1e9 <= columns["modulus"].min() < columns["modulus"].max() <= 3e9
    assert (columns["smaller"] <= columns["larger"]).all()
    fractions = torch.stack([columns[f"fraction{index}"] for index in range(3)])
    assert fractions.min() >= 0
    assert (fractions.sum(dim=0) - 1).abs().max() < 1e-6


@pytest.mark.parametrize("seed", range(8))
def test_every_class_of_a_one_hot_x_is_supported(seed):
    values = torch.eye(3)[torch.randint(3, (500,), generator=torch.manual_seed(seed))]
    codec = ScalarCodec(Quantity.scalars(steel="", brass="", lead=""))
    codec.fit(values)
    states = codec.encode(values, torch.full_like(values, 0.5))
    assert torch.equal(codec.decode(states), values)
    assert codec.is_supported(states, codec.decode(states)).all()


def test_independent_normal_scalars_get_no_constraint():
    values = torch.randn(ROW_COUNT, 8, generator=torch.manual_seed(0)) + torch.arange(8)
    codec = ScalarCodec(Quantity.scalars(**dict.fromkeys("abcdefgh", "")))
    codec.fit(values)
    assert not (codec.is_dependent | codec.is_integer | codec.is_discrete).any()
    assert not codec.is_ordered.any()
    assert (codec.bounds.abs() > 3.2).all()
