"""Time `insonify.read` against NumPy's reader, and measure the time and memory of `import`.

Usage: ./run exec python benchmarks/sims/files.py
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

import insonify

IMPORT_SCRIPT = """
import sys, insonify
insonify.import_pairs(sys.argv[1], sys.argv[2])
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def time_call(function, *args, **kwargs):
    """Return the duration in seconds and the result."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def benchmark_csv(directory, rng):
    path = directory / "scan.csv"
    # The first iteration is a warm-up.
    for side in (48, 48, 1000):
        np.savetxt(path, rng.normal(size=(side, side)), "%.6f", ",")
        read_seconds, _ = time_call(insonify.read, path, insonify.Quantity("y", "", (side, side)))
        numpy_seconds, _ = time_call(np.loadtxt, path, delimiter=",")
        print(
            f"CSV of {side} x {side}: {1000 * read_seconds:.1f} ms; "
            f"numpy.loadtxt {1000 * numpy_seconds:.1f} ms"
        )


def benchmark_import(directory, rng):
    for pair_count in (5_000, 50_000):
        path = directory / f"{pair_count}.h5"
        with h5py.File(path, "w") as file:
            for name in ("x", "y"):
                file[name] = rng.standard_normal((pair_count, 48, 48), np.float32)
        command = [sys.executable, "-c", IMPORT_SCRIPT, path, directory / str(pair_count)]
        seconds, peak_kb = time_call(subprocess.check_output, command, stderr=subprocess.DEVNULL)
        file_mb = path.stat().st_size / 1e6
        peak_mb = int(peak_kb) / 1e3
        print(f"import of {file_mb:.0f} MB: {seconds:.1f} s, in {peak_mb:.0f} MB of memory")


def main():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        benchmark_csv(Path(directory), rng)
        benchmark_import(Path(directory), rng)


if __name__ == "__main__":
    main()
