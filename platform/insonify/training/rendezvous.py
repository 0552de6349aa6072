"""A Ray Train backend that leaves the setup of the process group to the workers.

Ray Train's controller imports this module, so it must not import PyTorch.
"""

from ray.train.backend import Backend, BackendConfig


class _FileRendezvousBackend(Backend):
    share_cuda_visible_devices = True


class FileRendezvousConfig(BackendConfig):
    """For workers that use a `FileStore`. PyTorch's default store listens on every interface."""

    backend = "file"
    """`TorchTrainer` reads this field of its `torch_config`, and only checks that it is set."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileRendezvousBackend
