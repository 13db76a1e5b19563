"""Send a camera's frames to `streamloc serve`."""

import atexit
import logging
import os
import secrets
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import TracebackType
from typing import Any, Self

import numpy as np
import zmq.utils.garbage  # noqa: F401 (its exit handler disables zero-copy sends, so register it before ours)
from numpy.typing import ArrayLike, NDArray

from streamloc.core.camera import Camera
from streamloc.core.errors import InputError, StreamlocError
from streamloc.core.frames import Pixels, as_pixels
from streamloc.core.placement import Placement
from streamloc.wire.address import is_loopback, split_address
from streamloc.wire.connection import TICK_MS, Connection, Transport
from streamloc.wire.goal import Goal
from streamloc.wire.key import Key, read_key
from streamloc.wire.laser import Laser, LaserGuard
from streamloc.wire.messages import MAX_HEADER_BYTES, MAX_MAP_BYTES, MAX_NAME_LENGTH, VERSION, Ended, Hello, LaserReport
from streamloc.wire.send_buffer import SendBuffer

INTERRUPT_TIMEOUT_S = 0.5  # how long to wait for a disconnected analyzer after Ctrl-C

log = logging.getLogger(__name__)
_unclosed_clients: dict[Client, Connection] = {}


@atexit.register  # at import, so that it runs after the exit handlers of laser guards, bridges and the program
def _close_clients_at_exit() -> None:
    """Store the runs that the program did not close, and log an error for each that cannot be stored."""
    wait_for_connection = not isinstance(getattr(sys, "last_exc", None), KeyboardInterrupt)
    for client, connection in list(_unclosed_clients.items()):
        if connection.is_running:  # otherwise its error was logged, or this is a forked child process
            if wait_for_connection and not connection.connected:
                log.warning("waiting for the analyzer at %s to store a run that was not closed", client.address)
            try:
                client.close(wait_for_connection=wait_for_connection)
            except StreamlocError as error:
                log.error("%s", error)
                wait_for_connection = False  # the other clients have been connecting for as long


def _to_serializable(value: object) -> object:
    """Convert NumPy values and paths to msgpack types. Replace invalid Unicode, which file names can contain."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    return str(value).encode(errors="replace").decode() if isinstance(value, str | PurePath) else value


class Client:
    """Streams one run to an analyzer. Call `send` for each frame, not concurrently, then `close` (or use `with`).

    The analyzer may start after the client, or restart. Frames stay in a buffer of `buffer_bytes`, or of 18 frames if
    that is more, until the analyzer has stored them. `timeout_s` limits the wait for an analyzer that makes no
    progress. With `share_memory`, an analyzer on this computer reads the buffer directly, and only headers go through
    the socket.

    A client that is still open when the program exits is closed then.

    `key` is the path of the file from `streamloc keys`, which is required for an analyzer on another computer.

    `source` is a flat dict of acquisition metadata that is stored with the run. Its `roi_x`, `roi_y` and `binning`
    select the region of the camera's pixel maps. `laser` is not set until feedback is armed, in the dashboard or with
    `armed`.
    """

    def __init__(
        self,
        address: str,
        camera: Camera,
        *,
        name: str = "",
        key: str | os.PathLike[str] | None = None,
        source: Mapping[str, object] | None = None,
        laser: Laser | None = None,
        goal: Goal | None = None,
        armed: bool = False,
        buffer_bytes: int = 1 << 30,
        timeout_s: float = 30,
        share_memory: bool = True,
    ) -> None:
        host, port = split_address(address)
        if "*" in host or host == "0.0.0.0" or not port:
            raise InputError(f"cannot send to {address}: give the name or IP address of the analyzer, and its port")
        if key is None and not is_loopback(host):
            raise InputError(
                f"{host} is not a loopback address, and frames are sent to other computers only encrypted: "
                "run `streamloc keys NAME` on it, and pass the file as --key, or as key= in Python"
            )
        self._key = None if key is None else read_key(key, Key)
        if not isinstance(camera, Camera):
            raise InputError(f"camera must be a streamloc.Camera, not {type(camera).__name__}")
        if not isinstance(laser, Laser | None):
            raise InputError(f"laser must be a streamloc.Laser, not {type(laser).__name__}")
        if armed and (laser is None or (goal and goal.paint)):
            raise InputError("armed needs a laser, and a goal that is not DNA-PAINT: pass laser=streamloc.Laser(...)")
        self.address = f"tcp://{host}:{port}"
        self.run_id = secrets.token_hex(8)
        self.offered = 0  # frames sent or skipped, which is also the next frame's number
        self.dropped = 0  # offered frames that were skipped, rejected, or did not fit in the buffer
        self.totals: Ended | None = None  # the analyzer's final counts, set by `close`
        self._hello = Hello(  # validates the arguments now; the first frame supplies the shape and dtype
            version=VERSION,
            run=self.run_id,
            name=_to_serializable(name[:MAX_NAME_LENGTH]),
            camera=camera,
            height=1,
            width=1,
            dtype="uint16",
            source={_to_serializable(entry): _to_serializable(value) for entry, value in (source or {}).items()},
            laser=laser and laser.get_limits(),
            goal=goal or Goal(),
            armed=armed,
        )
        if len(self._hello.encode()) > MAX_HEADER_BYTES // 2:
            raise InputError(f"source exceeds {MAX_HEADER_BYTES // 2:,} bytes: pass fewer or shorter entries")
        self._guard = LaserGuard(laser) if laser else None
        self._buffer_bytes, self._share_memory = buffer_bytes, share_memory and key is None
        self._timeout_s = timeout_s
        self._connection: Connection | None = None  # opened at the first frame, since `hello` needs its shape
        self._validated_format: object = None  # the (shape, dtype) that needs no further validation
        self._closed = False
        self._has_overflowed = False
        self._timed_out = False  # if set, `__exit__` does not wait for the full timeout again

    @property
    def connected(self) -> bool:
        return self._connection is not None and self._connection.connected

    @property
    def transport(self) -> Transport | None:
        """How pixels reach the analyzer: "shared-memory" or "socket". None before the first connection."""
        return self._connection.transport if self._connection else None

    @property
    def stored(self) -> int:
        """Frames numbered below this are analyzed and on disk, or counted as dropped.

        The first 16 frames are stored together, when the last of them has been sent or the run is closed.
        """
        return self._connection.stored if self._connection else 0

    @property
    def error(self) -> str | None:
        """Why the analyzer refused, cannot write or lost part of the run, or None. `send` does not raise it.

        It returns to None when a run resumes after a failed write.
        """
        connection = self._connection
        return (connection.error or connection.storage_error or connection.loss_error) if connection else None

    @property
    def laser(self) -> LaserReport | None:
        """The latest laser report, with its `level`, `cause` and `note`. None if the client has no laser."""
        return self._guard.latest_report if self._guard else None

    def close_laser(self) -> None:
        """End feedback for this run, and block until the laser's safe level is verified. `close` does this too."""
        if self._guard and self._guard.is_alive():
            self._guard.close()

    def skip(self, count: int) -> None:
        """Count `count` frames that were lost upstream as dropped, so later frames keep the camera's numbering."""
        self._check_open()
        if not 0 <= count < 2**40 or count % 1:
            raise InputError(f"cannot skip {count} frames: count must be a non-negative integer")
        self.offered += int(count)
        self.dropped += int(count)

    def send(self, frame: ArrayLike, *, wait: bool = False, age_s: float = 0) -> bool:
        """Copy the 2-D `frame` to the send buffer. Return False if it was dropped, as when the buffer is full.

        With `wait`, block until the buffer has space: use it for a source that can pause. An invalid frame raises
        `InputError` and counts as dropped, so later frames keep the camera's numbering. `age_s` is the time since the
        frame was exposed, if it was delayed in a file or a buffer: feedback ignores old frames.
        """
        self._check_open()
        accepted = False
        try:
            if not -1e9 < age_s < 1e9:
                raise InputError(f"age_s must be the seconds since frame {self.offered} was exposed, not {age_s}")
            accepted = self._buffer_frame(np.asarray(frame), wait, max(float(age_s), 0))
            if not accepted and not self._has_overflowed:
                self._has_overflowed = True
                cause = self.error or f"the analyzer at {self.address} is slow or unreachable"
                log.warning("dropping frames from %d on: %s", self.offered, cause)
            return accepted
        finally:
            self.offered += 1
            self.dropped += not accepted

    def close(self, *, wait_for_connection: bool = True) -> Ended | None:
        """Set the laser to its safe level, wait until the run is stored, and return its totals (None without frames).

        Raise `StreamlocError` if the run failed or timed out. The unstored frames are then kept, and another call tries
        again. Without `wait_for_connection`, the timeout for a disconnected analyzer is at most `INTERRUPT_TIMEOUT_S`.
        """
        is_retry, self._closed = self._closed, True
        _unclosed_clients.pop(self, None)
        if self.totals or not (connection := self._connection):
            return self.totals
        try:
            if self._guard:
                self._guard.close()
            connection.offered = self.offered
            if is_retry and not connection.is_running:
                connection.start()
            for _ in self._poll_until_stalled(
                connection, self._timeout_s if wait_for_connection else min(self._timeout_s, INTERRUPT_TIMEOUT_S)
            ):
                if connection.ended:
                    break
        finally:
            connection.stop()
        connection.send_buffer.clear()
        self.totals = connection.ended
        connection.stored = self.offered
        if connection.loss_error:
            raise StreamlocError(connection.loss_error)
        return self.totals

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._closed:  # the block has called `close`, and has seen its error
            return
        try:
            self.close(
                wait_for_connection=not isinstance(error, KeyboardInterrupt | SystemExit) and not self._timed_out
            )
        except StreamlocError as close_error:
            if error is None:
                raise
            log.error("%s", close_error)  # do not mask the exception that ended the block

    def _check_open(self) -> None:
        if self._closed:
            raise StreamlocError("this run is closed: make a new Client for the next one")

    def _buffer_frame(self, frame: NDArray[Any], wait: bool, age_s: float) -> bool:
        connection = self._connection
        if not connection or (frame.shape, frame.dtype) != self._validated_format:
            connection = self._validate_frame(frame)
        if wait:
            exposure_time = time.monotonic() - age_s
            attempts = self._poll_until_stalled(connection, self._timeout_s)
            return any(
                connection.send_buffer.put(self.offered, frame, time.monotonic() - exposure_time) for _ in attempts
            )
        return not connection.error and connection.send_buffer.put(self.offered, frame, age_s)

    def _validate_frame(self, frame: NDArray[Any]) -> Connection:
        """Raise `InputError` unless `frame` is valid for this run. Return the connection, opening it if necessary."""
        pixels = as_pixels(frame[None], self.offered)[0]
        connection = self._connection = self._connection or self._open_connection(pixels)
        shape, dtype = (connection.hello.height, connection.hello.width), connection.hello.pixel_type
        if pixels.shape != shape or pixels.dtype.kind != dtype.kind:
            raise InputError(
                f"frame {self.offered} is {frame.shape} {frame.dtype}, but this run's frames are {shape} {dtype}: "
                "make a new Client when the camera's region, binning or pixel type changes"
            )
        if frame.dtype.kind != "f":  # integers cannot be NaN, and revalidating would cost as much as the copy
            self._validated_format = (frame.shape, frame.dtype)
        return connection

    def _open_connection(self, frame: Pixels) -> Connection:
        dtype = "uint16" if frame.dtype.kind == "u" else "float32"
        camera = self._hello.camera.crop_maps(frame.shape, Placement.from_tags(self._hello.source))
        if camera.maps and camera.maps.planes.nbytes > MAX_MAP_BYTES:
            raise InputError(f"camera.maps exceeds {MAX_MAP_BYTES:,} bytes: crop the frames, or omit the maps")
        frame_format = {"height": frame.shape[0], "width": frame.shape[1], "dtype": dtype}
        send_buffer = SendBuffer(frame, self._buffer_bytes, share_memory=self._share_memory)
        hello = Hello(**dict(self._hello) | frame_format | {"camera": camera, "memory": send_buffer.memory_handle})
        connection = Connection(self.address, self._key, hello, send_buffer, self._guard)
        if self._guard:
            self._guard.start()
        connection.start()
        _unclosed_clients[self] = connection
        return connection

    def _poll_until_stalled(self, connection: Connection, disconnected_timeout_s: float) -> Iterator[None]:
        """Yield every `TICK_MS`.

        Raise `StreamlocError` on a connection error, or if `connection.stored` does not advance for the client's
        `timeout_s` (`disconnected_timeout_s` while disconnected).
        """
        stored, last_progress_time = connection.stored, time.monotonic()
        while not connection.error:
            yield
            if connection.stored != stored:
                stored, last_progress_time = connection.stored, time.monotonic()
            elif time.monotonic() - last_progress_time > (
                timeout_s := self._timeout_s if connection.connected else disconnected_timeout_s
            ):
                self._timed_out = True
                cause = "made no progress" if connection.connected else "did not answer"
                advice = connection.handshake_advice or "check that `streamloc serve` is running and listens there"
                if connection.storage_error:
                    cause, advice = "stored nothing", connection.storage_error
                raise StreamlocError(
                    f"the analyzer at {self.address} {cause} for {timeout_s:g} s, and frames from {stored} on "
                    f"are not known to be stored: {advice}"
                )
            time.sleep(TICK_MS / 1000)
        raise StreamlocError(f"{connection.error} (frames from {connection.stored} on are not known to be stored)")
