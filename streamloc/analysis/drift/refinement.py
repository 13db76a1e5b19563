"""Fit the drift of an entire run at once, starting from the online estimate."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.analysis.drift.blink_array import LAST_FRAME, TIME, VARIANCE, WEIGHT, Z_VARIANCE, X, Y, Z
from streamloc.analysis.drift.cross_correlation import MIN_JUMP_NM, NARROW_RADIUS, ReferenceImage
from streamloc.analysis.drift.curve import Drift
from streamloc.analysis.drift.overlap import MIN_SIGMAS, compare_overlap, compare_with_chance, remove_unsupported_jumps
from streamloc.analysis.drift.pair_likelihood import MIN_CONTRAST, BlinkPairs, QuadraticLikelihood
from streamloc.analysis.drift.smoothing import (
    MIN_DRIFT_NM,
    SmoothedCurve,
    build_roughness_penalties,
    choose_knot_frames,
    estimate_error_variance,
    fit_smoothed_curve,
    solve_penalized,
)

Floats = NDArray[np.float64]

BLINKS_PER_KNOT, BEAD_BLINKS_PER_KNOT = 256, 2
MIN_KNOTS = 12
MAX_ITERATIONS, CONVERGENCE_NM = 6, 0.1
MAX_RECHECKED_SPANS, MIN_RECHECK_BLINKS = 32, 200  # limits for rechecking the lost frame ranges
MIN_STRUCTURE_SIGMAS = 8.0  # of `compare_with_chance`; with less, a range that does not match is no sign of a jump
MIN_DRIFT_TO_ERROR = 2.0  # bursts and a few busy sites give spurious drift of up to this multiple of the error
MIN_REPLICATE_CORRELATION = 0.8  # between halves of the field; it confirms drift below that multiple
MIN_OVERLAP_TEST_NM = 20.0  # RMS; the cells of `compare_overlap` are too coarse to confirm smaller drift
MAX_SPURIOUS_DRIFT_NM = 64.0  # RMS drift that chance pairs can produce; smaller drift is cross-validated
MIN_COVARIANCE_RATIO, CHECKERBOARD_SQUARE_NM = 0.4, 1500.0  # see `_fit_checkerboard_halves`
MIN_EXCURSION_BLINKS = 32  # between a jump and the jump back


class FitSpace(NamedTuple):
    """The blink array `columns` in which blinks are paired, and the subset of them along which drift is fitted."""

    columns: list[int]
    fitted_axes: slice
    blurs_nm: tuple[float, ...]  # kernel widths, used in order while each increases the information
    min_contrast: float  # lower contrast is treated as no structure


LATERAL = FitSpace([X, Y], slice(0, 2), (64.0, 32.0, 16.0, 8.0, 4.0), MIN_CONTRAST)
# A thick sample is itself a broad peak in z, which bleaching can shift. So z needs finer structure and more contrast.
AXIAL = FitSpace([X, Y, Z], slice(2, 3), (32.0, 16.0, 8.0), 0.2)
Z_SCALE_RANGE = (1.0, 3.0)  # limits of the ratio of the precision in z to that in x and y


def refine_lateral_drift(blinks: Floats, initial: Drift, frame_span: tuple[int, int]) -> Drift:
    """Return the drift in x and y of the blink array `blinks`. `frame_span` is the run's first and last frame."""
    if not len(blinks):
        return Drift()
    initial = remove_unsupported_jumps(blinks, _remove_excursions(initial, blinks[:, TIME]))
    drift = _fit_confirmed_drift(blinks, initial, frame_span)
    if drift.error_nm is None:
        return drift
    # A segment that did not match the early, sparse reference image may match the complete one.
    points = _correct_positions(blinks, drift, LATERAL)
    lost = [
        lost_span
        for k, lost_span in enumerate(initial.lost)
        if k >= MAX_RECHECKED_SPANS
        or not (
            _is_span_aligned(points, blinks[:, LAST_FRAME], *lost_span)
            or _is_span_overlapping(blinks, drift, *lost_span)
        )
    ]
    if lost and lost == [initial.lost[0]] and not _is_matchable(points[blinks[:, LAST_FRAME] > lost[0][1]]):
        lost = []  # the first segments had no reference, and this table is too sparse for any segment to match
    if lost and not _can_match(blinks, drift, lost):
        return Drift()  # the segments did not match because there is too little structure
    if lost:
        retained = blinks[np.searchsorted(np.ravel(np.add(lost, (0, 1))), blinks[:, LAST_FRAME], "right") % 2 == 0]
        if 2 * len(retained) < len(blinks) and (len(lost) > 1 or lost[0] == initial.lost[0]):
            return Drift()  # tracking was lost for most of the blinks
        drift = _fit_confirmed_drift(retained, initial, frame_span)
    return replace(drift, lost=tuple(lost))


def refine_axial_drift(blinks: Floats, lateral: Drift, initial: Drift, frame_span: tuple[int, int]) -> Drift:
    """Return the drift in z, given the `lateral` drift. z is scaled during the fit to make the errors isotropic."""
    if not len(blinks):
        return Drift(shifts_nm=np.zeros((1, 1)))
    z_scale = float(np.clip(np.sqrt(np.median(blinks[:, Z_VARIANCE] / blinks[:, VARIANCE])), *Z_SCALE_RANGE))
    blinks = blinks.copy()
    blinks[:, [X, Y]] -= lateral.at(blinks[:, TIME])
    blinks[:, Z], blinks[:, VARIANCE] = blinks[:, Z] / z_scale, blinks[:, Z_VARIANCE] / z_scale**2
    # A lateral jump may come with a step in z that is below the axial jump threshold.
    jumps = {
        *initial.jumps,
        *(jump for jump in lateral.jumps if all(abs(jump - z_jump) > 1 for z_jump in initial.jumps)),
    }
    initial = _remove_excursions(
        replace(_scale_drift(initial, 1 / z_scale), jumps=tuple(sorted(jumps))), blinks[:, TIME]
    )
    return _scale_drift(_fit_drift(blinks, initial, frame_span, AXIAL), z_scale)


def _scale_drift(drift: Drift, factor: float) -> Drift:
    return replace(drift, shifts_nm=factor * drift.shifts_nm, error_nm=drift.error_nm and factor * drift.error_nm)


def _remove_excursions(initial: Drift, times: Floats) -> Drift:
    """Remove each jump that is reversed within MIN_EXCURSION_BLINKS blinks, since it is a chance match."""
    for jump_frame, return_frame in pairwise(initial.jumps):
        returned = np.linalg.norm(initial.at(return_frame) - initial.at(jump_frame - 1)) < MIN_JUMP_NM
        if (
            returned
            and jump_frame in initial.jumps
            and np.count_nonzero((jump_frame <= times) & (times < return_frame)) < MIN_EXCURSION_BLINKS
        ):
            retained = (initial.frames < jump_frame) | (initial.frames >= return_frame)
            jumps = tuple(frame for frame in initial.jumps if frame not in (jump_frame, return_frame))
            initial = replace(
                initial, frames=initial.frames[retained], shifts_nm=initial.shifts_nm[retained], jumps=jumps
            )
    return initial


def _is_matchable(points: Floats) -> bool:
    """Return whether the later half of `points` matches the earlier half."""
    (reference := ReferenceImage()).add(points[: len(points) // 2])
    return (
        len(points) >= MIN_RECHECK_BLINKS
        and reference.find_shift(points[len(points) // 2 :], NARROW_RADIUS) is not None
    )


def _is_span_aligned(points: Floats, last_frames: Floats, first: int, last: int) -> bool:
    """Return whether frames `first` to `last` align with all others, and the later frames with the earlier ones."""
    before, after = last_frames < first, last_frames > last
    for query_points, reference_points in (
        (points[~before & ~after], points[before | after]),
        sorted((points[before], points[after]), key=len),
    ):
        if len(query_points) >= MIN_RECHECK_BLINKS:
            (reference := ReferenceImage()).add(reference_points)
            if (
                not (match := reference.find_shift(query_points, NARROW_RADIUS))
                or np.hypot(*match.step_nm) > MIN_JUMP_NM
            ):
                return False
    return True


def _is_span_overlapping(blinks: Floats, drift: Drift, first: int, last: int) -> bool:
    """Return whether frames `first` to `last`, those before and those after all overlap more than by chance.

    The range may start before a jump, so each side is compared only with the far half of the range.
    """
    before, span, after = np.split(blinks, np.searchsorted(blinks[:, LAST_FRAME], (first, last + 1)))
    early_half, late_half = np.array_split(span, 2)
    return all(
        _compare_parts(earlier, later, drift) > MIN_SIGMAS
        for earlier, later in ((before, late_half), (early_half, after), (before, after))
        if 2 * min(len(earlier), len(later)) >= MIN_RECHECK_BLINKS
    )


def _can_match(blinks: Floats, drift: Drift, lost: list[tuple[int, int]]) -> bool:
    """Return whether the sample has so much structure that the `lost` ranges would have matched if they were aligned.

    A sample that appears still must show that in two parts that are each no larger than the largest range.
    """
    if drift.applied:
        return compare_with_chance(blinks, drift) > MIN_STRUCTURE_SIGMAS
    parts = np.split(blinks, np.searchsorted(blinks[:, LAST_FRAME], np.ravel(np.add(lost, (0, 1)))))
    control = max(parts, key=len)
    count = min(max(map(len, parts[1::2])), len(control) // 3)  # the gap between the parts separates any bursts
    return count > 0 and _compare_parts(control[:count], control[-count:], drift) > MIN_STRUCTURE_SIGMAS


def _compare_parts(earlier: Floats, later: Floats, drift: Drift) -> float:
    """Return by how many standard deviations the blink arrays `earlier` and `later` overlap more than by chance."""
    return compare_with_chance(np.concatenate([earlier, later]), drift, earlier[-1, LAST_FRAME] + 0.5)


def _fit_confirmed_drift(blinks: Floats, initial: Drift, frame_span: tuple[int, int]) -> Drift:
    """Return the lateral drift, if it makes `blinks` overlap better than no drift does.

    Otherwise `initial` may have followed chance matches, so the fit is repeated from zero.
    """
    for start in (initial, Drift()):
        drift = _fit_drift(blinks, start, frame_span)
        is_large = np.linalg.norm(drift.shifts_nm.std(axis=0)) > MIN_OVERLAP_TEST_NM
        if not drift.applied or compare_overlap(blinks, drift, Drift()) > (MIN_SIGMAS if is_large else -MIN_SIGMAS):
            return drift
    return Drift()


def _fit_drift(blinks: Floats, initial: Drift, frame_span: tuple[int, int], space: FitSpace = LATERAL) -> Drift:
    is_bead = blinks[:, WEIGHT] > 1
    knot_count = max(len(blinks) // BLINKS_PER_KNOT, int(is_bead.sum()) // BEAD_BLINKS_PER_KNOT, MIN_KNOTS)
    frames = choose_knot_frames(blinks[:, TIME], knot_count, frame_span, initial.jumps)
    fit = _KnotFit([blinks[~is_bead], blinks[is_bead]], frames, initial, space)
    if fit.has_inconsistent_beads():
        fit = _KnotFit([blinks[~is_bead]], frames, initial, space)
    if not fit.curves:
        return Drift(shifts_nm=0 * initial.shifts_nm[:1])
    shifts = np.column_stack([curve.shifts for curve in fit.curves])
    error = fit.estimate_error(initial.jumps)
    is_drifting = np.array([curve.is_significant and curve.shifts.std() > MIN_DRIFT_NM for curve in fit.curves])
    exceeds_error = np.linalg.norm(shifts.std(axis=0)) > MIN_DRIFT_TO_ERROR * error
    if is_drifting.any() and (not exceeds_error or shifts.std(axis=0).max() < MAX_SPURIOUS_DRIFT_NM):
        halves = _fit_checkerboard_halves(blinks, frames, initial, space)
        is_drifting &= exceeds_error or any(_is_replicated(*curves) for curves in halves)
        for axis, (first, second) in enumerate(halves):
            covariance = np.cov(first.shifts, second.shifts)[0, 1]
            is_drifting[axis] &= covariance > MIN_COVARIANCE_RATIO * shifts[:, axis].var()
    return replace(initial, frames=frames, shifts_nm=shifts, error_nm=error).select_axes(is_drifting.tolist())


def _fit_checkerboard_halves(
    blinks: Floats, frames: Floats, initial: Drift, space: FitSpace
) -> list[tuple[SmoothedCurve, SmoothedCurve]]:
    """Return each axis' separate fits to both colours of a checkerboard, or none if only one colour has structure.

    Drift moves the entire field. Chance pairs are local, even if a burst or a looped movie repeats them.
    """
    is_black = np.floor(blinks[:, [X, Y]] / CHECKERBOARD_SQUARE_NM).sum(axis=1) % 2 == 0
    first, second = (_KnotFit([blinks[mask]], frames, initial, space).curves for mask in (is_black, ~is_black))
    return list(zip(first, second, strict=False))


def _is_replicated(first: SmoothedCurve, second: SmoothedCurve) -> bool:
    """Return whether two independent fits each show significant drift, of the same shape."""
    if not (first.is_significant and second.is_significant):
        return False
    return bool(np.corrcoef(first.shifts, second.shifts)[0, 1] > MIN_REPLICATE_CORRELATION)


class _KnotFit:
    """Fit the knot shifts by Newton's method. Each of `blink_groups` (molecules, beads) is weighted separately."""

    def __init__(self, blink_groups: list[Floats], frames: Floats, initial: Drift, space: FitSpace) -> None:
        self._blink_groups, self._frames, self._space = blink_groups, frames, space
        self._penalties = build_roughness_penalties(frames, list(initial.jumps))
        self._shifts = initial.at(frames) - initial.at(frames[0])
        self.curves: list[SmoothedCurve] = []
        self.likelihoods: list[QuadraticLikelihood] = []
        best_information = 0.0
        for blur_nm in space.blurs_nm:
            pairs = [self._build_pairs(blinks, blur_nm) for blinks in blink_groups]
            likelihoods = self._compute_likelihoods(pairs)
            if (
                information := sum(np.einsum("aii->", likelihood.information) for likelihood in likelihoods)
            ) <= 1.1 * best_information:
                if best_information:
                    break
                continue
            self._optimize_shifts(pairs, likelihoods, blur_nm)
            best_information = max(
                information, sum(np.einsum("aii->", likelihood.information) for likelihood in self.likelihoods)
            )
        if self.likelihoods:
            self.curves = [fit_smoothed_curve(*problem, self._penalties) for problem in self._problems]

    def estimate_error(self, jumps: tuple[int, ...]) -> float:
        """Return the RMS error of `curves` in nm, over all fitted axes."""
        variances = [
            estimate_error_variance(*problem, curve.shifts, self._frames, jumps)
            for problem, curve in zip(self._problems, self.curves, strict=True)
        ]
        return float(np.sqrt(sum(variances)))

    def has_inconsistent_beads(self) -> bool:
        """Return whether the molecules move significantly relative to the beads, as when a bead has detached."""
        if not self.likelihoods or not all(likelihood.information.any() for likelihood in self.likelihoods):
            return False
        residual_curves = [
            fit_smoothed_curve(*axis, self._penalties) for axis in zip(*self.likelihoods[0], strict=True)
        ]
        return any(curve.is_significant and curve.shifts.var() > 9 * curve.variance for curve in residual_curves)

    def _compute_positions(self, blinks: Floats) -> Floats:
        return _correct_positions(blinks, Drift(self._frames, self._shifts), self._space)

    def _build_pairs(self, blinks: Floats, blur_nm: float) -> BlinkPairs:
        knot_count = len(self._frames)
        times = np.interp(blinks[:, TIME], self._frames, np.arange(knot_count)).clip(0, knot_count - 1.000001)
        return BlinkPairs(self._compute_positions(blinks), blinks[:, VARIANCE], times, knot_count, blur_nm)

    def _compute_likelihoods(self, pairs: list[BlinkPairs]) -> list[QuadraticLikelihood]:
        arguments = self._space.fitted_axes, self._space.min_contrast
        return [
            group_pairs.compute_likelihood(self._compute_positions(blinks), *arguments)
            for group_pairs, blinks in zip(pairs, self._blink_groups, strict=True)
        ]

    def _optimize_shifts(self, pairs: list[BlinkPairs], likelihoods: list[QuadraticLikelihood], blur_nm: float) -> None:
        penalties: list[Floats] = []
        for iteration in range(MAX_ITERATIONS):
            self.likelihoods = likelihoods = self._compute_likelihoods(pairs) if iteration else likelihoods
            information, gradient = (np.sum(parts, axis=0) for parts in zip(*likelihoods, strict=True))
            self._problems = [(a, a @ d + b) for a, b, d in zip(information, gradient, self._shifts.T, strict=True)]
            if not information.any():
                self.likelihoods = []
                return
            penalties = penalties or [
                fit_smoothed_curve(*problem, self._penalties).penalty for problem in self._problems
            ]
            solution = np.column_stack(
                [solve_penalized(*problem, penalty) for problem, penalty in zip(self._problems, penalties, strict=True)]
            )
            step = (solution - self._shifts).clip(-blur_nm / 2, blur_nm / 2) * (1 if iteration < 2 else 0.6)  # damping
            self._shifts = self._shifts + step
            if step.std(axis=0).max() < max(CONVERGENCE_NM, blur_nm / 64):
                return


def _correct_positions(blinks: Floats, drift: Drift, space: FitSpace) -> Floats:
    positions = blinks.take(space.columns, axis=1)
    positions[:, space.fitted_axes] -= drift.at(blinks[:, TIME])
    return positions
