"""Route the frames of one acquisition to a run per channel, position and slice."""

import logging
import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from streamloc.bridge.custom_axes import LOOKAHEAD_FRAMES, find_time_axes, is_time_axis_name, list_unclassified_axes
from streamloc.bridge.destination import MAX_CLOSING_RUNS, Destination, Run
from streamloc.bridge.frame_spool import FrameSpool, SpooledRun
from streamloc.bridge.metadata import FrameInfo, Tags, get_axes
from streamloc.core.errors import InputError
from streamloc.core.frames import NonFinitePixelError

MAX_OPEN_RUNS = 12  # below the analyzer's limit, to allow for runs that are still closing
MIN_COMPLETE_FRAMES = 1000  # without a plan, a run this long is complete when the acquisition moves on to a new one
MAX_CLOCK_DRIFT = 1e-3  # fraction by which a camera's clock may run slower than the computer's

log = logging.getLogger(__name__)


class FrameSequenceTracker:
    """Derives lost frames and delays from the numbers and timestamps of one camera's frames."""

    def __init__(self, expected_number: int | None) -> None:
        self._expected_number = expected_number
        self._elapsed_s = math.inf
        self._origin_s = math.inf  # monotonic time of the camera's time zero, from the least delayed frame

    def count_lost_frames(self, number: int | None) -> int:
        """Return the number of frames missing before `number`, which is the only sign of a core buffer overflow.

        A `number` that does not increase starts a new sequence.
        """
        expected, self._expected_number = self._expected_number, None if number is None else number + 1
        return 0 if expected is None or number is None else max(0, number - expected)

    def estimate_delay_s(self, elapsed_ms: float | None) -> float:
        """Return this frame's latency minus the lowest latency seen. It grows while an upstream buffer fills."""
        if elapsed_ms is None:
            return 0
        now, elapsed_s = time.monotonic(), elapsed_ms / 1000
        step_s, self._elapsed_s = elapsed_s - self._elapsed_s, elapsed_s
        # Reset unless time advanced: some engines give a sequence one timestamp, and some clocks restart per sequence.
        self._origin_s = min(now - elapsed_s, self._origin_s + MAX_CLOCK_DRIFT * step_s if step_s > 0 else math.inf)
        return now - elapsed_s - self._origin_s


class _Frame(NamedTuple):
    pixels: NDArray[Any]
    tags: Tags
    exposure_time: float  # monotonic
    file: object
    is_live: bool


@dataclass
class _Stream:
    frame_format: object  # the properties that must be constant within a run
    planned_frame_count: int | None
    run: Run | SpooledRun | None  # None after an error, or once the run has ended
    has_invalid_frame: bool = False

    def is_complete(self) -> bool:
        """Return whether the run is open, and is expected to get no further frames."""
        if not isinstance(self.run, Run):
            return False
        frame_count = self.run.client.offered
        return (
            frame_count == self.planned_frame_count if self.planned_frame_count else frame_count >= MIN_COMPLETE_FRAMES
        )

    def skip_frames(self, count: int) -> None:
        if isinstance(self.run, SpooledRun):
            self.run.offered_count += count
        elif self.run:
            self.run.client.skip(count)

    def end_run(self) -> None:
        if isinstance(self.run, Run):
            self.run.end_event.set()
        self.run = None


class FrameRouter:
    """Routes frames to runs. `send` records errors in `destination`: raising would abort the user's acquisition.

    `first_number` is the number of each camera's first frame, or None if the start of the sequence may be missed.
    Runs beyond `MAX_OPEN_RUNS` are spooled, and analyzed after `end_runs`.
    """

    def __init__(
        self, destination: Destination, name: str, *, first_number: int | None = None, may_arm: bool = True
    ) -> None:
        self._destination = destination
        self._name = name
        self._first_number = first_number
        self._may_arm = may_arm
        self._streams: dict[tuple[str, ...], _Stream] = {}  # by camera and labels; least recently used first
        self._evicted_keys: set[tuple[str, ...]] = set()
        self._trackers: dict[tuple[str, object], FrameSequenceTracker] = {}  # by camera and file
        self._ignored_cameras: set[str] = set()
        self._spool: FrameSpool | None = None
        self._held_frames: list[_Frame] = []  # until the custom axes are classified
        self._custom_time_axes: set[str] | None = None

    def send(
        self, pixels: NDArray[Any], tags: Tags, *, age_s: float = 0, file: object = None, is_live: bool = True
    ) -> None:
        """Route one frame. `file` identifies the file that it is from. Unless `is_live`, its run gets no laser."""
        frame = _Frame(pixels, tags, time.monotonic() - age_s, file, is_live)
        if self._held_frames or (self._custom_time_axes is None and list_unclassified_axes(get_axes(tags))):
            self._held_frames.append(frame._replace(pixels=pixels.copy(), tags=dict(tags)))
            if len(self._held_frames) >= LOOKAHEAD_FRAMES:
                self._route_held_frames()
        else:
            self._route_frame(frame)

    def skip_frames_until(self, frame_count: int) -> None:
        """Count the frames that are missing at the end of each camera's sequence of `frame_count` as dropped."""
        latest_streams = {key[0]: stream for key, stream in self._streams.items()}
        for (camera, _), tracker in self._trackers.items():
            if stream := latest_streams.get(camera):
                stream.skip_frames(tracker.count_lost_frames(frame_count))

    def end_runs(self) -> None:
        """End all runs without blocking. Other threads set the laser's safe level and wait until they are stored."""
        self._route_held_frames()
        while self._streams:
            self._streams.popitem()[1].end_run()
        spool, self._spool = self._spool, None
        if spool:
            spool.end_event.set()

    def _route_held_frames(self) -> None:
        frames, self._held_frames = self._held_frames, []
        if frames:
            self._custom_time_axes = find_time_axes([get_axes(frame.tags) for frame in frames])
        for frame in frames:
            self._route_frame(frame)

    def _route_frame(self, frame: _Frame) -> None:
        pixels, tags = frame.pixels, frame.tags
        if axes := get_axes(tags):
            time_axes = {*filter(is_time_axis_name, axes), *(self._custom_time_axes or ())}
            tags = {**tags, "Axes": {name: value for name, value in axes.items() if name not in time_axes}}
        info = FrameInfo.from_tags(tags, pixels.shape[1] if pixels.ndim > 1 else None)
        if not self._is_camera_selected(info.camera):
            return
        # Track files separately: each position may have its own, and they are not read in the order of writing.
        tracker = self._trackers.setdefault((info.camera, frame.file), FrameSequenceTracker(self._first_number))
        lost_count, delay_s = tracker.count_lost_frames(info.number), tracker.estimate_delay_s(info.elapsed_ms)
        stream = self._get_or_open_stream(frame, info)
        if not (run := stream.run):
            return
        try:
            if lost_count:
                stream.skip_frames(lost_count)
            if isinstance(run, Run):
                age_s = max(time.monotonic() - frame.exposure_time, delay_s)
                run.client.send(pixels, wait=self._destination.on_disk, age_s=age_s)
            elif self._spool:
                self._spool.put_frame(run, pixels)
        except NonFinitePixelError as error:  # the client counts the frame as dropped, and the run continues
            if not stream.has_invalid_frame:
                stream.has_invalid_frame = True
                log.warning("%s: dropping invalid frames: %s", run.name, error)
        except Exception as error:
            if not (isinstance(run, Run) and run.client.error):  # closing the client reports that error
                self._destination.record_error(run.name, error)
            stream.end_run()

    def _is_camera_selected(self, camera: str) -> bool:
        """Return whether the destination's offset and gain apply to `camera`. Report each other camera once."""
        destination = self._destination
        if destination.device is None:
            destination.first_camera = destination.first_camera or camera
        if camera == destination.device or (destination.device is None and camera in ("", destination.first_camera)):
            return True
        if camera not in self._ignored_cameras:
            self._ignored_cameras.add(camera)
            if destination.device is None:
                message = (
                    f"camera {camera!r} needs its own offset and gain, and the specified ones were used for "
                    f"{destination.first_camera!r}: select each with --camera-device, or device= in Python"
                )
                destination.record_error(self._name, InputError(message))
            else:
                log.warning("ignoring the frames of camera %r: only %r is analyzed", camera, destination.device)
        return False

    def _get_or_open_stream(self, frame: _Frame, info: FrameInfo) -> _Stream:
        key = (info.camera, *info.labels)
        frame_format = (frame.pixels.shape, frame.pixels.dtype, info.pixel_size_nm, info.corner)
        stream = self._streams.pop(key, None)
        if stream and stream.frame_format != frame_format:
            stream.end_run()
            stream = None
        if not stream:
            name = " ".join(filter(None, (self._name, *info.labels)))
            if key in self._evicted_keys:
                log.warning("%s has more frames after its run was closed as complete: they form another run", name)
            stream = _Stream(frame_format, info.planned_frame_count, self._open_run(name, frame, info))
        self._streams[key] = stream
        return stream

    def _open_run(self, name: str, frame: _Frame, info: FrameInfo) -> Run | SpooledRun | None:
        may_arm, self._may_arm = self._may_arm, False  # at most one run controls the laser
        try:
            if info.rgb:  # RGB may be packed in 32-bit pixels, which would be read as high intensities
                raise InputError("its frames are RGB: set the camera to monochrome")
            open_count = sum(isinstance(stream.run, Run) for stream in self._streams.values())
            if open_count < MAX_OPEN_RUNS or self._evict_complete_stream():
                return self._destination.open_run(name, info, may_arm=may_arm, has_laser=frame.is_live)
            if not self._spool:
                log.warning(
                    "%d runs are open: %s and later ones are analyzed when the acquisition ends", open_count, name
                )
                self._spool = FrameSpool(self._destination)
            return self._spool.add_run(name, info, frame.pixels)
        except Exception as error:
            self._destination.record_error(name, error)
            return None

    def _evict_complete_stream(self) -> bool:
        """End the least recently used complete run. Return False if there is none, or too many are still closing."""
        if self._destination.on_disk or self._destination.count_closing_runs() < MAX_CLOSING_RUNS:
            for key, stream in self._streams.items():
                if stream.is_complete():
                    self._streams.pop(key).end_run()
                    self._evicted_keys.add(key)
                    return True
        return False
