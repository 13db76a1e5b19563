"""Read uncompressed frames at known byte offsets in one or more files."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.core.frames import get_pixel_dtype
from streamloc.io.movies.mapping import FileMapper
from streamloc.io.movies.movie import Movie

Part = tuple[Path, Sequence[int]]  # a file, and the byte offset of each of its frames

_BYTE_SWAP_BLOCK_PIXELS = 1 << 17  # small enough to be byte-swapped while still in the CPU cache


class PlaneMovie(Movie):
    """Uncompressed frames of one `shape` and `dtype`, at the offsets in `parts`."""

    def __init__(self, parts: Sequence[Part], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        super().__init__(sum(len(offsets) for _, offsets in parts), shape)
        get_pixel_dtype(dtype)
        self.files = tuple(dict.fromkeys(path for path, _ in parts))
        self._parts, self._dtype = parts, dtype

    def _read_frames(self, start: int, stop: int) -> NDArray[Any]:
        pixels = self._allocate_frames(stop - start, self._dtype.newbyteorder("="))
        for index, part_slice, output_slice in iter_part_slices(
            (len(offsets) for _, offsets in self._parts), start, stop
        ):
            path, offsets = self._parts[index]
            _fill_frames(pixels[output_slice], path, offsets[part_slice], self._dtype)
        return pixels

    def _map_frames(self, start: int, stop: int) -> NDArray[Any]:
        """Memory-map contiguous frames, since copying them from the page cache takes as long as the analysis.

        One mapping per chunk keeps memory use constant. Only Linux can prefault a mapping in one call (MAP_POPULATE);
        with a fault per page, mapping is no faster than reading.
        """
        path, offsets = self._parts[0]
        frame_bytes = self.shape[0] * self.shape[1] * self._dtype.itemsize
        if sys.platform == "linux" and len(self._parts) == 1 and isinstance(offsets, range) and start < stop:
            offset, length = offsets[start], (stop - start) * frame_bytes
            if offsets.step == frame_bytes and self._dtype.isnative and offset % self._dtype.itemsize == 0:
                self._mapper = self._mapper or FileMapper(path)
                return self._mapper.map_array(offset, length, self._dtype).reshape(-1, *self.shape)
        return self._read_frames(start, stop)


def find_complete_frames(path: Path, offsets: range, frame_bytes: int) -> range:
    """Return the `offsets` at which the file at `path` has `frame_bytes` left."""
    return range(offsets.start, min(offsets.stop, path.stat().st_size - frame_bytes + 1), offsets.step)


def _fill_frames(frames: NDArray[Any], path: Path, offsets: Sequence[int], stored_dtype: np.dtype[Any]) -> None:
    is_contiguous = isinstance(offsets, range) and offsets.step == frames[0].nbytes
    scratch = None if stored_dtype.isnative else np.empty(_BYTE_SWAP_BLOCK_PIXELS, stored_dtype)
    with path.open("rb") as file:
        for offset, block in zip(offsets, [frames] if is_contiguous else frames, strict=False):
            file.seek(offset)
            if scratch is None:
                read_into(block, file)
                continue
            for start in range(0, block.size, len(scratch)):
                pixels = block.reshape(-1)[start : start + len(scratch)]
                pixels[:] = read_into(scratch[: len(pixels)], file)


def read_into(pixels: NDArray[Any], file: BufferedReader) -> NDArray[Any]:
    if file.readinto(pixels.view(np.uint8).data) < pixels.nbytes:
        raise InputError(f"{file.name} became shorter while it was read: wait until it is completely written or copied")
    return pixels


def iter_part_slices(lengths: Iterable[int], start: int, stop: int) -> Iterator[tuple[int, slice, slice]]:
    """For each part that overlaps frames `start:stop`, yield (its index, slice of the part, slice of the output)."""
    part_start = 0
    for index, length in enumerate(lengths):
        low, high = max(start, part_start), min(stop, part_start + length)
        if low < high:
            yield index, slice(low - part_start, high - part_start), slice(low - start, high - start)
        part_start += length
