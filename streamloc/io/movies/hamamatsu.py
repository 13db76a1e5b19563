"""Read Hamamatsu DCIMG files.

The format is unpublished. The field offsets are those that the open readers agree on (dcimg, PYME, Bio-Formats).
The dcimg package is not used: its release 0.6 fails with current NumPy, and rejects the current format version.
"""

import struct
from os import SEEK_END
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.core.placement import Placement
from streamloc.io.movies.axes import MovieChoice, select_indices
from streamloc.io.movies.movie import CONVERSION_ADVICE, Movie
from streamloc.io.movies.planes import PlaneMovie, find_complete_frames

_VERSION_0, _VERSION_1, _VERSION_2 = 7, 0x1000000, 0x2000000
_STAMP_BYTES = 8
_STAMP_SENSOR_ROW = 1023  # in version 1
_STAMP_FOOTER_OFFSET = 12  # after the frame's number and time
_INCOMPLETE_MESSAGE = "its DCIMG header or footer is incomplete: copy or save it again"


class DcimgMovie(Movie):
    """Some cameras overwrite the start of one row with a stamp. The original pixels are restored from a footer."""

    def __init__(self, path: Path, choice: MovieChoice) -> None:
        select_indices([], choice)
        with path.open("rb") as file:
            magic, version, session_count, session_offset = _unpack_at(file, 0, "<5s3xI20xI4xI")
            if magic != b"DCIMG":
                raise InputError("it has no DCIMG header: copy or save it again")
            if version not in (_VERSION_0, _VERSION_1, _VERSION_2) or session_count > 1:
                raise InputError(f"it has DCIMG version {version:#x} and {session_count} sessions: {CONVERSION_ADVICE}")
            if version == _VERSION_0:
                frame_count, pixel_bytes, width, row_bytes, height, image_bytes, data_offset, footer_offset = (
                    _unpack_at(file, session_offset, "<32x2I4x4I8xIQ")
                )
                footer_bytes = 0
            else:
                frame_count, pixel_bytes, width, height, row_bytes, image_bytes, data_offset, footer_bytes = _unpack_at(
                    file, session_offset, "<60x2I4x4I8xQ20xI"
                )
            super().__init__(0, (height, width))
            if pixel_bytes not in (1, 2) or row_bytes < width * pixel_bytes or row_bytes % pixel_bytes:
                raise InputError(f"its pixels are not 8-bit or 16-bit monochrome: {CONVERSION_ADVICE}")
            if image_bytes != row_bytes * height:
                raise InputError(
                    f"its header gives {image_bytes:,} bytes for {height} rows of {row_bytes}: copy it again"
                )
            start, stride = session_offset + data_offset, image_bytes + footer_bytes
            offsets = find_complete_frames(path, range(start, start + frame_count * stride, stride), stride)
            if version == _VERSION_0:
                stamp_offset, originals = _find_session_stamps(file, session_offset + footer_offset, frame_count)
                self._stamp_row = stamp_offset // row_bytes
            else:
                x, sensor_width, y = _unpack_at(file, session_offset + 712, "<3H")
                binning = max(sensor_width // width, 1)
                if sensor_width == binning * width:
                    self.placement = Placement((x // binning, y // binning), binning)
                self._stamp_row = (_STAMP_SENSOR_ROW - y) // binning if version == _VERSION_1 else 0
                shift = image_bytes + _STAMP_FOOTER_OFFSET
                has_stamps = footer_bytes == 32 or footer_bytes >= 512
                originals = range(start + shift, offsets.stop + shift, stride) if has_stamps else range(0)
        if not 0 <= self._stamp_row < height:
            originals = range(0)
        dtype = np.dtype(f"<u{pixel_bytes}")
        self._padded = PlaneMovie([(path, offsets)], (height, row_bytes // pixel_bytes), dtype)
        self._originals = PlaneMovie([(path, originals[: len(offsets)])], (1, _STAMP_BYTES // pixel_bytes), dtype)
        self._resources.enter_context(self._padded)
        self.files, self._frame_count, self.expected_frame_count = (path,), len(offsets), frame_count

    def _read_frames(self, start: int, stop: int) -> NDArray[Any]:
        pixels = self._padded._read_frames(start, stop)
        if len(self._originals):
            pixels[:, self._stamp_row, : self._originals.shape[1]] = self._originals._read_frames(start, stop)[:, 0]
        return pixels[:, :, : self.shape[1]]


def _find_session_stamps(file: BinaryIO, footer_offset: int, frame_count: int) -> tuple[int, range]:
    """Return the stamp's offset in a version 0 frame, and the file offsets of the original pixels, if there are any."""
    table_offset, footer_bytes = _unpack_at(file, footer_offset, "<8xQ24xI")
    originals_offset, stamp_offset = _unpack_at(file, footer_offset + table_offset, "<88xQ4xI")
    if footer_bytes != originals_offset + frame_count * _STAMP_BYTES:
        return 0, range(0)
    if footer_offset + footer_bytes > file.seek(0, SEEK_END):
        raise InputError(_INCOMPLETE_MESSAGE)
    return stamp_offset, range(footer_offset + originals_offset, footer_offset + footer_bytes, _STAMP_BYTES)


def _unpack_at(file: BinaryIO, offset: int, field_format: str) -> tuple[Any, ...]:
    if offset + (size := struct.calcsize(field_format)) > file.seek(0, SEEK_END):
        raise InputError(_INCOMPLETE_MESSAGE)
    file.seek(offset)
    return struct.unpack(field_format, file.read(size))
