"""The state of a training run, and one step of it on any number of workers."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from insonify_sims.problem import Covariates, decode_covariates, encode_covariates, require
from insonify_training.data.batches import Batch, TensorPair
from insonify_training.data.loaders import MIN_ROWS, Loader, get_rank_and_world_size
from insonify_training.data.units import to_physical_units
from insonify_training.diffusion import schedules
from insonify_training.engine import calibration
from insonify_training.engine.batches import BatchSampler
from insonify_training.engine.checkpoint import Checkpoint
from insonify_training.engine.convergence import Losses, Validation, has_converged, has_loss_risen
from insonify_training.engine.ema import ExponentialMovingAverage, copy_frozen
from insonify_training.engine.optimizers import (
    build_optimizers,
    compute_learning_rate,
    compute_rate_factor,
)
from insonify_training.modalities.base import get_training_modality
from insonify_training.model import ScoreModel
from insonify_training.nn.cuda_graphs import CaptureContext, CudaGraphRunner
from insonify_training.nn.features.custom import CustomEncoder
from insonify_training.seeding import create_generator, derive_seed, seed_global_rng
from insonify_training.serialization.architectures import (
    build_network,
    drop_unused_covariates,
    resolve_architecture,
    resolve_released_architecture,
)
from insonify_training.serialization.networks import encode_network, restore_network
from insonify_training.serialization.records import (
    ADDED_TRAINER_STATE,
    NOISE_SCHEDULE,
    TRAINER_COUNTERS,
    encode_training_settings,
)
from insonify_training.serialization.weights import encode_weights, load_weights
from insonify_training.settings import TrainingSettings

MAX_NORMALIZATION_BYTES = 2**29
DISTANCE_ROWS = 2000
VALIDATION_BATCHES = 16
MAX_VALIDATION_BATCH_SIZE = 64
MAX_GRADIENT_NORM = 0.01


class RandomStream(IntEnum):
    NORMALIZATION = 0
    STEP = 1
    VALIDATION = 2
    CALIBRATION = 3
    OOD_DETECTOR = 4
    CUSTOM_ENCODER = 5


class Trainer:
    """Every worker draws a whole batch and takes its slice.

    If each worker holds all rows, they draw the same batch, so their number changes no result.
    """

    def __init__(
        self,
        loader: Loader,
        settings: TrainingSettings,
        checkpoint: Checkpoint | None = None,
        encoder: CustomEncoder | None = None,
    ) -> None:
        self.rank, self.worker_count = get_rank_and_world_size()
        validate_batch_size(settings, self.worker_count)
        self.loader = loader
        self.settings = settings
        self.description = loader.training.description
        self.device = loader.training.x.device
        self.generator = torch.Generator(self.device)
        self.encoder = encoder
        self.steps = 0
        self.seconds = 0.0
        self.best_loss = math.inf
        self.latest_loss = math.inf
        self.validation_history: list[Validation] = []
        self.validation_batch_size = min(settings.batch_size, MAX_VALIDATION_BATCH_SIZE)
        self.restart_step = 0
        """The step at which a finished run was continued, or 0."""
        self.cooldown_step = 0
        """The step at which the validation loss was found to have converged, or 0."""

        self.architecture = resolve_architecture(self.description, settings.architecture, encoder)
        if checkpoint:
            self.architecture = checkpoint.metadata.get(
                "architecture"
            ) or resolve_released_architecture(self.description, settings.architecture, encoder)
            if encoder:
                self.architecture = self.architecture | {"encoder": encoder.to_record()}
            covariates = decode_covariates(checkpoint.metadata.get("covariates"))
            self.description = replace(self.description, covariates=covariates)
        else:
            self.architecture = self._adapt_architecture()
        self.description = drop_unused_covariates(self.description, self.architecture)
        self.modality = get_training_modality(self.description)
        self.network = build_network(self.description, self.architecture, settings.seed, encoder)
        self.network.to(self.device)
        if checkpoint:
            self.schedule = NOISE_SCHEDULE.decode(checkpoint.metadata["levels"])
        else:
            self.schedule = self._fit_normalization()
        self.ema = ExponentialMovingAverage(self.network)
        self.best_network = copy_frozen(self.network)
        self.optimizers = build_optimizers(self.network, settings, loader.dataset_size)
        if checkpoint:
            self._restore(checkpoint)
        if encoder:
            # Fail before training if its result could not be loaded.
            tensors = encode_network(self.ema.network)
            restore_network(self.description, self.architecture, tensors, encoder, settings.seed)
        traits = self.network.traits
        example = loader.training.x.new_ones(1, *self.description.x.shape)
        state_shape = traits.training_state_shape or self.network.normalize(example).shape[1:]
        self.batch_sampler = BatchSampler(self.modality, traits, self.schedule, state_shape)

        self._parameters = list(self.network.parameters())
        self._loss_module: nn.Module = self.network
        self.run_optimizer_step: Callable[[], Tensor] = self._run_optimizer_step
        if self.worker_count > 1:
            self._loss_module = nn.parallel.DistributedDataParallel(
                self.network,
                broadcast_buffers=False,
                find_unused_parameters=encoder is not None,
            )
        elif self.device.type == "cuda" and traits.supports_cuda_graph and encoder is None:
            context = CaptureContext(self.device)
            self.run_optimizer_step = CudaGraphRunner(
                self._run_optimizer_step, context, warmup_calls=3, generator=self.generator
            )

    @property
    def is_overfitted(self) -> bool:
        """Whether the model reverts to the weights that had the lowest validation loss."""
        return self.latest_loss > self.best_loss and has_loss_risen(
            self._best_losses, self._latest_losses, self.validation_batch_size
        )

    def compute_learning_rate(self, progress: float) -> float:
        """Return the next step's rate at this fraction of the budget."""
        rate = compute_learning_rate(self.settings, progress)
        if self.settings.schedule == "constant":
            return rate
        return rate * compute_rate_factor(self.steps, self.restart_step, self.cooldown_step)

    def step(self, progress: float) -> Tensor:
        """Take one step at this fraction of the budget, and return this worker's loss."""
        settings = self.settings
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"].fill_(self.compute_learning_rate(progress))
        self.generator.manual_seed(derive_seed(settings.seed, RandomStream.STEP, self.steps))
        global_rng: AbstractContextManager[None] = nullcontext()
        if self.encoder:
            # For dropout, so that a resumed run equals an uninterrupted one.
            seed = derive_seed(settings.seed, RandomStream.CUSTOM_ENCODER, self.steps, self.rank)
            global_rng = seed_global_rng(seed, self.device)
        with global_rng:
            loss = self.run_optimizer_step()
        self.steps += 1
        self.loader.advance(settings.batch_size / self.worker_count)
        # The decay starts lower, or the average would retain the initial weights.
        self.ema.update(min(settings.ema, self.steps / (self.steps + 9)))
        return loss

    def validate(self) -> float:
        """Return the averaged weights' loss on held-out rows, with the same noise every time."""
        self._latest_losses = self._compute_validation_losses(self.ema.network)
        self.latest_loss = float(torch.tensor(self._latest_losses).mean())
        if self.latest_loss < self.best_loss:
            self.best_loss = self.latest_loss
            self._best_losses = self._latest_losses
            self.best_network.load_state_dict(self.ema.network.state_dict())
        return self.latest_loss

    def track_convergence(self) -> bool:
        """Add the latest validation to the history, and return whether the loss has converged."""
        self.validation_history.append(Validation(self.steps, self._latest_losses))
        row_count = len(self.loader.validation.rows)
        return has_converged(self.validation_history, self.validation_batch_size, row_count)

    @torch.no_grad()
    def build_model(self) -> ScoreModel:
        """Return the current model, without its detector and calibration."""
        network = self.best_network if self.is_overfitted else self.ema.network
        errors = []
        for batch in self._iterate_validation_batches(4, has_covariates=False):
            condition = network.encode(batch.y)
            mean = network.compute_initial_mean(condition)
            errors.append((network.compute_target(batch.x, condition) - mean).flatten(1))
        initial_error = float(torch.cat(errors).square().sum(dim=1).mean().sqrt())
        record = {
            "settings": encode_training_settings(self.settings),
            "levels": NOISE_SCHEDULE.encode(self.schedule),
            "steps": self.steps,
            "seconds": round(self.seconds, 1),
            "validation_loss": self.best_loss if self.is_overfitted else self.latest_loss,
            "overfitted": self.is_overfitted,
            "converged": self.cooldown_step > 0,
        }
        sampler = schedules.build_sampler_settings(
            self.settings, self.schedule, initial_error, network.traits.ode_steps
        )
        return ScoreModel(network, self.architecture, sampler, record, encoder=self.encoder)

    def build_final_model(self) -> ScoreModel:
        """Return the model with its out-of-distribution detector, calibrated on held-out rows."""
        training, validation = self.loader.training, self.loader.validation
        generator = self._make_generator(RandomStream.OOD_DETECTOR)
        detector = self.modality.ood_detector_class.fit(training, validation, generator)
        model = replace(self.build_model(), ood_detector=detector)
        generator = self._make_generator(RandomStream.CALIBRATION)

        def draw_held_out_rows(count: int) -> TensorPair:
            x, y_clean = validation.augment(validation.cycle_rows(count), generator)
            return TensorPair(x, self.modality.simulate_measurement(y_clean, generator))

        row_count = len(validation.rows)
        model.network.fit_to_held_out_rows(draw_held_out_rows, row_count, generator)
        if model.network.has_direct_sampler:
            return replace(model, sampler=replace(model.sampler, sampler="importance"))
        if not model.network.traits.needs_calibration:
            return model
        count = calibration.compute_case_count(row_count, self.description.x)
        x, y = self._to_physical_units(*draw_held_out_rows(count))
        return calibration.calibrate_widening(
            model, x, y, row_count, self.modality.calibrates_squared_error
        )

    def get_validation_example(self) -> TensorPair:
        batch = next(self._iterate_validation_batches(1, has_covariates=False))
        return self._to_physical_units(batch.x[0], batch.y[0])

    def compute_gradient(self, is_distributed: bool = True) -> Tensor:
        """Return the next step's gradient, from all workers or from this one. No weight changes."""
        self.generator.manual_seed(derive_seed(self.settings.seed, RandomStream.STEP, self.steps))
        if is_distributed:
            network = self.network
            self._run_backward(self._loss_module, self.rank, self.worker_count)
        else:
            network = copy.deepcopy(self.network)
            self._run_backward(network, rank=0, worker_count=1)
        gradients = [parameter.grad for parameter in network.parameters()]
        return torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])

    def build_checkpoint(self) -> Checkpoint:
        tensors = encode_weights(self._group_networks())
        for number, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                for key, tensor in state.items():
                    tensors[f"optimiser{number}.{index}.{key}"] = tensor
        counters = {key: getattr(self, name) for name, key in TRAINER_COUNTERS.items()}
        for name, key in ADDED_TRAINER_STATE.items():
            if value := getattr(self, name):
                counters[key] = copy.copy(value)
        records = {
            "levels": NOISE_SCHEDULE.encode(self.schedule),
            "architecture": self.architecture,
        }
        if self.description.covariates != Covariates():
            records["covariates"] = encode_covariates(self.description.covariates)
        return Checkpoint(tensors, counters | records)

    def _restore(self, checkpoint: Checkpoint) -> None:
        for name, key in TRAINER_COUNTERS.items():
            setattr(self, name, checkpoint.metadata[key])
        for name, key in ADDED_TRAINER_STATE.items():
            setattr(self, name, checkpoint.metadata.get(key, getattr(self, name)))
        self.validation_history = [Validation(*entry) for entry in self.validation_history]
        tensors = dict(checkpoint.tensors)
        for number, optimizer in enumerate(self.optimizers):
            state: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for name in [name for name in tensors if name.startswith(f"optimiser{number}.")]:
                _, index, key = name.split(".")
                state[int(index)][key] = tensors.pop(name).clone()
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        load_weights(self._group_networks(), tensors)

    def _group_networks(self) -> nn.Module:
        return nn.ModuleDict(
            {"network": self.network, "average": self.ema.network, "best": self.best_network}
        )

    def _to_physical_units(self, x: Tensor, y: Tensor) -> TensorPair:
        quantities = self.description
        return TensorPair(to_physical_units(x, quantities.x), to_physical_units(y, quantities.y))

    def _make_generator(self, stream: RandomStream) -> torch.Generator:
        return create_generator(self.device, self.settings.seed, stream)

    def _adapt_architecture(self) -> dict[str, Any]:
        """Return the architecture with the options that the first worker's rows call for."""
        modality = get_training_modality(self.description)
        generator = self._make_generator(RandomStream.NORMALIZATION)
        with seed_global_rng(self.settings.seed, self.device):
            message = [
                modality.adapt_architecture(self.architecture, self.loader.training, generator)
            ]
        if self.worker_count > 1:
            dist.broadcast_object_list(message, src=0, device=self.device)
        return message[0]

    def _fit_normalization(self) -> schedules.NoiseSchedule:
        """Fit the network's scales and the noise levels to the first worker's training rows."""
        training = self.loader.training
        max_count = MAX_NORMALIZATION_BYTES // self.description.row_bytes
        row_count = max(MIN_ROWS, min(self.network.traits.fit_row_count, max_count))
        generator = self._make_generator(RandomStream.NORMALIZATION)
        x, y_clean = training.augment(training.rows[:row_count], generator)
        with seed_global_rng(self.settings.seed, self.device):
            self.network.fit_normalization(x, y_clean)
        states = self.network.normalize(x[:DISTANCE_ROWS])
        message = [schedules.build_noise_schedule(self.settings, self.network.traits, states)]
        if self.worker_count > 1:
            dist.broadcast_object_list(message, src=0, device=self.device)
            for tensor in self.network.state_dict().values():
                dist.broadcast(tensor, src=0)
        return message[0]

    def _run_backward(self, loss_module: nn.Module, rank: int, worker_count: int) -> Tensor:
        batch_size = self.settings.batch_size
        batch = self.batch_sampler.draw(self.loader.training, batch_size, self.generator)
        local_batch = Batch(*(field[rank::worker_count] for field in batch))
        loss_module.zero_grad()
        loss = loss_module(local_batch)
        # The workers' gradients are averaged, and their slices may differ by one example.
        (loss * (len(local_batch.x) * worker_count / batch_size)).backward()
        return loss

    def _run_optimizer_step(self) -> Tensor:
        loss = self._run_backward(self._loss_module, self.rank, self.worker_count)
        if self.settings.optimiser == "muon":
            nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM, foreach=True)
        for optimizer in self.optimizers:
            optimizer.step()
        return loss.detach()

    @cached_property
    def _best_losses(self) -> Losses:
        """Set by `validate`. A checkpoint holds only their mean."""
        return self._compute_validation_losses(self.best_network)

    @cached_property
    def _latest_losses(self) -> Losses:
        return self._compute_validation_losses(self.ema.network)

    @torch.no_grad()
    def _compute_validation_losses(self, network: nn.Module) -> Losses:
        batches = self._iterate_validation_batches(VALIDATION_BATCHES)
        return torch.stack([network(batch) for batch in batches]).tolist()

    def _iterate_validation_batches(
        self, count: int, has_covariates: bool = True
    ) -> Iterator[Batch]:
        generator = self._make_generator(RandomStream.VALIDATION)
        size = self.validation_batch_size
        for _ in range(count):
            yield self.batch_sampler.draw(self.loader.validation, size, generator, has_covariates)


def restart_schedule(checkpoint: Checkpoint) -> Checkpoint:
    """Return a finished run's checkpoint with a new warmup, and with no record of convergence."""
    metadata = dict(checkpoint.metadata)
    for key in ADDED_TRAINER_STATE.values():
        metadata.pop(key, None)
    metadata[ADDED_TRAINER_STATE["restart_step"]] = metadata[TRAINER_COUNTERS["steps"]]
    return replace(checkpoint, metadata=metadata)


def validate_batch_size(settings: TrainingSettings, worker_count: int) -> None:
    require(
        settings.batch_size >= worker_count,
        f"batch_size must be at least the number of workers ({worker_count}), "
        f"got {settings.batch_size}.",
    )
