"""The analyzer's protocol state for one open run. After construction, only the ingest thread uses it."""

import logging
import time
from concurrent.futures import Executor
from pathlib import Path
from typing import NamedTuple

from streamloc.execution.pipeline import Pipeline
from streamloc.io.runs.info import RunInfo
from streamloc.live.ingest.frame_receiver import FrameReceiver
from streamloc.live.ingest.job_submitter import JobSubmitter
from streamloc.live.runs.collector import CloseReason, Collector, describe_failure
from streamloc.live.runs.live_run import LiveRun
from streamloc.live.runs.microscope_state import MicroscopeState
from streamloc.live.runs.postprocessing import ChunkPostprocessor
from streamloc.live.runs.psf_store import deserialize_run_settings
from streamloc.wire.identity import compute_sender_digest
from streamloc.wire.messages import (
    HEARTBEAT_S,
    MAX_PIXEL_BYTES,
    Ack,
    Ended,
    Error,
    Frames,
    Hello,
    ProtocolError,
    Welcome,
)

RECONNECT_TIMEOUT_S = 2.0  # a run is closed as interrupted if its sender stays disconnected this long

log = logging.getLogger(__name__)


class Peer(NamedTuple):
    routing_id: bytes  # identifies the connection; a sender can choose it
    microscope: str | None  # authenticated by its key
    user_id: str | None = None  # identifies that key

    @property
    def sender_digest(self) -> str | None:
        return compute_sender_digest(self.routing_id)


def build_ended_message(info: RunInfo, run_directory: Path) -> Ended:
    return Ended(
        offered=info.frames_offered,
        analyzed=info.frames_analyzed,
        dropped=info.frames_offered - info.frames_analyzed,
        localizations=info.localizations,
        folder=str(run_directory),
    )


class Session:
    def __init__(
        self,
        hello: Hello,
        run: LiveRun,
        pipeline: Pipeline,
        workers: Executor,
        microscope_state: MicroscopeState,
        *,
        is_resumed: bool,
    ) -> None:
        self.run = run
        self._is_resumed = is_resumed
        self.peer: Peer | None = None  # the connection that sent the latest `Hello`
        self.close_reason: CloseReason | None = None
        self._settings = run.info.latest_settings
        self._microscope_state = microscope_state
        postprocessor = ChunkPostprocessor(run.info.camera)
        self._receiver = FrameReceiver(hello, run.offered_count)
        self._collector = Collector(run, self._receiver, postprocessor.widefield, workers)
        self._submitter = JobSubmitter(pipeline, postprocessor, self._collector.queue.put)
        self._last_ack: tuple[int, int, int] | None = None
        self._has_dropped = self._has_previewed = False
        self._initial_previewed_count = run.previewed_count
        self._last_ack_s = 0.0
        self._disconnected_s: float | None = None
        run.feedback.record_event = self._collector.queue.put
        run.store_info = self._collector.store_info
        self._collector.start()

    @property
    def closed(self) -> bool:
        return not self._collector.is_alive()

    @property
    def is_connected(self) -> bool:
        """Whether the latest ack could be sent to `peer`."""
        return self.peer is not None and self._disconnected_s is None

    def attach_peer(self, peer: Peer, hello: Hello) -> Welcome:
        if hello.dtype != self._receiver.hello.dtype:
            raise ProtocolError("refused", f"run {hello.run} has {self._receiver.hello.dtype} pixels: choose a new id")
        self.peer, self._last_ack, self._disconnected_s = peer, None, None
        # An authenticated sender is treated as remote, so its memory is never attached.
        shared = self._receiver.reset_connection(hello.memory if peer.microscope is None else None)
        is_first_connection = self.run.transport is None
        self.run.transport = "shared-memory" if shared else "socket"
        if is_first_connection:
            self._log_start()
        return Welcome(
            resume=self.run.offered_count, credit=self._receiver.credit, max_bytes=MAX_PIXEL_BYTES, shared=shared
        )

    def receive_frames(self, header: Frames, payload: memoryview | None) -> None:
        if self.close_reason == CloseReason("finished"):
            raise ProtocolError("sequence", f"frame {header.first} came after `end`: send `hello` with a new run id")
        if self.close_reason or self.closed:
            return  # the final message will report the reason
        if header.first > self.run.offered_count and not self._has_dropped:
            self._has_dropped = True
            log.warning(
                "run %s lacks frames from %d on, which its camera or sender dropped: "
                "if this continues, check the network, add --workers, or lower the frame rate",
                self.run.directory.name,
                self.run.offered_count,
            )
        received, recorded = None, not self._microscope_state.previewing
        try:
            received = self._receiver.accept(header, payload)
        finally:
            settings = self.run.record_offered_frames(
                self._receiver.next_frame, len(received.chunk) if received else 0, recorded
            )
        if received:
            try:
                if settings != self._settings:
                    self._submitter.update_settings(deserialize_run_settings(settings, self.run.directory))
                    self._settings = settings
                self._submitter.submit(received, recorded)
            except Exception as error:
                self.close(describe_failure(error))

    def handle_end(self, offered: int) -> None:
        if offered < self.run.offered_count:
            raise ProtocolError(
                "sequence", f"`end` has offered={offered}, but {self.run.offered_count} frames were already offered"
            )
        if not self.close_reason:
            self.run.record_offered_frames(offered)
            self.close(CloseReason("finished"))

    def close(self, reason: CloseReason) -> None:
        """Make the collector close the run after storing the received frames. Later calls have no effect."""
        if not self.close_reason:
            self.close_reason = reason
            self.run.feedback.close("The run has ended.")
            try:
                self._submitter.flush()
            except Exception as error:  # it must not reach the ingest thread, which serves the other runs too
                if "failed" not in (reason.state, self.run.info.state):  # otherwise `error` is only a consequence
                    self.close_reason = describe_failure(error)
            self._collector.queue.put(self.close_reason)

    def wait_closed(self) -> None:
        self._collector.join()

    def poll_preview_notice(self) -> Error | None:
        """Log a warning when the first frame has been previewed, and return it once as a message for the sender."""
        if self._has_previewed or self.run.previewed_count == self._initial_previewed_count:
            return None
        self._has_previewed = True
        message = f"run {self.run.directory.name} is not being recorded: turn Preview off in the dashboard to record it"
        log.warning("%s", message)
        return Error(code="dropped", message=message)

    def poll_ack(self) -> Ack | None:
        """Return an `Ack` if its values have changed or `HEARTBEAT_S` has elapsed, otherwise None."""
        values = received, stored, credit = (
            self.run.offered_count,
            self.run.stored.next_frame,
            self._receiver.credit,
        )
        if values == self._last_ack and time.monotonic() - self._last_ack_s < HEARTBEAT_S:
            return None
        self._last_ack, self._last_ack_s = values, time.monotonic()
        return Ack(received=received, stored=stored, credit=credit)

    def record_send_result(self, delivered: bool) -> None:
        """Close the run as interrupted once acks have been undeliverable for `RECONNECT_TIMEOUT_S`.

        The timeout starts at the first failed ack, so a stall of the analyzer does not count towards it.
        """
        self.run.feedback.set_sender_connected(delivered)
        self._disconnected_s = None if delivered else self._disconnected_s or time.monotonic()
        if self._disconnected_s and time.monotonic() - self._disconnected_s > RECONNECT_TIMEOUT_S:
            self.close(CloseReason("interrupted", "the sender disconnected without ending the run"))

    def build_final_message(self) -> Ended | Error:
        """Return `Ended` if the sender finished the run, otherwise an `Error`. Call only after the session closed."""
        info = self.run.info
        if info.stopped:
            return Error(code="no-run", message="the analyzer was stopped: send `hello` again after it restarts")
        if info.state == "finished":
            return build_ended_message(info, self.run.directory)
        return Error(code="failed" if info.state == "failed" else "no-run", message=info.error or info.state)

    def _log_start(self) -> None:
        run, info = self.run, self.run.info
        log.info(
            "run %s %s by %s at frame %d, %d x %d pixels, transport %s",
            run.directory.name,
            "resumed" if self._is_resumed else "begun",
            info.microscope or "this computer",
            run.offered_count,
            info.width,
            info.height,
            run.transport,
        )
