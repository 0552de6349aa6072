"""Two Ray Train workers against one: a single gradient, and the weights after 20 steps."""

import os
import tempfile

import torch

import insonify


def train_flat_weights(dataset, steps, workers):
    """Train a model, and return its parameters as one vector."""
    network = insonify.train(dataset, "m", steps=steps, workers=workers).core.network
    return torch.cat([parameter.flatten() for parameter in network.parameters()])


def main(workspace):
    workers = insonify.check(workers=2)["workers"]
    gradient_difference = max(worker["gradient_difference"] for worker in workers)
    print(f"gradient: {gradient_difference:.1e} of its length apart")
    dataset = insonify.generate("inclusion", 1000, f"{workspace}/data")
    initial_weights = train_flat_weights(dataset, steps=1, workers=1)
    serial_weights = train_flat_weights(dataset, steps=20, workers=1)
    parallel_weights = train_flat_weights(dataset, steps=20, workers=2)
    difference = (parallel_weights - serial_weights).norm()
    change = (serial_weights - initial_weights).norm()
    print(f"weights: {difference / change:.1e} of their change apart")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as workspace:
        os.environ["INSONIFY_HOME"] = workspace
        main(workspace)
