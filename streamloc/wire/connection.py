"""The sender's network thread: handshake, credit-based flow control, replay after a reconnect, and end of run."""

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import zmq

from streamloc.wire.clock import AnalyzerClock
from streamloc.wire.identity import build_routing_id
from streamloc.wire.key import Key
from streamloc.wire.laser import LaserGuard
from streamloc.wire.messages import (
    ANALYZER_MESSAGE_TYPES,
    HEARTBEAT_S,
    STORAGE_ERROR_PREFIX,
    Ack,
    End,
    Ended,
    Error,
    Feedback,
    Frames,
    Hello,
    LaserReport,
    ProtocolError,
    Welcome,
    decode_message,
)
from streamloc.wire.send_buffer import FrameBlock, SendBuffer

TICK_MS = 4  # poll interval. The thread is never woken explicitly, so `Client.send` makes no system call
# Each message costs the analyzer over 1 ms, so the delay before the next one grows with the number of frames sent.
BATCH_DELAY_S_PER_FRAME, MAX_BATCH_DELAY_S = 0.0005, 0.016
RECEIVE_TIMEOUT_S = 6 * HEARTBEAT_S  # reconnect after this long without a message
STORAGE_RETRY_INTERVAL_S = 1.0  # between attempts to resume a run that the analyzer cannot write
FRAGMENT_BYTES = 2 << 20  # larger messages make the analyzer allocate new memory, which causes page faults
MIN_BANDWIDTH_BYTES_PER_S = 2e6  # extends the first timeout, so that a hello with pixel maps fits a slow network
HANDSHAKE_FAILURE_EVENTS = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)

Socket = zmq.Socket[bytes]
Transport = Literal["shared-memory", "socket"]

log = logging.getLogger(__name__)


class Connection:
    """Sends the frames in `send_buffer`, and reconnects as needed.

    Its thread exits on `stop`, or with `ended` or `error` set. `start` may then be called again.
    """

    def __init__(
        self, address: str, key: Key | None, hello: Hello, send_buffer: SendBuffer, guard: LaserGuard | None
    ) -> None:
        self.hello = hello
        self.send_buffer = send_buffer
        self.guard = guard
        self.offered: int | None = None  # set once the last frame is in the send buffer
        self.stored = 0
        self.connected = False
        self.transport: Transport | None = None  # from the latest welcome
        self.ended: Ended | None = None
        self.error: str | None = None
        self.storage_error: str | None = None  # set from a failed write until the analyzer stores frames again
        self.loss_error: str | None = None  # set if the analyzer has lost frames that it had acknowledged
        self.handshake_advice: str | None = None  # advice for the user, set while handshakes are failing
        self._address, self._key = address, key
        self._secret = secrets.token_hex(16)
        self._stop_event = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def is_running(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self) -> None:
        self.error = None
        self._stop_event.clear()
        self._thread = threading.Thread(target=self._maintain_connection, name="streamloc-connection", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop_event.set()
        if self._thread:
            self._thread.join()

    def _maintain_connection(self) -> None:
        try:
            with zmq.Context[zmq.Socket[bytes]]() as context:
                while not self._stop_event.is_set():
                    # Use a new socket for each hello, which discards the messages queued for the lost connection.
                    with self._open_sockets(context) as sockets, suppress(zmq.Again):
                        self._exchange_messages(*sockets)
                    self.connected = False
                    if self.storage_error:
                        self._stop_event.wait(STORAGE_RETRY_INTERVAL_S)
        except (ProtocolError, zmq.ZMQError) as error:
            self.connected = False
            self.error = f"the analyzer at {self._address} cannot process this run: {error}"
            log.error("%s", self.error)
        finally:
            if self.guard:
                self.guard.request_stop("error" if self.error else "end", self.error or "")

    @contextmanager
    def _open_sockets(self, context: zmq.Context[Socket]) -> Iterator[tuple[Socket, Socket]]:
        """Yield a connected DEALER socket, and a monitor socket that receives its handshake failures."""
        monitor_address = (
            f"inproc://{secrets.token_hex(8)}"  # pyzmq's default endpoint may still be bound for the previous socket
        )
        with (
            context.socket(zmq.DEALER) as socket,
            socket.get_monitor_socket(HANDSHAKE_FAILURE_EVENTS, monitor_address) as monitor,
        ):
            try:
                socket.linger = 0
                socket.routing_id = build_routing_id(self._secret)
                socket.sndhwm = 0  # the high-water mark counts messages; credit already limits the bytes
                socket.sndtimeo = 0  # so `zmq.Again` means that libzmq has abandoned the connection
                if self._key:
                    self._key.enable_curve(socket)
                socket.connect(self._address)
                yield socket, monitor
            finally:
                socket.disable_monitor()  # libzmq blocks on a monitor event that is never received

    def _record_handshake_failure(self) -> None:
        """Set `handshake_advice` and log it once. Frames stay buffered, since the key may be authorized later."""
        if not self.handshake_advice:
            cause = "may not know this key, or may not use keys" if self._key else "may require a key"
            self.handshake_advice = (
                f"it hangs up during the handshake, so it {cause}. "
                "Run `streamloc keys NAME` on its computer, and pass the file as --key"
            )
            log.warning("cannot reach the analyzer at %s: %s", self._address, self.handshake_advice)

    def _record_storage_error(self, message: str) -> None:
        is_new, self.storage_error = not self.storage_error, f"the analyzer at {self._address} {message}"
        if is_new:
            log.error("%s. Frames are buffered until it can", self.storage_error)

    def _check_resume_frame(self, resume: int) -> None:
        """Set `loss_error` if the analyzer requests frames that it had acknowledged, and the buffer has freed."""
        block = self.send_buffer.get_block_from(resume)
        if resume < (stop := min(self.stored, block.first_frame) if block else self.stored):
            self.loss_error = (
                f"the analyzer at {self._address} no longer has frames {resume} to {stop - 1}, which it had stored: "
                "its runs directory was removed, renamed or damaged. They count as dropped"
            )
            log.error("%s", self.loss_error)
        self.stored = min(self.stored, resume)

    def _handle_ack(self, ack: Ack, writer: MessageWriter) -> None:
        writer.credit = ack.credit
        writer.clock.add_sample(ack.time_s)
        self.send_buffer.release(ack.stored)
        if self.storage_error and ack.stored > self.stored:
            self.storage_error = None
            log.warning("the analyzer at %s is storing frames again", self._address)
        self.stored = ack.stored

    def _exchange_messages(self, socket: Socket, monitor: Socket) -> None:
        """Send `hello`, then exchange messages. Return when the run has ended or a reconnect is needed."""
        writer: MessageWriter | None = None
        socket.send_multipart(hello_parts := self.hello.encode_parts(), copy=False)
        last_receive_time = time.monotonic() + sum(map(len, hello_parts)) / MIN_BANDWIDTH_BYTES_PER_S
        while not self._stop_event.is_set():
            if socket.poll(TICK_MS):
                last_receive_time = time.monotonic()
                match decode_message(socket.recv_multipart()[0], ANALYZER_MESSAGE_TYPES):
                    case Welcome() as welcome:
                        self._check_resume_frame(welcome.resume)
                        writer = MessageWriter(socket, welcome)
                        self.transport = "shared-memory" if welcome.shared else "socket"
                        self.connected, self.handshake_advice = True, None
                        if self.guard and not self.guard.reports:
                            writer.send_report(self.guard.latest_report)
                    case Feedback() as command if self.guard:
                        self.guard.submit_command(command)
                    case Ack() as ack if writer:
                        self._handle_ack(ack, writer)
                    case Ended() as ended if ended.offered != self.offered:
                        raise ProtocolError("sequence", f"another sender ended it at frame {ended.offered}")
                    case Ended() as ended:
                        self.ended, self.storage_error = ended, None
                        self._stop_event.set()
                        return
                    case Error(code="no-run"):
                        return
                    case Error(code="dropped") as error:
                        log.warning("%s", error.message)
                    case Error() as error if error.message.startswith(STORAGE_ERROR_PREFIX):
                        self._record_storage_error(error.message)
                        return
                    case Error() as error:
                        raise ProtocolError(error.code, error.message)
            elif time.monotonic() - last_receive_time > RECEIVE_TIMEOUT_S:
                if self.connected:
                    log.warning("lost the analyzer at %s: buffering frames until it reconnects", self._address)
                elif monitor.poll(0):
                    self._record_handshake_failure()
                return
            if writer:
                offered = self.offered  # read before the reports, so that `end` is sent after the last report
                while self.guard and self.guard.reports:
                    writer.send_report(self.guard.reports.popleft())
                writer.flush(self.send_buffer, offered)
            self.send_buffer.preallocate_slot()


class MessageWriter:
    """Sends frames and laser reports, and tracks the bytes and frames sent since one `welcome`."""

    def __init__(self, socket: Socket, welcome: Welcome) -> None:
        self.credit = welcome.credit
        self.clock = AnalyzerClock()
        self.clock.add_sample(welcome.time_s)
        self._socket = socket
        self._next_frame = welcome.resume
        self._fragment_bytes = min(FRAGMENT_BYTES, welcome.max_bytes)
        self._uses_shared_memory = welcome.shared
        self._sent_bytes, self._next_flush_s = 0, 0.0
        self._end_sent = False

    def send_report(self, report: LaserReport) -> None:
        self._socket.send(report.model_copy(update={"time_s": self.clock.to_analyzer_time(report.time_s)}).encode())

    def flush(self, send_buffer: SendBuffer, offered: int | None) -> None:
        """Send the frames that fit the credit. Send `end` once `offered` is known and no frame is left."""
        if (now := time.monotonic()) < self._next_flush_s:
            return
        first_frame = self._next_frame
        while block := send_buffer.get_block_from(self._next_frame):
            if self._sent_bytes + block.pixels.nbytes > self.credit:
                return
            self._send_block(block)
            self._next_frame, self._sent_bytes = block.stop_frame, self._sent_bytes + block.pixels.nbytes
            self._next_flush_s = now + min(
                BATCH_DELAY_S_PER_FRAME * (block.stop_frame - first_frame), MAX_BATCH_DELAY_S
            )
        if offered is not None and not self._end_sent:
            self._socket.send(End(offered=offered).encode())
            self._end_sent = True

    def _send_block(self, block: FrameBlock) -> None:
        data = block.pixels.data.cast("B")
        times = list(map(self.clock.to_analyzer_time, block.timestamps))
        if self._uses_shared_memory:
            return self._socket.send(
                Frames(first=block.first_frame, count=len(times), times=times, at=block.byte_offset).encode()
            )
        fragment_bytes = self._fragment_bytes if len(times) == 1 else len(data)
        for offset in range(0, len(data), fragment_bytes):
            stop = offset + fragment_bytes
            header = Frames(
                first=block.first_frame, count=len(times), times=times, offset=offset, more=stop < len(data)
            )
            # Zero-copy is safe: the send buffer retains these bytes until the analyzer has stored them.
            self._socket.send_multipart([header.encode(), data[offset:stop]], copy=False)
