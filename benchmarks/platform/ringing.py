"""The network for scalars against quadrature: examples/ringing.py, with its stored noise."""

import argparse
from pathlib import Path

import numpy as np
from scipy.stats import qmc

import insonify
from benchmark_helpers import SEED, compute_rms, generate_dataset, round_metrics

PROBLEM = f"{Path(__file__).parents[2]}/examples/ringing.py:problem"
CASE_COUNT = 30


def build_quadrature():
    """Return 2^19 Sobol points of the prior [point, 3], and their noise-free y [point, time]."""
    points = qmc.scale(qmc.Sobol(3, seed=0).random(2**19), [3, 0.02, 10], [5, 0.2, 30])
    frequency, damping, speed = np.float32(points).T[..., None]
    times = (np.arange(75, dtype=np.float32) + 0.5) / 75
    omega = 2 * np.pi * frequency
    damped_omega = omega * np.sqrt(1 - damping**2)
    envelope = speed / damped_omega * np.exp(-damping * omega * times)
    return points, envelope * np.sin(damped_omega * times)


def compute_exact_moments(y, points, y_clean):
    """Return the posterior's mean and std, for Student's t noise with 5 degrees of freedom."""
    log_likelihoods = -3 * np.log1p(((y - y_clean) / 0.05) ** 2 / 5).sum(axis=1)
    weights = np.exp(log_likelihoods - log_likelihoods.max())
    mean = np.average(points, axis=0, weights=weights)
    return mean, np.sqrt(np.average((points - mean) ** 2, axis=0, weights=weights))


def main(minutes):
    dataset = generate_dataset(PROBLEM, 20_000, "ringing")
    model = insonify.train(dataset, "ringing", minutes=minutes)
    points, y_clean = build_quadrature()
    mean_errors = []
    std_ratios = []
    for index in range(CASE_COUNT):
        y = insonify.simulate(PROBLEM, seed=SEED + index).y
        exact_mean, exact_std = compute_exact_moments(y, points, y_clean)
        posterior = model.sample(y, 1000, 0)
        mean_errors.append((posterior.mean - exact_mean) / exact_std)
        std_ratios.append(posterior.std / exact_std)
    print("mean off by, in exact deviations:", compute_rms(mean_errors, axis=0).round(2))
    print("deviation over the exact one:", np.mean(std_ratios, axis=0).round(2))
    evaluation = insonify.evaluate(model, seed=SEED, settings={"cases": 500})
    coverages = {name: value for name, value in round_metrics(evaluation).items() if "_90" in name}
    print(coverages, evaluation.verdict)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, help="by default, the budget of train")
    main(parser.parse_args().minutes)
