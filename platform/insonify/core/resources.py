"""What is allocated to this process or installed for it: memory, GPUs and packages."""

import os
import socket
from collections.abc import Iterable
from typing import TYPE_CHECKING

from insonify_sims.problem import InsonifyError

if TYPE_CHECKING:
    import torch

_NO_VISIBLE_DEVICES = ("", "-1", "NoDevFiles")


def get_slurm_memory() -> int | None:
    """Return Slurm's allocation on this node in bytes. Ray sees only a node's or a container's."""
    megabytes = _read_integer("SLURM_MEM_PER_NODE")
    if not megabytes:
        megabytes = _read_integer("SLURM_MEM_PER_CPU") * _read_integer("SLURM_CPUS_ON_NODE")
    return megabytes * 2**20 or None


def _read_integer(variable: str) -> int:
    return int(os.environ.get(variable) or 0)


def find_gpu_variable() -> str | None:
    """Return the name of the environment variable that allocates GPUs to this process, if any."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices in _NO_VISIBLE_DEVICES:
        return None
    if os.environ.get("SLURM_GPUS_ON_NODE") not in (None, "", "0"):
        return "SLURM_GPUS_ON_NODE"
    return "CUDA_VISIBLE_DEVICES" if visible_devices else None


def select_device() -> torch.device:
    """Return a GPU if there is one, else the CPU. Fail if an allocated GPU is unusable."""
    import torch

    from insonify_training.model import get_default_device

    device = get_default_device()
    if device.type == "cpu" and (variable := find_gpu_variable()):
        if torch.version.cuda:
            cause = f"the driver finds none or is too old for CUDA {torch.version.cuda}"
        else:
            cause = "its PyTorch is a build without CUDA"
        raise InsonifyError(
            f"{socket.gethostname()} was given GPUs ({variable}), but {cause}. To use the CPU, "
            "request nodes without GPUs, or set CUDA_VISIBLE_DEVICES='' where Ray starts."
        )
    return device


def get_package_versions(names: Iterable[str]) -> dict[str, str]:
    """Return the version of each package in `names` that is installed."""
    from importlib import metadata

    versions = {}
    for name in names:
        for distribution in metadata.distributions(name=name):
            versions[name] = distribution.version
    return versions
