"""Test a drift curve against a simpler one: a correct curve puts more blinks where blinks of other times are."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from streamloc.analysis.drift.blink_array import TIME, X, Y
from streamloc.analysis.drift.curve import Drift

Floats = NDArray[np.float64]

CELL_NM = 50.0  # blinks in the same cell overlap
BLOCK_COUNT = 12  # of time; blinks in the same or adjacent blocks may be one molecule's burst
SITE_NM = 200.0  # blinks of one block within a square of this size count as one observation
MISALIGNMENT_NM = (130.0, 90.0)
MIN_SIGMAS = 3.5


def compute_t_statistic(gains: Floats) -> float:
    """Return the sum of the independent `gains`, in standard deviations of that sum if their signs were random."""
    return float(gains.sum() / np.sqrt((gains**2).sum() + 1e-12))


def compare_overlap(blinks: Floats, drift: Drift, alternative: Drift, split_frame: float | None = None) -> float:
    """Return by how many standard deviations `drift` makes `blinks` overlap better than `alternative` does.

    With `split_frame`, only the overlap between the blinks before it and those from it on counts.
    """
    if not len(blinks):
        return 0.0
    times, raw = blinks[:, TIME], blinks[:, [X, Y]]
    blocks = np.searchsorted(np.sort(times), times) * BLOCK_COUNT // len(times)
    if split_frame is None:
        groups, is_partner = blocks, abs(np.subtract.outer(*[np.arange(BLOCK_COUNT)] * 2)) > 1
    else:
        groups, is_partner = (times >= split_frame).astype(np.intp), ~np.eye(2, dtype=bool)
    # A constant shift would move structures across cell borders in all blocks alike, so each curve is centred.
    scores = [
        _score_overlap(raw - shifts + np.median(shifts, axis=0), groups, is_partner)
        for shifts in (drift.at(times), alternative.at(times))
    ]
    gains = scores[0] - scores[1]
    sites = _index_cells(raw / SITE_NM) * BLOCK_COUNT + blocks
    return compute_t_statistic(np.bincount(sites, gains) / np.bincount(sites).clip(1))


def compare_with_chance(blinks: Floats, drift: Drift, split_frame: float | None = None) -> float:
    """Return `compare_overlap` against a curve that misaligns all blocks, or both sides of `split_frame`."""
    if split_frame is None:
        frames = np.quantile(blinks[:, TIME], np.linspace(0, 1, BLOCK_COUNT + 1))
        offsets = Drift(frames, np.outer(np.arange(len(frames)), MISALIGNMENT_NM))
    else:
        offsets = Drift(np.array([split_frame - 0.25, split_frame]), np.outer([0, 1], MISALIGNMENT_NM))
    frames = np.union1d(drift.frames, offsets.frames)
    return compare_overlap(blinks, drift, Drift(frames, drift.at(frames) + offsets.at(frames)), split_frame)


def remove_unsupported_jumps(blinks: Floats, drift: Drift) -> Drift:
    """Return `drift` without the jumps that do not significantly improve the overlap with all earlier `blinks`."""
    for jump, next_jump in zip(drift.jumps, (*drift.jumps[1:], np.inf), strict=False):
        step_nm = drift.at(jump) - drift.at(jump - 1)
        alternative = replace(
            drift,
            shifts_nm=drift.shifts_nm - np.outer(drift.frames >= jump, step_nm),
            jumps=tuple(frame for frame in drift.jumps if frame != jump),
        )
        if compare_overlap(blinks[blinks[:, TIME] < next_jump], drift, alternative, jump) < MIN_SIGMAS:
            drift = alternative
    return drift


def _score_overlap(positions: Floats, groups: NDArray[np.intp], is_partner: NDArray[np.bool_]) -> Floats:
    """Return the logarithm of each blink's partner count. Two staggered grids reduce the effect of cell borders."""
    scores, group_count = np.zeros(len(positions)), len(is_partner)
    for offset in (0, 0.5):
        cells = _index_cells(positions / CELL_NM + offset)
        counts = np.bincount(cells * group_count + groups, minlength=(cells.max(initial=0) + 1) * group_count)
        scores += np.log1p((counts.reshape(-1, group_count) @ is_partner.astype(np.float32))[cells, groups])
    return scores


def _index_cells(positions: Floats) -> NDArray[np.intp]:
    """Return consecutive indices of the unit squares that hold `positions`."""
    return np.unique(np.floor(positions) @ (1, 1 << 24), return_inverse=True)[1]
