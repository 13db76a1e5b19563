"""A run that a sender began or resumed on this analyzer: its frame counts, settings changes and feedback loop."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import override

from streamloc.analysis import DriftSource
from streamloc.core.errors import InputError
from streamloc.export.provenance import describe_psf
from streamloc.io.runs.batch import Batch
from streamloc.io.runs.info import RunInfo, RunState, SettingsChange
from streamloc.io.runs.reader import StoredRun
from streamloc.live.feedback.loop import FeedbackLoop
from streamloc.live.feedback.status import FeedbackStatus
from streamloc.live.monitoring.history import Series, Totals
from streamloc.live.runs.batch_reader import LoadMonitor
from streamloc.live.runs.display import Display, Preview, WidefieldAccumulator
from streamloc.live.runs.display_cache import DisplayCache
from streamloc.live.runs.psf_store import serialize_run_settings
from streamloc.live.runs.run import Run, RunSnapshot
from streamloc.localization.settings import Settings
from streamloc.wire.connection import Transport


@dataclass(frozen=True)
class StoredProgress:
    """The recorded and the previewed frames of a run, up to `next_frame`."""

    totals: Totals
    previewed_count: int
    preview_end_frame: int

    @property
    def next_frame(self) -> int:
        return max(self.totals.next_frame, self.preview_end_frame)

    def apply_counts(self, info: RunInfo) -> RunInfo:
        counts = {
            "frames_offered": self.next_frame,
            "frames_analyzed": self.totals.frame_count,
            "frames_previewed": self.previewed_count,
            "localizations": self.totals.localization_count,
            "preview_end_frame": self.preview_end_frame,
        }
        return info.model_copy(update=counts)


def _clamp_changes(changes: tuple[SettingsChange, ...], resume_frame: int) -> tuple[SettingsChange, ...]:
    """Move the changes after `resume_frame` to it, since the replayed frames are analyzed with the latest settings."""
    earlier = tuple(change for change in changes if change.frame < resume_frame)
    if len(earlier) == len(changes):
        return changes
    return (*earlier, SettingsChange(frame=resume_frame, settings=changes[-1].settings))


class LiveRun(Run):
    """The ingest thread records offered frames, the collector records results, and requests change the settings.

    It remains a `LiveRun` after `close`, until the analyzer stops.
    """

    def __init__(
        self,
        stored_run: StoredRun,
        display_cache: DisplayCache,
        load_monitor: LoadMonitor,
        feedback: FeedbackLoop,
        drift_source: DriftSource,
    ) -> None:
        info = stored_run.info.model_copy(update={"state": "running", "error": None, "stopped": False})
        super().__init__(stored_run, info, display_cache, load_monitor, drift_source)
        self.feedback = feedback
        self.load_monitor = load_monitor
        self.store_info: Callable[[], None] = lambda: None  # returns once `info` is on the disk; the session sets it
        self.transport: Transport | None = None  # of the latest connection
        for batch in stored_run.batches():  # only a resumed run has any
            self._count_batch(batch)
        self.previewed_count, self._preview_end_frame = info.frames_previewed, info.preview_end_frame
        self.mark_stored(self._get_progress())
        self.offered_count = self.stored.next_frame
        self.info = info.model_copy(update={"changes": _clamp_changes(info.changes, self.offered_count)})
        self._accepted_count = self.previewed_count + self.totals.frame_count
        self._recording = self.totals.frame_count > 0
        self._lock = threading.Lock()

    @override
    def get_snapshot(self) -> RunSnapshot:
        with self._lock:
            totals = self.totals
            return RunSnapshot(
                info=self.info,
                totals=totals,
                frames_offered=self.offered_count,
                frames_analyzed=totals.frame_count,
                frames_dropped=self.offered_count - self._accepted_count,
                frames_previewed=self.previewed_count,
                localization_count=totals.localization_count,
                recording=self._recording,
                transport=self.transport,
            )

    @override
    def get_preview(self) -> Preview | None:
        return display.get_preview() if (display := self.display_loader.get_loaded_display()) else None

    @override
    def get_export_info(self) -> RunInfo:
        return self.stored.apply_counts(info) if (info := self.info).state == "running" else info

    def open_display(self, widefield: WidefieldAccumulator) -> Display:
        """Return the display for the collector to fill, with the stored localizations added. Start the analysis."""
        display = self.get_display()
        if self.stored.totals.frame_count:
            for batch in self._stored_run.batches():
                display.reconstruction.add(batch.localizations)
                display.reconstruction.apply_pending_updates()
        display.widefield = widefield
        display.loaded.set()
        _ = self.analysis_worker
        return display

    def record_offered_frames(self, stop: int, accepted_count: int = 0, recorded: bool = False) -> dict[str, object]:
        """Count the frames below `stop` as offered. Of the new ones, all but `accepted_count` were dropped.

        Return the settings for the accepted frames. `recorded` is False if they are only previewed.
        """
        with self._lock:
            self.offered_count = stop
            if self.info.state == "running":
                self._accepted_count += accepted_count
                self._recording |= recorded and accepted_count > 0
            return self.info.latest_settings

    def record_batch(self, batch: Batch, recorded: bool) -> StoredProgress:
        """Count an analyzed `batch`, as previewed unless it is `recorded`. Return the argument for `mark_stored`."""
        if recorded:
            self._count_batch(batch)
        else:
            self.previewed_count += len(batch.frames["frame"])
            self._preview_end_frame = int(batch.frames["frame"][-1]) + 1
        return self._get_progress()

    def mark_stored(self, progress: StoredProgress) -> None:
        """Record that the frames of `progress` are on disk, so that readers see them and the sender may free them."""
        self.reader.stored_frame_count = progress.totals.frame_count
        self.stored = progress

    def change_settings(self, settings: Settings) -> None:
        """Apply `settings` from the first frame that has not arrived yet, and store the change."""
        psf = self.info.psf
        serialized = settings.model_dump(mode="json") | {"psf": self.info.settings.get("psf")}
        changes_psf = (settings.psf and describe_psf(Path(settings.psf)).sha256) != (psf and psf.sha256)
        if changes_psf:
            self._check_not_recording()
            serialized, psf = serialize_run_settings(settings, self.directory)
        with self._lock:
            self.check_open()
            if changes_psf:
                self._check_not_recording()  # frames may have arrived while the calibration was copied
                self.info = self.info.model_copy(update={"settings": serialized, "changes": (), "psf": psf})
            elif serialized != self.info.latest_settings:
                earlier_changes = [change for change in self.info.changes if change.frame < self.offered_count]
                changes = (*earlier_changes, SettingsChange(frame=self.offered_count, settings=serialized))
                self.info = self.info.model_copy(update={"changes": changes})
        self.feedback.set_overlap_mode(serialized["overlaps"] == "fit")
        self.store_info()

    def check_open(self) -> None:
        if self.info.state != "running":
            raise InputError("this run is over, and its frames are not kept: localize the saved movie again instead")

    def build_final_info(self, state: RunState, error: str | None, stopped: bool = False) -> RunInfo:
        """Return the content of `run.json` for a run that closes now with `state`."""
        updates = {"state": state, "error": error, "stopped": stopped, "frames_offered": self.offered_count}
        return self.stored.apply_counts(self.info).model_copy(update=updates)

    def close(self, final_info: RunInfo) -> None:
        """Publish `final_info`. Frames that were neither stored nor previewed now count as dropped."""
        with self._lock:
            self.info, self.totals = final_info, self.stored.totals
            self.previewed_count = self.stored.previewed_count
            self._accepted_count = self.totals.frame_count + self.previewed_count
        self.store_info = lambda: None  # release the collector, which holds the sender's shared memory
        self.reader.closed.set()
        if display := self.display_loader.get_loaded_display():
            display.loaded.set()  # the run may have failed before `open_display` set it

    @override
    def _get_feedback_status(self) -> FeedbackStatus:
        return self.feedback.get_status()

    @override
    def _get_feedback_series(self, max_points: int) -> Series:
        return self.feedback.density_tracker.get_series(max_points)

    def _get_progress(self) -> StoredProgress:
        return StoredProgress(self.totals, self.previewed_count, self._preview_end_frame)

    def _check_not_recording(self) -> None:
        if self._recording:  # either every row has z or none has, and the calibration defines z = 0
            raise InputError(
                "a run that is recording keeps its PSF calibration, or stays 2D: choose one for the next run"
            )
