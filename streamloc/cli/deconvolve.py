"""`streamloc deconvolve`: reconstruct a high-density movie as an image on a finer grid."""

import time
from collections import deque
from pathlib import Path
from typing import Annotated

import typer

from streamloc.cli.console import print_line
from streamloc.cli.flags import CameraFlags, expand_model_flags
from streamloc.cli.options import MovieFile, Scheduler, Workers, print_compile_notice
from streamloc.core.errors import InputError
from streamloc.execution.dask_cluster import connect_executor
from streamloc.execution.deconvolution_job import DeconvolutionJob, DeconvolutionSettings, Region
from streamloc.export.provenance import describe_movie
from streamloc.io.images import TIFF_SUFFIXES, write_tiff
from streamloc.io.movies import MovieChoice, open_movie
from streamloc.io.output import check_output
from streamloc.io.tables import TableInfo, list_table_files, write_table


@expand_model_flags
def deconvolve(
    movie: MovieFile,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="IMAGE", help="A .tif of photons per grid cell")],
    camera: CameraFlags,
    choice: MovieChoice,
    settings: DeconvolutionSettings,
    region: Annotated[
        Region | None, typer.Option(metavar="X Y WIDTH HEIGHT", help="Only this region, in camera pixels from 0")
    ] = None,
    frames: Annotated[
        tuple[int, int] | None, typer.Option(metavar="START STOP", help="Only these frames, from 0; STOP is exclusive")
    ] = None,
    emitters: Annotated[
        Path | None, typer.Option(metavar="TABLE", help="Also write the emitters that compressed sensing finds")
    ] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the image and table if they exist")] = False,
) -> None:
    """Reconstruct a movie whose spots overlap too much to be localized, and write the image."""
    start_time = time.perf_counter()
    if emitters and settings.method != "compressed-sensing":
        raise InputError(f"{settings.method} gives only an image: omit --emitters, or use --method compressed-sensing")
    with open_movie(movie, choice) as source, connect_executor(scheduler, workers) as executor:
        check_output(output, overwrite=overwrite, suffixes=TIFF_SUFFIXES, inputs=source.files)
        for path in list_table_files(emitters) if emitters else ():
            check_output(path, overwrite=overwrite, inputs=source.files)
        resolved_camera = camera.resolve_camera(source, movie)
        print_compile_notice()
        job = DeconvolutionJob(source, resolved_camera, settings, region, frames, executor)
        result = job.result
        selection = {"frames": [job.frames.start, job.frames.stop], "origin_nm": result.origin_nm}
        info = TableInfo(
            source=describe_movie(movie, choice) | selection,
            width=source.shape[1],
            height=source.shape[0],
            frames=len(source),
            camera=resolved_camera,
            settings=settings.model_dump() | {"psf_sigma_nm": result.psf_sigma_nm},
        )
        if emitters:
            write_table(emitters, job.run(progress=True), info, overwrite=overwrite)
        else:
            deque(job.run(progress=True), maxlen=0)
    write_tiff(output, result.image, result.pixel_size_nm, overwrite=overwrite, description=info.model_dump())
    height, width = result.image.shape
    print_line(f"Wrote {width} x {height} cells of {result.pixel_size_nm:.3g} nm to {output}")
    if emitters:
        print_line(f"Emitters: {emitters}")
    print_line(f"Frames:   {len(job.frames):,} by {settings.method}, in {time.perf_counter() - start_time:.1f} s")
    print_line(f"PSF:      sigma {result.psf_sigma_nm:.0f} nm")
