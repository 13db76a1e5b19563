"""Read an MMStack or NDTiff file while Micro-Manager writes it.

Both are TIFF files, preallocated with zeros. Each frame is written as an image file directory (IFD), then its pixels,
then its JSON metadata, so a frame is complete once its JSON parses. Frames are not located by an index: MMStack
writes it before the pixels, and NDTiff may buffer it. NDTiff's is read only for frames whose JSON has no axes.
"""

import hashlib
import json
import re
import struct
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.bridge.metadata import Tags, apply_summary
from streamloc.bridge.ndtiff_axes import IncrementalIndexReader
from streamloc.core.errors import InputError
from streamloc.core.frames import check_shape
from streamloc.io.movies.micro_manager import FULL_PART_BYTES
from streamloc.io.movies.ndtiff_index import NDTIFF_INDEX

# Excludes the ._ metadata files that macOS creates.
STACK_NAME_PATTERN = re.compile(r"(?!\.).*(MMStack|NDTiffStack).*\.tif", re.IGNORECASE)

NEXT_PART_TIMEOUT_S = 30  # how long to wait for the part that follows a full one
STALL_TIMEOUT_S = 60  # how long a closed but incomplete file may stall, as while it is being copied
MAX_JSON_BYTES = 16 << 20

_LITTLE_ENDIAN_TIFF = b"II*\0"
_MMSTACK_MAGIC = struct.pack("<I", 54773648)  # at byte 8
_SUMMARY_MAGIC = struct.pack("<I", 2355492)  # precedes the length of the summary JSON
_FINGERPRINT_PIXEL_BYTES = 4096
_WIDTH_TAG, _HEIGHT_TAG, _STRIP_OFFSET_TAG, _SAMPLES_TAG, _STRIP_BYTES_TAG, _JSON_TAG = 256, 257, 273, 277, 279, 51123
_MAX_IFD_ENTRIES = 32
_MAX_TRAILING_BLANK_FRAMES = 256
_DTYPE_BY_ITEM_SIZE = {1: "u1", 2: "<u2", 4: "<f4"}  # ndstorage declares 16 bits per sample for 8-bit frames


class IncompleteStackError(InputError):
    """A closed stack lacks data, which copying it again may restore."""


def find_first_part(path: Path) -> Path:
    """Return the first file of the stack that `path` belongs to.

    `x_MMStack_3.ome.tif` continues `x_MMStack.ome.tif` only if that exists: a position name may also end in `_3`.
    """
    first_path = path.with_name(re.sub(r"(?i)_[1-9]\d*((\.ome)?\.tif)$", r"\1", path.name))
    return first_path if first_path.exists() else path


def read_fingerprint(path: Path) -> bytes | None:
    """Return a hash of the summary and the first frame of `path`, which identifies its acquisition, or None."""
    with suppress(FileNotFoundError, NotADirectoryError), FileIO(path) as file:
        if ifd := next(_iter_ifds(file), None):
            pixel_bytes = min(ifd.values[_STRIP_BYTES_TAG], _FINGERPRINT_PIXEL_BYTES)
            pixels = _read_bytes(file, ifd.values[_STRIP_OFFSET_TAG], pixel_bytes)
            tags = _read_bytes(file, ifd.values[_JSON_TAG], ifd.json_bytes).rstrip(b"\0 ")
            return hashlib.sha256(_read_summary_bytes(file) + pixels + tags).digest()
    return None


@dataclass(frozen=True)
class _Ifd:
    """A TIFF image file directory."""

    values: dict[int, int]
    json_bytes: int
    next_pointer_offset: int  # file offset of the pointer to the next IFD; the writer zeroes it after the last frame


class IncrementalStackReader:
    """Reads a stack file and its continuation parts. Files are closed between reads, so that Windows can move them."""

    def __init__(self, first_path: Path) -> None:
        self.path = self.first_path = first_path
        self.finished = False  # every frame has been read, and the writer is done
        self.is_invalid = False  # finished by an error that reading it again would repeat
        self.fingerprint: bytes | None = None  # set with the first frame
        self._summary: Tags = {}
        self._index_reader = IncrementalIndexReader()
        self._is_waiting_for_index = False
        self._part_index = 0
        self._next_pointer_offset = 4
        self._part_end_time: float | None = None
        self._stall_state = (-1, 0), 0.0  # (part index, pointer offset), and the time at which it was reached

    def is_closed(self) -> bool:
        """Return whether the writer has closed the last part, without reading any frame."""
        with FileIO(self._list_remaining_parts()[-1]) as file:
            return _is_closed(file)

    def is_present(self) -> bool:
        """Return whether `first_path` still holds this stack, which may have been renamed, removed or replaced."""
        return read_fingerprint(self.first_path) == self.fingerprint if self.fingerprint else self.first_path.exists()

    def move_to(self, first_path: Path) -> None:
        """Continue at the same frame of the stack, which is now at `first_path`."""
        self.first_path = first_path
        self.path = self._get_part_path(self._part_index)

    def has_next_part(self) -> bool:
        return self._get_part_path(self._part_index + 1).exists()

    def has_unread_frame(self) -> bool:
        """Return whether the current part has a complete frame after the last one that was read."""
        with suppress(FileNotFoundError), FileIO(self.path) as file:
            return any(_read_tags(file, ifd) is not None for ifd in _iter_ifds(file, self._next_pointer_offset))
        return False

    def read_latest_tags(self) -> Tags:
        """Return the tags of the newest complete frame, without reading any pixels. Empty if there is no frame."""
        for path in reversed(self._list_remaining_parts()):
            with FileIO(path) as file:
                for ifd in reversed(deque(_iter_ifds(file), maxlen=_MAX_TRAILING_BLANK_FRAMES)):
                    if (tags := _read_tags(file, ifd)) is not None:
                        return tags
        return {}

    def iter_new_frames(self) -> Generator[tuple[NDArray[Any], Tags]]:
        """Yield (pixels, tags) for each complete frame that has not been read yet, and update `finished`.

        Raise `FileNotFoundError` if the stack is no longer at its path.
        """
        if not self.is_present():
            raise FileNotFoundError(f"{self.first_path} was removed or replaced before its end")
        while True:
            with FileIO(self.path) as file:  # unbuffered: a read-ahead buffer would return stale zeros
                header = _read_bytes(file, 0, 12)
                if not all(header[:3]) or not any(header[8:]):
                    return
                if not header.startswith(_LITTLE_ENDIAN_TIFF):
                    raise InputError(f"{self.path} is not in Micro-Manager's TIFF layout: use `streamloc localize`")
                if not (yield from self._iter_part_frames(file)):
                    self._check_progress(file)
                    return
                # Check for closure before looking for the next part, or a part created in between would be missed.
                finished = _is_closed(file) and (header[8:] == _MMSTACK_MAGIC or self._has_waited_for_next_part())
            if not (next_path := self._get_part_path(self._part_index + 1)).exists():
                self.finished = finished
                return
            self.path, self._next_pointer_offset, self._part_end_time, self.finished = next_path, 4, None, False
            self._part_index += 1

    def _iter_part_frames(self, file: FileIO) -> Generator[tuple[NDArray[Any], Tags], None, bool]:
        """Yield the new frames of `file`. Return True at the end of the part, False at an incomplete frame."""
        while offset := int.from_bytes(_read_bytes(file, self._next_pointer_offset, 4), "little"):
            if offset <= self._next_pointer_offset:
                return False  # the pointer is partly zeroed
            if not (ifd := _read_ifd(file, offset)):
                return False
            if (tags := _read_tags(file, ifd)) is not None:
                if not self.fingerprint:
                    self.fingerprint = read_fingerprint(self.first_path)
                    self._summary = _parse_json(_read_summary_bytes(file)) or {}
                if (axis_tags := self._read_axis_tags(file, ifd, tags)) is None:
                    return False
                pixels = self._read_pixels(file, ifd.values)
                self._next_pointer_offset = ifd.next_pointer_offset
                yield pixels, apply_summary({**tags, **axis_tags}, self._summary)
            elif _has_writer_advanced(file, ifd) and _read_ifd(file, offset) == ifd and _read_tags(file, ifd) is None:
                # Skip a corrupt frame, or a blank one that pads an aborted time point.
                self._next_pointer_offset = ifd.next_pointer_offset
            else:
                return False
        return True

    def _read_axis_tags(self, file: FileIO, ifd: _Ifd, tags: Tags) -> Tags | None:
        """Return the tags that only NDTiff's index has for the frame at `ifd`, or None until they are written."""
        if "Axes" in tags or _read_bytes(file, 8, 4) == _MMSTACK_MAGIC:
            return {}
        axis_tags = self._index_reader.read_axis_tags(self.path, ifd.values[_STRIP_OFFSET_TAG])
        self._is_waiting_for_index = axis_tags is None
        return axis_tags

    def _read_pixels(self, file: FileIO, values: dict[int, int]) -> NDArray[Any]:
        height, width, samples = values[_HEIGHT_TAG], values[_WIDTH_TAG], values[_SAMPLES_TAG]
        check_shape((height, width) if samples == 1 else (height, width, samples))
        size, remainder = divmod(values[_STRIP_BYTES_TAG], height * width)
        if remainder or size not in _DTYPE_BY_ITEM_SIZE:
            raise InputError(f"{self.path} has a frame that is compressed or damaged")
        pixels = np.empty((height, width), _DTYPE_BY_ITEM_SIZE[size])
        file.seek(values[_STRIP_OFFSET_TAG])
        if file.readinto(pixels.data) != pixels.nbytes:
            raise InputError(f"{self.path} ends within a frame")
        return pixels

    def _check_progress(self, file: FileIO) -> None:
        """Raise `InputError` if a closed file lacks its next frame for `STALL_TIMEOUT_S`. Until then assume a copy."""
        if self._stall_state[0] != (position := (self._part_index, self._next_pointer_offset)) or not _is_closed(file):
            self._stall_state = position, time.monotonic()
        elif time.monotonic() - self._stall_state[1] > STALL_TIMEOUT_S:
            if self._is_waiting_for_index:
                raise IncompleteStackError(
                    f"{self.path.with_name(NDTIFF_INDEX)} is missing or incomplete: copy it again"
                )
            raise IncompleteStackError(
                f"{self.path} is damaged or cut off after byte {self._next_pointer_offset:,}: copy it again"
            )

    def _has_waited_for_next_part(self) -> bool:
        """Return False while another part may follow. NDTiff closes a full part in the same way as the last one."""
        self._part_end_time = self._part_end_time or time.monotonic()
        is_full = self.path.stat().st_size > FULL_PART_BYTES
        return not is_full or time.monotonic() - self._part_end_time > NEXT_PART_TIMEOUT_S

    def _list_remaining_parts(self) -> list[Path]:
        paths = [self.path]
        while (path := self._get_part_path(self._part_index + len(paths))).exists():
            paths.append(path)
        return paths

    def _get_part_path(self, part: int) -> Path:
        name = re.sub(r"(?i)(\.ome)?\.tif$|$", rf"_{part}\g<0>", self.first_path.name, count=1)
        return self.first_path.with_name(name) if part else self.first_path


def _read_bytes(file: FileIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def _is_closed(file: FileIO) -> bool:
    """Return whether the writer has closed `file`.

    On closing, MMStack writes the offsets of its settings and comments to the header, and NDTiff truncates its zeros.
    """
    header = _read_bytes(file, 0, 32)
    if header[8:12] == _MMSTACK_MAGIC:
        return any(header[16:])
    return any(_read_bytes(file, max(0, file.seek(0, 2) - 16), 16))


def _read_tags(file: FileIO, ifd: _Ifd) -> Tags | None:
    return _parse_json(_read_bytes(file, ifd.values[_JSON_TAG], ifd.json_bytes))


def _read_summary_bytes(file: FileIO) -> bytes:
    header = _read_bytes(file, 0, 40)
    for offset in (32,) if header[8:12] == _MMSTACK_MAGIC else (16, 20):  # NDTiff 2 and 3
        if header[offset : offset + 4] == _SUMMARY_MAGIC:
            size = int.from_bytes(header[offset + 4 : offset + 8], "little")
            return _read_bytes(file, offset + 8, min(size, MAX_JSON_BYTES))
    return b""


def _parse_json(text: bytes) -> Tags | None:
    try:
        tags = json.loads(text.rstrip(b"\0 ").decode(errors="replace"), strict=False)
    except ValueError, RecursionError:
        return None
    return tags if isinstance(tags, dict) else None


def _has_writer_advanced(file: FileIO, ifd: _Ifd) -> bool:
    """Return whether the writer has started a frame after `ifd` or closed the file, so this frame will not change."""
    offset = int.from_bytes(_read_bytes(file, ifd.next_pointer_offset, 4), "little")
    return offset > ifd.next_pointer_offset and _read_ifd(file, offset) is not None if offset else _is_closed(file)


def _iter_ifds(file: FileIO, pointer_offset: int = 4) -> Iterator[_Ifd]:
    """Yield the chain of complete IFDs that starts with the pointer at `pointer_offset`."""
    while (offset := int.from_bytes(_read_bytes(file, pointer_offset, 4), "little")) > pointer_offset:
        if not (ifd := _read_ifd(file, offset)):
            return
        yield ifd
        pointer_offset = ifd.next_pointer_offset


def _read_ifd(file: FileIO, offset: int) -> _Ifd | None:
    """Return the IFD at `offset`, or None unless it is written up to its last entry, the JSON tag."""
    data = _read_bytes(file, offset, 2 + 12 * _MAX_IFD_ENTRIES)
    end = 2 + 12 * int.from_bytes(data[:2], "little")
    if end > len(data):
        return None
    entries = {tag: (count, value) for tag, _, count, value in struct.iter_unpack("<HHII", data[2:end])}
    if not entries.keys() >= {_WIDTH_TAG, _HEIGHT_TAG, _STRIP_OFFSET_TAG, _SAMPLES_TAG, _STRIP_BYTES_TAG, _JSON_TAG}:
        return None
    if entries[_JSON_TAG][0] > MAX_JSON_BYTES:
        return None
    return _Ifd({tag: value for tag, (_, value) in entries.items()}, entries[_JSON_TAG][0], offset + end)
