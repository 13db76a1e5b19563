"""Link steady point sources over time, and decide which of them are fiducials.

A source is steady if it emits throughout an interval of frames, which a long DNA-PAINT event also does. A fiducial
stays so. The localizer finds steady sources in the images, and `analysis.fiducials` finds them in a table.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from streamloc.core.neighbours import Points, find_pairs, to_points

# A track is a fiducial if it is steady for this fraction of all frames so far, or for this many frames.
MIN_STEADY_FRACTION, MIN_STEADY_FRAMES = 0.6, 1024
MISSED_FRAME_PENALTY = 3  # steady frames that a missed frame cancels, so that a site with repeated events never passes
MAX_INTERVAL_FRAMES = 512  # the limit that one observation counts for, since a longer interval has dropped frames
MAX_GAP_FRAMES = 2048
MIN_LINK_RADIUS_NM, MAX_LINK_RADIUS_NM = 150.0, 600.0  # around a track's predicted position
LINK_RADIUS_NM_PER_FRAME = 0.4  # for drift that the track's velocity does not predict
# A longer step is a jump of the stage, or one event that follows another nearby. Its interval counts as missed.
MAX_STEADY_STEP_NM = 25.0
VELOCITY_SMOOTHING_FRAMES = 64
MARK_RADIUS_NM = 200.0  # a spot this close to a fiducial is part of it, or is biased by it
PREDICTION_ERROR_FRACTION = 0.5  # of the extrapolated displacement

TRACK_DTYPE = np.dtype(
    [
        ("id", np.int64),
        ("position", np.complex128),  # nm, at `observed_frame`
        ("velocity", np.complex128),  # nm per frame
        ("observed_frame", np.float64),  # the middle of the latest interval in which it was steady
        ("start_frame", np.int64),
        ("stop_frame", np.int64),  # exclusive
        ("steady_frames", np.int64),
        ("is_confirmed", np.bool_),  # has reached MIN_STEADY_FRAMES
    ]
)
Tracks = NDArray[np.void]


@dataclass(frozen=True)
class SourceTracks:
    """The active tracks after the observation of `frames`."""

    frames: range = range(0)
    tracks: Tracks = field(default_factory=lambda: np.empty(0, TRACK_DTYPE))
    next_id: int = 0

    def link_sources(self, sources: Points, frames: range, interval_start: int | None = None) -> SourceTracks:
        """Return the tracks after `frames`, which start with the run's first frame.

        `sources` are the positions in nm that were steady from `interval_start` to the end of `frames`.
        By default, that interval begins where the previous one ended.
        """
        start = max(self.frames.stop, frames.start) if interval_start is None else interval_start
        if start >= frames.stop:
            return self
        if not len(sources) and not len(self.tracks):
            return SourceTracks(frames, self.tracks, self.next_id)
        start = max(start, frames.stop - MAX_INTERVAL_FRAMES)
        tracks, middle_frame = _drop_expired_tracks(self.tracks, start), (start + frames.stop) / 2
        elapsed = middle_frame - tracks["observed_frame"]
        predicted = tracks["position"] + tracks["velocity"] * elapsed
        tolerances = LINK_RADIUS_NM_PER_FRAME * elapsed
        radii = np.minimum(MIN_LINK_RADIUS_NM + tolerances, MAX_LINK_RADIUS_NM)
        linked, matches = _match_nearest(predicted, radii, sources)
        residuals = sources[matches] - predicted[linked]
        tracks["velocity"][linked] += residuals / (elapsed[linked] + VELOCITY_SMOOTHING_FRAMES)
        tracks["position"][linked] = sources[matches]

        new_tracks = np.zeros(len(sources) - len(matches), TRACK_DTYPE)
        new_tracks["id"] = self.next_id + np.arange(len(new_tracks))
        new_tracks["position"], new_tracks["start_frame"] = np.delete(sources, matches), start
        observed = np.concatenate([linked, len(tracks) + np.arange(len(new_tracks))])
        tracks = np.concatenate([tracks, new_tracks])
        tracks["observed_frame"][observed], tracks["stop_frame"][observed] = middle_frame, frames.stop
        jumped = np.flatnonzero(abs(residuals) > MAX_STEADY_STEP_NM + tolerances[linked])
        tracks["steady_frames"][np.delete(observed, jumped)] += frames.stop - start
        tracks["is_confirmed"] |= count_net_steady_frames(tracks) >= MIN_STEADY_FRAMES
        return SourceTracks(frames, tracks, self.next_id + len(new_tracks))

    def find_fiducial_spots(
        self, frames: NDArray[np.int64], x_nm: NDArray[np.floating], y_nm: NDArray[np.floating]
    ) -> NDArray[np.bool_]:
        """Return a mask of the spots that lie on a fiducial's extrapolated path."""
        mask = np.zeros(len(frames), bool)
        if not len(frames) or not len(fiducials := self.tracks[is_fiducial(self.tracks, len(self.frames))]):
            return mask
        points = to_points(x_nm, y_nm)
        max_elapsed = abs(np.subtract.outer([frames.min(), frames.max()], fiducials["observed_frame"])).max(axis=0)
        max_displacement = (abs(fiducials["velocity"]) * max_elapsed).max()
        search_radius = MARK_RADIUS_NM + (1 + PREDICTION_ERROR_FRACTION) * max_displacement + 1
        spots, indices = find_pairs(points, fiducials["position"], search_radius)
        displacements = fiducials["velocity"][indices] * (frames[spots] - fiducials["observed_frame"][indices])
        distances = abs(points[spots] - fiducials["position"][indices] - displacements)
        mask[spots[distances <= MARK_RADIUS_NM + PREDICTION_ERROR_FRACTION * abs(displacements)]] = True
        return mask


def is_fiducial(tracks: Tracks, frame_count: int) -> NDArray[np.bool_]:
    """Return a mask of the `tracks` that are fiducials, in a run of `frame_count` frames."""
    return np.asarray(tracks["is_confirmed"] | (tracks["steady_frames"] >= MIN_STEADY_FRACTION * frame_count))


def count_net_steady_frames(tracks: Tracks) -> NDArray[np.int64]:
    """Return each track's steady frames, less the penalty for the frames in which it was missed."""
    missed_frames = tracks["stop_frame"] - tracks["start_frame"] - tracks["steady_frames"]
    return np.asarray(tracks["steady_frames"] - MISSED_FRAME_PENALTY * missed_frames)


def _drop_expired_tracks(tracks: Tracks, frame: int) -> Tracks:
    """Return a copy of `tracks` without the long-absent ones, and the unconfirmed ones that are mostly absent."""
    is_mostly_present = tracks["is_confirmed"] | (frame - tracks["start_frame"] <= 3 * tracks["steady_frames"])
    return tracks.compress(is_mostly_present & (frame - tracks["stop_frame"] <= MAX_GAP_FRAMES))


def _match_nearest(
    predicted: Points, radii: NDArray[np.float64], sources: Points
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return one-to-one indices into `predicted` and `sources`. Where two tracks compete, the older one is linked."""
    tracks, matches = find_pairs(predicted, sources, MAX_LINK_RADIUS_NM)
    distances = abs(predicted[tracks] - sources[matches])
    pairs = np.flatnonzero(distances <= radii[tracks])
    pairs = pairs[np.argsort(distances[pairs], kind="stable")]
    for indices in tracks, matches:
        pairs = pairs[np.unique(indices[pairs], return_index=True)[1]]
    return tracks[pairs], matches[pairs]
