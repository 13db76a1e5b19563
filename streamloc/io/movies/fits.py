"""Read FITS images, whose headers the astropy package parses."""

import warnings
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from streamloc.core.errors import InputError
from streamloc.core.frames import check_shape
from streamloc.core.placement import Placement
from streamloc.io.movies.axes import Axis, MovieChoice, select_index, select_planes
from streamloc.io.movies.limits import BoundedFile
from streamloc.io.movies.movie import Movie
from streamloc.io.movies.planes import PlaneMovie, find_complete_frames
from streamloc.io.movies.rescaled import RescaledMovie

_DTYPES = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}  # by BITPIX
_AXIS_CODES = {"TIME": "T", "UTC": "T", "Z": "Z", "WAVE": "C", "FREQ": "C", "CHANNEL": "C", "STOKES": "C"}  # by CTYPE
_COMPRESSED_MESSAGE = "it is compressed or has no FITS header: decompress it with funpack or gunzip, or copy it again"


def open_fits(path: Path, choice: MovieChoice) -> Movie:
    images = _read_image_headers(path)
    if len(images) > 1:
        names = tuple(str(header.get("EXTNAME", "")) for header, _ in images)
        images = [images[select_index(Axis("R", len(images), names), choice.position)]]
        choice = choice.model_copy(update={"position": None})
    header, start = images[0]
    axes = [
        Axis(
            _AXIS_CODES.get(header.get(f"CTYPE{number}"), f"Q{number}"),
            header[f"NAXIS{number}"],
            is_spatial=True,
            is_spectral=True,
        )
        for number in range(header["NAXIS"], 2, -1)
    ]
    check_shape(shape := (header["NAXIS2"], header["NAXIS1"]))
    planes, dtype = select_planes(axes, choice), np.dtype(_DTYPES[header["BITPIX"]])
    frame_bytes = shape[0] * shape[1] * dtype.itemsize
    offsets = range(start + planes.start * frame_bytes, start + planes.stop * frame_bytes, planes.step * frame_bytes)
    movie: Movie = PlaneMovie([(path, find_complete_frames(path, offsets, frame_bytes))], shape, dtype)
    if (transform := (float(header.get("BZERO", 0)), float(header.get("BSCALE", 1)))) != (0, 1):
        movie = RescaledMovie(movie, *transform)
    movie.expected_frame_count = len(planes)
    movie.placement = Placement.from_tags({"Binning": header.get("HBIN") or header.get("XBINNING")})
    if header.get("OUTPTAMP") == "Electron Multiplying" and header.get("EMREALGN") in (True, "T"):  # Andor Solis
        movie.set_camera_settings(em_gain=header.get("EMGAIN") or header.get("GAIN"))
    return movie


def _read_image_headers(path: Path) -> list[tuple[fits.Header, int]]:
    """Return the header and the data offset of each image. astropy's warnings about truncation duplicate ours."""
    images = []
    with BoundedFile(path) as file, warnings.catch_warnings(action="ignore", category=AstropyWarning):
        if not file.peek().startswith(b"SIMPLE"):  # astropy would give offsets into the decompressed stream
            raise InputError(_COMPRESSED_MESSAGE)
        with fits.open(file, memmap=False, disable_image_compression=True) as units:
            for unit in units:
                location = unit.fileinfo()
                if location["datSpan"] < 0:  # astropy would read the same units forever
                    raise InputError("its header declares a negative size: copy or save it again")
                if unit.header.get("ZIMAGE"):
                    raise InputError(_COMPRESSED_MESSAGE)
                if unit.is_image and unit.header["NAXIS"] >= 2:
                    images.append((unit.header, location["datLoc"]))
    if not images:
        raise InputError("it holds no image: copy or save it again")
    return images
