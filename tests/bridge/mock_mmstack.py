"""A mock of Micro-Manager's Java MultipageTiffWriter. Tests can write a frame of the MMStack file byte by byte."""

import json
import struct

INDEX_ROW_COUNT = 4096
PREALLOCATED_BYTES = 16 << 20


class MMStackWriter:
    def __init__(
        self, output_directory, position="Pos0", frames_per_part=INDEX_ROW_COUNT, size=PREALLOCATED_BYTES, summary=None
    ):
        output_directory.mkdir(parents=True, exist_ok=True)
        self.stem = output_directory / f"{output_directory.name}_MMStack_{position}"
        self.frames_per_part, self.size = frames_per_part, size
        self.summary = {"Prefix": output_directory.name, "PixelType": "GRAY16"} | (summary or {})
        self.paths, self.frame_count = [], 0
        self.begin_part()

    def begin_part(self):
        part = f"_{len(self.paths)}" if self.paths else ""
        self.paths.append(path := self.stem.with_name(f"{self.stem.name}{part}.ome.tif"))
        self.file = path.open("wb+", buffering=0)
        self.file.truncate(self.size)
        summary = json.dumps(self.summary).encode()
        self.index_offset, self.index_row_count = 40 + len(summary), 0
        self.end_offset, self.next_pointer_offset = self.index_offset + 8 + 20 * INDEX_ROW_COUNT, None
        header = struct.pack(
            "<4sIII16xII", b"II*\0", self.end_offset, 54773648, self.index_offset, 2355492, len(summary)
        )
        self.write_bytes(0, header + summary + struct.pack("<II", 3453623, INDEX_ROW_COUNT))

    def write_bytes(self, offset, data):
        self.file.seek(offset)
        self.file.write(data)

    def encode_frame(self, pixels, json_bytes, indexed=True):
        """Write the frame's index row, and return the frame's file offset and bytes without writing them."""
        offset, (height, width) = self.end_offset, pixels.shape
        pixels_offset = offset + 2 + 12 * (13 if self.index_row_count else 17) + 4
        pixels_end = pixels_offset + pixels.nbytes
        first_frame_entries = (
            [] if self.index_row_count else [(270, 2, 0, 0), (270, 2, 0, 0), (50838, 4, 0, 0), (50839, 1, 0, 0)]
        )
        entries = [(256, 4, 1, width), (257, 4, 1, height), (258, 3, 1, 8 * pixels.itemsize), (259, 3, 1, 1)]
        entries += [(262, 3, 1, 1), (273, 4, 1, pixels_offset), (277, 3, 1, 1), (278, 3, 1, height)]
        entries += [(279, 4, 1, pixels.nbytes), (282, 5, 1, pixels_end), (283, 5, 1, pixels_end + 8), (296, 3, 1, 3)]
        entries += [(51123, 2, len(json_bytes), pixels_end + 16), *first_frame_entries]
        self.end_offset, self.next_pointer_offset = pixels_end + 16 + len(json_bytes), pixels_offset - 4
        ifd = struct.pack("<H", len(entries)) + b"".join(struct.pack("<HHII", *e) for e in sorted(entries))
        if indexed:
            self.write_bytes(
                self.index_offset + 8 + 20 * self.index_row_count, struct.pack("<5I", 0, 0, self.frame_count, 0, offset)
            )
            self.index_row_count += 1
        resolution = struct.pack("<4I", 10000, 1, 10000, 1)
        return offset, ifd + struct.pack("<I", self.end_offset) + pixels.tobytes() + resolution + json_bytes

    def prepare_frame(self, pixels, **tags):
        if self.index_row_count == self.frames_per_part:
            self.end_part()
            self.begin_part()
        default_tags = {"Camera": "Cam", "ImageNumber": str(self.frame_count), "PixelSizeUm": 0.1, "Exposure-ms": 20}
        encoded = self.encode_frame(pixels, json.dumps(default_tags | tags).encode() + b"\0")
        self.frame_count += 1
        return encoded

    def write(self, pixels, **tags):
        self.write_bytes(*self.prepare_frame(pixels, **tags))

    def write_blank(self, pixels):
        self.write_bytes(*self.encode_frame(0 * pixels, b"NULL ", indexed=False))

    def end_part(self):
        if not self.file.closed:
            self.write_bytes(self.next_pointer_offset or 4, bytes(4))
            self.write_bytes(self.index_offset + 4, struct.pack("<I", self.index_row_count))
            self.write_bytes(self.end_offset, b"\x10\0\0\0IJIJinfo<OME/>" * 40)
            self.file.truncate()
            self.file.close()

    def close(self):
        """Close the last part, then write the offset of the display settings to the header of every part."""
        self.end_part()
        for path in self.paths:
            with path.open("rb+") as file:
                file.seek(16)
                file.write(struct.pack("<II", 483765892, path.stat().st_size - 8))
