"""Tuned samplers and the 640 ALD steps of thesis Table 4.1, on one network, against Monte Carlo.

Uses the model `benchmark` of inclusion_posterior.py, and registers the tuned one as `tuned`.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

import insonify
from benchmark_helpers import SEED
from insonify.evaluation.evaluator import compute_moment_errors
from insonify.simulation.api import draw_case
from insonify.simulation.catalog import resolve_problem
from insonify_sims.problem import Stream

CASE_COUNT = 10
SAMPLE_COUNT = 200
NOISE_LEVELS = (0.025, 0.05, 0.1)
THESIS_SETTINGS = {
    "ald_sigma_max": 20.0,
    "ald_sigma_min": 0.01,
    "ald_levels": 128,
    "ald_steps": 5,
    "ald_step_size": 0.057,
    "ald_rescale": False,
}


class Configuration(NamedTuple):
    model: insonify.Model
    sampler: str
    settings: dict | None = None


def build_configurations(original_model, tuned_model):
    levels = original_model.core.training["levels"]
    trained_sigmas = {"ald_sigma_max": levels["sigma_max"], "ald_sigma_min": levels["sigma_min"]}
    return {
        "Table 4.1": Configuration(original_model, "ald", THESIS_SETTINGS),
        "Table 4.1 on the trained levels": Configuration(
            original_model, "ald", THESIS_SETTINGS | trained_sigmas
        ),
        "ALD before": Configuration(original_model, "ald"),
        "ALD tuned": Configuration(tuned_model, "ald"),
        "ODE before": Configuration(original_model, "ode"),
        "ODE tuned": Configuration(tuned_model, "ode"),
    }


def measure_case(configuration, case, exact, seed):
    model, sampler, settings = configuration
    posterior = model.sample(case.y, SAMPLE_COUNT, seed, sampler=sampler, settings=settings)
    return compute_moment_errors(posterior, exact, np.ptp(case.x))


def measure_configurations(configurations):
    """Return the errors of the mean and the std, [configuration, noise level, case, 2]."""
    problem = resolve_problem("inclusion")
    errors = np.zeros((len(configurations), len(NOISE_LEVELS), CASE_COUNT, 2))
    torch.set_num_threads(1)
    with ThreadPoolExecutor(2) as executor:
        futures = {}
        for level_index, case_index in np.ndindex(len(NOISE_LEVELS), CASE_COUNT):
            noise = problem.description.noise.with_level(NOISE_LEVELS[level_index])
            case = draw_case(problem, noise, Stream.EVALUATE, SEED, case_index)
            exact = problem.inversions["monte-carlo"](case.y, noise)
            for row, configuration in enumerate(configurations):
                futures[row, level_index, case_index] = executor.submit(
                    measure_case, configuration, case, exact, case_index
                )
        for index, future in futures.items():
            errors[index] = future.result()
    return errors


def main():
    # Far below its trained sigmas the network produces subnormal numbers, which are slow.
    torch.set_flush_denormal(True)
    start_time = time.perf_counter()
    tuning = insonify.tune("benchmark", name="tuned")
    seconds = time.perf_counter() - start_time
    print(f"{seconds:.0f} s.", tuning.verdict, tuning.changes, tuning.report)
    configurations = build_configurations(
        insonify.load("benchmark"), insonify.load(tuning.registered or "benchmark")
    )
    errors = measure_configurations(configurations.values()).mean(axis=2)
    for label, level_errors in zip(configurations, errors, strict=True):
        model, sampler, settings = configurations[label]
        evaluation_count = model.resolve_sampler_settings(sampler, settings).evaluation_count
        columns = [*level_errors, level_errors.mean(axis=0)]
        cells = [f"{mean_error:.4f} / {std_error:.4f}" for mean_error, std_error in columns]
        print(label, evaluation_count, *cells, sep=" | ")


if __name__ == "__main__":
    main()
