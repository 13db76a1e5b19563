"""List the stack files under a directory, and report those that are new or modified."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from streamloc.bridge.incremental_reader import STACK_NAME_PATTERN

log = logging.getLogger(__name__)


class FileVersion(NamedTuple):
    """Renaming a file changes neither field. Inode numbers are not used: they are reused, and some drives lack them."""

    size: int
    modified_ns: int

    @classmethod
    def from_stat(cls, stat: os.stat_result) -> FileVersion:
        return cls(stat.st_size, stat.st_mtime_ns)


class DirectoryScanner:
    """Follows symbolic links and junctions. Paths are resolved, so a directory with several names is listed once."""

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self._versions: dict[Path, FileVersion] = {}
        self._image_directories: set[str] = set()
        self._reported_links: set[str] = set()
        self._is_first_scan = True

    def list_changed_files(self) -> dict[Path, FileVersion]:
        """Return the stack files that are new or modified since the previous call, in sorted order."""
        versions, image_directories = {}, set()
        for directory, entry in self._iter_files():
            if STACK_NAME_PATTERN.fullmatch(entry.name):
                with suppress(OSError):  # removed since the listing
                    versions[Path(entry.path)] = FileVersion.from_stat(entry.stat())
            elif entry.name.startswith("img_") and entry.name.endswith(".tif"):
                image_directories.add(directory)
        for directory in image_directories - self._image_directories if not self._is_first_scan else ():
            log.warning("cannot follow %s: save as an image stack file or NDTiff, not as separate images", directory)
        changed = sorted(item for item in versions.items() if self._versions.get(item[0]) != item[1])
        self._versions, self._is_first_scan = versions, False
        self._image_directories |= image_directories
        return dict(changed)

    def _iter_files(self) -> Iterator[tuple[str, os.DirEntry[str]]]:
        """Yield (directory, entry) for each file."""
        pending, visited = [str(self._root)], set()
        while pending:
            if (directory := pending.pop()) in visited:
                continue
            visited.add(directory)
            with suppress(OSError), os.scandir(directory) as entries:
                for entry in entries:
                    if (entry.is_symlink() or entry.is_junction()) and not Path(entry).is_file():
                        pending += filter(None, [self._resolve_link(entry.path)])
                    elif entry.is_dir():
                        pending.append(entry.path)
                    else:
                        yield directory, entry

    def _resolve_link(self, link: str) -> str | None:
        """Return the directory that `link` points to. Warn once and return None if it cannot be followed."""
        target = Path(link).resolve()
        if target.is_dir() and target not in self._root.parents:
            return str(target)
        if link not in self._reported_links:
            self._reported_links.add(link)
            reason = "contains the watched directory" if target.is_dir() else "is unavailable"
            log.warning("not following the link %s: its target %s %s", link, target, reason)
        return None
