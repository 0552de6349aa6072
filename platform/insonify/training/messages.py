"""What the driver of a training run and its workers exchange."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from insonify_sims.problem import Array

if TYPE_CHECKING:
    from ray.actor import ActorHandle

    from insonify.core.lease import Lease
    from insonify_training.data.dataset import Dataset
    from insonify_training.nn.features.custom import CustomEncoder
    from insonify_training.settings import Budget, TrainingSettings
    from insonify_training.storage.paths import Location

MODEL_DIRECTORY = "model"
"""Where the workers save the final model, inside the checkpoint directory."""


@dataclass(frozen=True)
class TrainingJob:
    dataset: Dataset
    settings: TrainingSettings
    budget: Budget
    checkpoint_directory: Location
    lease: Lease
    """The driver's lease on `checkpoint_directory`."""
    memory_bytes: int
    """The bytes of rows that a worker may hold. At 0, the driver derives it from the nodes."""
    encoder: CustomEncoder | None


class Preview(NamedTuple):
    """Posterior samples for one validation row."""

    x: Array
    y: Array
    samples: Array
    """Shape `[sample_count, *x.shape]`."""


type Payload = dict[str, Any] | Preview
"""Metrics by name, or a preview."""


class Message(NamedTuple):
    step: int
    payload: Payload


class ProgressActor:
    """Relay progress to the driver and stop requests to the workers, which thus need no MLflow."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.has_started = False
        self.stop_requested = False

    def post_message(self, step: int, payload: Payload) -> bool:
        """Queue a message, and return whether the workers should stop."""
        self.messages.append(Message(step, payload))
        self.has_started = True
        return self.stop_requested

    def pop_messages(self) -> list[Message]:
        messages = self.messages
        self.messages = []
        return messages

    def request_stop(self) -> bool:
        """Ask the workers to stop, and return whether they have reported any step."""
        self.stop_requested = True
        return self.has_started


def start_progress_actor() -> ActorHandle:
    """Start the actor on the driver's node, where it outlives any worker."""
    # The actor's process imports this module, and needs neither of these.
    from insonify.cluster.connection import ray
    from insonify.cluster.resources import get_node_affinity_options

    return ray.remote(**get_node_affinity_options())(ProgressActor).remote()
