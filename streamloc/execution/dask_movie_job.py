"""Localize a saved movie on a Dask cluster.

The client estimates the scenes from the first block and a few frames of each epoch. The workers read the file.
"""

import hashlib
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.core.frames import CHUNK_PIXELS, FIRST_BLOCK_FRAMES, FrameChunk
from streamloc.execution.dask_cluster import TASKS_PER_THREAD, Cluster, Shared, Task
from streamloc.execution.pipeline import Pipeline
from streamloc.execution.result_summary import ChunkSummary
from streamloc.io.movies import Movie, MovieChoice, open_movie
from streamloc.localization.localizer import localize_chunk
from streamloc.localization.scene import Scene
from streamloc.localization.settings import Settings

MIN_TASK_DURATION_S, MAX_TASK_DURATION_S = 0.08, 1.0  # long compared with Dask's overhead of a few ms per task
INITIAL_TASK_PIXELS = 1 << 22  # until a task has been timed
MAX_TASK_PIXELS = 1 << 29
MAX_PENDING_PIXEL_TASKS = 32  # applies when tasks contain pixels instead of a `MovieReference`

# The summaries and the task's duration in seconds, or None if the worker cannot open the movie.
TaskResult = tuple[list[ChunkSummary], float] | None


@dataclass(frozen=True)
class EpochSlice:
    """Frames of one epoch, with their scene."""

    frames: range
    scene: Scene | Shared


def _compute_fingerprint(movie: Movie) -> object:
    frames = (movie.read(index, index + 1).pixels for index in (0, len(movie) // 2, len(movie) - 1))
    return len(movie), movie.shape, [hashlib.sha256(frame.data).digest() for frame in frames]


@dataclass
class MovieReference:
    """Identifies a movie to workers. Each thread opens it once; it is closed when this is garbage-collected."""

    path: Path
    choice: MovieChoice
    fingerprint: object

    @cached_property
    def _movies_by_thread(self) -> dict[int, Movie | None]:
        return {}

    def get_movie(self) -> Movie | None:
        """Return this thread's open movie, or None if `path` cannot be opened or its fingerprint differs."""
        if (thread_id := threading.get_ident()) not in self._movies_by_thread:
            try:
                movie = open_movie(self.path, self.choice)
                weakref.finalize(self, movie.close)
                self._movies_by_thread[thread_id] = movie if _compute_fingerprint(movie) == self.fingerprint else None
            except InputError:
                self._movies_by_thread[thread_id] = None
        return self._movies_by_thread[thread_id]


def _is_movie_available(reference: MovieReference) -> bool:
    return reference.get_movie() is not None


def _localize_ranges(
    source: MovieReference | list[list[FrameChunk]],
    ranges: list[range],
    settings: Settings,
    detailed: bool,
    *scenes: Scene,
) -> TaskResult:
    started_s = time.perf_counter()
    chunks_by_range: Iterable[Iterable[FrameChunk]]
    guard: AbstractContextManager[None]
    if not isinstance(source, MovieReference):
        chunks_by_range, guard = source, nullcontext()
    elif (movie := source.get_movie()) is not None:
        chunks_by_range = [movie.iter_chunks(frames=frames, mapped=True) for frames in ranges]
        guard = movie.guard_mappings()
    else:
        return None
    with guard:
        summaries = [
            ChunkSummary.from_result(localize_chunk(chunk, scene, settings), scene.camera, detailed)
            for chunks, scene in zip(chunks_by_range, scenes, strict=True)
            for chunk in chunks
        ]
    return summaries, time.perf_counter() - started_s


class ClusterJob:
    """Splits `movie` into tasks for `cluster`. `detailed` is passed to `ChunkSummary.from_result`."""

    def __init__(self, movie: Movie, camera: Camera, settings: Settings, cluster: Cluster, detailed: bool) -> None:
        self._movie, self._camera, self._settings = movie, camera, settings
        self._cluster, self._detailed = cluster, detailed
        self._seconds_per_frame = 0.0  # on a worker, from the latest task
        cluster.wait_for_workers()
        self._movie_reference = (
            cluster.share_value(MovieReference(*movie.origin, _compute_fingerprint(movie))) if movie.origin else None
        )
        if self._movie_reference:
            probes = [
                cluster.submit(_is_movie_available, self._movie_reference, worker=worker)
                for worker in cluster.threads_by_worker
            ]
            if workers_without_movie := [probe.worker for probe in probes if not probe.result()]:
                self._fall_back_to_pixel_transfer(workers_without_movie[0])

    def run(self) -> Iterator[ChunkSummary]:
        """Yield summaries in frame order, with about `TASKS_PER_THREAD` tasks pending per thread."""
        pending: deque[tuple[list[EpochSlice], Task[TaskResult]]] = deque()
        for batch in self._iter_batches():
            while len(pending) > TASKS_PER_THREAD * self._cluster.thread_count or (
                len(pending) >= MAX_PENDING_PIXEL_TASKS and not self._movie_reference
            ):
                yield from self._collect_results(*pending.popleft())
            pending.append((batch, self._submit(batch)))
        while pending:
            yield from self._collect_results(*pending.popleft())

    def _iter_batches(self) -> Iterator[list[EpochSlice]]:
        """Yield each task's frames: several short epochs, or part of a long one, whose scene is uploaded only once."""
        movie, batch, capacity = self._movie, list[EpochSlice](), self._compute_task_frame_count(0)
        with ThreadPoolExecutor(1, "streamloc-learner") as scene_executor:
            pipeline = Pipeline(self._camera, self._settings, scene_executor, immutable_pixels=True)
            # Cached, since the sampled frames of the first block are requested twice.
            read_frame = lru_cache(FIRST_BLOCK_FRAMES)(lambda index: movie.read(index, index + 1).pixels[0])
            for frames, scene_future in pipeline.iter_epochs(range(len(movie)), read_frame):
                scene = (
                    self._cluster.share_value(scene_future.result())
                    if len(frames) > capacity
                    else scene_future.result()
                )
                while frames:
                    batch.append(epoch_slice := EpochSlice(frames[:capacity], scene))
                    frames, capacity = frames[capacity:], capacity - len(epoch_slice.frames)
                    if not capacity:
                        yield batch
                        batch, capacity = [], self._compute_task_frame_count(epoch_slice.frames.stop)
        if batch:
            yield batch

    def _compute_task_frame_count(self, start: int) -> int:
        """Return the size of the task that begins at frame `start`.

        Tasks shrink towards the end of the movie, so that the workers finish together.
        """
        frame_pixels = self._movie.shape[0] * self._movie.shape[1]
        frame_count = INITIAL_TASK_PIXELS / frame_pixels
        if self._seconds_per_frame:
            duration_s = (
                self._seconds_per_frame * (len(self._movie) - start) / (TASKS_PER_THREAD * self._cluster.thread_count)
            )
            frame_count = min(max(duration_s, MIN_TASK_DURATION_S), MAX_TASK_DURATION_S) / self._seconds_per_frame
        return max(
            int(min(frame_count, (MAX_TASK_PIXELS if self._movie_reference else CHUNK_PIXELS) / frame_pixels)), 1
        )

    def _submit(self, batch: list[EpochSlice]) -> Task[TaskResult]:
        ranges = [epoch_slice.frames for epoch_slice in batch]
        source = self._movie_reference or [list(self._movie.iter_chunks(frames=frames)) for frames in ranges]
        scenes = (epoch_slice.scene for epoch_slice in batch)
        return self._cluster.submit(_localize_ranges, source, ranges, self._settings, self._detailed, *scenes)

    def _collect_results(self, batch: list[EpochSlice], task: Task[TaskResult]) -> list[ChunkSummary]:
        while (result := task.result()) is None:  # a worker that joined after the probes cannot open the movie
            self._fall_back_to_pixel_transfer(task.worker)
            task = self._submit(batch)
        summaries, duration_s = result
        self._seconds_per_frame = duration_s / sum(len(epoch_slice.frames) for epoch_slice in batch)
        return summaries

    def _fall_back_to_pixel_transfer(self, worker: str | None) -> None:
        if self._movie_reference:
            warnings.warn(
                f"the worker {worker} does not have {self._movie.files[0]} under that path, so the pixels are sent "
                "through the scheduler, which is slower: mount the directory at the same path on every worker",
                stacklevel=2,
            )
        self._movie_reference = None
