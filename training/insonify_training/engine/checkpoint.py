"""The state that a training run resumes from, as one file that is replaced atomically."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from insonify_sims.problem import StorageError
from insonify_training.storage.paths import Location
from insonify_training.storage.retry import call_with_retries

CHECKPOINT_FILE = "checkpoint.safetensors"
METADATA_KEY = "facts"
CHECKSUM_KEY = "sha256"


@dataclass(frozen=True)
class Checkpoint:
    tensors: dict[str, Tensor]
    metadata: dict[str, Any]

    def save(self, directory: Location) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.tensors.items()}
        tensors[METADATA_KEY] = _to_tensor(json.dumps(self.metadata).encode())
        data = safetensors.torch.save(tensors | {CHECKSUM_KEY: _compute_checksum(tensors)})
        call_with_retries(lambda: (directory / CHECKPOINT_FILE).write(data))

    @classmethod
    def load(cls, directory: Location) -> Self | None:
        file = directory / CHECKPOINT_FILE
        if not call_with_retries(file.exists):
            return None
        try:
            tensors = safetensors.torch.load(call_with_retries(file.read))
            if not torch.equal(tensors.pop(CHECKSUM_KEY), _compute_checksum(tensors)):
                raise ValueError("its checksum does not match")
            metadata = json.loads(tensors.pop(METADATA_KEY).numpy().tobytes())
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise StorageError(
                f"The checkpoint {file} is damaged ({error}). Delete it to start over."
            ) from error
        return cls(tensors, metadata)


def _compute_checksum(tensors: dict[str, Tensor]) -> Tensor:
    return _to_tensor(hashlib.sha256(safetensors.torch.save(tensors)).digest())


def _to_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
