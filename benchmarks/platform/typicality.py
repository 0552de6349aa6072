"""How often a model rejects true, mildly mismatched and grossly wrong measurements."""

import argparse
from collections import Counter

import numpy as np
import torch

import insonify
from benchmark_helpers import draw_cases
from insonify.simulation.catalog import resolve_problem
from insonify_training.data.masking import mask_randomly

P_VALUE_THRESHOLDS = (0.01, 0.1, 0.5)
MAX_DIAGNOSED_OUTLIERS = 40


def generate_variants(description, y, y_clean):
    """Yield (label, batch), one at a time, so that only one variant is in memory."""
    yield "true", y
    yield "no noise", y_clean
    yield "twice the noise", 2 * y - y_clean
    yield "gain of 1.1", 1.1 * y
    yield "times 10", 10 * y
    yield "over 10", y / 10
    yield "upside down", y.flip(1)
    yield "negated", -y
    if description.y.is_complex:
        yield "conjugated", y.conj_physical()
    if description.missing:
        yield "true, with gaps", mask_randomly(y, description, torch.manual_seed(0), 0)


def benchmark_detector(detector, label, batch):
    p_values, is_outlier = detector.compute_scores(batch)
    causes = Counter(
        detector.explain_outlier(y) for y in batch[is_outlier][:MAX_DIAGNOSED_OUTLIERS]
    )
    cause_summary = ""
    if causes:
        ((cause, count),) = causes.most_common(1)
        cause_summary = f"{count} of {causes.total()}: {cause[:70]}"
    print(
        f"  {label}: {int(is_outlier.sum())} of {len(batch)} refused; under 0.01 / 0.1 / 0.5:",
        *(f"{(p_values < threshold).float().mean():.1%}" for threshold in P_VALUE_THRESHOLDS),
        cause_summary,
    )


def main(model_names, case_count):
    models = [insonify.load(name) for name in model_names]
    problem = resolve_problem(models[0].description.name, models[0].description.settings)
    cases = draw_cases(problem, case_count)
    for model in models:
        description = model.description
        y = torch.tensor(description.crop_to_view(np.stack([case.y for case in cases])))
        y_clean = torch.tensor(description.crop_to_view(np.stack([case.y_clean for case in cases])))
        print(model.label)
        for label, batch in generate_variants(description, y, y_clean):
            benchmark_detector(model.ood_detector, label, batch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="models of one problem")
    parser.add_argument("--cases", type=int, default=10_000)
    options = parser.parse_args()
    main(options.models, options.cases)
