"""Independent random streams, identified by tuples of integers."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*key: int) -> int:
    """Return a 64-bit seed whose stream is independent of that of any other `key`."""
    seed_sequence = np.random.SeedSequence(key[0], spawn_key=key[1:])
    return int(seed_sequence.generate_state(1, np.uint64)[0])


def create_generator(device: torch.device | str, *key: int) -> torch.Generator:
    """Return a generator on `device` that is seeded with `derive_seed(*key)`."""
    return torch.Generator(device).manual_seed(derive_seed(*key))


@contextmanager
def seed_global_rng(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the default generators temporarily, for operations that take no generator."""
    gpus = [device] if device and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
