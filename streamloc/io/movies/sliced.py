"""One movie in a multidimensional array that is read on demand, as in Zarr and HDF5."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.core.frames import get_pixel_dtype
from streamloc.io.movies.axes import Axis, MovieChoice, select_indices
from streamloc.io.movies.movie import Movie


class SlicedMovie(Movie):
    """The frames of `array` that `choice` selects. `axes` describes the dimensions before the last two."""

    def __init__(self, array: Any, axes: Sequence[Axis], choice: MovieChoice) -> None:
        self._array, self._indices = array, select_indices(axes, choice)
        self._time_axis = self._indices.index(None) if None in self._indices else None
        self.expected_frame_count = 1 if self._time_axis is None else array.shape[self._time_axis]
        get_pixel_dtype(array.dtype)
        super().__init__(self.expected_frame_count, array.shape[-2:])

    def _drop_unwritten_frames(self, fill_value: float) -> None:
        """An array is created at its full length when recording starts, and unwritten frames read as `fill_value`."""

        def is_blank(frame: int) -> bool:
            pixels = self._read_frames(frame, frame + 1)
            return bool((np.isnan(pixels) if np.isnan(fill_value) else pixels == fill_value).all())

        if len(self) and is_blank(len(self) - 1):
            self._frame_count = bisect_left(range(len(self)), True, key=is_blank)

    def _read_frames(self, start: int, stop: int) -> NDArray[Any]:
        selection = tuple(slice(start, stop) if index is None else index for index in self._indices)
        return np.asarray(self._array[selection]).reshape(-1, *self._array.shape[-2:])[: stop - start]
