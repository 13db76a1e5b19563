"""Find the pairs of nearby points in two sets, without the import time of a k-d tree."""

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.complex128]  # x + iy
Indices = NDArray[np.intp]

ROW_STRIDE = 1 << 46  # of cell keys; where they overflow and collide, the distance test rejects the pair


def to_points(x: NDArray[np.floating], y: NDArray[np.floating]) -> Points:
    points = np.empty(len(x), np.complex128)
    points.real, points.imag = x, y
    return points


def find_pairs(points: Points, targets: Points, radius: float) -> tuple[Indices, Indices]:
    """Return the indices into `points` and into `targets` of all pairs that are within `radius`, which is positive."""
    target_keys = _compute_cell_keys(targets, 2 * radius)
    order = np.argsort(target_keys, kind="stable")
    target_keys = np.append(target_keys[order], np.iinfo(np.int64).max)
    # A disc lies within 2 × 2 cells, which are two runs of two consecutive keys.
    corner_keys = _compute_cell_keys(points - radius * (1 + 1j), 2 * radius)
    run_keys = np.concatenate([corner_keys, corner_keys + ROW_STRIDE])
    starts = np.searchsorted(target_keys, run_keys)
    runs = np.flatnonzero(target_keys[starts] <= run_keys + 1)
    starts = starts[runs]
    counts = np.searchsorted(target_keys[:-1], run_keys[runs] + 1, "right") - starts
    point_indices = (runs % max(len(points), 1)).repeat(counts)
    target_indices = order[np.arange(len(point_indices)) + (starts + counts - counts.cumsum()).repeat(counts)]
    is_near = abs(points[point_indices] - targets[target_indices]) <= radius
    return point_indices[is_near], target_indices[is_near]


def _compute_cell_keys(points: Points, cell_size: float) -> NDArray[np.int64]:
    rows, columns = (np.floor(axis / cell_size).astype(np.int64) for axis in (points.imag, points.real))
    return np.asarray(rows * ROW_STRIDE + columns)
