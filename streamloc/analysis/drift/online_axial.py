"""Online drift estimation in z: each blink is compared with the first blink that was recorded in its (x, y) cell."""

import numpy as np
from numpy.typing import NDArray

from streamloc.analysis.drift.blink_array import LAST_FRAME, TIME, Z_VARIANCE, X, Y, Z
from streamloc.analysis.drift.curve import Drift, decimate_knots, estimate_online_error

Floats = NDArray[np.float64]

CELL_NM, GRID_SIZE = 60.0, 2048  # a larger field wraps around
BIN_NM, MAX_DIFFERENCE_NM = 10.0, 1500.0  # bin width and range of the histogram of z differences
PEAK_WIDTH_RANGE_NM = (20.0, 80.0)  # limits of the expected peak width
MIN_PEAK_SIGMAS = 5.0  # peak height, in standard deviations of the counting noise
MIN_PEAK_RATIO = 1.5  # peak height over the highest value outside the peak
MIN_JUMP_NM = 120.0  # a larger step between segments is a jump; a smaller one is drift
MIN_ERROR_NM = 3.0  # for the error of the reference blinks, which all segments share
MAX_PENDING_BLINKS = 4096  # unmatched blinks that are buffered for another attempt


class AxialDriftEstimator:
    def __init__(self) -> None:
        # The first z in each cell. 0 marks an empty cell.
        self._reference_z = np.zeros(GRID_SIZE * GRID_SIZE, np.float32)
        self._knots: list[tuple[float, float, float]] = []  # (time, shift, error)
        self._jumps: list[int] = []
        # The latest segment is added to the reference only after the next is matched, since a jump may start in it.
        self._pending = self._deferred = np.empty((0, Z_VARIANCE + 1))
        self._shift, self._processed_count = 0.0, 0

    def add(self, segment: Floats, lateral_nm: Floats) -> None:
        """Process the blink array `segment`, whose drift in x and y is `lateral_nm`."""
        segment = segment.copy()
        segment[:, [X, Y]] -= lateral_nm
        blinks = self._pending = np.concatenate([self._pending, segment])
        _, differences = self._compute_z_differences(blinks)
        width_nm = float(np.clip(np.sqrt(2 * np.median(blinks[:, Z_VARIANCE])), *PEAK_WIDTH_RANGE_NM))
        if match := _find_peak(differences, width_nm):
            self._add_matched_segment(blinks, *match)
        elif len(blinks) <= min(self._processed_count, MAX_PENDING_BLINKS):
            return
        else:
            self._add_to_reference(np.concatenate([self._deferred, blinks]))
            self._deferred = blinks[:0]
        self._pending, self._processed_count = blinks[:0], self._processed_count + len(blinks)

    def build_drift(self, first_frame: int) -> Drift:
        """Return the estimate so far, with z as its only axis."""
        if not self._knots:
            return Drift(shifts_nm=np.zeros((1, 1)))
        error_nm = estimate_online_error(np.array(self._knots), first_frame, self._jumps, MIN_ERROR_NM)
        knots = np.array([(first_frame, 0, 0)] * int(self._knots[0][0] > first_frame) + self._knots, float)
        return Drift(knots[:, 0], knots[:, 1:2], error_nm, jumps=tuple(self._jumps))

    def _compute_z_differences(self, blinks: Floats) -> tuple[Floats, Floats]:
        """Return the blinks whose cell has a reference, and their drift-corrected z minus that reference."""
        referenced = blinks[self._reference_z[_to_cell_indices(blinks)] != 0]
        return referenced, referenced[:, Z] - self._reference_z[_to_cell_indices(referenced)] - self._shift

    def _add_to_reference(self, blinks: Floats) -> None:
        new = blinks[self._reference_z[_to_cell_indices(blinks)] == 0][::-1]
        self._reference_z[_to_cell_indices(new)] = new[:, Z] - self._shift

    def _add_matched_segment(self, blinks: Floats, step: float, error: float) -> None:
        confirmed = self._deferred
        if abs(step) > MIN_JUMP_NM + 2 * error and self._knots:
            self._jumps.append(jump := self._find_jump_frame(combined := np.concatenate([confirmed, blinks]), step))
            self._knots = [knot for knot in self._knots if knot[0] < jump - 1]
            self._knots += [(jump - 1, self._shift, error), (jump, self._shift + step, error)]
            confirmed, blinks = combined[combined[:, LAST_FRAME] < jump], combined[combined[:, LAST_FRAME] >= jump]
        self._add_to_reference(confirmed)
        self._deferred, self._shift = blinks, self._shift + step
        if len(blinks) and (not self._knots or blinks[:, TIME].mean() > self._knots[-1][0]):
            self._knots.append((blinks[:, TIME].mean(), self._shift, error))
        self._knots = decimate_knots(self._knots, self._jumps)

    def _find_jump_frame(self, blinks: Floats, step: float) -> int:
        """Return the frame that best separates the blinks at the previous z shift from those shifted by `step`."""
        referenced, differences = self._compute_z_differences(blinks)
        scores = (abs(differences - step) < abs(step) / 2) * 1.0 - (abs(differences) < abs(step) / 2)
        order = np.argsort(starts := 2 * referenced[:, TIME] - referenced[:, LAST_FRAME], kind="stable")
        first_new = len(order) - 1 - int(np.r_[0, scores[order].cumsum()[:-1]][::-1].argmin())
        return max(int(starts[order[first_new]]), self._jumps[-1] + 2 if self._jumps else 1)


def _to_cell_indices(blinks: Floats) -> NDArray[np.intp]:
    column, row = (np.floor(blinks[:, axis] / CELL_NM).astype(np.intp) % GRID_SIZE for axis in (X, Y))
    return np.asarray(row * GRID_SIZE + column)


def _find_peak(differences: Floats, width_nm: float) -> tuple[float, float] | None:
    """Return the position and error in nm of the peak in the histogram of `differences`, or None.

    A thick sample without structure gives only a broad maximum, which is rejected.
    """
    counts, edges = np.histogram(
        differences, round(2 * MAX_DIFFERENCE_NM / BIN_NM), (-MAX_DIFFERENCE_NM, MAX_DIFFERENCE_NM)
    )
    sigma = width_nm / BIN_NM
    kernels = (np.exp(-0.5 * (np.arange(-100, 101) / width) ** 2) for width in (sigma, 3 * sigma))
    narrow, broad = (np.convolve(counts, kernel / kernel.sum(), "same") for kernel in kernels)
    score = narrow - broad
    peak = int(score.argmax())
    noise = np.sqrt(0.13 * (broad[peak] + 0.01) / sigma)  # counting noise after this difference of Gaussians
    runner_up = score[abs(np.arange(len(score)) - peak) > 4 * sigma].max()
    if score[peak] < max(MIN_PEAK_SIGMAS * noise, MIN_PEAK_RATIO * runner_up, 0.2 * broad[peak]):
        return None
    step = float(edges[peak] + BIN_NM / 2)
    for _ in range(4):
        window_weights = np.exp(-0.5 * ((differences - step) / (1.5 * width_nm)) ** 2)
        step = float(np.average(differences, weights=window_weights))
    return step, float(1.5 * width_nm / np.sqrt(window_weights.sum()))
