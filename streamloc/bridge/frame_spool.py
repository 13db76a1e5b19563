"""Store the frames of runs that cannot be open yet in a temporary file, and send them when the acquisition ends."""

import tempfile
import threading
import time
from dataclasses import dataclass, field
from math import prod
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.bridge.destination import Destination
from streamloc.bridge.metadata import UNKNOWN_AGE_S, FrameInfo
from streamloc.core.errors import InputError, StreamlocError

MAX_QUEUED_BYTES = 256 << 20
POLL_INTERVAL_S = 0.02


@dataclass
class SpooledRun:
    name: str
    info: FrameInfo
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offered_count: int = 0  # includes the frames that were lost or could not be stored
    file_offsets: dict[int, int] = field(default_factory=dict)  # by frame number
    has_error: bool = False


class FrameSpool(threading.Thread):
    """Writes frames on its own thread, so that the acquisition never waits for the disk, until `end_event` is set."""

    def __init__(self, destination: Destination) -> None:
        super().__init__(name="streamloc-spool", daemon=True)
        self.end_event = threading.Event()
        self._destination = destination
        self._runs: list[SpooledRun] = []
        self._queue: SimpleQueue[tuple[SpooledRun, int, NDArray[Any]]] = SimpleQueue()
        self._enqueued_bytes = self._dequeued_bytes = 0  # each is written by one thread
        self._file = tempfile.TemporaryFile(buffering=0, prefix="streamloc-")  # noqa: SIM115 - closed by `run`
        self.start()
        destination.register_spool(self, self.end_event)

    def add_run(self, name: str, info: FrameInfo, pixels: NDArray[Any]) -> SpooledRun:
        """Return a new run for frames with the shape and dtype of `pixels`."""
        self._runs.append(run := SpooledRun(name, info, pixels.shape, pixels.dtype))
        return run

    def put_frame(self, run: SpooledRun, pixels: NDArray[Any]) -> None:
        """Queue a copy of `pixels`. If the queue is full, wait if the frames come from files, and otherwise drop it."""
        while self._destination.on_disk and self._is_full() and self.is_alive():
            time.sleep(POLL_INTERVAL_S)
        if not self._is_full():
            self._enqueued_bytes += pixels.nbytes
            self._queue.put((run, run.offered_count, pixels.copy()))
        run.offered_count += 1

    def run(self) -> None:
        with self._file:
            while not (self.end_event.is_set() and self._queue.empty()):
                self._write_next_frame()
            try:
                while self._runs:
                    self._send_run(self._runs.pop(0))
            except StreamlocError as error:
                for run in self._runs:
                    self._destination.record_error(run.name, error)

    def _is_full(self) -> bool:
        return self._enqueued_bytes - self._dequeued_bytes > MAX_QUEUED_BYTES

    def _write_next_frame(self) -> None:
        try:
            run, number, pixels = self._queue.get(timeout=POLL_INTERVAL_S)
        except Empty:
            return
        try:
            offset = self._file.tell()
            pixels.tofile(self._file)
            run.file_offsets[number] = offset
        except OSError as error:
            message = f"cannot store frame {number} in {tempfile.gettempdir()}: {error}"
            self._record_first_error(run, StreamlocError(message))
        self._dequeued_bytes += pixels.nbytes

    def _record_first_error(self, run: SpooledRun, error: Exception) -> None:
        if not run.has_error:
            run.has_error = True
            self._destination.record_error(run.name, error)

    def _send_run(self, spooled: SpooledRun) -> None:
        """Send `spooled`, and wait until it is stored. Raise `StreamlocError` if no analyzer answers."""
        run = None
        try:
            run = self._destination.open_run(spooled.name, spooled.info, may_arm=False, has_laser=False, wait=True)
            for number, offset in spooled.file_offsets.items():
                self._file.seek(offset)
                pixels = np.fromfile(self._file, spooled.dtype, prod(spooled.shape)).reshape(spooled.shape)
                run.client.skip(number - run.client.offered)
                try:
                    run.client.send(pixels, wait=True, age_s=UNKNOWN_AGE_S)
                except InputError as error:  # the client counts the frame as dropped
                    self._record_first_error(spooled, error)
            run.client.skip(spooled.offered_count - run.client.offered)
        except Exception as error:
            if not (run and run.client.error):  # closing the client reports that error
                self._destination.record_error(spooled.name, error)
        if run:
            run.end_event.set()
            run.join()
            if run.client.offered > run.client.dropped and not (run.client.transport or run.client.error):
                raise StreamlocError(f"no analyzer answers at {self._destination.address}")
