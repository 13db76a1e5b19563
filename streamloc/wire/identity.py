"""The secret by which an analyzer recognizes a run's sender on a new connection.

It is part of the ZeroMQ routing id, because version 1 of the protocol rejects unknown keys in a header.
"""

import hashlib
import secrets

ROUTING_ID_PREFIX = b"streamloc:"


def build_routing_id(secret: str) -> bytes:
    """Return a new routing id with `secret`. A ROUTER socket ignores a connection whose routing id is in use."""
    return ROUTING_ID_PREFIX + f"{secret}:{secrets.token_hex(8)}".encode()


def compute_sender_digest(routing_id: bytes) -> str | None:
    """Return the SHA-256 of the secret in `routing_id`, or None if it has none."""
    return hashlib.sha256(routing_id.split(b":")[1]).hexdigest() if routing_id.startswith(ROUTING_ID_PREFIX) else None
