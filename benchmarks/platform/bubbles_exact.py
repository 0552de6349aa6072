"""`bubbles` from eight rows, against the exact posterior of the void fraction.

With so few rows the likelihood is broad enough for importance sampling of shapes from the prior.
Each shape's amplitude is sampled, and the noise level is marginalized on a grid.
"""

import numpy as np

from benchmark_helpers import SEED
from bubbles_posterior import CLOUD, EIGHT_ROW_MASK, load_model, simulate_spectra
from insonify.simulation.catalog import resolve_problem
from insonify_sims.problem import Stream
from insonify_sims.problems.bubbles.size_distributions import compute_density

SHAPE_COUNT = 300_000
SHAPES_PER_BATCH = 1000
CASE_COUNT = 60
SAMPLE_COUNT = 1000
MIN_EFFECTIVE_SIZE = 100
QUANTILES = (0.025, 0.5, 0.975)
NOISE_LEVELS = np.geomspace(0.01, 0.5, 25)[:-1] * 50 ** (1 / 48)
"""The midpoints of 24 logarithmic bins."""


def draw_prior_shapes():
    """Return the eight rows [shape, 8] and the void fractions [shape], for spectra of RMS 1."""
    problem = resolve_problem("bubbles")
    rng = Stream.TUNE.create_rng(SEED, 0)
    rows = []
    void_fractions = []
    for _ in range(SHAPE_COUNT // SHAPES_PER_BATCH):
        x = np.stack([compute_density(problem.draw(rng), CLOUD) for _ in range(SHAPES_PER_BATCH)])
        y = x @ CLOUD.matrix.T
        amplitudes = np.sqrt(np.mean(y**2, axis=1))
        rows.append(y[:, EIGHT_ROW_MASK] / amplitudes[:, None])
        void_fractions.append(x @ CLOUD.volumes / amplitudes)
    return np.concatenate(rows), np.concatenate(void_fractions)


def compute_exact_quantiles(y, rows, void_fractions, rng):
    """Return the void fraction's `QUANTILES`, and the effective number of shapes.

    With u = 1 / amplitude, log-uniform, the likelihood is u^8 exp(-|u y - rows|^2 / 2 level^2).
    """
    y_norm = np.linalg.norm(y)
    projections = rows @ y / y_norm
    squared_residuals = np.sum(rows**2, axis=1) - projections**2
    levels = NOISE_LEVELS[:, None]
    # The proposal is the likelihood's Gaussian factor, shifted to the integrand's mode.
    modes = (projections + np.sqrt(projections**2 + 28 * levels**2)) / 2
    z = rng.normal(size=modes.shape)
    u = np.maximum(modes + levels * z, 1e-30)
    squared_distances = squared_residuals + (u - projections) ** 2
    log_weights = 7 * np.log(u / levels) - squared_distances / (2 * levels**2) + z**2 / 2
    weights = np.exp(log_weights - log_weights.max())  # [level, shape]
    weights /= weights.sum()
    values = (void_fractions * y_norm / u).ravel()
    quantiles = np.quantile(values, QUANTILES, weights=weights.ravel(), method="inverted_cdf")
    return quantiles, 1 / np.sum(weights.sum(axis=0) ** 2)


def main():
    rows, void_fractions = draw_prior_shapes()
    rng = np.random.default_rng(SEED)
    _, spectra = simulate_spectra("broad")
    spectra = spectra[:CASE_COUNT]
    results = [
        compute_exact_quantiles(y[EIGHT_ROW_MASK].astype(float), rows, void_fractions, rng)
        for y in spectra
    ]
    is_reliable = np.array([size >= MIN_EFFECTIVE_SIZE for _, size in results])
    exact_low, exact_median, exact_high = np.log([values for values, _ in results])[is_reliable].T
    exact_width = exact_high - exact_low
    print(
        f"{is_reliable.sum()} of {CASE_COUNT} cases have {MIN_EFFECTIVE_SIZE} effective shapes "
        "or more"
    )
    masked_spectra = np.where(EIGHT_ROW_MASK, spectra, np.nan)[is_reliable]
    for name in ("bubbles", "bubbles-lista"):
        samples = load_model(name).core.sample(masked_spectra, SAMPLE_COUNT, 0).numpy()
        low, median, high = np.log(np.quantile(samples @ CLOUD.volumes, QUANTILES, axis=1))
        shift = np.median(np.abs(median - exact_median) / exact_width)
        ratios = np.quantile((high - low) / exact_width, [0.1, 0.5, 0.9]).round(2)
        print(f"{name}: median off by {shift:.3f} of the interval; width over the exact {ratios}")


if __name__ == "__main__":
    main()
