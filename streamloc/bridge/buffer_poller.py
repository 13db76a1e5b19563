"""Copy frames from the core's circular buffer during a sequence, without popping them."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

from numpy.typing import NDArray

from streamloc.bridge.frame_router import FrameRouter

POLL_INTERVAL_S = 0.005
POLLS_PER_COPY = 10  # while the buffer's count is constant, as when it is full or another consumer pops
MAX_COPY_BYTES = 128 << 20


def read_core_tags(core: Any) -> dict[str, Any]:
    """Return the pixel size, exposure and ROI tags, which are constant in a sequence and absent from frame metadata."""
    tags = {}
    with suppress(RuntimeError):  # leave it to the acquisition to report an unresponsive device
        tags["PixelSizeUm"] = core.getPixelSizeUm()
        tags["Exposure"] = core.getExposure()
        tags["roi_x"], tags["roi_y"], *_ = core.getROI()
    return tags


class PopCounter:
    """Counts the frames that the program pops from a core, which keeps no count of the frames it has acquired."""

    def __init__(self, core: Any) -> None:
        self.count = 0
        for name in ("popNextImage", "popNextImageMD"):  # all other pop methods call one of these
            setattr(core, name, self._wrap_pop_method(getattr(core, name)))

    @classmethod
    def get_or_install(cls, core: Any) -> PopCounter:
        """Return the one counter of `core`. It stays installed, since other attachments may share it."""
        if "_streamloc_pop_counter" not in vars(core):
            core._streamloc_pop_counter = cls(core)
        counter: PopCounter = core._streamloc_pop_counter
        return counter

    def _wrap_pop_method(self, pop_frame: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(pop_frame)
        def pop_and_count(*args: Any, **kwargs: Any) -> Any:
            frame = pop_frame(*args, **kwargs)
            self.count += 1
            return frame

        return pop_and_count


class BufferPoller(threading.Thread):
    """Polls the buffer until `stop` is called or the sequence ends without a signal, as it does on `setROI`."""

    def __init__(self, core: Any, router: FrameRouter) -> None:
        super().__init__(name="streamloc-poller", daemon=True)
        self._core = core
        self._router = router
        self._tags = read_core_tags(core)
        self._last_sent_numbers: dict[str, int] = {}  # by camera label
        self._camera_count = core.getNumberOfCameraChannels()
        self._pop_counter = PopCounter.get_or_install(core)
        self._initial_pop_count = self._pop_counter.count
        self._stop_event = threading.Event()
        self.start()

    def stop(self) -> None:
        self._stop_event.set()
        self.join()

    def run(self) -> None:
        buffered_count = unchanged_polls = 0
        try:
            while not self._stop_event.wait(POLL_INTERVAL_S) and self._core.isSequenceRunning():
                previous_count, buffered_count = buffered_count, self._core.getRemainingImageCount()
                unchanged_polls = 0 if buffered_count != previous_count else unchanged_polls + 1
                if unchanged_polls % POLLS_PER_COPY == 0:  # each call copies a frame, even if none is new
                    self._copy_new_frames()
            # A lower bound, since a frame that is popped between the two reads is in neither count.
            frame_count = self._pop_counter.count - self._initial_pop_count + self._core.getRemainingImageCount()
            self._copy_new_frames()
            self._router.skip_frames_until(frame_count // max(self._camera_count, 1))
        finally:
            self._router.end_runs()

    def _copy_new_frames(self) -> None:
        """Read back from the newest frame to the last one sent, and send the new frames in order.

        A frame that arrives meanwhile only causes a duplicate read, which is discarded.
        """
        new_frames: dict[tuple[str, int], tuple[NDArray[Any], dict[str, Any]]] = {}
        index_from_end = 0
        with suppress(RuntimeError, IndexError):  # no older frame: it was popped, or the buffer overflowed
            while True:
                pixels, metadata = self._core.getNBeforeLastImageAndMD(index_from_end)
                tags = self._tags | dict(metadata)
                camera, number = tags.get("Camera", ""), int(tags["ImageNumber"])
                if number <= self._last_sent_numbers.get(camera, -1):
                    break
                if pixels.shape[:2] != (int(tags["Height"]), int(tags["Width"])):
                    break  # the core returns old frames in the shape of the current camera settings
                new_frames.setdefault((camera, number), (pixels, tags))
                index_from_end += 1
                if index_from_end * pixels.nbytes > MAX_COPY_BYTES:
                    break
        for (camera, number), (pixels, tags) in sorted(new_frames.items(), key=lambda item: item[0][1]):
            self._last_sent_numbers[camera] = number
            self._router.send(pixels, tags)
