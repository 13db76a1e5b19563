"""Fit the drift to the tracks of the fiducials that agree with each other."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from streamloc.analysis.drift import cross_correlation, online_axial
from streamloc.analysis.drift.bead_tracks import CONCLUSIVE_FRAMES
from streamloc.analysis.drift.blink_array import BEAD_BLINK_FRAMES, LAST_FRAME, TIME, VARIANCE, Z_VARIANCE, X, Y, Z
from streamloc.analysis.drift.curve import Drift
from streamloc.analysis.drift.smoothing import (
    MAX_KNOTS,
    MIN_DRIFT_NM,
    build_roughness_penalties,
    choose_knot_frames,
    estimate_error_variance,
    fit_smoothed_curve,
    solve_penalized,
)

Floats = NDArray[np.float64]

MIN_NOISE_NM = 0.05
OUTLIER_SIGMAS = 6.0
MIN_STEP_NM, MAX_STEP_FRACTION = 8.0, 0.03  # see `select_steady_tracks`
AGREEMENT_BIN_COUNT = 24
MAX_ONLINE_KNOTS = 128
ONLINE_STEP_VARIANCE_NM2 = 4.0  # per frame: a weak random-walk prior, which only interpolates between the blinks


class FiducialAxes(NamedTuple):
    columns: list[int]
    variance_column: int
    min_jump_nm: float
    tolerances_nm: tuple[float, ...]  # RMS distances within which tracks agree, tried in order until a majority does


LATERAL = FiducialAxes([X, Y], VARIANCE, cross_correlation.MIN_JUMP_NM, (1.5, 3.0, 6.0))
AXIAL = FiducialAxes([Z], Z_VARIANCE, online_axial.MIN_JUMP_NM, (5.0, 10.0, 20.0))


class _Track:
    """One fiducial's positions along `axes`, without outliers, and with the variance that their scatter shows."""

    def __init__(self, blinks: Floats, axes: FiducialAxes) -> None:
        times, positions, variances = blinks[:, TIME], blinks[:, axes.columns], blinks[:, axes.variance_column]
        fractions = ((times[1:-1] - times[:-2]) / (times[2:] - times[:-2]))[:, None]
        deviations = positions[1:-1] - (1 - fractions) * positions[:-2] - fractions * positions[2:]
        ratios = abs(deviations) / np.sqrt(1.5 * variances[1:-1, None])
        # Molecules that blink beside a bead give its errors a long tail, which the median alone would omit.
        noise_ratio = np.sqrt(np.mean(ratios[ratios <= OUTLIER_SIGMAS * 1.4826 * np.median(ratios)] ** 2))
        variances = noise_ratio**2 * variances + MIN_NOISE_NM**2
        filtered = _apply_median_filter(positions, 5)
        is_inlier = ((positions - filtered) ** 2).sum(axis=1) < OUTLIER_SIGMAS**2 * variances
        self.times, self.positions, self.variances = times[is_inlier], positions[is_inlier], variances[is_inlier]
        self.last_frames = blinks[is_inlier, LAST_FRAME]

    def find_steps(self, min_step_nm: float) -> NDArray[np.intp]:
        """Return the index of each blink after which the track moves by `min_step_nm` more than its velocity gives."""
        intervals, steps = np.diff(self.times)[:, None], np.diff(self.positions, axis=0)
        velocities = _apply_median_filter(steps / intervals, 9, "reflect")
        noise = np.sqrt(self.variances[1:] + self.variances[:-1]) * np.sqrt(intervals[:, 0] / BEAD_BLINK_FRAMES)
        distances = np.linalg.norm(steps - velocities * intervals, axis=1)
        return np.flatnonzero(distances > np.maximum(min_step_nm, OUTLIER_SIGMAS * noise))


def _apply_median_filter(values: Floats, width: int, mode: str = "edge") -> Floats:
    padded = np.pad(values, ((width // 2, width // 2), (0, 0)), mode)  # type: ignore[call-overload]
    return np.asarray(np.sort(sliding_window_view(padded, width, axis=0))[..., width // 2])


def select_steady_tracks(tracks: list[Floats]) -> list[Floats]:
    """Return `tracks` without those that often step on their own, as binding events on neighbouring sites do."""
    lateral_tracks = [_Track(blinks, LATERAL) for blinks in tracks]
    shared_steps = _find_shared_steps(lateral_tracks, MIN_STEP_NM if len(tracks) > 1 else LATERAL.min_jump_nm)
    steady_tracks = []
    for blinks, track in zip(tracks, lateral_tracks, strict=True):
        step_count = sum(
            not any(track.times[k] - BEAD_BLINK_FRAMES < frame <= track.last_frames[k + 1] for frame in shared_steps)
            for k in track.find_steps(MIN_STEP_NM)
        )
        if step_count <= MAX_STEP_FRACTION * len(blinks):
            steady_tracks.append(blinks)
    return steady_tracks if _is_conclusive(steady_tracks, len(tracks)) else []


def _is_conclusive(selected: list[Floats], track_count: int) -> bool:
    """Return whether the `selected` tracks are a majority of `track_count`, or two are too long to be a chance pick."""
    long_count = sum(len(blinks) * BEAD_BLINK_FRAMES >= CONCLUSIVE_FRAMES for blinks in selected)
    return 2 * len(selected) > track_count or long_count > 1


def fit_fiducial_drift(
    blink_arrays: list[Floats], frame_span: tuple[int, int], axes: FiducialAxes, is_online: bool
) -> tuple[Drift, list[Floats]]:
    """Return the drift along `axes`, and those of the tracks `blink_arrays` that it is fitted to.

    Those are the largest group that agrees, or the only track. If there is neither, `error_nm` is None.
    With `is_online` the curve is not smoothed, which is much faster.
    """
    unmeasured = Drift(shifts_nm=np.zeros((1, len(axes.columns))), source="fiducials")
    if not blink_arrays:
        return unmeasured, []
    tracks = [_Track(blinks, axes) for blinks in blink_arrays]
    distances2, noise2 = _compare_tracks(tracks, _fit_tracks(tracks, frame_span, axes, is_online=True))
    selected = _select_agreeing_tracks(distances2, noise2, axes.tolerances_nm)
    if not _is_conclusive(selected_arrays := [blink_arrays[k] for k in selected], len(tracks)):
        return unmeasured, []
    # A pair's excess variance is that of two tracks, and the curve is the mean of all.
    pair_count = len(selected) * (len(selected) - 1)
    excess2 = (distances2 - noise2)[np.ix_(selected, selected)].clip(0).sum() / max(pair_count, 1)
    drift = _fit_tracks([tracks[k] for k in selected], frame_span, axes, is_online, excess2 / 2 / len(selected))
    return drift, selected_arrays


def _find_shared_steps(tracks: list[_Track], min_step_nm: float) -> tuple[int, ...]:
    """Return the first frame after each step of `min_step_nm` that most of the `tracks` make together."""
    steps = np.array(
        [
            (track.last_frames[k], 2 * track.times[k + 1] - track.last_frames[k + 1])
            for track in tracks
            for k in track.find_steps(min_step_nm)
        ]
    ).reshape(-1, 2)  # the last frame before each step, and the first after it
    frames: list[int] = []
    for frame in np.unique(steps[:, 1]).astype(int).tolist():
        is_new = steps[:, 0] >= (frames[-1] if frames else -1)
        vote_count = np.count_nonzero(is_new & (steps[:, 0] < frame) & (frame <= steps[:, 1] + BEAD_BLINK_FRAMES))
        if 2 * vote_count > max(sum(track.times[0] < frame < track.times[-1] for track in tracks), len(tracks) > 1):
            frames.append(frame)
    return tuple(frames)


def _compare_tracks(tracks: list[_Track], common: Drift) -> tuple[Floats, Floats]:
    """Return each pair's mean squared distance about its mean offset, and the part of it that noise explains.

    The positions are averaged in bins of time, after subtracting `common`. Pairs that share few bins get infinity.
    """
    edges = np.linspace(common.frames[0], common.frames[-1], AGREEMENT_BIN_COUNT + 1)[1:-1]
    means = np.zeros((len(tracks), AGREEMENT_BIN_COUNT, common.shifts_nm.shape[1]))
    weights = np.zeros(means.shape[:2])
    for k, track in enumerate(tracks):
        bins = np.searchsorted(edges, track.times)
        np.add.at(weights[k], bins, 1 / track.variances)
        np.add.at(means[k], bins, (track.positions - common.at(track.times)) / track.variances[:, None])
    variances = 1 / np.where(weights > 0, weights, np.inf)
    means *= variances[..., None]
    is_shared = (weights > 0)[:, None] & (weights > 0)
    counts = is_shared.sum(axis=2).clip(1)
    differences = (means[:, None] - means) * is_shared[..., None]
    distances2 = (differences**2).sum(axis=(2, 3)) / counts - (differences.sum(axis=2) ** 2).sum(axis=2) / counts**2
    noise2 = means.shape[2] * ((variances[:, None] + variances) * is_shared).sum(axis=2) / counts
    return np.where(counts >= AGREEMENT_BIN_COUNT / 4, distances2, np.inf), noise2


def _select_agreeing_tracks(distances2: Floats, noise2: Floats, tolerances_nm: tuple[float, ...]) -> NDArray[np.intp]:
    """Return the indices of the largest group of agreeing tracks, or none if a second group is as large."""
    for tolerance_nm in tolerances_nm:
        agrees = distances2 < tolerance_nm**2 + 3 * noise2
        is_selected = agrees[agrees.sum(axis=1).argmax()]
        if 2 * is_selected.sum() > len(agrees):
            break
    runner_up_count = agrees[np.ix_(~is_selected, ~is_selected)].sum(axis=1).max(initial=0)
    return np.flatnonzero(is_selected & (is_selected.sum() > runner_up_count))


def _fit_tracks(
    tracks: list[_Track], frame_span: tuple[int, int], axes: FiducialAxes, is_online: bool, excess_variance: float = 0
) -> Drift:
    """Fit one curve to `tracks`. `excess_variance` is the error in nm², over all axes, that their noise omits."""
    jumps = _find_shared_steps(tracks, axes.min_jump_nm)
    interval_count = (frame_span[1] - frame_span[0]) // BEAD_BLINK_FRAMES
    knot_count = min(interval_count // 2, MAX_ONLINE_KNOTS) if is_online else min(interval_count, MAX_KNOTS)
    frames = choose_knot_frames(np.concatenate([track.times for track in tracks]), knot_count, frame_span, jumps)
    information, targets = _build_normal_equations(tracks, frames)
    penalties = build_roughness_penalties(frames, list(jumps))
    if is_online:
        penalty = penalties[0] / ONLINE_STEP_VARIANCE_NM2
        shifts = np.column_stack([solve_penalized(information, target, penalty) for target in targets])
        variance: float = (
            len(targets) * np.linalg.inv(information[1:, 1:] + penalty + 1e-9 * np.eye(len(penalty))).diagonal().mean()
        )
        return Drift(frames, shifts, float(np.sqrt(variance + excess_variance)), len(tracks), jumps, source="fiducials")
    curves = [fit_smoothed_curve(information, target, penalties) for target in targets]
    variance = excess_variance + sum(
        estimate_error_variance(information, target, curve.shifts, frames, jumps)
        for target, curve in zip(targets, curves, strict=True)
    )
    min_variance = max(MIN_DRIFT_NM**2, 3 * excess_variance)
    drift = Drift(frames, np.column_stack([curve.shifts for curve in curves]), float(np.sqrt(variance)), len(tracks))
    drift = drift.select_axes([bool(curve.is_significant and curve.shifts.var() > min_variance) for curve in curves])
    return replace(drift, jumps=jumps, source="fiducials")


def _build_normal_equations(tracks: list[_Track], frames: Floats) -> tuple[Floats, Floats]:
    """Return the information matrix of the knots at `frames`, and a target per axis. Each track's offset is free."""
    knot_count = len(frames)
    information, targets = np.zeros((knot_count, knot_count)), np.zeros((tracks[0].positions.shape[1], knot_count))
    for track in tracks:
        weights = 1 / track.variances
        fractions, indices = np.modf(np.interp(track.times, frames, np.arange(knot_count)).clip(0, knot_count - 1.0001))
        knots, hats = np.array([indices, indices + 1], np.intp), np.array([1 - fractions, fractions])
        np.add.at(information, (knots[:, None], knots), weights * hats[:, None] * hats)
        knot_weights = np.bincount(knots.ravel(), (weights * hats).ravel(), knot_count)
        information -= np.outer(knot_weights, knot_weights) / weights.sum()
        centred = track.positions - np.average(track.positions, axis=0, weights=weights)
        targets += [np.bincount(knots.ravel(), (weights * hats * axis).ravel(), knot_count) for axis in centred.T]
    return information, targets
