"""The base class of all movie readers."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from streamloc.core.frames import CHUNK_PIXELS, FrameChunk, as_pixels, check_shape
from streamloc.core.placement import Placement
from streamloc.io.movies.axes import MovieChoice
from streamloc.io.movies.mapping import FileMapper
from streamloc.io.reading import parse_size, translate_read_errors

CONVERSION_ADVICE = "export it as OME-TIFF, with the acquisition program or with Bio-Formats in Fiji"

# Exclusive limits, which leave out the placeholders that software writes for an unknown value (0, or a gain of 1).
_CAMERA_SETTING_RANGES = {"offset": (0, 1e5), "electrons_per_adu": (1e-3, 1e3), "em_gain": (1, 5001)}


class IncompleteMovieWarning(UserWarning):
    """The movie is truncated, and only its complete frames are read."""


class Movie(ABC):
    """Frames of one `shape`, (height, width), read on demand. Not thread-safe."""

    files: tuple[Path, ...] = ()  # the files that contain the frames
    origin: tuple[Path, MovieChoice] | None = None  # `open_movie` arguments, for another process
    pixel_size_nm: float | None = None  # from the metadata, if it has a plausible calibration
    camera_settings: Mapping[str, float] = MappingProxyType({})  # other `Camera` fields that the metadata records
    placement = Placement()  # on the sensor, from the metadata
    expected_frame_count = 0  # as declared by the metadata
    is_truncated = False  # the data ends abruptly, regardless of `expected_frame_count`
    truncation_note = ""  # appended to the warning about a truncated movie

    def __init__(self, frame_count: int, shape: tuple[int, ...]) -> None:
        check_shape(shape)
        self.shape = (shape[0], shape[1])
        self._frame_count = frame_count
        self._resources = ExitStack()  # subclasses register their open files here
        self._mapper: FileMapper | None = None  # set by `_map_frames`
        self._free_buffers: list[NDArray[np.uint8]] = []

    @abstractmethod
    def _read_frames(self, start: int, stop: int) -> NDArray[Any]:
        """Return frames `start:stop` in their stored dtype, in memory that no later call overwrites."""

    def set_camera_settings(self, **recorded: object) -> None:
        """Set `camera_settings` to the plausible numbers among `recorded`, whose keys are `Camera` fields."""
        values = {field: parse_size(value) for field, value in recorded.items()}
        self.camera_settings = {
            field: values[field]
            for field, (low, high) in _CAMERA_SETTING_RANGES.items()
            if low < values.get(field, low) < high
        }

    def copy_metadata(self, source: Movie) -> None:
        """Take the pixel size, the camera settings and the placement from `source`."""
        self.pixel_size_nm, self.placement = source.pixel_size_nm, source.placement
        self.camera_settings = source.camera_settings

    def _allocate_frames(self, frame_count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return an uninitialized array of `frame_count` frames, whose buffer is reused once it is unreferenced.

        Page faults on a new buffer cost three times as much as reading into it.
        """
        size_bytes = frame_count * self.shape[0] * self.shape[1] * dtype.itemsize
        buffer = self._free_buffers.pop() if self._free_buffers else None
        if buffer is None or len(buffer) != size_bytes:
            buffer = np.empty(size_bytes, np.uint8)
        pixels = np.frombuffer(buffer.data, dtype)  # the base of every derived view, unlike `buffer`
        weakref.finalize(pixels, self._free_buffers.append, buffer).atexit = False
        return pixels.reshape(frame_count, *self.shape)

    def _map_frames(self, start: int, stop: int) -> NDArray[Any]:
        """Like `_read_frames`, but memory-mapped where the subclass supports it."""
        return self._read_frames(start, stop)

    def read(self, start: int, stop: int, *, mapped: bool = False) -> FrameChunk:
        """Return the frames that the slice `start:stop` selects.

        `mapped` avoids a copy where possible. The caller must hold only a few chunks, briefly, not write to them,
        and must use them within `guard_mappings`.
        """
        frames = range(len(self))[start:stop]
        with translate_read_errors(self.files[0]) if self.files else nullcontext():
            stored = (self._map_frames if mapped else self._read_frames)(frames.start, frames.start + len(frames))
            return FrameChunk(frames.start, as_pixels(stored, frames.start))

    @contextmanager
    def guard_mappings(self) -> Iterator[None]:
        """Raise `InputError` after the block if mapped frames lost their data, which then read as zeros."""
        try:
            yield
        except Exception:
            self._check_mappings()  # the cause, if it raises
            raise
        self._check_mappings()

    def _check_mappings(self) -> None:
        if self._mapper:
            with translate_read_errors(self.files[0]):
                self._mapper.check_integrity()

    def count_frames_in(self, pixel_count: int) -> int:
        """Return the number of frames that fit in `pixel_count` pixels, and at least 1."""
        return max(pixel_count // (self.shape[0] * self.shape[1]), 1)

    def iter_chunks(
        self, chunk_length: int | None = None, *, frames: range | None = None, mapped: bool = False
    ) -> Iterator[FrameChunk]:
        """Yield `frames` (default: all) in chunks of `chunk_length` frames (default: about `CHUNK_PIXELS` pixels)."""
        frames = range(len(self)) if frames is None else frames
        chunk_length = chunk_length or self.count_frames_in(CHUNK_PIXELS)
        for start in frames[::chunk_length]:
            yield self.read(start, min(start + chunk_length, frames.stop), mapped=mapped)

    def create_view(self) -> Self:
        """Return a shallow copy whose `close` does not close this movie's files."""
        movie = copy(self)
        movie._resources = ExitStack()
        return movie

    def close(self) -> None:
        self._resources.close()
        self._free_buffers.clear()

    def __len__(self) -> int:
        return self._frame_count

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
