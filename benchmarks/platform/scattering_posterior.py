"""The three views of `scattering`, from one dataset: accuracy, calibration and missing sensors.

Simulates 2,000 scenes while recording the actors' memory, and trains each view for ten minutes.
A dataset and models that the workspace already has are reused.
"""

import threading
import time
from contextlib import suppress

import numpy as np
import psutil

import insonify
from benchmark_helpers import SEED, generate_dataset, is_registered, round_metrics

VIEWS = ("single", "back", "full")
EVALUATION_SETTINGS = {"cases": 500, "samples": 39}
ACTOR_PROCESS_TITLE = "ray::SimulatorActor"


def record_actor_memory(readings, stop_event):
    """Append the largest actor's RSS in bytes every five seconds."""
    while not stop_event.wait(5):
        with suppress(psutil.Error):
            children = psutil.Process().children(recursive=True)
            actors = [
                child for child in children if ACTOR_PROCESS_TITLE in "".join(child.cmdline())
            ]
            if actors:
                readings.append(max(actor.memory_info().rss for actor in actors))


def benchmark_generation():
    readings = []
    stop_event = threading.Event()
    start_time = time.perf_counter()
    threading.Thread(target=record_actor_memory, args=(readings, stop_event), daemon=True).start()
    dataset = generate_dataset("scattering", 2000, "scattering")
    stop_event.set()
    if len(readings) >= 4:
        seconds = time.perf_counter() - start_time
        peaks = [round(quarter.max() / 1e6) for quarter in np.array_split(readings, 4)]
        print(f"{dataset.size} rows in {seconds:.0f} s; actor's MB: {peaks}")
    return dataset


def print_evaluation(evaluation):
    metrics = {key: value for key, value in round_metrics(evaluation).items() if "_50" not in key}
    print(evaluation.view, evaluation.settings["missing"], metrics, evaluation.verdict, flush=True)


def main():
    dataset = benchmark_generation()
    for view in VIEWS:
        if not is_registered(view):
            insonify.train(dataset, view, minutes=10, settings={"view": view})
    comparison = insonify.evaluate(list(VIEWS), seed=SEED, settings=EVALUATION_SETTINGS)
    for evaluation in comparison.evaluations:
        print_evaluation(evaluation)
    missing_sensor_settings = EVALUATION_SETTINGS | {"missing": 0.3}
    print_evaluation(insonify.evaluate("full", seed=SEED, settings=missing_sensor_settings))
    y = insonify.simulate("scattering", seed=SEED).y
    for view in VIEWS:
        model = insonify.load(view)
        start_time = time.perf_counter()
        model.sample(y, 1000)
        print(f"{view}: 1,000 samples in {time.perf_counter() - start_time:.1f} s")
    print(comparison.report)


if __name__ == "__main__":
    main()
