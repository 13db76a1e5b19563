"""A movie backed by an array."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamloc.core.errors import InputError
from streamloc.core.frames import check_shape, get_pixel_dtype
from streamloc.io.movies.movie import Movie


class ArrayMovie(Movie):
    """Slices a 3D array-like chunk by chunk, so an HDF5, Zarr or Dask array is never fully loaded."""

    def __init__(self, frames: ArrayLike) -> None:
        try:
            stack: Any = frames if len(getattr(frames, "shape", ())) == 3 else np.asarray(frames)
        except ValueError:
            raise InputError("the frames differ in shape: pass frames of one size") from None
        if len(stack.shape) == 2:
            stack = stack[np.newaxis]
        if len(stack.shape) < 2:
            raise InputError(f"a movie has the shape (frames, height, width), but this one has {stack.shape}")
        if stack.shape[-1] in (3, 4):  # probably an RGB or RGBA image, not a movie 3 or 4 pixels wide
            check_shape(tuple(stack.shape[-3:]))
        get_pixel_dtype(np.asarray(stack[:0]).dtype)
        super().__init__(stack.shape[0], tuple(stack.shape[1:]))
        self._stack = stack

    def _read_frames(self, start: int, stop: int) -> NDArray[Any]:
        return np.asarray(self._stack[start:stop])
