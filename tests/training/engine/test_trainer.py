import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from insonify_sims.problem import InputError, InsonifyError, StorageError
from insonify_training.data.loaders import InMemoryLoader
from insonify_training.diffusion.batching import SamplingRequest, sample_chunks, take_chunks
from insonify_training.engine.checkpoint import Checkpoint
from insonify_training.engine.loop import run_training
from insonify_training.engine.optimizers import compute_learning_rate, orthogonalize
from insonify_training.engine.trainer import Trainer
from insonify_training.model import ScoreModel
from insonify_training.nn.cuda_graphs import CudaGraphRunner
from insonify_training.settings import Budget, TrainingSettings
from insonify_training.storage.paths import Location
from toys import Squares, Waves, compute_rms, simulate_measurements, simulate_rows

CPU = torch.device("cpu")
THESIS_LIKE = {"network": "ncsnv2", "width": 8, "optimiser": "adam", "batch_size": 16}


def make_trainer(toy=Squares, device=CPU, rows=256, checkpoint=None, **settings):
    problem = toy.create_problem()
    data = simulate_rows(problem, rows)
    resolved_settings = TrainingSettings(**settings)
    return Trainer(
        InMemoryLoader.from_arrays(problem.description, *data, resolved_settings, device),
        resolved_settings,
        checkpoint,
    )


def flatten_weights(network):
    return torch.cat([weight.detach().flatten().cpu() for weight in network.parameters()])


@pytest.mark.parametrize("toy", [Squares, Waves])
@pytest.mark.slow
def test_trained_model_matches_exact_posterior(toy, device):
    trainer = make_trainer(toy, device, rows=8000)
    run_training(trainer, Budget(steps=1200))
    model, y = trainer.build_model(), simulate_measurements(toy, 8)
    mean, std = np.stack([toy.compute_posterior(measurement) for measurement in y], axis=1)
    for sampler in ("ode", "ald"):
        samples = model.sample(y, 400, 0, replace(model.sampler, sampler=sampler)).numpy()
        assert compute_rms(samples.mean(axis=1) - mean) < 0.25 * compute_rms(std)
        assert compute_rms(samples.std(axis=1)) == pytest.approx(compute_rms(std), rel=0.12)


@pytest.mark.slow
def test_ncsnv2_reduces_the_thesis_loss(device):
    trainer = make_trainer(device=device, **THESIS_LIKE)
    before = trainer.validate()
    run_training(trainer, Budget(steps=120))
    # Predicting no noise at all would score 1.
    assert trainer.latest_loss < 0.6 < before
    model = trainer.build_model()
    assert (model.sampler.sampler, model.sampler.ald_steps) == ("ald", 5)
    assert model.sample(simulate_measurements(Squares, 1), 2, 0).shape == (1, 2, 6, 10)


def test_resumed_run_matches_uninterrupted_run(tmp_path, device):
    uninterrupted, first = (make_trainer(device=device) for _ in range(2))
    for step in range(12):
        uninterrupted.step(0.1)
        if step < 6:
            first.step(0.1)
    first.build_checkpoint().save(Location.parse(tmp_path))
    second = make_trainer(device=device, checkpoint=Checkpoint.load(Location.parse(tmp_path)))
    restored = flatten_weights(second.ema.network)
    for _ in range(6):
        second.step(0.1)
    expected = flatten_weights(uninterrupted.ema.network)
    tolerance = 0 if device.type == "cpu" else 0.05 * compute_rms(expected - restored)
    assert compute_rms(flatten_weights(second.ema.network) - expected) <= tolerance


def test_damaged_checkpoint_error_names_the_file(tmp_path):
    make_trainer().build_checkpoint().save(Location.parse(tmp_path))
    (file,) = tmp_path.iterdir()
    data = file.read_bytes()
    for damaged in (data[:-9], data[:-999] + bytes([data[-999] ^ 1]) + data[-998:]):
        file.write_bytes(damaged)
        with pytest.raises(StorageError, match=f"{file.name} is damaged"):
            Checkpoint.load(Location.parse(tmp_path))


def save_gradients(name, directory):
    trainer = make_trainer(Waves, batch_size=7)
    for _ in range(3):
        trainer.step(0.1)
    gradients = [weight.grad.flatten() for weight in trainer.network.parameters()]
    torch.save(torch.cat(gradients), directory / name)


def run_worker(rank, directory):
    torch.set_num_threads(1)
    save_gradients(f"single-{rank}", directory)
    dist.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=2)
    save_gradients(f"distributed-{rank}", directory)
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_workers_match_gradients_of_single_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_worker, (tmp_path,), nprocs=2)
    for rank in range(2):
        expected = torch.load(tmp_path / f"single-{rank}")
        actual = torch.load(tmp_path / f"distributed-{rank}")
        assert compute_rms(actual - expected) < 1e-3 * compute_rms(expected)


def test_time_budget_includes_earlier_seconds_and_ends_at_zero_rate():
    trainer, reports = make_trainer(), []
    trainer.seconds = 59.5
    run_training(trainer, Budget(minutes=1), reports.append)
    last = [report for report in reports if "progress" in report][-1]
    assert (last["progress"], last["learning_rate"]) == (1, 0)
    assert all(report.get("progress", 1) > 0.99 for report in reports)
    assert compute_learning_rate(trainer.settings, 0.1) == trainer.settings.learning_rate


def test_overfitted_run_reverts_to_best_weights():
    trainer = make_trainer()
    run_training(trainer, Budget(steps=20))
    best = flatten_weights(trainer.best_network)
    trainer.ema.network.encoder.decoder.output.bias += 5
    trainer.validate()
    assert torch.equal(flatten_weights(trainer.build_model().network), best)
    assert trainer.build_model().training["overfitted"]


def test_divergence_raises_an_error():
    with pytest.raises(InsonifyError, match="diverged"):
        run_training(make_trainer(learning_rate=1e12), Budget(steps=20))


def test_orthogonalize_equalizes_singular_values():
    matrices = torch.randn(3, 40, 12, generator=torch.Generator().manual_seed(0))
    values = torch.linalg.svdvals(orthogonalize(matrices * torch.logspace(-1, 0, 12)))
    assert values.min() > 0.6
    assert values.max() < 1.25


@pytest.mark.parametrize("scale", [0.0, 1e-40, 1e-23, 1e-19])
def test_vanishing_gradient_gives_a_bounded_step(scale):
    assert torch.linalg.matrix_norm(orthogonalize(torch.full((1, 64, 64), scale)), 2) < 1.25


@pytest.fixture(scope="module")
def model():
    trainer = make_trainer(Waves)
    run_training(trainer, Budget(steps=10))
    return trainer.build_model()


def test_samples_depend_on_the_seed_but_not_on_the_rest_of_the_batch(model):
    y = simulate_measurements(Waves, 3)
    ald = replace(model.sampler, sampler="ald")
    batched = model.sample(y, 5, 1, ald)
    assert torch.allclose(model.sample(y[:1], 5, 1, ald), batched[:1], atol=1e-3)
    assert not torch.allclose(model.sample(y, 5, 2, ald), batched, atol=0.1)


def test_batched_requests_have_independent_samples_and_errors(model):
    y = torch.tensor(simulate_measurements(Waves, 5))
    y[2] = 3e38
    ald = replace(model.sampler, sampler="ald")
    requests = [
        SamplingRequest(model.network, y[index, None], 1 + index, seed=index) for index in range(5)
    ]
    sample_chunks(take_chunks(requests), ald)
    with pytest.raises(InputError, match="not finite"):
        requests[2].get_samples()
    for index in (0, 1, 3, 4):
        assert torch.allclose(
            requests[index].get_samples(),
            model.sample(y[index, None], 1 + index, index, ald),
            atol=1e-4,
        )


def test_chunks_of_a_large_request_are_distinct(model):
    samples = model.sample(
        simulate_measurements(Waves, 2), 5000, 0, replace(model.sampler, ode_steps=2)
    )
    assert len(samples.flatten(0, 1).flatten(1).unique(dim=0)) == 10_000


def test_too_many_samples_are_refused(model):
    with pytest.raises(InputError, match="4 GiB"):
        model.sample(simulate_measurements(Waves, 1), 10**9, 0)


def test_saved_model_gives_the_same_samples(model, tmp_path):
    model.save(tmp_path)
    loaded, y = ScoreModel.load(tmp_path, "cpu"), simulate_measurements(Waves, 1)
    assert loaded.description == model.description
    assert torch.equal(loaded.sample(y, 3, 0), model.sample(y, 3, 0))


def edit_header(directory, **changes):
    header = json.loads((directory / "model.json").read_text())
    (directory / "model.json").write_text(json.dumps(header | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: (path / "weights.safetensors").write_bytes(b"half"), "checksum"),
        (lambda path: (path / "weights.safetensors").unlink(), "no weights.safetensors"),
        (lambda path: (path / "model.json").write_text("{"), "model.json is damaged"),
        (lambda path: edit_header(path, format_version=2), "upgrade insonify"),
        (
            lambda path: edit_header(path, architecture={"network": "fast", "width": 8}),
            "another network",
        ),
    ],
)
def test_damaged_model_error_names_the_cause(model, tmp_path, damage, message):
    model.save(tmp_path)
    damage(tmp_path)
    with pytest.raises(StorageError, match=message):
        ScoreModel.load(tmp_path)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_gpu_model_gives_the_same_posterior_on_cpu(tmp_path):
    trainer = make_trainer(device=torch.device("cuda"), rows=2000)
    run_training(trainer, Budget(steps=500))
    assert isinstance(trainer.run_optimizer_step, CudaGraphRunner)
    trainer.build_model().save(tmp_path)
    y = simulate_measurements(Squares, 4)
    cpu, gpu = (
        ScoreModel.load(tmp_path, device_name).sample(y, 4000, 0) for device_name in ("cpu", "cuda")
    )
    assert compute_rms(cpu.mean(dim=1) - gpu.mean(dim=1)) < 0.05 * compute_rms(cpu.std(dim=1))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("toy", [Squares, Waves])
def test_cuda_graph_samples_equal_eager_samples(toy):
    trainer = make_trainer(toy, torch.device("cuda"), rows=2000)
    run_training(trainer, Budget(steps=200))
    model, y = trainer.build_model(), simulate_measurements(toy, 3)
    traits = model.network.traits
    assert traits.supports_cuda_graph
    for sampler in ("ode", "ald"):
        resolved_settings = replace(model.sampler, sampler=sampler)
        model.network.traits = traits
        replayed = model.sample(y, 50, 0, resolved_settings)
        model.network.traits = replace(traits, supports_cuda_graph=False)
        assert torch.equal(replayed, model.sample(y, 50, 0, resolved_settings))

    model.network.traits = traits
    reserved_bytes = []
    for _ in range(2):
        for n in range(1, 40):
            model.sample(y, 40 * n, n)
        reserved_bytes.append(torch.cuda.memory_reserved())
    assert reserved_bytes[1] <= 1.1 * reserved_bytes[0]
