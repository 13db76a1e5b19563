"""An exclusive lock on a runs directory. The operating system releases it when its process ends, even by a crash."""

import os
import sys
import threading
from pathlib import Path

from streamloc.core.errors import StreamlocError
from streamloc.io.sync import create_synced_directory

if sys.platform == "win32":
    import msvcrt

    LOCK_FILE, OPEN_FLAGS = ".lock", os.O_RDWR | os.O_CREAT  # Windows cannot lock a directory

    def _lock_descriptor(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    LOCK_FILE, OPEN_FLAGS = ".", os.O_RDONLY

    def _lock_descriptor(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


class DirectoryLock:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._descriptor: int | None = None
        self._lock = threading.RLock()

    def acquire(self) -> None:
        """Create the directory if it is missing, and lock it. Call again in case it was removed or renamed since.

        Raise `StreamlocError` if another analyzer holds the lock.
        """
        with self._lock:
            create_synced_directory(self._directory)
            path = self._directory / LOCK_FILE
            if self._descriptor is not None and os.path.samestat(os.fstat(self._descriptor), path.stat()):
                return
            self.release()
            self._descriptor = os.open(path, OPEN_FLAGS)
            try:
                _lock_descriptor(self._descriptor)
            except BlockingIOError, PermissionError:
                self.release()
                raise StreamlocError(
                    f"another streamloc server is using {self._directory}: stop it, or pass another directory as --runs"
                ) from None

    def release(self) -> None:
        with self._lock:
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None
