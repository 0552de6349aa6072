import json
from dataclasses import replace

import numpy as np
import pytest

from insonify_sims.problem import ModalityNotInstalledError, StorageError
from insonify_training.data.dataset import MANIFEST_FILENAME, Dataset
from insonify_training.storage.paths import Location
from toys import Waves, write_waves_shard


@pytest.fixture
def dataset(tmp_path):
    dataset = Dataset(Location.parse(tmp_path), Waves.create_problem().description, 0, 30, {})
    dataset.write_manifest()
    write_waves_shard(dataset, range(10))
    write_waves_shard(dataset, range(10, 30))
    return dataset


def test_rows_and_description_round_trip(dataset):
    reopened = Dataset.open(dataset.path)
    rows = reopened.read()
    assert reopened == dataset
    assert np.array_equal(rows.y[17], Waves.create_problem().solve(rows.params[17]).y_clean)


def test_unfinished_dataset_reports_missing_rows(dataset):
    min(dataset.path.glob("*.parquet")).unlink()
    assert dataset.find_missing_spans() == [range(10)]
    with pytest.raises(StorageError, match="10 of its 30 rows"):
        dataset.read()


def test_overlapping_shards_are_rejected(dataset):
    write_waves_shard(dataset, range(5, 12))
    with pytest.raises(StorageError, match="overlaps"):
        dataset.read()


def test_open_dataset_keeps_its_size_when_extended(dataset):
    write_waves_shard(dataset, range(30, 40))
    with pytest.raises(StorageError, match="past the dataset's 30 rows"):
        dataset.read()
    replace(dataset, size=50).write_manifest()
    assert len(dataset.read().x) == 30


def test_flipped_bit_is_detected_or_harmless(dataset):
    shard_file = max(dataset.path.glob("*.parquet"))
    original_bytes = shard_file.read_bytes()
    expected_rows = dataset.read()
    detected_count = 0
    for offset in range(0, len(original_bytes), 23):
        corrupted_bytes = bytearray(original_bytes)
        corrupted_bytes[offset] ^= 4
        shard_file.write_bytes(corrupted_bytes)
        try:
            rows = dataset.read()
        except StorageError as error:
            detected_count += shard_file.name in str(error)
        else:
            assert all(map(np.array_equal, rows, expected_rows))
    assert detected_count > 0.7 * len(original_bytes) / 23


def test_newer_format_version_is_rejected(dataset):
    (dataset.path / MANIFEST_FILENAME).write_text(json.dumps({"format_version": 2}))
    with pytest.raises(StorageError, match="format version 2"):
        Dataset.open(dataset.path)


def test_uninstalled_modality_is_not_reported_as_damage(dataset):
    manifest_file = dataset.path / MANIFEST_FILENAME
    manifest = json.loads(manifest_file.read_text())
    manifest["description"]["custom_modality"] = {"name": "radar", "parameters": {}}
    manifest_file.write_text(json.dumps(manifest))
    with pytest.raises(ModalityNotInstalledError, match="'radar' is not installed"):
        Dataset.open(dataset.path)
