"""Merge the localizations of one molecule in consecutive frames into blinks."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.analysis.tables import POSITION_COLUMNS, compute_variance, sort_by_frame
from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations, TableLike, as_localizations
from streamloc.simd import kernel

LINK_SIGMAS = 5.0  # link radius in standard deviations of the distance; large, as true errors exceed fitted ones
TOLERANCE_NM = 20.0  # for vibration and drift
MAX_LINK_DISTANCE_NM = 200.0  # upper limit of the link radius, regardless of precision
Z_TOLERANCE_NM = 60.0
CELL_NM = 512.0
GRID_SIZE = 128  # cells per side of the spatial hash grid, which wraps around

X, Y, WEIGHT, LAST_FRAME, DETECTIONS, Z, Z_WEIGHT = range(7)


class BlinkMerger:
    """Merge blinks incrementally, buffering only those that may continue. Call `add` with tables in frame order.

    A merged row has the first `frame`, its `last_frame`, the number of `detections`, the sum of their `photons` and
    their combined precisions. Other float columns are precision-weighted means, and the rest come from the first row.
    A blink may skip up to `gap` consecutive frames, and is split after `longest` detections.
    """

    def __init__(self, gap: int = 1, longest: int = 2**31 - 1) -> None:
        if gap < 0 or longest < 1:
            raise InputError(f"gap must be at least 0 and longest at least 1, not {gap} and {longest}")
        self._gap, self._max_detections = gap, longest
        self._open_blinks: Localizations | None = None
        self.complete_frame = -2 - gap  # every blink whose last frame is this or earlier has been returned

    def add(self, table: Localizations) -> Localizations:
        """Add the rows of `table`, and return the blinks that have ended."""
        table = sort_by_frame(table, after=max(self.complete_frame + self._gap + 1, -1))
        rows = Localizations(
            {"last_frame": table["frame"], "detections": np.ones(len(table), np.int32)} | table.columns
        )
        if "z_nm" in rows and "z_precision_nm" not in rows:  # merged blinks have it
            rows = Localizations(rows.columns | {"z_precision_nm": np.full(len(rows), np.nan)})
        if not len(rows):
            return rows
        self.complete_frame = int(rows["frame"][-1]) - self._gap - 2  # the last frame may continue in the next table
        blinks = self._merge_rows(
            rows if self._open_blinks is None else Localizations.concatenate([self._open_blinks, rows])
        )
        ended = blinks["last_frame"] <= self.complete_frame
        self._open_blinks = blinks[np.flatnonzero(~ended)]
        return blinks[np.flatnonzero(ended)]

    def unfinished(self) -> Localizations:
        """Return the blinks that `add` has not returned yet. Call it at the end of a run to get the remainder."""
        return self.add(Localizations.empty()) if self._open_blinks is None else self._open_blinks

    def _merge_rows(self, rows: Localizations) -> Localizations:
        weights = 1 / compute_variance(rows)
        fields = [rows["x_nm"], rows["y_nm"], weights, rows["last_frame"], rows["detections"]]
        if "z_nm" in rows:
            fields += [rows["z_nm"], 1 / compute_variance(rows, "z_precision_nm")]
        states = np.empty((len(rows), len(fields)))
        for field, column in enumerate(fields):
            states[:, field] = column
        blink_indices, next_indices = np.empty((2, len(rows)), np.intp)
        first_rows, heads = np.empty(len(rows), np.intp), np.full(GRID_SIZE * GRID_SIZE, -1, np.intp)
        open_count = 0 if self._open_blinks is None else len(self._open_blinks)
        blink_count = _link_rows(
            states,
            np.array(rows["frame"]),
            open_count,
            self._gap,
            self._max_detections,
            heads,
            next_indices,
            blink_indices,
            first_rows,
        )
        states, first_rows = states[:blink_count], first_rows[:blink_count]
        merged: dict[str, NDArray[Any]] = {
            "x_nm": states[:, X],
            "y_nm": states[:, Y],
            "precision_nm": states[:, WEIGHT] ** -0.5,
            "last_frame": states[:, LAST_FRAME].astype(np.int64),
            "detections": states[:, DETECTIONS].astype(np.int32),
        }
        if "z_nm" in rows:
            merged |= {"z_nm": states[:, Z], "z_precision_nm": states[:, Z_WEIGHT] ** -0.5}
        merged |= _average_angles(rows, blink_indices, first_rows, weights)
        for name in rows.columns.keys() - merged.keys():
            column = rows[name]
            if column.dtype.kind != "f":
                merged[name] = column[first_rows]
            elif name == "photons":
                merged[name] = np.bincount(blink_indices, column)
            elif "precision" in name:
                merged[name] = (np.bincount(blink_indices, column**-2.0) ** -0.5).astype(column.dtype)
            else:
                merged[name] = (np.bincount(blink_indices, weights * column) / states[:, WEIGHT]).astype(column.dtype)
        return Localizations({name: merged[name] for name in (*POSITION_COLUMNS, *rows.columns, *merged)})


def _average_angles(
    rows: Localizations, blink_indices: NDArray[np.intp], first_rows: NDArray[np.intp], weights: NDArray[Any]
) -> dict[str, NDArray[Any]]:
    """Return each blink's weighted mean angles. They are undirected axes: the mean of 179° and 1° is 0°."""
    means = {}
    if "angle_deg" in rows:
        sin, cos = (
            np.bincount(blink_indices, weights * function(2 * np.radians(rows["angle_deg"])))
            for function in (np.sin, np.cos)
        )
        means["angle_deg"] = np.degrees(np.arctan2(sin, cos)) / 2
    if "polar_deg" in rows and "azimuth_deg" in rows:
        polar, azimuth = np.radians(rows["polar_deg"]), np.radians(rows["azimuth_deg"])
        axes = np.array([np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)])
        signed_weights = np.copysign(weights, (axes * axes[:, first_rows[blink_indices]]).sum(axis=0))
        x, y, z = (np.bincount(blink_indices, signed_weights * component) for component in axes)
        means["polar_deg"] = np.degrees(np.arctan2(np.hypot(x, y), abs(z)))
        means["azimuth_deg"] = (np.degrees(np.arctan2(y, x)) + 180 * (z < 0)) % 360
    return means


def merge_blinks(table: TableLike, gap: int = 1) -> Localizations:
    """Return one row per blink, sorted by first frame. See `BlinkMerger` for `gap` and the columns."""
    merger = BlinkMerger(gap)
    return sort_by_frame(Localizations.concatenate([merger.add(as_localizations(table)), merger.unfinished()]))


def iter_merged_blinks(tables: Iterable[Localizations]) -> Iterator[Localizations]:
    """Yield the blinks of `tables`, which are in frame order, as they end."""
    merger = BlinkMerger()
    yield from map(merger.add, tables)
    if len(remaining_blinks := merger.unfinished()):
        yield remaining_blinks


@kernel
def _link_rows(
    states: NDArray[np.float64],
    frames: NDArray[np.int64],
    open_count: int,
    gap: int,
    max_detections: int,
    heads: NDArray[np.intp],
    next_indices: NDArray[np.intp],
    blink_indices: NDArray[np.intp],
    first_rows: NDArray[np.intp],
) -> int:
    """Link each row after the first `open_count` to the nearest active blink, and return the blink count.

    The blinks overwrite the first rows of `states`. `blink_indices` receives each row's blink, and `first_rows` each
    blink's first row. `heads` and `next_indices` hold a linked list of blinks for each grid cell.
    """
    blink_count, has_z = 0, states.shape[1] > Z
    for row in range(len(states)):
        x, y, weight = states[row, X], states[row, Y], states[row, WEIGHT]
        best, min_distance2 = -1, MAX_LINK_DISTANCE_NM**2
        left, top = int(np.floor(x / CELL_NM - 0.5)), int(np.floor(y / CELL_NM - 0.5))
        for corner in range(4 * (row >= open_count)):
            bucket = (top + corner // 2) % GRID_SIZE * GRID_SIZE + (left + corner % 2) % GRID_SIZE
            previous, other = -1, heads[bucket]
            while other >= 0:
                if states[other, LAST_FRAME] >= frames[row] - 1 - gap:
                    previous = other
                    distance2 = (states[other, X] - x) ** 2 + (states[other, Y] - y) ** 2
                    if (
                        distance2 < min_distance2
                        and states[other, LAST_FRAME] < frames[row]
                        and states[other, DETECTIONS] < max_detections
                        and distance2 < LINK_SIGMAS**2 * (1 / weight + 1 / states[other, WEIGHT]) + TOLERANCE_NM**2
                    ):
                        differs_in_z = False
                        if has_z:
                            z_limit2 = LINK_SIGMAS**2 * (1 / states[row, Z_WEIGHT] + 1 / states[other, Z_WEIGHT])
                            differs_in_z = (states[other, Z] - states[row, Z]) ** 2 > z_limit2 + Z_TOLERANCE_NM**2
                        if not differs_in_z:
                            best, min_distance2 = other, distance2
                elif previous < 0:
                    heads[bucket] = next_indices[other]
                else:
                    next_indices[previous] = next_indices[other]
                other = next_indices[other]
        if best < 0:
            best, blink_count = blink_count, blink_count + 1
            for field in range(states.shape[1]):
                states[best, field] = states[row, field]
            bucket = int(np.floor(y / CELL_NM)) % GRID_SIZE * GRID_SIZE + int(np.floor(x / CELL_NM)) % GRID_SIZE
            first_rows[best], next_indices[best], heads[bucket] = row, heads[bucket], best
        else:
            states[best, WEIGHT] += weight
            states[best, X] += (x - states[best, X]) * weight / states[best, WEIGHT]
            states[best, Y] += (y - states[best, Y]) * weight / states[best, WEIGHT]
            states[best, LAST_FRAME] = states[row, LAST_FRAME]
            states[best, DETECTIONS] += states[row, DETECTIONS]
            if has_z:
                states[best, Z_WEIGHT] += states[row, Z_WEIGHT]
                states[best, Z] += (states[row, Z] - states[best, Z]) * states[row, Z_WEIGHT] / states[best, Z_WEIGHT]
        blink_indices[row] = best
    return blink_count
