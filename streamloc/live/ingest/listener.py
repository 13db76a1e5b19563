"""The ingest thread: it owns the listening socket, routes each message to its session and sends the replies.

It serves every microscope, so it never blocks on disk or analysis: a laser command expires after 1.5 s.
"""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import zmq

from streamloc.live.ingest.authentication import Authenticator, split_user_id
from streamloc.live.ingest.session import Peer, Session
from streamloc.live.runs.collector import CloseReason, describe_failure
from streamloc.live.runs.registry import RunRegistry, check_same_run
from streamloc.wire.messages import (
    MAX_PIXEL_BYTES,
    SENDER_MESSAGE_TYPES,
    End,
    Ended,
    Error,
    Frames,
    Hello,
    LaserReport,
    Message,
    ProtocolError,
    decode_message,
)

TICK_S = 0.02  # interval between polls of the sessions for acks and laser commands
MAX_OPEN_RUNS = 16  # per microscope
MAX_PARTS = 2
DEFERRED_HELLO_TIMEOUT_S = 1.5  # long enough for an ack to find that the run's previous connection has closed
MAX_PART_BYTES = 8 * MAX_PIXEL_BYTES  # above this libzmq disconnects without reading, so no error can be sent
DRAIN_TIMEOUT_S = 0.5  # at shutdown, for reading the messages that have already arrived
REVOKED_MESSAGE = "the sender's key was revoked: create a new one with `streamloc keys NAME`"


def create_socket(context: zmq.Context[zmq.Socket[bytes]]) -> zmq.Socket[bytes]:
    socket = context.socket(zmq.ROUTER)
    socket.linger = 200  # ms, to deliver the final messages
    socket.maxmsgsize = MAX_PART_BYTES
    socket.rcvhwm = 32  # queued messages per sender; the sender buffers the rest
    socket.router_mandatory = True  # sending to a disconnected peer raises EHOSTUNREACH
    return socket


@dataclass
class PendingRun:
    """A run whose directory is being created or read, and the latest peer to request it."""

    future: Future[Session | Ended]
    peer: Peer
    hello: Hello

    def is_requested_by(self, peer: Peer, hello: Hello) -> bool:
        return (peer.microscope, peer.sender_digest, hello) == (
            self.peer.microscope,
            self.peer.sender_digest,
            self.hello,
        )


@dataclass(frozen=True)
class DeferredHello:
    """A `hello` without a secret, for a run that another connection holds. It may be a reconnect or a second sender."""

    hello: Hello
    maps: list[memoryview]
    deadline_s: float


class IngestListener(threading.Thread):
    """`authenticator` is that of `require_authentication`, or None if the socket needs no key."""

    def __init__(self, socket: zmq.Socket[bytes], registry: RunRegistry, authenticator: Authenticator | None) -> None:
        super().__init__(name="streamloc-ingest", daemon=True)
        self.last_tick_s = time.monotonic()
        self._socket, self._registry, self._authenticator = socket, registry, authenticator
        self._sessions: dict[str, Session] = {}
        self._pending_runs: dict[str, PendingRun] = {}
        self._deferred_hellos: dict[Peer, DeferredHello] = {}
        self._open_executor = ThreadPoolExecutor(4 * MAX_OPEN_RUNS, "streamloc-opener")
        self._stopping = threading.Event()

    def stop(self) -> None:
        """Block until every received frame is analyzed and stored, and every run is finished."""
        self._stopping.set()
        self.join()

    def run(self) -> None:
        while not self._stopping.is_set():
            self._receive_message(1 if self._pending_runs else int(1000 * TICK_S))
            if self._pending_runs:
                self._complete_pending_runs()
            if time.monotonic() >= self.last_tick_s + TICK_S:
                self._poll_sessions()
                self._retry_deferred_hellos()
        drain_deadline_s = time.monotonic() + DRAIN_TIMEOUT_S
        while time.monotonic() < drain_deadline_s and self._receive_message(0):
            pass
        self._finish_runs()  # turns the lasers off now, before the queued frames are analyzed
        wait([pending.future for pending in self._pending_runs.values()])
        self._complete_pending_runs()
        while self._sessions:
            self._finish_runs()
            time.sleep(TICK_S)
        self._open_executor.shutdown()

    def _finish_runs(self) -> None:
        for session in self._sessions.values():
            session.close(CloseReason("finished", stopped=True))
        self._poll_sessions()

    def _receive_message(self, timeout_ms: int) -> bool:
        """Handle one message. Return False if none arrived within `timeout_ms`."""
        socket = self._socket
        if not socket.poll(timeout_ms):
            return False
        routing_id, parts = socket.recv(), [socket.recv(copy=False)]
        while parts[-1].more:
            parts[MAX_PARTS:] = [socket.recv(copy=False)]  # one excess part suffices to reject the message
        user_id = str(parts[0].get("User-Id")) if self._authenticator else None
        peer = Peer(routing_id, user_id and split_user_id(user_id)[0], user_id)
        if self._is_revoked(peer):
            self._refuse_revoked_peer(peer)
            return True
        try:
            self._dispatch_message(peer, [part.buffer for part in parts])
        except Exception as error:  # an error of one sender must not affect the others
            self._send_error(peer, error)
        return True

    def _is_revoked(self, peer: Peer | None) -> bool:
        return bool(peer and self._authenticator and peer.user_id in self._authenticator.revoked_user_ids)

    def _refuse_revoked_peer(self, peer: Peer) -> None:
        """A ROUTER socket cannot close one connection. A peer with a run gets its laser command and final ack first."""
        if not any(session.peer == peer for session in self._sessions.values()):
            self._send_error(peer, ProtocolError("refused", REVOKED_MESSAGE))

    def _dispatch_message(self, peer: Peer, parts: list[memoryview]) -> None:
        match decode_message(parts[0], SENDER_MESSAGE_TYPES), parts[1:]:
            case Hello() as hello, maps:
                self._handle_hello(peer, hello, maps)
            case Frames(at=None) as header, [pixels]:
                self._get_session(peer).receive_frames(header, pixels)
            case Frames(at=int()) as header, []:
                self._get_session(peer).receive_frames(header, None)
            case LaserReport() as report, []:
                self._get_session(peer).run.feedback.handle_laser_report(report)
            case End() as end, []:
                self._get_session(peer).handle_end(end.offered)
            case _:
                raise ProtocolError("malformed", "frames have two parts, header and pixels; other messages have one")

    def _send_error(self, peer: Peer, error: BaseException, run_name: str | None = None) -> None:
        if isinstance(error, ProtocolError):
            reply = Error(code=error.code, message=str(error))
        else:
            reply = Error(code="refused", message=str(describe_failure(error).error))
        if reply.code != "no-run":  # not a refusal: every sender gets it after a restart
            source = (peer.microscope or "a sender") + (f", run “{run_name}”" if run_name else "")
            message = f"refused frames from {source}: {reply.message}"
            self._registry.refusals.record_sender(reply.code, message, peer.microscope, run_name)
        self._send_message(peer, reply)

    def _handle_hello(self, peer: Peer, hello: Hello, maps: list[memoryview]) -> None:
        hello.check_parts(len(maps))
        self._deferred_hellos.pop(peer, None)
        session, pending = self._sessions.get(hello.run), self._pending_runs.get(hello.run)
        if pending and not pending.is_requested_by(peer, hello):
            raise ProtocolError("refused", f"run {hello.run} is being opened by another sender: choose a new run id")
        if session:
            check_same_run(hello, peer.microscope, peer.sender_digest, session.run.info)
        has_matching_secret = session.run.info.sender_digest if session else peer.sender_digest
        if not has_matching_secret and self._is_held_by_another_peer(hello.run, peer):
            self._deferred_hellos[peer] = DeferredHello(hello, maps, time.monotonic() + DEFERRED_HELLO_TIMEOUT_S)
            return
        if pending:
            pending.peer = peer
            return
        if session and not session.closed and session.close_reason in (None, CloseReason("finished")):
            return self._attach_peer(session, peer, hello)
        open_microscopes = [each.run.info.microscope for each in self._sessions.values() if each is not session]
        open_microscopes += [each.peer.microscope for each in self._pending_runs.values()]
        if open_microscopes.count(peer.microscope) >= MAX_OPEN_RUNS:
            raise ProtocolError("refused", f"{MAX_OPEN_RUNS} runs are open, which is the limit: end one first")

        def open_run() -> Session | Ended:
            if session:
                session.wait_closed()
            return self._registry.open_session(hello.decode_maps(maps), peer.microscope, peer.sender_digest)

        self._sessions.pop(hello.run, None)
        self._pending_runs[hello.run] = PendingRun(self._open_executor.submit(open_run), peer, hello)

    def _is_held_by_another_peer(self, run_id: str, peer: Peer) -> bool:
        if pending := self._pending_runs.get(run_id):
            return pending.peer != peer
        session = self._sessions.get(run_id)
        return session is not None and session.is_connected and session.peer != peer

    def _retry_deferred_hellos(self) -> None:
        for peer, deferred in list(self._deferred_hellos.items()):
            try:
                if not self._is_held_by_another_peer(deferred.hello.run, peer):
                    self._handle_hello(peer, deferred.hello, deferred.maps)
                elif time.monotonic() > deferred.deadline_s:
                    del self._deferred_hellos[peer]
                    # Not `refused`: the run's own sender must retry while its lost connection appears to be open.
                    raise ProtocolError(
                        "no-run", f"run {deferred.hello.run} is open on another connection: choose a new run id"
                    )
            except Exception as error:
                self._send_error(peer, error)

    def _complete_pending_runs(self) -> None:
        for pending in [each for each in self._pending_runs.values() if each.future.done()]:
            del self._pending_runs[pending.hello.run]
            if error := pending.future.exception():
                self._send_error(pending.peer, error, pending.hello.name)
            elif isinstance(result := pending.future.result(), Ended):
                self._send_message(pending.peer, result)
            else:
                self._sessions[pending.hello.run] = result
                self._attach_peer(result, pending.peer, pending.hello)

    def _attach_peer(self, session: Session, peer: Peer, hello: Hello) -> None:
        self._send_message(peer, session.attach_peer(peer, hello))
        for other in self._sessions.values():
            if other.peer == peer and other is not session:
                other.peer = None  # a connection carries one run at a time

    def _get_session(self, peer: Peer) -> Session:
        for session in self._sessions.values():
            if session.peer == peer:
                return session
        raise ProtocolError(
            "no-run",
            "this connection has no open run: send `hello`. A connection is lost when the analyzer restarts, "
            f"and when a message is far over the limit of {MAX_PIXEL_BYTES:,} bytes",
        )

    def _poll_sessions(self) -> None:
        for session in list(self._sessions.values()):
            if self._is_revoked(session.peer):
                session.close(CloseReason("interrupted", REVOKED_MESSAGE))
            closed = session.closed  # read before the ack, so that the last ack covers every stored frame
            if command := session.run.feedback.poll_command():
                self._send_message(session.peer, command)
            # A sender without a secret may treat any error as fatal, as the documented minimal sender does.
            if (notice := session.poll_preview_notice()) and session.peer and session.peer.sender_digest:
                self._send_message(session.peer, notice)
            if ack := session.poll_ack():
                session.record_send_result(self._send_message(session.peer, ack))
            if closed:
                del self._sessions[session.run.id]
                self._send_message(session.peer, session.build_final_message())
        self.last_tick_s = time.monotonic()

    def _send_message(self, peer: Peer | None, message: Message) -> bool:
        """Send without blocking, and return whether `peer` is connected. A full send queue drops the message."""
        if peer is None:
            return False
        try:
            self._socket.send_multipart([peer.routing_id, message.encode()], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH
        return True
