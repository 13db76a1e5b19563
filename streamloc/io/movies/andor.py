"""Read Andor SIF files, whose header the sif_parser package parses."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from sif_parser._sif_open import _open as parse_header  # the public functions load or map all frames

from streamloc.core.errors import InputError
from streamloc.core.frames import check_shape
from streamloc.core.placement import Placement
from streamloc.io.movies.axes import MovieChoice, select_indices
from streamloc.io.movies.limits import BoundedFile
from streamloc.io.movies.movie import Movie
from streamloc.io.movies.planes import PlaneMovie, find_complete_frames

_DTYPE = np.dtype("<f4")
_MAX_READ_COUNT = 100_000  # a header takes about 500
_MAX_LINE_BYTES = 1 << 16
# In the acquisition's line: vertical shift time, output amplifier (0 is EM), 7 other fields, and the RealGain flag.
_REAL_EM_GAIN_PATTERN = re.compile(rb" [\d.]{1,12}e-0+[67] 0 (?:[-\d.]{1,12} ){7}1 ")


class _HeaderFile(BoundedFile):
    """sif_parser reads byte by byte until it finds a delimiter, and would loop forever at the end of the file."""

    _read_count = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._read_count += 1
        if self._read_count > _MAX_READ_COUNT or (size or 0) < 0:
            raise InputError("its SIF header is incomplete: copy or save it again")
        return super().read(size)

    def readline(self, size: int | None = -1, /) -> bytes:
        return super().readline(_MAX_LINE_BYTES)


def open_sif(path: Path, choice: MovieChoice) -> Movie:
    select_indices([], choice)
    with _HeaderFile(path) as file:
        _, (width, height), frame_count, info = parse_header(file)
        if info["NumberOfSubImages"] != 1:
            raise InputError("it holds several sensor regions: export one as a separate movie")
        check_shape((height, width))
        start, frame_bytes = info["offset"], height * width * _DTYPE.itemsize
        offsets = range(start, start + frame_count * frame_bytes, frame_bytes)
        file.seek(min(offsets.stop, file.size_bytes))
        # A flag follows the pixels, and says whether a reference image comes next.
        if info["ImageLength"] != height * width or file.read(2) not in (b"0\n", b"1\n", b"0", b"1", b""):
            raise InputError("its header does not match its pixels: export it as TIFF in Andor Solis")
        file.seek(0)
        acquisition_line = b"".join(file.readline() for _ in range(3))
    movie = PlaneMovie([(path, find_complete_frames(path, offsets, frame_bytes))], (height, width), _DTYPE)
    movie.expected_frame_count = frame_count
    movie.placement = Placement.from_tags({"Binning": info["xbin"]})
    movie.set_camera_settings(em_gain=_get_em_gain(info, acquisition_line))
    return movie


def _get_em_gain(info: dict[str, Any], acquisition_line: bytes) -> float | None:
    """Return the gain setting if it is a linear EM gain, and not a DAC level or an intensifier's (DH) gain."""
    is_em_gain = _REAL_EM_GAIN_PATTERN.search(acquisition_line) and not info["DetectorType"].startswith("DH")
    return info["GainDAC"] if is_em_gain and info["DataType"].startswith(b"Counts") else None
