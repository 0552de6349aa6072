"""Run the workers' real code in the test's process, where Ray is not what is tested.

Starting a worker takes longer than most tests' work. Results still go through Ray's object store.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from insonify.cluster.connection import ray
from insonify.datasets.generation import actor as simulator
from insonify.simulation import solver_process
from insonify.training import driver


class InProcessActor:
    def __init__(self, cls, *arguments):
        self.instance = cls(*fetch_arguments(arguments))

    def __getattr__(self, name):
        def call_method(*arguments):
            return ray.put(getattr(self.instance, name)(*fetch_arguments(arguments)))

        return SimpleNamespace(remote=call_method)


class InProcessSolver(solver_process.SolverProcess):
    def solve_all(self, batch):
        return [
            solver_process.TimedSolve(*row)
            for row in solver_process.solve_batch(self.problem, batch)
        ]


def fetch_arguments(arguments):
    return [ray.get(value) if isinstance(value, ray.ObjectRef) else value for value in arguments]


def run_single_worker(function, scaling):
    function(torch.device("cpu"))


@contextmanager
def run_workers_in_process():
    ray_remote = ray.remote
    ray_kill = ray.kill

    def make_remote(*arguments, **options):
        def decorate_target(target):
            if isinstance(target, type) and target.__module__.startswith("insonify."):
                return SimpleNamespace(remote=lambda *values: InProcessActor(target, *values))
            return ray_remote(**options)(target)

        return ray_remote(*arguments) if arguments else decorate_target

    def kill_actor(actor, **options):
        if not isinstance(actor, InProcessActor):
            ray_kill(actor, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ray, "remote", make_remote)
        patch.setattr(ray, "kill", kill_actor)
        patch.setattr(simulator, "SolverProcess", InProcessSolver)
        patch.setattr(driver, "run_worker_group", run_single_worker)
        yield
    # Scorers set this for their own process.
    torch.set_flush_denormal(False)
