"""Bridges that run in the user's process: `attach` for pymmcore-plus, and `ImageHook` for pycromanager."""

import atexit
import os
from contextlib import suppress
from types import TracebackType
from typing import Any, Self

from numpy.typing import NDArray

from streamloc.bridge.buffer_poller import BufferPoller, read_core_tags
from streamloc.bridge.camera_resolver import CameraResolver
from streamloc.bridge.destination import Destination
from streamloc.bridge.frame_router import FrameRouter
from streamloc.bridge.metadata import PLANNED_FRAMES_TAG, Tags
from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.wire.address import DEFAULT_ADDRESS
from streamloc.wire.goal import Goal
from streamloc.wire.laser import Laser
from streamloc.wire.messages import Ended

# pymmcore-plus names mapped to Micro-Manager's.
_FRAME_TAGS = {"camera_device": "Camera", "pixel_size_um": "PixelSizeUm", "exposure_ms": "Exposure"}
_AXIS_NAMES = {"t": "time", "z": "z", "p": "position", "g": "tile"}
_AXES_IN_OTHER_TAGS = ("c", "cam")


class EmbeddedBridge:
    """Base of the in-process bridges. Pass `camera`, or its fields as keywords, where `pixel_size_nm` is optional.

    Only the camera with the label `device` is analyzed, or else the first one. `armed` arms the first run of each
    acquisition. After construction, a bridge raises no exception into the acquisition: errors are logged and appended
    to `errors`.
    """

    def __init__(
        self,
        camera: Camera | str | None = None,
        *,
        to: str = DEFAULT_ADDRESS,
        key: str | os.PathLike[str] | None = None,
        name: str = "",
        device: str | None = None,
        laser: Laser | None = None,
        goal: Goal | None = None,
        armed: bool = False,
        **fields: float,
    ) -> None:
        self._destination = Destination(CameraResolver(camera, None, **fields), to, device, laser, goal, armed, key)
        self._name = name
        self._router: FrameRouter | None = None
        self.totals: list[Ended] = self._destination.totals
        self.errors: list[str] = self._destination.errors
        atexit.register(self._close_at_exit)  # also keeps `self` alive: signals hold weak references to listeners

    def close(self, *, wait_for_connection: bool = True) -> None:
        """Set the laser to its safe level, and wait until every run is stored."""
        atexit.unregister(self._close_at_exit)
        self._end_acquisition()
        self._destination.close(wait_for_connection=wait_for_connection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close(wait_for_connection=error is None)

    def _close_at_exit(self) -> None:
        self.close(wait_for_connection=False)

    def _end_acquisition(self, *_: object) -> None:
        router, self._router = self._router, None
        if router:
            router.end_runs()


class ImageHook(EmbeddedBridge):
    """An `image_process_fn` for a pycromanager `Acquisition`. Use it in `with`: pycromanager never signals the end."""

    _first_axes: object = None

    def __call__(self, image: NDArray[Any], metadata: Tags) -> tuple[NDArray[Any], Tags]:
        axes = (metadata.get("Camera"), dict(metadata.get("Axes") or {}))
        if axes[1] and axes == self._first_axes:  # axes are unique within an acquisition, so a new one has started
            self._end_acquisition()
        if not self._router:
            self._router, self._first_axes = FrameRouter(self._destination, self._name or "pycromanager"), axes
        self._router.send(image, metadata)
        return image, metadata  # pycromanager saves only the images that are returned


class Attachment(EmbeddedBridge):
    """Streams each MDA of a pymmcore-plus `core` as a run until `close`. With `live`, streams other sequences too."""

    def __init__(self, core: Any, camera: Camera | str | None = None, *, live: bool = True, **options: Any) -> None:
        if not hasattr(core, "mda"):
            raise InputError(f"attach needs a pymmcore-plus core, not {type(core).__name__}: see ImageHook, or Client")
        super().__init__(camera, **options)
        self._core = core
        self._poller: BufferPoller | None = None
        self._tags: Tags = {}
        self._slots: list[tuple[Any, Any]] = [
            (core.mda.events.sequenceStarted, self._begin_mda),
            (core.mda.events.frameReady, self._handle_frame),
            (core.mda.events.sequenceFinished, self._end_acquisition),
        ]
        if live:
            self._slots += [
                (core.events.continuousSequenceAcquisitionStarting, self._end_live),
                (core.events.continuousSequenceAcquisitionStarted, self._begin_live),
                (core.events.sequenceAcquisitionStarting, self._end_live),
                (core.events.sequenceAcquisitionStarted, self._begin_live),
                (core.events.sequenceAcquisitionStopped, self._end_live),
            ]
        for signal, slot in self._slots:
            signal.connect(slot)
        if core.mda.is_running():
            self._begin_mda()
        elif live and core.isSequenceRunning():
            self._begin_live(first_number=None)

    def close(self, *, wait_for_connection: bool = True) -> None:
        while self._slots:
            signal, slot = self._slots.pop()
            signal.disconnect(slot)
        self._end_live()
        super().close(wait_for_connection=wait_for_connection)

    def _begin_mda(self, sequence: Any = None, *_: object) -> None:
        self._end_live()
        self._tags = tags = read_core_tags(self._core)
        with suppress(AttributeError, ArithmeticError):  # no time plan, or one that is limited by its duration
            tags[PLANNED_FRAMES_TAG] = sequence.time_plan.loops
        self._router = FrameRouter(self._destination, self._name or "MDA")

    def _handle_frame(self, image: NDArray[Any], event: Any, meta: Tags) -> None:
        """Queue `image` for sending. This runs on the acquisition thread, so it must not block."""
        if router := self._router:
            tags = {
                **self._tags,
                **meta.get("camera_metadata", {}),
                **{tag: meta[key] for key, tag in _FRAME_TAGS.items() if key in meta},
                "Axes": {
                    _AXIS_NAMES.get(key, key): index
                    for key, index in event.index.items()
                    if key not in _AXES_IN_OTHER_TAGS
                },
                "ZPositionUm": event.z_pos,
                "Channel": event.channel and event.channel.config,
                "ChannelIndex": event.index.get("c"),
            }
            router.send(image, tags)

    def _begin_live(self, *_: object, first_number: int | None = 0) -> None:
        if not self._router:  # during an MDA, frames arrive through `frameReady` instead
            name = f"{self._name} Live".lstrip()
            self._poller = BufferPoller(
                self._core, FrameRouter(self._destination, name, first_number=first_number, may_arm=False)
            )

    def _end_live(self, *_: object) -> None:
        poller, self._poller = self._poller, None
        if poller:
            poller.stop()


attach = Attachment
