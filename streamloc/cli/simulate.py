"""`streamloc simulate`: write a simulated movie and its ground truth."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer
from tifffile import TiffWriter

from streamloc.calibration.camera.profile import get_profile_path, write_profile
from streamloc.cli.console import print_line
from streamloc.cli.flags import expand_model_flags
from streamloc.cli.scene import CameraName, build_scene, create_scene_flags_model
from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations
from streamloc.io.images import TIFF_SUFFIXES
from streamloc.io.output import check_output, create_file_atomically, translate_write_errors
from streamloc.io.progress import track_frame_progress
from streamloc.io.tables import TableInfo, list_table_files, write_table
from streamloc.simulation import Biplane, Microscope, Scene, with_pixel_maps
from streamloc.simulation.fixed_emitters import iter_bead_planes
from streamloc.simulation.microscope import Exposure
from streamloc.simulation.scene import SAMPLES

Flags = create_scene_flags_model(Scene.model_fields, Biplane.model_fields)

DEFAULT_FRAME_COUNT, DEFAULT_PLANE_COUNT = 1000, 81
MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**25
TAG_BYTES_PER_FRAME = 256


@expand_model_flags
def simulate(
    *,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The movie, a .tif")],
    truth: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A .csv or .parquet; MOVIE_truth.csv if not given")
    ] = None,
    frames: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=10**7,
            metavar="N",
            help=f"{DEFAULT_FRAME_COUNT}, or {DEFAULT_PLANE_COUNT} for beads, if not given",
        ),
    ] = None,
    sample: Annotated[
        Literal["plain", "cell", "cell-3d"], typer.Option(help="Preset scene; the defaults shown are those of plain")
    ] = "plain",
    z_step: Annotated[float | None, typer.Option(metavar="NM", help="Make a z-stack of beads, with this step")] = None,
    camera: CameraName = "scmos",
    pixel_maps: Annotated[
        bool, typer.Option("--pixel-maps", help="Give each pixel its own offset, gain and noise, and save the profile")
    ] = False,
    flags: Flags,  # type: ignore[valid-type]
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that exist")] = False,
) -> None:
    """Simulate a movie of blinking molecules, or a z-stack of beads, and write a table of their true positions."""
    scene = build_scene(SAMPLES[sample], camera, flags)
    if pixel_maps:
        if scene.camera.em_gain > 1 or scene.camera.maps:
            raise InputError("--pixel-maps needs an sCMOS camera, with no EM gain and no maps of its own")
        scene = scene.replace_fields(camera=with_pixel_maps(scene.camera, scene.shape, scene.seed))
    check_output(output, overwrite=overwrite, suffixes=TIFF_SUFFIXES)
    truth = truth or output.with_name(f"{output.stem}_truth.csv")
    if truth.suffix.lower() not in (".csv", ".parquet") or truth.name.lower().endswith(".smap.csv"):
        raise InputError(f"{truth} cannot store all ground-truth columns: end its name in a plain .csv, or .parquet")
    profile_directory = output.resolve().with_name(f"{output.stem}_camera")
    profile = get_profile_path(profile_directory, maps.binning) if (maps := scene.camera.maps) else None
    for path in [*list_table_files(truth), *([profile] if profile and profile_directory.exists() else [])]:
        check_output(path, overwrite=overwrite)

    frame_count = frames or (DEFAULT_FRAME_COUNT if z_step is None else DEFAULT_PLANE_COUNT)
    exposures = (
        islice(Microscope(scene), frame_count) if z_step is None else iter_bead_planes(scene, frame_count, z_step)
    )
    settings = scene.model_dump(mode="json", exclude={"camera"}) | {"z_step_nm": z_step}
    height, width = scene.shape
    info = TableInfo(
        source={"simulation": output.name},
        width=width,
        height=height,
        frames=frame_count,
        camera=scene.camera,
        settings=settings,
    )
    row_count = _write_movie_and_truth(output, truth, exposures, info, scene.focused_sigma_nm, overwrite)
    if profile:
        with translate_write_errors(profile):
            profile_directory.mkdir(exist_ok=True)
        with create_file_atomically(profile, overwrite=overwrite) as file:
            write_profile(file, dict(scene.camera), info.source)
    print_line(f"Movie:  {output}, {frame_count:,} frames of {width} x {height} px")
    print_line(f"Truth:  {truth}, {row_count:,} rows")
    print_line(
        f'Camera: --camera "{profile_directory}"' if profile else f"Camera: {_format_camera_flags(scene.camera)}"
    )


def _write_movie_and_truth(
    movie: Path, truth: Path, exposures: Iterable[Exposure], info: TableInfo, sigma_nm: float, overwrite: bool
) -> int:
    """Write both files frame by frame, in constant memory. Return the number of rows in `truth`."""
    needs_bigtiff = info.frames * (2 * info.width * info.height + TAG_BYTES_PER_FRAME) > MAX_CLASSIC_TIFF_BYTES
    pixels_per_cm, row_count = 1e7 / info.camera.pixel_size_nm, 0

    def write_frames(tiff: TiffWriter) -> Iterator[Localizations]:
        nonlocal row_count
        with track_frame_progress("Simulating", info.frames) as advance:
            for frame, emitters in exposures:
                tiff.write(
                    frame, contiguous=True, resolution=(pixels_per_cm, pixels_per_cm), resolutionunit="CENTIMETER"
                )
                row_count += len(emitters)
                advance(1)
                required_columns = {
                    "sigma_nm": np.full(len(emitters), sigma_nm),
                    "precision_nm": np.zeros(len(emitters)),
                }
                yield Localizations(emitters.columns | required_columns)

    with create_file_atomically(movie, overwrite=overwrite) as file, TiffWriter(file, bigtiff=needs_bigtiff) as tiff:
        write_table(truth, write_frames(tiff), info, overwrite=overwrite)
    return row_count


def _format_camera_flags(camera: Camera) -> str:
    gain = f" --em-gain {camera.em_gain:g}" if camera.em_gain > 1 else ""
    return (
        f"--pixel-size {camera.pixel_size_nm:g} --offset {camera.offset:g} "
        f"--electrons-per-adu {camera.electrons_per_adu:g}{gain} --read-noise {camera.read_noise_e:g}"
    )
