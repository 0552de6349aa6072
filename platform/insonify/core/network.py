"""Checks on the addresses of servers: those to bind, and those to connect to."""

import errno
import ipaddress
import random
import socket
import urllib.request
from functools import cache
from urllib.parse import urlsplit

from insonify_sims.problem import InputError, InsonifyError, require_integer

DEFAULT_RAY_PORT = 6379
CONNECT_TIMEOUT_SECONDS = 10
FREE_PORTS = range(20_000, 32_768)
"""Between Ray's worker ports and Linux's ephemeral ports. A starting cluster takes many of those,
and could take the selected port before its server binds it."""
PORT_ATTEMPTS = 64
_SCHEME_PORTS = {"http": 80, "https": 443}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def find_free_port(host: str, port: int) -> int:
    """Return `port` if it can be bound on `host`, or any free port if it is 0."""
    require_integer("port", port, 0, 65535)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for candidate in [port] if port else random.SystemRandom().sample(FREE_PORTS, PORT_ATTEMPTS):
        try:
            socket.create_server((host, candidate), family=family).close()
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise InputError(f"The host {host} is not an address of this machine.") from error
        else:
            return candidate
    raise InputError(f"Port {candidate} is not free: choose another with --port.")


@cache
def require_listening(address: str, source: str) -> None:
    """Check once per process that `address` accepts connections; `source` says who named it.

    Ray and MLflow would retry a mistyped address for minutes.
    """
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.scheme in urllib.request.getproxies():
        return
    try:
        port = parts.port or _SCHEME_PORTS.get(parts.scheme, DEFAULT_RAY_PORT)
        socket.create_connection((parts.hostname, port), timeout=CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        # Keep credentials out of the message.
        endpoint = parts.netloc.rpartition("@")[2]
        raise InsonifyError(
            f"Nothing answers at {endpoint}, which {source} names: {reason}."
        ) from error
