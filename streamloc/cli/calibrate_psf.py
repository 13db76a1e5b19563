"""`streamloc calibrate psf`: write a PSF calibration and its plot from z-stacks of beads."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from streamloc.calibration.psf.settings import PsfSettings
from streamloc.cli.console import print_fields
from streamloc.cli.flags import CameraFlags, expand_model_flags
from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.io.movies import MovieChoice
from streamloc.io.output import check_output


@expand_model_flags
def calibrate_psf(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The calibration, such as beads.psf")],
    options: PsfSettings,
    camera: CameraFlags,
    choice: MovieChoice,
    beads: Annotated[
        list[Path] | None, typer.Argument(metavar="BEADS", help="Z-stacks of beads. Optional for --model dipole")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file and its plot")] = False,
) -> None:
    """Measure the PSF from z-stacks of beads, and save it for --psf FILE."""
    from streamloc.calibration.psf.calibrate import calibrate_from_stacks  # SciPy is slow to load
    from streamloc.calibration.psf.report import get_output_paths
    from streamloc.calibration.psf.sources import open_stacks
    from streamloc.calibration.psf.stack import BeadStack

    with ExitStack() as exit_stack:
        stacks = [
            BeadStack(name, movie, camera.resolve_camera(movie, Path(name)), options.frames_per_step)
            for name, movie in open_stacks(beads, choice, exit_stack)
        ]
        for path in get_output_paths(output):
            check_output(path, overwrite=overwrite, inputs=[file for stack in stacks for file in stack.movie.files])
        report = calibrate_from_stacks(
            stacks, stacks[0].camera if stacks else _build_model_only_camera(camera), options
        )
    report.save(output, overwrite=overwrite)
    paths = {"Picture": str(get_output_paths(output)[1]), "Use it with": f'--psf "{output}"'}
    print_fields(report.build_summary() | paths)


def _build_model_only_camera(camera: CameraFlags) -> Camera:
    """Return a camera for a calibration without frames, where offset and gain have no effect and may be omitted."""
    fields = {"offset": 0, "electrons_per_adu": 1} | camera.get_fields()
    if "pixel_size_nm" not in fields:
        raise InputError("name a z-stack of beads; or for --model dipole, which needs none, pass --pixel-size in nm")
    return Camera(**fields)
