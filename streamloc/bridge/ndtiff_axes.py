"""Read each frame's axes from a growing NDTiff index. The Java GUI writes them nowhere else."""

import re
from collections import deque
from contextlib import suppress
from io import FileIO
from pathlib import Path

from streamloc.bridge.metadata import Tags
from streamloc.core.errors import InputError
from streamloc.io.movies.ndtiff_index import NDTIFF_INDEX, IndexEntry, iter_index_entries

READ_BYTES = 16 << 10

_INDEX_TAGS = {"channel": "ChannelIndex", "position": "PositionIndex", "z": "SliceIndex"}


class IncrementalIndexReader:
    """Looks up frames in the order in which they were written, which is also that of the index."""

    def __init__(self) -> None:
        self._entries: deque[IndexEntry] = deque()
        self._offset = 0

    def read_axis_tags(self, path: Path, pixels_offset: int) -> Tags | None:
        """Return the axes of the frame at `pixels_offset` of `path` as tags, or None if its entry is not written yet.

        Raise `InputError` if the index skips the frame.
        """
        location = (_parse_part_index(path.name), pixels_offset)
        while self._entries or self._read_entries(path.with_name(NDTIFF_INDEX)):
            entry = self._entries[0]
            entry_location = (_parse_part_index(entry.file_name), entry.pixels_offset)
            if entry_location > location:
                raise InputError(f"{NDTIFF_INDEX} does not list the frame at byte {pixels_offset:,} of {path}")
            if entry_location == location:
                return _convert_axes_to_tags(entry.axes)
            self._entries.popleft()
        return None

    def _read_entries(self, index_path: Path) -> bool:
        with suppress(FileNotFoundError), FileIO(index_path) as file:  # a copy may create the index last
            file.seek(self._offset)
            self._entries.extend(iter_index_entries(file.read(READ_BYTES)))
            self._offset += sum(entry.entry_bytes for entry in self._entries)
        return bool(self._entries)


def _parse_part_index(file_name: str) -> int:
    match = re.search(r"NDTiffStack_(\d{1,9})\.tif$", file_name, re.IGNORECASE)
    return int(match[1]) if match else 0


def _convert_axes_to_tags(axes: Tags) -> Tags:
    """Return `axes` in the tags of an MMStack's frames, so that an omitted axis equals an index of 0."""
    indices = {name: value for name, value in axes.items() if name in _INDEX_TAGS and isinstance(value, int)}
    tags = {_INDEX_TAGS[name]: value for name, value in indices.items()}
    return {**tags, "Axes": {name: value for name, value in axes.items() if name not in indices}}
