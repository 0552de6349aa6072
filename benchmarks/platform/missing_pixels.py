"""`inclusion` with missing pixels: one model, evaluated at several missing fractions."""

import insonify
from benchmark_helpers import SEED, round_metrics
from inclusion_posterior import generate_inclusion_dataset


def main():
    dataset = generate_inclusion_dataset()
    model = insonify.train(dataset, "patchy", steps=6000, settings={"missing": 0.5})
    for missing in (0, 0.3, 0.5):
        settings = {"cases": 300, "samples": 39, "missing": missing, "reference_cases": 5}
        evaluation = insonify.evaluate(model, seed=SEED, settings=settings)
        metrics = round_metrics(evaluation, digits=4)
        metrics = {name: value for name, value in metrics.items() if "_50" not in name}
        print(missing, metrics, evaluation.reference_errors, evaluation.verdict, flush=True)


if __name__ == "__main__":
    main()
