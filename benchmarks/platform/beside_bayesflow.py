"""insonify against BayesFlow's image diffusion model, on the same rows, cores, minutes and cases.

    ./run exec pip install --ignore-requires-python --group benchmark
    ./run exec python benchmarks/platform/beside_bayesflow.py inclusion

BayesFlow runs on JAX. It gets insonify's fresh noise and mirror augmentation, a standardized
measurement or insonify's own back-propagation, and rounding to the two values of x. Its
compilation is not timed.
"""

import argparse
import logging
import math
import os
import time
from functools import partial

os.environ["KERAS_BACKEND"] = "jax"

import bayesflow as bf
import jax
import keras
import numpy as np
import torch

import insonify
from benchmark_helpers import compute_rms, generate_dataset
from insonify.simulation.api import draw_case
from insonify.simulation.catalog import resolve_problem
from insonify_sims.problem import Stream
from insonify_training.data.loaders import InMemoryLoader
from insonify_training.data.noise import add_noise
from insonify_training.metrics.scores import compute_crps, compute_iou
from insonify_training.modalities.sensor_array.features import BeamformingFeatures
from insonify_training.nn.patching import patchify, unpatchify
from insonify_training.settings import TrainingSettings

ROW_COUNTS = {"inclusion": 10_000, "scattering": 2000}
CASE_COUNTS = {"inclusion": 6, "scattering": 40}
SAMPLE_COUNTS = {"inclusion": 100, "scattering": 16}
BEST_PILOT_OPTIONS = {
    "inclusion": {"patch": 2, "widths": [16, 32], "rate": 5e-3, "predicts": "velocity"},
    "scattering": {"patch": 4, "widths": [32, 32], "rate": 3e-3, "predicts": "x"},
}
DEFAULT_SOLVERS = [("euler", 8), ("euler", 16), ("euler", 48)]
BATCHES_PER_EPOCH = 10
SEED = 1205
PILOT_SEED = 1206
logging.getLogger("bayesflow").setLevel(logging.ERROR)


class BayesFlowBaseline:
    """BayesFlow's U-Net on patches of `options.patch` pixels, which is far faster on a CPU."""

    def __init__(self, dataset, options):
        description = dataset.description
        rows = dataset.read()
        self.options = options
        self.phases = description.x.phases
        settings = TrainingSettings(missing=0)
        self.training_split = InMemoryLoader.from_arrays(
            description, rows.x, rows.y, settings, "cpu"
        ).training
        self.generator = torch.Generator().manual_seed(0)
        y_clean = self.training_split.y[:2000]
        self.y_mean = y_clean.mean(dim=0)
        self.y_std = (add_noise(y_clean, description.noise, self.generator) - self.y_mean).std()
        self.array_encoder = None
        if description.array and not options.raw:
            self.array_encoder = BeamformingFeatures(description.array, description.x)
            self.array_encoder.fit(y_clean)
        subnet = bf.networks.UNet(options.widths, res_blocks=1, attn_stage=None, use_film=True)
        self.workflow = bf.BasicWorkflow(
            simulator=bf.simulators.LambdaSimulator(self.draw_batch, is_batched=True),
            adapter=bf.Adapter().to_array(),
            inference_network=bf.networks.DiffusionModel(
                subnet=subnet,
                prediction_type=options.predicts,
                loss_type=options.loss,
                schedule_kwargs={"shift": options.shift},
            ),
            optimizer=keras.optimizers.AdamW(options.rate, weight_decay=5e-3, clipnorm=1.5),
            standardize=None,
        )

    def encode_measurements(self, y):
        """Return the conditioning [batch, rows, columns, features], with coordinates appended."""
        if self.array_encoder:
            grid = self.array_encoder.beamformer.grid
            point_indices = torch.arange(math.prod(grid))[:, None].expand(-1, len(y))
            features, _ = self.array_encoder(y, point_indices)
            images = features.permute(2, 1, 0).unflatten(1, grid)
        else:
            y = (y - self.y_mean) / self.y_std
            images = torch.view_as_real(y).movedim(2, 3) if y.is_complex() else y[..., None]
        patch_size = self.options.patch * images.shape[1] // self.training_split.x.shape[1]
        images = patchify(images.flatten(3), (patch_size, patch_size))
        axis = torch.linspace(-1, 1, images.shape[1])
        coordinates = torch.cartesian_prod(axis, axis).view(1, *images.shape[1:3], 2)
        return torch.cat([images, coordinates.expand(len(y), -1, -1, -1)], dim=-1).numpy()

    def draw_batch(self, batch_shape):
        split = self.training_split
        indices = torch.randint(len(split.rows), batch_shape, generator=self.generator)
        x, y_clean = split.augment(split.rows[indices], self.generator)
        y = add_noise(y_clean, split.description.noise, self.generator)
        signs = (x - np.mean(self.phases)).sign()[..., None]
        return {
            "inference_variables": patchify(signs, (self.options.patch,) * 2).numpy(),
            "inference_conditions": self.encode_measurements(y),
        }

    def train(self, minutes):
        """Train with BayesFlow's warm-up and cosine decay, over wall time. Return the steps."""
        epoch_start_times = []

        def compute_learning_rate(epoch, _):
            epoch_start_times.append(time.perf_counter())
            progress = 0
            if epoch:
                # The first epoch includes the compilation.
                progress = (epoch_start_times[-1] - epoch_start_times[1]) / 60 / minutes
            self.workflow.estimator.stop_training = progress >= 1
            warm_up = 0.1 + 18 * progress
            decay = (1 + math.cos(math.pi * min(progress, 1))) / 2
            return self.options.rate * min(warm_up, decay)

        scheduler = keras.callbacks.LearningRateScheduler(compute_learning_rate)
        self.workflow.fit_online(
            10**6, BATCHES_PER_EPOCH, self.options.batch, callbacks=[scheduler], verbose=0
        )
        return BATCHES_PER_EPOCH * (len(epoch_start_times) - 1)

    def build_sampler(self, method, steps):
        """Return a sampler that is compiled once; the workflow's `sample` compiles on each call."""
        network = self.workflow.estimator.inference_network
        patch_size = self.options.patch
        rng = np.random.default_rng(0)

        @jax.jit
        def integrate_ode(z, conditions):
            with keras.StatelessScope():
                return network(z, conditions=conditions, inverse=True, method=method, steps=steps)

        def draw_samples(y, sample_count):
            conditions = self.encode_measurements(torch.tensor(y)[None])
            conditions = conditions.repeat(sample_count, axis=0)
            z = rng.standard_normal((*conditions.shape[:3], patch_size**2), np.float32)
            signs = unpatchify(
                torch.tensor(np.array(integrate_ode(z, conditions))), (patch_size,) * 2
            )
            return np.where(signs[..., 0] > 0, self.phases[1], self.phases[0])

        return draw_samples


def compute_errors(samples, case, exact, x):
    x_range = np.ptp(x.phases)
    errors = {"CRPS": compute_crps(samples, case.x) / x_range}
    if exact is None:
        errors["1 - IoU"] = 1 - compute_iou(samples, case.x, x)
    else:
        errors["mean"] = compute_rms(samples.mean(axis=0) - exact.mean) / x_range
        errors["std"] = compute_rms(samples.std(axis=0) - exact.std) / x_range
    return errors


def benchmark_sampler(label, draw_samples, cases_and_references, sample_count, x):
    durations = []
    case_errors = []
    for case, exact in cases_and_references:
        start_time = time.perf_counter()
        samples = draw_samples(case.y, sample_count)
        durations.append(time.perf_counter() - start_time)
        case_errors.append(compute_errors(samples, case, exact, x))
    mean_errors = {key: np.mean([errors[key] for errors in case_errors]) for key in case_errors[0]}
    summary = ", ".join(f"{key} {error:.4f}" for key, error in mean_errors.items())
    print(f"{label}: {sample_count / min(durations):.1f} samples/s; {summary}", flush=True)


def draw_cases_and_references(problem, noise, count, seed):
    """Cycle through three noise levels. A reference is the exact posterior, or None."""
    levels = np.geomspace(*noise.levels, 3)
    cases_and_references = []
    for index in range(count):
        case_noise = noise.with_level(levels[index % len(levels)])
        case = draw_case(problem, case_noise, Stream.EVALUATE, seed, index)
        exact = None
        if problem.reference:
            exact = problem.inversions[problem.reference](case.y, case_noise)
        cases_and_references.append((case, exact))
    return cases_and_references


def sample_by_ode(model, steps, y, sample_count):
    return model.sample(y, sample_count, seed=0, settings={"ode_steps": steps}).samples


def main(options):
    name = options.problem
    problem = resolve_problem(name)
    dataset = generate_dataset(name, ROW_COUNTS[name], name)
    case_count = CASE_COUNTS[name] // 2 if options.pilot else CASE_COUNTS[name]
    seed = PILOT_SEED if options.pilot else SEED
    run_benchmark = partial(
        benchmark_sampler,
        cases_and_references=draw_cases_and_references(
            problem, dataset.description.noise, case_count, seed
        ),
        sample_count=SAMPLE_COUNTS[name],
        x=dataset.description.x,
    )

    if not options.pilot:
        model = insonify.train(dataset, name, minutes=options.minutes, settings={"missing": 0})
        print(f"insonify: {model.core.training['steps']} steps")
        for steps in (2, 4, model.core.sampler.ode_steps):
            run_benchmark(f"  ODE, {steps} steps", partial(sample_by_ode, model, steps))

    baseline = BayesFlowBaseline(dataset, options)
    print(f"BayesFlow: {baseline.train(options.minutes)} steps")
    for method, steps in options.solvers:
        run_benchmark(f"  {method}, {steps} steps", baseline.build_sampler(method, steps))


def parse_solver(text):
    """Parse METHOD:STEPS, where STEPS is a number or a keyword of BayesFlow's."""
    method, steps = text.split(":")
    return method, int(steps) if steps.isdigit() else steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=ROW_COUNTS)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--pilot", action="store_true", help="run only BayesFlow, on other cases")
    parser.add_argument("--raw", action="store_true", help="give BayesFlow no back-propagation")
    parser.add_argument("--patch", type=int)
    parser.add_argument("--widths", type=int, nargs="+")
    parser.add_argument("--rate", type=float)
    parser.add_argument("--predicts")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--shift", type=float, default=-1.5, help="the cosine schedule's shift")
    parser.add_argument("--loss", default="velocity")
    parser.add_argument("--solvers", type=parse_solver, nargs="+", default=DEFAULT_SOLVERS)
    parser.set_defaults(**BEST_PILOT_OPTIONS[parser.parse_args().problem])
    main(parser.parse_args())
