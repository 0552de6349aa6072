"""An approximate lower bound on the error of any method on `spheroid`.

An oracle knows the number of nuclei and their approximate positions. Its posterior, sampled by
Metropolis, is the prior with its spacing constraint times the likelihood linearized at the truth.
"""

from dataclasses import replace

import numpy as np

from benchmark_helpers import compute_rms, draw_parameters
from insonify.simulation.catalog import resolve_problem
from insonify_sims.problem import wrap_phase
from insonify_sims.problems.spheroid import Settings
from insonify_sims.problems.spheroid.prior import Spheroid
from spheroid_posterior import ROBUSTNESS_CASE_COUNT

PIXEL_CENTERS = np.arange(256) - 127.5
UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(128) / 128)
MIN_GAP = 2
METROPOLIS_STEPS = 60_000
BURN_IN_STEPS = 6000
THINNING = 300


def pack_parameters(spheroid):
    """Return the parameter vector. It holds log moduli, in which the phase is nearly linear."""
    log_contrasts = np.log(spheroid.cells[:, 3:] / spheroid.hydrogel)
    cells = np.column_stack([spheroid.cells[:, :3], log_contrasts])
    aspect = spheroid.height / spheroid.width
    log_hydrogel = np.log(spheroid.hydrogel)
    return np.array([*spheroid.centre, spheroid.width, aspect, log_hydrogel, *cells.flat])


def unpack_parameters(template, parameters):
    """Invert `pack_parameters`. The other fields are those of the spheroid `template`."""
    center_x, center_y, width, aspect, log_hydrogel = parameters[:5]
    cells = parameters[5:].reshape(-1, 5).copy()
    cells[:, 3:] = np.exp(cells[:, 3:] + log_hydrogel)
    return replace(
        template,
        centre=np.array([center_x, center_y]),
        cells=cells,
        width=width,
        height=aspect * width,
        hydrogel=np.exp(log_hydrogel),
    )


def compute_min_gap(spheroid):
    """Return the smallest distance between two nuclei, or between a nucleus and the outline."""
    centers = spheroid.cells[:, :2] @ (1, 1j)
    radii = spheroid.cells[:, 2]
    ellipse = (spheroid.width * UNIT_CIRCLE.real + 1j * spheroid.height * UNIT_CIRCLE.imag) / 2
    outline = spheroid.centre @ (1, 1j) + ellipse
    pair_gaps = abs(centers[:, None] - centers) - radii[:, None] - radii
    np.fill_diagonal(pair_gaps, np.inf)
    outline_gaps = abs(centers[:, None] - outline).min(axis=1) - radii
    return min(pair_gaps.min(), outline_gaps.min())


def compute_log_prior(spheroid):
    if compute_min_gap(spheroid) < MIN_GAP:
        return -np.inf
    normal_priors = [
        (spheroid.centre, 0, 13.33),
        (spheroid.width, 105, 8.33),
        (spheroid.height / spheroid.width, 0.9, 0.0167),
        (spheroid.hydrogel, 7.5, 0.833),
        (spheroid.cells[:, 2], 7.5, 0.5),
        (spheroid.cells[:, 3], 32.5, 5.833),
        (spheroid.cells[:, 4], 10, 1.67),
    ]
    z_scores = np.hstack([(values - mean) / std for values, mean, std in normal_priors])
    log_jacobian = np.log(spheroid.cells[:, 3:]).sum() + np.log(spheroid.hydrogel)
    return -z_scores @ z_scores / 2 + log_jacobian


def compute_fisher_information(problem, spheroid, step_sizes):
    """Differentiate the phase by central differences, and weight it by the noise's precision."""
    parameters = pack_parameters(spheroid)
    snr = problem.description.noise.compute_row_snr(256)[:, None]
    sensitivities = []
    for step in np.diag(step_sizes):
        upper_y = problem.solve(unpack_parameters(spheroid, parameters + step).to_params()).y_clean
        lower_y = problem.solve(unpack_parameters(spheroid, parameters - step).to_params()).y_clean
        whitened_difference = wrap_phase(upper_y - lower_y) * np.sqrt(snr**2 - 1)
        sensitivities.append(whitened_difference.ravel() / (2 * step.sum()))
    return np.array(sensitivities) @ np.array(sensitivities).T


def run_oracle(problem, draw, rng):
    """Return the posterior mean's error and the posterior variance, at the spheroid's pixels."""
    spheroid = Spheroid.from_params(draw, Settings())
    true_parameters = pack_parameters(spheroid)
    parameter_count = len(true_parameters)
    step_sizes = np.array([2, 2, 3, 0.03, 0.1, *[1, 1, 0.5, 0.2, 0.2] * len(spheroid.cells)])
    x = problem.solve(draw).x
    is_inside = x != 0
    information = compute_fisher_information(problem, spheroid, step_sizes)
    # At the truth, the noise makes the log-likelihood's gradient N(0, information).
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    gradient = eigenvectors @ (np.sqrt(eigenvalues.clip(0)) * rng.normal(size=parameter_count))
    proposal_axes = np.linalg.cholesky(np.linalg.inv(information + np.diag(step_sizes**-2.0)))

    def compute_log_density(offset):
        log_prior = compute_log_prior(unpack_parameters(spheroid, true_parameters + offset))
        return log_prior + offset @ (gradient - information @ offset / 2)

    offset = np.zeros(parameter_count)
    log_density = compute_log_density(offset)
    samples = []
    for step in range(METROPOLIS_STEPS):
        proposal = offset + 1.5 * rng.normal() * proposal_axes[:, step % parameter_count]
        proposal_log_density = compute_log_density(proposal)
        if np.log(rng.random()) < proposal_log_density - log_density:
            offset = proposal
            log_density = proposal_log_density
        if step % THINNING == 0 and step > BURN_IN_STEPS:
            sample = unpack_parameters(spheroid, true_parameters + offset)
            samples.append(sample.compute_log_modulus(PIXEL_CENTERS, -PIXEL_CENTERS)[is_inside])
    return np.mean(samples, axis=0) - x[is_inside], np.var(samples, axis=0)


def main():
    problem = resolve_problem("spheroid", {"shift": 0})
    rng = np.random.default_rng(0)
    draws = draw_parameters(problem, ROBUSTNESS_CASE_COUNT)
    results = [run_oracle(problem, draw, rng) for draw in draws]
    errors, variances = map(np.concatenate, zip(*results, strict=True))
    print(f"error {compute_rms(errors):.4f}, spread {np.sqrt(variances.mean()):.4f}")


if __name__ == "__main__":
    main()
