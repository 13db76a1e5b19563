"""The drift curve and the bead tracks as CSV, in streamloc's units and with frames from 0."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import override

import numpy as np
from numpy.typing import NDArray

from streamloc.analysis.drift.blink_array import TIME, X, Y, Z
from streamloc.analysis.drift.curve import Drift
from streamloc.analysis.tables import AXES
from streamloc.core.errors import InputError
from streamloc.io.output import create_file_atomically
from streamloc.io.reading import translate_read_errors
from streamloc.io.tables.delimited import read_numbers
from streamloc.io.tables.header import find_header

DRIFT_SUFFIX, BEADS_SUFFIX = ".drift.csv", ".beads.csv"
DRIFT_HEADINGS = ("frame", *(f"drift_{axis}" for axis in AXES))
MAX_CURVE_ROWS = 1_000_000  # a longer run is written at the curve's knots, not at every frame
MAX_SHIFT_NM = 1e7


@dataclass(frozen=True)
class SavedDrift(Drift):
    """A curve that was read from `file_name`. Its error is unknown."""

    file_name: str = ""

    @override
    def __str__(self) -> str:
        return f"corrected, up to {np.linalg.norm(self.shifts_nm, axis=1).max():.1f} nm, from {self.file_name}"


def write_drift_curve(path: Path, drift: Drift, frame_count: int, overwrite: bool) -> None:
    """Write the shift of each of `frame_count` frames."""
    frames = np.arange(max(frame_count, 1)) if frame_count <= MAX_CURVE_ROWS else np.union1d(drift.frames, frame_count)
    rows = np.column_stack([frames, drift.at(frames)]).astype(np.float64)
    _write_rows(path, DRIFT_HEADINGS[: rows.shape[1]], rows, overwrite)


def read_drift_curve(path: Path) -> SavedDrift:
    """Read a file of `write_drift_curve`, which may have rows for only some frames."""
    with translate_read_errors(path):
        if not (header := find_header(path, lambda names: set(DRIFT_HEADINGS[:3]) <= set(names))):
            raise InputError(f"it lacks the columns {', '.join(DRIFT_HEADINGS[:3])}: pass an exported {DRIFT_SUFFIX}")
        indices = [header.names.index(name) for name in DRIFT_HEADINGS if name in header.names]
        (frames, *shifts), _ = read_numbers(path, header, indices)
        if not len(frames):
            raise InputError("it has no rows: export the drift again")
        shifts_nm = np.column_stack(shifts)
        is_valid = (np.diff(frames, prepend=-1) > 0) & np.isfinite(frames) & (abs(shifts_nm) < MAX_SHIFT_NM).all(axis=1)
        if not is_valid.all():
            raise InputError(
                f"row {is_valid.argmin() + 1:,} is invalid: frames must increase from 0, and each needs a shift in nm"
            )
    return SavedDrift(frames, shifts_nm, file_name=path.name)


def write_bead_tracks(
    path: Path, tracks: Sequence[NDArray[np.float64]], offset_nm: tuple[float, float], overwrite: bool
) -> None:
    """Write the blink arrays `tracks`, with `offset_nm` subtracted from x and y."""
    has_z = bool(tracks) and tracks[0].shape[1] > Z + 1
    headings = ("bead", "frame", *AXES[: 2 + has_z])
    parts = [np.insert(track[:, [TIME, X, Y, Z][: 3 + has_z]], 0, bead, axis=1) for bead, track in enumerate(tracks)]
    rows = np.concatenate([np.empty((0, len(headings))), *parts])
    rows[:, 2:4] -= offset_nm
    _write_rows(path, headings, rows, overwrite)


def _write_rows(path: Path, headings: Sequence[str], rows: NDArray[np.float64], overwrite: bool) -> None:
    with create_file_atomically(path, overwrite=overwrite) as file:
        np.savetxt(file, rows, "%.10g", ",", header=",".join(headings), comments="")
