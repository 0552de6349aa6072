"""Nuisance parameters and repeats, from a dataset's rows to a training batch."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from insonify_sims.problem import (
    Description,
    GaussianNoise,
    InputError,
    Mirror,
    Quantity,
    decode_description,
    encode_description,
)
from insonify_training.data.dataset import Dataset
from insonify_training.data.loaders import InMemoryLoader, create_loader
from insonify_training.data.noise import add_noise
from insonify_training.data.nuisances import fit_nuisances
from insonify_training.data.repeats import draw_repeats, encode_measured_repeats
from insonify_training.engine.trainer import Trainer
from insonify_training.ood.pca import PCADetector
from insonify_training.ood.repeats import explain_disagreement
from insonify_training.seeding import create_generator
from insonify_training.settings import TrainingSettings
from insonify_training.storage.paths import Location

CPU = torch.device("cpu")
LINE = Quantity("line", "", (40,))
SCALARS = Description("scalars", Quantity.scalars(depth="mm"), LINE, GaussianNoise(0.1))
RNG = np.random.default_rng(0)
PARAMS = [
    {
        "depth": RNG.normal(),
        "gain": RNG.uniform(0, 2),
        "viscosity": 10 ** RNG.uniform(-6, 0),
        "probe": str(RNG.choice(["a", "b", "c"])),
        "is_wet": bool(RNG.integers(2)),
        "seed": int(RNG.integers(2**31)),
        "mesh": 32,
        "weights": [RNG.normal(), 1.0],
    }
    for _ in range(500)
]


def test_nuisances_are_the_varying_numbers_and_texts_besides_x():
    description = fit_nuisances(SCALARS, PARAMS)
    layout = description.covariates
    gain, viscosity, probe, is_wet = layout.nuisances
    assert (probe.choices, is_wet.choices) == (("a", "b", "c"), (False, True))
    assert (gain.is_logarithmic, viscosity.is_logarithmic) == (False, True)
    assert gain.bounds[0] == 0
    assert 2 < gain.bounds[1] < 2.1
    encoded = layout.encode_nuisances(PARAMS)
    assert encoded[:, [1, 3]].std(axis=0) == pytest.approx(0.85, abs=0.1)
    assert layout.encode_nuisances([{"probe": "c"}]).tolist() == [[0, 0, 0, 0, 0, 0, 1, 0, 0]]
    assert decode_description(encode_description(description)).covariates == layout
    assert not {"nuisances", "covariates"} & encode_description(SCALARS).keys()


def test_description_names_its_nuisances():
    built_in = replace(SCALARS, origin="built-in")
    assert not fit_nuisances(built_in, PARAMS).covariates.size
    assert not fit_nuisances(replace(SCALARS, nuisances=()), PARAMS).covariates.size
    (gain,) = fit_nuisances(replace(built_in, nuisances=["gain"]), PARAMS).covariates.nuisances
    assert gain.name == "gain"
    for name in ("gian", "depth", "weights"):
        with pytest.raises(InputError, match=f"nuisances names '{name}'.* draws gain, visc"):
            fit_nuisances(replace(SCALARS, nuisances=[name]), PARAMS)


def test_only_scalars_with_gaussian_noise_combine_repeats_by_default():
    field = replace(SCALARS, x=LINE)
    limits = [
        TrainingSettings().apply_to(description).covariates.max_repeats
        for description in (SCALARS, field, replace(SCALARS, noise=None))
    ]
    assert limits == [32, 1, 1]
    assert TrainingSettings(max_repeats=5).apply_to(field).covariates.max_repeats == 5
    with pytest.raises(InputError, match="max_repeats=5 needs network=fast and a description"):
        TrainingSettings(max_repeats=5).apply_to(replace(field, noise=None))


@pytest.mark.parametrize("max_rows", [1000, 300])
def test_revealed_nuisance_matches_its_row_despite_mirrors_and_shifts(max_rows, tmp_path):
    image = Quantity("image", "", (4, 4))
    description = Description("tilt", image, image, GaussianNoise(0.01), [Mirror()], margin=1)
    dataset = Dataset(Location.parse(tmp_path), description, 0, 1000, {}, has_nuisances=True)
    tilts = np.random.default_rng(0).uniform(1, 2, 1000)
    fields = tilts[:, None, None] * np.tile(np.arange(6.0), (6, 1))
    for start, stop in pairwise(range(0, 1001, 200)):
        span, rows = range(start, stop), fields[start:stop]
        params = [{"tilt": tilt} for tilt in tilts[start:stop]]
        dataset.get_shard_file(span).write(dataset.encode_shard(span, params, rows, rows))
    settings = TrainingSettings(width=4)
    loader = create_loader(dataset, settings, CPU, max_rows * description.row_bytes)
    loader.advance(50_000)
    trainer = Trainer(loader, settings)
    batch = trainer.batch_sampler.draw(loader.training, 1000, create_generator(CPU, 0))

    is_known = batch.covariates[:, 0] > 0
    assert is_known.float().mean() == pytest.approx(0.375, abs=0.05)
    # Only in the central, unmirrored window does the first column equal the tilt.
    rows = [{"tilt": tilt} for tilt in batch.x[is_known, 0, 0].tolist()]
    expected = trainer.description.covariates.encode_nuisances(rows)
    assert batch.covariates[is_known].numpy() == pytest.approx(expected, abs=1e-4)
    is_mirrored = batch.x[~is_known, 0, 0] > batch.x[~is_known, 0, 1]
    assert is_mirrored.float().mean() == pytest.approx(0.5, abs=0.06)


def test_checkpoint_keeps_its_covariates_and_ncsnv2_gets_none():
    image = Quantity("image", "", (8, 8))
    description = Description("a", image, image, GaussianNoise(0.1))
    x = np.random.default_rng(0).random((500, 8, 8), np.float32)

    def build_trainer(settings, params, checkpoint=None):
        loader = InMemoryLoader.from_arrays(description, x, x, settings, CPU, params)
        return Trainer(loader, settings, checkpoint)

    settings = TrainingSettings(width=4)
    for params, nuisance_count in ((PARAMS, 5), ((), 0)):
        resumed = build_trainer(
            settings, PARAMS, build_trainer(settings, params).build_checkpoint()
        )
        assert len(resumed.description.covariates.nuisances) == nuisance_count
        assert resumed.step(0.5).isfinite()
    ncsnv2 = build_trainer(replace(settings, network="ncsnv2"), PARAMS)
    assert not ncsnv2.description.covariates.size


@pytest.mark.parametrize(
    "noise", [GaussianNoise((0.1, 1)), GaussianNoise.correlated((0.1, 1), 3)], ids=["white", "red"]
)
def test_simulated_mean_and_scatter_have_the_law_of_real_repeats(noise):
    description = TrainingSettings(max_repeats=2).apply_to(replace(SCALARS, noise=noise))
    generator = create_generator(CPU, 0)
    y, covariates = draw_repeats(torch.zeros(6000, 40), description, generator)
    is_repeated = covariates[:, 1] > 0
    assert not covariates[~is_repeated].any()

    levels = 0.1 * 10 ** torch.rand(1000, 1, 1, generator=generator)
    stacks = levels * add_noise(torch.zeros(2000, 40), noise.with_level(1), generator).view(
        -1, 2, 40
    )
    measured = torch.cat([encode_measured_repeats(stack, description) for stack in stacks])

    def summarize(means, entries):
        """The scatter over the mean's noise depends on the count and the degrees of freedom."""
        ratios = np.log(10) / 2 * entries[:, 2] - means.square().mean(dim=1).log() / 2
        return np.array([*entries.mean(dim=0), entries[:, 2].std(), ratios.mean(), ratios.std()])

    expected = summarize(stacks.mean(dim=1), measured)
    assert summarize(y[is_repeated], covariates[is_repeated]) == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize(
    "noise",
    [
        GaussianNoise(0.05),
        GaussianNoise((0.05, 1)),
        GaussianNoise.correlated(0.05, 4),
        GaussianNoise(0.05, offset=3, profiles=[np.geomspace(0.1, 2, 200)]),
    ],
    ids=["white", "range", "correlated", "offset"],
)
def test_repeats_of_one_specimen_agree_and_those_of_two_do_not(noise):
    description = replace(SCALARS, y=replace(LINE, shape=200), noise=noise)
    x = np.random.default_rng(0).normal(size=(400, 1)).astype(np.float32)
    pattern = torch.linspace(0, 12, 200).sin()
    y_clean = torch.as_tensor(x) * pattern
    loader = InMemoryLoader.from_arrays(description, x, y_clean.numpy(), TrainingSettings(), CPU)
    generator = create_generator(CPU, 0)
    detector = PCADetector.fit(loader.training, loader.validation, generator)
    for index in range(60):
        level = noise.levels[index % 2]
        stack = add_noise(y_clean[[index] * (2 + index % 9)], noise.with_level(level), generator)
        stack[0, :5] = torch.nan
        assert not explain_disagreement(stack, detector)
    stack = add_noise(y_clean[[0] * 5], noise.with_level(0.05), generator)
    stack[3] += 0.4 * pattern
    assert explain_disagreement(stack, detector).startswith("repeat 4 differs")


def test_parameters_that_may_determine_x_are_no_nuisances():
    params = [{"log_depth": index / 10} for index in range(100)]
    assert fit_nuisances(SCALARS, params).covariates.nuisances
    assert not fit_nuisances(SCALARS, params, has_nuisances=False).covariates.nuisances
