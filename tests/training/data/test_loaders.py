from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.distributed as dist

from insonify_sims.problem import InputError, is_validation
from insonify_training.data.dataset import Dataset
from insonify_training.data.loaders import MAX_REUSE, StreamingLoader, create_loader
from insonify_training.engine.loop import run_training
from insonify_training.engine.trainer import Trainer
from insonify_training.settings import Budget, TrainingSettings
from insonify_training.storage.paths import Location
from toys import Waves, compute_rms, simulate_measurements, write_waves_shard

ROW_COUNT = 3000
DESCRIPTION = Waves.create_problem().description
ROW_BYTES = DESCRIPTION.row_bytes
IS_VALIDATION = is_validation(np.arange(ROW_COUNT))
SETTINGS = TrainingSettings()
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = Location.parse(tmp_path_factory.mktemp("waves"))
    dataset = Dataset(directory, DESCRIPTION, 0, ROW_COUNT, {})
    # One shard is larger than the buffer, and one holds only a validation row.
    for start, stop in pairwise([0, 1, 400, *range(470, ROW_COUNT, 70), ROW_COUNT]):
        write_waves_shard(dataset, range(start, stop))
    return dataset


def find_row_indices(dataset, split):
    """Return the indices in `dataset` of the rows that `split` holds."""
    index_by_content = {row.tobytes(): index for index, row in enumerate(dataset.read().y)}
    return [index_by_content[row.tobytes()] for row in split.y[split.rows].cpu().numpy()]


def test_streaming_visits_exactly_the_training_rows(dataset, device):
    loader = create_loader(dataset, SETTINGS, device, 300 * ROW_BYTES)
    assert isinstance(loader, StreamingLoader)
    assert loader.mode == "streamed"
    assert loader.training.x.nbytes + loader.training.y.nbytes <= 300 * ROW_BYTES
    buffer_address = loader.training.x.data_ptr()
    visited_rows = set()
    while loader.rows_read < 8 * ROW_COUNT:
        visited_rows.update(map(bytes, loader.training.y[: loader.buffer_size].cpu().numpy()))
        loader.next_shard.result()
        loader.rows_due = 0
        loader.advance(1)
    assert visited_rows == set(map(bytes, dataset.read().y[~IS_VALIDATION]))
    expected_indices = np.flatnonzero(IS_VALIDATION)[:37].tolist()
    assert find_row_indices(dataset, loader.validation) == expected_indices
    assert loader.training.x.data_ptr() == buffer_address


@pytest.mark.slow
def test_streaming_learns_the_exact_posterior(dataset, device):
    loader = create_loader(dataset, SETTINGS, device, 300 * ROW_BYTES)
    trainer = Trainer(loader, SETTINGS)
    run_training(trainer, Budget(steps=1200))
    assert isinstance(loader, StreamingLoader)
    assert loader.rows_read > 1200 * 64 / MAX_REUSE - 300
    y = simulate_measurements(Waves, 8)
    mean, std = np.stack([Waves.compute_posterior(measurement) for measurement in y], axis=1)
    samples = trainer.build_model().sample(y, 400, 0).numpy()
    assert compute_rms(samples.mean(axis=1) - mean) < 0.25 * compute_rms(std)
    assert compute_rms(samples.std(axis=1)) == pytest.approx(compute_rms(std), rel=0.12)


def run_worker(rank, dataset, directory):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=2)
    # Only rank 1 could hold all rows, so both must fall back to a partition.
    loader = create_loader(dataset, SETTINGS, CPU, (2000, 9000)[rank] * ROW_BYTES)
    trainer = Trainer(loader, SETTINGS)
    run_training(trainer, Budget(steps=3))
    result = {
        "mode": loader.mode,
        "indices": find_row_indices(dataset, loader.training),
        "sigma_max": trainer.schedule.sigma_max,
        "weights": trainer.network.state_dict(),
    }
    torch.save(result, directory / str(rank))
    dist.destroy_process_group()


@pytest.mark.slow
def test_workers_hold_disjoint_partitions(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_worker, (dataset, tmp_path), nprocs=2)
    first, second = (torch.load(tmp_path / str(rank)) for rank in range(2))
    assert first["mode"] == second["mode"] == "part"
    assert sorted(first["indices"] + second["indices"]) == np.flatnonzero(~IS_VALIDATION).tolist()
    assert first["sigma_max"] == second["sigma_max"]
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)


def test_insufficient_memory_is_rejected(dataset):
    with pytest.raises(InputError, match="at least 256 rows"):
        create_loader(dataset, SETTINGS, CPU, 100 * ROW_BYTES)
