"""Compute one run's drift, precision, resolution and findings on a thread that reads its stored batches."""

import logging
import math
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from streamloc.analysis import (
    BlinkMerger,
    Drift,
    DriftSource,
    DriftTracker,
    FrcTracker,
    HealthMonitor,
    NenaTracker,
    estimate_drift,
)
from streamloc.analysis.fiducials import Fiducials, FiducialTracker, find_fiducials
from streamloc.analysis.forecast import compute_precision_limit_nm, forecast_resolution
from streamloc.analysis.resolution import MIN_CHECKPOINT_FRAMES
from streamloc.analysis.tables import select_position_columns
from streamloc.core.errors import StreamlocError
from streamloc.core.localizations import Localizations
from streamloc.io.runs.batch import Batch, count_frames, to_statistics
from streamloc.io.runs.extras import ANALYSIS_FILE, read_extra, write_extra
from streamloc.io.runs.info import RunInfo
from streamloc.io.runs.laser_log import LaserLevelReader
from streamloc.live.monitoring import reports
from streamloc.live.monitoring.history import MAX_SAMPLES, CumulativeSeries
from streamloc.live.monitoring.job_queue import JobQueue
from streamloc.live.runs.batch_reader import BatchReader, ReaderStoppedError

MIN_FRC_BLINKS = 500
FRC_INTERVAL_S, NENA_INTERVAL_S = 5.0, 2.0
MAX_PENDING_BLINKS, MAX_PENDING_FRAMES = 200_000, 1024  # limits on the blinks buffered until their drift is estimated
MAX_ACTIVE_JOBS = 3  # concurrent analyses of closed runs; more than one, so that a long run does not block the rest

log = logging.getLogger(__name__)
_high_memory_lock = threading.Lock()  # serializes the memory-intensive steps of all runs
_job_queue = JobQueue(MAX_ACTIVE_JOBS)


class _JobDeferredError(Exception):
    """The run is closed and no slot is free: its analysis restarts when it gets one."""


class AnalysisWorker:
    """Any thread may read `drift` and `report`, which are replaced atomically. See docs/http-api.md for the report."""

    def __init__(
        self, run_directory: Path, info: RunInfo, reader: BatchReader, drift_source: DriftSource = "auto"
    ) -> None:
        self._drift_source = drift_source
        self.drift = Drift()
        self.fiducials: Fiducials | None = None  # set once all rows of a closed run have been read
        self.report: dict[str, Any] = {"frames": 0, "final": False, "error": None, "findings": []}
        self.report |= {
            "drift": reports.build_drift_report(self.drift, drift_source, refined=False),
            "nena": None,
            "frc": None,
            "blinks": None,
            "fiducials": None,
        }
        self.drift_revision = 0  # incremented when the applied drift changes
        self.done = threading.Event()
        self.last_access_s = time.monotonic()
        self._run_directory, self._info, self._reader = run_directory, info, reader
        self._blink_series, self._first_sent_s = CumulativeSeries(1), math.nan  # the blink count over time
        self._limit_nm = 0.0  # the finest resolution that the precision allows
        self._unverified_report: tuple[Drift, dict[str, Any]] | None = None  # of format 1, which counted fiducials
        self._fiducial_tracker, self._has_marked_rows = FiducialTracker(), False

    def start(self) -> None:
        """Load the saved report if it covers the whole run with this drift source, or start the analysis thread."""
        saved = read_extra(self._run_directory, ANALYSIS_FILE) if self._reader.closed.is_set() else {}
        with suppress(KeyError, TypeError, ValueError):
            is_complete = saved["frames"] == self._info.frames_analyzed and self._info.state != "running"
            if is_complete and saved["drift"].get("requested_source", "auto") == self._drift_source:
                drift = reports.parse_drift_report(saved["drift"])
                drift_report = reports.build_drift_report(drift, self._drift_source, refined=True)
                saved_state = drift, self.report | saved | {"drift": drift_report | saved["drift"]}
                if "fiducials" in saved:
                    self.drift, self.report = saved_state
                    self.done.set()
                    return
                self._unverified_report = saved_state
        self.resume()

    def resume(self) -> None:
        self._reader.start_thread(self._run_analysis)

    def _run_analysis(self) -> None:
        try:
            if not self._restore_unverified_report():
                self._finalize_report(self._process_batches())
        except _JobDeferredError:
            return
        except ReaderStoppedError:
            pass
        except Exception as error:  # the run and its reconstruction continue
            log.error("the analysis of %s failed", self._run_directory.name, exc_info=error)
            self._update_report(
                error=f"drift and resolution could not be measured ({error}): the localizations are not affected"
            )
        self.done.set()
        _job_queue.release_slot(self)

    def _restore_unverified_report(self) -> bool:
        """Restore a saved report of format 1 if the run has no fiducial, and return whether it was restored."""
        if not self._unverified_report:
            return False
        self._acquire_slot()
        (drift, report), self._unverified_report = self._unverified_report, None
        if find_fiducials(batch.localizations for batch in self._reader.iter_batches()).count:
            return False
        self._publish_drift(drift, refined=True)
        self.report = report | {"fiducials": {"count": 0, "localizations": 0}}
        return True

    def _acquire_slot(self) -> None:
        if self._reader.closed.is_set() and not _job_queue.try_acquire_slot(self):
            raise _JobDeferredError

    def _update_report(self, **changes: Any) -> None:
        self.report = self.report | changes

    def _process_batches(self) -> tuple[DriftTracker, FrcTracker | None]:
        """Analyze batches until the run is closed, and return the drift and FRC trackers.

        The FRC tracker is None if it received blinks corrected with the preliminary drift.
        """
        tracker = DriftTracker(self._drift_source)
        info, nena, frc, merger = self._info, NenaTracker(), FrcTracker(), BlinkMerger()
        health, laser_levels = HealthMonitor(info.camera, info.field_shape), LaserLevelReader(self._run_directory)
        pending_blinks: deque[Localizations] = deque()
        sums, frame_count, next_frc_s, next_nena_s, used_preliminary_drift = np.zeros(3), 0, 0.0, 0.0, False
        self._blink_series, self._first_sent_s = CumulativeSeries(1), math.nan
        self._fiducial_tracker = FiducialTracker()
        for batch in self._reader.iter_batches():
            self._acquire_slot()
            table, is_live = batch.localizations, not self._reader.closed.is_set()
            tracker.add(table)
            self._fiducial_tracker.add(table)
            self._has_marked_rows |= bool(table.is_fiducial.any())
            table = table.select_molecules()
            nena.add(table)
            self._publish_drift(tracker.current(), refined=False)
            if info.kind == "acquisition":  # an imported table has no pixel statistics
                health.add(to_statistics(batch.frames, laser_levels))
            blinks = merger.add(select_position_columns(table, "photons"))
            sums += reports.compute_blink_sums(blinks)
            self._record_blink_count(batch, int(sums[0]))
            pending_blinks.extend([blinks] if len(blinks) else [])
            last_corrected_frame = (
                max(self.drift.frames[-1], merger.complete_frame - MAX_PENDING_FRAMES) if self.drift.applied else np.inf
            )
            while pending_blinks and (
                pending_blinks[0]["last_frame"].max() <= last_corrected_frame
                or sum(map(len, pending_blinks)) > MAX_PENDING_BLINKS
            ):
                frc.add_blinks(self.drift.apply(pending_blinks.popleft()))
            used_preliminary_drift |= self.drift.applied
            frame_count += count_frames(batch.frames)
            self._update_report(
                frames=frame_count,
                findings=reports.build_finding_reports(health, is_live),
                blinks=reports.build_blink_report(sums),
            )
            if time.monotonic() > next_nena_s:
                next_nena_s = time.monotonic() + NENA_INTERVAL_S
                self._update_nena(nena)
            if (
                is_live
                and frame_count >= MIN_CHECKPOINT_FRAMES
                and time.monotonic() > next_frc_s
                and self._update_frc(frc)
            ):
                next_frc_s = time.monotonic() + FRC_INTERVAL_S
        self._acquire_slot()
        if len(remaining_blinks := merger.unfinished()):
            sums += reports.compute_blink_sums(remaining_blinks)
            frc.add_blinks(remaining_blinks)
        self._update_nena(nena)
        self._update_report(
            blinks=reports.build_blink_report(sums),
            findings=reports.build_finding_reports(health, False),
        )
        return tracker, None if used_preliminary_drift else frc

    def _finalize_report(self, trackers: tuple[DriftTracker, FrcTracker | None]) -> None:
        tracker, frc = trackers
        with _high_memory_lock:
            self._publish_drift(tracker.refined(), refined=True)
        fiducials = self.fiducials = self._fiducial_tracker.find_fiducials()
        self._fiducial_tracker = FiducialTracker()  # releases its memory
        if fiducials.count or self._has_marked_rows:
            self._remeasure_molecules(fiducials)
            frc = None
        else:
            self._update_report(fiducials={"count": 0, "localizations": 0})
        if self.drift.applied or not frc:
            frc = FrcTracker()
            for batch in self._reader.iter_batches():
                frc.add(self.drift.apply(fiducials.mark_rows(batch.localizations)))
        self._update_frc(frc)
        with suppress(StreamlocError):  # the report can be recomputed
            write_extra(self._run_directory, ANALYSIS_FILE, self.report | {"final": True})
        self._update_report(final=True)

    def _remeasure_molecules(self, fiducials: Fiducials) -> None:
        """Report NeNA and the blinks without the run's `fiducials`, which may differ from the stored marks."""
        nena, merger, sums = NenaTracker(), BlinkMerger(), np.zeros(3)
        fiducial_row_count = 0
        for batch in self._reader.iter_batches():
            table = fiducials.mark_rows(batch.localizations).select_molecules()
            fiducial_row_count += len(batch.localizations) - len(table)
            nena.add(table)
            sums += reports.compute_blink_sums(merger.add(select_position_columns(table, "photons")))
        if len(remaining_blinks := merger.unfinished()):
            sums += reports.compute_blink_sums(remaining_blinks)
        self._update_nena(nena)
        self._update_report(
            blinks=reports.build_blink_report(sums),
            fiducials={"count": fiducials.count, "localizations": fiducial_row_count},
        )

    def _publish_drift(self, drift: Drift, refined: bool) -> None:
        changed = (drift.applied or self.drift.applied) and (refined or drift.frames[-1] != self.drift.frames[-1])
        self.drift = drift if refined else replace(drift, lost=())  # lost intervals are known only for a complete run
        self.drift_revision += bool(changed)
        self._update_report(drift=reports.build_drift_report(self.drift, self._drift_source, refined))

    def _record_blink_count(self, batch: Batch, blink_count: int) -> None:
        if math.isnan(self._first_sent_s):
            self._first_sent_s = float(batch.frames["sent_s"][0])
        self._blink_series.record(float(batch.frames["sent_s"][-1]) - self._first_sent_s, [blink_count])

    def _update_nena(self, tracker: NenaTracker) -> None:
        nena = tracker.result()
        self._limit_nm = compute_precision_limit_nm(nena, tracker.reported_precision_nm)
        self._update_report(nena=reports.build_nena_report(nena))

    def _update_frc(self, tracker: FrcTracker) -> bool:
        """Update the report's resolution. Return False if there are fewer than `MIN_FRC_BLINKS` blinks."""
        times_s, blink_counts = self._blink_series.resample(MAX_SAMPLES).T
        if blink_counts[-1] < MIN_FRC_BLINKS:
            return False
        with _high_memory_lock:
            frc = tracker.result()
        forecasts = []
        if self._info.kind == "acquisition":  # an imported table has no timestamps
            forecasts = forecast_resolution(frc, times_s, blink_counts, self._limit_nm, self.drift.error_nm or 0)
        self._update_report(frc=reports.build_frc_report(frc, self._limit_nm, forecasts))
        return True


def warm_up() -> None:
    """Compile or load the kernels now: compilation holds the GIL, and would stall a run's frames."""
    rng = np.random.default_rng(0)
    x, y = (rng.uniform(0, 2000, (30, 2))[rng.integers(30, size=1500)] + rng.normal(0, 5, (1500, 2))).T
    estimate_drift(Localizations({"frame": np.arange(1500) // 4, "x_nm": x, "y_nm": y}))
    FrcTracker().result()
