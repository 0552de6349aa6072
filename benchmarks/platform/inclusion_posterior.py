"""Accuracy against Monte Carlo (thesis Table 4.4), calibration and speed of both samplers.

Without --model, trains one for ten minutes on 10,000 simulations.
"""

import argparse
import time

import numpy as np

import insonify
from benchmark_helpers import generate_dataset, round_metrics

THESIS_ERRORS = {0.025: (0.025, 0.029), 0.05: (0.031, 0.032), 0.1: (0.051, 0.051)}
"""The errors of the mean and of the standard deviation, by noise level."""
SEED = 11


def generate_inclusion_dataset():
    return generate_dataset("inclusion", 10_000, "benchmark")


def train_inclusion_model(name, minutes, **settings):
    return insonify.train(generate_inclusion_dataset(), name, minutes=minutes, settings=settings)


def main(model):
    y = insonify.simulate("inclusion", seed=SEED).y
    for sampler in ("ode", "ald"):
        durations = []
        for seed in range(3):
            start_time = time.perf_counter()
            model.sample(y, 1000, seed, sampler=sampler)
            durations.append(time.perf_counter() - start_time)
        evaluation_count = model.resolve_sampler_settings(sampler).evaluation_count
        print(
            f"{sampler}: 1,000 samples in {np.median(durations):.2f} s, "
            f"{evaluation_count} evaluations"
        )
        evaluation = insonify.evaluate(model, sampler=sampler, seed=SEED)
        template = "  {noise:.1%} noise: mean {mean_error:.4f}, deviation {std_error:.4f}"
        for errors in evaluation.reference_errors:
            print(template.format(**errors), "; thesis", *THESIS_ERRORS[errors["noise"]])
        print(" ", round_metrics(evaluation))
        print(" ", evaluation.verdict, evaluation.report)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    options = parser.parse_args()
    main(insonify.load(options.model or train_inclusion_model("benchmark", minutes=10)))
