"""The read interface of a run, which `LiveRun` and `ArchivedRun` implement."""

import math
import threading
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from streamloc.analysis import DriftSource
from streamloc.analysis.health_checks import MAX_LAG_S
from streamloc.analysis.tables import AXES
from streamloc.core.localizations import OPTIONAL_COLUMNS
from streamloc.io.runs.batch import Batch
from streamloc.io.runs.info import RESUME_FIELDS, RunInfo
from streamloc.io.runs.reader import StoredRun
from streamloc.live.feedback.status import FeedbackStatus
from streamloc.live.monitoring.analysis_worker import AnalysisWorker
from streamloc.live.monitoring.history import History, Series, Totals
from streamloc.live.monitoring.reports import Report, add_current_status
from streamloc.live.runs.batch_reader import BatchReader, LoadMonitor
from streamloc.live.runs.display import Display, Preview
from streamloc.live.runs.display_cache import DisplayCache, DisplayLoader
from streamloc.render.reconstruction import Reconstruction
from streamloc.wire.connection import Transport

IDLE_AFTER_S = 3.0  # without an analyzed frame for this long, the analysis has no backlog


@dataclass(frozen=True)
class RunSnapshot:
    """A run's state and counts at one instant. Frames that are counted only as offered are in the pipeline."""

    info: RunInfo
    totals: Totals
    frames_offered: int
    frames_analyzed: int
    frames_dropped: int
    frames_previewed: int
    localization_count: int
    recording: bool  # whether frames were accepted for storage, after which the PSF calibration is fixed
    transport: Transport | None


class Run(ABC):
    """What viewers read: the summary, history, analysis and images. Any thread may call the public methods."""

    def __init__(
        self,
        stored_run: StoredRun,
        info: RunInfo,
        display_cache: DisplayCache,
        load_monitor: LoadMonitor,
        drift_source: DriftSource,
    ) -> None:
        self.id = info.id
        self.directory: Path = stored_run.directory
        self.info = info
        self.drift_source = drift_source
        self.totals = Totals()
        self.reader = BatchReader(stored_run, load_monitor)
        self.display_loader = DisplayLoader(info, self.reader, display_cache)
        self._stored_run = stored_run
        self._columns: frozenset[str] = frozenset()  # the union over all counted batches
        area_um2 = math.prod(info.field_shape) * info.camera.pixel_size_nm**2 / 1e6
        self._history = History(info.started.timestamp(), area_um2)
        self._analysis_worker: AnalysisWorker | None = None
        self._analysis_lock = threading.Lock()

    @abstractmethod
    def get_snapshot(self) -> RunSnapshot: ...

    @abstractmethod
    def get_preview(self) -> Preview | None:
        """Return the latest analyzed frame, or None if there is none in memory. Raw frames are not stored."""

    @abstractmethod
    def _get_feedback_status(self) -> FeedbackStatus: ...

    @abstractmethod
    def _get_feedback_series(self, max_points: int) -> Series: ...

    @property
    def localization_count(self) -> int:
        return self.get_snapshot().localization_count

    @property
    def analysis_worker(self) -> AnalysisWorker:
        """Starts the analysis on first access. Every access raises its priority in the job queue."""
        with self._analysis_lock:
            if self._analysis_worker is None:
                self._analysis_worker = self._start_analysis()
            self._analysis_worker.last_access_s = time.monotonic()
            return self._analysis_worker

    @property
    def reconstruction(self) -> Reconstruction:
        """Blocks until the reconstruction has every stored localization, which may require reading from disk."""
        (display := self.get_display()).loaded.wait()
        return display.reconstruction

    def get_export_info(self) -> RunInfo:
        """Return the info to record with an export of the rows that are stored so far."""
        return self.info

    def get_display(self) -> Display:
        return self.display_loader.get_display(self.localization_count)

    def get_summary(self) -> dict[str, object]:
        """Return the JSON object of `GET /api/runs/ID`, which docs/http-api.md describes."""
        snapshot = self.get_snapshot()
        totals = snapshot.totals
        return {
            **snapshot.info.model_dump(mode="json", exclude={"format", "streamloc", *RESUME_FIELDS}),
            "id": self.id,
            "folder": str(self.directory),
            "frames_offered": snapshot.frames_offered,
            "frames_analyzed": snapshot.frames_analyzed,
            "frames_dropped": snapshot.frames_dropped,
            "frames_previewed": snapshot.frames_previewed,
            "localizations": snapshot.localization_count,
            "fiducial_localizations": totals.fiducial_row_count,
            "recording": snapshot.recording,
            "transport": snapshot.transport,
            "columns": [name for name in OPTIONAL_COLUMNS if name in self._columns],
            "rejected": {name: count for name, count in totals.status_counts.items() if name != "accepted"},
            "psf_sigma_nm": totals.psf_sigma_nm,
            "box": totals.box_size,
            "feedback": self._get_feedback_status(),
        }

    def get_analysis(self) -> Report:
        """Return the JSON object of `GET /api/runs/ID/analysis`, which docs/http-api.md describes."""
        totals = self.totals
        is_busy = self.info.state == "running" and time.time() - totals.time_s < IDLE_AFTER_S
        return add_current_status(self.analysis_worker.report, is_behind=is_busy and totals.latest_lag_s >= MAX_LAG_S)

    def get_history(self, max_points: int) -> Series:
        """Return the time series of the statistics, the drift and the feedback."""
        series = self._history.get_series(max_points)
        shifts = self.analysis_worker.drift.at(series["frame"]).T.tolist()
        drift_series = {f"drift_{axis}": shift for axis, shift in zip(AXES, shifts, strict=False)}
        return series | drift_series | self._get_feedback_series(max_points)

    def _start_analysis(self) -> AnalysisWorker:
        worker = AnalysisWorker(self.directory, self._stored_run.info, self.reader, self.drift_source)
        worker.start()
        return worker

    def _count_batch(self, batch: Batch) -> None:
        """Add `batch` to the totals and the history. Only one thread at a time may call this."""
        self._columns = self._columns.union(batch.localizations.columns)
        self.totals = self.totals.add_frames(batch.frames, len(batch.localizations))
        self._history.record(self.totals)
