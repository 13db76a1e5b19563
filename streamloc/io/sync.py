"""Sync files and directory entries to the disk, so that they survive a power cut."""

import errno
import os
import sys
from pathlib import Path
from typing import IO, Any


def sync_file(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_directory(directory: Path) -> None:
    """Sync the names of the files in `directory`. Windows has no such call: NTFS journals them."""
    if sys.platform != "win32":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # the file system has no such call either, as with some network mounts
                raise
        finally:
            os.close(descriptor)


def create_synced_directory(directory: Path) -> None:
    """Create `directory` and any missing parents, and sync their names."""
    missing_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    for path in missing_directories:
        sync_directory(path.parent)
