"""A trained model, stored as a directory of safetensors and JSON that holds no code."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from insonify_sims.problem import (
    Array,
    Description,
    EncoderError,
    InputError,
    StorageError,
    decode_description,
    encode_description,
    require,
    require_integer,
    require_seed,
)
from insonify_training.data.lost_prior import LostPrior
from insonify_training.diffusion.batching import SamplingRequest, sample_chunks, take_chunks
from insonify_training.modalities.base import get_training_modality
from insonify_training.nn.features.custom import CustomEncoder
from insonify_training.nn.score_network import ScoreNetwork
from insonify_training.ood.base import OODDetector
from insonify_training.ood.lost_region import LostRegionDetector
from insonify_training.serialization.architectures import verify_encoder
from insonify_training.serialization.networks import encode_network, restore_network
from insonify_training.serialization.records import SAMPLER_SETTINGS, get_detector_schema
from insonify_training.settings import SamplerSettings
from insonify_training.storage.json_files import open_versioned_json
from insonify_training.storage.paths import Location

FORMAT_VERSION = 1
HEADER_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
DETECTOR_PREFIX = "typical."
LOST_REGION_PREFIX = "lost."
MAX_SAMPLE_BYTES = 4 * 2**30

type EncoderSelector = Callable[[dict[str, str]], CustomEncoder | None]
"""Returns the user's encoder for its stored record, or None if it is unavailable."""


def get_default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class ScoreModel:
    network: ScoreNetwork[Any]
    architecture: dict[str, Any]
    """The record from which the network is built."""
    sampler: SamplerSettings
    training: dict[str, Any]
    """The settings and outcome of its training."""
    ood_detector: OODDetector | None = None
    """Fitted at the end of training."""
    encoder: CustomEncoder | None = None
    """The user's encoder, if the network has one."""
    lost_region_detector: LostRegionDetector | None = None
    """Fitted if the dataset's solves failed on part of the prior."""

    @property
    def description(self) -> Description:
        return self.network.description

    @property
    def lost_prior(self) -> LostPrior | None:
        return LostPrior.from_record(self.training.get("lost_prior"))

    def __getstate__(self) -> dict[str, Any]:
        # Another process cannot import the classes of a user's file, so it rebuilds the network.
        if self.encoder is None:
            return vars(self)
        return vars(self) | {"network": (self.description, encode_network(self.network))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.encoder:
            description, tensors = state["network"]
            seed = self.training["settings"]["seed"]
            network = restore_network(description, self.architecture, tensors, self.encoder, seed)
            vars(self)["network"] = network

    def save(self, path: Path | Location) -> None:
        directory = Location.parse(path)
        tensors = encode_network(self.network)
        if self.ood_detector:
            record = get_detector_schema(type(self.ood_detector)).encode(self.ood_detector)
            del record["description"]
            tensors |= {DETECTOR_PREFIX + key: value.contiguous() for key, value in record.items()}
        if self.lost_region_detector:
            record = self.lost_region_detector.to_tensors()
            tensors |= {LOST_REGION_PREFIX + key: value for key, value in record.items()}
        weights = safetensors.torch.save(tensors)
        (directory / WEIGHTS_FILE).write(weights)
        (directory / HEADER_FILE).write_json(
            {
                "format_version": FORMAT_VERSION,
                "description": encode_description(self.description),
                "architecture": self.architecture,
                "sampler": SAMPLER_SETTINGS.encode(self.sampler),
                "training": self.training,
                "weights_sha256": hashlib.sha256(weights).hexdigest(),
            },
        )

    @classmethod
    def load(
        cls,
        path: Path | Location,
        device: torch.device | str | None = None,
        select_encoder: EncoderSelector = lambda record: None,
    ) -> Self:
        directory = Location.parse(path)
        require(
            not str(device).startswith("cuda") or torch.cuda.is_available(),
            f"device is {device}, but PyTorch finds no GPU on this machine: use cpu.",
        )
        for name in (HEADER_FILE, WEIGHTS_FILE):
            if not (directory / name).exists():
                raise StorageError(f"{directory} is not a model: it has no {name}.")
        with open_versioned_json(directory / HEADER_FILE, FORMAT_VERSION) as header:
            weights = (directory / WEIGHTS_FILE).read()
            if hashlib.sha256(weights).hexdigest() != header["weights_sha256"]:
                raise StorageError(
                    f"{directory / WEIGHTS_FILE} is damaged: its checksum does not match."
                )
            architecture = header["architecture"]
            description = decode_description(header["description"])
            tensors = safetensors.torch.load(weights)
            detector = _extract_detector(tensors, description)
            lost_record = _pop_tensors(tensors, LOST_REGION_PREFIX)
            lost_detector = LostRegionDetector.from_tensors(lost_record) if lost_record else None
            encoder = None
            if "encoder" in architecture:
                encoder = _resolve_encoder(architecture["encoder"], select_encoder)
            seed = header["training"]["settings"]["seed"] if encoder else 0
            network = restore_network(description, architecture, tensors, encoder, seed)
            network.to(device or get_default_device())
            sampler = SAMPLER_SETTINGS.decode(header["sampler"])
            training = header["training"]
            return cls(network, architecture, sampler, training, detector, encoder, lost_detector)

    def sample(
        self,
        y: Array | Tensor,
        n: int,
        seed: int,
        settings: SamplerSettings | None = None,
        report_progress: Callable[[int], None] = lambda sample_count: None,
        covariates: Tensor | None = None,
    ) -> Tensor:
        """Return samples on the CPU, [measurement, sample, ...], for a batch of measurements.

        Their noise depends on the seed and on the measurement's index, not on the other ones.
        """
        self.validate_request(len(y), n, seed)
        request = SamplingRequest(self.network, torch.as_tensor(y), n, seed, covariates)
        while request.pending:
            chunks = take_chunks([request])
            sample_chunks(chunks, settings or self.sampler)
            report_progress(sum(chunk.size for chunk in chunks))
        return request.get_samples()

    def validate_request(self, measurement_count: int, n: int, seed: int) -> None:
        require_integer("n", n, 1, MAX_SAMPLE_BYTES)
        require_seed(seed)
        max_count = MAX_SAMPLE_BYTES // (4 * self.description.x.float_count)
        require(
            measurement_count * n <= max_count,
            f"{measurement_count * n:,} samples would take over 4 GiB; ask for at most "
            f"{max_count:,}.",
        )


def _resolve_encoder(record: dict[str, str], select_encoder: EncoderSelector) -> CustomEncoder:
    try:
        encoder = select_encoder(record)
    except InputError as error:
        raise EncoderError(str(error)) from error
    return verify_encoder(record, encoder)


def _pop_tensors(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    keys = [key for key in tensors if key.startswith(prefix)]
    return {key.removeprefix(prefix): tensors.pop(key) for key in keys}


def _extract_detector(tensors: dict[str, Tensor], description: Description) -> OODDetector | None:
    """Remove the detector's entries from `tensors`, and decode them."""
    record = _pop_tensors(tensors, DETECTOR_PREFIX)
    if not record:
        return None
    schema = get_detector_schema(get_training_modality(description).ood_detector_class)
    return schema.decode(record, description=description)
