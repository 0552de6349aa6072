"""Latency, the gain from batching, and a load test with faults. The clients share the machine.

Uses the models `benchmark` and `tuned` that tuned_sampling.py registers.
"""

import argparse
import io
import itertools
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import psutil
import urllib3

import insonify
from insonify.tracking import registry
from insonify.tracking.runs import start_run

MODEL_NAMES = ["benchmark", "tuned"]
CLIENT_COUNT = 32
MEASUREMENT_COUNT = 16
DISTINCT_REQUEST_COUNT = 240
REPLICA_TITLE = "insonify:Sampler"
PROCESS_TITLES = (REPLICA_TITLE, "ProxyActor", "insonify:MetricsAggregator")


class RequestResult(NamedTuple):
    model: str
    is_correct: bool
    seconds: float


def simulate_measurements():
    return [insonify.simulate("inclusion", seed=100 + seed).y for seed in range(MEASUREMENT_COUNT)]


def find_processes(title):
    matches = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if title in "".join(process.cmdline()):
                matches.append(process)
    return matches


def time_calls(function, arguments):
    """Call the function on each argument, and return the latency quantiles as text."""
    durations = []
    for argument in arguments:
        start_time = time.perf_counter()
        function(argument)
        durations.append(time.perf_counter() - start_time)
    median, percentile_95 = np.quantile(durations, [0.5, 0.95])
    return f"median {median:.3f} s, 95th percentile {percentile_95:.3f} s"


def measure_latency():
    measurements = simulate_measurements()
    repeated_measurements = [measurements[index % MEASUREMENT_COUNT] for index in range(60)]
    start_time = time.perf_counter()
    with insonify.serve(MODEL_NAMES, port=0) as service:
        print(f"started in {time.perf_counter() - start_time:.1f} s")
        for name, sampler in itertools.product(service.models, (None, "ald")):
            client = insonify.Client(service.url, name)
            latency = time_calls(partial(client.sample, sampler=sampler), repeated_measurements)
            print(f"{name}, {sampler or 'default'}, 100 samples: {latency}")

        def post_json(body):
            url = f"{service.url}/v1/models/benchmark/posterior"
            return urllib3.request("POST", url, json=body).json()

        print("as JSON:", time_calls(post_json, [{"measurement": measurements[0].tolist()}] * 60))
        client = insonify.Client(service.url, "benchmark")
        for n in (1, 1000, 10_000):
            print(f"{n} samples:", time_calls(partial(client.sample, n=n), measurements[:3]))
        with ThreadPoolExecutor(1) as executor:
            large_request = executor.submit(client.sample, measurements[0], 10_000, sampler="ald")
            time.sleep(0.5)
            latency = time_calls(partial(client.sample, n=2), measurements)
            suffix = "(it ended first)" if large_request.done() else ""
            print("2 samples beside 10,000 by ALD:", latency, suffix)


def run_load(seconds, send_request):
    """Run closed-loop clients: each calls `send_request(index)` again as soon as it returns."""
    deadline = time.monotonic() + seconds
    indices = itertools.count()

    def run_client(_):
        results = []
        while time.monotonic() < deadline:
            results.append(send_request(next(indices)))
        return results

    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        return list(itertools.chain.from_iterable(executor.map(run_client, range(CLIENT_COUNT))))


def encode_npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def measure_throughput(seconds=20):
    bodies = [encode_npy(y) for y in simulate_measurements()]
    connections = urllib3.PoolManager(maxsize=CLIENT_COUNT)

    def post_measurement(url, index):
        response = connections.urlopen(
            "POST",
            f"{url}&n={1 + index % 4}",
            body=bodies[index % MEASUREMENT_COUNT],
            headers={"Content-Type": "application/octet-stream"},
        )
        assert response.status == 200, response.data

    rates = defaultdict(list)
    for batching in (True, False):
        with insonify.serve(MODEL_NAMES, port=0, settings={"batching": batching}) as service:
            # The first warm-up also waits for the autoscaler.
            warmup_seconds = 30
            for name, sampler in itertools.product(service.models, ("ode", "ald")):
                url = f"{service.url}/v1/models/{name}/posterior?sampler={sampler}"
                send_request = partial(post_measurement, url)
                run_load(warmup_seconds, send_request)
                warmup_seconds = 2
                start_time = time.perf_counter()
                request_count = len(run_load(seconds, send_request))
                rates[name, sampler].append(request_count / (time.perf_counter() - start_time))
            print("replicas:", len(find_processes(REPLICA_TITLE)))
    for (name, sampler), (batched, unbatched) in rates.items():
        speedup = batched / unbatched
        print(f"{name}, {sampler}: {batched:.0f} / {unbatched:.0f} a second = {speedup:.2f}")


def get_request_options(index):
    return {
        "n": (1, 2, 3, 4, 100)[index % 5],
        "seed": index,
        "sampler": "ald" if index % 3 == 0 else "ode",
    }


def measure_memory_mb(title):
    return [round(process.memory_info().rss / 1e6) for process in find_processes(title)]


def measure_fault_tolerance(seconds=300):
    """Kill a replica and move the alias under load, and compare every response with a local one."""
    measurements = simulate_measurements()

    def sample_request(source, index):
        return source.sample(measurements[index % MEASUREMENT_COUNT], **get_request_options(index))

    expected = {}
    for name in MODEL_NAMES:
        model = insonify.load(name)
        with start_run("train", "faults") as run:
            label = registry.register_model(run, "faults", model.core)
        expected[label] = [
            sample_request(model, index).samples for index in range(DISTINCT_REQUEST_COUNT)
        ]
    first_label, second_label = expected
    insonify.alias(first_label, "live")
    with insonify.serve("faults@live", port=0) as service, ThreadPoolExecutor(1) as executor:
        client = insonify.Client(service.url)

        def send_request(request_index):
            index = request_index % DISTINCT_REQUEST_COUNT
            start_time = time.perf_counter()
            posterior = sample_request(client, index)
            is_correct = np.array_equal(posterior.samples, expected[posterior.model][index])
            return RequestResult(posterior.model, is_correct, time.perf_counter() - start_time)

        load_future = executor.submit(run_load, seconds, send_request)
        for step in range(1, 10):
            time.sleep(seconds / 10)
            memory = {title: measure_memory_mb(title) for title in PROCESS_TITLES}
            print(f"{step * seconds // 10} s, MB: {memory}", flush=True)
            if step == 3:
                find_processes(REPLICA_TITLE)[0].kill()
            if step == 5:
                insonify.alias(second_label, "live")
        results = load_future.result()
        outcomes = Counter(
            (result.model, "correct" if result.is_correct else "incorrect") for result in results
        )
        max_seconds = max(result.seconds for result in results)
        print(outcomes, f"none lost; the longest took {max_seconds:.1f} s")


BENCHMARKS = {
    "latency": measure_latency,
    "throughput": measure_throughput,
    "faults": measure_fault_tolerance,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(BENCHMARKS))
    for part in parser.parse_args().parts or BENCHMARKS:
        BENCHMARKS[part]()
