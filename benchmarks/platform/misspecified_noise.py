"""Thesis Table 4.5: a model trained at 5% noise and one trained on a range, at 2.5% and 10%.

The thesis's Monte Carlo reference also assumes 5%. What matters to a user is the reference at the
true level. Both errors are shown, with the posterior's width relative to the true posterior's.
"""

import argparse

import numpy as np

import insonify
from inclusion_posterior import train_inclusion_model
from insonify.evaluation.evaluator import compute_moment_errors

PHANTOM_SEEDS = range(100, 110)
ASSUMED_NOISE_LEVEL = 0.05
TRUE_NOISE_LEVELS = (0.025, 0.1)


def run_monte_carlo(y, noise_level):
    return insonify.invert("inclusion", y, method="monte-carlo", settings={"noise": noise_level})


def measure_phantom(models, noise_level, seed):
    """Return [model, 5]: the two errors against each reference, then the relative width."""
    case = insonify.simulate("inclusion", seed=seed, settings={"noise": noise_level})
    assumed_reference = run_monte_carlo(case.y, ASSUMED_NOISE_LEVEL)
    true_reference = run_monte_carlo(case.y, noise_level)
    x_range = float(np.ptp(case.x))
    rows = []
    for model in models:
        posterior = model.sample(case.y, 1000, seed)
        assumed_errors = compute_moment_errors(posterior, assumed_reference, x_range)
        true_errors = compute_moment_errors(posterior, true_reference, x_range)
        # An edge that is uncertain by d pixels has a summed variance proportional to d.
        width_ratio = (posterior.std**2).sum() / (true_reference.std**2).sum()
        rows.append([*assumed_errors, *true_errors, width_ratio])
    return rows


def main(models_by_label):
    print("true noise | model | against Monte Carlo at 5% | at the true level | width")
    template = "{:.1%} | {} | {:.4f} / {:.4f} | {:.4f} / {:.4f} | {:.2f}"
    for level in TRUE_NOISE_LEVELS:
        results = [measure_phantom(models_by_label.values(), level, seed) for seed in PHANTOM_SEEDS]
        for label, means in zip(models_by_label, np.mean(results, axis=0), strict=True):
            print(template.format(level, label, *means))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", help="a model trained at 5%%; default: train one")
    parser.add_argument("--ranged", help="a model trained on the range; default: train one")
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()
    fixed_model = options.fixed or train_inclusion_model(
        "benchmark-fixed", options.minutes, noise=ASSUMED_NOISE_LEVEL
    )
    ranged_model = options.ranged or train_inclusion_model("benchmark", options.minutes)
    main(
        {
            "trained at 5%": insonify.load(fixed_model),
            "trained on the range": insonify.load(ranged_model),
        }
    )
