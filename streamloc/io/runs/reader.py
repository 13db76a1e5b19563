"""Read a run directory, whether the run is finished, in progress or interrupted."""

import os
import re
import warnings
from collections.abc import Iterator
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from streamloc.core.localizations import Columns, Localizations
from streamloc.io.runs.batch import FIDUCIAL_COLUMNS, Batch, concatenate_frame_tables, to_statistics
from streamloc.io.runs.completeness import CompletenessCheck
from streamloc.io.runs.info import RunInfo, read_info
from streamloc.io.runs.laser_log import LaserEvent, LaserLevelReader, read_events
from streamloc.io.runs.streams import read_stream

SEGMENT_NAME_PATTERN = re.compile(r"(?:localizations|frames)-([0-9]{3,4})\.arrows")


def get_segment_paths(run_directory: Path, index: int) -> tuple[Path, Path]:
    """Return the localization and frame streams of a segment. A resume or a change of columns starts a new one."""
    return run_directory / f"localizations-{index:03}.arrows", run_directory / f"frames-{index:03}.arrows"


def count_segments(run_directory: Path) -> int:
    """Return the highest segment index plus 1, so that a missing segment does not hide the later ones."""
    matches = (SEGMENT_NAME_PATTERN.fullmatch(path.name) for path in _list_files(run_directory))
    return max((int(match[1]) + 1 for match in matches if match), default=0)


def iter_segments(run_directory: Path) -> Iterator[tuple[Path, Path]]:
    """Yield the paths of each segment that has both streams. A segment may be added while the previous one is read."""
    for index in takewhile(lambda index: index < count_segments(run_directory), count()):
        if _list_files(run_directory).issuperset(paths := get_segment_paths(run_directory, index)):
            yield paths


def _list_files(run_directory: Path) -> set[Path]:
    """Unlike `Path.glob` and `Path.exists`, raise `OSError` on a failed read, which must not look like an empty run."""
    try:
        return set(run_directory.iterdir())
    except FileNotFoundError:
        return set()


def read_batches(run_directory: Path) -> Iterator[Batch]:
    """Yield every complete batch in frame order."""
    for localizations_path, frames_path in iter_segments(run_directory):
        # A batch is complete only if both streams have it, so no frame is returned with rows missing.
        for statistics, rows in zip(read_stream(frames_path), read_stream(localizations_path), strict=False):
            if FIDUCIAL_COLUMNS[0] not in statistics:  # a segment of format 1
                statistics |= {name: np.zeros_like(statistics["accepted"]) for name in FIDUCIAL_COLUMNS}
            yield Batch(statistics, Localizations(rows))


class StoredRun:
    """A run on disk. `info` holds its camera, settings and state. Each method call reads the files again."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.info = read_info(directory)

    def batches(self) -> Iterator[Batch]:
        """Yield every complete batch in frame order, one in memory at a time. Warn if stored frames are unreadable."""
        check = CompletenessCheck(self.info)
        yield from check.count_batches(read_batches(self.directory))
        if damage := check.describe_damage():
            warnings.warn(f"{self.directory} {damage}", stacklevel=2)

    def read_counted_info(self) -> RunInfo:
        """Return `info` with the true counts. If the run was not closed, this reads all its batches."""
        check = CompletenessCheck(self.info)
        if self.info.state == "running":
            for _ in check.count_batches(read_batches(self.directory)):
                pass
        return check.get_counted_info()

    def localizations(self) -> Localizations:
        """Return all localizations, without drift correction."""
        return Localizations.concatenate(batch.localizations for batch in self.batches())

    def frames(self) -> Columns:
        """Return one row per analyzed frame: timestamps, PSF width, box size and spot counts by status."""
        return concatenate_frame_tables([batch.frames for batch in self.batches()])

    def statistics(self) -> Columns:
        """Return the per-frame columns that `streamloc.analysis.diagnose` takes."""
        return to_statistics(self.frames(), LaserLevelReader(self.directory))

    def laser_log(self) -> list[LaserEvent]:
        """Return the goal changes, laser commands and laser reports, in order."""
        return read_events(self.directory)

    def __repr__(self) -> str:
        return f"<StoredRun {self.directory}: {self.info.state}>"


def open_run(folder: str | os.PathLike[str]) -> StoredRun:
    """Open a run directory that `streamloc serve` wrote."""
    return StoredRun(Path(folder))
