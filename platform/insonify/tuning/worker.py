"""The Ray actors that score settings, one per GPU or CPU core."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from insonify.cluster import connection as cluster, resources
from insonify.cluster.connection import ray
from insonify.core.env import get_thread_limit_variables
from insonify.core.resources import select_device
from insonify_sims.problem import InsonifyError
from insonify_training.data.dataset import Dataset
from insonify_training.data.loaders import Loader, create_loader
from insonify_training.engine.loop import run_training
from insonify_training.engine.trainer import Trainer
from insonify_training.metrics.tuning_objective import Cases, Scores, score_model
from insonify_training.model import ScoreModel
from insonify_training.nn.features.custom import CustomEncoder
from insonify_training.settings import Budget, SamplerSettings, TrainingSettings

if TYPE_CHECKING:
    from ray.actor import ActorHandle


class ScoringActor:
    """Scores settings on fixed cases with a fixed seed, so that all scores are paired."""

    def __init__(self, cases: Cases, sample_count: int, seed: int) -> None:
        torch.set_flush_denormal(True)
        self._cases = cases
        self._sample_count = sample_count
        self._seed = seed
        self._loader: Loader | None = None
        self._trainer: Trainer | None = None

    def score_sampler(self, model: ScoreModel, settings: SamplerSettings) -> Scores:
        model.network.to(select_device())
        return score_model(model, settings, self._cases, self._sample_count, self._seed)

    def train_and_score(
        self,
        dataset: Dataset,
        memory_bytes: int,
        settings: TrainingSettings,
        budget: Budget,
        budget_fraction: float,
        is_new_trial: bool,
        encoder: CustomEncoder | None,
    ) -> Scores:
        """Train a new model, or continue the last call's, to `budget_fraction` and score it."""
        if self._loader is None:
            self._loader = create_loader(dataset, settings, select_device(), memory_bytes)
        if is_new_trial or self._trainer is None:
            self._trainer = Trainer(self._loader, settings, encoder=encoder)
        run_training(self._trainer, budget, until=budget_fraction)
        model = self._trainer.build_model()
        return self.score_sampler(model, model.sampler)


def resolve_actor_count(requested_workers: int | None) -> int:
    """Connect to the cluster. The default count is one per GPU or, without GPUs, per core."""
    cluster.connect()
    resources.wait_for_cores()
    resource = resources.get_device_resource()
    return resources.resolve_worker_count(
        requested_workers, resources.get_resource_count(resource), resource
    )


@contextmanager
def start_scoring_actors(
    actor_count: int, cases: Cases, sample_count: int, seed: int
) -> Iterator[list[ActorHandle]]:
    """Yield the actors, and kill them on exit. A task's error is raised without Ray's wrapper."""
    actor_class = ray.remote(
        num_cpus=1,
        num_gpus=int(resources.get_device_resource() == "GPU"),
        runtime_env={"env_vars": get_thread_limit_variables(1)},
    )(ScoringActor)
    cases_ref = ray.put(cases)
    actors = [actor_class.remote(cases_ref, sample_count, seed) for _ in range(actor_count)]
    try:
        yield actors
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayActorError as error:
        raise InsonifyError(
            "A tuning worker died: run the same command again to resume the study."
        ) from error
    finally:
        for actor in actors:
            ray.kill(actor)
