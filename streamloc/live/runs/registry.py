"""List the runs in an analyzer's directory, and open new and resumed runs with their microscope's set-up."""

import logging
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

from streamloc.analysis import DriftSource
from streamloc.core.errors import InputError
from streamloc.core.placement import Placement
from streamloc.execution.dask_offload import MAX_OFFLOADED_CHUNKS, ClusterMonitor, OffloadingLocalizer
from streamloc.execution.pipeline import Pipeline
from streamloc.io.runs.directory_lock import DirectoryLock
from streamloc.io.runs.info import INFO_FILE, RunInfo, read_info, write_info
from streamloc.io.runs.reader import StoredRun
from streamloc.io.runs.writer import create_run_directory, find_run, sync_segments
from streamloc.live.feedback.loop import FeedbackLoop, check_region
from streamloc.live.feedback.record import find_logged_goal
from streamloc.live.ingest.session import Session, build_ended_message
from streamloc.live.monitoring.refusal_counter import RefusalCounter
from streamloc.live.runs.archived_run import UNCLOSED_RUN_MESSAGE, ArchivedRun
from streamloc.live.runs.batch_reader import LoadMonitor
from streamloc.live.runs.display_cache import DisplayCache
from streamloc.live.runs.live_run import LiveRun
from streamloc.live.runs.microscope_state import PreviewPeriod
from streamloc.live.runs.psf_store import PsfStore, deserialize_run_settings, serialize_run_settings
from streamloc.live.runs.run import Run
from streamloc.live.runs.setup_store import SetupStore
from streamloc.localization.scene_estimation import check_psf_placement
from streamloc.localization.settings import Settings
from streamloc.wire.messages import Ended, Hello, ProtocolError

log = logging.getLogger(__name__)


def check_same_run(hello: Hello, microscope: str | None, sender_digest: str | None, info: RunInfo) -> None:
    """Raise `ProtocolError` unless `hello`, `microscope` and `sender_digest` match the run that `info` describes."""
    if info.microscope != microscope:
        raise ProtocolError("refused", f"run {hello.run} is another microscope's: choose a new run id")
    if (hello.camera, hello.height, hello.width) != (info.camera, info.height, info.width):
        raise ProtocolError("refused", f"run {info.id} has another camera or frame shape: choose a new run id")
    if hello.name != info.name or info.sender_digest not in (None, sender_digest):
        raise ProtocolError("refused", f"run {hello.run} is another sender's: choose a new run id")


def _sort_by_start_time(runs: dict[str, Run]) -> dict[str, Run]:
    return dict(sorted(runs.items(), key=lambda item: item[1].info.started))


def _find_suspended_run_ids(runs: Iterable[Run]) -> Iterator[str]:
    """Yield the runs that were open when the analyzer stopped, and that no completed acquisition has followed."""
    completed_microscopes = set()
    for run in reversed([run for run in runs if run.info.kind == "acquisition"]):
        if not (run.info.stopped or run.info.error == UNCLOSED_RUN_MESSAGE):
            completed_microscopes.add(run.info.microscope)
        elif run.info.microscope not in completed_microscopes:
            yield run.id


class RunRegistry:
    """`microscope` is the name of a sender's key. None means all microscopes in a query, and local for a sender."""

    def __init__(
        self,
        runs_directory: Path,
        settings: Settings,
        worker_count: int,
        cluster_monitor: ClusterMonitor | None,
        drift_source: DriftSource = "auto",
    ) -> None:
        self.runs_directory = runs_directory
        self.directory_lock = DirectoryLock(runs_directory)
        self.load_monitor = LoadMonitor()
        self.refusals = RefusalCounter()
        self.psf_store = PsfStore(runs_directory, settings.psf)
        self.setups = SetupStore(runs_directory, settings)
        self.unreadable_psfs: frozenset[str] = frozenset()
        self.launch_time_s = time.time()
        self._suspended_run_ids: frozenset[str] = frozenset()
        self._runs: dict[str, Run] = {}  # copy-on-write, so that any thread may read it without the lock
        self._ignored_directories: set[Path] = set()  # of the runs that `remove_run` removed
        self._unreadable_directories: set[Path] = set()  # each scan retries them, but only the first logs a warning
        self._preview_lock = threading.Lock()
        self._lock = threading.Lock()
        self._worker_count, self._cluster_monitor = worker_count, cluster_monitor
        self._display_cache = DisplayCache()
        self._drift_source = drift_source

    @property
    def runs(self) -> dict[str, Run]:
        """The runs by id, oldest first, except closed ones that only previewed."""
        return {
            key: run for key, run in self._runs.items() if run.info.state == "running" or not run.info.is_preview_only
        }

    def get_visible_runs(self, microscope: str | None) -> dict[str, Run]:
        return {key: run for key, run in self.runs.items() if microscope in (None, run.info.microscope)}

    def list_live_runs(self, microscope: str | None = None) -> list[LiveRun]:
        return [run for run in self.get_visible_runs(microscope).values() if isinstance(run, LiveRun)]

    def is_previewed(self, run: Run) -> bool:
        return run.info.state == "running" and self.setups.get_state(run.info.microscope).previewing

    def list_suspended_runs(self, microscope: str | None) -> list[Run]:
        """Return the runs that the previous launch left open, until their microscope begins another run."""
        runs = [run for run in self._runs.values() if run.id in self._suspended_run_ids]
        return [run for run in runs if microscope in (None, run.info.microscope)]

    def list_unreadable_psfs(self, microscope: str | None) -> list[str]:
        """Return the calibrations that were unreadable at launch, and are still selected."""
        selected = {state.settings.psf for state in self.setups.select_states(microscope).values()}
        return sorted(path for path in self.unreadable_psfs if path in selected)

    def restore(self) -> None:
        """Register the stored runs and restore the set-ups. Call once, with the directory locked."""
        self.scan_directory()
        self._suspended_run_ids = frozenset(_find_suspended_run_ids(self._runs.values()))
        self.setups.restore(self._suspended_run_ids)

    def scan_directory(self) -> None:
        """Register new run directories, and remove the runs whose directories were deleted."""
        directories = {path.parent for path in self.runs_directory.glob(f"*/{INFO_FILE}")}
        known_directories = {run.directory for run in self._runs.values()}
        for run in self._runs.values():
            if run.directory not in directories and run.info.state != "running" and not run.directory.exists():
                self._unregister_run(run.id)
        for directory in sorted(directories - known_directories - self._ignored_directories):
            try:
                self._add_archived_run(
                    ArchivedRun(StoredRun(directory), self._display_cache, self.load_monitor, self._drift_source)
                )
            except (InputError, OSError) as error:
                if directory not in self._unreadable_directories:
                    self._unreadable_directories.add(directory)
                    log.warning("skipped a run directory that cannot be read: %s", error)

    def open_session(self, hello: Hello, microscope: str | None, sender_digest: str | None) -> Session | Ended:
        """Begin a run, or resume it from its directory. Return `Ended` if its sender has already finished it."""
        self.directory_lock.acquire()
        directory = find_run(self.runs_directory, hello.run)
        state = self.setups.get_state(microscope)
        settings = state.settings
        if directory:
            info = read_info(directory)
            check_same_run(hello, microscope, sender_digest, info)
            if info.is_ended_by_sender:
                return build_ended_message(info, directory)
            write_info(directory, info)  # if the disk is still full, this fails before the whole run is read
            sync_segments(directory)
            # A resumed run keeps its own settings.
            settings = deserialize_run_settings(info.latest_settings, directory)
        # Each run has its own workers, so the operating system divides the cores and no run queues behind another.
        offload = OffloadingLocalizer(self._cluster_monitor, self._worker_count) if self._cluster_monitor else None
        workers = ThreadPoolExecutor(self._worker_count + (MAX_OFFLOADED_CHUNKS if offload else 0), "streamloc-worker")
        pipeline = Pipeline(hello.camera, settings, workers, localizer=offload)
        check_psf_placement(Placement.from_tags(hello.source), settings)
        check_region(hello.goal, hello)
        stored = StoredRun(directory or self._create_run_directory(hello, microscope, sender_digest, settings))
        # Switch to the run's own copy of the calibration.
        pipeline.update_settings(deserialize_run_settings(stored.info.latest_settings, stored.directory))
        run = LiveRun(
            stored, self._display_cache, self.load_monitor, FeedbackLoop(hello, stored.info), self._drift_source
        )
        goal = (find_logged_goal(stored.laser_log()) or hello.goal) if directory else state.resolve_goal(hello)
        session = Session(hello, run, pipeline, workers, state, is_resumed=directory is not None)
        if goal != hello.goal:
            run.feedback.set_goal(goal)  # logs it, for a resume
        with self._preview_lock:
            had_preview = state.preview is not None
            state.update_preview(run, is_resumed=directory is not None)
            should_arm = hello.armed and hello.laser and not goal.paint and not state.previewing
            if should_arm and not directory:  # a resumed run is armed only by a user
                run.feedback.arm()
            self._add_live_run(run)
            if not directory:
                self._suspended_run_ids -= {
                    each.id for each in self._runs.values() if each.info.microscope == microscope
                }
        if had_preview:
            self.setups.save()
        self.refusals.clear_sender_refusals(microscope, hello.name)
        self.unreadable_psfs -= {settings.psf}
        return session

    def set_previewing(self, enabled: bool, microscope: str | None = None) -> None:
        """Switch preview without any disk access. Call `setups.save` afterwards."""
        with self._preview_lock:
            open_runs = [run for run in self.list_live_runs(microscope) if run.info.state == "running"]
            preview = PreviewPeriod(open_runs) if enabled else None
            for state in self.setups.select_states(microscope).values():
                state.preview = preview
        for run in self.list_live_runs(microscope) if enabled else ():
            run.feedback.turn_off_if_armed("Feedback is disarmed during Preview, to avoid bleaching the sample.")

    def remove_run(self, run_id: str) -> None:
        """Remove a run from the list until the analyzer restarts."""
        if (run := self._runs.get(run_id)) and run.directory.exists():
            self._ignored_directories.add(run.directory)
        self._unregister_run(run_id)

    def close(self) -> None:
        for run in (runs := self._runs.values()):
            run.reader.stop()
        for run in runs:
            run.reader.join()

    def _unregister_run(self, run_id: str) -> None:
        with self._lock:
            run, self._runs = self._runs.get(run_id), {key: run for key, run in self._runs.items() if key != run_id}
        if run:
            run.reader.stop()
            run.reader.join()  # closes its files

    def _add_archived_run(self, run: ArchivedRun) -> None:
        with self._lock:
            if any(other.directory == run.directory for other in self._runs.values()):
                return
            if run.id in self._runs:  # a copy of another run's directory
                run.id = f"{run.id}~{len(self._runs)}"
            self._runs = _sort_by_start_time(self._runs | {run.id: run})

    def _add_live_run(self, run: LiveRun) -> None:
        """Register `run`, replacing any earlier object for its directory or id."""
        with self._lock:
            replaced = [
                other for other in self._runs.values() if other.directory == run.directory or other.id == run.id
            ]
            for other in replaced:
                other.reader.stop()
            others = {run_id: other for run_id, other in self._runs.items() if other not in replaced}
            self._runs = _sort_by_start_time(others | {run.id: run})

    def _create_run_directory(
        self, hello: Hello, microscope: str | None, sender_digest: str | None, settings: Settings
    ) -> Path:
        info = RunInfo(
            id=hello.run,
            name=hello.name,
            microscope=microscope,
            started=datetime.now().astimezone(),
            width=hello.width,
            height=hello.height,
            camera=hello.camera,
            settings={},
            source=hello.source,
            sender_digest=sender_digest,
        )
        directory = create_run_directory(self.runs_directory, info)
        try:
            recorded, psf = serialize_run_settings(settings, directory)
            write_info(directory, info.model_copy(update={"settings": recorded, "psf": psf}))
        except Exception as error:
            shutil.rmtree(directory, ignore_errors=True)  # the sender retries, and each attempt has another name
            if isinstance(error.__cause__, OSError):  # from copying the calibration
                raise error.__cause__ from None
            raise
        return directory
