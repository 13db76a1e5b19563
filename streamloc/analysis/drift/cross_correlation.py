"""Estimate the shift of a set of blinks by cross-correlation with a reference image, within a search window."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.simd import kernel

Floats = NDArray[np.float64]

CELL_NM = 20.0
GRID_SIZE = 4096  # cells per side; a larger field wraps around
NARROW_RADIUS, WIDE_RADIUS = 24, 256  # search radii in cells: the default, and that for finding a jump
MAX_MATCHED_BLINKS = 2048  # a larger set is subsampled
DECAY_INTERVAL_BLINKS = 1 << 20  # the counts are halved after each this many blinks
MIN_PEAK_SIGMAS = 6.0  # peak height, in standard deviations of the correlation
MIN_PEAK_RATIO = 1.6  # peak height over the highest value outside the peak
MIN_PERIODIC_PEAK_RATIO = 0.7  # on a periodic structure: height of the peak at the known shift over the highest
MAX_RIDGE_RATIO = 0.4  # and the highest value around that peak, over its height
MIN_JUMP_NM = 60.0  # a larger step between segments is a jump; a smaller one is drift
FEATURE_SCALES = (1, 2)  # widths of the difference-of-Gaussians filter, in cells


class ShiftMatch(NamedTuple):
    step_nm: Floats  # (x, y) displacement of the points relative to the reference image
    error_nm: float


class ReferenceImage:
    """A 2D histogram of blinks. `points` are rows of (x, y) in time order, corrected for the known drift."""

    def __init__(self) -> None:
        self._counts = np.zeros((GRID_SIZE, GRID_SIZE), np.uint8)
        self.blink_count = 0

    def add(self, points: Floats) -> None:
        if self.blink_count // DECAY_INTERVAL_BLINKS != (self.blink_count + len(points)) // DECAY_INTERVAL_BLINKS:
            self._counts >>= 1
        self.blink_count += len(points)
        _accumulate_counts(_to_cells(points), self._counts)

    def find_shift(self, points: Floats, radius: int) -> ShiftMatch | None:
        """Return the shift of `points` within `radius` cells, or None if there is no single significant peak."""
        cells = _to_cells(points[:: -(-len(points) // MAX_MATCHED_BLINKS)])
        size = 2 * radius + 1
        halves = np.zeros((2, size, size), np.float32)
        _accumulate_correlation(cells[: len(cells) // 2], self._counts, halves[0])
        _accumulate_correlation(cells[len(cells) // 2 :], self._counts, halves[1])
        return next(filter(None, (_find_peak(halves, scale) for scale in FEATURE_SCALES)), None)

    def sum_neighbourhoods(self, points: Floats) -> Floats:
        """Return the sum of the counts in the 3 × 3 cells around each point."""
        x, y = _to_cells(points).T
        neighbours = [
            self._counts[(y + dy) % GRID_SIZE, (x + dx) % GRID_SIZE] for dy in (-1, 0, 1) for dx in (-1, 0, 1)
        ]
        return np.asarray(np.sum(neighbours, axis=0, dtype=float))


def _find_peak(halves: NDArray[np.float32], scale: int) -> ShiftMatch | None:
    """Return the significant peak at `scale`, or None. `halves` are the correlations of the early and late points."""
    size, width = halves.shape[-1], 4 * scale
    narrow, broad = (
        blur @ halves @ blur.T for blur in (_build_blur_matrix(size, scale), _build_blur_matrix(size, 3 * scale))
    )
    early, late = narrow - broad
    score = early + late
    counting_noise = 0.23 / scale * np.sqrt(broad.sum(axis=0) + 0.2)
    # A periodic structure has many equal peaks. The sample is then taken to be at the one nearest the known shift.
    reach = int(MIN_JUMP_NM / CELL_NM) - 1
    central = np.pad(np.ones((2 * reach + 1,) * 2, bool), size // 2 - reach)
    for is_periodic, candidates in ((False, score), (True, np.where(central, score, -np.inf))):
        row, column = divmod(int(candidates.argmax()), size)
        if min(row, column) < width or max(row, column) >= size - width:
            continue
        height, off_peak = score[row, column], np.ones(score.shape, bool)
        off_peak[row - width : row + width + 1, column - width : column + width + 1] = False
        if height < score[row - 1 : row + 2, column - 1 : column + 2].max():
            continue
        # The other peaks of a periodic structure are not noise, and they cancel between the halves.
        noise = max((early - late if is_periodic else score)[off_peak].std(), counting_noise[row, column])
        peak_ratio = MIN_PERIODIC_PEAK_RATIO if is_periodic else MIN_PEAK_RATIO
        if height < max(MIN_PEAK_SIGMAS * noise, peak_ratio * score[off_peak].max()):
            continue
        if is_periodic and _compute_ring_maximum(score, row, column, 2 * scale + 1) > MAX_RIDGE_RATIO * height:
            continue  # parallel stripes do not determine the shift along them
        if min(early[row, column], late[row, column]) < 0.15 * height:
            continue  # a chance match with a bright feature appears in only one half
        profiles = score[row, column - 1 : column + 2], score[row - 1 : row + 2, column]
        curvatures = np.array([min(a - 2 * b + c, -1e-6 * b) for a, b, c in profiles])
        vertex = np.array([(a - c) / 2 for a, _, c in profiles]) / curvatures
        step = (size // 2 - np.array([column, row]) - vertex) * CELL_NM
        if np.hypot(*step) > MIN_JUMP_NM and any(
            half[off_peak].max() >= half[~off_peak].max() for half in (early, late)
        ):
            continue  # a jump must be the maximum of each half separately
        return ShiftMatch(step, float(3 * scale * CELL_NM * noise / height))
    return None


def _compute_ring_maximum(score: NDArray[np.float32], row: int, column: int, radius: int) -> float:
    square = score[row - radius : row + radius + 1, column - radius : column + radius + 1]
    return float(max(square[[0, -1]].max(), square[:, [0, -1]].max()))


@cache
def _build_blur_matrix(size: int, sigma: float) -> NDArray[np.float32]:
    distance = np.subtract.outer(np.arange(size), np.arange(size)) / sigma
    weights = np.exp(-0.5 * distance**2) * (abs(distance) <= 3)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def _to_cells(points: Floats) -> NDArray[np.intp]:
    return np.ascontiguousarray(np.floor(points / CELL_NM), np.intp)


@kernel
def _accumulate_counts(cells: NDArray[np.intp], counts: NDArray[np.uint8]) -> None:
    for k in range(len(cells)):
        x, y = cells[k, 0] % GRID_SIZE, cells[k, 1] % GRID_SIZE
        counts[y, x] = min(counts[y, x] + 1, 255)


@kernel
def _accumulate_correlation(cells: NDArray[np.intp], counts: NDArray[np.uint8], window: NDArray[np.float32]) -> None:
    size = len(window)
    for k in range(len(cells)):
        left = (cells[k, 0] - size // 2) % GRID_SIZE
        unwrapped_count = min(size, GRID_SIZE - left)
        for i in range(size):
            count_row, window_row = counts[(cells[k, 1] - size // 2 + i) % GRID_SIZE], window[i]
            shifted_row, wrapped_row = count_row[left:], window_row[unwrapped_count:]
            for j in range(unwrapped_count):
                window_row[j] += np.float32(shifted_row[j])
            for j in range(size - unwrapped_count):
                wrapped_row[j] += np.float32(count_row[j])
