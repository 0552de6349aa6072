"""Close a campaign: record which rows failed, and what part of the prior they removed."""

from dataclasses import replace
from functools import partial

import numpy as np

from insonify.cluster.tasks import parallel_map
from insonify.datasets.generation.actor import draw_row
from insonify.datasets.generation.draw_table import FeatureGroup, build_draw_table, extract_features
from insonify.datasets.generation.messages import RowFailure
from insonify_sims.problem import Draw, Problem, extract_params
from insonify_training.data.dataset import Dataset
from insonify_training.data.lost_prior import FailureRegion, FailureSample, LostPrior

MAX_FAILED_DRAWS = 4096
MAX_SOLVED_DRAWS = 8192


def finish_dataset(dataset: Dataset, problem: Problem, failures: list[RowFailure]) -> Dataset:
    """Write the final manifest, with the account of any `failures`, and return the dataset."""
    lost_prior, sample = _analyze_failures(dataset, problem, failures) if failures else (None, None)
    # No task has staged a shard for a row that kills its actor.
    for span in dataset.find_missing_spans():
        dataset.get_shard_file(span).write(dataset.encode_shard([], [], [], []))
    dataset = replace(dataset, lost_prior=lost_prior, is_pending=False)
    dataset.write_failure_sample(sample)
    dataset.write_manifest()
    return dataset


def has_nuisances(problem: Problem, seed: int) -> bool:
    """Return whether the prior draws x itself, and parameters besides."""
    draw = draw_row(problem, seed, 0)
    names = set(extract_params(draw)) - set(problem.description.x.channels)
    return bool(names) and problem.extract_x(draw) is not None


def _analyze_failures(
    dataset: Dataset, problem: Problem, failures: list[RowFailure]
) -> tuple[LostPrior, FailureSample]:
    # SciPy's statistics take a second to import.
    from insonify.datasets.generation.failure_regions import find_failure_rules

    failed_indices = np.sort([failure["index"] for failure in failures])
    candidates = np.arange(min(dataset.size, len(failures) + MAX_SOLVED_DRAWS))
    solved_indices = np.setdiff1d(candidates, failed_indices)[:MAX_SOLVED_DRAWS]
    indices = [*failed_indices[:MAX_FAILED_DRAWS].tolist(), *solved_indices.tolist()]
    extract_row = partial(_extract_row_features, problem, dataset.seed)
    table = build_draw_table(list(parallel_map("Locating failures", extract_row, indices)))
    is_failed = np.isin(indices, failed_indices)
    rules = find_failure_rules(table, is_failed)

    # The two outcomes are sampled at different rates.
    fraction = len(failures) / dataset.size
    masses = np.where(is_failed, fraction / is_failed.sum(), (1 - fraction) / len(solved_indices))
    regions = []
    is_background = np.ones_like(is_failed)
    nuisance_names = _list_nuisance_names(problem, draw_row(problem, dataset.seed, 0))
    for text, feature_names, is_covered in rules:
        failed_mass = float(masses[is_covered & is_failed].sum())
        regions.append(
            FailureRegion(text, failed_mass, failed_mass / float(masses[is_covered].sum()))
        )
        if not feature_names <= nuisance_names:
            is_background &= ~is_covered
    background_rate = masses[is_background & is_failed].sum() / (masses[is_background].sum() or 1)
    has_crashes = any("crashed" in failure for failure in failures)
    return (
        LostPrior(len(failures), dataset.size, tuple(regions), float(background_rate), has_crashes),
        FailureSample(
            failed_indices, table.values[is_failed], solved_indices, table.values[~is_failed]
        ),
    )


def _extract_row_features(problem: Problem, seed: int, index: int) -> list[FeatureGroup]:
    draw = draw_row(problem, seed, index)
    if isinstance(draw, np.ndarray):
        x = problem.description.x
        draw = {"x": draw} if x.grid else dict(zip(x.channels, draw, strict=True))
    return list(extract_features(draw))


def _list_nuisance_names(problem: Problem, draw: Draw) -> set[str]:
    """Return the features that are not x. If `forward` computes x, any may determine it."""
    if problem.extract_x(draw) is None:
        return set()
    names = {name for group, _ in extract_features(extract_params(draw)) for name in group}
    return names - set(problem.description.x.channels)
