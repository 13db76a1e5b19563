"""Link the blinks of continuous emitters into tracks, and select the tracks that last long enough to be fiducials."""

import numpy as np
from numpy.typing import NDArray

from streamloc.analysis.drift.blink_array import BEAD_BLINK_FRAMES, LAST_FRAME, TIME, WEIGHT, X, Y
from streamloc.simd import kernel

Floats = NDArray[np.float64]

LINK_RADIUS_NM = 250.0  # emitters that are closer cannot be resolved
EXCLUSION_RADIUS_NM = 100.0
MAX_GAP_FRAMES = 3 * BEAD_BLINK_FRAMES  # a track may pause for this long, or for its own duration if that is longer
MIN_SEGMENT_FRAMES = 4 * BEAD_BLINK_FRAMES  # shorter tracks are discarded when they end
MIN_FIDUCIAL_FRAMES, MIN_FIDUCIAL_FRACTION = 10 * BEAD_BLINK_FRAMES, 0.5  # of the run's non-empty frames
CONCLUSIVE_FRAMES = 1000  # a shorter track may be a binding event, and must cover the whole run
MIN_EVENT_COUNT = 5  # this many tracks show that the sample has long binding events
MAX_STORED_BLINKS = 1 << 18
JOIN_TOLERANCE_NM, MAX_LONE_JUMP_NM = 50.0, 5000.0
COMPLETE_FRACTION = 0.8  # a track that is on for this fraction of a range of frames covers it

# A track's state has the columns X and Y, and these.
_END_FRAME, _FRAME_COUNT, _TRACK_ID = range(2, 5)


class BeadTracker:
    """Track continuous emitters in raw coordinates, in bounded memory. The result does not depend on the chunking."""

    def __init__(self) -> None:
        self._states = np.empty((0, _TRACK_ID + 1))  # of the tracks that may continue
        self._parts: list[Floats] = []  # blink arrays, with the track ID as an extra last column
        self._next_id, self._stride = 0, 1  # only blinks in every `_stride`-th interval of time are stored
        self._empty_ranges: list[tuple[int, int]] = []  # (first frame, frame count)
        self._first_frame = self._last_frame = -1

    def add_frames(self, frames: NDArray[np.int64]) -> None:
        """Record that `frames`, which are sorted, have localizations."""
        if self._first_frame < 0:
            self._first_frame = self._last_frame = int(frames[0])
        steps = np.diff(frames, prepend=self._last_frame)
        self._empty_ranges += [(frames[k] - steps[k] + 1, steps[k] - 1) for k in np.flatnonzero(steps > MAX_GAP_FRAMES)]
        self._last_frame = int(frames[-1])

    def add_blinks(self, blinks: Floats) -> NDArray[np.bool_]:
        """Add the blink array `blinks`, and return a mask of those that continue a blink without a pause."""
        is_continuation, is_long = np.zeros(len(blinks), bool), blinks[:, WEIGHT] > 1
        if not is_long.any():
            return is_continuation
        blinks = blinks[is_long]
        states = np.concatenate([self._states, np.empty((len(blinks), self._states.shape[1]))])
        track_ids, pauses = np.empty((2, len(blinks)))
        state_count = _link_blinks(blinks, states, len(self._states), self._next_id, track_ids, pauses)
        self._states, self._next_id = states[:state_count], self._next_id + int(np.isinf(pauses).sum())
        self._parts.append(self._subsample(np.c_[blinks, track_ids]))
        if len(self._parts) > 256 or sum(map(len, self._parts)) > MAX_STORED_BLINKS:
            self._compact_parts()
        is_continuation[is_long] = pauses <= 1
        return is_continuation

    def find_fiducials(self) -> list[Floats]:
        """Return a blink array for each emitter that is on for most of the run, joined across the sample's jumps."""
        segments = self._list_segments()
        frame_count = self._count_frames(self._first_frame, self._last_frame)
        min_frame_count = max(
            MIN_FIDUCIAL_FRAMES,
            MIN_FIDUCIAL_FRACTION * frame_count,
            min(COMPLETE_FRACTION * frame_count, CONCLUSIVE_FRAMES),
        )
        tracks = self._join_segments(segments)
        fiducials = [track for track in tracks if self._count_on_frames(track) >= min_frame_count]
        if len(fiducials) == 1 and len(tracks) >= MIN_EVENT_COUNT:  # it may be the longest of many binding events
            return [track for track in fiducials if self._count_on_frames(track) >= CONCLUSIVE_FRAMES]
        return fiducials

    def find_gaps(self, tracks: list[Floats]) -> list[tuple[int, int]]:
        """Return the ranges of over 5% of the non-empty frames in which none of `tracks` is on."""
        times = np.sort(np.concatenate([[self._first_frame, self._last_frame], *(track[:, TIME] for track in tracks)]))
        limit = max(0.05 * self._count_frames(times[0], times[-1]), 2 * MAX_GAP_FRAMES * self._stride)
        ranges = [(int(times[k]), int(times[k + 1])) for k in np.flatnonzero(np.diff(times) > limit)]
        return [(first, last) for first, last in ranges if self._count_frames(first, last) > limit]

    def _count_frames(self, first: float, last: float) -> float:
        """Return the number of frames from `first` to `last`, without long ranges that have no localizations."""
        return last - first + 1 - sum(count for start, count in self._empty_ranges if first <= start <= last)

    def _count_on_frames(self, track: Floats) -> int:
        return len(track) * BEAD_BLINK_FRAMES * self._stride

    def _subsample(self, blinks: Floats) -> Floats:
        return np.asarray(blinks[blinks[:, TIME] // BEAD_BLINK_FRAMES % self._stride == 0])

    def _select_long_tracks(self, blinks: Floats) -> NDArray[np.bool_]:
        _, indices, counts = np.unique(blinks[:, -1], return_inverse=True, return_counts=True)
        return np.asarray(counts[indices] * BEAD_BLINK_FRAMES * self._stride >= MIN_SEGMENT_FRAMES)

    def _compact_parts(self) -> None:
        blinks = np.concatenate(self._parts)
        blinks = blinks[self._select_long_tracks(blinks) | np.isin(blinks[:, -1], self._states[:, _TRACK_ID])]
        while len(blinks) > 0.75 * MAX_STORED_BLINKS:
            self._stride *= 2
            blinks = self._subsample(blinks)
        self._parts = [blinks]

    def _list_segments(self) -> list[Floats]:
        """Return the stored tracks that are long enough to be part of a fiducial's."""
        if not self._parts:
            return []
        blinks = np.concatenate(self._parts)
        blinks = blinks[self._select_long_tracks(blinks)]
        blinks = blinks[np.argsort(blinks[:, -1], kind="stable")]
        return np.split(blinks[:, :-1], np.flatnonzero(np.diff(blinks[:, -1])) + 1) if len(blinks) else []

    def _join_segments(self, segments: list[Floats]) -> list[Floats]:
        """Return `segments`, with those that end together joined to a displaced copy that starts right afterwards."""
        starts, ends = (np.array([segment[index, TIME] for segment in segments]) for index in (0, -1))
        tolerance = MAX_GAP_FRAMES * self._stride
        tracks = dict(enumerate(segments))  # by the index of the last segment

        def compute_past_fraction(index: int) -> float:
            return self._count_on_frames(tracks[index]) / self._count_frames(self._first_frame, ends[index])

        for index in np.argsort(ends).tolist():
            end = ends[index]
            if index not in tracks or end > self._last_frame - tolerance:
                continue
            if compute_past_fraction(index) < MIN_FIDUCIAL_FRACTION:
                continue
            ended = [k for k in np.flatnonzero(abs(ends - end) <= tolerance).tolist() if k in tracks]
            ended = [k for k in ended if compute_past_fraction(k) >= MIN_FIDUCIAL_FRACTION]
            later = [k for k in np.flatnonzero(starts > end).tolist() if k in tracks]
            started = [k for k in later if self._count_frames(end, starts[k]) <= tolerance]
            pairs = _match_points(
                np.array([segments[k][-1, [X, Y]] for k in ended]), np.array([segments[k][0, [X, Y]] for k in started])
            )
            unmoved_count = np.count_nonzero((starts < end) & (ends > end + tolerance))
            if 2 * len(pairs) <= len(ended) or len(pairs) <= 2 * unmoved_count:
                continue
            if len(pairs) == 1:  # one binding event may end when another starts
                old, new = ended[pairs[0][0]], started[pairs[0][1]]
                future_fraction = self._count_on_frames(segments[new]) / self._count_frames(end, self._last_frame)
                is_complete = min(compute_past_fraction(old), future_fraction) >= COMPLETE_FRACTION
                is_long = min(map(self._count_on_frames, (tracks[old], segments[new]))) >= MIN_FIDUCIAL_FRAMES
                distance_nm = np.hypot(*(segments[new][0] - segments[old][-1])[[X, Y]])
                if not (is_complete and is_long and distance_nm < MAX_LONE_JUMP_NM):
                    continue
            for old, new in pairs:
                tracks[started[new]] = np.concatenate([tracks.pop(ended[old]), tracks[started[new]]])
        return list(tracks.values())


def exclude_tracks(blinks: Floats, tracks: list[Floats]) -> Floats:
    """Return the rows of the blink array `blinks` that are not on any of `tracks`, at whatever time they occur."""
    is_excluded = np.zeros(len(blinks), bool)
    x_nm, y_nm = np.ascontiguousarray(blinks[:, [X, Y]].T)
    for track in tracks:
        (left, top), (right, bottom) = (bound(track[:, [X, Y]], axis=0) for bound in (np.min, np.max))
        rows = np.flatnonzero((x_nm > left - EXCLUSION_RADIUS_NM) & (x_nm < right + EXCLUSION_RADIUS_NM))
        rows = rows[(y_nm[rows] > top - EXCLUSION_RADIUS_NM) & (y_nm[rows] < bottom + EXCLUSION_RADIUS_NM)]
        later = np.searchsorted(track[:, TIME], blinks[rows, TIME])
        for neighbours in (track.take(later + offset, axis=0, mode="clip") for offset in (-1, 0)):  # around a jump
            distances_nm = np.hypot(x_nm[rows] - neighbours[:, X], y_nm[rows] - neighbours[:, Y])
            is_excluded[rows] |= distances_nm < EXCLUSION_RADIUS_NM
    return blinks[~is_excluded]


def _match_points(before: Floats, after: Floats) -> list[tuple[int, int]]:
    """Return the largest set of index pairs into `before` and `after` whose points differ by a common translation."""
    if not len(before) or not len(after):
        return []
    offsets = (after @ (1, 1j))[None] - (before @ (1, 1j))[:, None]
    matches = max((abs(offsets - offset) < JOIN_TOLERANCE_NM for offset in offsets[:4].ravel()), key=np.count_nonzero)
    rows, columns = np.nonzero(matches & (matches.sum(axis=0) == 1) & (matches.sum(axis=1, keepdims=True) == 1))
    return list(zip(rows.tolist(), columns.tolist(), strict=True))


@kernel
def _link_blinks(
    blinks: Floats, states: Floats, state_count: int, next_id: int, track_ids: Floats, pauses: Floats
) -> int:
    """Link each blink to the nearest of the first `state_count` tracks in `states`, and return their new count.

    `pauses` receives the number of frames since the track's previous blink, or infinity for a new track.
    """
    for row in range(len(blinks)):
        start = 2 * blinks[row, TIME] - blinks[row, LAST_FRAME]
        best, min_distance2, k = -1, LINK_RADIUS_NM**2, 0
        while k < state_count:
            max_gap = max(MAX_GAP_FRAMES, states[k, _FRAME_COUNT]) + BEAD_BLINK_FRAMES
            if blinks[row, LAST_FRAME] - states[k, _END_FRAME] > max_gap:
                state_count -= 1
                for field in range(states.shape[1]):
                    states[k, field] = states[state_count, field]
                continue
            distance2 = (states[k, X] - blinks[row, X]) ** 2 + (states[k, Y] - blinks[row, Y]) ** 2
            if distance2 < min_distance2 and states[k, _END_FRAME] < start:
                best, min_distance2 = k, distance2
            k += 1
        pauses[row] = start - states[best, _END_FRAME] - 1 if best >= 0 else np.inf
        if best < 0:
            best, state_count = state_count, state_count + 1
            states[best, _FRAME_COUNT], states[best, _TRACK_ID] = 0, next_id
            next_id += 1
        states[best, X], states[best, Y] = blinks[row, X], blinks[row, Y]
        states[best, _END_FRAME] = blinks[row, LAST_FRAME]
        states[best, _FRAME_COUNT] += BEAD_BLINK_FRAMES
        track_ids[row] = states[best, _TRACK_ID]
    return state_count
