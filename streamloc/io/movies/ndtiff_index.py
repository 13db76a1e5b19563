"""Parse NDTiff's index file, which holds each frame's axes and byte offsets.

tifffile's parser is not used, since it would allocate memory for a corrupt length.
"""

import json
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

NDTIFF_INDEX = "NDTiff.index"


class IndexEntry(NamedTuple):
    axes: dict[str, Any]
    file_name: str
    pixels_offset: int
    shape: tuple[int, int]
    frame_end_offset: int  # of the end of the frame's JSON, in its TIFF file
    entry_bytes: int


def iter_index_entries(data: bytes) -> Iterator[IndexEntry]:
    """Yield the entries in `data`, up to the zero padding or an incomplete entry."""
    offset = 0
    with suppress(struct.error, ValueError, RecursionError):
        while True:
            start, texts = offset, []
            for _ in range(2):
                (length,) = struct.unpack_from("<I", data, offset)
                texts.append(data[offset + 4 : (offset := offset + 4 + length)].decode(errors="replace"))
            pixels_offset, width, height, _, _, json_offset, json_bytes, _ = struct.unpack_from("<8I", data, offset)
            offset += 32
            if not json_bytes or not isinstance(axes := json.loads(texts[0]), dict):
                return
            yield IndexEntry(axes, texts[1], pixels_offset, (height, width), json_offset + json_bytes, offset - start)
