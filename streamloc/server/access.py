"""Access control: tokens, the permissions that they grant, and cross-origin checks.

Listening on loopback blocks other computers, but not other accounts, or other web pages open in the user's browser.
"""

import hmac
import secrets
from base64 import urlsafe_b64encode
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends
from starlette.datastructures import Headers
from starlette.requests import HTTPConnection

from streamloc.live.ingest.keyring import Keyring

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Grant:
    """The permissions of a token."""

    microscope: str | None = None  # None: all microscopes
    can_write: bool = False


async def _get_grant(connection: HTTPConnection) -> Grant:
    grant: Grant = connection.scope["grant"]  # set by `AccessMiddleware`
    return grant


RequestGrant = Annotated[Grant, Depends(_get_grant)]


@dataclass(frozen=True)
class AccessPolicy:
    """Creates and verifies tokens of the form `READ.CHANGE`. `READ` alone is the view-only token.

    Tokens derive from the seed in `keyring`, so they survive a restart, and only its owner's account can compute them.
    `is_local` also refuses a Host header that does not name this computer.
    """

    keyring: Keyring
    is_local: bool = False

    def create_token(self, grant: Grant) -> str:
        public_key = self.keyring.read_public_keys()[grant.microscope] if grant.microscope else ""
        return self._derive_token(grant, public_key)

    def resolve_grant(self, token: str) -> Grant | None:
        """Return the grant of `token`, or None if it is invalid or revoked."""
        microscope = token.partition("~")[0] if "~" in token else None
        if (public_key := self.keyring.read_public_keys().get(microscope) if microscope else "") is not None:
            grant = Grant(microscope, can_write="." in token)
            if secrets.compare_digest(token.encode(), self._derive_token(grant, public_key).encode()):
                return grant
        return None

    def find_origin_error(self, scheme: str, headers: Headers) -> str | None:
        """Return an error message if the Host or Origin header indicates a cross-site request, otherwise None."""
        host = headers.get("host", "")
        hostname, _, port = host.partition(":")
        # The Host check refuses DNS rebinding. Any port is accepted, so that an SSH tunnel works.
        if self.is_local and (hostname.lower() not in (LOOPBACK, "localhost") or (port and not port.isdecimal())):
            return f"unknown host name: open the dashboard at {LOOPBACK} or localhost"
        # Browsers always send Origin with a websocket, a POST or a script's cross-origin request. Programs omit it.
        expected_origin = f"{scheme.replace('ws', 'http')}://{host}"
        if headers.get("origin", expected_origin) != expected_origin:
            return "requests from other web pages are refused: use the dashboard's own page"
        return None

    def _derive_token(self, grant: Grant, public_key: str) -> str:
        """Derive the token from the microscope's `public_key`, so that revoking the key also revokes the token."""
        seed = self.keyring.seed.encode()
        permissions = ("read", "change")[: 1 + grant.can_write]
        digests = (hmac.digest(seed, f"{name} {public_key}".encode(), "sha256")[:18] for name in permissions)
        token = ".".join(urlsafe_b64encode(digest).decode() for digest in digests)
        return f"{grant.microscope}~{token}" if grant.microscope else token
