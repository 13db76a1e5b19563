"""`streamloc calibrate`: the group of the `camera` and `psf` subcommands."""

import typer

from streamloc.cli.calibrate_camera import calibrate_camera
from streamloc.cli.calibrate_psf import calibrate_psf

calibrate = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Calibrate the camera or the PSF.")
calibrate.command("camera")(calibrate_camera)
calibrate.command("psf")(calibrate_psf)
