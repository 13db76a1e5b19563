"""Online drift estimation in x and y: each segment of blinks is cross-correlated with all earlier segments."""

from copy import copy
from typing import Self

import numpy as np
from numpy.typing import NDArray

from streamloc.analysis.drift.blink_array import LAST_FRAME, TIME, Z_VARIANCE, X, Y
from streamloc.analysis.drift.cross_correlation import (
    MIN_JUMP_NM,
    NARROW_RADIUS,
    WIDE_RADIUS,
    ReferenceImage,
    ShiftMatch,
)
from streamloc.analysis.drift.curve import Drift, decimate_knots, estimate_online_error
from streamloc.analysis.drift.online_axial import AxialDriftEstimator
from streamloc.analysis.drift.overlap import MIN_SIGMAS, compute_t_statistic

Floats = NDArray[np.float64]

SEGMENT_THRESHOLDS = ((384, 32), (32, 128))  # a segment ends once it reaches either pair of (blinks, frames)
MAX_RETRIES, MAX_RETRY_BLINKS = 3, 4096  # an unmatched segment is doubled and retried within these limits
SMALL_STEP_NM, MAX_LENGTH_FACTOR = 6.0, 4  # segments lengthen by up to this factor while steps are small
MIN_ERROR_NM = 4.0  # the cells of the reference image limit the accuracy
# The wide search is expensive: allow FREE_SEARCHES failures, plus one per BLINKS_PER_SEARCH blinks.
FREE_SEARCHES, BLINKS_PER_SEARCH = 4, 30_000


class LateralDriftEstimator:
    """Track the lateral shift segment by segment. The segments do not depend on how the calls to `add` are chunked."""

    def __init__(self, has_z: bool = False) -> None:
        self.axial_estimator = AxialDriftEstimator() if has_z else None
        self.knots: list[Floats] = []  # (time, x, y, error) of each matched segment
        self.jumps: list[int] = []
        self.lost: list[tuple[int, int]] = []
        self.shift = np.zeros(2)
        self._reference = ReferenceImage()
        self._pending = np.empty((0, 1 + (Z_VARIANCE if has_z else LAST_FRAME)))
        # The latest segment is added to the reference only after the next is matched, since a jump may start in it.
        self._deferred = self._pending
        self._retry_count = self._unmatched_count = self._failed_search_count = 0
        self._length_factor = 1
        self._failed_segment_size = 0  # blink count of the last failed attempt

    def add(self, blinks: Floats, complete_frame: float) -> None:
        """Add `blinks`, sorted by last frame. All blinks that end by `complete_frame` must have been added by now."""
        self._pending = np.concatenate([self._pending, blinks])
        while (end := self._find_segment_end()) <= complete_frame:
            self._process_segment(int(np.searchsorted(self._pending[:, LAST_FRAME], end, "right")), is_final=False)

    def build_drift(self, first_frame: int) -> Drift:
        """Return the estimate so far."""
        if not self.knots:
            return Drift()
        knots = np.array(self.knots)
        error_nm = estimate_online_error(knots, first_frame, self.jumps, MIN_ERROR_NM)
        if knots[0, 0] > first_frame:
            knots = np.vstack([[first_frame, 0, 0, 0], knots])
        lost = self.lost[1:]  # the first segments have no reference to match
        return Drift(knots[:, 0], knots[:, 1:3], error_nm, jumps=tuple(self.jumps), lost=tuple(lost))

    def build_final_state(self, blinks: Floats) -> Self:
        """Return a copy in the state that it would have if the run ended with `blinks`. `self` is not modified."""
        final = copy(self)
        final.knots, final.jumps, final.lost = list(self.knots), list(self.jumps), list(self.lost)
        final._pending = np.concatenate([self._pending, blinks])
        if len(final._pending) >= SEGMENT_THRESHOLDS[1][0]:
            final._process_segment(len(final._pending), is_final=True)
        return final

    def _find_segment_end(self) -> float:
        last_frames = self._pending[:, LAST_FRAME]
        thresholds = [
            (max(blink_count, 2 * self._failed_segment_size), frame_count * self._length_factor)
            for blink_count, frame_count in SEGMENT_THRESHOLDS
        ]
        return min(
            (
                max(last_frames[min_blinks - 1], last_frames[0] + frame_count - 1)
                for min_blinks, frame_count in thresholds
                if min_blinks <= len(last_frames)
            ),
            default=np.inf,
        )

    def _process_segment(self, blink_count: int, is_final: bool) -> None:
        segment = self._pending[:blink_count]
        points = _subtract_shift(segment, self.shift)
        match = self._reference.find_shift(points, NARROW_RADIUS) if self._reference.blink_count else None
        if not match and self.knots:  # a jump within the segment gives two peaks
            later_match = self._reference.find_shift(points[blink_count // 2 :], NARROW_RADIUS)
            match = (
                later_match
                if later_match and np.hypot(*later_match.step_nm) > MIN_JUMP_NM + 2 * later_match.error_nm
                else None
            )
        is_rate_limited = self._failed_search_count >= FREE_SEARCHES + self._reference.blink_count / BLINKS_PER_SEARCH
        if (
            not match
            and self.knots
            and (self._retry_count or is_final or blink_count > MAX_RETRY_BLINKS)
            and not is_rate_limited
        ):
            match = self._reference.find_shift(points[blink_count // 2 :], WIDE_RADIUS)
            self._failed_search_count += not match
        if match and np.hypot(*match.step_nm) > MIN_JUMP_NM:
            gains = self._compute_gains(segment[blink_count // 2 :], self.shift, self.shift + match.step_nm)
            match = match if compute_t_statistic(gains) > MIN_SIGMAS else None
        if match:
            confirmed = self._add_matched_segment(segment, match)
        elif (
            self._retry_count < MAX_RETRIES
            and blink_count <= min(self._reference.blink_count, MAX_RETRY_BLINKS)
            and not is_final
        ):
            self._retry_count, self._failed_segment_size = self._retry_count + 1, blink_count
            return
        else:
            confirmed = self._add_unmatched_segment(segment)
        if not is_final:
            self._reference.add(confirmed)
            if self.axial_estimator:
                self.axial_estimator.add(segment, self.shift)
        self._pending = self._pending[blink_count:]
        self._retry_count = self._failed_segment_size = 0

    def _add_unmatched_segment(self, segment: Floats) -> Floats:
        """Record `segment` as lost, and return reference points at the last known shift for later segments to match."""
        first = self.lost.pop()[0] if self._unmatched_count else int(segment[0, LAST_FRAME])
        self.lost.append((first, int(segment[-1, LAST_FRAME])))
        self._unmatched_count += 1
        confirmed, self._deferred = np.concatenate([self._deferred, segment]), segment[:0]
        return _subtract_shift(confirmed, self.shift)

    def _add_matched_segment(self, segment: Floats, match: ShiftMatch) -> Floats:
        """Update the shift, knots and jumps from `match`, and return the points to add to the reference image."""
        previous_shift, self.shift, self._unmatched_count = self.shift, self.shift + match.step_nm, 0
        distance, confirmed = np.hypot(*match.step_nm), self._deferred
        self._length_factor = min(2 * self._length_factor, MAX_LENGTH_FACTOR) if distance < SMALL_STEP_NM else 1
        if distance > MIN_JUMP_NM + 2 * match.error_nm and self.knots:
            combined = np.concatenate([confirmed, segment])
            self.jumps.append(jump := self._find_jump_frame(combined, previous_shift))
            self.knots = [knot for knot in self.knots if knot[0] < jump - 1]
            self.knots += [np.r_[jump - 1, previous_shift, match.error_nm], np.r_[jump, self.shift, match.error_nm]]
            confirmed, segment = combined[combined[:, TIME] < jump], combined[combined[:, TIME] >= jump]
        if len(segment) and (not self.knots or segment[:, TIME].mean() > self.knots[-1][0]):
            self.knots.append(np.array([segment[:, TIME].mean(), *self.shift, match.error_nm]))
        self.knots = decimate_knots(self.knots, self.jumps)
        self._deferred = segment
        return _subtract_shift(confirmed, previous_shift)

    def _compute_gains(self, blinks: Floats, old_shift: Floats, new_shift: Floats) -> Floats:
        """Return how much better each of `blinks` overlaps the reference image at `new_shift` than at `old_shift`."""
        old_counts, new_counts = (
            self._reference.sum_neighbourhoods(_subtract_shift(blinks, shift)) for shift in (old_shift, new_shift)
        )
        return np.log1p(new_counts) - np.log1p(old_counts)

    def _find_jump_frame(self, blinks: Floats, previous_shift: Floats) -> int:
        """Return the frame that best separates the blinks at `previous_shift` from those at the current shift."""
        starts, indices = np.unique(2 * blinks[:, TIME] - blinks[:, LAST_FRAME], return_inverse=True)
        gains = np.bincount(indices, self._compute_gains(blinks, previous_shift, self.shift))
        later = range(int(gains.cumsum().argmin()) + 1, len(starts))
        frame = int(starts[next((k for k in later if gains[k] > 0), -1)])
        return max(frame, self.jumps[-1] + 2 if self.jumps else 1)


def _subtract_shift(blinks: Floats, shift: Floats) -> Floats:
    return blinks[:, [X, Y]] - shift
