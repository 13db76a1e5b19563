"""`laser.jsonl`: one line of JSON per goal change, laser command or laser report."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.io.sync import sync_file

LOG_FILE = "laser.jsonl"

LaserEvent = dict[str, Any]


def append_events(run_directory: Path, events: Sequence[LaserEvent]) -> None:
    with (run_directory / LOG_FILE).open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        has_partial_line = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * has_partial_line + "".join(json.dumps(event) + "\n" for event in events).encode())
        sync_file(file)


def read_events(run_directory: Path) -> list[LaserEvent]:
    """Return the logged events, skipping invalid lines such as one truncated by a crash."""
    path = run_directory / LOG_FILE
    return _parse_events(path.read_bytes()) if path.exists() else []


class LaserLevelReader:
    """Looks up the laser's reported level in a log that may still grow, reading each line once."""

    def __init__(self, run_directory: Path) -> None:
        self._path, self._offset = run_directory / LOG_FILE, 0
        self._reports = np.array([[-np.inf, np.nan]])  # rows of (Unix time, fraction of the laser's range)

    def read_fractions(self, times_s: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the `fraction` of the last report before each of `times_s`, or NaN. Call it in order of time."""
        if self._path.exists():
            with self._path.open("rb") as file:
                file.seek(self._offset)
                complete_lines = b"".join(file.read().rpartition(b"\n")[:2])
            self._offset += len(complete_lines)
            rows = [(event.get("time_s"), event.get("fraction")) for event in _parse_events(complete_lines)]
            new_reports = np.array([row for row in rows if set(map(type, row)) == {float}], float).reshape(-1, 2)
            self._reports = np.vstack([self._reports, new_reports])
        indices = np.searchsorted(np.fmax.accumulate(self._reports[:, 0]), times_s, "right") - 1
        fractions: NDArray[np.float64] = self._reports[indices, 1]
        if len(indices):
            self._reports = np.delete(self._reports, np.s_[1 : indices[-1]], axis=0)
        return fractions


def _parse_events(content: bytes) -> list[LaserEvent]:
    events = []
    for line in content.splitlines():
        with suppress(ValueError, RecursionError):
            if isinstance(event := json.loads(line), dict):
                events.append(event)
    return events
