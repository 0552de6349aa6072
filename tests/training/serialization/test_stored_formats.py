"""Released datasets and models open unchanged, whatever the Python names are now."""

import hashlib
import json
from dataclasses import dataclass, replace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from insonify_sims.problem import Schema, StorageError, encode_description, map_names
from insonify_training.data.dataset import Dataset
from insonify_training.engine.optimizers import build_optimizers
from insonify_training.model import ScoreModel
from insonify_training.serialization import weights
from insonify_training.serialization.records import TRAINING_SETTINGS, decode_training_settings
from insonify_training.storage.paths import Location
from stored_files import DATASET_NAMES, DIGESTS, MODEL_NAMES, STORED


def read_json(path):
    return json.loads(path.read_text())


def load_stored_model(name):
    return ScoreModel.load(STORED / "models" / name, "cpu")


@pytest.mark.parametrize("name", DATASET_NAMES)
def test_dataset_keeps_its_digest_and_is_written_back_unchanged(name, tmp_path):
    dataset = Dataset.open(STORED / "datasets" / name)
    assert dataset.digest == DIGESTS["datasets"][name]
    rows, copy = dataset.read(), replace(dataset, folder=Location.parse(tmp_path))
    assert rows.x.shape == (dataset.size, *dataset.description.stored.x.shape)
    copy.write_manifest()
    assert read_json(tmp_path / "_manifest.json") == read_json(dataset.path / "_manifest.json")


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_gives_its_recorded_samples(name, monkeypatch):
    # They were recorded without bf16.
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    model, expected = load_stored_model(name), dict(np.load(STORED / "models" / f"{name}.npz"))
    y, typicality = torch.tensor(expected.pop("y"))[None], expected.pop("typicality")
    p_value = model.ood_detector.compute_scores(y).p_value
    assert float(p_value) == pytest.approx(typicality, abs=0.005)
    assert expected
    for sampler, samples in expected.items():
        actual = model.sample(y, 3, 1, replace(model.sampler, sampler=sampler))[0].numpy()
        # Each channel has its own unit. Another CPU's rounding may flip a two-valued pixel.
        x = model.description.x
        errors, parts = np.abs(x.as_parts(actual - samples)), x.as_parts(samples).swapaxes(0, 1)
        scales = np.ptp(parts.reshape(len(parts), -1), axis=1).reshape(-1, *[1] * len(x.grid))
        assert np.mean(errors > 1e-3 * scales) < 0.01


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_is_written_back_unchanged(name, tmp_path):
    model = load_stored_model(name)
    model.save(tmp_path)
    # The header holds the checksum of the weights.
    assert read_json(tmp_path / "model.json") == read_json(STORED / "models" / name / "model.json")
    settings = decode_training_settings(model.training["settings"])
    assert json.loads(json.dumps(TRAINING_SETTINGS.encode(settings))) == model.training["settings"]
    assert settings.architecture == model.architecture


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_optimizers_keep_their_parameters_in_checkpoint_order(name):
    model = load_stored_model(name)
    keys = {id(member.value): member.key for member in weights.iterate_members(model.network)}
    settings = decode_training_settings(model.training["settings"])
    groups = [
        [keys[id(parameter)] for parameter in optimizer.param_groups[0]["params"]]
        for optimizer in build_optimizers(model.network, settings, 70)
    ]
    digest = hashlib.sha256(json.dumps(groups).encode()).hexdigest()[:16]
    assert digest == DIGESTS["optimizer_groups"][name]
    for module in model.network.modules():
        if type(module).__module__.startswith("insonify") and module.state_dict():
            assert type(module) in weights.MODULE_KEYS


def test_renamed_and_reordered_attributes_keep_their_stored_keys(monkeypatch):
    class Renamed(nn.Module):
        def __init__(self):
            super().__init__()
            self.projection, self.decoder = nn.Linear(3, 1), nn.Sequential(nn.Linear(2, 3))

    table = map_names(("decoder", "painter"), ("projection", "output"))
    monkeypatch.setitem(weights.MODULE_KEYS, Renamed, table)
    first, second = Renamed(), Renamed()
    stored = safetensors.torch.load(safetensors.torch.save(weights.encode_weights(first)))
    keys = [member.key for member in weights.iterate_members(first) if member.key in stored]
    assert keys == ["painter.0.weight", "painter.0.bias", "output.weight", "output.bias"]
    weights.load_weights(second, stored)
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)
    first.extra = nn.Linear(1, 1)
    with pytest.raises(TypeError, match=r"extra\.weight has no stored key"):
        weights.encode_weights(first)


def test_renamed_and_added_fields_keep_the_stored_record():
    @dataclass
    class Renamed:
        std: float
        gain: float = 1.0

    schema = Schema(Renamed, "Noise", map_names(("std", "spread"), "gain"), added=["gain"])
    assert schema.encode(Renamed(0.5)) == {"spread": 0.5}
    assert repr([schema.format_record(Renamed(0.5))]) == "[Noise(spread=0.5)]"
    assert schema.decode(schema.encode(Renamed(0.5, 2.0))) == Renamed(0.5, 2.0)
    with pytest.raises(TypeError, match=r"differ in \['gain'\]"):
        Schema(Renamed, "Noise", map_names(("std", "spread")))


@pytest.mark.parametrize("change", [{"noise": {"std": 1}}, {"future_key": 1}])
def test_unknown_keys_are_reported_as_damage(change, tmp_path):
    dataset = Dataset.open(STORED / "datasets" / "line")
    manifest = read_json(dataset.path / "_manifest.json")
    manifest["description"] = encode_description(dataset.description) | change
    (tmp_path / "_manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(StorageError, match="damaged"):
        Dataset.open(tmp_path)
