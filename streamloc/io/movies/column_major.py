"""Read a movie that is stored in column-major (Fortran) order, in which no frame is contiguous."""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.core.frames import get_pixel_dtype
from streamloc.io.movies.movie import Movie
from streamloc.io.movies.planes import read_into

MAX_CACHE_PIXELS = 1 << 27
BLOCK_PIXELS = 1 << 18  # read and transposed at once


class ColumnMajorMovie(Movie):
    """An array of `shape` (frames, height, width) at `offset` in `path`.

    Any range of frames takes a pass over the whole file, so each pass also caches the frames that follow.
    """

    _cache: NDArray[Any]
    _cache_start: int

    def __init__(self, path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        super().__init__(shape[0], shape[1:])
        get_pixel_dtype(dtype)
        if path.stat().st_size < offset + prod(shape) * dtype.itemsize:
            raise InputError("it is truncated and in Fortran order, so no frame is complete: copy or save it again")
        self.files, self._offset, self._dtype = (path,), offset, dtype
        self._clear_cache()

    def _read_frames(self, start: int, stop: int) -> NDArray[Any]:
        if not self._cache_start <= start <= stop <= self._cache_start + len(self._cache):
            # The cache grows with `start`, so that it stays small for a movie that is only opened.
            read_ahead_count = min(16 * start, self.count_frames_in(MAX_CACHE_PIXELS))
            self._clear_cache()
            self._cache_start, self._cache = start, self._read_range(start, max(stop, start + read_ahead_count))
        return np.ascontiguousarray(self._cache[start - self._cache_start : stop - self._cache_start])

    def _read_range(self, start: int, stop: int) -> NDArray[Any]:
        pixel_count = prod(self.shape)
        series = np.empty((pixel_count, min(stop, len(self)) - start), self._dtype)
        block = np.empty((max(BLOCK_PIXELS // len(self), 1), len(self)), self._dtype)
        with self.files[0].open("rb") as file:
            file.seek(self._offset)
            for index in range(0, pixel_count, len(block)):
                series[index : index + len(block)] = read_into(block[: pixel_count - index], file)[:, start:stop]
        return series.reshape(*self.shape[::-1], -1).T

    def _clear_cache(self) -> None:
        self._cache_start, self._cache = 0, np.empty((0, *self.shape), self._dtype)

    def close(self) -> None:
        super().close()
        self._clear_cache()
