"""Access control, as a FastAPI dependency."""

import hmac
import re
from typing import Annotated

from fastapi import Request, Security
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from insonify.core.network import is_loopback
from insonify.inference.http_protocol import TOKEN_VARIABLE
from insonify.serving.errors import ForbiddenHostError, UnauthorizedError
from insonify.serving.tokens import compute_token_digest

# Without auto_error, since a service on loopback may have no token.
bearer_scheme = HTTPBearer(scheme_name="token", auto_error=False)


async def require_access(
    request: Request,
    credentials: Annotated[HTTPAuthorizationCredentials | None, Security(bearer_scheme)],
) -> None:
    """Require the bearer token, or a loopback Host header if the service has no token."""
    expected_digest: bytes | None = request.app.state.token_digest
    if expected_digest is None:
        _require_loopback_host(request.headers.get("host", ""))
        return
    token = credentials.credentials if credentials else ""
    if not hmac.compare_digest(compute_token_digest(token), expected_digest):
        raise UnauthorizedError(
            f"The token is {'wrong' if token else 'missing'}: set {TOKEN_VARIABLE}, or send the "
            "header 'Authorization: Bearer TOKEN'."
        )


def _require_loopback_host(host_header: str) -> None:
    """Block DNS rebinding, in which a web site resolves its own name to 127.0.0.1."""
    host = re.sub(r":\d+$", "", host_header).strip("[]").lower()
    if not is_loopback(host):
        raise ForbiddenHostError(
            f"Without {TOKEN_VARIABLE}, the Host header must be localhost or a loopback address."
        )
