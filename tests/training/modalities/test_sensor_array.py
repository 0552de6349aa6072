from dataclasses import replace

import numpy as np
import pytest
import torch

from insonify_sims.problem import InputError
from insonify_training.data.loaders import InMemoryLoader
from insonify_training.data.masking import mask_randomly
from insonify_training.engine.calibration import compute_dispersion_ratio
from insonify_training.engine.loop import run_training
from insonify_training.engine.trainer import Trainer
from insonify_training.modalities.sensor_array.beamforming import Beamformer
from insonify_training.model import ScoreModel
from insonify_training.seeding import create_generator
from insonify_training.serialization.architectures import build_network
from insonify_training.settings import Budget, TrainingSettings
from toys import Echoes, Squares, compute_rms, simulate_measurements, simulate_rows

ECHOES = Echoes.create_problem().description


@pytest.mark.parametrize("toy", [Echoes, Squares])
@pytest.mark.slow
def test_model_matches_exact_posterior_with_and_without_missing_values(toy, device, tmp_path):
    problem, settings = toy.create_problem(), TrainingSettings(missing=0.6, width=24)
    trainer = Trainer(
        InMemoryLoader.from_arrays(
            problem.description, *simulate_rows(problem, 4000), settings, device
        ),
        settings,
    )
    run_training(trainer, Budget(steps=900))
    trainer.build_final_model().save(tmp_path)
    model, complete = ScoreModel.load(tmp_path, device), simulate_measurements(toy, 16)
    masked = complete.copy()
    masked[..., ::2] = np.nan
    widths = []
    for y in (complete, masked):
        mean, std = np.stack([toy.compute_posterior(measurement) for measurement in y], axis=1)
        samples = model.sample(y, 200, 0).numpy()
        widths.append(compute_rms(samples.std(axis=1)))
        assert compute_rms(samples.mean(axis=1) - mean) < 0.3 * compute_rms(std)
        assert widths[-1] == pytest.approx(compute_rms(std), rel=0.12)
    assert widths[1] > 1.05 * widths[0]


def test_images_sum_to_plain_back_propagation():
    beamformer, y = Beamformer(ECHOES.array, ECHOES.x), simulate_measurements(Echoes, 2)
    y[1, :, 3] = np.nan
    images, fractions = beamformer(torch.tensor(y))
    steering = np.stack([*ECHOES.array.steering(beamformer.points)])
    expected = np.einsum("bfs,fsp->pb", np.nan_to_num(y), steering)
    assert np.allclose(torch.complex(*images.sum(dim=(1, 2))), expected, atol=1e-3)
    assert fractions[..., 0].min() == 1
    assert 0.7 < fractions[..., 1].mean() < 0.95


def test_every_test_time_augmentation_is_inverted():
    network = build_network(ECHOES, {"network": "fast", "width": 8})
    x = torch.tensor(Echoes.fields[3:4]).float()
    condition = network.encode_augmented(torch.tensor(simulate_measurements(Echoes, 1)), 8)
    mirrored = torch.where(condition.is_mirrored[:, None, None], x.flip(1), x)
    states = network.encoder.shift_states(network.normalize(mirrored), condition.shifts)
    assert len(states.unique(dim=0)) > 4
    certain = replace(condition, estimate=100 * (states - 0.5))
    assert torch.equal(network.decode_samples(states, torch.ones(1), certain), x.expand(8, -1, -1))


def test_masks_drop_sensors_and_frequencies_up_to_the_limit():
    description = replace(Squares.create_problem().description, missing=0.5)
    description = replace(description, y=replace(description.y, shape=(40, 60)), symmetries=())
    is_missing = mask_randomly(
        torch.zeros(2000, 40, 60), description, create_generator("cpu", 0)
    ).isnan()
    fractions = is_missing.float().mean(dim=(1, 2))
    assert float((fractions == 0).float().mean()) == pytest.approx(0.4, abs=0.04)
    assert float(fractions.quantile(0.97)) == pytest.approx(0.48, abs=0.04)
    for axis in (1, 2):
        assert (is_missing.all(dim=axis).float().mean(dim=1) > 0.3).sum() > 50


@pytest.mark.parametrize(("limit", "message"), [(0, "whole measurements"), (0.1, "at most 10%")])
def test_more_missing_values_than_in_training_are_refused(limit, message):
    y = simulate_measurements(Echoes, 1)
    y[0, 1, 2:] = complex(0, np.nan)
    with pytest.raises(InputError, match=rf"NaN in 25%.*\[1, 2\].*{message}.*missing=0.3"):
        replace(ECHOES, missing=limit).require_missing_within_limit(y)
    replace(ECHOES, missing=0.25).require_missing_within_limit(y)


def test_ncsnv2_stacks_parts_as_channels_and_repeats_one_frequency():
    top_view = ECHOES.with_view("top")
    y = torch.tensor(top_view.crop_to_view(simulate_measurements(Echoes, 1)))
    channels = build_network(top_view, {"network": "ncsnv2", "width": 4}).encode(y).channels
    assert channels.shape == (1, 2, 6, 10)
    assert torch.equal(channels[0, :, :, 0], torch.view_as_real(y[0, 0])[:, None].expand(2, 6))
    assert top_view.symmetries[0].y_columns == (3, 2, 1, 0)


@pytest.mark.parametrize(("factor", "low", "high"), [(1, 0.98, 1.02), (1.3, 1.18, 1.3)])
def test_dispersion_ratio_measures_posterior_narrowness(factor, low, high):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(20_000, 17)) * rng.lognormal(size=(20_000, 1))
    values[:, 0] *= factor
    assert low < compute_dispersion_ratio(values) < high


def test_directions_are_equal_for_arrays_behind_and_in_front():
    behind = replace(ECHOES.array, direction=(1.0, 0.0))
    front, back = (Beamformer(array, ECHOES.x).directions for array in (ECHOES.array, behind))
    assert np.allclose(front, back)
