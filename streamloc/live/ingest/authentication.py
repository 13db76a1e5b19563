"""Authenticate senders against a keyring, with CURVE and the ZeroMQ Authentication Protocol (ZAP, RFC 27).

pyzmq's own authenticator needs `zmq.asyncio`, which fails on Windows' default event loop.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import zmq
from zmq.utils import z85

from streamloc.live.ingest.keyring import Keyring
from streamloc.live.monitoring.refusal_counter import RefusalCounter

HANDSHAKE_TIMEOUT_MS = 5_000
RETRANSMIT_TIMEOUT_MS = 30_000  # drops the connection to an unreachable sender; TCP's default is about 15 minutes
# Which event is raised depends on which side disconnects first.
HANDSHAKE_FAILURE_EVENTS = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
NO_KEY_MESSAGE = (
    "refused a sender with no key, or another analyzer's: create one with `streamloc keys NAME`, and pass it as --key"
)


class Authenticator:
    """Answers ZAP requests, and tracks which of the accepted keys were revoked since.

    A user id is `NAME PUBLIC_KEY`, so that a new key for the same microscope does not restore an old connection.
    """

    def __init__(self, keyring: Keyring, refusals: RefusalCounter) -> None:
        self.revoked_user_ids: frozenset[str] = frozenset()  # any thread may read it
        self._keyring, self._refusals = keyring, refusals
        self._accepted_user_ids: set[str] = set()

    def build_zap_reply(self, request: list[bytes]) -> list[bytes]:
        version, request_id, _domain, address, _identity, _mechanism, key = request
        names = {public: name for name, public in self._keyring.read_public_keys().items()}
        if name := names.get(public_key := z85.encode(key).decode()):
            self._accepted_user_ids.add(user_id := f"{name} {public_key}")
            self.revoked_user_ids -= {user_id}
            return [version, request_id, b"200", b"", user_id.encode(), b""]
        self._refusals.record_sender(
            "unknown-key",
            f"refused a sender at {address.decode()}, whose key is revoked or not in {self._keyring.directory}: "
            "create a new one with `streamloc keys NAME`",
        )
        return [version, request_id, b"400", b"", b"", b""]

    def update_revocations(self) -> None:
        self.revoked_user_ids = frozenset(
            user_id for user_id in self._accepted_user_ids if self._keyring.is_revoked(*split_user_id(user_id))
        )


def split_user_id(user_id: str) -> tuple[str, str]:
    """Return the microscope's name and its public key."""
    name, _, public_key = user_id.rpartition(" ")
    return name, public_key


@contextmanager
def require_authentication(
    socket: zmq.Socket[bytes], keyring: Keyring, refusals: RefusalCounter
) -> Iterator[Authenticator]:
    """Run a ZAP handler for `socket`, which sets the `User-Id` of each message.

    Enter before `socket` binds, and stop reading it before exiting: without a ZAP handler, libzmq accepts any key.
    """
    socket.curve_secretkey = keyring.key_pair.secret.encode()
    socket.curve_server = True
    socket.zap_domain = b"streamloc"
    socket.handshake_ivl, socket.tcp_maxrt = HANDSHAKE_TIMEOUT_MS, RETRANSMIT_TIMEOUT_MS
    authenticator, stopping = Authenticator(keyring, refusals), threading.Event()

    def serve_requests(requests: zmq.Socket[bytes], failures: zmq.Socket[bytes]) -> None:
        while not stopping.is_set():
            ready, _, _ = zmq.select([requests, failures], [], [], 0.1)
            if failures in ready:
                failures.recv_multipart()
                refusals.record_sender("no-key", NO_KEY_MESSAGE)
            if requests in ready:
                requests.send_multipart(authenticator.build_zap_reply(requests.recv_multipart()))
            authenticator.update_revocations()

    with socket.context.socket(zmq.REP) as requests, socket.get_monitor_socket(HANDSHAKE_FAILURE_EVENTS) as failures:
        requests.linger = 0
        requests.bind("inproc://zeromq.zap.01")
        thread = threading.Thread(
            target=serve_requests, args=(requests, failures), name="streamloc-authenticator", daemon=True
        )
        thread.start()
        try:
            yield authenticator
        finally:
            socket.disable_monitor()  # before the thread stops, since libzmq blocks on an unread monitor event
            stopping.set()
            thread.join()
