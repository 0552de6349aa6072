"""The driver of a training run: start the workers, log their progress, and restart lost ones."""

import io
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from insonify.cluster import resources
from insonify.cluster.connection import connect, ray
from insonify.core.failure_log import NOTE_PREFIX, write_failure_log
from insonify.core.lease import LEASE_DIRECTORY, hold_lease
from insonify.core.logs import get_logger
from insonify.core.progress import show_progress
from insonify.core.workspace import compute_work_key, get_shared_storage, get_workspace
from insonify.tracking.runs import Run, start_run
from insonify.training.continuation import FinishedRun, format_elapsed
from insonify.training.launcher import WorkerLostError, plan_scaling, run_worker_group
from insonify.training.messages import MODEL_DIRECTORY, Preview, TrainingJob, start_progress_actor
from insonify.training.worker import run_worker
from insonify_sims.problem import InsonifyError, require
from insonify_training.data.dataset import Dataset
from insonify_training.data.loaders import require_memory, require_min_rows
from insonify_training.data.nuisances import fit_nuisances, iterate_params
from insonify_training.engine.checkpoint import Checkpoint
from insonify_training.engine.trainer import validate_batch_size
from insonify_training.model import ScoreModel
from insonify_training.nn.features.custom import CustomEncoder
from insonify_training.ood.lost_region import LostRegionDetector
from insonify_training.serialization.architectures import validate_architecture
from insonify_training.serialization.records import BUDGET, TRAINING_SETTINGS
from insonify_training.settings import Budget, TrainingSettings
from insonify_training.storage.paths import Location

if TYPE_CHECKING:
    from ray.actor import ActorHandle
    from ray.train import ScalingConfig

logger = get_logger(__name__)

BYTES_PER_GB = 1e9
POLL_SECONDS = 1.0
MAX_FAILURES_PER_CHECKPOINT = 3
"""This many worker failures with no new checkpoint between them are not transient."""


class TrainingResult(NamedTuple):
    run: Run
    """Still open, so that the caller can register the model with it."""
    model: ScoreModel


@contextmanager
def run_training(
    dataset: Dataset,
    name: str,
    budget: Budget,
    settings: TrainingSettings,
    workers: int | None = None,
    memory: float | None = None,
    encoder: CustomEncoder | None = None,
    allow_continuation: bool = True,
) -> Iterator[TrainingResult]:
    """Train or resume, and yield the result. The checkpoint is removed if the block succeeds.

    `memory` is the GB of rows that a worker may hold. With `allow_continuation`, a larger budget
    continues the name's finished run, and this run then takes its place.
    """
    require_min_rows(dataset.row_count)
    require_memory(dataset, settings, BYTES_PER_GB * (memory or math.inf), workers or 1)
    validate_batch_size(settings, workers or 1)
    # Report an unsupported description before the workers start.
    description = fit_nuisances(
        settings.apply_to(dataset.description), iterate_params(dataset), dataset.has_nuisances
    )
    validate_architecture(description, settings.architecture, encoder)
    encoder_key = [encoder.digest or encoder.name] if encoder else []
    settings_record = TRAINING_SETTINGS.format_record(settings)
    key = compute_work_key(name, dataset.digest, settings_record, *encoder_key)
    storage = get_shared_storage(dataset.folder) or Location.parse(get_workspace())
    directory = storage / "checkpoints" / f"{name}-{key}"
    finished_run = FinishedRun(storage / "checkpoints" / "finished" / name, key)
    with hold_lease(directory, f"This run of {name} is already training.") as lease:
        is_resumed = _check_resumption(directory, budget)
        if allow_continuation and not is_resumed:
            finished_run.restore_checkpoint(directory, budget)
        connect()
        resources.wait_for_cores()
        scaling = plan_scaling(workers, settings.batch_size)
        memory_bytes = int(BYTES_PER_GB * (memory or 0))
        job = TrainingJob(dataset, settings, budget, directory, lease, memory_bytes, encoder)
        with start_run("train", name, key, is_resumed) as run:
            _log_job(run, job)
            _train_with_restarts(job, scaling, workers, run)
            model = ScoreModel.load(directory / MODEL_DIRECTORY, select_encoder=lambda _: encoder)
            yield TrainingResult(run, _attach_lost_prior(model, dataset))
        if allow_continuation:
            finished_run.store_checkpoint(directory)
        _remove_checkpoint(directory)
    directory.remove_if_empty()


def _attach_lost_prior(model: ScoreModel, dataset: Dataset) -> ScoreModel:
    """Add the account of any failed solves, and a detector of measurements from their region."""
    if not dataset.lost_prior:
        return model
    logger.warning("In the training data, %s", dataset.lost_prior)
    record = {"simulations": dataset.row_count, "lost_prior": dataset.lost_prior.to_record()}
    detector = LostRegionDetector.fit(dataset, model.description)
    return replace(model, training=model.training | record, lost_region_detector=detector)


def _read_checkpoint_metadata(directory: Location) -> dict[str, Any] | None:
    checkpoint = Checkpoint.load(directory)
    return checkpoint.metadata if checkpoint else None


def _remove_checkpoint(directory: Location) -> None:
    (directory / MODEL_DIRECTORY).remove_directory()
    for name in set(directory.list_names()) - {LEASE_DIRECTORY, MODEL_DIRECTORY}:
        (directory / name).remove()


def _check_resumption(directory: Location, budget: Budget) -> bool:
    """Return whether there is a checkpoint. Raise if `budget` is too small to continue from it."""
    metadata = _read_checkpoint_metadata(directory)
    if not metadata:
        return False
    elapsed = format_elapsed(metadata)
    # Stopping at once would register weights whose learning rate never decayed.
    require(
        budget.compute_progress(metadata["steps"], metadata["seconds"]) < 1
        or metadata["budget"] == BUDGET.encode(budget),
        f"An unfinished run of this name has already taken {elapsed}: give it a larger budget, "
        f"or start over with another name or by deleting {directory}.",
    )
    logger.info("Resuming an unfinished run after %s.", elapsed)
    return True


def _log_job(run: Run, job: TrainingJob) -> None:
    run.log_settings({"problem": job.dataset.description.name, **asdict(job.settings)})
    length = f"{job.budget.steps} steps" if job.budget.steps else f"{job.budget.minutes} minutes"
    run.log_tags({"budget": length})
    if job.encoder:
        run.log_tags({"encoder": job.encoder.name})
    run.log_dataset(job.dataset, "training")


def _train_with_restarts(
    job: TrainingJob, scaling: ScalingConfig, requested_workers: int | None, run: Run
) -> None:
    """When a worker is lost, resume from the checkpoint on the nodes that remain."""
    restart_count = 0
    failures_since_checkpoint = 0
    metadata = _read_checkpoint_metadata(job.checkpoint_directory)
    while True:
        worker_count = scaling.num_workers
        run.log_tags({"workers": worker_count, "gpu": scaling.use_gpu, "restarts": restart_count})
        resource = "GPU" if scaling.use_gpu else "CPU"
        memory_bytes = job.memory_bytes or resources.compute_data_memory(worker_count, resource)
        try:
            _run_attempt(replace(job, memory_bytes=memory_bytes), scaling, run)
            return
        except WorkerLostError as error:
            previous_metadata = metadata
            metadata = _read_checkpoint_metadata(job.checkpoint_directory)
            if metadata != previous_metadata:
                failures_since_checkpoint = 0
            failures_since_checkpoint += 1
            restart_count += 1
            capacity = _count_remaining_resources(resource)
            if failures_since_checkpoint >= MAX_FAILURES_PER_CHECKPOINT or not capacity:
                raise InsonifyError(
                    f"Training failed ({error}). The same command resumes from the last checkpoint."
                ) from error
            workers = min(requested_workers, capacity) if requested_workers else None
            scaling = plan_scaling(workers, job.settings.batch_size)
            _log_restart(error, metadata["steps"] if metadata else 0, scaling.num_workers)


def _count_remaining_resources(resource: str) -> int:
    # A call to every node returns only once Ray has detected the dead ones.
    resources.run_on_all_nodes(lambda: None)
    resources.wait_for_cores()
    return resources.get_resource_count(resource)


def _log_restart(error: WorkerLostError, step: int, worker_count: int) -> None:
    message = f"Lost a worker ({error}). Going on from step {step:,} with {worker_count}."
    if log_path := write_failure_log(error):
        message += f" {NOTE_PREFIX}{log_path}"
    logger.warning(message)


def _run_attempt(job: TrainingJob, scaling: ScalingConfig, run: Run) -> None:
    """Run one worker group. On an interrupt, let it save a checkpoint first."""
    progress_actor = start_progress_actor()
    # On the main thread, Ray Train would install a SIGINT handler that drops unsaved steps.
    worker_function = partial(run_worker, job, progress_actor)
    future = _start_daemon_thread(partial(run_worker_group, worker_function, scaling))
    relay_progress = partial(_relay_progress, future, progress_actor, job, scaling.num_workers, run)
    try:
        relay_progress()
        future.result()
    except KeyboardInterrupt:
        # Before the first step there is nothing to save, and the workers may never start.
        if ray.get(progress_actor.request_stop.remote()):
            logger.info("Saving a checkpoint; the same command resumes from it.")
            # The interrupt may have left Matplotlib partly imported.
            relay_progress(render_previews=False)
        raise
    finally:
        ray.kill(progress_actor)


def _start_daemon_thread(function: Callable[[], None]) -> Future[None]:
    """Call `function` in a thread that, unlike an executor's, does not block the process's exit."""
    future: Future[None] = Future()

    def resolve_future() -> None:
        try:
            function()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future


def _relay_progress(
    future: Future[None],
    progress_actor: ActorHandle,
    job: TrainingJob,
    worker_count: int,
    run: Run,
    render_previews: bool = True,
) -> None:
    """Pass the workers' messages to the progress bar and MLflow until `future` is done."""
    metric_logger = run.metric_logger
    metric_logger.progress = {"workers": worker_count}
    note = ""
    is_done = False
    with show_progress("Training", 1) as update_progress:
        while not is_done:
            is_done = bool(wait([future], POLL_SECONDS).done)
            for step, payload in ray.get(progress_actor.pop_messages.remote()):
                if isinstance(payload, Preview):
                    if render_previews:
                        image = _render_preview(payload, job)
                        metric_logger.add_file(f"samples/step-{step:07d}.png", image)
                    continue
                metric_logger.add_metrics(step, payload)
                metric_logger.progress |= payload
                if "progress" in payload:
                    note = f"step {step:,}, loss {payload['loss']:.4g}"
                    suffix = ", calibrating" if payload["progress"] == 1 else ""
                    update_progress(completed=payload["progress"], note=note + suffix)
        update_progress(note=note)


def _render_preview(preview: Preview, job: TrainingJob) -> bytes:
    """Return the preview as a PNG image."""
    from insonify.modalities.figures import plot_posterior

    description = job.settings.apply_to(job.dataset.description)
    figure = plot_posterior(description, preview.y, preview.samples, preview.x)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
