"""Acquire frames without a GUI, on a Micro-Manager core that streamloc owns."""

import json
import math
import sys
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from tifffile import TiffWriter

from streamloc.bridge.buffer_poller import read_core_tags
from streamloc.bridge.metadata import FrameInfo, Tags
from streamloc.core.errors import InputError, StreamlocError

POLL_INTERVAL_S = 0.001
# Between frames, in addition to five exposures. The first frame has no timeout: the camera may wait for a trigger.
FRAME_TIMEOUT_S = 10


@contextmanager
def load_core(config: Path, adapters: Path | None = None) -> Iterator[Any]:
    """Yield a core with the hardware configuration `config` loaded, and unload its devices on exit.

    Device adapters are searched for in `adapters`, the directory of `config`, and pymmcore-plus's default paths.
    """
    try:
        from pymmcore_plus import CMMCorePlus
    except ImportError:
        raise StreamlocError('`streamloc bridge` needs pymmcore-plus: pip install "streamloc[pymmcore]"') from None
    if not config.is_file():
        raise InputError(f"{config} is not a file: give the hardware configuration that Micro-Manager starts with")
    core = CMMCorePlus()
    directories = [str(directory.absolute()) for directory in (adapters, config.parent) if directory]
    core.setDeviceAdapterSearchPaths([*directories, *core.getDeviceAdapterSearchPaths()])
    advice = "close Micro-Manager, and pass its directory as --adapters"
    if sys.platform == "win32" and not str(config.absolute()).isascii():
        advice = "on Windows the core needs an ASCII path: copy the file to one"
    try:
        with translate_core_errors(f"cannot load {config} ({advice})"):
            core.loadSystemConfiguration(str(config.absolute()))
        if not core.getCameraDevice():
            raise InputError(f"{config} has no default camera: choose one in the Hardware Configuration Wizard")
        yield core
    finally:
        core.unloadAllDevices()


@contextmanager
def translate_core_errors(prefix: str) -> Iterator[None]:
    """Re-raise the core's errors as `StreamlocError` with `prefix`, so that the user sees no traceback."""
    try:
        yield
    except (RuntimeError, OSError, ValueError) as error:
        raise StreamlocError(f"{prefix}: {str(error).strip()}") from None


def get_camera_labels(core: Any) -> list[str]:
    """Return the label of the default camera, or those of its physical cameras if it is a multi-camera device."""
    return [core.getPhysicalCameraDevice(channel) for channel in range(core.getNumberOfCameraChannels())]


def acquire_frames(core: Any, frame_count: int | None, stop: threading.Event) -> Generator[tuple[NDArray[Any], Tags]]:
    """Run the camera and yield (pixels, tags), for `frame_count` frames (None: no limit) or until `stop` is set.

    A buffer overflow loses frames but does not end the acquisition. Raise `StreamlocError` if the camera times out
    or stops early.
    """
    tags = read_core_tags(core)
    timeout_s = FRAME_TIMEOUT_S + 5 * tags.get("Exposure", 0) / 1000
    last_frame_time, number = None, -1
    with translate_core_errors("the camera did not start"):
        if frame_count:
            core.startSequenceAcquisition(frame_count, 0, False)
        else:
            core.startContinuousSequenceAcquisition()
    try:
        while True:
            running = core.isSequenceRunning()  # check before popping, or the last frames could be missed
            if running and stop.is_set():
                core.stopSequenceAcquisition()
            if popped := _pop_frame(core):
                number = int(popped[1]["ImageNumber"])
                yield popped[0], tags | dict(popped[1])
                last_frame_time = time.monotonic()
            elif not running:
                break
            elif last_frame_time and time.monotonic() - last_frame_time > timeout_s:
                raise StreamlocError(f"the camera has sent no frame for {timeout_s:.0f} s")
            else:
                time.sleep(POLL_INTERVAL_S)
    finally:
        core.stopSequenceAcquisition()
    if not stop.is_set() and number + 1 < (frame_count or math.inf):
        raise StreamlocError(f"the camera stopped early, after {number + 1:,} frames: see Micro-Manager's core log")


def _pop_frame(core: Any) -> tuple[NDArray[Any], Tags] | None:
    with suppress(RuntimeError, IndexError):  # an overflow can empty the buffer between the two calls
        return core.popNextImageAndMD() if core.getRemainingImageCount() else None
    return None


class RawMovieWriter(ExitStack):
    """Writes a BigTIFF per camera in `output_directory`, which must not exist. Each page is readable once written."""

    def __init__(self, output_directory: Path) -> None:
        super().__init__()
        with translate_core_errors(f"cannot create {output_directory}"):
            output_directory.mkdir(parents=True)
        self._output_directory = output_directory
        self._writers: dict[str, TiffWriter] = {}

    def write(self, pixels: NDArray[Any], tags: Tags) -> None:
        info = FrameInfo.from_tags(tags, pixels.shape[1])
        with translate_core_errors(f"cannot save frames in {self._output_directory}"):
            if info.camera not in self._writers:
                path = self._output_directory / f"camera-{len(self._writers) + 1}.tif"
                self._writers[info.camera] = self.enter_context(TiffWriter(path, bigtiff=True))
            description = info.to_source_metadata() | {"number": info.number, "elapsed_ms": info.elapsed_ms}
            pixels_per_cm = 1e7 / info.pixel_size_nm if info.pixel_size_nm else None
            scale: dict[str, Any] = (
                {"resolution": (pixels_per_cm, pixels_per_cm), "resolutionunit": "CENTIMETER"} if pixels_per_cm else {}
            )
            self._writers[info.camera].write(pixels, description=json.dumps(description), metadata=None, **scale)
