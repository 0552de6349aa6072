"""Keep the checkpoint of a name's latest finished run, so that a larger budget continues it."""

from dataclasses import dataclass

from insonify.core.logs import get_logger
from insonify_training.engine.checkpoint import CHECKPOINT_FILE, Checkpoint
from insonify_training.engine.trainer import restart_schedule
from insonify_training.serialization.records import BUDGET
from insonify_training.settings import Budget
from insonify_training.storage.paths import Location
from insonify_training.storage.retry import call_with_retries

logger = get_logger(__name__)


@dataclass(frozen=True)
class FinishedRun:
    name_directory: Location
    """Holds one subdirectory, named after the key of the name's latest finished run."""
    key: str
    """Identifies the name, the dataset, the settings and the encoder."""

    def restore_checkpoint(self, run_directory: Location, budget: Budget) -> None:
        """Copy the checkpoint to `run_directory`, if there is one and `budget` exceeds its own."""
        checkpoint = Checkpoint.load(self.name_directory / self.key)
        if checkpoint is None:
            return
        metadata = checkpoint.metadata
        previous_budget = BUDGET.decode(metadata["budget"])
        # A run that converged has spent less than its budget, and any other slightly more.
        steps = max(metadata["steps"], previous_budget.steps or 0)
        minutes = max(metadata["seconds"] / 60, previous_budget.minutes or 0)
        if (budget.steps or 0) > steps or (budget.minutes or 0) > minutes:
            logger.info("Continuing a finished run after %s.", format_elapsed(metadata))
            restart_schedule(checkpoint).save(run_directory)
        else:
            logger.info("Starting over: only a larger budget continues the finished run.")

    def store_checkpoint(self, run_directory: Location) -> None:
        """Copy the checkpoint from `run_directory`, and remove any other that the name has."""
        for key in self.name_directory.list_names():
            (self.name_directory / key).remove_directory()
        data = call_with_retries((run_directory / CHECKPOINT_FILE).read)
        call_with_retries(lambda: (self.name_directory / self.key / CHECKPOINT_FILE).write(data))


def format_elapsed(metadata: dict[str, float]) -> str:
    """Format the length of a run, from a checkpoint's metadata or a model's training record."""
    return f"{metadata['steps']:,} steps in {metadata['seconds'] / 60:.2f} minutes"
