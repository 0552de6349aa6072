"""Generate a dataset on S3 from two nodes, with 20 SIGKILLs at random times.

Run as root, after tests/cluster/setup.sh: it uses the hosts of the cluster tests. The optional
argument is the random seed.
"""

import random
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/cluster"))

from lab import Lab, compute_dataset_digest, wait_until

GENERATE_COMMAND = "insonify generate inclusion -n 40000 --set pixels=24 -o"
TEST_DATASET = "s3://insonify/with-faults"
REFERENCE_DATASET = "s3://insonify/reference"
PROCESS_PATTERNS = {
    "solver": "solver_process",
    "actor": "ray::SimulatorActor",
    "driver": "insonify generate",
}
"""A substring of the command line, by fault type."""


def kill_random_process(hosts, fault_type, rng):
    pattern = PROCESS_PATTERNS[fault_type]
    processes = wait_until(
        lambda: [process for host in hosts for process in host.find_processes(pattern)]
    )
    rng.choice(processes).kill()


def run_benchmark(lab, rng):
    workers = [lab.add_worker(), lab.add_worker()]
    fault_types = [*PROCESS_PATTERNS, "node"] * 5
    rng.shuffle(fault_types)
    command = f"{GENERATE_COMMAND} {TEST_DATASET}"
    start_time = time.time()
    driver = lab.head.start(command)
    for fault_type in fault_types:
        time.sleep(rng.uniform(0, 8))
        assert driver.poll() is None, driver.log_path.read_text()
        if fault_type == "node":
            workers.pop(rng.randrange(2)).power_off()
            workers.append(lab.add_worker())
        elif fault_type == "driver":
            kill_random_process([lab.head], fault_type, rng)
            driver.wait()
            driver = lab.head.start(command)
        else:
            kill_random_process(workers, fault_type, rng)
    assert driver.wait() == 0, driver.log_path.read_text()
    test_seconds = time.time() - start_time

    start_time = time.time()
    lab.head.run(f"{GENERATE_COMMAND} {REFERENCE_DATASET}")
    reference_seconds = time.time() - start_time
    print(dict(Counter(fault_types)), f"{test_seconds:.0f} s against {reference_seconds:.0f} s")
    actual = compute_dataset_digest(lab.laptop, TEST_DATASET)
    expected = compute_dataset_digest(lab.laptop, REFERENCE_DATASET)
    print(actual, expected, "identical rows" if actual == expected else "ROWS DIFFER", sep="\n")


def main():
    seed = int(sys.argv[1]) if len(sys.argv) > 1 else 0
    with Lab() as lab:
        lab.start_servers()
        run_benchmark(lab, random.Random(seed))


if __name__ == "__main__":
    main()
