"""Localize a saved movie or an array."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.core.frames import FrameChunk
from streamloc.core.localizations import Localizations
from streamloc.execution.dask_cluster import Cluster, connect_executor
from streamloc.execution.dask_movie_job import ClusterJob
from streamloc.execution.omitted_spots import warn_of_omitted_spots
from streamloc.execution.pipeline import Pipeline, resolve_worker_count
from streamloc.execution.result_summary import ChunkSummary
from streamloc.io.movies import Movie, MovieChoice, MovieSource, open_movie
from streamloc.io.movies.cropped import CroppedMovie, MovieCrop
from streamloc.io.progress import track_frame_progress
from streamloc.localization.result import ChunkResult
from streamloc.localization.scene_estimation import check_psf_placement
from streamloc.localization.settings import Settings
from streamloc.psf.calibration import read_psf


def analyze_movie(
    movie: Movie, camera: Camera, settings: Settings, workers: int | None = None
) -> Iterator[ChunkResult]:
    """Yield results in frame order, computed on `workers` threads. Reads about two chunks ahead per worker."""
    check_psf_placement(movie.placement, settings)
    workers = resolve_worker_count(workers)
    pending: deque[Future[ChunkResult]] = deque()
    with movie.guard_mappings(), ThreadPoolExecutor(workers, "streamloc-worker") as executor:
        camera = camera.crop_maps(movie.shape, movie.placement)
        pipeline = Pipeline(camera, settings, executor, immutable_pixels=True, merge_epochs=True)
        for chunk in movie.iter_chunks(mapped=True):
            # Split the last chunk between the workers, so that they finish together.
            step = len(chunk) if chunk.first_frame + len(chunk) < len(movie) else -(-len(chunk) // workers)
            for start in range(0, len(chunk), step):
                pending.extend(
                    pipeline.submit(FrameChunk(chunk.first_frame + start, chunk.pixels[start : start + step]))
                )
            while len(pending) > 2 * workers + 1:
                yield pending.popleft().result()
        pending.extend(pipeline.flush())
        while pending:
            yield pending.popleft().result()


def summarize_movie(
    movie: Movie, camera: Camera, settings: Settings, workers: Cluster | int | None, *, detailed: bool
) -> Iterator[ChunkSummary]:
    """Yield summaries in frame order. They are identical whether `workers` is a cluster or a thread count."""
    if isinstance(workers, Cluster):
        check_psf_placement(movie.placement, settings)
        return ClusterJob(movie, camera.crop_maps(movie.shape, movie.placement), settings, workers, detailed).run()
    return (
        ChunkSummary.from_result(result, camera, detailed) for result in analyze_movie(movie, camera, settings, workers)
    )


def summarize_crop(
    movie: Movie, crop: MovieCrop, camera: Camera, settings: Settings, workers: Cluster | int | None, *, detailed: bool
) -> Iterator[ChunkSummary]:
    """Like `summarize_movie` for the part that `crop` selects, with the frame numbers and coordinates of `movie`."""
    if crop == MovieCrop():
        yield from summarize_movie(movie, camera, settings, workers, detailed=detailed)
        return
    if crop.roi and settings.psf and read_psf(settings.psf).header.halves:
        raise InputError("a biplane PSF needs both halves of the whole frame: omit the roi")
    view, pixel_nm = CroppedMovie(movie, crop), camera.pixel_size_nm
    for summary in summarize_movie(view, view.crop_camera(camera), settings, workers, detailed=detailed):
        table = summary.localizations.translate(view.left * pixel_nm, view.top * pixel_nm, view.frames.start)
        frames = {"frame": summary.statistics["frame"] + view.frames.start} if detailed else {}
        yield replace(summary, localizations=table, statistics={**summary.statistics, **frames})


def localize(
    frames: MovieSource,
    camera: Camera,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
    channel: str | int | None = None,
    position: str | int | None = None,
    slice: str | int | None = None,
    join: bool = False,
    frame_range: tuple[int | None, int | None] | None = None,
    roi: tuple[int, int, int, int] | None = None,
    **settings: Any,
) -> Localizations:
    """Localize the molecules in an array of shape (frames, height, width), in one frame, or in a saved movie.

    `settings` are the fields of `Settings`, such as `method="radial"`; all are optional.
    `channel`, `position` and `slice` select one movie in a file that holds several, by name or by index from 0.
    `join` reads a directory of stacks as one movie.
    `frame_range` is (start, stop), and `roi` is (x, y, width, height) in pixels. The table keeps the movie's frame
    numbers and coordinates.
    `scheduler` is the address of a Dask cluster, to use instead of `workers` threads.
    `progress` shows a progress bar on a terminal.
    Warns if molecules are omitted because they are too dense, or beyond the z range of the calibration.
    """
    validated_settings = Settings(**settings)
    choice = MovieChoice(channel=channel, position=position, slice=slice, join=join)
    if frame_range is not None and not (isinstance(frame_range, tuple | list) and len(frame_range) == 2):
        raise InputError(f"frame_range must be a pair (start, stop), not {frame_range!r}")
    range_text = ":".join("" if frame is None else str(frame) for frame in frame_range) if frame_range else None
    crop, tables, status_counts = MovieCrop(frames=range_text, roi=roi), [], []
    with (
        open_movie(frames, choice) as movie,
        connect_executor(scheduler, workers) as executor,
        track_frame_progress("Localizing", len(crop.select_frames(len(movie))), show=progress) as advance,
    ):
        for summary in summarize_crop(movie, crop, camera, validated_settings, executor, detailed=False):
            tables.append(summary.localizations)
            status_counts.append(summary.status_counts)
            advance(summary.frame_count)
    warn_of_omitted_spots(status_counts)
    return Localizations.concatenate(tables)
