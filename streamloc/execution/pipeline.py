"""Schedule scene estimation and localization for one run.

The scene (background, PSF width and so on) is constant within an epoch. Epochs start at fixed frame numbers, and their
scenes are estimated from earlier frames only. The exception is the first epoch, or first block: it is held until it is
complete, and is localized with a scene from its own frames. So the same frames give the same table, live or from a
file, with any chunk size and any number of workers.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future

from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.core.frames import FIRST_BLOCK_FRAMES, Frame, FrameChunk, Pixels
from streamloc.localization.localizer import localize_chunk
from streamloc.localization.result import ChunkResult
from streamloc.localization.scene import Scene
from streamloc.localization.scene_estimation import (
    check_psf_settings,
    estimate_first_scene,
    estimate_initial_scene,
    is_background_current,
    update_scene,
    update_spot_statistics,
)
from streamloc.localization.settings import Settings
from streamloc.localization.source_tracking import track_steady_sources

MIN_EPOCH_FRAMES, MAX_EPOCH_FRAMES = FIRST_BLOCK_FRAMES, 128
MAX_SCENE_AGE_FRAMES = 512  # a scene with a smooth background is kept for up to this long
MAX_BACKGROUND_AGE_FRAMES = 4096  # and that background, if it does not change, for up to this long
# The sample frames of a scene. Large frames have fewer, to limit the memory and the delay of an update.
SAMPLE_COUNT, LARGE_FRAME_SAMPLE_COUNT, LARGE_FRAME_PIXELS = 32, 16, 1 << 20
# Updating from larger frames takes as long as localizing tens of them. So a scene is kept for `MAX_SCENE_AGE_FRAMES`,
# and from `MAX_EPOCH_FRAMES` on it applies one epoch later, so that the other workers do not wait for it.
HUGE_FRAME_PIXELS = 1 << 21
SMOOTH_SAMPLE_COUNT = 12  # enough for a smooth background, which is also averaged over neighbouring pixels

Localizer = Callable[[FrameChunk, Scene, Settings], ChunkResult]


def compute_epoch_length(offset: int) -> int:
    """Return the length of the epoch that contains the frame at `offset` from the run's start.

    Early epochs are shorter, since samples bleach fastest at first. Each epoch starts at a multiple of its length.
    """
    return min(max(1 << offset.bit_length() >> 1, MIN_EPOCH_FRAMES), MAX_EPOCH_FRAMES)


def select_sample_offsets(offsets: range, sample_count: int) -> list[int]:
    """Return the `offsets`, all of one epoch, that are sampled for scene estimation: one per stride.

    The index within the stride varies by growing steps, since a fixed one could alias with periodic activation pulses.
    """
    stride = max(compute_epoch_length(offsets.start), 2 * MIN_EPOCH_FRAMES) // sample_count
    stride_indices = range(offsets.start // stride, offsets[-1] // stride + 1)
    return [offset for n in stride_indices if (offset := (n + 1) * stride - 1 - n * (n + 1) // 2 % stride) in offsets]


class Pipeline:
    """Submits chunks and scene updates to `executor`, which must be FIFO: a chunk's task blocks on its scene's task.

    Held and sampled frames are copied, unless `immutable_pixels` guarantees that submitted pixels never change.
    With `merge_epochs`, `submit` waits for the scenes, and joins the epochs that keep one scene into one task.
    `localizer` replaces `localize_chunk`.
    """

    def __init__(
        self,
        camera: Camera,
        settings: Settings,
        executor: Executor,
        *,
        immutable_pixels: bool = False,
        merge_epochs: bool = False,
        localizer: Localizer | None = None,
    ) -> None:
        check_psf_settings(camera, settings)
        self._camera, self._settings, self._executor = camera, settings, executor
        self._immutable_pixels = immutable_pixels
        self._merge_epochs = merge_epochs
        self._localizer = localizer
        self._scene: Future[Scene] | None = None  # None until the first block ends
        self._current_scene: Future[Scene] | None = None  # `_scene`, or for huge frames the one before it
        self._provisional_scene: Future[Scene] | None = None
        self._held_chunks: list[tuple[FrameChunk, Settings]] = []
        self._sample_count = SAMPLE_COUNT
        self._samples: deque[Frame] = deque()
        self._origin_frame = self._next_update_frame = 0

    @property
    def is_holding(self) -> bool:
        """Whether submitted chunks are waiting for the end of the first block."""
        return bool(self._held_chunks)

    def submit(self, chunk: FrameChunk) -> list[Future[ChunkResult]]:
        """Return one future for each held chunk, then one for each epoch that `chunk` overlaps.

        If `chunk` ends before the last frame of the first block, hold it and return no future: see `flush`.
        Chunks must be submitted in frame order, and their pixels must not change until the futures complete.
        """
        futures = []
        first_frame, pixels = chunk.first_frame, chunk.pixels
        if self._scene is None:
            if not self._held_chunks:
                self._origin_frame = first_frame
            remaining_count = max(self._origin_frame + FIRST_BLOCK_FRAMES - first_frame, 0)
            if len(chunk) < remaining_count:
                self._held_chunks.append((FrameChunk(first_frame, self._retain_pixels(pixels)), self._settings))
                return []
            futures = self._end_first_block(pixels[:remaining_count])
        epochs = self.iter_epochs(
            range(first_frame, first_frame + len(chunk)), lambda frame: pixels[frame - first_frame]
        )
        for frames, scene in _merge_equal_scenes(epochs) if self._merge_epochs else epochs:
            epoch_chunk = FrameChunk(frames.start, pixels[frames.start - first_frame : frames.stop - first_frame])
            futures.append(self._submit_localization(epoch_chunk, scene, self._settings))
        return futures

    def submit_provisional(self, chunk: FrameChunk) -> Future[ChunkResult]:
        """Localize `chunk`, which `submit` has just held, on a flat background. This changes no other result."""
        if self._provisional_scene is None:
            first_chunk, _ = self._held_chunks[0]
            self._provisional_scene = self._executor.submit(
                estimate_initial_scene, first_chunk.pixels[0], self._camera, self._settings
            )
        return self._submit_localization(chunk, self._provisional_scene, self._settings)

    def flush(self) -> list[Future[ChunkResult]]:
        """Return one future for each held chunk, as if they were a whole movie. Call after the last `submit`."""
        return self._end_first_block(()) if self._held_chunks else []

    def iter_epochs(self, frames: range, read_frame: Callable[[int], Frame]) -> Iterator[tuple[range, Future[Scene]]]:
        """Yield `frames` split at epoch boundaries, with their scenes.

        Nothing is held, so the first call must include the whole first block. Calls `read_frame` only for that block
        and for sampled frames.
        """
        while frames:
            scene = self._advance_scene(frames, read_frame)
            epoch_frames = frames[: self._compute_epoch_end(frames.start) - frames.start]
            yield epoch_frames, scene
            self._samples.extend(self._retain_pixels(read_frame(frame)) for frame in self._select_samples(epoch_frames))
            frames = frames[len(epoch_frames) :]

    def update_settings(self, settings: Settings) -> list[Future[ChunkResult]]:
        """Apply `settings` to later frames.

        A new `psf`, `psf_sigma_nm` or `box` restarts scene estimation with a new first block, and returns the futures
        of `flush`. Otherwise, return no future.
        """
        check_psf_settings(self._camera, settings)
        futures = []
        if any(getattr(settings, name) != getattr(self._settings, name) for name in ("psf", "psf_sigma_nm", "box")):
            futures, self._scene = self.flush(), None
        self._settings = settings
        return futures

    def _retain_pixels(self, pixels: Pixels) -> Pixels:
        return pixels if self._immutable_pixels else pixels.copy()

    def _select_samples(self, frames: range) -> list[int]:
        """Return the frame numbers in `frames`, all of one epoch, that are sampled for scene estimation."""
        origin = self._origin_frame
        return [
            origin + offset
            for offset in select_sample_offsets(range(frames.start - origin, frames.stop - origin), self._sample_count)
        ]

    def _submit_localization(self, chunk: FrameChunk, scene: Future[Scene], settings: Settings) -> Future[ChunkResult]:
        return self._executor.submit(lambda: (self._localizer or localize_chunk)(chunk, scene.result(), settings))

    def _end_first_block(self, last_frames: Iterable[Frame]) -> list[Future[ChunkResult]]:
        """Estimate the first scene from the held chunks and `last_frames`, and submit the held chunks."""
        held_chunks, self._held_chunks, self._provisional_scene = self._held_chunks, [], None
        held_frames = [frame for chunk, _ in held_chunks for frame in chunk.pixels]
        scene = self._submit_first_scene([*held_frames, *last_frames])
        for chunk, _ in held_chunks:
            frames = range(chunk.first_frame, chunk.first_frame + len(chunk))
            self._samples.extend(chunk.pixels[frame - frames.start] for frame in self._select_samples(frames))
        return [self._submit_localization(chunk, scene, settings) for chunk, settings in held_chunks]

    def _submit_first_scene(self, frames: Sequence[Frame]) -> Future[Scene]:
        self._sample_count = LARGE_FRAME_SAMPLE_COUNT if frames[0].size > LARGE_FRAME_PIXELS else SAMPLE_COUNT
        self._samples = deque(self._samples, self._sample_count)
        block = range(self._origin_frame, self._origin_frame + FIRST_BLOCK_FRAMES)
        self._scene = self._executor.submit(_estimate_first_scene, frames, self._camera, self._settings, block)
        self._current_scene, self._next_update_frame = self._scene, self._origin_frame + FIRST_BLOCK_FRAMES
        if len(frames) == FIRST_BLOCK_FRAMES:  # the second epoch has no newer frames to update the scene from
            self._next_update_frame += compute_epoch_length(FIRST_BLOCK_FRAMES)
        return self._scene

    def _advance_scene(self, frames: range, read_frame: Callable[[int], Frame]) -> Future[Scene]:
        """Return the scene of the first of `frames`."""
        if self._scene is None or self._current_scene is None:
            self._origin_frame = frames.start
            return self._submit_first_scene([read_frame(frame) for frame in frames[:FIRST_BLOCK_FRAMES]])
        if frames.start >= self._next_update_frame:
            if self._samples:
                past_frames, samples = range(self._origin_frame, frames.start), tuple(self._samples)
                previous_scene = self._scene
                self._scene = self._executor.submit(_update_scene, previous_scene, samples, self._settings, past_frames)
                is_deferred = samples[0].size > HUGE_FRAME_PIXELS and len(past_frames) >= MAX_EPOCH_FRAMES
                self._current_scene = previous_scene if is_deferred else self._scene
            self._next_update_frame = self._compute_epoch_end(frames.start)
        return self._current_scene

    def _compute_epoch_end(self, frame: int) -> int:
        """Return the first frame number of the epoch after the one that contains `frame`."""
        offset = frame - self._origin_frame
        return frame + compute_epoch_length(offset) - offset % compute_epoch_length(offset)


def _estimate_first_scene(frames: Sequence[Frame], camera: Camera, settings: Settings, block: range) -> Scene:
    return track_steady_sources(estimate_first_scene(frames, camera, settings), block)


def _update_scene(previous: Future[Scene], samples: Sequence[Frame], settings: Settings, past_frames: range) -> Scene:
    """Return the scene of the frame after `past_frames`, which start at the run's origin."""
    scene, offset = previous.result(), len(past_frames)
    epoch_start = offset - offset % compute_epoch_length(offset)
    is_expired = epoch_start % MAX_SCENE_AGE_FRAMES == 0
    is_huge = samples[0].size > HUGE_FRAME_PIXELS
    if is_huge and scene.sigma_is_known and not is_expired and epoch_start != MAX_EPOCH_FRAMES:
        return scene
    update = update_scene
    if is_background_current(scene, samples):
        if epoch_start > MAX_EPOCH_FRAMES and not is_expired:
            return scene
        samples = samples[-SMOOTH_SAMPLE_COUNT:]
        # Among crowded molecules, a background has more error, which each new estimate averages out.
        if scene.is_sparse and epoch_start != MAX_EPOCH_FRAMES and epoch_start % MAX_BACKGROUND_AGE_FRAMES:
            update = update_spot_statistics
    return track_steady_sources(update(scene, samples, settings), past_frames)


def _merge_equal_scenes(epochs: Iterator[tuple[range, Future[Scene]]]) -> Iterator[tuple[range, Future[Scene]]]:
    merged_frames, merged_scene = next(epochs)
    for frames, scene in epochs:
        if scene.result() is merged_scene.result():
            merged_frames = range(merged_frames.start, frames.stop)
        else:
            yield merged_frames, merged_scene
            merged_frames, merged_scene = frames, scene
    yield merged_frames, merged_scene


def resolve_worker_count(requested: int | None) -> int:
    """Return `requested`, or by default the core count less 2 for the acquisition program.

    The default is between 2 and 16, or 1 on a single core.
    """
    if requested is not None and requested < 1:
        raise InputError(f"workers must be 1 or more, not {requested}")
    core_count = os.cpu_count() or 1
    return requested or min(max(core_count - 2, min(core_count, 2)), 16)
