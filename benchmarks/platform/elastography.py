"""`elastography`: the solver's error, and the posterior against the algebraic method.

A dataset and a model that the workspace already has are reused.
"""

import time

import numpy as np

import insonify
from benchmark_helpers import (
    SEED,
    compute_rms,
    draw_cases,
    draw_parameters,
    generate_dataset,
    load_or_train_model,
    round_metrics,
)
from insonify.simulation.catalog import resolve_problem
from insonify_sims.baselines.strain_imaging import invert_strain

CASE_COUNT = 200
ROBUSTNESS_CASE_COUNT = 100
SAMPLE_COUNT = 39
SMOOTHING_WIDTHS = (0.7, 1, 1.5, 2, 3, 4, 6)
CONTRAST_RANGE = (0.25, 8)
SPECIMEN_SIZE_MM = 40


def benchmark_solver(problem):
    draws = draw_parameters(problem, 20)
    problem.solve(draws[0])
    start_time = time.perf_counter()
    solutions = [problem.solve(draw).y_clean for draw in draws]
    milliseconds = 1000 * (time.perf_counter() - start_time) / len(draws)
    refined_problem = resolve_problem("elastography", {"refinement": 4})
    errors = []
    for y, draw in zip(solutions, draws, strict=True):
        error = compute_rms(y - refined_problem.solve(draw).y_clean)
        errors.append(error / (SPECIMEN_SIZE_MM * draw["compression"]))
    print(f"solve: {milliseconds:.1f} ms; worst error {max(errors):.3%} of the compression")


def compute_best_smoothing_error(x, y, homogeneous_y):
    """Return one case's lowest RMS error of the reciprocal strain, over `SMOOTHING_WIDTHS`."""
    return min(
        compute_rms(invert_strain(y, homogeneous_y, CONTRAST_RANGE, width) - x)
        for width in SMOOTHING_WIDTHS
    )


def benchmark_algebraic_method(problem, cases, x, y):
    start_time = time.perf_counter()
    estimates = insonify.invert("elastography", y, method="algebraic").mean
    seconds_per_case = (time.perf_counter() - start_time) / len(y)
    print(f"algebraic: {compute_rms(estimates - x):.4f}, in {seconds_per_case:.2f} s")
    depths = problem.description.y.pixel_centres()[1]
    homogeneous_x = np.zeros_like(depths)
    homogeneous_displacements = {
        "plain reciprocal strain": [depths] * len(y),
        "told the true loading": [
            problem.solve(case.params | {"x": homogeneous_x}).y_clean for case in cases
        ],
    }
    for label, homogeneous_y in homogeneous_displacements.items():
        errors = list(map(compute_best_smoothing_error, x, y, homogeneous_y, strict=True))
        print(f"{label}, each case with its own best smoothing: {compute_rms(errors):.4f}")


def benchmark_posterior(label, model, x, y, **preprocessing_options):
    start_time = time.perf_counter()
    posterior = model.sample(y, SAMPLE_COUNT, 0, allow_atypical=True, **preprocessing_options)
    milliseconds = 1000 * (time.perf_counter() - start_time) / len(y) / SAMPLE_COUNT
    # Of 39 samples, the second smallest and the second largest bound a 90% interval.
    sorted_samples = np.sort(posterior.samples, axis=1)
    is_covered = (sorted_samples[:, 1] <= x) & (x <= sorted_samples[:, -2])
    is_inclusion = np.abs(x) > 0.2
    print(
        f"{label}: {compute_rms(posterior.mean - x):.4f}; 90% intervals cover "
        f"{is_covered.mean():.1%}, and {is_covered[is_inclusion].mean():.1%} where |x| > 0.2; "
        f"{milliseconds:.1f} ms a sample; {np.mean(posterior.typicality < 0.003):.1%} warned of"
    )


def simulate_fine_scans(problem, count):
    """Simulate the same specimens on a finer mesh, in 72 x 72 pixels, with 1.5 times the noise."""
    fine_problem = resolve_problem("elastography", {"rows": 144, "columns": 144})
    log_std_range = np.log(problem.description.noise.std_range)
    rng = np.random.default_rng(0)
    scans = []
    for draw in draw_parameters(problem, count):
        y = fine_problem.solve(draw | {"x": np.kron(draw["x"], np.ones((3, 3)))}).y_clean
        noise_std = 1.5 * np.exp(rng.uniform(*log_std_range))
        scans.append(y.reshape(72, 2, 72, 2).mean(axis=(1, 3)) + rng.normal(0, noise_std, (72, 72)))
    return scans


def benchmark_robustness(problem, model, x, y):
    rows, columns = np.indices(x.shape[1:])
    benchmark_posterior("without the lowest quarter", model, x, y, mask=rows < 36)
    is_interior = (abs(rows - 23.5) < 20) & (abs(columns - 23.5) < 20)
    benchmark_posterior("without a border of four pixels", model, x, y, mask=is_interior)
    correlated_noise = resolve_problem("elastography", {"noise_length": 0.83}).description.noise
    correlated_y = [case.y for case in draw_cases(problem, len(x), correlated_noise)]
    benchmark_posterior("with noise correlated over a pixel", model, x, correlated_y)
    fine_scans = simulate_fine_scans(problem, len(x))
    benchmark_posterior("from finer scans", model, x, fine_scans, pixel=SPECIMEN_SIZE_MM / 72)


def main():
    problem = resolve_problem("elastography")
    benchmark_solver(problem)
    dataset = generate_dataset("elastography", 20_000, "elastography")
    model = load_or_train_model(dataset, "elastography", minutes=5)
    cases = draw_cases(problem, CASE_COUNT)
    x = np.stack([case.x for case in cases])
    y = np.stack([case.y for case in cases])
    print(f"the prior's mean: {compute_rms(x - x.mean(axis=0)):.4f}")
    benchmark_algebraic_method(problem, cases, x, y)
    benchmark_posterior("posterior mean", model, x, y)
    benchmark_robustness(problem, model, x[:ROBUSTNESS_CASE_COUNT], y[:ROBUSTNESS_CASE_COUNT])
    evaluation = insonify.evaluate(model, seed=SEED, settings={"samples": SAMPLE_COUNT})
    print(round_metrics(evaluation), evaluation.verdict)
    print(evaluation.report)


if __name__ == "__main__":
    main()
