"""Parsing of analyzer addresses."""

import re
from ipaddress import ip_address

from streamloc.core.errors import InputError

DEFAULT_ADDRESS = "tcp://127.0.0.1:5555"


def split_address(address: str) -> tuple[str, int]:
    """Return the host and port of `tcp://HOST:PORT`. The port `*` (any free port) is returned as 0."""
    match = re.fullmatch(r"tcp://([A-Za-z0-9*][A-Za-z0-9._-]*):([0-9]{1,5}|\*)", address)
    if not match or (port := int(match[2].replace("*", "0"))) > 65535:
        raise InputError(f"{address!r} is not a valid address: write tcp://HOST:PORT, as in {DEFAULT_ADDRESS}")
    return "127.0.0.1" if match[1] == "localhost" else match[1], port


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback IP address or `localhost`. Other names are not resolved, and give False."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
