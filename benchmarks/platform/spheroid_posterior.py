"""`spheroid`: the posterior against the algebraic method, and on out-of-distribution scans.

A dataset and a model that the workspace already has are reused. Every metric is over the pixels
of the spheroid.
"""

import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

import insonify
from benchmark_helpers import SEED, compute_rms, draw_cases, generate_dataset, load_or_train_model
from insonify.core.workspace import get_workspace
from insonify.simulation.catalog import resolve_problem
from insonify_sims.problems.spheroid import Settings
from insonify_sims.problems.spheroid.baseline import invert_phase_strain
from insonify_training.data.noise import add_noise
from insonify_training.seeding import create_generator

CASE_COUNT = 100
SAMPLE_COUNT = 99
ROBUSTNESS_CASE_COUNT = 16
ROBUSTNESS_SAMPLE_COUNT = 19
SMOOTHING_WIDTHS = (1.5, 2, 2.5, 3, 3.5, 4, 5, 6)
PEAK_MEMORY_SCRIPT = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def compute_best_smoothing_error(x, y):
    """Return one case's lowest sum of squared errors, over `SMOOTHING_WIDTHS`."""
    estimates = (invert_phase_strain(Settings(), y, width) for width in SMOOTHING_WIDTHS)
    return min(np.sum((estimate - x)[x != 0] ** 2) for estimate in estimates)


def benchmark_baselines(x, y):
    is_inside = x != 0
    print(f"the true outline, filled with the prior's mean: {x[is_inside].std():.4f}")
    start_time = time.perf_counter()
    estimates = insonify.invert("spheroid", y, method="algebraic").mean
    seconds_per_case = (time.perf_counter() - start_time) / len(y)
    print(f"algebraic: {compute_rms((estimates - x)[is_inside]):.4f}, in {seconds_per_case:.2f} s")
    squared_error = sum(map(compute_best_smoothing_error, x, y, strict=True))
    best_error = np.sqrt(squared_error / is_inside.sum())
    print(f"algebraic, each case with its own best smoothing: {best_error:.4f}")


def benchmark_posterior(
    label, model, x, scans, sample_count=ROBUSTNESS_SAMPLE_COUNT, **preprocessing_options
):
    # The samples at this rank from each end bound a 90% interval.
    rank = (sample_count + 1) // 20
    errors = []
    is_covered = []
    warnings = []
    for seed, (truth, y) in enumerate(zip(x, scans, strict=True)):
        posterior = model.sample(
            y, sample_count, seed, allow_atypical=True, **preprocessing_options
        )
        is_inside = truth != 0
        sorted_samples = np.sort(posterior.samples[:, is_inside], axis=0)
        values = truth[is_inside]
        errors.append(sorted_samples.mean(axis=0) - values)
        is_covered.append((sorted_samples[rank - 1] <= values) & (values <= sorted_samples[-rank]))
        if posterior.warning:
            warnings.append(posterior.warning)
    rejected_count = sum("far outside" in warning for warning in warnings)
    print(
        f"{label}: {compute_rms(np.concatenate(errors)):.4f}; 90% intervals cover "
        f"{np.concatenate(is_covered).mean():.1%}; {len(warnings)} warned of, "
        f"{rejected_count} refused",
        flush=True,
    )


def benchmark_sample_command(y):
    """Time 200 samples with their output file and figure, from a cold start."""
    scan_path = get_workspace() / "spheroid-scan.npy"
    np.save(scan_path, y)
    output_path = scan_path.with_suffix(".npz")
    argv = ["insonify", "sample", "spheroid", scan_path, "-n", "200", "-o", output_path]
    start_time = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, *argv], text=True)
    seconds = time.perf_counter() - start_time
    kilobytes = int(output.split()[-1])
    print(f"sample -n 200: {seconds:.1f} s, {kilobytes / 2**20:.2f} GB")


def benchmark_noise_levels(model, x, cases):
    y_clean = torch.tensor(np.stack([case.y_clean for case in cases]))
    for snr in [(10, 3), (20, 6), (3, 10), (6, 6), (5, 1.5), (3, 1)]:
        noise = replace(model.description.noise, snr=snr)
        y = add_noise(y_clean, noise, create_generator("cpu", SEED)).numpy()
        benchmark_posterior(f"k from {snr[0]} to {snr[1]}", model, x, y)


def simulate_b_scan_pair(phase, snr, rng, speckle):
    """Return two complex scans whose product has the mean `snr`, and a random phase offset."""

    def draw_complex_normal():
        return rng.normal(size=phase.shape) + 1j * rng.normal(size=phase.shape)

    field = draw_complex_normal()
    field = field / np.sqrt(2) if speckle else np.exp(1j * np.angle(field))
    signal = np.sqrt(2) * snr * field
    phase_shift = phase + rng.uniform(0, 7)
    before = signal + draw_complex_normal()
    after = signal * np.exp(1j * phase_shift) + draw_complex_normal()
    return [before, after]


def simulate_b_scans(cases, pixels, rng, speckle=False):
    problem = resolve_problem("spheroid", {"pixels": pixels, "shift": 0})
    snr = problem.description.noise.compute_row_snr(pixels)[:, None]
    phases = (problem.solve(case.params).y_clean for case in cases)
    return [simulate_b_scan_pair(phase, snr, rng, speckle) for phase in phases]


def benchmark_scan_artifacts(model, x, cases):
    rng = np.random.default_rng(SEED)
    for pixels in (400, 171, 128):
        pixel_size = 256 / pixels
        scans = simulate_b_scans(cases, pixels, rng)
        benchmark_posterior(f"B-scans of {pixel_size:.2f} um", model, x, scans, pixel=pixel_size)
    scans = simulate_b_scans(cases, 256, rng, speckle=True)
    benchmark_posterior("B-scans with speckle", model, x, scans)
    scans = [np.angle(gaussian_filter(np.exp(1j * case.y), 1.0)) for case in cases]
    benchmark_posterior("smoothed over 1 um", model, x, scans)
    scans = [case.y + rng.normal(0, 0.1, 256) for case in cases]
    benchmark_posterior("with 0.1 rad of jitter between columns", model, x, scans)
    depths = np.indices(x.shape[1:])[0]
    scans = [case.y for case in cases]
    benchmark_posterior("without the lowest 40 um", model, x, scans, mask=depths < 216)
    quadratic_phase = 0.1 * (depths - 127.5) ** 2 / 256 * 22 / 800
    scans = [case.y + quadratic_phase * case.params["compression"] for case in cases]
    benchmark_posterior("with a strain that grows by 20% over the depth", model, x, scans)


def main():
    problem = resolve_problem("spheroid")
    dataset = generate_dataset("spheroid", 6000, "spheroid")
    model = load_or_train_model(dataset, "spheroid", minutes=30)
    cases = draw_cases(problem, CASE_COUNT)
    x = np.stack([case.x for case in cases])
    y = np.stack([case.y for case in cases])
    benchmark_sample_command(y[0])
    benchmark_baselines(x, y)
    benchmark_posterior("posterior mean", model, x, y, SAMPLE_COUNT)
    subset = slice(ROBUSTNESS_CASE_COUNT)
    benchmark_noise_levels(model, x[subset], cases[subset])
    benchmark_scan_artifacts(model, x[subset], cases[subset])


if __name__ == "__main__":
    main()
