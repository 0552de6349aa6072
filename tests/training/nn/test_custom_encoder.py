"""A user's encoder in training, checkpoints and stored models."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from insonify_sims.problem import Description, GaussianNoise, InputError, Quantity
from insonify_training.data.loaders import InMemoryLoader
from insonify_training.engine.checkpoint import Checkpoint
from insonify_training.engine.loop import run_training
from insonify_training.engine.trainer import Trainer
from insonify_training.model import ScoreModel
from insonify_training.nn.features.custom import CustomEncoder, list_custom_modules
from insonify_training.serialization.architectures import build_network
from insonify_training.serialization.weights import encode_weights
from insonify_training.settings import Budget, TrainingSettings
from insonify_training.storage.paths import Location
from stored_files import STORED
from toys import Waves, compute_rms, simulate_measurements, simulate_rows

WAVES = Waves.create_problem().description
CPU = torch.device("cpu")


class MixedEncoder(nn.Module):
    """Has frozen, normalized, dropped-out, tied, complex and unused parameters."""

    def __init__(self, description):
        super().__init__()
        self.frozen = nn.Sequential(nn.Linear(description.y.float_count, 16), nn.BatchNorm1d(16))
        self.frozen.requires_grad_(False).eval()
        self.hidden = nn.Linear(16, 16)
        self.tied = self.hidden
        self.normalization = nn.BatchNorm1d(16)
        self.dropout = nn.Dropout(0.1)
        self.gain = nn.Parameter(torch.ones(16, dtype=torch.complex64))
        self.unused = nn.Linear(2, 2)

    def forward(self, y):
        assert y.isfinite().all()
        hidden = self.dropout(self.normalization(self.hidden(self.frozen(y.flatten(1)) + 50)))
        return (self.tied(hidden) * self.gain).real


class ImageEncoder(nn.Sequential):
    def __init__(self, description):
        layers = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4)
        super().__init__(nn.Unflatten(1, (1, -1)), *layers)


class SequenceEncoder(nn.Module):
    """Has a recurrent, a parametrized and a lazy layer, and a random constant outside its state."""

    def __init__(self, description, batch_first=True):
        super().__init__()
        self.order = torch.randperm(description.y.shape[-1]).tolist()
        self.lstm = nn.LSTM(len(self.order), 4, batch_first=batch_first)
        self.hidden = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.output = nn.LazyLinear(3)

    def forward(self, y):
        states, _ = self.lstm(y[..., self.order])
        return self.output(self.hidden(states).flatten(1))


class FunctionEncoder(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, y):
        return self.function(y.flatten(1))


def build_unseeded_encoder(description):
    gain = np.random.default_rng().uniform(-1, 1, description.y.float_count)
    return FunctionEncoder(lambda y: y * y.new_tensor(gain))


def build_unscaled_encoder(description):
    layer = nn.Linear(description.y.float_count, 4)
    return nn.Sequential(FunctionEncoder(lambda y: 1e-6 * y), layer)


def build_flattening_encoder(description):
    return nn.Flatten()


def create_trainer(build, device=CPU, row_count=128, checkpoint=None, description=WAVES, **values):
    settings = TrainingSettings(**{"width": 8, "batch_size": 16} | values)
    rows = simulate_rows(Waves.create_problem(), row_count)
    loader = InMemoryLoader.from_arrays(description, *rows, settings, device)
    return Trainer(loader, settings, checkpoint, CustomEncoder(build, build.__name__))


def get_module(network):
    (module,) = list_custom_modules(network)
    return module


def test_frozen_layers_stay_fixed_and_batch_statistics_reach_the_model(device):
    trainer = create_trainer(MixedEncoder, device, missing=0.3)
    module = get_module(trainer.network)
    frozen = {name: tensor.clone() for name, tensor in module.frozen.state_dict().items()}
    initial_weight = module.hidden.weight.detach().clone()
    module.normalization.reset_running_stats()
    get_module(trainer.ema.network).normalization.reset_running_stats()
    run_training(trainer, Budget(steps=60))
    averaged = get_module(trainer.ema.network)
    torch.testing.assert_close(averaged.frozen.state_dict(), frozen, rtol=0, atol=0)
    assert not torch.equal(averaged.hidden.weight, initial_weight)
    expected_mean = module.normalization.running_mean
    assert (averaged.normalization.running_mean - expected_mean).norm() < 0.2 * expected_mean.norm()


def test_resumed_run_with_dropout_matches_uninterrupted_run(tmp_path):
    uninterrupted = create_trainer(MixedEncoder)
    for step in range(6):
        uninterrupted.step(0.1)
        if step == 2:
            uninterrupted.build_checkpoint().save(Location.parse(tmp_path))
    resumed = create_trainer(MixedEncoder, checkpoint=Checkpoint.load(Location.parse(tmp_path)))
    for _ in range(3):
        resumed.step(0.1)
    expected, actual = (encode_weights(run.ema.network) for run in (uninterrupted, resumed))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("build", [MixedEncoder, ImageEncoder, SequenceEncoder])
def test_loaded_and_unpickled_models_give_the_same_samples(build, device, tmp_path):
    trainer = create_trainer(build, device, seed=1)
    run_training(trainer, Budget(steps=3))
    model, y = trainer.build_model(), simulate_measurements(Waves, 2)
    model.save(tmp_path)
    loaded = ScoreModel.load(tmp_path, device, lambda record: model.encoder)
    unpickled = pickle.loads(pickle.dumps(model))
    unpickled.network.to(device)
    for other in (model, loaded, unpickled):
        assert torch.equal(other.sample(y, 3, 0), model.sample(y, 3, 0))
    with pytest.raises(InputError, match=f"trained with the encoder {build.__name__}"):
        ScoreModel.load(tmp_path)
    other_encoder = CustomEncoder(build_flattening_encoder, "flatten")
    with pytest.raises(InputError, match="flatten has other layers"):
        ScoreModel.load(tmp_path, device, lambda record: other_encoder)


def test_encoder_with_the_same_layers_and_other_code_is_refused(tmp_path):
    create_trainer(build_flattening_encoder).build_model().save(tmp_path)
    other_encoder = CustomEncoder(lambda description: FunctionEncoder(torch.tanh), "tanh")
    with pytest.raises(InputError, match="tanh computes other values"):
        ScoreModel.load(tmp_path, CPU, lambda record: other_encoder)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda description: SequenceEncoder(description, batch_first=False),
            "others in its batch",
        ),
        (lambda description: FunctionEncoder(lambda y: y / y.abs().max()), "others in its batch"),
        (lambda description: FunctionEncoder(torch.squeeze), "for a batch of 1 it returned"),
        (build_unseeded_encoder, "register_buffer"),
        (build_unscaled_encoder, "scale y to order one"),
    ],
)
def test_encoder_that_would_give_a_wrong_posterior_is_refused_before_training(
    build, message, device
):
    with pytest.raises(InputError, match=message):
        create_trainer(build, device)


def test_relative_measurement_reaches_the_encoder_without_its_offset():
    description = replace(WAVES, relative=True)
    trainer = create_trainer(build_flattening_encoder, description=description)
    run_training(trainer, Budget(steps=5))
    model, y = trainer.build_model(), simulate_measurements(Waves, 1)
    torch.testing.assert_close(model.sample(y + 40, 3, 0), model.sample(y, 3, 0), rtol=0, atol=1e-2)


@pytest.mark.parametrize(
    ("build", "network", "message"),
    [
        (lambda description: None, "fast", "must return a torch.nn.Module, got NoneType"),
        (lambda description: nn.Identity(), "fast", r"\[batch, channels, 6, 10\].*\(2, 6, 10\)"),
        (lambda description: nn.Linear(7, 3), "fast", r"shape \(2, 6, 10\).*cannot be multiplied"),
        (lambda description: nn.GRU(10, 3), "fast", "must return a tensor .* got tuple"),
        (build_flattening_encoder, "ncsnv2", "needs network=fast"),
    ],
)
def test_invalid_encoder_is_refused_with_its_cause(build, network, message):
    architecture = {"network": network, "width": 4}
    with pytest.raises(InputError, match=message):
        build_network(WAVES, architecture, encoder=CustomEncoder(build, "Net"))


@pytest.mark.parametrize("name", ["spectrum", "phase"])
def test_encoder_is_refused_where_any_scale_of_y_is_valid(name):
    description = ScoreModel.load(STORED / "models" / name, "cpu").description
    encoder = CustomEncoder(build_flattening_encoder, "Net")
    with pytest.raises(InputError, match="must accept y at any scale"):
        build_network(description, {"network": "fast", "width": 4}, encoder=encoder)


@pytest.mark.slow
def test_field_posterior_through_batch_norm_matches_closed_form(device):
    trainer = create_trainer(ImageEncoder, device, 4000, width=16, batch_size=64)
    run_training(trainer, Budget(steps=800))
    y = simulate_measurements(Waves, 8)
    mean, std = np.stack([Waves.compute_posterior(measurement) for measurement in y], axis=1)
    samples = trainer.build_model().sample(y, 400, 0).numpy()
    assert compute_rms(samples.mean(axis=1) - mean) < 0.3 * compute_rms(std)
    assert compute_rms(samples.std(axis=1)) == pytest.approx(compute_rms(std), rel=0.15)


@pytest.mark.slow
def test_scalar_posterior_from_tiny_units_matches_closed_form(device):
    rng, unit, count = np.random.default_rng(0), 1e-9, 16
    x = rng.normal(size=(4000, 1)).astype(np.float32)
    y = Quantity("displacement", "m", (count,))
    description = Description("mean", Quantity.scalars(a=""), y, GaussianNoise(0.2, scale=unit))
    settings = TrainingSettings(width=8)
    y_clean = unit * x.repeat(count, axis=1)
    loader = InMemoryLoader.from_arrays(description, x, y_clean, settings, device)
    trainer = Trainer(loader, settings, encoder=CustomEncoder(build_flattening_encoder, "flatten"))
    run_training(trainer, Budget(steps=400))
    measured = 0.7 + 0.2 * rng.normal(size=(4, count))
    precision = 1 + count / 0.2**2
    samples = trainer.build_model().sample(np.float32(unit * measured), 1000, 0).numpy()[..., 0]
    errors = samples.mean(axis=1) - measured.sum(axis=1) / 0.2**2 / precision
    assert compute_rms(errors) < 0.3 * precision**-0.5
    assert samples.std(axis=1) == pytest.approx(precision**-0.5, rel=0.15)
