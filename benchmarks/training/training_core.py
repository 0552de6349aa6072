"""Accuracy and speed of the training core on one device, with PyTorch alone.

On a machine with dolfinx, `export` writes simulations and Monte Carlo's posteriors to one file.
Copy it to the GPU host and `measure` there:

    ./run exec python benchmarks/training/training_core.py export core.npz
    PYTHONPATH=sims:training python benchmarks/training/training_core.py measure core.npz
"""

import argparse
import json
import time
from dataclasses import replace

import numpy as np
import torch

from insonify_sims.problem import Stream, decode_description, encode_description
from insonify_training.data.loaders import InMemoryLoader
from insonify_training.engine.loop import run_training
from insonify_training.engine.trainer import Trainer
from insonify_training.model import get_default_device
from insonify_training.presets import PRESETS
from insonify_training.settings import Budget, TrainingSettings

ROW_COUNT = 10_000
CASE_COUNT = 10
NOISE_LEVELS = (0.025, 0.05, 0.1)


def export_data(path):
    """Write the training rows, and `cases` [case * level, 3, *shape]: y, exact mean, exact std."""
    # The platform is not installed on the GPU host.
    from insonify.simulation.api import draw_case
    from insonify.simulation.catalog import resolve_problem

    problem = resolve_problem("inclusion")
    draws = (problem.prior(Stream.DATASET.create_rng(0, index)) for index in range(ROW_COUNT))
    x, y_clean = zip(*map(problem.solve, draws), strict=True)
    cases = []
    for index in range(CASE_COUNT):
        for level in NOISE_LEVELS:
            noise = problem.description.noise.with_level(level)
            y = draw_case(problem, noise, Stream.EVALUATE, 0, index).y
            exact_mean, exact_std = problem.inversions["monte-carlo"](y, noise)
            cases.append([y, exact_mean, exact_std])
    np.savez_compressed(
        path,
        description=json.dumps(encode_description(problem.description)),
        x=x,
        y_clean=y_clean,
        cases=np.array(cases, np.float32),
    )


def benchmark_training(arrays, seconds, preset):
    device = get_default_device()
    description = decode_description(json.loads(arrays["description"].item()))
    preset_values = {**PRESETS[preset], **description.presets[preset]} if preset else {}
    preset_values.pop("steps", None)
    settings = TrainingSettings(**preset_values)
    loader = InMemoryLoader.from_arrays(
        description, arrays["x"], arrays["y_clean"], settings, device
    )
    trainer = Trainer(loader, settings)
    run_training(trainer, Budget(minutes=seconds / 60))
    print(torch.cuda.get_device_name() if device.type == "cuda" else "CPU", torch.__version__)
    rate = trainer.steps * settings.batch_size / trainer.seconds
    print(
        f"{trainer.steps} steps, {rate:.0f} examples/s, validation loss {trainer.latest_loss:.4g}"
    )
    return trainer


def benchmark_sampler(model, sampler, cases):
    settings = replace(model.sampler, sampler=sampler)
    durations = []
    errors = []
    for seed, (y, exact_mean, exact_std) in enumerate(cases):
        start_time = time.perf_counter()
        samples = model.sample(y[None], 1000, seed, settings)[0]
        durations.append(time.perf_counter() - start_time)
        differences = (samples.mean(dim=0) - exact_mean, samples.std(dim=0) - exact_std)
        errors.append([difference.square().mean().sqrt().item() for difference in differences])
    x_range = np.ptp(model.description.x.phases)
    level_errors = np.reshape(errors, (-1, len(NOISE_LEVELS), 2)).mean(axis=0) / x_range
    print(f"{sampler}: 1,000 samples in {1000 * np.median(durations):.0f} ms")
    for level, (mean_error, std_error) in zip(NOISE_LEVELS, level_errors, strict=True):
        print(f"  {level:.1%} noise: error of mean {mean_error:.4f}, of deviation {std_error:.4f}")


def run_benchmarks(path, seconds, preset):
    arrays = np.load(path)
    trainer = benchmark_training(arrays, seconds, preset)
    if preset:
        return
    model = trainer.build_model()
    for sampler in ("ode", "ald"):
        benchmark_sampler(model, sampler, torch.tensor(arrays["cases"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["export", "measure"])
    parser.add_argument("file")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--preset", choices=PRESETS, help="measure only its training throughput")
    options = parser.parse_args()
    if options.action == "export":
        export_data(options.file)
    else:
        run_benchmarks(options.file, options.seconds, options.preset)
