"""Detect new acquisitions under a directory, and stream their frames while they are written."""

import logging
import math
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from queue import SimpleQueue

from streamloc.bridge.destination import Destination
from streamloc.bridge.directory_scanner import DirectoryScanner, FileVersion
from streamloc.bridge.frame_router import FrameRouter
from streamloc.bridge.incremental_reader import IncompleteStackError, IncrementalStackReader
from streamloc.bridge.metadata import UNKNOWN_AGE_S, parse_acquisition_time
from streamloc.bridge.stack_registry import StackRegistry
from streamloc.core.errors import InputError

POLL_INTERVAL_S = 0.01
MIN_SCAN_INTERVAL_S = 0.05  # the interval is at least 10 times the duration of the last scan
MAX_BATCH_FRAMES = 32  # frames read from one file before checking for new files and ended runs
IDLE_TIMEOUT_S = 5  # an unclosed acquisition ends once a later one has a frame this much newer than its last
MISSING_FILE_TIMEOUT_S = 10  # time for a scan to find a renamed stack, before its run ends
MAX_LIVE_AGE_S = 10  # a stack may control the laser only if its newest frame is at most this old when it is found

log = logging.getLogger(__name__)


@dataclass
class _StackState:
    caught_up_time: float = -math.inf  # when the stack last had no unread frames
    missing_since: float | None = None
    is_live: bool | None = None  # determined at the first frame


class _Acquisition:
    """The stacks in one directory. Micro-Manager creates a directory per acquisition, and a stack per position."""

    def __init__(self, directory: Path, destination: Destination) -> None:
        self.name = (directory.parent if directory.name == "Full resolution" else directory).name  # NDTiff 2 layout
        self.router = FrameRouter(destination, self.name)
        self.stacks: dict[IncrementalStackReader, _StackState] = {}
        self.last_frame_time = time.monotonic()
        self._destination = destination
        self._denied_paths: set[Path] = set()

    def is_in_directory(self, directory: Path) -> bool:
        return any(stack.first_path.parent == directory and stack.is_present() for stack in self.stacks)

    def send_new_frames(self) -> bool:
        """Send each stack's new frames, stopping at the first stack that fills a batch. Return whether one did.

        A backlog is thus processed one stack at a time, which keeps few runs open.
        """
        for stack, state in list(self.stacks.items()):
            try:
                if self._send_batch(stack, state):
                    return True
            except PermissionError:  # on Windows, a virus scanner or a backup can lock a file briefly
                if stack.path not in self._denied_paths:
                    log.warning("waiting for permission to read %s", stack.path)
                    self._denied_paths.add(stack.path)
            except FileNotFoundError as error:
                state.missing_since = state.missing_since or time.monotonic()
                if time.monotonic() - state.missing_since > MISSING_FILE_TIMEOUT_S:
                    if stack.fingerprint:  # otherwise no frame was read, and a renamed stack is read from its start
                        self._destination.record_error(self.name, error)
                    del self.stacks[stack]
            except (InputError, OSError) as error:
                self._destination.record_error(self.name, error)
                stack.finished, stack.is_invalid = True, not isinstance(error, IncompleteStackError)
            if stack.finished:
                del self.stacks[stack]
        return False

    def _send_batch(self, stack: IncrementalStackReader, state: _StackState) -> bool:
        """Send up to `MAX_BATCH_FRAMES` frames from `stack`. Return True if the batch was full."""
        frame_count, read_time = 0, time.monotonic()
        with closing(stack.iter_new_frames()) as frames:
            for pixels, tags in islice(frames, MAX_BATCH_FRAMES):
                if state.is_live is None:
                    state.is_live = self._may_control_laser(stack)
                # Upper bound on the age: the frame was written after the stack last had no unread frames.
                age_s = time.monotonic() - state.caught_up_time
                # With a laser, Micro-Manager runs on this computer, so its timestamps are from the same clock.
                if self._destination.laser and (acquisition_time := parse_acquisition_time(tags)):
                    age_s = max(age_s, time.time() - acquisition_time)
                self.router.send(pixels, tags, age_s=min(age_s, UNKNOWN_AGE_S), file=stack, is_live=state.is_live)
                self.last_frame_time = time.monotonic()
                frame_count += 1
        state.missing_since = None
        if frame_count < MAX_BATCH_FRAMES:
            state.caught_up_time = read_time
        return frame_count == MAX_BATCH_FRAMES

    def _may_control_laser(self, stack: IncrementalStackReader) -> bool:
        """Return whether there is a laser and `stack` is being acquired now, as opposed to copied, moved or stalled."""
        if not self._destination.laser:
            return False
        with suppress(OSError):
            if not stack.is_closed():
                frame_time = parse_acquisition_time(stack.read_latest_tags()) or stack.path.stat().st_mtime
                if abs(time.time() - frame_time) <= MAX_LIVE_AGE_S:
                    return True
        log.warning("%s is not being acquired now, so it is analyzed without the laser", stack.first_path)
        return False


class DirectoryWatcher:
    """Streams the acquisitions under `root` from their first frame: those in progress at startup, and later ones."""

    def __init__(self, root: Path, destination: Destination) -> None:
        if not root.is_dir():
            raise InputError(f"{root} is not a directory: pass the one in which Micro-Manager saves acquisitions")
        destination.on_disk = True
        self._destination = destination
        self._scanner, self._registry = DirectoryScanner(root), StackRegistry()
        self._scan_results: SimpleQueue[dict[Path, FileVersion]] = SimpleQueue()
        self._pending_files: dict[Path, FileVersion] = {}
        self._acquisitions: list[_Acquisition] = []  # oldest first
        for path, version in self._scanner.list_changed_files().items():
            if stack := self._registry.register_existing_file(path, version):
                self._follow_stack(stack)

    def run(self, stop: threading.Event) -> None:
        """Stream frames until `stop` is set. Set `stop` on exit, which also ends the scan thread."""
        threading.Thread(target=self._scan_for_changes, args=(stop,), name="streamloc-scan", daemon=True).start()
        try:
            while not stop.is_set():
                self._register_changed_files()
                if not any(acquisition.send_new_frames() for acquisition in self._acquisitions):
                    time.sleep(POLL_INTERVAL_S)
                self._end_inactive_acquisitions()
        finally:
            stop.set()
            for acquisition in self._acquisitions:
                acquisition.router.end_runs()
                self._destination.log_status(f"Stopped following {acquisition.name} before its end")

    def _register_changed_files(self) -> None:
        while not self._scan_results.empty():
            self._pending_files |= self._scan_results.get()
        for path, version in list(self._pending_files.items()):
            with suppress(OSError):  # a locked file stays pending
                if stack := self._registry.register_file(path, version):
                    self._follow_stack(stack)
                del self._pending_files[path]

    def _follow_stack(self, stack: IncrementalStackReader) -> None:
        if any(stack in acquisition.stacks for acquisition in self._acquisitions):
            return
        directory = stack.first_path.parent
        acquisition = next((each for each in self._acquisitions if each.is_in_directory(directory)), None)
        if not acquisition:
            self._acquisitions.append(acquisition := _Acquisition(directory, self._destination))
        acquisition.stacks[stack] = _StackState()

    def _end_inactive_acquisitions(self) -> None:
        latest_frame_time = -math.inf
        for acquisition in self._acquisitions[::-1]:
            # Keep reading the stacks after a crash or a long pause: any further frames start a new run.
            if not acquisition.stacks or latest_frame_time - acquisition.last_frame_time > IDLE_TIMEOUT_S:
                acquisition.router.end_runs()
            if not acquisition.stacks:
                self._acquisitions.remove(acquisition)
            latest_frame_time = max(latest_frame_time, acquisition.last_frame_time)

    def _scan_for_changes(self, stop: threading.Event) -> None:
        """Queue changed files. This has its own thread: listing a large tree or a network drive takes seconds."""
        scan_duration_s = 0.0
        while not stop.wait(max(MIN_SCAN_INTERVAL_S, 10 * scan_duration_s)):
            start_time = time.monotonic()
            self._scan_results.put(self._scanner.list_changed_files())
            scan_duration_s = time.monotonic() - start_time
