"""Released datasets, models and workspaces can be extended, trained on and resumed."""

import gzip
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import insonify
from in_process import run_workers_in_process
from insonify.core.config import read_settings, validate_settings
from insonify.structural_design.case_loader import BUILTIN_CASE_DIRECTORY, SETTINGS_CLASSES
from insonify.structural_design.work_key import compute_study_key
from insonify.tuning.api import compute_tuning_key
from insonify_sims.design.case import Case
from insonify_training.data.loaders import create_loader
from insonify_training.engine.checkpoint import Checkpoint
from insonify_training.engine.loop import run_training
from insonify_training.engine.trainer import Trainer
from insonify_training.serialization.records import decode_training_settings
from insonify_training.serialization.weights import encode_weights
from insonify_training.settings import Budget
from insonify_training.storage.paths import Location
from stored_files import DATASET_NAMES, DIGESTS, MODEL_NAMES, STORED

CPU = torch.device("cpu")
TRAINING_ROWS = 70


def get_problem_reference(description):
    if description.origin == "built-in":
        return description.name
    return f"{STORED}/user_problems.py:{description.name}"


def extend_dataset(directory, row_count):
    description = insonify.Dataset.open(directory).description
    problem = get_problem_reference(description)
    return insonify.generate(problem, row_count, directory, settings=description.settings)


@pytest.fixture(scope="module")
def datasets(workspace, tmp_path_factory):
    """Copies of the stored datasets, extended to the rows that the stored models had."""
    directory = tmp_path_factory.mktemp("stored") / "datasets"
    shutil.copytree(STORED / "datasets", directory)
    with run_workers_in_process():
        for name in set(DATASET_NAMES) - {"imported"}:
            extend_dataset(directory / name, TRAINING_ROWS)
    return {name: insonify.Dataset.open(directory / name) for name in DATASET_NAMES}


@pytest.fixture
def stored_workspace(tmp_path, monkeypatch):
    directory = shutil.copytree(STORED / "workspace", tmp_path / "workspace")
    database = gzip.decompress((directory / "mlflow.db.gz").read_bytes())
    (directory / "mlflow.db").write_bytes(database)
    monkeypatch.setenv("INSONIFY_HOME", str(directory))
    return directory


@pytest.mark.parametrize("name", DATASET_NAMES)
def test_extension_keeps_the_stored_rows(datasets, name):
    stored = insonify.Dataset.open(STORED / "datasets" / name)
    extended = datasets[name]
    assert (extended.size, extended.description) == (TRAINING_ROWS, stored.description)
    assert np.array_equal(extended.read().y[: stored.size], stored.read().y)


def test_rows_with_stored_noise_are_the_same_when_solved_again(tmp_path):
    stored = insonify.Dataset.open(STORED / "datasets" / "scalars")
    shutil.copytree(stored.path, tmp_path, dirs_exist_ok=True)
    max(tmp_path.glob("*.parquet")).unlink()
    rows = extend_dataset(tmp_path, 80).read()
    assert np.allclose(rows.y[:TRAINING_ROWS], stored.read().y, rtol=1e-6)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_stored_settings_train_the_same_architecture_on_the_same_dataset(datasets, name):
    stored = insonify.load(STORED / "models" / name, "cpu").core
    digest = stored.training["dataset"]
    (dataset,) = [candidate for candidate in datasets.values() if candidate.digest == digest]
    settings = decode_training_settings(stored.training["settings"])
    trainer = Trainer(create_loader(dataset, settings, CPU, 2**30), settings)
    run_training(trainer, Budget(steps=2))
    model = trainer.build_final_model()
    assert model.description == stored.description
    if not stored.description.x.grid:
        assert model.architecture["recipe"] == "scalar_mixture"
    elif name.startswith("grid-two-valued"):
        assert model.architecture["field"]["phases"] == list(stored.description.x.phases)
    else:
        assert encode_weights(model.network).keys() == encode_weights(stored.network).keys()
    assert model.sample(model.ood_detector.get_example(0)[None], 2, 0).isfinite().all()


@pytest.mark.parametrize("name", ["grid-wiener", "array-two-valued", "phase", "spectrum", "ncsnv2"])
def test_model_finds_its_built_in_problem(name):
    model = insonify.load(STORED / "models" / name)
    assert model.resolve_problem().description.settings == model.description.settings


def test_workspace_keeps_its_registry(stored_workspace):
    (version,) = insonify.models()
    assert (version["name"], version["aliases"]) == ("finished", ["production"])
    model = insonify.load("finished@production")
    assert model.sample(model.ood_detector.get_example(0), 3).samples.shape == (3, 2)


def test_checkpoint_is_restored_exactly_and_resumed(stored_workspace, latest_run):
    (directory,) = stored_workspace.glob("checkpoints/interrupted-*")
    stored = Checkpoint.load(Location.parse(directory))
    dataset = STORED / "datasets" / "scalars"
    settings = decode_training_settings(insonify.load("finished").core.training["settings"])
    loader = create_loader(insonify.Dataset.open(dataset), settings, CPU, 2**30)
    restored = Trainer(loader, settings, stored).build_checkpoint()
    torch.testing.assert_close(restored.tensors, stored.tensors, rtol=0, atol=0)
    assert restored.metadata.pop("architecture")["recipe"] == "scalar"
    assert restored.metadata | {"budget": stored.metadata["budget"]} == stored.metadata

    run_id = latest_run("train interrupted")[1].info.run_id
    steps = stored.metadata["steps"] + 2
    overrides = {"width": 4, "batch_size": 8}
    model = insonify.train(dataset, "interrupted", steps=steps, settings=overrides)
    assert model.core.training["steps"] == steps
    resumed = latest_run("train interrupted")[1].info
    assert (resumed.run_id, resumed.status, directory.exists()) == (run_id, "FINISHED", False)


def test_tuning_study_keeps_its_key():
    model = insonify.load(STORED / "models" / "grid-imported", "cpu")
    search_settings = {"cases": 10, "samples": 4, "max_evaluations": 16}
    key = compute_tuning_key(
        model.core, "sampling", search_settings, 0, None, DIGESTS["datasets"]["imported"]
    )
    assert key == DIGESTS["work_keys"]["tune grid-imported"]


@pytest.mark.parametrize(("kind", "name"), [("material", "sound"), ("shape", "plate")])
def test_design_study_keeps_its_key(kind, name):
    values = read_settings(Path(BUILTIN_CASE_DIRECTORY, f"{name}.toml"), None)
    settings = {key: values.pop(key, {}) for key in SETTINGS_CLASSES}[kind]
    # Fixed arrays, since another release of gmsh may generate another mesh.
    mesh = SimpleNamespace(nodes=np.arange(3), cells=np.arange(3), groups={"all": np.arange(3)})
    study = SimpleNamespace(
        case=validate_settings(Case, values),
        settings=validate_settings(SETTINGS_CLASSES[kind], settings),
        mesh=mesh,
        seed=0,
    )
    assert compute_study_key(study) == DIGESTS["work_keys"][f"design {kind} {name}"]
