"""`bubbles`: both methods against the convex baseline, on whole spectra and on eight rows.

Datasets and models that the workspace already has are reused.
"""

import time
from typing import NamedTuple

import numpy as np
import torch

import insonify
from benchmark_helpers import SEED, draw_cases, generate_dataset, is_registered, round_metrics
from insonify.simulation.catalog import resolve_problem


class TrainingRecipe(NamedTuple):
    prior: str
    row_count: int
    minutes: float
    settings: dict | None = None


CASE_COUNT = 500
EIGHT_ROW_CASE_COUNT = 300
SAMPLE_COUNT = 199
BATCH_SIZE = 50
PRIORS = ("gaussian", "narrow", "power-law", "broad")
RECIPES = {
    "bubbles": TrainingRecipe("broad", 50_000, minutes=10),
    "bubbles-lista": TrainingRecipe("broad", 50_000, minutes=10, settings={"method": "ada-lista"}),
    "bubbles-paper-data": TrainingRecipe("paper", 5000, minutes=3),
}
CLOUD = resolve_problem("bubbles").description.cloud
COLUMN_NORMS = np.linalg.norm(CLOUD.matrix, axis=0)
EIGHT_ROW_MASK = np.isin(CLOUD.frequencies, (400, 630, 1000, 1600, 2500, 3150, 4000, 6300))


def load_model(name):
    """Load a model of `RECIPES`, after training it if it is not registered."""
    if not is_registered(name):
        recipe = RECIPES[name]
        dataset_name = "bubbles" if recipe.prior == "broad" else f"bubbles-{recipe.prior}"
        dataset = generate_dataset(
            "bubbles", recipe.row_count, dataset_name, {"prior": recipe.prior}
        )
        insonify.train(dataset, name, minutes=recipe.minutes, settings=recipe.settings)
    return insonify.load(name)


def simulate_spectra(prior):
    """Return x [case, radius] and y [case, frequency]."""
    cases = draw_cases(resolve_problem("bubbles", {"prior": prior}), CASE_COUNT)
    x = np.stack([case.x for case in cases])
    y = np.stack([case.y for case in cases])
    # Scale all to one void fraction, or the few largest would dominate the mean squared error.
    scale = (1e-4 / (x @ CLOUD.volumes))[:, None]
    return x * scale, (y * scale).astype(np.float32)


def compute_squared_error(estimate, x):
    return np.mean(((estimate - x) * COLUMN_NORMS) ** 2)


def find_significant_values(x):
    """Return the mask of the values above 5% of their case's maximum."""
    return x > 0.05 * x.max(axis=1, keepdims=True)


def is_in_95_interval(samples, truth):
    """Of 199 samples along axis 1, the fifth from each end bound the central 95% interval."""
    sorted_samples = np.sort(samples, axis=1)
    return (sorted_samples[:, 4] <= truth) & (truth <= sorted_samples[:, -5])


def evaluate_posterior(model, x, y):
    """Return the posterior means, and a summary of the coverage and the speed."""
    means = []
    density_coverage = []
    void_fraction_coverage = []
    start_time = time.perf_counter()
    for offset in range(0, len(x), BATCH_SIZE):
        batch = slice(offset, offset + BATCH_SIZE)
        samples = model.core.sample(y[batch], SAMPLE_COUNT, offset).numpy()
        means.append(samples.mean(axis=1))
        density_coverage.append(is_in_95_interval(samples, x[batch]))
        void_fraction_coverage.append(
            is_in_95_interval(samples @ CLOUD.volumes, x[batch] @ CLOUD.volumes)
        )
    milliseconds_per_sample = 1000 * (time.perf_counter() - start_time) / len(x) / SAMPLE_COUNT
    band_coverage = np.concatenate(density_coverage)[find_significant_values(x)].mean()
    summary = (
        f"band {band_coverage:.1%}, void fraction {np.mean(void_fraction_coverage):.1%}, "
        f"{milliseconds_per_sample:.2f} ms a sample"
    )
    return np.concatenate(means), summary


def evaluate_ensemble_members(model, x, y):
    """Return the members' means, and a summary of the coverage of 1.96 standard deviations."""
    with torch.no_grad():
        batches = torch.tensor(y).split(BATCH_SIZE)
        estimates = torch.cat([model.core.network.estimates(batch) for batch in batches], dim=1)
    std, mean = (moment.numpy() for moment in torch.std_mean(estimates, dim=0))
    is_covered = np.abs(mean - x) <= 1.96 * std
    return mean, f"their spread covers {is_covered[find_significant_values(x)].mean():.1%}"


def compare_with_convex_method(models, prior, x, y):
    baseline_error = compute_squared_error(insonify.invert("bubbles", y, method="convex").mean, x)
    print(f"{prior}: the convex method's MSE is {baseline_error:.4g}")
    for name, model in models.items():
        estimators = {"posterior mean": evaluate_posterior}
        if model.core.sampler.sampler == "ensemble":
            estimators["members' mean"] = evaluate_ensemble_members
        for label, evaluate_estimator in estimators.items():
            mean, summary = evaluate_estimator(model, x, y)
            relative_error = compute_squared_error(mean, x) / baseline_error
            print(f"  {name}, {label}: {relative_error:.3f}; {summary}")


def main():
    models = {name: load_model(name) for name in RECIPES}
    for prior in PRIORS:
        compare_with_convex_method(models, prior, *simulate_spectra(prior))
    x, y = simulate_spectra("broad")
    masked_y = np.where(EIGHT_ROW_MASK, y, np.nan)[:EIGHT_ROW_CASE_COUNT]
    for name in ("bubbles", "bubbles-lista"):
        _, summary = evaluate_posterior(models[name], x[:EIGHT_ROW_CASE_COUNT], masked_y)
        print(f"broad, eight rows, {name}: {summary}")
        evaluation = insonify.evaluate(models[name], seed=SEED)
        print(round_metrics(evaluation), evaluation.verdict)


if __name__ == "__main__":
    main()
