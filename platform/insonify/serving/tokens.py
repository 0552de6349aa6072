"""Validation and hashing of the service's access token."""

import hashlib

from insonify.core.network import is_loopback
from insonify.inference.http_protocol import TOKEN_VARIABLE, resolve_token
from insonify_sims.problem import require

MIN_TOKEN_LENGTH = 16


def compute_token_digest(token: str) -> bytes:
    """Return the token's SHA-256. Replicas get only this, so Ray never stores or logs the token."""
    return hashlib.sha256(token.encode()).digest()


def resolve_token_digest(token: str | None, host: str) -> bytes | None:
    """Return the digest of `token` or of the environment's token; None if `host` needs neither."""
    token = resolve_token(token)
    if not token:
        require(
            is_loopback(host),
            f"host {host!r} is reachable from other machines, so it needs a token: set "
            f"{TOKEN_VARIABLE} to a secret of at least {MIN_TOKEN_LENGTH} characters.",
        )
        return None
    require(
        len(token) >= MIN_TOKEN_LENGTH and token.isascii() and token.isprintable(),
        f"token (or {TOKEN_VARIABLE}) must be one line of at least {MIN_TOKEN_LENGTH} printable "
        "ASCII characters.",
    )
    return compute_token_digest(token)
