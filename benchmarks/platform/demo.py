"""Wall time, peak memory and accuracy of `insonify demo` in a new workspace."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil


def measure_tree_memory(root_process):
    """Return the proportional set size of a process tree in bytes: a shared page counts once."""
    total_bytes = 0
    with suppress(psutil.Error):
        for process in [root_process, *root_process.children(recursive=True)]:
            with suppress(psutil.Error):
                total_bytes += process.memory_full_info().pss
    return total_bytes


def main(workspace):
    start_time = time.perf_counter()
    environment = os.environ | {"INSONIFY_HOME": workspace}
    process = psutil.Popen(["insonify", "demo", "--json"], env=environment, stdout=subprocess.PIPE)
    peak_bytes = 0
    while process.poll() is None:
        peak_bytes = max(peak_bytes, measure_tree_memory(process))
        with suppress(psutil.TimeoutExpired):
            process.wait(4)
    print(f"{time.perf_counter() - start_time:.0f} s, peak memory {peak_bytes / 1e9:.2f} GB")
    evaluation = json.load(process.stdout)
    print("calibration passed:", evaluation["passed"], *evaluation["failures"])
    template = "{noise:.1%} noise: mean {mean_error:.4f}, deviation {std_error:.4f}"
    for errors in evaluation["reference_errors"]:
        print(template.format(**errors))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(sys.argv[1] if len(sys.argv) > 1 else temporary_directory)
