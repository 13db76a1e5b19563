"""Create a run directory and append batches to it."""

import errno
import re
from contextlib import ExitStack
from itertools import chain
from pathlib import Path

from streamloc.io.runs.batch import Batch
from streamloc.io.runs.info import INFO_FILE, RunInfo, write_info
from streamloc.io.runs.reader import count_segments, get_segment_paths, iter_segments
from streamloc.io.runs.streams import StreamWriter
from streamloc.io.sync import create_synced_directory, sync_directory, sync_file


def sanitize_name(text: str) -> str:
    """Reduce `text` to at most 40 letters, digits and hyphens, which fits any file system's name limit in bytes."""
    return re.sub(r"[\W_]+", "-", text)[:40].strip("-")


def create_run_directory(root: Path, info: RunInfo) -> Path:
    """Create and return `root`/DATE_TIME_NAME_ID. The date prefix also avoids Windows' reserved device names."""
    name_parts = (f"{info.started:%Y-%m-%d_%H%M%S}", sanitize_name(info.name), sanitize_name(info.id))
    run_directory = root / "_".join(filter(None, name_parts))
    create_synced_directory(run_directory)
    return run_directory


def create_run(root: Path, info: RunInfo) -> Path:
    write_info(run_directory := create_run_directory(root, info), info)
    return run_directory


def find_run(root: Path, run_id: str) -> Path | None:
    directories = (path.parent for path in root.glob(f"*_{sanitize_name(run_id)}/{INFO_FILE}"))
    return max(directories, default=None)


def sync_segments(run_directory: Path) -> None:
    """Sync the streams of a run that is about to resume: a killed analyzer may not have synced its last batch."""
    for path in chain.from_iterable(iter_segments(run_directory)):
        with path.open("r+b") as file:
            sync_file(file)


class RunWriter:
    """Appends new segments to a run, and never modifies an earlier one. Raises `OSError` if a write fails."""

    def __init__(self, run_directory: Path) -> None:
        self._run_directory = run_directory
        self._column_names: list[str] = []
        self._streams: list[StreamWriter] = []  # the open segment's localizations and frames
        self._synced_sizes: dict[Path, int] = {}  # of every stream written, in bytes, up to its last complete batch

    def append(self, batch: Batch) -> None:
        """Return once `batch` is on the disk, in the run's directory. After an error, no part of it remains."""
        if (names := list(batch.localizations.columns)) != self._column_names:  # a stream has one schema
            self.close()
        self._column_names = names
        try:
            self.check_files()  # or a renamed directory would get a batch that is then stored again
            if not self._streams:
                self._open_segment()
            for stream, columns in zip(self._streams, (batch.localizations.columns, batch.frames), strict=True):
                stream.append(columns)
            sizes = self._synced_sizes | {stream.path: stream.size_bytes for stream in self._streams}
            self._check_sizes(sizes)
            self._synced_sizes = sizes
        except OSError:
            # After a failed fsync the batch may be readable from the cache, though it is not on the disk.
            while self._streams:
                stream = self._streams.pop()
                stream.abort(self._synced_sizes.get(stream.path, 0))
            raise

    def check_files(self) -> None:
        """Raise `FileNotFoundError` if a file of the run was removed, renamed or replaced by an earlier copy."""
        self._check_sizes(self._synced_sizes)

    def close(self) -> None:
        with ExitStack() as stack:
            while self._streams:
                stack.callback(self._streams.pop().close)

    def _check_sizes(self, min_sizes: dict[Path, int]) -> None:
        # Writes to an open file succeed even after it was removed, so look each one up by its path.
        for path, min_size in (min_sizes | {self._run_directory / INFO_FILE: 1}).items():
            if path.stat().st_size < min_size:
                raise FileNotFoundError(errno.ENOENT, "The file was replaced", str(path))

    def _open_segment(self) -> None:
        for path in get_segment_paths(self._run_directory, count_segments(self._run_directory)):
            self._streams.append(StreamWriter(path))
        sync_directory(self._run_directory)
