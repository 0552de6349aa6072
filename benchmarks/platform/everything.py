"""Time and peak memory of every command on every problem, through each interface.

Each runs on a small input and on one ten times as large, with settings that nothing was tuned on.
The command line starts cold; Python has its imports and Ray already, and HTTP a running service.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import urllib3

import insonify
from demo import measure_tree_memory
from insonify.cluster import connection as cluster
from insonify.core.progress import console
from insonify.simulation.catalog import resolve_problem
from insonify_sims import design
from insonify_training.engine.checkpoint import Checkpoint
from insonify_training.storage.paths import Location

SIZE_FACTORS = (1, 10)
SEED = 4711
DESIGN_CASE_DIRECTORY = Path(design.__file__).parent / "cases"


class Workload(NamedTuple):
    settings: dict
    large_settings: dict
    """Overrides that give y ten times as many values."""
    row_count: int
    sample_count: int = 100
    steps: int = 50


WORKLOADS = {
    "inclusion": Workload({"pixels": 60, "radius": 0.1}, {"pixels": 190}, 100),
    "elastography": Workload({"rows": 44, "columns": 52}, {"rows": 139, "columns": 164}, 200),
    "scattering": Workload({"frequencies": 40, "sensors": 48}, {"frequencies": 400}, 64, steps=20),
    "spheroid": Workload(
        {"pixels": 128, "cell": 2.5}, {"pixels": 405}, 64, sample_count=10, steps=20
    ),
    "bubbles": Workload(
        {"depth": 6, "radius_count": 1400}, {"frequency_count": 7810}, 500, steps=20
    ),
}


@dataclass(frozen=True)
class Invocation:
    """A command with its arguments, which runs from the command line or from Python."""

    command: str
    arguments: tuple = ()
    options: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)

    def build_argv(self):
        argv = ["insonify", self.command, *self.arguments]
        for key, value in self.options.items():
            argv.append("-n" if key == "n" else f"--{key.replace('_', '-')}")
            if value is not True:
                argv.append(str(value))
        return argv + [f"--set={key}={json.dumps(value)}" for key, value in self.settings.items()]

    def bind_function(self):
        """Import the command's Python function, and bind its arguments."""
        function = getattr(insonify, "import_pairs" if self.command == "import" else self.command)
        settings_option = {"settings": self.settings} if self.settings else {}
        return partial(function, *self.arguments, **self.options, **settings_option)


@dataclass
class Measurement:
    seconds: float = 0.0
    peak_gigabytes: float = 0.0
    startup_seconds: float | None = None
    """The time until the first shard or the first training step, if there was one."""


def list_problem_invocations(name, size_factor, row_scale):
    workload = WORKLOADS[name]
    settings = workload.settings
    sized_name = f"{name}-{size_factor}"
    dataset = f"data/{sized_name}"
    model = f"{name}-10"
    simulate_settings = settings | workload.large_settings if size_factor > 1 else settings
    row_count = workload.row_count * size_factor * row_scale
    sample_count = workload.sample_count * size_factor
    method = next(iter(resolve_problem(name).inversions))
    # A new seed starts a new study; an earlier run's would only be resumed.
    tune_seed = int(time.time()) + size_factor
    return [
        Invocation(
            "simulate", (name,), {"seed": SEED, "out": f"{sized_name}.npz"}, simulate_settings
        ),
        Invocation("generate", (name,), {"n": row_count, "seed": SEED, "out": dataset}, settings),
        Invocation("train", (dataset,), {"name": sized_name, "steps": workload.steps}),
        Invocation(
            "sample",
            (model, f"{name}-1.npz"),
            {"seed": SEED, "out": "out.npz", "n": sample_count, "allow_atypical": True},
        ),
        Invocation(
            "invert",
            (name, f"{name}-batch-{size_factor}.npy"),
            {"method": method, "out": "out.npz"},
            settings,
        ),
        Invocation(
            "evaluate",
            (model,),
            {"seed": SEED},
            {"cases": 10 * size_factor, "samples": 10, "reference_cases": 0},
        ),
        Invocation(
            "tune",
            (model,),
            {"trials": size_factor, "sampler": "ode", "name": "tuned", "seed": tune_seed},
            {"cases": 20, "samples": 4, "confirmation_cases": 20},
        ),
    ]


def list_general_invocations(size_factor):
    """Return the invocations that take none of the problems."""
    invocations = []
    if size_factor == 1:
        invocations += map(Invocation, ("--help", "problems", "models", "status", "nodes", "check"))
        invocations.append(Invocation("alias", ("inclusion-10", "best")))
    pairs = f"pairs-{size_factor}"
    mesh = f"plate-{size_factor}.geo"
    design_settings = {"starts": 1, "iterations": 2, "tolerance": 0.5, "mesh": mesh}
    return [
        *invocations,
        Invocation("import", (f"{pairs}.npz",), {"out": f"data/{pairs}"}),
        Invocation("design", ("shape", "plate"), {"out": "plate"}, design_settings),
    ]


def write_inputs(problems):
    rng = np.random.default_rng(SEED)
    geometry = (DESIGN_CASE_DIRECTORY / "plate.geo").read_text()
    for factor in SIZE_FACTORS:
        x, y = rng.random((2, 4000 * factor, 24, 24), np.float32)
        np.savez(f"pairs-{factor}.npz", x=x, y=y)
        mesh_size_option = f"Mesh.MeshSizeFactor = {1.3 / factor**0.5};\n"
        Path(f"plate-{factor}.geo").write_text(geometry + mesh_size_option)
    for name in problems:
        settings = WORKLOADS[name].settings
        seeds = range(max(SIZE_FACTORS))
        y = [insonify.simulate(name, seed=seed, settings=settings).y for seed in seeds]
        for factor in SIZE_FACTORS:
            np.save(f"{name}-batch-{factor}.npy", y[:factor])


def list_shard_files():
    return set(Path().glob("data/*/rows-*.parquet"))


@contextmanager
def measure_block(root_process=None):
    """Yield a `Measurement` that is complete on exit. Memory is that of the process tree."""
    measurement = Measurement()
    start_time = time.perf_counter()
    stop_event = threading.Event()
    existing_shards = list_shard_files()

    def poll_memory():
        while not stop_event.is_set():
            poll_start = time.thread_time()
            gigabytes = measure_tree_memory(root_process or psutil.Process()) / 1e9
            measurement.peak_gigabytes = max(measurement.peak_gigabytes, gigabytes)
            # Polling competes with the measured work, so it is limited to 1/30 of a core.
            stop_event.wait(max(0.1, 30 * (time.thread_time() - poll_start)))

    def poll_startup():
        while measurement.startup_seconds is None and not stop_event.wait(0.2):
            elapsed_seconds = time.perf_counter() - start_time
            if list_shard_files() - existing_shards:
                measurement.startup_seconds = elapsed_seconds
            for path in Path().glob("*/checkpoints/*/checkpoint.safetensors"):
                # The checkpoint is deleted when training ends, which may be before it is read.
                with suppress(FileNotFoundError):
                    if checkpoint := Checkpoint.load(Location.parse(path.parent)):
                        measurement.startup_seconds = (
                            elapsed_seconds - checkpoint.metadata["seconds"]
                        )

    threads = [threading.Thread(target=poll_memory), threading.Thread(target=poll_startup)]
    for thread in threads:
        thread.start()
    try:
        yield measurement
    finally:
        measurement.seconds = time.perf_counter() - start_time
        stop_event.set()
        for thread in threads:
            thread.join()


def measure_call(function, *arguments):
    with measure_block() as measurement:
        function(*arguments)
    return measurement


def measure_cli_invocation(invocation):
    with tempfile.TemporaryFile("w+") as log_file:
        process = psutil.Popen(invocation.build_argv(), stdout=log_file, stderr=log_file)
        with measure_block(process) as measurement:
            exit_code = process.wait()
        log_file.seek(0)
        assert exit_code == 0, log_file.read()
    return measurement


def measure_python_invocation(invocation):
    return measure_call(invocation.bind_function())


def print_measurements(interface, label, measurements):
    """Print one line, given one measurement per size."""
    seconds = " / ".join(f"{result.seconds:.2f}" for result in measurements)
    line = f"{interface:6} {label:24} {seconds} s"
    if len(measurements) > 1:
        line += f", {measurements[1].seconds / measurements[0].seconds:.1f} times"
    gigabytes = " / ".join(f"{result.peak_gigabytes:.2f}" for result in measurements)
    line += f"; {gigabytes} GB"
    startup_seconds = " / ".join(
        f"{result.startup_seconds:.1f}"
        for result in measurements
        if result.startup_seconds is not None
    )
    if startup_seconds:
        line += f"; first work after {startup_seconds} s"
    print(line, flush=True)


def is_selected(command, options):
    return not options.commands or command.strip("-") in options.commands


def group_invocations(options):
    """Return the invocations of all sizes by (command, problem), in an order that can run."""
    groups = defaultdict(list)
    for name in options.problems:
        for factor in SIZE_FACTORS:
            for invocation in list_problem_invocations(name, factor, options.scale):
                groups[invocation.command, name].append(invocation)
    for invocation in chain.from_iterable(map(list_general_invocations, SIZE_FACTORS)):
        groups[invocation.command, ""].append(invocation)
    return groups


def benchmark_commands(interface, measure_invocation, options):
    for (command, problem), invocations in group_invocations(options).items():
        if not is_selected(command, options) or (interface, command) == ("Python", "--help"):
            continue
        if command in ("generate", "import"):
            for invocation in invocations:
                shutil.rmtree(invocation.options["out"], ignore_errors=True)
        measurements = [measure_invocation(invocation) for invocation in invocations]
        print_measurements(interface, f"{command} {problem}", measurements)


def measure_request(service_process, service_url, problem, sample_count):
    query = f"allow_atypical=true&samples=true&n={sample_count}"
    url = f"{service_url}/v1/models/{problem}-10/posterior?{query}"
    body = Path(f"{problem}-1.npz").read_bytes()
    headers = {"Content-Type": "application/octet-stream"}
    with measure_block(service_process) as measurement:
        response = urllib3.request("POST", url, body=body, headers=headers, timeout=600)
    assert response.status == 200, response.data
    return measurement


def benchmark_service(problems):
    argv = ["insonify", "serve", *(f"{name}-10" for name in problems), "--port=0", "--json"]
    with psutil.Popen(argv, stdout=subprocess.PIPE) as process:
        try:
            with measure_block(process) as measurement:
                url = json.loads(process.stdout.readline())["url"]
            print_measurements("CLI", "serve, until it answers", [measurement])
            for name in problems:
                measure_request(process, url, name, 1)  # Warm-up.
                counts = [factor * WORKLOADS[name].sample_count for factor in SIZE_FACTORS]
                measurements = [measure_request(process, url, name, count) for count in counts]
                print_measurements("HTTP", f"sample {name}", measurements)
        finally:
            process.terminate()


def benchmark_read_load_and_plot(name):
    datasets = [insonify.Dataset.open(f"data/{name}-{factor}") for factor in SIZE_FACTORS]
    read_measurements = [measure_call(dataset.read) for dataset in datasets]
    print_measurements("Python", f"read {name}", read_measurements)
    print_measurements("Python", f"load {name}", [measure_call(insonify.load, f"{name}-10")])
    model = insonify.load(f"{name}-10")
    posterior = model.sample(f"{name}-1.npz", WORKLOADS[name].sample_count, allow_atypical=True)
    posteriors = [
        replace(posterior, samples=posterior.samples.repeat(factor, 0)) for factor in SIZE_FACTORS
    ]
    plot_measurements = [measure_call(posterior.plot, "out.png") for posterior in posteriors]
    print_measurements("Python", f"plot {name}", plot_measurements)


def main(options):
    os.environ["INSONIFY_HOME"] = str(Path("work").absolute())
    console.quiet = True
    options.problems = options.problems or list(WORKLOADS)
    write_inputs(options.problems)
    if "cli" in options.interfaces:
        benchmark_commands("CLI", measure_cli_invocation, options)
    if "http" in options.interfaces and is_selected("serve", options):
        benchmark_service(options.problems)
    if "python" in options.interfaces:
        print_measurements("Python", "Ray's start", [measure_call(cluster.connect)])
        benchmark_commands("Python", measure_python_invocation, options)
        if is_selected("parts", options):
            for name in options.problems:
                benchmark_read_load_and_plot(name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", choices=WORKLOADS)
    parser.add_argument("--commands", nargs="+", help="only these; parts is read, load and plot")
    parser.add_argument("--interfaces", nargs="+", default=["cli", "http", "python"])
    parser.add_argument("--scale", type=int, default=1, help="multiplies the campaigns' rows")
    parser.add_argument("--folder", help="keeps datasets and models, for a later --commands")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        working_directory = Path(options.folder or temporary_directory)
        working_directory.mkdir(exist_ok=True)
        with chdir(working_directory):
            main(options)
