"""Read a run's stored batches on background threads. They read from disk, so a slow one never blocks the run."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from streamloc.core.errors import StreamlocError
from streamloc.io.runs.batch import Batch, count_frames
from streamloc.io.runs.reader import StoredRun

MAX_BATCH_ROWS, MAX_BATCH_FRAMES = 1 << 16, 1 << 14  # stored batches are concatenated until either limit is reached
POLL_INTERVAL_S = 0.4
MAX_LATENCY_S = 0.1  # a longer time from receipt to collection means that the analyzer is overloaded
OVERLOAD_DURATION_S = 1.0  # how long that state persists


class ReaderStoppedError(StreamlocError):
    """The analyzer is stopping, or the run was removed or resumed."""

    def __init__(self) -> None:
        super().__init__("the run was closed while it was being read: repeat the request")


class LoadMonitor:
    """Tracks whether any run's frames are queueing, so that background work can be throttled."""

    def __init__(self) -> None:
        self._overloaded_until_s = 0.0

    @property
    def is_overloaded(self) -> bool:
        return time.monotonic() < self._overloaded_until_s

    def record_latency(self, received_s: float) -> None:
        if (now := time.monotonic()) - received_s > MAX_LATENCY_S:
            self._overloaded_until_s = now + OVERLOAD_DURATION_S


class BatchReader:
    def __init__(self, stored_run: StoredRun, load_monitor: LoadMonitor) -> None:
        self.stored_frame_count = 0  # while the run is open, readers stop at this count
        self.closed = threading.Event()
        self._stored_run, self._load_monitor = stored_run, load_monitor
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []

    def start_thread(self, task: Callable[[], None]) -> None:
        """Run `task` on a new thread, which `join` waits for."""

        def run_task() -> None:
            with suppress(ReaderStoppedError):
                task()

        thread = threading.Thread(target=run_task, name="streamloc-reader", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def stop(self) -> None:
        self._stopping.set()

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def iter_batches(self, max_frames: int = MAX_BATCH_FRAMES) -> Iterator[Batch]:
        """Yield batches from the first frame on, waiting for new ones until the run is closed."""
        return self._throttle_batches(self._iter_concatenated_batches(max_frames, blocking=True))

    def iter_snapshot(self) -> Iterator[Batch]:
        """Yield the batches that are stored so far."""
        return self._throttle_batches(self._iter_concatenated_batches(MAX_BATCH_FRAMES, blocking=False))

    def _throttle_batches(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Limit the consumer to 10% of a core while the analyzer is overloaded."""
        for batch in batches:
            started_s = time.thread_time()
            yield batch
            if self._stopping.wait(9 * (time.thread_time() - started_s) * self._load_monitor.is_overloaded):
                raise ReaderStoppedError

    def _iter_concatenated_batches(self, max_frames: int, blocking: bool) -> Iterator[Batch]:
        source, read_count = self._stored_run.batches(), 0
        is_closed, stored_count = self.closed.is_set(), self.stored_frame_count
        while not self._stopping.is_set():
            pending: list[Batch] = []
            row_count, start_count = 0, read_count
            while (
                (is_closed or read_count < stored_count)
                and row_count < MAX_BATCH_ROWS
                and read_count - start_count < max_frames
                and (batch := next(source, None))
            ):
                pending.append(batch)
                row_count, read_count = row_count + len(batch.localizations), read_count + count_frames(batch.frames)
            if pending:
                yield Batch.concatenate(pending)
            elif is_closed or not blocking:
                return
            else:
                is_closed, stored_count = self.closed.wait(POLL_INTERVAL_S), self.stored_frame_count
        raise ReaderStoppedError
