"""Read raw frames described by a header or sidecar: Picasso raw, DAX, NumPy npy and Princeton Instruments SPE."""

import re
import struct
from contextlib import suppress
from io import BytesIO
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from streamloc.core.errors import InputError
from streamloc.core.frames import check_shape
from streamloc.io.movies.axes import MovieChoice, select_indices
from streamloc.io.movies.column_major import ColumnMajorMovie
from streamloc.io.movies.movie import Movie
from streamloc.io.movies.planes import PlaneMovie
from streamloc.io.reading import convert_pixel_size
from streamloc.io.sidecars import Sidecar, find_sidecar_path, read_inf, read_yaml

_PICASSO_TYPES = ("uint8", "uint16", "uint32", "int16", "int32", "float32", "float64")
_MAX_NPY_HEADER_BYTES = 1 << 16
_SPE_HEADER_BYTES = 4100
_SPE_TYPES = {0: "<f4", 1: "<i4", 2: "<i2", 3: "<u2", 5: "<f8", 6: "u1", 8: "<u4"}
_SPE_MAX_TRAILER_BYTES = 256  # timestamps and counters after each frame


def open_picasso(path: Path, choice: MovieChoice) -> Movie:
    sidecar = read_yaml(find_sidecar_path(path, ".yaml"))[0]
    if (byte_order := sidecar.get_text("Byte Order")) not in ("<", ">"):
        raise sidecar.build_value_error("Byte Order", "'<' or '>', with the quotes")
    if (dtype_name := sidecar.get_text("Data Type").lower()) not in _PICASSO_TYPES:
        raise sidecar.build_value_error("Data Type", f"one of {', '.join(_PICASSO_TYPES)}")
    shape = sidecar.get_integer("Frames"), sidecar.get_integer("Height"), sidecar.get_integer("Width")
    movie = _open_with_sidecar(
        path, choice, sidecar, shape, np.dtype(dtype_name).newbyteorder("<" if byte_order == "<" else ">")
    )
    for key in ("Pixelsize", "Camera.Pixelsize"):
        with suppress(InputError):  # the pixel size is optional
            movie.pixel_size_nm = convert_pixel_size(size := sidecar.get_pixel_size_nm(key), size, "nm")
    return movie


def open_dax(path: Path, choice: MovieChoice) -> Movie:
    sidecar = read_inf(find_sidecar_path(path, ".inf"))
    if not (byte_order := re.search(r"\b16\W*bit.*\b(big|little)\W*endian", sidecar.get_text("data type").lower())):
        raise sidecar.build_value_error("data type", "16 bit integers (binary, little endian), or big endian")
    if not (dimensions := re.fullmatch(r"(\d+)\s*[xX×]\s*(\d+)", sidecar.get_text("frame dimensions"))):
        raise sidecar.build_value_error("frame dimensions", "the width and height, as in 256 x 256")
    shape = sidecar.get_integer("number of frames"), int(dimensions[2]), int(dimensions[1])
    return _open_with_sidecar(path, choice, sidecar, shape, np.dtype(">u2" if byte_order[1] == "big" else "<u2"))


def _open_with_sidecar(
    path: Path, choice: MovieChoice, sidecar: Sidecar, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Movie:
    """Reject a file larger than `shape` implies: the sidecar is then another movie's, and would misalign the frames."""
    check_shape(shape[1:])
    if (size := path.stat().st_size) > (expected := prod(shape) * dtype.itemsize):
        raise InputError(
            f"it has {size:,} bytes, but {sidecar.name} describes {shape[0]:,} frames of {shape[2]} x {shape[1]} px, "
            f"which take {expected:,}: correct {sidecar.name}"
        )
    return _open_evenly_spaced(path, choice, 0, shape, dtype)


def open_npy(path: Path, choice: MovieChoice) -> Movie:
    with path.open("rb") as file:
        header = BytesIO(file.read(_MAX_NPY_HEADER_BYTES))  # NumPy would allocate any length the header declares
    read_header = npy.read_array_header_1_0 if npy.read_magic(header) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran_order, dtype = read_header(header)
    if len(shape) >= 3 and shape[-1] in (3, 4):
        check_shape(shape[-3:])
    leading = [size for size in shape[:-2] if size != 1] or [1]
    if len(leading) > 1 or len(shape) < 2:
        raise InputError(f"a movie has the shape (frames, height, width), but this array has {shape}")
    shape = (leading[0], *shape[-2:])
    if not is_fortran_order:
        return _open_evenly_spaced(path, choice, header.tell(), shape, dtype)
    select_indices([], choice)
    return ColumnMajorMovie(path, header.tell(), shape, dtype)


def open_spe(path: Path, choice: MovieChoice) -> Movie:
    with path.open("rb") as file:
        header = file.read(_SPE_HEADER_BYTES).ljust(_SPE_HEADER_BYTES, b"\0")
    fields = {42: "<H", 656: "<H", 108: "<h", 1446: "<i", 1510: "<h", 1992: "<f", 678: "<Q"}
    width, height, dtype_code, frame_count, region_count, version, footer_offset = (
        struct.unpack_from(field_format, header, offset)[0] for offset, field_format in fields.items()
    )
    if dtype_code not in _SPE_TYPES or min(width, height, frame_count) < 1:
        raise InputError("it has no SPE header: copy or save it again")
    dtype = np.dtype(_SPE_TYPES[dtype_code])
    frame_bytes = width * height * dtype.itemsize
    # Version 3 may append timestamps to each frame, and records the offset at which the last frame ends.
    stride = (footer_offset - _SPE_HEADER_BYTES) // frame_count if version >= 3 and footer_offset else frame_bytes
    if region_count > 1 or not frame_bytes <= stride <= frame_bytes + _SPE_MAX_TRAILER_BYTES:
        raise InputError("it holds several sensor regions: export one as a separate movie")
    return _open_evenly_spaced(path, choice, _SPE_HEADER_BYTES, (frame_count, height, width), dtype, stride)


def _open_evenly_spaced(
    path: Path, choice: MovieChoice, start: int, shape: tuple[int, ...], dtype: np.dtype[Any], stride: int = 0
) -> Movie:
    select_indices([], choice)
    check_shape(shape[1:])
    frame_bytes = prod(shape[1:]) * dtype.itemsize
    offsets = range(start, path.stat().st_size - frame_bytes + 1, stride or frame_bytes)[: shape[0]]
    movie = PlaneMovie([(path, offsets)], shape[1:], dtype)
    movie.expected_frame_count = shape[0]
    return movie
