"""Deconvolve a movie in overlapping tiles and frame ranges, on threads or on a Dask cluster."""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from pydantic import Field

from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations
from streamloc.core.model import Model
from streamloc.deconvolution.emitter_extraction import Emitters
from streamloc.deconvolution.forward_model import ForwardModel, Stack
from streamloc.deconvolution.methods import METHODS, Estimate
from streamloc.execution.dask_cluster import Cluster, Task, connect_executor
from streamloc.execution.deconvolution_scene import Window, estimate_crowded_scene
from streamloc.execution.pipeline import resolve_worker_count
from streamloc.io.movies import Movie, MovieChoice, MovieSource, open_movie
from streamloc.io.progress import track_frame_progress

TARGET_CELL_SIZE_NM = 25.0  # used unless `zoom` is given
TILE_MARGIN_SIGMAS = 4.5  # in PSF widths; the margin is solved with the tile, then cropped
MAX_IMAGE_CELLS = 1 << 28  # 1 GB of float32
MAX_3B_FULL_FRAME_PIXELS = 40 * 40  # 3B takes hours on more, so that requires an explicit region

Region = tuple[int, int, int, int]


class DeconvolutionSettings(Model):
    method: Literal["compressed-sensing", "deconstorm", "3b"] = Field(
        default="compressed-sensing", description="Density estimator"
    )
    zoom: int | None = Field(
        default=None, ge=2, le=16, description="Grid cells along a pixel's side; cells are about 25 nm if not given"
    )
    psf_sigma_nm: float | None = Field(default=None, gt=0, description="PSF width; measured from the data if not given")


@dataclass(frozen=True)
class DeconvolutionResult:
    """`image` holds the photons emitted in each cell over all frames. Only compressed sensing gives `emitters`."""

    image: Stack
    pixel_size_nm: float  # of the image
    origin_nm: tuple[float, float]  # x and y of the image's outer corner, in frame coordinates
    psf_sigma_nm: float
    emitters: Localizations | None = None


class DeconvolutionJob:
    """Validates the arguments and estimates the forward model on construction. Iterating `run` fills `result.image`."""

    def __init__(
        self,
        movie: Movie,
        camera: Camera,
        settings: DeconvolutionSettings,
        region: Region | None = None,
        frame_range: tuple[int, int] | None = None,
        workers: Cluster | int | None = None,
    ) -> None:
        self._workers = workers if isinstance(workers, Cluster) else resolve_worker_count(workers)
        self._movie, self._method, self._pixel_size_nm = movie, METHODS[settings.method], camera.pixel_size_nm
        self._method_name = settings.method
        self._region = _region_to_window(movie, region)
        self.frames = range(*frame_range or (len(movie),))
        height, width = len(self._region.rows), len(self._region.columns)
        zoom = settings.zoom or min(max(round(camera.pixel_size_nm / TARGET_CELL_SIZE_NM), 2), 16)
        if not 0 <= self.frames.start < self.frames.stop <= len(movie):
            raise InputError(f"frames {self.frames.start} to {self.frames.stop} are not within 0 to {len(movie)}")
        if settings.method == "3b" and region is None and height * width > MAX_3B_FULL_FRAME_PIXELS:
            raise InputError(f"3B on all {width} x {height} pixels is very slow: choose a smaller area with --region")
        if height * width * zoom**2 > MAX_IMAGE_CELLS:
            raise InputError(
                f"an image of {width * zoom} x {height * zoom} cells is over the limit of {MAX_IMAGE_CELLS:,}: "
                "choose a smaller area with --region, or a lower --zoom"
            )
        self._scene = estimate_crowded_scene(movie, camera, self._region, self.frames, zoom, settings.psf_sigma_nm)
        self.result = DeconvolutionResult(
            np.zeros((height * zoom, width * zoom), np.float32),
            self._pixel_size_nm / zoom,
            (self._region.columns.start * self._pixel_size_nm, self._region.rows.start * self._pixel_size_nm),
            self._scene.model.sigma * self._pixel_size_nm,
        )

    def run(self, *, progress: bool) -> Iterator[Localizations]:
        """Yield the emitters, if the method gives any, in frame order.

        Tiles are accumulated in a fixed order, so the image does not depend on the number of workers.
        """
        zoom, area = self._scene.model.zoom, len(self._region.rows) * len(self._region.columns)
        tables, completed = [], 0
        with track_frame_progress("Deconvolving", len(self.frames), show=progress) as advance:
            for (frames, tile, window), (image, emitters) in self._solve_tiles():
                self.result.image[tile.get_slices_in(self._region, zoom)] += (
                    image[tile.get_slices_in(window, zoom)] / self._method.chain_count
                )
                work_per_frame = area * self._method.chain_count
                previously_completed, completed = (
                    completed,
                    completed + len(frames) * len(tile.rows) * len(tile.columns),
                )
                advance(completed // work_per_frame - previously_completed // work_per_frame)
                if emitters is not None:
                    tables.append(self._build_emitter_table(emitters, frames, tile, window))
                    if completed == work_per_frame * (frames.stop - self.frames.start):
                        table, tables = Localizations.concatenate(tables), []
                        yield table[np.argsort(table["frame"], kind="stable")]

    def _solve_tiles(self) -> Iterator[tuple[tuple[range, Window, Window], Estimate]]:
        pending: deque[tuple[tuple[range, Window, Window], Future[Estimate] | Task[Estimate]]] = deque()
        workers = self._workers
        if isinstance(workers, Cluster):
            workers.wait_for_workers()
        executor = workers if isinstance(workers, Cluster) else ThreadPoolExecutor(workers, "streamloc-worker")
        try:
            for frames, tile, window, photons in self._iter_tiles():
                model = self._scene.crop_model(window)
                for chain in range(self._method.chain_count):
                    seed = (frames.start, tile.rows.start, tile.columns.start, chain)
                    future = executor.submit(_estimate_tile, self._method_name, model, photons, seed)
                    pending.append(((frames, tile, window), future))
                    while len(pending) > 2 * (workers.thread_count if isinstance(workers, Cluster) else workers):
                        yield pending[0][0], pending.popleft()[1].result()
            for location, future in pending:
                yield location, future.result()
        finally:
            if isinstance(executor, ThreadPoolExecutor):
                executor.shutdown(cancel_futures=True)

    def _iter_tiles(self) -> Iterator[tuple[range, Window, Window, Stack]]:
        """Yield (frames, tile, tile with margin, photons in that window). Reads one row of tiles at a time."""
        margin, shape = math.ceil(TILE_MARGIN_SIGMAS * self._scene.model.sigma), self._movie.shape
        for frames in _split_range(self.frames, self._method.frame_count):
            for rows in _split_range(self._region.rows, self._method.tile_size):
                band = Window(rows, self._region.columns).add_margin(margin, shape)
                pixels = band.read_pixels(self._movie, frames)
                for columns in _split_range(self._region.columns, self._method.tile_size):
                    tile = Window(rows, columns)
                    window = tile.add_margin(margin, shape)
                    yield frames, tile, window, self._scene.to_photons(pixels[:, *window.get_slices_in(band)], window)

    def _build_emitter_table(self, emitters: Emitters, frames: range, tile: Window, window: Window) -> Localizations:
        x, y = emitters.x + window.columns.start, emitters.y + window.rows.start
        table: dict[str, Any] = {
            "frame": emitters.frame + frames.start,
            "x_nm": x * self._pixel_size_nm,
            "y_nm": y * self._pixel_size_nm,
            "photons": emitters.photons,
            "background": emitters.background,
            "sigma_nm": np.full(len(x), self.result.psf_sigma_nm),
            "precision_nm": emitters.precision * self._pixel_size_nm,
        }
        inside = (tile.columns.start <= x) & (x < tile.columns.stop) & (tile.rows.start <= y) & (y < tile.rows.stop)
        return Localizations(table)[inside]


def _estimate_tile(method_name: str, model: ForwardModel, photons: Stack, seed: tuple[int, ...]) -> Estimate:
    """Run one tile. Its pixels are sent with the task, since a tile is small and takes seconds to solve."""
    return METHODS[method_name].estimate(model, photons, seed)


def _split_range(indices: range, max_length: int) -> list[range]:
    """Split `indices` into the fewest nearly equal ranges of at most `max_length`."""
    edges = np.linspace(indices.start, indices.stop, math.ceil(len(indices) / max_length) + 1).round().astype(int)
    return [range(start, stop) for start, stop in pairwise(edges)]


def _region_to_window(movie: Movie, region: Region | None) -> Window:
    x, y, width, height = region or (0, 0, movie.shape[1], movie.shape[0])
    if not (0 <= x < x + width <= movie.shape[1] and 0 <= y < y + height <= movie.shape[0]):
        raise InputError(
            f"a region of {width} x {height} pixels at x {x}, y {y} is not within the frame of "
            f"{movie.shape[1]} x {movie.shape[0]}: give x, y, width and height in camera pixels"
        )
    return Window(range(y, y + height), range(x, x + width))


def deconvolve(
    frames: MovieSource,
    camera: Camera,
    *,
    region: Region | None = None,
    frame_range: tuple[int, int] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
    channel: str | int | None = None,
    position: str | int | None = None,
    slice: str | int | None = None,
    join: bool = False,
    **settings: Any,
) -> DeconvolutionResult:
    """Reconstruct a movie that is too crowded to localize: an array of shape (frames, height, width), or a file.

    `region` is (x, y, width, height) in camera pixels; `frame_range` is (start, stop), as in a slice.
    `settings` are `method` ("compressed-sensing", "deconstorm" or "3b"), `zoom` and `psf_sigma_nm`; all are optional.
    The other keywords are as for `localize`.
    """
    validated_settings = DeconvolutionSettings(**settings)
    choice = MovieChoice(channel=channel, position=position, slice=slice, join=join)
    with open_movie(frames, choice) as movie, connect_executor(scheduler, workers) as executor:
        job = DeconvolutionJob(movie, camera, validated_settings, region, frame_range, executor)
        tables = list(job.run(progress=progress))
    return replace(job.result, emitters=Localizations.concatenate(tables) if tables else None)
