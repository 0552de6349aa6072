"""`import_pairs`: file formats, layouts, shuffling and validation."""

import tracemalloc

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import torch

import insonify
from insonify import InputError, StorageError
from insonify.evaluation.cases import DatasetCaseSource
from insonify_sims.problem import Stream
from insonify_training.data.loaders import create_loader
from insonify_training.settings import TrainingSettings
from toys import save_matlab_73

RNG = np.random.default_rng(0)
X = RNG.normal(size=(70, 3, 5)).astype(np.float32)
Y = RNG.normal(size=(70, 4)).astype(np.float32)


def move_pairs_last(array):
    return np.moveaxis(array, 0, -1)


def save_hdf5(path):
    with h5py.File(path, "w") as file:
        file["x"], file["y"] = X, Y


SAVERS = {
    "a.npz": lambda path: np.savez_compressed(path, x=np.asfortranarray(X), y=Y),
    "a.h5": save_hdf5,
    "a.mat": lambda path: scipy.io.savemat(
        path, {"x": move_pairs_last(X), "y": move_pairs_last(Y)}
    ),
    "first.mat": lambda path: scipy.io.savemat(path, {"x": X, "y": Y}),
    "v73.mat": lambda path: save_matlab_73(path, x=move_pairs_last(X), y=move_pairs_last(Y)),
    "a.parquet": lambda path: pq.write_table(pa.table({"x": X.tolist(), "y": Y.tolist()}), path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_all_formats_give_same_dataset(tmp_path, name):
    SAVERS[name](tmp_path / name)
    imported = insonify.import_pairs(tmp_path / name, tmp_path / "data", settings={"x_unit": "kPa"})
    rows = insonify.Dataset.open(tmp_path / "data").read()
    order = [params["pair"] for params in rows.params]
    assert sorted(order) == list(range(70))
    assert order != sorted(order)
    assert np.array_equal(rows.x, X[order])
    assert np.array_equal(rows.y, Y[order])
    assert imported.description.x.unit == "kPa"
    assert imported.description.noise is None
    assert pq.read_table(tmp_path / "data").column_names[-1] == "y"


def test_single_pair_files_with_named_scalars_and_complex_y(tmp_path):
    files = [tmp_path / f"{index}.mat" for index in range(9)]
    for index, file in enumerate(files):
        scipy.io.savemat(file, {"depth": index, "size": index / 2, "echo": X[index] * 1j})
    settings = {"x": ["depth", "size"], "x_unit": ["mm", "um"], "y": "echo", "noise": 0.1}
    imported = insonify.import_pairs(files, tmp_path / "data", settings=settings)
    assert str(imported.description.x) == "depth (mm), size (um)"
    rows = imported.read()
    order = [int(params["file"][0]) for params in rows.params]
    assert rows.x.tolist() == [[index, index / 2] for index in order]
    assert np.array_equal(rows.y, X[order] * 1j)
    assert len(imported.list_shards()) == 1


def test_channels_last_and_column_major_layouts(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.stack([X, -X], axis=-1), y=Y[:, None])
    scipy.io.savemat(tmp_path / "a.mat", {"x": X.transpose(0, 2, 1).reshape(70, -1), "y": Y})
    for name, settings in (("a.npz", {"x_channels": ["a", "b"]}), ("a.mat", {"x_shape": [3, 5]})):
        rows = insonify.import_pairs(tmp_path / name, tmp_path / name[2:], settings=settings).read()
        assert np.array_equal(rows.x[0].reshape(-1, 3, 5)[0], X[rows.params[0]["pair"]])
    with pytest.raises(InputError, match="for flat arrays"):
        insonify.import_pairs(tmp_path / "a.npz", tmp_path / "b", settings={"x_shape": [2, 3, 5]})


def test_sweep_is_shuffled_and_duplicates_share_split(tmp_path):
    depth = np.repeat(np.arange(300.0), 20)
    np.savez(tmp_path / "a.npz", x=depth, y=np.random.default_rng(1).normal(size=(6000, 2)))
    imported = insonify.import_pairs(tmp_path / "a.npz", tmp_path / "data")
    x = imported.read().x[:, 0]
    held_out = imported.description.is_held_out(np.arange(6000))
    assert abs(x[:200].mean() - 150) < 20
    assert len(set(x[held_out]) & set(x[~held_out])) <= 2
    assert len(set(x[held_out])) > 20


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"E": X, "y": Y}, "named 'x'; it has E, y. Name them with --set"),
        ({"x": X, "y": Y[1:]}, "different numbers of pairs"),
        ({"x": np.ones((200, 64, 64)), "y": np.ones((199, 64, 64))}, "different numbers of pairs"),
        ({"x": np.ones((9, 12, 200)), "y": np.ones((9, 12, 200))}, "pairs=first, last or single"),
        ({"x": X, "y": np.where(np.arange(70)[:, None] == 8, np.nan, Y)}, "Pair 9 .* missing"),
        ({"x": np.ones((70, 3, 4, 5)), "y": Y}, "3-D fields .* channels"),
    ],
)
def test_invalid_pairs_are_rejected_before_writing(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        insonify.import_pairs(tmp_path / "a.npz", tmp_path / "data")
    assert not list(tmp_path.glob("data/*.*"))


def test_import_replaces_only_same_pairs(tmp_path, dataset):
    np.savez(tmp_path / "a.npz", x=X > 0, y=Y)
    np.savez(tmp_path / "b.npz", x=X, y=Y)
    for unit in ("mm", "m"):
        imported = insonify.import_pairs(
            tmp_path / "a.npz", tmp_path / "data", settings={"y_unit": unit}
        )
    assert imported.description.y.unit == "m"
    assert imported.description.x.phases == (0, 1)
    for out in (tmp_path / "data", dataset.path):
        with pytest.raises(StorageError, match="holds other"):
            insonify.import_pairs(tmp_path / "b.npz", out)


@pytest.mark.slow
def test_peak_memory_is_bounded(tmp_path):
    pairs = np.random.default_rng(2).normal(size=(50, 128, 128)).astype(np.float32)
    np.savez(tmp_path / "a.npz", x=np.tile(pairs, (50, 1, 1)), y=np.tile(pairs, (50, 1, 1)))
    tracemalloc.start()
    insonify.import_pairs(tmp_path / "a.npz", tmp_path / "data")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < (tmp_path / "a.npz").stat().st_size / 3


def test_training_tuning_and_evaluation_use_disjoint_rows(command, failing_command, tmp_path):
    rng = np.random.default_rng(3)
    x = rng.normal(size=(1500, 9)).cumsum(axis=1)
    np.savez(tmp_path / "pairs.npz", x=x, y=x[:, ::2] + 0.3 * rng.normal(size=(1500, 5)))
    assert "already noisy" in command("import pairs.npz -o data --set x_unit=mm")
    command("train data --name walk --steps 60 --set width=8")
    result = insonify.evaluate("walk", settings={"samples": 40})
    assert result.passed
    assert result.settings["cases"] == 94
    assert result.metrics["rmse"] == pytest.approx(0.51, rel=0.15)
    assert len(insonify.tune("walk", trials=2, sampler="ode").trials) == 2

    np.savez("more.npz", **{key: array[:500] for key, array in np.load("pairs.npz").items()})
    command("import more.npz -o more")
    assert "shares pairs with" in failing_command("evaluate walk --dataset more")

    imported = insonify.Dataset.open("data")
    source = DatasetCaseSource.for_model(insonify.load("walk"), None)
    tuning_pairs, test_pairs = (
        {case.params["pair"] for case in source.draw_cases(None, stream, 0, 1000)}
        for stream in (Stream.TUNE, Stream.EVALUATE)
    )
    for memory_bytes in (2**30, 1490 * imported.description.row_bytes):
        pairs = create_loader(
            imported, TrainingSettings(), torch.device("cpu"), memory_bytes
        ).training
        training_pairs = set(np.flatnonzero(np.isin(np.float32(x[:, 0]), pairs.x[pairs.rows, 0])))
        assert len(training_pairs) > 1000
        assert training_pairs.isdisjoint(tuning_pairs | test_pairs)
        assert tuning_pairs.isdisjoint(test_pairs)
