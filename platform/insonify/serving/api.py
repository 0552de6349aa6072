"""Public functions that start and stop the HTTP service on Ray Serve."""

from __future__ import annotations  # inspect.signature must not evaluate the lazy imports

import signal
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from insonify.core.config import Settings, validate_settings
from insonify.core.network import find_free_port
from insonify.core.paths import PathLike
from insonify.serving.settings import ServiceSettings
from insonify.serving.tokens import resolve_token_digest

if TYPE_CHECKING:
    from ray.serve import Application

    from insonify.inference.encoders import EncoderLike

LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Service:
    """A running service. It stops on `stop()`, on leaving its `with` block, or at process exit."""

    url: str
    """The base URL, such as `http://127.0.0.1:8000`."""
    models: list[str]
    """The name of each served model, as it appears in `/v1/models/NAME`."""

    def wait(self) -> None:
        """Block the main thread until Ctrl-C or SIGTERM. The service is still running afterward."""
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            threading.Event().wait()

    def stop(self) -> None:
        """Stop accepting connections, wait up to 120 s for requests in progress, and shut down."""
        from insonify.serving.deployment import stop_service

        stop_service()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def serve(
    models: PathLike | Sequence[PathLike],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    encoder: EncoderLike | None = None,
    settings: Settings = None,
) -> Service:
    """Start an HTTP service with a web page, and return once it accepts requests.

    Args:
        models: One model reference or several. Each is `name`, `name@alias`, `name/3` or a model
            directory. A bare name follows the newest version, and an alias follows its target.
        host: The address to listen on. Any address other than loopback requires a token.
        port: The TCP port. 0 selects a free one.
        token: The bearer token that requests must send, of at least 16 printable ASCII characters.
            Defaults to the environment variable `INSONIFY_TOKEN`.
        encoder: The encoder that any of the models was trained with, as in `load`.
        settings: Overrides for the fields of `ServiceSettings`, such as `max_replicas`.

    Returns:
        The running service, which is also a context manager.

    Raises:
        InputError: A model reference, a setting or the token is invalid, the port is in use, or
            Ray Serve is already running on the cluster.
        InsonifyError: A model could not be loaded, or the replicas did not start.
    """
    service_settings = validate_settings(ServiceSettings, settings)
    token_digest = resolve_token_digest(token, host)
    # Ray would bind a port that is in use, and share it with the other listener.
    port = find_free_port(host, port)
    from insonify.serving.deployment import start_service
    from insonify.serving.model_cache import resolve_model_sources

    sources = resolve_model_sources(models, encoder)
    start_service(sources, service_settings, host, port, token_digest)
    return Service(url=_format_url(host, port), models=[source.name for source in sources])


def application(arguments: Mapping[str, Any]) -> Application:
    """Build the service for a Ray Serve config file, such as that of a KubeRay RayService.

    The token is required, and is read from the environment variable `INSONIFY_TOKEN`.

    Args:
        arguments: The application's `args`: `models` (one reference or a list), `gpu` (whether
            each replica takes a GPU; false by default), `encoder` (`FILE.py:NAME`),
            and any field of `ServiceSettings`.

    Returns:
        The bound Ray Serve application.

    Raises:
        InputError: A model reference, a setting or the token is missing or invalid.
    """
    from insonify.serving.deployment import build_application
    from insonify.serving.model_cache import resolve_model_sources

    overrides = dict(arguments)
    models = overrides.pop("models", [])
    encoder = overrides.pop("encoder", None)
    use_gpu = bool(overrides.pop("gpu", False))
    settings = validate_settings(ServiceSettings, overrides)
    return build_application(
        resolve_model_sources(models, encoder),
        settings,
        resolve_token_digest(None, host="0.0.0.0"),
        use_gpu=use_gpu,
        max_replicas=settings.max_replicas or settings.min_replicas,
    )


def _format_url(host: str, port: int) -> str:
    address = LOOPBACK_BY_WILDCARD.get(host, host)
    is_ipv6 = ":" in address
    return f"http://[{address}]:{port}" if is_ipv6 else f"http://{address}:{port}"
