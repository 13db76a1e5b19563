"""Keep the sizes that a damaged movie declares from exhausting the memory."""

from io import BufferedReader, FileIO
from pathlib import Path

from streamloc.core.errors import InputError

MAX_COMPRESSION_RATIO = 2000  # deflate reaches 1032 on constant data, and camera noise allows about 3


class BoundedFile(BufferedReader):
    """A file for a format's library. A plain `read` would allocate the requested size, even beyond the file's."""

    def __init__(self, path: Path) -> None:
        self.size_bytes = path.stat().st_size
        super().__init__(FileIO(path))

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and not -1 <= size <= self.size_bytes:
            raise InputError(
                f"it declares a block of {size:,} bytes, but has {self.size_bytes:,}: copy or save it again"
            )
        return super().read(size)


def check_declared_size(path: Path, declared_bytes: int) -> None:
    """Raise `InputError` if the file at `path` is too small to hold `declared_bytes` of pixels, even compressed."""
    if declared_bytes > MAX_COMPRESSION_RATIO * (file_bytes := path.stat().st_size):
        raise InputError(
            f"it declares {declared_bytes:,} bytes of pixels, but has only {file_bytes:,}: copy or save it again"
        )
