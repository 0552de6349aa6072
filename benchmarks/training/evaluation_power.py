"""How often `evaluate` fails exact posteriors, and how often it names a bias of half a deviation.

PYTHONPATH=tests python benchmarks/training/evaluation_power.py --seeds 25 --cases 200
"""

import argparse
from collections import Counter

import numpy as np

from posteriors import EXACT_POSTERIORS, draw_gaussian


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=25)
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--samples", type=int, default=100)
    options = parser.parse_args()
    sizes = (options.cases, options.samples)
    rng = np.random.default_rng(sizes)

    def draw_biased(rng, *sizes):
        draws = draw_gaussian(rng, *sizes)
        draws.samples[..., 2] += 0.5 * 0.2**0.5
        return draws

    for name, draw in (EXACT_POSTERIORS | {"bias in p2": draw_biased}).items():
        reports = (draw(rng, *sizes).evaluate(seed=seed) for seed in range(options.seeds))
        diagnoses = Counter(str(report.diagnosis or "passed") for report in reports)
        print(f"{name}: {dict(diagnoses)}", flush=True)


if __name__ == "__main__":
    main()
