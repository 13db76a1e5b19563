"""Append-only Arrow IPC streams with a checksum for each batch.

A stream truncated by a crash is read up to its last complete batch. Without the checksum, Arrow would read a
zero-filled tail as valid rows.
"""

import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from streamloc.core.localizations import Columns
from streamloc.io.arrow import build_record_batch, encode_booleans
from streamloc.io.sync import sync_file


def compute_checksum(columns: Columns) -> bytes:
    """Return the CRC-32 over each column's name, NumPy type code and values, as 8 hexadecimal digits."""
    crc = 0
    for name, column in columns.items():
        crc = zlib.crc32(f"{name}{column.dtype.str}".encode(), crc)
        crc = zlib.crc32(np.ascontiguousarray(column).data, crc)
    return b"%08x" % crc


class StreamWriter:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("xb")
        self._stream: Any = None  # created by the first `append`, which determines the schema

    @property
    def size_bytes(self) -> int:
        return self._file.tell()

    def append(self, columns: Columns) -> None:
        """Write one batch and sync it to the disk."""
        columns = encode_booleans(columns)
        batch = build_record_batch(columns)
        self._stream = self._stream or pa.ipc.new_stream(self._file, batch.schema)
        self._stream.write_batch(batch, custom_metadata={b"crc32": compute_checksum(columns)})
        sync_file(self._file)

    def close(self) -> None:
        """End the stream and sync it to the disk."""
        with self._file:
            if self._stream:
                self._stream.close()
            sync_file(self._file)

    def abort(self, size_bytes: int) -> None:
        """Close the file after a failed write, and truncate it to `size_bytes`. Remove it if that is 0."""
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            if size_bytes:
                os.truncate(self.path, size_bytes)
            else:
                self.path.unlink()


def read_stream(path: Path) -> Iterator[Columns]:
    """Yield batches up to the first that is truncated or fails its checksum."""
    with path.open("rb") as file:
        try:
            for batch, metadata in pa.ipc.open_stream(file).iter_batches_with_custom_metadata():
                batch.validate(full=True)
                columns = {name: np.from_dlpack(batch[name]) for name in batch.schema.names}
                if metadata is None or metadata.get(b"crc32") != compute_checksum(columns):
                    return
                yield columns
        except OSError as error:
            if error.errno:  # a real I/O error; Arrow reports a short read as an OSError without errno
                raise
        except pa.ArrowException, ValueError, KeyError, MemoryError:  # MemoryError: a corrupt length
            return
