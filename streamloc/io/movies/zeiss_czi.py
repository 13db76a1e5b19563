"""Read Zeiss CZI files with the czifile package. Each tile of each scene is one position, and is never stitched."""

import logging
import struct
from contextlib import ExitStack, suppress
from math import prod
from pathlib import Path
from typing import Any, cast
from xml.etree.ElementTree import Element, ParseError

from czifile import (
    CziDirectoryEntryDV,
    CziFile,
    CziFileError,
    CziSegment,
    CziSegmentNotFoundError,
    CziSubBlockSegmentData,
)
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.core.frames import get_pixel_dtype
from streamloc.core.placement import Placement
from streamloc.io.movies.axes import AxisIndices, MovieChoice, find_first_gap, select_indexed_planes
from streamloc.io.movies.limits import BoundedFile, check_declared_size
from streamloc.io.movies.movie import CONVERSION_ADVICE, Movie
from streamloc.io.reading import convert_pixel_size, parse_size

logging.getLogger("czifile").addHandler(logging.NullHandler())

_MAX_DIMENSION_COUNT = 32  # the format defines 12
# Raised for a segment that is missing or incomplete.
_SEGMENT_ERRORS = (CziFileError, CziSegmentNotFoundError, InputError, ParseError, struct.error)


class CziMovie(Movie):
    def __init__(self, path: Path, choice: MovieChoice) -> None:
        with ExitStack() as cleanup_on_error:
            file = cleanup_on_error.enter_context(BoundedFile(path))
            self._czi = cleanup_on_error.enter_context(CziFile(file))
            entries, self.is_truncated = _read_entries(self._czi, file.size_bytes)
            metadata = _read_metadata(self._czi)
            channels = metadata.findall("Information/Image/Dimensions/Channels/Channel")
            steps_m = {axis: metadata.findtext(f"Scaling/Items/Distance[@Id='{axis}']/Value") for axis in "XYZ"}
            planes = _get_axis_indices(entries)
            indices, times = select_indexed_planes(
                planes,
                choice,
                names_by_axis={"C": [channel.get("Name", str(index)) for index, channel in enumerate(channels)]},
                is_z_spatial=steps_m["Z"] is None or parse_size(steps_m["Z"]) != 0,
                is_c_spectral=True,
            )
            if not indices:
                raise InputError("no frame was acquired at that channel, position and slice: choose others")
            if (gap := find_first_gap(times)) is not None:
                raise InputError(f"frame {gap} is missing, but later ones exist: copy or save it again")
            self._entries = [entries[index] for index in indices]
            super().__init__(len(indices), _get_frame_shape(self._entries))
            self._dtype = self._entries[0].dtype
            get_pixel_dtype(self._dtype)
            check_declared_size(path, prod(self.shape) * self._dtype.itemsize)
            declared_time_count = parse_size(metadata.findtext("Information/Image/SizeT"))
            self.is_truncated |= declared_time_count > len({plane["T"] for plane in planes})
            if not self._entries[0].is_pyramid:
                self.pixel_size_nm = convert_pixel_size(parse_size(steps_m["X"]), parse_size(steps_m["Y"]), "m")
            if 0 <= (channel_index := int(planes[indices[0]]["C"])) < len(channels):
                channel = channels[channel_index]
                self.placement = Placement.from_tags({"Binning": channel.findtext("DetectorSettings/Binning")})
                self.set_camera_settings(em_gain=channel.findtext("DetectorSettings/EMGain"))
            self.files = (path,)
            self._resources.enter_context(cleanup_on_error.pop_all())

    def _read_frames(self, start: int, stop: int) -> NDArray[Any]:
        pixels = self._allocate_frames(stop - start, self._dtype)
        for number, frame in enumerate(pixels, start):
            entry = self._entries[number]
            if CziSegment(self._czi, entry.file_position).sid != CziSubBlockSegmentData.SID:
                raise InputError(f"frame {number} is missing: copy or save it again")
            subblock = cast(CziSubBlockSegmentData, entry.read_segment_data(self._czi))
            frame[:] = subblock.data(copy=False).reshape(self.shape)
        return pixels


def _read_entries(czi: CziFile, file_bytes: int) -> tuple[list[CziDirectoryEntryDV], bool]:
    """Return the full-resolution subblocks, and whether their directory, which is written last, is lost."""
    with suppress(*_SEGMENT_ERRORS):
        if _has_valid_directory(czi) and (listed := czi.filtered_subblock_directory):
            return list(listed), False
    entries = []
    with suppress(*_SEGMENT_ERRORS):
        for segment in czi.segments(CziSubBlockSegmentData.SID):
            assert isinstance(segment, CziSubBlockSegmentData)
            if segment.data_offset + segment.data_size <= file_bytes and not segment.directory_entry.is_pyramid:
                entries.append(segment.directory_entry)
    if not entries:
        raise InputError("it ends before its first complete frame: copy or save it again")
    return entries, True


def _has_valid_directory(czi: CziFile) -> bool:
    """Check each entry's dimension count, for which czifile would allocate up to 12 GB."""
    segment = CziSegment(czi, czi.header.directory_position)
    if segment.sid != "ZISRAWDIRECTORY":
        return False
    czi.filehandle.seek(segment.data_offset)
    data, offset = czi.filehandle.read(segment.used_size), 128
    for _ in range(struct.unpack_from("<i", data)[0]):
        (dimension_count,) = struct.unpack_from("<28xI", data, offset)
        if dimension_count > _MAX_DIMENSION_COUNT:
            return False
        offset += 32 + 20 * dimension_count
    return True


def _read_metadata(czi: CziFile) -> Element:
    """Return the Metadata element, or an empty element if it is lost."""
    with suppress(*_SEGMENT_ERRORS):
        if (root := czi.xml_element) is not None and (metadata := root.find("Metadata")) is not None:
            return metadata
    return Element("Metadata")


def _get_axis_indices(entries: list[CziDirectoryEntryDV]) -> list[AxisIndices]:
    """Return T, C, Z and the position R of each entry. Raise `InputError` if any other dimension varies."""
    starts = [dict(zip(entry.dims, entry.start, strict=True)) for entry in entries]
    for code in sorted({code for start in starts for code in start} - set("TCZYX")):
        if len({start.get(code, 0) for start in starts}) > 1:
            raise InputError(f"it has several phases, views or blocks (dimension {code}): export one of them in ZEN")
    coordinates = [tuple(start.get(code, 0) for code in "TCZ") for start in starts]
    tiles: list[tuple[int, ...]] = [(entry.scene_index, entry.mosaic_index) for entry in entries]
    if len(set(zip(coordinates, tiles, strict=True))) < len(entries):  # tiles without a mosaic index
        tiles = [(*tile, start["Y"], start["X"]) for tile, start in zip(tiles, starts, strict=True)]
    positions = {tile: index for index, tile in enumerate(sorted(set(tiles)))}
    return [{"T": t, "C": c, "Z": z, "R": positions[tile]} for (t, c, z), tile in zip(coordinates, tiles, strict=True)]


def _get_frame_shape(entries: list[CziDirectoryEntryDV]) -> tuple[int, ...]:
    first = entries[0]
    if first.pixel_type.samples > 1:
        raise InputError("its frames are RGB: save the camera's monochrome frames, or one channel")
    if any((entry.stored_shape, entry.pixel_type) != (first.stored_shape, first.pixel_type) for entry in entries):
        raise InputError("its frames differ in size or type: save frames of one size and type")
    shape = first.stored_shape[-3:-1]
    if first.dims[-3:-1] != ("Y", "X") or prod(shape) != first.stored_size:
        raise InputError(f"its subblocks are not single x-y frames: {CONVERSION_ADVICE}")
    return shape
