"""A read-only run that was found on disk: an acquisition from an earlier launch, or an imported table."""

from functools import cached_property
from typing import override

from streamloc.analysis import DriftSource
from streamloc.io.runs.reader import StoredRun
from streamloc.live.feedback.laser_tracker import LaserTracker, replay_laser_log
from streamloc.live.feedback.record import FeedbackRecord, read_feedback_record
from streamloc.live.feedback.status import FeedbackStatus, build_ended_status
from streamloc.live.monitoring.analysis_worker import AnalysisWorker
from streamloc.live.monitoring.history import Series
from streamloc.live.runs.batch_reader import LoadMonitor
from streamloc.live.runs.display_cache import DisplayCache
from streamloc.live.runs.run import Run, RunSnapshot

UNCLOSED_RUN_MESSAGE = "the analyzer stopped without closing the run: every frame that it had stored is available"
HISTORY_BATCH_COUNT = 500  # the batches are read in about this many groups, which sets the history's resolution


class ArchivedRun(Run):
    """If it was closed, its batches are not read until a viewer requests the history, the analysis or an image."""

    def __init__(
        self, stored_run: StoredRun, display_cache: DisplayCache, load_monitor: LoadMonitor, drift_source: DriftSource
    ) -> None:
        info = stored_run.read_counted_info()
        if info.state == "running":
            info = info.model_copy(update={"state": "interrupted", "error": UNCLOSED_RUN_MESSAGE})
        super().__init__(stored_run, info, display_cache, load_monitor, drift_source)
        self.reader.closed.set()

    @override
    def get_snapshot(self) -> RunSnapshot:
        info = self.info
        return RunSnapshot(
            info=info,
            totals=self.totals,  # incomplete until the batches are counted
            frames_offered=info.frames_offered,
            frames_analyzed=info.frames_analyzed,
            frames_dropped=info.frames_dropped,
            frames_previewed=info.frames_previewed,
            localization_count=info.localizations,
            recording=False,
            transport=None,
        )

    @override
    def get_preview(self) -> None:
        return None

    @cached_property
    def _feedback_record(self) -> FeedbackRecord:
        return read_feedback_record(self.directory)

    @cached_property
    def _lost_laser(self) -> LaserTracker:
        return replay_laser_log(self._stored_run.laser_log() if self.info.state == "interrupted" else [])

    @override
    def _get_feedback_status(self) -> FeedbackStatus:
        return build_ended_status(self._feedback_record.goal, self.info, self._lost_laser)

    @override
    def _get_feedback_series(self, max_points: int) -> Series:
        return self._feedback_record.series

    @override
    def _start_analysis(self) -> AnalysisWorker:
        self.reader.start_thread(self._count_stored_batches)
        return super()._start_analysis()

    def _count_stored_batches(self) -> None:
        for batch in self.reader.iter_batches(max_frames=max(self.info.frames_analyzed // HISTORY_BATCH_COUNT, 1)):
            self._count_batch(batch)
