"""Training on a dataset ten times its memory limit, against training with all rows in memory.

./run exec python benchmarks/platform/campaign.py data/large
./run exec python benchmarks/training/streaming.py data/large
"""

import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

import insonify

STEPS = 1500


def measure_worker_memory():
    """Return the largest RSS of a training worker in bytes, or 0 if none is running."""
    max_rss = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "TrainWorker" in " ".join(child.cmdline()[:1]):
                max_rss = max(max_rss, child.memory_info().rss)
    return max_rss


def benchmark_training(dataset, memory_gigabytes=None):
    """Train, print the measurements, and return the examples per second."""
    start_time = time.time()
    future = ThreadPoolExecutor(1).submit(
        insonify.train, dataset, "m", steps=STEPS, memory=memory_gigabytes
    )
    peak_bytes = 0
    while not future.done():
        peak_bytes = max(peak_bytes, measure_worker_memory())
        time.sleep(0.5)
    record = future.result().core.training
    rate = STEPS * record["settings"]["batch_size"] / record["seconds"]
    print(
        f"{record['rows_held']}: {rate:.0f} examples/s, {time.time() - start_time:.0f} s in all, "
        f"worker's peak {peak_bytes / 1e9:.2f} GB, validation loss {record['validation_loss']:.4g}"
    )
    return rate


def main(dataset):
    # Start Ray from the main thread: its processes exit with the thread that started them.
    insonify.nodes()
    gigabytes = dataset.size * dataset.description.row_bytes / 1e9
    print(f"{dataset.size:,} rows, {gigabytes:.2f} GB")
    # The order A, B, B, A cancels a linear drift in the machine's speed.
    in_memory_rates = [benchmark_training(dataset)]
    streaming_rates = [benchmark_training(dataset, gigabytes / 10) for _ in range(2)]
    in_memory_rates.append(benchmark_training(dataset))
    print(f"streamed at {sum(streaming_rates) / sum(in_memory_rates):.0%} of the speed in memory")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as workspace:
        os.environ["INSONIFY_HOME"] = workspace
        main(insonify.Dataset.open(sys.argv[1]))
