"""`streamloc watch`: stream the files that Micro-Manager's Java GUI writes, since it exposes frames in no other way."""

import threading
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Annotated

import typer

from streamloc.bridge.directory_watcher import DirectoryWatcher
from streamloc.bridge.properties import JAVA_PORT, connect_java_core
from streamloc.cli.bridge_flags import BridgeOptions, raise_failures
from streamloc.cli.console import print_line
from streamloc.cli.flags import CameraFlags, expand_model_flags
from streamloc.cli.signals import handle_stop_signals, raise_interrupt


@expand_model_flags
def watch(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Micro-Manager's directory root for saving")],
    camera: CameraFlags,
    options: BridgeOptions,
    mm_port: Annotated[
        int, typer.Option(min=1, max=65535, metavar="N", help="The port of pycromanager's server, for the laser")
    ] = JAVA_PORT,
) -> None:
    """Follow each MMStack or NDTiff acquisition that is saved under DIR, and send it to `streamloc serve`."""
    with connect_java_core(mm_port) if options.laser_device else nullcontext() as core:
        destination = options.build_destination(camera, core)
        watcher = DirectoryWatcher(directory, destination)
        with handle_stop_signals(raise_interrupt):
            try:
                with suppress(KeyboardInterrupt):
                    print_line(f"Watching {directory.absolute()}  (Ctrl-C stops)")
                    watcher.run(threading.Event())
            finally:
                destination.close(wait_for_connection=False)
    raise_failures(destination)
