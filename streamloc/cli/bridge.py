"""`streamloc bridge`: load a Micro-Manager configuration, and acquire without any GUI."""

import threading
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from streamloc.bridge.buffer_poller import read_core_tags
from streamloc.bridge.frame_router import FrameRouter
from streamloc.bridge.headless import (
    RawMovieWriter,
    acquire_frames,
    get_camera_labels,
    load_core,
    translate_core_errors,
)
from streamloc.bridge.metadata import FrameInfo
from streamloc.cli.bridge_flags import BridgeOptions, raise_failures
from streamloc.cli.console import print_line
from streamloc.cli.flags import CameraFlags, expand_model_flags
from streamloc.cli.signals import handle_stop_signals
from streamloc.core.errors import InputError

Roi = tuple[int, int, int, int]


@expand_model_flags
def bridge(
    *,
    config: Annotated[Path, typer.Option(metavar="MM.cfg", help="Micro-Manager's hardware configuration")],
    adapters: Annotated[Path | None, typer.Option(metavar="DIR", help="Where Micro-Manager is installed")] = None,
    frames: Annotated[
        int | None, typer.Option(min=1, max=2**31 - 1, metavar="N", help="Frames to acquire; until Ctrl-C if not given")
    ] = None,
    exposure: Annotated[float | None, typer.Option(metavar="MS", help="Exposure time per frame")] = None,
    roi: Annotated[Roi | None, typer.Option(metavar="X Y WIDTH HEIGHT", help="The camera's region")] = None,
    preset: Annotated[
        list[str] | None, typer.Option(metavar="GROUP=PRESET", help="Apply this first; may be repeated")
    ] = None,
    name: Annotated[str, typer.Option(help="Name of the run")] = "Acquisition",
    movies: Annotated[Path, typer.Option(metavar="DIR", help="Save raw frames in a new subdirectory of DIR")] = Path(
        "movies"
    ),
    save: Annotated[bool, typer.Option(help="Save the raw frames")] = True,
    camera: CameraFlags,
    options: BridgeOptions,
) -> None:
    """Run the camera of a Micro-Manager configuration, save its frames, and send them to `streamloc serve`."""
    stop = threading.Event()
    with load_core(config, adapters) as core, ExitStack() as exit_stack:
        _configure_core(core, preset or [], exposure, roi)
        destination = options.build_destination(camera, core)
        # Validate the camera before the sample is illuminated.
        destination.camera_resolver.resolve_camera(FrameInfo.from_tags(read_core_tags(core)))
        if core.getNumberOfComponents() > 1:
            raise InputError("the camera gives RGB frames: choose a monochrome pixel type with --preset")
        if options.camera_device not in (None, *(labels := get_camera_labels(core))):
            raise InputError(f"--camera-device {options.camera_device} is not in use: choose from {', '.join(labels)}")
        if options.camera_device is None and len(labels) > 1:
            raise InputError(f"the offset and gain are those of one camera: pass --camera-device {' or '.join(labels)}")
        # Ctrl-C only sets `stop`, so the camera's buffer is drained and no TIFF page is left incomplete.
        exit_stack.enter_context(handle_stop_signals(stop.set))
        # Close the runs before the devices are unloaded, so that the laser can be set to its safe level.
        exit_stack.callback(lambda: destination.close(wait_for_connection=not stop.is_set()))
        output_directory = movies / f"{datetime.now():%Y-%m-%d_%H%M%S_%f}"[:-3]
        writer = exit_stack.enter_context(RawMovieWriter(output_directory)) if save else None
        print_line(
            f"Acquiring{f', and saving frames in {output_directory.absolute()}' if writer else ''}  (Ctrl-C stops)"
        )
        router = FrameRouter(destination, name, first_number=0)
        for pixels, tags in exit_stack.enter_context(closing(acquire_frames(core, frames, stop))):
            router.send(pixels, tags)
            if writer:
                writer.write(pixels, tags)
    raise_failures(destination)


def _configure_core(core: Any, presets: list[str], exposure_ms: float | None, roi: Roi | None) -> None:
    """Apply `presets`, `exposure_ms` and `roi`, in that order, and wait until the devices are ready."""
    for argument in presets:
        group, _, preset = argument.partition("=")
        if not (preset and core.isConfigDefined(group, preset)):
            available = [f"{g}={p}" for g in core.getAvailableConfigGroups() for p in core.getAvailableConfigs(g)]
            raise InputError(
                f"--preset {argument} is not in the configuration, which has {', '.join(available) or 'none'}"
            )
        with translate_core_errors(f"cannot apply {argument}"):
            core.setConfig(group, preset)
    if exposure_ms is not None:
        if not 0 < exposure_ms < 1e7:
            raise InputError(f"--exposure must be a positive number of ms, not {exposure_ms:g}")
        with translate_core_errors(f"the camera rejected --exposure {exposure_ms:g}"):
            core.setExposure(exposure_ms)
    if roi:
        if min(roi[:2]) < 0 or min(roi[2:]) < 1 or max(roi) > 1 << 16:
            raise InputError("--roi takes the x and y of a corner on the chip, then a width and a height, in pixels")
        with translate_core_errors("the camera rejected --roi"):
            core.setROI(*roi)
    with translate_core_errors("the devices did not become ready"):
        core.waitForSystem()
