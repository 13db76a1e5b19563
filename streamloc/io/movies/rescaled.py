"""Undo the linear transform that a format applied to the pixels in order to store them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.io.movies.movie import Movie

SIGN_OFFSET = 1 << 15  # between signed and unsigned 16-bit values

_SIGN_CHANGE_OFFSETS = {"int16": SIGN_OFFSET, "uint16": -SIGN_OFFSET}  # by stored dtype


class RescaledMovie(Movie):
    """The pixels of `stored`, times `scale`, plus `offset`. `stored` must return writable frames."""

    def __init__(self, stored: Movie, offset: float, scale: float = 1) -> None:
        super().__init__(len(stored), stored.shape)
        self._stored, self._offset, self._scale = self._resources.enter_context(stored), offset, scale
        self.files, self.expected_frame_count = stored.files, stored.expected_frame_count

    def _read_frames(self, start: int, stop: int) -> NDArray[Any]:
        pixels = self._stored._read_frames(start, stop)
        if self._scale == 1 and self._offset == _SIGN_CHANGE_OFFSETS.get(pixels.dtype.name):
            bits = pixels.view(np.uint16)
            bits ^= SIGN_OFFSET
            return bits if self._offset > 0 else bits.view(np.int16)
        return np.asarray(pixels * np.float64(self._scale) + self._offset)
