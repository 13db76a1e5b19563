"""A mock of the NDTiff writer of Micro-Manager's Java GUI, which records a frame's axes only in the index."""

import json
import struct


class NDTiffWriter:
    def __init__(self, output_directory, **summary):
        output_directory.mkdir(parents=True, exist_ok=True)
        self.path = output_directory / "cell_NDTiffStack.tif"
        self.file = self.path.open("wb", buffering=0)
        self.index_file = (output_directory / "NDTiff.index").open("wb", buffering=0)
        for file in (self.file, self.index_file):
            file.truncate(4 << 20)
        text = json.dumps(summary).encode()
        self.file.write(struct.pack("<4s6I", b"II*\0", 28 + len(text), 483729, 3, 3, 2355492, len(text)) + text)

    def write_frame(self, pixels, **tags):
        """Write `pixels` and `tags`, and return the integer fields of the frame's index entry."""
        text, (height, width) = json.dumps({"Camera": "Cam"} | tags).encode(), pixels.shape
        pixels_offset = self.file.tell() + 2 + 12 * 6 + 4
        self.next_pointer_offset, json_offset = pixels_offset - 4, pixels_offset + pixels.nbytes
        entries = [(256, 1, width), (257, 1, height), (273, 1, pixels_offset), (277, 1, 1), (279, 1, pixels.nbytes)]
        entries.append((51123, len(text), json_offset))
        ifd = b"\6\0" + b"".join(struct.pack("<HHII", tag, 4, count, value) for tag, count, value in entries)
        self.file.write(ifd + struct.pack("<I", json_offset + len(text)) + pixels.tobytes() + text)
        return pixels_offset, width, height, 1, 0, json_offset, len(text), 0

    def write_entry(self, fields, axes):
        texts = json.dumps(axes).encode(), self.path.name.encode()
        self.index_file.write(b"".join(struct.pack("<I", len(t)) + t for t in texts) + struct.pack("<8I", *fields))

    def close(self):
        size = self.file.tell()
        self.file.seek(self.next_pointer_offset)
        self.file.write(bytes(4))
        self.file.truncate(size)
        self.index_file.truncate()
        self.file.close()
        self.index_file.close()
