"""Decide whether a new or modified file is a new acquisition, or a known one that has grown or been renamed."""

import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from streamloc.bridge.directory_scanner import FileVersion
from streamloc.bridge.incremental_reader import IncrementalStackReader, find_first_part, read_fingerprint
from streamloc.bridge.metadata import parse_acquisition_time
from streamloc.core.errors import InputError

STALE_FILE_AGE_S = 24 * 3600  # at startup, unclosed files older than this are ignored


class StackRegistry:
    """Knows the stacks that have been read by their content, and the ignored ones by their `FileVersion`.

    Ignored files are not opened at startup, since there may be thousands on a slow drive.
    """

    def __init__(self) -> None:
        self._start_time = time.time()
        self._readers: list[IncrementalStackReader] = []
        self._ignored_sizes: dict[Path, int] = {}
        self._ignored_paths: defaultdict[FileVersion, set[Path]] = defaultdict(set)

    def register_existing_file(self, path: Path, version: FileVersion) -> IncrementalStackReader | None:
        """Like `register_file`, for a file that exists at startup. It is ignored unless it may still be written."""
        with suppress(OSError):
            first_path = find_first_part(path)
            is_recent = self._start_time - first_path.stat().st_mtime < STALE_FILE_AGE_S
            if is_recent and not IncrementalStackReader(first_path).is_closed():
                return self.register_file(path, version)
        self._ignore_file(path, version)
        return None

    def register_file(self, path: Path, version: FileVersion) -> IncrementalStackReader | None:
        """Return the reader of the stack that `path` is part of, or None if that stack has nothing left to read."""
        first_path = find_first_part(path)
        reader = next((each for each in self._readers if each.first_path == first_path and each.is_present()), None)
        if not reader and self._is_ignored(path, version):
            self._ignore_file(path, version)
            return None
        reader = reader or self._find_moved_reader(first_path)
        if reader and reader.finished:
            if reader.is_invalid and reader.fingerprint == read_fingerprint(first_path):
                return None
            # The file was empty, or was replaced by a longer one with the same start, such as an intact copy.
            if not reader.fingerprint or reader.has_unread_frame():
                self._readers.remove(reader)
                reader = None
            elif reader.has_next_part():  # a copy may create the parts in any order
                reader.finished = False
            else:
                return None
        if not reader:
            self._ignored_sizes.pop(path, None)
            self._readers.append(reader := IncrementalStackReader(first_path))
        return reader

    def _find_moved_reader(self, first_path: Path) -> IncrementalStackReader | None:
        """Return the reader whose stack has moved to `first_path`, after updating its paths."""
        if fingerprint := read_fingerprint(first_path):
            for reader in self._readers:
                if reader.fingerprint == fingerprint and not reader.is_present():
                    reader.move_to(first_path)
                    return reader
        return None

    def _ignore_file(self, path: Path, version: FileVersion) -> None:
        self._ignored_sizes[path] = version.size
        self._ignored_paths[version].add(path)

    def _is_ignored(self, path: Path, version: FileVersion) -> bool:
        """Return whether `path` is an ignored file that has been renamed, has reappeared, or has been edited."""
        if any(other == path or not _has_version(other, version) for other in self._ignored_paths.get(version, ())):
            return True
        if path in self._ignored_sizes:  # Micro-Manager stores comments and display settings in a finished file
            with suppress(OSError, InputError):
                if (reader := IncrementalStackReader(find_first_part(path))).is_closed():
                    acquisition_time = parse_acquisition_time(reader.read_latest_tags())
                    if acquisition_time is None:
                        return version.size == self._ignored_sizes[path]
                    return acquisition_time < self._start_time
        return False


def _has_version(path: Path, version: FileVersion) -> bool:
    with suppress(OSError):
        return FileVersion.from_stat(path.stat()) == version
    return False
