"""The function that each worker of a training run executes."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from insonify.cluster.connection import ray
from insonify.core.lease import require_visible
from insonify.training.messages import MODEL_DIRECTORY, Payload, Preview, TrainingJob
from insonify_training.data.dataset import MANIFEST_FILENAME
from insonify_training.data.loaders import create_loader
from insonify_training.engine.checkpoint import Checkpoint
from insonify_training.engine.loop import run_training
from insonify_training.engine.trainer import Trainer
from insonify_training.serialization.records import BUDGET
from insonify_training.storage.retry import call_with_retries

if TYPE_CHECKING:
    from ray.actor import ActorHandle

PREVIEW_SAMPLE_COUNT = 8


def run_worker(job: TrainingJob, progress_actor: ActorHandle, device: torch.device) -> None:
    """Train from the latest checkpoint. If the run finishes, rank 0 saves the final model."""
    require_visible(job.dataset.folder / MANIFEST_FILENAME, job.dataset.folder)
    require_visible(job.lease.file, job.checkpoint_directory)
    checkpoint = Checkpoint.load(job.checkpoint_directory)
    start_step = checkpoint.metadata["steps"] if checkpoint else 0
    loader = create_loader(job.dataset, job.settings, device, job.memory_bytes, start_step)
    trainer = Trainer(loader, job.settings, checkpoint, job.encoder)

    def report_progress(payload: Payload) -> bool:
        """Return whether the driver has requested a stop."""
        return ray.get(progress_actor.post_message.remote(trainer.steps, payload))

    def handle_checkpoint() -> None:
        if trainer.rank == 0:
            _save_checkpoint(trainer, job)
            report_progress(_sample_preview(trainer))

    # A budget in steps is exact: presets and reproducible runs depend on that.
    is_limit = job.budget.steps is None
    is_finished = run_training(
        trainer, job.budget, report_progress, handle_checkpoint, stop_at_convergence=is_limit
    )
    if trainer.rank == 0 and is_finished:
        _save_final_model(trainer, job, loader.mode)


def _save_checkpoint(trainer: Trainer, job: TrainingJob) -> None:
    job.lease.require_held()
    checkpoint = trainer.build_checkpoint()
    metadata = checkpoint.metadata | {"budget": BUDGET.encode(job.budget)}
    replace(checkpoint, metadata=metadata).save(job.checkpoint_directory)


def _sample_preview(trainer: Trainer) -> Preview:
    model = trainer.build_model()
    x, y = trainer.get_validation_example()
    # Annealed Langevin dynamics is too slow for a preview.
    sampler = replace(model.sampler, sampler="ode") if model.sampler.sampler == "ald" else None
    samples = model.sample(y[None], PREVIEW_SAMPLE_COUNT, 0, sampler)
    return Preview(x.cpu().numpy(), y.cpu().numpy(), samples[0].numpy())


def _save_final_model(trainer: Trainer, job: TrainingJob, loader_mode: str) -> None:
    model = trainer.build_final_model()
    provenance = {
        "dataset": job.dataset.digest,
        "simulations": job.dataset.size,
        "budget": BUDGET.encode(job.budget),
        "source": job.dataset.source,
        "rows_held": loader_mode,
    }
    model = replace(model, training=model.training | provenance)
    call_with_retries(lambda: model.save(job.checkpoint_directory / MODEL_DIRECTORY))
