"""Micro-Manager's two stack formats, MMStack and NDTiff, each of which lists its frames in an index.

tifffile parses MMStack's index, but its series assembly misses renamed parts and fills missing frames with zeros.
"""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from tifffile import TiffFile, TiffFileError, TiffFrame

from streamloc.core.errors import InputError
from streamloc.io.movies.axes import AxisIndices, MovieChoice, find_first_gap, select_indexed_planes
from streamloc.io.movies.movie import Movie
from streamloc.io.movies.ndtiff_index import NDTIFF_INDEX, iter_index_entries
from streamloc.io.movies.planes import PlaneMovie
from streamloc.io.movies.tiff import (
    get_micro_manager_summary,
    open_monochrome,
    read_micro_manager_camera,
    read_micro_manager_pixel_size,
    read_micro_manager_placement,
)

FULL_PART_BYTES = 4_000_000_000  # a larger part may have been closed at the 4 GiB limit

_NDTIFF_AXES = {"time": "T", "z": "Z", "channel": "C", "position": "R"}
_PART_SUFFIX_PATTERN = re.compile(r"(mmstack.*|(_\d+)?(\.ome)?\.\w+)$")  # differs between an acquisition's files
_AXIS_INDEX_KEYS = ("ChannelIndex", "SliceIndex", "FrameIndex", "PositionIndex")


class Plane(NamedTuple):
    axis_indices: AxisIndices
    path: Path
    offset: int


def detect_stack_format(tiff: TiffFile) -> Literal["mmstack", "ndtiff"] | None:
    """Identify the format from the header alone, so that a file without its index is not read as a plain stack."""
    metadata = tiff.micromanager_metadata or {}
    if not metadata.keys() & {"Summary", "IndexMap"}:
        return None
    return "ndtiff" if metadata.get("MajorVersion", 0) >= 2 else "mmstack"


def open_ndtiff(directory: Path, choice: MovieChoice) -> Movie:
    if not (directory / NDTIFF_INDEX).is_file():
        raise InputError(f"the frame index {NDTIFF_INDEX} is missing: put it in the same directory as the TIFF files")
    entries = list(iter_index_entries((directory / NDTIFF_INDEX).read_bytes()))
    paths = {name: directory / Path(name).name for name in dict.fromkeys(entry.file_name for entry in entries)}
    # The Java GUI may omit an axis whose index is 0.
    default_axes = {name: 0 for entry in entries for name, value in entry.axes.items() if isinstance(value, int)}
    planes = [
        Plane(
            {_NDTIFF_AXES.get(name, name): value for name, value in (default_axes | entry.axes).items()},
            paths[entry.file_name],
            entry.pixels_offset,
        )
        for entry in entries
    ]
    if not planes:
        raise InputError(f"{NDTIFF_INDEX} lists no frame: copy it again")
    summary = {}
    if planes[0].path.is_file():  # a missing part is reported later
        with open_monochrome(planes[0].path) as tiff:
            summary = get_micro_manager_summary(tiff)
    indices, times = select_named_planes([plane.axis_indices for plane in planes], summary, choice)
    if len(distinct_shapes := {entries[index].shape for index in indices}) > 1:
        raise InputError(
            f"its frames differ in shape ({', '.join(map(str, distinct_shapes))}): save frames of one size"
        )
    movie = _assemble_movie([planes[index] for index in indices], times, len(indices), *distinct_shapes)
    if planes[-1].path.is_file():  # after a crash, the files may hold frames that the index lacks
        with planes[-1].path.open("rb") as file:
            file.seek(entries[-1].frame_end_offset)
            movie.is_truncated = any(file.read(16))
        stem = re.sub(r"(_\d+)?\.tif$", "", planes[-1].path.name)
        movie.is_truncated |= (directory / f"{stem}_{len(paths)}.tif").exists()
    return movie


def open_mmstack(path: Path, choice: MovieChoice, *, all_positions: bool = False) -> Movie:
    """Open the acquisition that `path` is part of.

    If `path` holds a single position, that is selected, unless `all_positions` or `choice.position` is set.
    """
    with open_monochrome(path) as tiff:
        summary, planes = get_micro_manager_summary(tiff), list(_iter_mmstack_planes(tiff))
    file_positions = {plane.axis_indices["R"] for plane in planes}
    for part in _find_other_parts(path):
        # An unreadable part leaves the movie truncated or with a gap, and both are reported later.
        with suppress(TiffFileError, InputError), open_monochrome(part) as tiff:
            if _get_acquisition_identity(get_micro_manager_summary(tiff)) == _get_acquisition_identity(summary):
                planes += _iter_mmstack_planes(tiff)
    if not planes:
        raise InputError("it ends before its first complete frame: copy or save it again")
    file_count = len({plane.path for plane in planes})
    if len(file_positions) == 1 and choice.position is None and not all_positions:
        planes = [plane for plane in planes if plane.axis_indices["R"] in file_positions]
    indices, times = select_named_planes([plane.axis_indices for plane in planes], summary, choice)
    selected = [planes[index] for index in indices]
    is_time_series = len({plane.axis_indices["T"] for plane in selected}) > 1 or len(selected) == 1
    expected_frame_count = (
        len(range(0, int(summary.get("Frames", 0)), times[1] - times[0] if len(times) > 1 else 1))
        if is_time_series
        else 0
    )
    if 0 < len(selected) < expected_frame_count and _was_closed_normally(selected[-1].path, file_count):
        expected_frame_count = len(selected)
    return _assemble_movie(selected, times, expected_frame_count)


def select_named_planes(
    planes: list[AxisIndices], summary: dict[str, Any], choice: MovieChoice
) -> tuple[list[int], list[int]]:
    """Like `select_indexed_planes`, with the channel and position names and the z step in `summary`."""
    labels_by_axis = {
        "C": summary.get("ChNames"),
        "R": [position.get("Label") for position in _get_stage_positions(summary)],
    }
    names_by_axis = {
        code: list(map(str, labels))
        for code, labels in labels_by_axis.items()
        if isinstance(labels, list) and all(labels) and len(set(labels)) == len(labels)
    }
    return select_indexed_planes(
        planes,
        choice,
        names_by_axis=names_by_axis,
        is_z_spatial=summary.get("z-step_um") != 0,
    )


def _was_closed_normally(last_path: Path, file_count: int) -> bool:
    """Return whether Micro-Manager closed `last_path` as the final part, as it does when the user stops an MDA.

    `file_count` is the number of the acquisition's files that were found.
    """
    with open_monochrome(last_path) as tiff:
        file = tiff.filehandle
        file.seek(16)
        _, settings_offset, _, comments_offset = struct.unpack(f"{tiff.byteorder}4I", file.read(16))
        if not 0 < max(settings_offset, comments_offset) < file.size:  # both are written on closing
            return False
        file_names = set(re.findall(r'FileName="([^"]*)"', tiff.ome_metadata or ""))
        return len(file_names) <= file_count if file_names else file.size < FULL_PART_BYTES


def _get_acquisition_identity(summary: dict[str, Any]) -> list[Any]:
    return [summary.get(key) for key in ("Prefix", "UUID", "StartTime", "Time", "Width", "Height", "PixelType")]


def _get_stage_positions(summary: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        position
        for position in summary.get("StagePositions") or summary.get("InitialPositionList") or []
        if isinstance(position, dict)
    ]


def _find_other_parts(path: Path) -> list[Path]:
    """Return the acquisition's other files. Uses `samefile`, since on Windows `path` may differ in case."""
    candidates = (file for file in path.parent.iterdir() if get_acquisition_key(file) == get_acquisition_key(path))
    return sorted(file for file in candidates if not file.samefile(path))


def get_acquisition_key(path: Path) -> tuple[str, str]:
    """Return the name prefix and the suffix that all files of one acquisition share."""
    return _PART_SUFFIX_PATTERN.sub("", path.name.lower()), path.suffix.lower()


def _iter_mmstack_planes(tiff: TiffFile) -> Iterator[Plane]:
    first_page, file = tiff.pages.first, tiff.filehandle
    index = (tiff.micromanager_metadata or {}).get("IndexMap")
    if index is not None and len(index):
        rows = sorted(index[index[:, 4] > 0].tolist(), key=lambda row: row[4])
        # All directories but the first have one size, which depends on the pixel type.
        later_rows = [row for row in rows if row[4] != first_page.offset]
        directory_bytes = _read_directory_size(tiff, later_rows[0][4]) if later_rows else None
        rows = [[*row[:4], first_page.dataoffsets[0]] for row in rows if row[4] == first_page.offset]
        rows += [[*row[:4], row[4] + directory_bytes] for row in later_rows if directory_bytes]
    else:  # no index after a crash: use the axis indices in each frame's metadata
        tagged = ((page.aspage().tags.valueof("MicroManagerMetadata"), page.dataoffsets) for page in tiff.pages)
        rows = [
            [*(int(tag.get(key, 0)) for key in _AXIS_INDEX_KEYS), offsets[0]]
            for tag, offsets in tagged
            if isinstance(tag, dict) and offsets
        ]
    # The file is preallocated, and an index row precedes its pixels. Drop the last rows while only zeros follow those.
    while rows:
        file.seek(rows[-1][4] + first_page.nbytes)
        if any(file.read(16)):
            break
        rows.pop()
    path = Path(file.path)
    for channel, z, time, position, offset in rows:
        yield Plane({"C": channel, "Z": z, "T": time, "R": position}, path, offset)


def _read_directory_size(tiff: TiffFile, offset: int) -> int | None:
    """Return the distance in bytes from the TIFF directory at `offset` to its pixels, or None if it is incomplete."""
    with suppress(TiffFileError, struct.error, IndexError):
        return TiffFrame(tiff, 1, offset=offset).dataoffsets[0] - offset
    return None


def _assemble_movie(
    planes: list[Plane], times: list[int], expected_frame_count: int, shape: tuple[int, ...] = ()
) -> Movie:
    file_sizes = {path: path.stat().st_size for path in {plane.path for plane in planes} if path.is_file()}
    if not planes:
        raise InputError("no frame was acquired at that channel, position and slice: choose others")
    if planes[0].path not in file_sizes:
        raise InputError(f"{planes[0].path.name} is missing: put all parts in one directory, with their original names")
    with open_monochrome(planes[0].path) as tiff:
        shape, pixel_size_nm = shape or tiff.pages.first.shape, read_micro_manager_pixel_size(tiff)
        placement, camera_settings = read_micro_manager_placement(tiff), read_micro_manager_camera(tiff)
        dtype = np.dtype(tiff.pages.first.dtype).newbyteorder(tiff.byteorder)
    frame_bytes = shape[0] * shape[1] * dtype.itemsize
    complete = [
        index for index, plane in enumerate(planes) if plane.offset + frame_bytes <= file_sizes.get(plane.path, 0)
    ]
    if (gap := 0 if complete and complete[0] else find_first_gap([times[index] for index in complete])) is not None:
        raise InputError(f"frame {gap} is missing, but later ones exist: put all its parts in one directory")
    parts = groupby((planes[index] for index in complete), lambda plane: plane.path)
    movie = PlaneMovie([(path, [plane.offset for plane in part]) for path, part in parts], shape, dtype)
    movie.expected_frame_count, movie.pixel_size_nm, movie.placement = expected_frame_count, pixel_size_nm, placement
    movie.set_camera_settings(**camera_settings)
    return movie
