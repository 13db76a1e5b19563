"""`streamloc calibrate camera`: write a named camera profile and its plot from calibration movies."""

from contextlib import ExitStack
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from streamloc.calibration.camera.gain_from_blinking import estimate_transfer_from_blinking
from streamloc.calibration.camera.parameters import GainOptions, build_camera_fields
from streamloc.calibration.camera.pixel_statistics import ChipCalibration, measure_chip
from streamloc.calibration.camera.profile import CameraFields, get_profile_path, write_profile
from streamloc.cli.console import print_fields
from streamloc.cli.flags import expand_model_flags
from streamloc.cli.options import Corner
from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.core.placement import Placement
from streamloc.io.movies import MovieChoice, open_movie
from streamloc.io.output import check_output, create_files_atomically, translate_write_errors


@expand_model_flags
def calibrate_camera(
    name: Annotated[
        str, typer.Argument(metavar="PROFILE", help="A name for the camera in this mode, or a ./directory")
    ],
    choice: MovieChoice,
    dark: Annotated[Path | None, typer.Option(metavar="MOVIE", help="About 1,000 frames without light")] = None,
    lit: Annotated[
        list[Path] | None, typer.Option(metavar="MOVIE", help="Constant, uniform light. Repeat for several levels")
    ] = None,
    blinking: Annotated[Path | None, typer.Option(metavar="MOVIE", help="A sample's movie, instead of --lit")] = None,
    pixel_size: Annotated[float | None, typer.Option(metavar="NM", help="Pixel size to store in the profile")] = None,
    emccd: Annotated[bool, typer.Option("--emccd", help="The EM gain was on: measure it")] = False,
    electrons_per_adu: Annotated[
        float | None, typer.Option(metavar="E", help="The conversion factor, for --emccd or for --dark alone")
    ] = None,
    em_gain: Annotated[float | None, typer.Option(metavar="G", help="The nominal EM gain, if E is unknown")] = None,
    corner: Corner = None,
    binning: Annotated[
        int | None, typer.Option(min=1, max=99, metavar="N", help="Binning of the frames, if their metadata lacks it")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the profile at this binning")] = False,
) -> None:
    """Measure a camera's offset, noise and gain, and save them for --camera PROFILE."""
    from streamloc.calibration.camera.plot import plot_camera  # matplotlib is slow to load

    if not (dark or blinking) or (lit and blinking):
        raise InputError("pass --dark and --lit movies; or a --blinking movie, with a --dark one if there is any")
    gain_options = GainOptions(electrons_per_adu, em_gain, emccd)
    specified_fields = {} if pixel_size is None else {"pixel_size_nm": pixel_size}
    Camera.from_partial_fields({"offset": 0, "electrons_per_adu": 1} | specified_fields)
    if not (lit or blinking):
        gain_options.resolve_gains(None)
    with ExitStack() as exit_stack:
        paths = [path for path in (dark, *(lit or []), blinking) if path]
        movies = [exit_stack.enter_context(open_movie(path, choice)) for path in paths]
        placement = Placement(corner or movies[0].placement.corner, binning or movies[0].placement.binning)
        profile_path = get_profile_path(name, placement.binning or 1)
        outputs = [profile_path, profile_path.with_suffix(".png")]
        with translate_write_errors(profile_path):
            profile_path.parent.mkdir(parents=True, exist_ok=True)
        for output in outputs:
            check_output(output, overwrite=overwrite)
        chip = measure_chip(movies[0], movies[1:] if lit else []) if dark else None
        transfer = estimate_transfer_from_blinking(movies[-1]) if blinking else chip.transfer if chip else None
    fields = build_camera_fields(chip, transfer, gain_options, profile_path.parent.name, placement) | specified_fields
    lines = _build_summary(fields, chip)
    provenance = {
        "streamloc": version("streamloc"),
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
        "movies": [path.name for path in paths],
    }
    with create_files_atomically(outputs, overwrite=overwrite) as (profile, plot):
        write_profile(profile, fields, provenance)
        title = f"{profile_path.parent.name}\n" + "; ".join(
            f"{label} {value}" for label, value in list(lines.items())[:4]
        )
        plot_camera(plot, title, chip, transfer, fields["electrons_per_adu"])
    print_fields(lines | {"Plot": str(outputs[1]), "Use it with": f'--camera "{name}"'})


def _build_summary(fields: CameraFields, chip: ChipCalibration | None) -> dict[str, str]:
    lines = {
        "Offset": f"{fields['offset']:.1f} ADU",
        "Gain": f"{fields['electrons_per_adu']:.4g} electrons per ADU",
        "EM gain": f"{fields['em_gain']:.4g}" if fields["em_gain"] > 1 else "none",
        "Read noise": f"{fields['read_noise_e']:.3g} electrons" + ("" if chip else " (assumed)"),
    }
    if chip:
        noisy_count = (chip.dark.variance > 9 * chip.dark_variance).sum()
        lines["Pixels"] = (
            f"{chip.hot_mask.sum():,} hot, {chip.dead_mask.sum():,} dead "
            f"and {noisy_count:,} with over 3 times the read noise, of {chip.hot_mask.size:,}"
        )
    return lines
