"""`streamloc demo`: run the server in closed loop with a simulated microscope."""

import itertools
import shutil
import tempfile
import threading
import time
import webbrowser
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from streamloc.calibration.psf.calibrate import calibrate_psf
from streamloc.cli.console import print_line
from streamloc.cli.flags import expand_model_flags
from streamloc.cli.options import KeyFile, Workers
from streamloc.cli.serve import DriftSourceFlag, Port, start_servers
from streamloc.cli.signals import run_until_stopped
from streamloc.live.analyzer import Analyzer
from streamloc.live.ingest.keyring import Keyring
from streamloc.localization.settings import Settings
from streamloc.simulation import Microscope, Scene, bead_stack
from streamloc.simulation.scene import CAMERAS, SAMPLES
from streamloc.wire.client import Client
from streamloc.wire.laser import Laser

MAX_RETAINED_RUNS = 3
LASER_CEILING = 50  # in multiples of the activation that gives an unbleached cell its default density
CELL_FIELDS = {"autofluorescence": 20, "flicker": 0.02, "beads": 4}
DRIFT_NM_PER_FRAME = (0.008, -0.005, 0.004)  # about 1 nm/s at 100 fps
RANDOM_WALK_NM_PER_FRAME = (0.1, 0.1, 0.1)


@expand_model_flags
def demo(
    *,
    sample: Annotated[Literal["cell", "cell-3d"], typer.Option(help="2D, or 3D with astigmatism")] = "cell",
    camera: Annotated[Literal["scmos", "emccd"], typer.Option(help="The simulated camera")] = "scmos",
    fps: Annotated[int, typer.Option(min=1, metavar="N", help="Frames per second")] = 100,
    frames: Annotated[int, typer.Option(min=1, max=40_000, metavar="N", help="Maximum frames per cell")] = 30_000,
    cells: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after N cells")] = None,
    to: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Send to this server instead of starting one")
    ] = None,
    key: KeyFile = None,
    port: Port = 8000,
    browser: Annotated[bool, typer.Option(help="Open the dashboard")] = True,
    settings: Settings,
    drift_source: DriftSourceFlag = "auto",
    workers: Workers = None,
) -> None:
    """Image simulated cells, one after another, and show their reconstruction in the browser. Nothing is saved."""
    with run_until_stopped(), tempfile.TemporaryDirectory(prefix="streamloc-demo-") as directory:
        scene = _add_drift(SAMPLES[sample].replace_fields(camera=CAMERAS[camera], **CELL_FIELDS))
        if scene.has_z and not (settings.psf or to):  # another server has its own settings
            settings = Settings(
                **dict(settings) | {"psf": _calibrate_simulated_psf(scene, Path(directory, "beads.psf"))}
            )
        analyzer = Analyzer("tcp://127.0.0.1:0", Path(directory), settings, workers, drift_source=drift_source)
        # The demo has its own token: on Linux, other accounts can read the command line that opens the browser.
        keyring = Keyring(Keyring().directory / "demo")
        with nullcontext() if to else start_servers(analyzer, port, keyring=keyring) as url:
            if browser and url:  # use a thread: some browser commands block until the browser closes
                threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
            address = to or analyzer.address
            for seed in itertools.islice(itertools.count(), cells):
                microscope = Microscope(scene.replace_fields(seed=seed))
                name, laser = f"Simulated cell {seed + 1}", _build_laser(microscope)
                with Client(address, microscope.camera, name=name, key=key, laser=laser, armed=True) as client:
                    _delete_old_runs(analyzer)
                    _acquire_frames(microscope, client, frames, fps)


def _add_drift(scene: Scene) -> Scene:
    drift, random_walk = ((x, y, z * scene.has_z) for x, y, z in (DRIFT_NM_PER_FRAME, RANDOM_WALK_NM_PER_FRAME))
    return scene.replace_fields(drift_nm=drift, wander_nm=random_walk)


def _calibrate_simulated_psf(scene: Scene, path: Path) -> Path:
    """Calibrate a spline PSF from a simulated bead stack of `scene`, save it to `path`, and return `path`."""
    print_line("Calibrating the PSF on simulated beads.", err=True)
    scene = scene.replace_fields(autofluorescence=0, flicker=0)
    beads, _ = bead_stack(scene, 41, 35, shape=(100, 100), beads=4, bead_photons=40_000, unevenness=0, hot_pixels=0)
    calibrate_psf(beads, scene.camera, z_step_nm=35, model="spline").save(path)
    return path


def _build_laser(microscope: Microscope) -> Laser:
    return Laser(
        set=partial(setattr, microscope, "activation"), get=lambda: microscope.activation, ceiling=LASER_CEILING
    )


def _acquire_frames(microscope: Microscope, client: Client, frame_count: int, fps: int) -> None:
    """Send up to `frame_count` frames at `fps`. Stop early once the sample is almost fully bleached."""
    next_frame_time = time.monotonic()
    for _ in range(frame_count):
        if microscope.unbleached_count < microscope.scene.molecules / LASER_CEILING / 4:
            return
        frame, _truth = microscope.snap()
        now = time.monotonic()
        next_frame_time = max(next_frame_time + 1 / fps, now - 0.1)  # after a stall, resume at `fps`, without a burst
        time.sleep(max(next_frame_time - now, 0))
        client.send(frame)


def _delete_old_runs(analyzer: Analyzer) -> None:
    """Delete the oldest runs, so that a long demo does not fill the disk."""
    for run in analyzer.list_runs()[: 1 - MAX_RETAINED_RUNS]:
        analyzer.remove_run(run.id)
        shutil.rmtree(run.directory, ignore_errors=True)
