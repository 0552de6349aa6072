"""Settings and limits of the service."""

from dataclasses import dataclass

from insonify_sims.problem import require, require_integer

MIN_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class ServiceSettings:
    """The keys of `serve`'s `settings`."""

    min_replicas: int = 1
    """The number of replicas when idle."""
    max_replicas: int | None = None
    """The maximum number of replicas under load. Unset, one for each GPU, or for each core."""
    batching: bool = True
    """Whether requests share network calls."""
    max_body_bytes: int = 2**24
    """The maximum size of a request's body, before and after decompression."""
    max_samples: int = 10_000
    """The maximum number of samples in one request, over all its measurements."""
    max_waiting_samples: int = 30_000
    """The maximum number of samples of large requests in one replica's queue."""
    max_requests: int = 64
    """The maximum number of concurrent requests in a replica; as many again may queue for one."""
    poll_seconds: float = 2.0
    """The interval at which a replica resolves each name and alias in the registry."""

    def __post_init__(self) -> None:
        for name in ("min_replicas", "max_body_bytes", "max_samples", "max_requests"):
            require_integer(name, getattr(self, name), 1, 2**31)
        require(
            self.max_replicas is None or self.max_replicas >= self.min_replicas,
            f"max_replicas must be at least min_replicas ({self.min_replicas}), "
            f"got {self.max_replicas}.",
        )
        require(
            self.max_waiting_samples >= self.max_samples,
            f"max_waiting_samples must be at least max_samples ({self.max_samples}), "
            f"got {self.max_waiting_samples}.",
        )
        require(
            self.poll_seconds >= MIN_POLL_SECONDS,
            f"poll_seconds must be at least {MIN_POLL_SECONDS}, got {self.poll_seconds}.",
        )
