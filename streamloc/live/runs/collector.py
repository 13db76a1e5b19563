"""One thread per run that passes results, in frame order, to the statistics, the display and the store."""

import logging
import shutil
import threading
import time
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from streamloc.core.errors import StreamlocError
from streamloc.io.runs.batch import Batch
from streamloc.io.runs.extras import write_widefield
from streamloc.io.runs.info import RunInfo, RunState, write_info
from streamloc.io.runs.laser_log import LaserEvent
from streamloc.live.feedback.meter import DensityMeter
from streamloc.live.feedback.record import FeedbackRecord, write_feedback_record
from streamloc.live.ingest.frame_receiver import FrameReceiver, ReceivedChunk
from streamloc.live.monitoring.history import CHART_POINTS
from streamloc.live.runs.display import Display, ReconstructionUpdater, WidefieldAccumulator
from streamloc.live.runs.live_run import LiveRun
from streamloc.live.runs.store import PendingBatch, RunStore
from streamloc.localization.result import ChunkResult
from streamloc.wire.messages import STORAGE_ERROR_PREFIX

STORE_INTERVAL_S = 0.1  # the sender retains each frame for about this long, plus the time of a write
MAX_STORE_DELAY_S = 10.0  # after a write has taken this long, the collector waits for it, which limits memory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChunkJob:
    received_chunk: ReceivedChunk
    results: list[Future[tuple[ChunkResult, Batch]]]
    recorded: bool  # False in preview mode
    received_s: float
    is_provisional: bool = False  # if set, `results` are only displayed and measured, and a `HeldChunkJob` follows


@dataclass(frozen=True)
class HeldChunkJob:
    """The final result of a chunk that was held in the first block."""

    provisional_job: ChunkJob
    result: Future[tuple[ChunkResult, Batch]]


@dataclass(frozen=True)
class CloseReason:
    state: RunState
    error: str | None = None
    stopped: bool = False


def describe_failure(error: BaseException) -> CloseReason:
    """Return a failed `CloseReason` with a message for the user. An unexpected `error` is also logged."""
    if isinstance(error, OSError):
        advice = (
            "do not remove or rename its directory while it is open"
            if isinstance(error, FileNotFoundError)
            else "free some space, or pass another directory as --runs"
        )
        return CloseReason("failed", f"{STORAGE_ERROR_PREFIX} ({error}): {advice}")
    if isinstance(error, StreamlocError):
        return CloseReason("failed", str(error))
    log.error("analysis failed", exc_info=error)
    return CloseReason(
        "failed", f"analysis failed with {error!r}: this is a bug, and the analyzer's log has the details"
    )


def _log_final_state(name: str, info: RunInfo) -> None:
    dropped_count = info.frames_dropped
    level = (
        logging.ERROR if info.state == "failed" else logging.WARNING if info.error or dropped_count else logging.INFO
    )
    description = "finished, since the analyzer is stopping" if info.stopped else info.state
    counts = (
        f"{info.frames_analyzed:,} frames analyzed, {dropped_count:,} dropped, {info.localizations:,} localizations"
    )
    previewed = f"{info.frames_previewed:,} frames only previewed" if info.frames_previewed else None
    log.log(level, "run %s %s: %s", name, description, "; ".join(filter(None, (info.error, counts, previewed))))


class Collector(threading.Thread):
    """Processes `queue` until a `CloseReason` or an error, then closes the run and shuts down its `workers`."""

    def __init__(
        self, run: LiveRun, receiver: FrameReceiver, widefield: WidefieldAccumulator, workers: Executor
    ) -> None:
        super().__init__(name=f"streamloc-collector-{run.id}", daemon=True)
        self.queue: SimpleQueue[ChunkJob | HeldChunkJob | LaserEvent | CloseReason | Future[None]] = SimpleQueue()
        self._widefield = widefield
        self._run = run
        self._receiver, self._workers = receiver, workers
        self._pending_batches: list[PendingBatch] = []
        self._pending_events: list[LaserEvent] = []
        self._meter: DensityMeter | None = None
        self._store = RunStore(run)
        self._store_executor = ThreadPoolExecutor(1, f"streamloc-store-{run.id}")
        self._write_task: Future[None] | None = None  # in progress; it is put on `queue` when it completes
        self._write_start_s = 0.0
        self._displayed_chunk: ReceivedChunk | None = None

    def run(self) -> None:
        run = self._run
        try:
            display = run.open_display(self._widefield)
            with (
                closing(display),
                closing(self._store),
                self._store_executor,
                closing(ReconstructionUpdater(display.reconstruction)) as updater,
            ):
                reason = self._process_queue(display, updater)
            self._store.check_files()
            final_info = run.build_final_info(reason.state, reason.error, reason.stopped)
            self._write_final_files(final_info)
        except Exception as error:
            reason = describe_failure(error)
            final_info = run.build_final_info(reason.state, reason.error)
            with suppress(OSError):  # on a full disk this fails too; the sender and viewers still get the error
                write_info(run.directory, final_info)
        run.feedback.close("The run has failed.")
        _log_final_state(run.directory.name, final_info)
        run.close(final_info)
        self._workers.shutdown(wait=False, cancel_futures=True)

    def store_info(self) -> None:
        """Write the run's `info` without waiting for the queued frames. Any thread may call this."""
        # RuntimeError: the run is closing, which writes it too. OSError: the next write retries, and fails the run.
        with suppress(RuntimeError, OSError):
            self._store_executor.submit(self._store.write, (), ()).result()

    def _write_final_files(self, final_info: RunInfo) -> None:
        directory = self._run.directory
        if final_info.is_preview_only and final_info.is_ended_by_sender:  # otherwise a resume needs its counts
            shutil.rmtree(directory, ignore_errors=True)
            return
        write_info(directory, final_info)
        with suppress(StreamlocError):  # these files are optional
            feedback = self._run.feedback
            series = feedback.density_tracker.get_series(CHART_POINTS)
            write_feedback_record(directory, FeedbackRecord(feedback.goal, series))
            if (mean := self._widefield.compute_mean()) is not None:
                write_widefield(directory, mean, self._widefield.get_fiducial_positions())

    def _process_queue(self, display: Display, updater: ReconstructionUpdater) -> CloseReason:
        self._start_write(updater)  # marks the run as running
        while True:
            with suppress(Empty):
                item = self.queue.get(timeout=self._compute_write_delay_s())
                if isinstance(item, CloseReason):
                    self._start_write(updater).result()
                    return item
                if isinstance(item, ChunkJob):
                    self._process_job(item, display)
                elif isinstance(item, HeldChunkJob):
                    self._process_held_job(item, display)
                elif not isinstance(item, Future):
                    self._pending_events.append(item)
                elif item is self._write_task:
                    self._write_task = None
                    item.result()
            if self._compute_write_delay_s() == 0:
                self._start_write(updater)

    def _process_job(self, job: ChunkJob, display: Display) -> None:
        for future in job.results:
            result, batch = future.result()
            display.set_latest_result(result)
            if not job.is_provisional:
                self._collect_batch(batch, display, job.recorded)
            self._measure_density(result, batch)
        self._run.load_monitor.record_latency(job.received_s)
        self._receiver.release(job.received_chunk)
        if self._displayed_chunk and self._displayed_chunk.buffer is not None:
            self._receiver.pool.release(self._displayed_chunk.buffer)  # the display referenced it until now
        self._displayed_chunk = job.received_chunk

    def _process_held_job(self, job: HeldChunkJob, display: Display) -> None:
        provisional_job, (result, batch) = job.provisional_job, job.result.result()
        if provisional_job.received_chunk is self._displayed_chunk:
            display.set_latest_result(result)
        # Keep the time of the first analysis, so that the wait for the block is not charted as lag and a burst of fps.
        _, provisional_batch = provisional_job.results[0].result()
        frames = batch.frames | {"analyzed_s": provisional_batch.frames["analyzed_s"]}
        self._collect_batch(Batch(frames, batch.localizations), display, provisional_job.recorded)

    def _collect_batch(self, batch: Batch, display: Display, recorded: bool) -> None:
        """Count `batch`, and queue it for the next write, which stores its rows only if it is `recorded`."""
        if recorded:
            display.reconstruction.add(batch.localizations)
        self._pending_batches.append(PendingBatch(batch if recorded else None, self._run.record_batch(batch, recorded)))

    def _measure_density(self, result: ChunkResult, batch: Batch) -> None:
        info, feedback = self._run.info, self._run.feedback
        meter_options = feedback.goal.region, feedback.density_tracker.fits_overlaps
        if not self._meter or (self._meter.region, self._meter.fits_overlaps) != meter_options:
            self._meter = DensityMeter(info.camera, (info.height, info.width), *meter_options)
        if reading := self._meter.add(result, batch.frames["sent_s"], feedback.is_crowded):
            feedback.handle_reading(reading)

    def _compute_write_delay_s(self) -> float | None:
        """Return the time until `_start_write` is due, or None if nothing is pending."""
        if not (self._pending_batches or self._pending_events):
            return None
        is_writing = self._write_task and not self._write_task.done()
        return max(0, self._write_start_s + (MAX_STORE_DELAY_S if is_writing else STORE_INTERVAL_S) - time.monotonic())

    def _start_write(self, updater: ReconstructionUpdater) -> Future[None]:
        """Wait for the previous write and raise its error, if any. Then pass the pending data to the store's thread."""
        if self._write_task:
            self._write_task.result()
        if self._pending_batches:
            updater.schedule_update()
        task = self._store_executor.submit(self._store.write, self._pending_batches, self._pending_events)
        self._pending_batches, self._pending_events = [], []
        self._write_task, self._write_start_s = task, time.monotonic()
        task.add_done_callback(self.queue.put)
        return task
