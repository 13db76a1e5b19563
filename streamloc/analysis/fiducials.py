"""Find the fiducials of a complete table, and mark or remove their rows.

The localizer marks a frame's rows from earlier frames only. With the later frames as well, a bead that drifted into
view is marked from its first row, a long event at the run's start is unmarked, and a table needs no earlier marks.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from streamloc.analysis.steady_sources import BLOCK_FRAMES, find_steady_sources, offset_by_block
from streamloc.analysis.tables import CHUNK_ROWS, is_merged, sort_by_frame
from streamloc.core.localizations import Localizations, TableLike, as_localizations
from streamloc.core.neighbours import Points, find_pairs, to_points
from streamloc.core.source_tracks import (
    MARK_RADIUS_NM,
    MIN_STEADY_FRAMES,
    SourceTracks,
    Tracks,
    count_net_steady_frames,
    is_fiducial,
)

MIN_TRUNCATED_FRAMES = MIN_STEADY_FRAMES // 2  # for a track that the table's first or last frame cuts short
BATCH_ROWS = 1 << 15  # pending rows are processed at this count, to amortize the overhead
MIN_PRUNE_COUNT = 1 << 12  # of observations


@dataclass(frozen=True)
class Fiducials:
    """The paths of `count` fiducials: their `positions` in each of `blocks`, which count from `first_frame`."""

    count: int = 0
    first_frame: int = 0
    blocks: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))  # ascending
    positions: Points = field(default_factory=lambda: np.empty(0, np.complex128))

    def mark_rows(self, table: Localizations) -> Localizations:
        """Return `table` with a new `fiducial` column. It must have the coordinates that the paths were found in."""
        mask = np.zeros(len(table), bool)
        for start in range(0, len(table) if self.count else 0, CHUNK_ROWS):
            chunk = table[start : start + CHUNK_ROWS]
            blocks = (chunk["frame"] - self.first_frame) // BLOCK_FRAMES
            in_range = slice(*np.searchsorted(self.blocks, [blocks.min(), blocks.max() + 1]))
            points = offset_by_block(to_points(chunk["x_nm"], chunk["y_nm"]), blocks - blocks[0])
            targets = offset_by_block(self.positions[in_range], self.blocks[in_range] - blocks[0])
            mask[start + find_pairs(points, targets, MARK_RADIUS_NM)[0]] = True
        return Localizations(table.columns | {"fiducial": mask})


class FiducialTracker:
    """Find fiducials incrementally. Call `add` with unmerged tables in frame order. Not thread-safe."""

    def __init__(self) -> None:
        self._first_frame = self._stop_frame = 0
        self._pending_tables: list[Localizations] = []
        self._pending_row_count = 0
        self._source_tracks = SourceTracks()
        self._observations: list[Tracks] = []  # each track's state after every block in which it was steady
        self._observation_count, self._prune_count = 0, MIN_PRUNE_COUNT

    def add(self, table: Localizations) -> None:
        if not len(table):
            return
        if not self._stop_frame:
            self._first_frame = int(table["frame"][0])
        self._stop_frame = int(table["frame"][-1]) + 1
        self._pending_tables.append(_select_tracked_columns(table))
        self._pending_row_count += len(table)
        if self._pending_row_count >= BATCH_ROWS or len(self._pending_tables) >= BATCH_ROWS // BLOCK_FRAMES:
            self._process_complete_blocks()

    def find_fiducials(self) -> Fiducials:
        """Return the fiducials of all rows so far. `add` may be called again afterwards."""
        if not self._stop_frame:
            return Fiducials()
        self._process_complete_blocks()
        last_block_length = (self._stop_frame - self._first_frame - 1) % BLOCK_FRAMES + 1
        source_tracks, observations = self._link_blocks(self._pending_tables[0], last_block_length)
        history = np.concatenate([source_tracks.tracks[:0], *self._observations, *observations])
        if not len(ids := self._select_fiducial_ids(history)):
            return Fiducials()
        history = history[np.isin(history["id"], ids)]
        history = history[np.argsort(history["id"], kind="stable")]
        paths = map(self._interpolate_path, np.split(history, np.searchsorted(history["id"], ids[1:])))
        blocks, positions = map(np.concatenate, zip(*paths, strict=True))
        order = np.argsort(blocks, kind="stable")
        return Fiducials(len(ids), self._first_frame, blocks[order], positions[order])

    def _process_complete_blocks(self) -> None:
        """Process the pending rows, except those of the last block, which may continue."""
        rows = Localizations.concatenate(self._pending_tables)
        last_block_start = self._stop_frame - 1 - (self._stop_frame - 1 - self._first_frame) % BLOCK_FRAMES
        row_count = int(np.searchsorted(rows["frame"], last_block_start))
        self._source_tracks, observations = self._link_blocks(rows[:row_count], BLOCK_FRAMES)
        self._pending_tables = [rows[row_count:]]
        self._pending_row_count = -len(self._pending_tables[0])  # so that a large block is not copied for each table
        self._observations += observations
        self._observation_count += sum(map(len, observations))
        if self._observation_count > self._prune_count:  # discard the events that have ended
            history = np.concatenate(self._observations)
            retained_ids = np.concatenate([self._select_fiducial_ids(history), self._source_tracks.tracks["id"]])
            self._observations = [history[np.isin(history["id"], retained_ids)]]
            self._observation_count = len(self._observations[0])
            self._prune_count = max(2 * self._observation_count, MIN_PRUNE_COUNT)

    def _link_blocks(self, rows: Localizations, block_length: int) -> tuple[SourceTracks, list[Tracks]]:
        """Return the tracks after `rows`, and the tracks that were steady in each of their blocks."""
        blocks, sources = find_steady_sources(
            rows["frame"] - self._first_frame, rows["x_nm"], rows["y_nm"], rows["fiducial"], block_length
        )
        source_tracks, observations = self._source_tracks, []
        distinct_blocks, starts = np.unique(blocks, return_index=True)
        for block, block_sources in zip(distinct_blocks.tolist(), np.split(sources, starts[1:]), strict=False):
            start = self._first_frame + block * BLOCK_FRAMES
            frames = range(self._first_frame, start + block_length)
            source_tracks = source_tracks.link_sources(block_sources, frames, start)
            observations.append(source_tracks.tracks[source_tracks.tracks["stop_frame"] == frames.stop])
        return source_tracks, observations

    def _select_fiducial_ids(self, history: Tracks) -> NDArray[np.int64]:
        is_truncated = (history["start_frame"] <= self._first_frame + BLOCK_FRAMES) | (
            history["stop_frame"] >= self._stop_frame - BLOCK_FRAMES
        )
        is_selected = is_fiducial(history, self._stop_frame - self._first_frame) | (
            is_truncated & (count_net_steady_frames(history) >= MIN_TRUNCATED_FRAMES)
        )
        return np.unique(history["id"][is_selected])

    def _interpolate_path(self, track: Tracks) -> tuple[NDArray[np.int64], Points]:
        """Return the blocks of one `track`, including its gaps and the partial block at each end, and its positions."""
        observed_blocks = (track["stop_frame"] - 1 - self._first_frame) // BLOCK_FRAMES
        blocks = np.arange(observed_blocks[0] - 1, observed_blocks[-1] + 2)
        return blocks, np.interp(blocks, observed_blocks, track["position"])


def _select_tracked_columns(table: Localizations) -> Localizations:
    return Localizations({name: table[name] for name in ("frame", "x_nm", "y_nm")} | {"fiducial": table.is_fiducial})


def find_fiducials(tables: Iterable[Localizations]) -> Fiducials:
    """Return the fiducials of a run's unmerged `tables`, which are in frame order."""
    tracker = FiducialTracker()
    for table in tables:
        tracker.add(table)
    return tracker.find_fiducials()


def mark_fiducials(table: TableLike) -> Localizations:
    """Return `table` with its `fiducial` column decided from all its frames. It need not have the column.

    A table of merged blinks is returned unchanged, since it no longer shows which sources were steady.
    """
    if is_merged(table := as_localizations(table)):
        return table
    rows = sort_by_frame(_select_tracked_columns(table))
    chunks = (rows[start : start + CHUNK_ROWS] for start in range(0, len(rows), CHUNK_ROWS))
    return find_fiducials(chunks).mark_rows(table)


def remove_fiducials(table: TableLike) -> Localizations:
    """Return `table` without the rows that `mark_fiducials` marks. Correct the drift first, since it uses them."""
    return mark_fiducials(table).select_molecules()
