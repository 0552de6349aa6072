"""insonify against sbi's best method for each scalar task, on the same 10,000 noisy simulations.

    ./run exec pip install --ignore-requires-python --group benchmark
    ./run exec python benchmarks/platform/beside_sbi.py SBIBM_DIRECTORY RESULTS_DIRECTORY

Both libraries train with their default settings. Each run is stored in
RESULTS_DIRECTORY/TASK/METHOD, and is skipped if it is there. The table has every stored run,
whichever tasks and methods are selected. A C2ST of 0.5 is exact.
"""

import argparse
import contextlib
import json
import time
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neural_network import MLPClassifier
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal

import insonify
import scalar_tasks
from scalar_tasks import DATASET_SEED, SAMPLE_COUNT, SIMULATION_COUNT, TASKS, Task

SBI_METHODS = ["npe-nsf", "npe-mdn", "nle-maf", "nle-nsf", "nle-mdn", "fmpe"]
SEED = 1
FOLD_COUNT = 5
CANDIDATE_BATCH_SIZE = 10_000
CANDIDATE_BATCH_COUNTS = (50, 10, 10)
"""For each round of the proposal's adaptation. The first round samples the prior."""
PROPOSAL_COMPONENT_COUNT = 16
PROPOSAL_FIT_SIZE = 4000
MIN_EFFECTIVE_SIZE = 300
OVERSAMPLING_FACTOR = 64

simulate_pairs = cache(Task.simulate_pairs)


def compute_c2st(reference, samples, fold_count):
    """Return sbibm's classifier accuracy, averaged over the first `fold_count` of its folds."""
    features = (np.concatenate([reference, samples]) - reference.mean(0)) / reference.std(0)
    labels = np.repeat([0, 1], [len(reference), len(samples)])
    width = 10 * features.shape[1]
    classifier = MLPClassifier((width, width), max_iter=10_000, random_state=SEED)
    folds = islice(KFold(FOLD_COUNT, shuffle=True, random_state=SEED).split(features), fold_count)
    return float(cross_val_score(classifier, np.float32(features), labels, cv=list(folds)).mean())


def compute_effective_size(log_weights):
    return float(1 / log_weights.softmax(0).square().sum())


def fit_proposal(x, log_weights):
    """Fit a Gaussian mixture, with doubled covariances, to the weighted candidates `x`."""
    # Tempering keeps a few dominant weights from collapsing the mixture.
    while compute_effective_size(log_weights) < MIN_EFFECTIVE_SIZE:
        log_weights = 0.8 * log_weights
    resampled = x[torch.multinomial(log_weights.softmax(0), PROPOSAL_FIT_SIZE, True)].double()
    std = resampled.std(0)
    mixture = GaussianMixture(PROPOSAL_COMPONENT_COUNT, reg_covar=1e-3, random_state=SEED)
    mixture.fit((resampled / std).numpy())
    means = torch.tensor(mixture.means_) * std
    covariances = 2 * torch.tensor(mixture.covariances_) * torch.outer(std, std)
    components = MultivariateNormal(means.float(), covariances.float())
    return MixtureSameFamily(Categorical(torch.tensor(mixture.weights_).float()), components)


@torch.no_grad()
def sample_likelihood_posterior(estimator, prior, y):
    """Sample NLE's posterior with sbi's importance resampling, from an adapted proposal.

    Unlike the chains of sbi's slice sampler, these samples are independent, and weight separate
    modes correctly.
    """
    from sbi.inference import ImportanceSamplingPosterior, likelihood_estimator_based_potential

    potential = likelihood_estimator_based_potential(estimator, prior)[0].bind(y)
    proposal = prior
    for batch_count in CANDIDATE_BATCH_COUNTS:
        batches = proposal.sample((batch_count, CANDIDATE_BATCH_SIZE))
        log_weights = torch.cat([potential(x).flatten() - proposal.log_prob(x) for x in batches])
        # A draw of the prior may round onto its open bound, where both densities are zero.
        log_weights = log_weights.masked_fill(log_weights.isnan(), -torch.inf)
        proposal = fit_proposal(batches.flatten(0, 1), log_weights)
    efficiency = compute_effective_size(log_weights) / len(log_weights)
    print(f"  effective sample size: {efficiency:.0%} of the candidates", flush=True)
    return ImportanceSamplingPosterior(potential, proposal).sample(
        (SAMPLE_COUNT,),
        y,
        oversampling_factor=OVERSAMPLING_FACTOR,
        max_sampling_batch_size=CANDIDATE_BATCH_SIZE // OVERSAMPLING_FACTOR,
    )


def prepare_sbi(task, method, directory):
    """Return a function that trains `method` until sbi stops it, and returns a sampler."""
    from sbi.inference import FMPE, NLE, NPE
    from sbi.neural_nets import MAFConfig, MDNConfig, NSFConfig
    from sbi.utils import BoxUniform

    torch.manual_seed(SEED)
    prior = BoxUniform(*torch.tensor(np.float32([task.prior.low, task.prior.high])))
    family, _, network = method.partition("-")
    trainer_class = {"npe": NPE, "nle": NLE, "fmpe": FMPE}[family]
    config_classes = {"maf": MAFConfig, "mdn": MDNConfig, "nsf": NSFConfig}
    options = {"density_estimator": config_classes[network]()} if network else {}
    with contextlib.chdir(directory):  # sbi writes its logs to the working directory.
        trainer = trainer_class(prior, show_progress_bars=False, **options)
    trainer.append_simulations(*map(torch.tensor, simulate_pairs(task)))

    def train_model():
        estimator = trainer.train()
        if family == "nle":
            draw_samples = partial(sample_likelihood_posterior, estimator, prior)
        else:
            posterior = trainer.build_posterior()
            draw_samples = partial(posterior.sample, (SAMPLE_COUNT,), show_progress_bars=False)
        return lambda y: draw_samples(torch.tensor(y)[None]).numpy()

    return train_model


def prepare_insonify(task, minutes, directory):
    """Return a function that trains for at most `minutes`, and returns a sampler."""
    source = f"{scalar_tasks.__file__}:{task.name}"
    dataset = insonify.generate(source, SIMULATION_COUNT, directory / "dataset", seed=DATASET_SEED)
    rows = dataset.read()
    if not all(map(np.array_equal, (rows.x, rows.y), simulate_pairs(task), strict=True)):
        raise RuntimeError(f"The dataset of {task.name} differs from the simulations for sbi.")

    def train_model():
        # A new name prevents `train` from resuming an earlier run.
        model = insonify.train(dataset, f"{task.name}-{time.time_ns()}", minutes=minutes)
        return lambda y: model.sample(y, SAMPLE_COUNT, seed=SEED).samples

    return train_model


def measure_call(function):
    """Return the result of `function`, its wall seconds and this process's CPU seconds."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    result = function()
    return result, time.perf_counter() - wall_start, time.process_time() - cpu_start


def save_run(train_model, references, run_file):
    draw_samples, train_wall_seconds, train_cpu_seconds = measure_call(train_model)
    samples, sample_wall_seconds, sample_cpu_seconds = measure_call(
        lambda: [draw_samples(reference.y) for reference in references]
    )
    np.savez(
        run_file,
        samples=samples,
        train_wall_seconds=train_wall_seconds,
        train_cpu_seconds=train_cpu_seconds,
        sample_wall_seconds=sample_wall_seconds,
        sample_cpu_seconds=sample_cpu_seconds,
    )


def save_scores(run_file, references, fold_count, score_file):
    with np.load(run_file) as run:
        pairs = list(zip(references, run["samples"], strict=True))
    scores, _, cpu_seconds = measure_call(
        lambda: [
            compute_c2st(reference.samples, samples, fold_count) for reference, samples in pairs
        ]
    )
    score_file.write_text(json.dumps({"c2st": scores, "cpu_seconds": cpu_seconds}))


def format_run(run_file, scores):
    """Return the table cells of one run. insonify trains in other processes: no CPU time."""
    with np.load(run_file) as run:
        is_sbi = run_file.parent.name in SBI_METHODS
        return [
            " / ".join(f"{score:.3f}" for score in scores),
            f"{np.mean(scores):.3f}",
            f"{run['train_wall_seconds']:.0f}",
            f"{run['train_cpu_seconds']:.0f}" if is_sbi else "",
            f"{len(scores) * SAMPLE_COUNT / run['sample_wall_seconds']:,.0f}",
        ]


def print_table(results_directory, score_file_name, insonify_label):
    """Print the scored runs, and compare both libraries on the tasks that both have run."""
    print("| Task | Method | C2ST | Mean | Training, s | CPU, s | Samples a second |")
    print("| --- " * 7 + "|")
    mean_scores = []
    for name in TASKS:
        scores = {
            file.parent.name: json.loads(file.read_text())["c2st"]
            for file in sorted((results_directory / name).glob(f"*/{score_file_name}"))
        }
        means = {method: np.mean(values) for method, values in scores.items()}
        best_method = min(means.keys() & SBI_METHODS, key=means.get, default=None)
        for method in scores:
            label = f"{method}, sbi's best" if method == best_method else method
            cells = format_run(results_directory / name / method / "run.npz", scores[method])
            print(f"| {' | '.join([name, label, *cells])} |")
        if best_method and insonify_label in means:
            mean_scores.append([means[insonify_label], means[best_method]])
    if mean_scores:
        insonify_excess, sbi_excess = np.mean(mean_scores, axis=0) - 0.5
        print(
            f"\nMean C2ST above 0.5 on {len(mean_scores)} of {len(TASKS)} tasks: insonify "
            f"{insonify_excess:.4f}, sbi {sbi_excess:.4f}, ratio {insonify_excess / sbi_excess:.2f}"
        )


def main(options):
    results_directory = options.results_directory.resolve()
    insonify_label = f"insonify-{options.minutes:g}min"
    fold_count = 1 if options.quick else FOLD_COUNT
    score_file_name = f"c2st-{fold_count}-fold.json"
    for name in options.tasks:
        task = TASKS[name]
        references = task.load_references(options.sbibm_directory, results_directory)
        for method in options.methods:
            is_sbi = method in SBI_METHODS
            directory = results_directory / name / (method if is_sbi else insonify_label)
            directory.mkdir(parents=True, exist_ok=True)
            run_file, score_file = directory / "run.npz", directory / score_file_name
            if not run_file.exists():
                print(f"{name}: training {method}", flush=True)
                if is_sbi:
                    train_model = prepare_sbi(task, method, directory)
                else:
                    train_model = prepare_insonify(task, options.minutes, directory)
                save_run(train_model, references, run_file)
            if not score_file.exists():
                save_scores(run_file, references, fold_count, score_file)
    print_table(results_directory, score_file_name, insonify_label)


if __name__ == "__main__":
    methods = ["insonify", *SBI_METHODS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sbibm_directory", type=Path, help="holds TASK/1 to TASK/3")
    parser.add_argument("results_directory", type=Path)
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="*", choices=methods, default=methods)
    parser.add_argument("--minutes", type=float, default=2.5, help="insonify's training budget")
    parser.add_argument("--quick", action="store_true", help="score one fold, in separate files")
    main(parser.parse_args())
