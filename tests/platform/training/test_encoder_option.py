"""`--encoder` in the commands that train and load a model."""

import json
import sys

import cloudpickle
import numpy as np
import pytest

import insonify
from insonify.simulation import user_code
from insonify.tuning.runner import SearchResult, Tuner
from local_service import TOKEN, run_local_service
from stored_files import STORED

DATASET = STORED / "datasets" / "imported"
ENCODER_SOURCE = """
from torch import nn

from sizes import WIDTH


class Net(nn.Sequential):
    def __init__(self, description):
        frozen = nn.Linear(description.y.float_count, WIDTH).requires_grad_(False)
        super().__init__(nn.Flatten(), frozen, nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 4))
        self[1].unused = nn.Linear(2, 2)
"""
TRAIN = f"train {DATASET} --steps 3 --set width=4 --set batch_size=8 --encoder net.py:Net"


@pytest.fixture(autouse=True)
def encoder_file(tmp_path):
    (tmp_path / "sizes.py").write_text("WIDTH = 8\n")
    (tmp_path / "net.py").write_text(ENCODER_SOURCE)
    return tmp_path / "net.py"


def test_encoder_is_loaded_only_from_an_unchanged_named_file(
    encoder_file, command, failing_command, monkeypatch
):
    command(f"{TRAIN} --name encoded")
    model = insonify.load("encoded")
    y = model.ood_detector.get_example(0).numpy()
    expected = model.sample(y, 3, seed=0, warn=False).samples
    np.save("y.npy", y)
    model.save("exported")

    sample = "sample exported y.npy -n 3 --seed 0 -o out.npz"
    assert "Error: The model was trained with the encoder net.py:Net" in failing_command(sample)
    command(f"{sample} --encoder net.py:Net")
    assert np.array_equal(np.load("out.npz")["samples"], expected)
    with run_local_service(["exported"], encoder="net.py:Net") as service:
        served = insonify.Client(service.url, token=TOKEN).sample(y, 3, seed=0, warn=False)
    assert np.array_equal(served.samples, expected)

    # As in a worker, which has not imported the file.
    pickled = cloudpickle.dumps(model)
    with monkeypatch.context() as patch:
        patch.setattr(user_code, "_objects_by_bundle", {})
        for name in [name for name in sys.modules if name.startswith("_user_code_")]:
            patch.delitem(sys.modules, name)
        copy = cloudpickle.loads(pickled)
    assert np.array_equal(copy.sample(y, 3, seed=0, warn=False).samples, expected)

    encoder_file.write_text(ENCODER_SOURCE + "# A comment changes nothing.\n")
    insonify.load("encoded")
    encoder_file.write_text(ENCODER_SOURCE.replace("nn.Linear(2, 2)", "nn.Identity()"))
    assert "differs from that of net.py:Net" in failing_command("sample encoded y.npy -o out.npz")
    encoder_file.unlink()
    with pytest.raises(insonify.InputError, match=r"net\.py, which no longer exists"):
        insonify.load("encoded")


def test_tuned_model_directory_registers_none_of_its_code_paths(command, tmp_path, monkeypatch):
    def return_model_as_tuned(tuner, samplers):
        return SearchResult(study_names=[], tuned_model=tuner.model.core)

    command(f"{TRAIN} --name original")
    insonify.load("original").save("exported")
    header_path = tmp_path / "exported" / "model.json"
    header = json.loads(header_path.read_text())
    header["architecture"]["encoder"]["source"] = "other.py:Net"
    header["training"]["source"] = "other.py:problem"
    header_path.write_text(json.dumps(header))
    (tmp_path / "other.py").write_text("raise RuntimeError('must not run')")
    monkeypatch.setattr(Tuner, "tune_samplers", return_model_as_tuned)
    monkeypatch.setattr("insonify.tuning.api.write_report", lambda *_: [])
    monkeypatch.setattr("insonify.tuning.api.plot_trials", lambda *_: None)

    insonify.tune("exported", name="adopted", dataset=DATASET, encoder="net.py:Net")

    model = insonify.load("adopted")
    assert model.core.encoder.source == f"{tmp_path}/net.py:Net"
    assert model.resolve_problem() is None


def test_encoder_is_rejected_for_a_model_without_one(encoder_file):
    with pytest.raises(insonify.InputError, match="no given model was trained with one"):
        insonify.load(STORED / "models" / "scalar", encoder=f"{encoder_file}:Net")


@pytest.mark.slow
@pytest.mark.ray
def test_encoder_trains_on_two_workers_and_evaluates(command, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 2))
    np.savez("pairs.npz", x=x, y=np.tile(x, 3) + 0.1 * rng.normal(size=(400, 6)))
    command("import pairs.npz -o data")
    command(f"{TRAIN.replace(str(DATASET), 'data')} --name two-workers --workers 2")
    insonify.load("two-workers").save("exported")
    evaluate = "evaluate exported --dataset data --encoder net.py:Net --set samples=20 --json"
    assert json.loads(command(evaluate))["metrics"]
