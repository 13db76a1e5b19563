"""Offload a live run's fits to a Dask cluster when all local workers are busy and fitting costs more than transfer.

Detection always runs locally, and a remote fit that times out is repeated locally. So neither the results nor laser
feedback depend on the cluster.
"""

import logging
import statistics
import threading
import time
from collections import Counter, deque
from dataclasses import replace

from streamloc.core.errors import StreamlocError
from streamloc.core.frames import FrameChunk
from streamloc.core.spots import Peaks
from streamloc.execution.dask_cluster import WORKER_POLL_INTERVAL_S, Cluster, Shared, Task
from streamloc.localization.localizer import create_strategy, localize_chunk
from streamloc.localization.result import ChunkResult
from streamloc.localization.scene import Scene
from streamloc.localization.settings import Settings

MAX_OFFLOADED_CHUNKS = 64  # per run, on the cluster or waiting for dispatch
# A chunk is offloaded only if its expected local fit time is at least this fixed plus per-byte overhead.
TRANSFER_OVERHEAD_S, TRANSFER_OVERHEAD_S_PER_BYTE = 0.005, 5e-9
# Remote fit timeout = TIMEOUT_S + TIMEOUT_FACTOR × the expected local fit time.
TIMEOUT_S, TIMEOUT_FACTOR = 0.5, 4
RECONNECT_INTERVAL_S = 5.0

log = logging.getLogger(__name__)


class ClusterMonitor(threading.Thread):
    """A thread that polls the scheduler at `address` for workers, and reconnects after an error."""

    def __init__(self, address: str) -> None:
        super().__init__(name="streamloc-cluster", daemon=True)
        self.cluster = Cluster(address)  # has no workers while disconnected
        self.chunk_counts: Counter[str] = Counter()  # offloaded chunks, by outcome
        self._error: StreamlocError | None = None
        self._stop_requested = threading.Event()
        self._last_status = ""

    def stop(self) -> None:
        self._stop_requested.set()
        self.join(WORKER_POLL_INTERVAL_S)  # do not block on an unresponsive scheduler

    def report_error(self, error: StreamlocError) -> None:
        self._error = error

    def run(self) -> None:
        while not self._stop_requested.is_set():
            try:
                with self.cluster as cluster:
                    self._poll_workers(cluster)
            except StreamlocError as error:
                self._log_status_change(logging.WARNING, f"all fits are done on this computer for now: {error}")
                self.cluster = Cluster(self.cluster.address)
                self._stop_requested.wait(RECONNECT_INTERVAL_S)

    def _poll_workers(self, cluster: Cluster) -> None:
        self._error = None
        while not self._error:
            cluster.refresh_workers()
            self._log_status_change(
                logging.INFO, f"the Dask scheduler at {cluster.address} offers {cluster.thread_count} threads"
            )
            if self._stop_requested.wait(WORKER_POLL_INTERVAL_S):
                return
        raise self._error

    def _log_status_change(self, level: int, message: str) -> None:
        if (status := message.partition(" (")[0]) != self._last_status:
            self._last_status = status
            log.log(level, "%s", message)


def _fit_on_worker(chunk: FrameChunk, scene: Scene, settings: Settings, detected: tuple[Peaks, Peaks]) -> ChunkResult:
    result = localize_chunk(chunk, scene, settings, detected)
    return replace(result, chunk=FrameChunk(chunk.first_frame, chunk.pixels[:0]))


class OffloadingLocalizer:
    """A replacement for `localize_chunk` in one run.

    Up to `worker_count` + `MAX_OFFLOADED_CHUNKS` threads may call it at once; `worker_count` is the local capacity.
    """

    def __init__(self, monitor: ClusterMonitor, worker_count: int) -> None:
        self._monitor, self._idle_worker_count = monitor, worker_count
        self._condition = threading.Condition()
        self._last_dispatched = threading.Event()
        self._last_dispatched.set()
        self._seconds_per_peak: deque[float] = deque([0.0], maxlen=5)  # recent local fit times
        self._shared_scene: tuple[Cluster, Scene, Shared] | None = None

    def __call__(self, chunk: FrameChunk, scene: Scene, settings: Settings) -> ChunkResult:
        with self._condition:
            previous_dispatched, self._last_dispatched = self._last_dispatched, (dispatched := threading.Event())
        try:
            detected = create_strategy(chunk.pixels, scene, settings).detect()
            previous_dispatched.wait()  # dispatch in frame order, since feedback waits for the oldest frames
            task = self._dispatch_chunk(chunk, scene, settings, detected)
        finally:
            dispatched.set()
        if not task:
            return self._fit_locally(chunk, scene, settings, detected)
        try:
            result = task.fetch_result(TIMEOUT_S + TIMEOUT_FACTOR * self._estimate_fit_time_s(detected))
            self._count_outcome("fitted")
            return replace(result, chunk=chunk)
        except TimeoutError:
            task.timed_out = True
        except Exception as error:
            self._monitor.report_error(StreamlocError(str(error)))
        self._count_outcome("taken-back")
        return localize_chunk(chunk, scene, settings, detected)

    def _estimate_fit_time_s(self, detected: tuple[Peaks, Peaks]) -> float:
        with self._condition:
            return statistics.median_low(self._seconds_per_peak) * len(detected[0])

    def _count_outcome(self, outcome: str) -> None:
        with self._condition:
            self._monitor.chunk_counts[outcome] += 1
            self._condition.notify()

    def _dispatch_chunk(
        self, chunk: FrameChunk, scene: Scene, settings: Settings, detected: tuple[Peaks, Peaks]
    ) -> Task[ChunkResult] | None:
        """Wait for a free worker. Return the remote task, or None after reserving a local worker."""
        overhead_s = TRANSFER_OVERHEAD_S + TRANSFER_OVERHEAD_S_PER_BYTE * chunk.pixels.nbytes
        while True:
            with self._condition:
                cluster = self._monitor.cluster
                if self._idle_worker_count:
                    self._idle_worker_count -= 1
                    return None
                if not (
                    worker := self._estimate_fit_time_s(detected) >= overhead_s and cluster.find_available_worker()
                ):
                    self._condition.wait(0.01)  # poll, since other runs free cluster capacity without notifying
                    continue
            try:
                if not self._shared_scene or self._shared_scene[0] is not cluster or self._shared_scene[1] is not scene:
                    self._shared_scene = cluster, scene, cluster.share_value(scene)
                return cluster.submit(_fit_on_worker, chunk, self._shared_scene[2], settings, detected, worker=worker)
            except Exception as error:
                self._monitor.report_error(StreamlocError(str(error)))
                overhead_s = float("inf")

    def _fit_locally(
        self, chunk: FrameChunk, scene: Scene, settings: Settings, detected: tuple[Peaks, Peaks]
    ) -> ChunkResult:
        started_s = time.thread_time()
        try:
            return localize_chunk(chunk, scene, settings, detected)
        finally:
            with self._condition:
                self._seconds_per_peak.append((time.thread_time() - started_s) / max(len(detected[0]), 1))
                self._idle_worker_count += 1
                self._condition.notify()
