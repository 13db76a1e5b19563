"""`streamloc localize`: localize saved movies, and write tables and images."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numpy.typing import NDArray

from streamloc.analysis.health import HealthMonitor
from streamloc.cli.batch import Batch, InvalidInput, Job
from streamloc.cli.console import print_line
from streamloc.cli.export import build_summary_row, print_export_summary
from streamloc.cli.flags import CameraFlags, expand_model_flags
from streamloc.cli.movie_inputs import MovieInput, iter_movie_inputs
from streamloc.cli.options import Outputs, Scheduler, SummaryFile, Workers, print_compile_notice
from streamloc.cli.paths import resolve_templates
from streamloc.core.errors import StreamlocError
from streamloc.core.localizations import Localizations
from streamloc.core.spots import SpotStatus
from streamloc.execution.dask_cluster import Cluster, connect_executor
from streamloc.execution.movie import summarize_crop
from streamloc.export.exporter import export_localizations, list_output_files
from streamloc.export.options import ExportOptions
from streamloc.export.provenance import describe_movie, describe_psf
from streamloc.export.volume import VolumeOptions, export_volume
from streamloc.io.batch_summary import SummaryRow
from streamloc.io.movies import Movie, MovieChoice
from streamloc.io.movies.cropped import MovieCrop
from streamloc.io.progress import track_frame_progress
from streamloc.io.runs.info import PsfRecord
from streamloc.io.tables import TableInfo
from streamloc.localization.settings import Settings

Movies = Annotated[
    list[Path],
    typer.Argument(
        metavar="MOVIE", help="Files or directories. With several, put {movie} in --output, or make it a directory"
    ),
]


@expand_model_flags
def localize(
    movies: Movies,
    outputs: Outputs,
    camera: CameraFlags,
    choice: MovieChoice,
    crop: MovieCrop,
    volume: VolumeOptions,
    settings: Settings,
    options: ExportOptions,
    workers: Workers = None,
    scheduler: Scheduler = None,
    summary: SummaryFile = None,
) -> None:
    """Localize the molecules in saved movies, and write them as tables or images."""
    templates, psf = (
        resolve_templates(outputs, "{movie}.csv"),
        describe_psf(Path(settings.psf)) if settings.psf else None,
    )
    volume.check_compatibility(settings.psf, choice, options, templates)
    with ExitStack() as exit_stack:

        @cache
        def get_executor() -> Cluster | int | None:
            executor = exit_stack.enter_context(connect_executor(scheduler, workers))
            print_compile_notice()
            return executor

        planner = _Planner(templates, camera, crop, volume, settings, psf, options, get_executor)
        entries = [
            entry if isinstance(entry, InvalidInput) else planner.plan_job(entry)
            for entry in iter_movie_inputs(movies, choice, volume.join_slices, exit_stack)
        ]
        if scheduler and any(isinstance(entry, Job) for entry in entries):
            get_executor()  # so that a wrong address fails once, not for each movie
        Batch("localize", "movie", templates, summary, options.overwrite).run_jobs(entries)


@dataclass(frozen=True)
class _Planner:
    templates: list[str]
    camera: CameraFlags
    crop: MovieCrop
    volume: VolumeOptions
    settings: Settings
    psf: PsfRecord | None
    options: ExportOptions
    get_executor: Callable[[], Cluster | int | None]

    def plan_job(self, source: MovieInput) -> Job | InvalidInput:
        try:
            info, outputs = self._describe_table(source), source.expand_outputs(self.templates)
            files = list_output_files(outputs, info, self.options)
        except StreamlocError as error:
            return InvalidInput(source.name, error)
        inputs = [
            *dict.fromkeys(file for movie in source.movies for file in movie.files),
            *self.options.list_input_files(),
        ]
        settings = [info.model_dump(mode="json", exclude={"streamloc"}), self.options.model_dump(exclude={"overwrite"})]
        return Job(source.name, inputs, files, settings, partial(self._run_job, source, info, outputs))

    def _describe_table(self, source: MovieInput) -> TableInfo:
        movie, *other_slices = source.movies
        camera = self.camera.resolve_camera(movie, source.path)
        for other_slice in other_slices:
            other_slice.placement = movie.placement
        height, width = (self.psf and self.psf.field) or movie.shape
        description = describe_movie(source.path, source.choice) | self.crop.model_dump(exclude_none=True)
        if self.volume.join_slices:
            description["stage_nm"] = self.volume.resolve_positions(movie.files[0], len(source.movies))
        return TableInfo(
            source=description,
            width=width,
            height=height,
            roi=self.crop.roi and self.crop.select_region(movie.shape),
            frames=min(self.crop.select_frames(len(each)).stop for each in source.movies),
            camera=camera,
            settings=self.settings.model_dump(mode="json"),
            psf=self.psf,
        )

    def _run_job(self, source: MovieInput, info: TableInfo, outputs: list[Path], overwrite: bool) -> SummaryRow:
        executor, start_time, camera = self.get_executor(), time.perf_counter(), info.camera
        options = self.options.model_copy(update={"overwrite": overwrite})
        width, height = info.roi[2:] if info.roi else (info.width, info.height)
        status_counts, psf, frame_count, findings = np.zeros(len(SpotStatus), np.intp), "", 0, list[str]()

        def iter_batches(movie: Movie) -> Iterator[Localizations]:
            nonlocal status_counts, psf, frame_count
            health = HealthMonitor(camera, (height, width))
            with movie, track_frame_progress("Localizing", len(self.crop.select_frames(len(movie)))) as advance:
                for result in summarize_crop(movie, self.crop, camera, self.settings, executor, detailed=True):
                    health.add(result.statistics)
                    status_counts += result.status_counts
                    frame_count += result.frame_count
                    box = f"box {result.box_size} x {result.box_size} px"
                    psf = f"{_describe_psf_model(info.psf, result.psf_sigma_nm)}, {box}"
                    advance(result.frame_count)
                    yield result.localizations
            findings.extend(map(str, health.overall()))

        if self.volume.join_slices:
            export_result, drift_text = export_volume(map(iter_batches, source.movies), info, outputs, options)
        else:
            export_result, drift_text = export_localizations(iter_batches(*source.movies), info, outputs, options), ""
        duration_s = time.perf_counter() - start_time
        print_export_summary(export_result, outputs, drift_text)
        print_line(
            f"Frames:   {frame_count:,} of {width} x {height} px of {camera.pixel_size_nm:g} nm, in {duration_s:.1f} s"
        )
        print_line(f"Rejected: {_format_rejections(status_counts)}")
        print_line(f"PSF:      {psf}")
        for finding in findings:
            print_line(f"Finding:  {finding}")
        if not export_result.unfiltered_row_count:
            print_line("Warning: no molecule was found: check the camera's values, or lower --threshold", err=True)
        is_truncated = any(movie.is_truncated or len(movie) < movie.expected_frame_count for movie in source.movies)
        return (
            {"frames": frame_count}
            | build_summary_row(export_result)
            | ({"drift": drift_text} if drift_text else {})
            | {
                "warnings": "the movie is truncated" * is_truncated,
                "rejected_spots": int(status_counts.sum() - status_counts[SpotStatus.ACCEPTED]),
                "psf": psf,
                "findings": "; ".join(findings),
                "duration_s": round(duration_s, 1),
            }
        )


def _describe_psf_model(psf: PsfRecord | None, sigma_nm: float) -> str:
    if psf is None:
        return f"sigma {sigma_nm:.0f} nm"
    return f"{psf.model} from {psf.file}, z from {psf.z_range_nm[0]:z.0f} to {psf.z_range_nm[1]:z.0f} nm"


def _format_rejections(status_counts: NDArray[np.intp]) -> str:
    counts = {
        status: status_counts[status]
        for status in SpotStatus
        if status != SpotStatus.ACCEPTED and status_counts[status]
    }
    reasons = ", ".join(f"{count:,} {status.name.lower()}" for status, count in counts.items())
    return f"{sum(counts.values()):,} of {status_counts.sum():,} spots ({reasons})" if counts else "none"
