"""The general network against an exact posterior: examples/deblurring.py, at 32 x 32.

A dataset and a model that the workspace already has are reused.
"""

import time
from pathlib import Path

import numpy as np

import insonify
from benchmark_helpers import (
    SEED,
    compute_rms,
    generate_dataset,
    load_or_train_model,
    round_metrics,
)

PROBLEM = f"{Path(__file__).parents[2]}/examples/deblurring.py:problem"
CASE_COUNTS = {"ode": 10, "ald": 3}
SAMPLE_COUNT = 1000


def main():
    dataset = generate_dataset(PROBLEM, 20_000, "deblurring")
    model = load_or_train_model(dataset, "deblurring", minutes=5)
    seeds = range(SEED, SEED + max(CASE_COUNTS.values()))
    y = np.stack([insonify.simulate(PROBLEM, seed=seed).y for seed in seeds])
    exact = insonify.invert(PROBLEM, y, method="exact")
    for sampler, case_count in CASE_COUNTS.items():
        start_time = time.perf_counter()
        posterior = model.sample(y[:case_count], SAMPLE_COUNT, 0, sampler=sampler)
        seconds_per_case = (time.perf_counter() - start_time) / case_count
        mean_errors = (posterior.mean - exact.mean[:case_count]) / exact.std[:case_count]
        std_ratios = posterior.std / exact.std[:case_count]
        print(
            f"{sampler}: mean off by {compute_rms(mean_errors):.3f} deviations; deviation off by "
            f"{compute_rms(std_ratios - 1):.1%}, and {std_ratios.mean():.3f} times the exact one "
            f"on average; {SAMPLE_COUNT} samples in {seconds_per_case:.1f} s"
        )
    evaluation = insonify.evaluate(model, seed=SEED, settings={"samples": 39, "reference_cases": 2})
    print(round_metrics(evaluation), evaluation.verdict)
    print(evaluation.report)


if __name__ == "__main__":
    main()
