"""The driver's CPU time per shard, with shards of one row and a solver that does no work.

The argument is a directory or an s3:// URI that does not exist yet.
"""

import os
import sys
import tempfile
import time
from typing import NamedTuple

import numpy as np

import insonify
from insonify.datasets.generation import work_queue
from insonify_sims.problem import Description, GaussianNoise, Problem, Quantity

WARM_UP_SHARD_COUNT = 10
SMALL_SHARD_COUNT = 200
LARGE_SHARD_COUNT = 4200
FIELD = Quantity("field", "", (4, 4))
PROBLEM = Problem(
    Description("free", FIELD, FIELD, GaussianNoise((1, 1))),
    prior=lambda rng: {},
    forward=lambda params: np.zeros((2, 4, 4)),
)


class Timing(NamedTuple):
    cpu_seconds: float
    wall_seconds: float


def time_campaign(shard_count, output_location):
    cpu_start = time.process_time()
    wall_start = time.perf_counter()
    dataset = insonify.generate(PROBLEM, shard_count, output_location)
    assert len(dataset.list_shards()) == shard_count
    return Timing(time.process_time() - cpu_start, time.perf_counter() - wall_start)


def main(output_location):
    work_queue.SHARD_BYTES = 1
    time_campaign(WARM_UP_SHARD_COUNT, f"{output_location}/0")
    small = time_campaign(SMALL_SHARD_COUNT, f"{output_location}/1")
    large = time_campaign(LARGE_SHARD_COUNT, f"{output_location}/2")
    # The difference removes a campaign's fixed cost.
    shard_count = LARGE_SHARD_COUNT - SMALL_SHARD_COUNT
    cpu_milliseconds = 1000 * (large.cpu_seconds - small.cpu_seconds) / shard_count
    shard_rate = shard_count / (large.wall_seconds - small.wall_seconds)
    print(f"{cpu_milliseconds:.2f} ms of the driver's processor time a shard")
    print(f"{shard_rate:.0f} shards a second, with actors and storage on the same cores")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as workspace:
        os.environ["INSONIFY_HOME"] = workspace
        main(sys.argv[1])
