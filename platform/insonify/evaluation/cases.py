"""Sources of cases that a model has not seen: new simulations, or a dataset's held-out rows."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Self

import numpy as np

from insonify.cluster.tasks import parallel_map
from insonify.core.logs import get_logger
from insonify.core.paths import PathLike
from insonify.evaluation.settings import MAX_CASES, MIN_CASES
from insonify.inference.model import Model
from insonify.simulation.api import Case, draw_solvable_case
from insonify.simulation.catalog import ProblemLike
from insonify.simulation.noise import simulate_instrument
from insonify.tracking import runs as tracking
from insonify_sims.problem import (
    Array,
    Description,
    InputError,
    Noise,
    Problem,
    Stream,
    is_test,
    is_validation,
    require,
    sample_log_uniform,
)
from insonify_training.data.dataset import Dataset
from insonify_training.storage.paths import Location

logger = get_logger(__name__)

PRIOR_DRAW_COUNT = 2000
MAX_PRIOR_BYTES = 2**28

type CaseSource = SimulatorCaseSource | DatasetCaseSource


@dataclass(frozen=True)
class SimulatorCaseSource:
    """New simulations of a problem."""

    problem: Problem

    @property
    def digest(self) -> str:
        return self.problem.description.digest

    @property
    def description(self) -> Description:
        return self.problem.description

    def draw_cases(self, noise: Noise | None, stream: Stream, seed: int, count: int) -> list[Case]:
        simulate_case = partial(draw_solvable_case, self.problem, noise, stream, seed)
        return list(parallel_map("Simulating", simulate_case, range(count), self.problem.gpu))

    def draw_prior(self, seed: int) -> Array | None:
        """Return many true x, or None if each would cost a solve."""
        rng = Stream.EVALUATE.create_rng(seed, MAX_CASES)
        draws = (self.problem.extract_x(self.problem.draw(rng)) for _ in range(PRIOR_DRAW_COUNT))
        values = list(takewhile(lambda x: x is not None, draws))
        return np.array(values) if values else None


@dataclass(frozen=True)
class DatasetCaseSource:
    """The rows of a dataset that a model was not trained on."""

    dataset: Dataset
    description: Description
    """The dataset's, with the model's errors unless it is external."""
    is_external: bool
    """Whether the dataset holds imported pairs other than the model's, so that all are unseen."""
    problem = None

    @property
    def digest(self) -> str:
        return self.dataset.digest

    @classmethod
    def for_model(cls, model: Model, dataset: Dataset | PathLike | None) -> Self:
        """Open `dataset`, by default the model's own, and check that it suits the model."""
        dataset = open_model_dataset(model, dataset)
        expected = model.description
        actual = dataset.description.with_view(expected.view)
        require(
            (actual.x.shape, actual.y.shape, actual.y.is_complex)
            == (expected.x.shape, expected.y.shape, expected.y.is_complex),
            f"Dataset {dataset.folder} holds {actual.x} and {actual.y}, but {model.label} "
            f"requires {expected.x} and {expected.y}: name another --dataset.",
        )
        is_external = actual.origin == "imported" and actual.digest != expected.digest
        if is_external:
            _require_no_training_pairs(dataset, model)
        errors = (dataset.description if is_external else expected).model_errors
        return cls(dataset, replace(dataset.description, model_errors=errors), is_external)

    def draw_cases(self, noise: Noise | None, stream: Stream, seed: int, count: int) -> list[Case]:
        """Return at most `count` rows, with noise added unless they are stored with it."""
        dataset = self.dataset
        indices = dataset.select_solved(self._select_row_indices(stream))
        require(
            len(indices) >= MIN_CASES,
            f"Dataset {dataset.folder} holds out only {len(indices)} of its {dataset.size:,} rows "
            f"for this step, and {MIN_CASES} are required: add rows, or name another --dataset.",
        )
        rows = dataset.read(indices=indices[:count])
        logger.info(f"Using {len(rows.x):,} held-out rows of {dataset.folder}.")
        description = self.description
        cases = []
        for index, params, stored_x, stored_y in zip(*rows, strict=True):
            x = description.crop_margin(stored_x)
            y = description.crop_margin(stored_y)
            level = fixed_noise = None
            if description.noise:
                added_noise = noise or description.noise
                level = sample_log_uniform(stream.create_rng(seed, index), *added_noise.levels)
                fixed_noise = added_noise.with_level(level)
            measured = simulate_instrument(
                None, description, y, fixed_noise, stream, seed, int(index)
            )
            cases.append(Case(params, x, y if description.noise else None, measured, level))
        return cases

    def draw_prior(self, seed: int) -> Array:
        """Return the x of the first rows."""
        dataset = self.dataset
        count = min(
            dataset.size, PRIOR_DRAW_COUNT, MAX_PRIOR_BYTES // dataset.description.row_bytes
        )
        return dataset.read(indices=dataset.select_solved(np.arange(count))).x

    def _select_row_indices(self, stream: Stream) -> Array:
        """Return a stream's rows. Tuning trials and their confirmation never share a row."""
        indices = np.arange(self.dataset.size)
        if not self.is_external and self.dataset.description.origin == "imported":
            is_in_split = is_validation if stream is Stream.TUNE else is_test
            return indices[is_in_split(indices)]
        held_out = indices if self.is_external else indices[is_validation(indices)]
        match stream:
            case Stream.TUNE:
                return held_out[::2]
            case Stream.CONFIRM:
                return held_out[1::2]
            case _:
                return held_out


def select_case_source(
    model: Model, problem: ProblemLike | None, dataset: Dataset | PathLike | None
) -> CaseSource:
    """Use `dataset` if it is given, else a simulator if there is one, else the model's dataset."""
    require(problem is None or dataset is None, "Give either problem or dataset, not both.")
    if lost_prior := model.core.lost_prior:
        logger.warning(f"Cases exclude draws whose solves fail. In the training data, {lost_prior}")
        # A simulation that crashes or hangs would do so in this process.
        if lost_prior.has_crashes and problem is None:
            return DatasetCaseSource.for_model(model, dataset)
    if dataset is None and (simulator := model.resolve_problem(problem)):
        return SimulatorCaseSource(simulator)
    return DatasetCaseSource.for_model(model, dataset)


def open_model_dataset(model: Model, dataset: Dataset | PathLike | None) -> Dataset:
    """Open `dataset` or, by default, the model's training dataset at its recorded path."""
    finished_dataset = Dataset.open(dataset or _find_training_dataset(model))
    finished_dataset.require_finished()
    return finished_dataset


def _find_training_dataset(model: Model) -> str:
    path = tracking.find_dataset_path(model.core.training["dataset"])
    if path and Location.parse(path).exists():
        return path
    hint = "name it with --dataset"
    if model.description.origin == "own":
        hint += ", or its problem with --problem"
    raise InputError(f"The training dataset of {model.label} was not found: {hint}.")


def _require_no_training_pairs(dataset: Dataset, model: Model) -> None:
    """Reject a dataset that overlaps the model's training dataset, if that can still be found."""
    training_path = tracking.find_dataset_path(model.core.training.get("dataset", ""))
    if training_path and Location.parse(training_path).exists():
        require(
            _hash_pairs(dataset).isdisjoint(_hash_pairs(Dataset.open(training_path))),
            f"Dataset {dataset.folder} shares pairs with {training_path}, on which {model.label} "
            "was trained: name a --dataset of unseen pairs.",
        )


def _hash_pairs(dataset: Dataset) -> set[int]:
    return {
        hash(x.tobytes() + y.tobytes())
        for shard in map(dataset.read_shard, dataset.list_shards())
        for x, y in zip(shard.x, shard.y, strict=True)
    }
