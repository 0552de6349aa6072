"""Independent random streams, so that no seed can put a test case into a training set."""

import math
from enum import IntEnum

import numpy as np

from insonify_sims.problem.splits import is_validation


class StreamGenerator(np.random.Generator):
    """A NumPy generator that also tells a prior whether its draw is excluded from training."""

    is_held_out: bool


class Stream(IntEnum):
    """The purpose of a draw. The values are part of the seeds, and must not change."""

    DATASET = 0
    SIMULATE = 1
    EVALUATE = 2
    TUNE = 3
    CONFIRM = 4
    NOISE = 5
    SOLVE = 6

    def create_rng(self, seed: int, index: int) -> StreamGenerator:
        """Return the generator of this stream's draw number `index`."""
        seed_sequence = np.random.SeedSequence(seed, spawn_key=(self.value, index))
        rng = StreamGenerator(np.random.PCG64(seed_sequence))
        rng.is_held_out = self is not Stream.DATASET or bool(is_validation(np.array([index]))[0])
        return rng

    def create_solve_seed(self, seed: int, index: int) -> np.random.SeedSequence:
        """Return the seed of the solver's own randomness for this stream's draw number `index`."""
        return np.random.SeedSequence(seed, spawn_key=(Stream.SOLVE.value, self.value, index))


def derive_child_seed(
    seed: np.random.SeedSequence | None, *key: int
) -> np.random.SeedSequence | None:
    """Return an independent seed. Unlike `spawn`, this does not depend on earlier calls."""
    return seed and np.random.SeedSequence(seed.entropy, spawn_key=(*seed.spawn_key, *key))


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return low * math.pow(high / low, rng.random())
