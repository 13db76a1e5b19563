"""Estimate drift from the sample's structure and from any beads in it."""

import warnings
from dataclasses import replace
from functools import partial, reduce
from typing import get_args

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from streamloc.analysis.blinks import BlinkMerger
from streamloc.analysis.drift.bead_tracks import BeadTracker, exclude_tracks
from streamloc.analysis.drift.blink_array import BEAD_BLINK_FRAMES, LAST_FRAME, WEIGHT, X, Y, to_blink_array
from streamloc.analysis.drift.curve import Drift, DriftSource
from streamloc.analysis.drift.fiducial_fit import AXIAL, LATERAL, fit_fiducial_drift, select_steady_tracks
from streamloc.analysis.drift.online_lateral import LateralDriftEstimator
from streamloc.analysis.drift.overlap import MIN_SIGMAS, compare_overlap
from streamloc.analysis.drift.refinement import refine_axial_drift, refine_lateral_drift
from streamloc.analysis.drift.source_selection import select_drift
from streamloc.analysis.tables import iter_frame_chunks, select_position_columns
from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations, TableLike

Floats = NDArray[np.float64]

MAX_SAMPLED_BLINKS = 1 << 18  # retained for refinement, separately for molecules and for beads
TILE_NM = 1500.0
# `current` reports a shift as zero below either of (nm, multiples of its error). In x and y, overlap is tested as well.
LATERAL_THRESHOLDS, AXIAL_THRESHOLDS = (10.0, 1.0), (20.0, 3.0)
CONFIRMATION_FRACTION = 0.03  # `current` tests unconfirmed motion again once the run has grown by this fraction
FIDUCIAL_UPDATE_FRACTION = 0.01  # `current` fits the fiducials again once the run has grown by this fraction
BATCH_ROWS, BATCH_FRAMES = 1 << 15, 32  # pending tables are processed at either limit, to amortize the overhead


class DriftTracker:
    """Estimate drift incrementally, in bounded memory. Call `add` with raw tables in frame order. Not thread-safe.

    The drift is measured both from fiducials and from the image without them, and `source` selects the result.
    """

    def __init__(self, source: DriftSource = "auto") -> None:
        if source not in get_args(DriftSource):
            raise InputError(f"the drift source must be one of {', '.join(get_args(DriftSource))}, not {source!r}")
        self._source = source
        self._merger, self._estimator = BlinkMerger(longest=BEAD_BLINK_FRAMES), LateralDriftEstimator()
        self._bead_tracker = BeadTracker()
        self._pending_tables: list[Localizations] = []
        self._samples = [_BlinkSample(), _BlinkSample()]  # molecules, beads
        self._frame_span: tuple[int, int] | None = None
        self._online_fiducial_drifts: list[Drift] = []
        self._next_fiducial_frame = self._next_confirmation_count = 0.0
        self._is_motion_confirmed = False

    def add(self, table: Localizations) -> None:
        if not len(table):
            return
        if self._frame_span is None and "z_nm" in table:
            self._estimator = LateralDriftEstimator(has_z=True)
        self._frame_span = (
            self._frame_span[0] if self._frame_span else int(table["frame"].min()),
            int(table["frame"].max()),
        )
        self._pending_tables.append(select_position_columns(table))
        if (
            sum(map(len, self._pending_tables)) >= BATCH_ROWS
            or self._frame_span[1] - self._pending_tables[0]["frame"][0] >= BATCH_FRAMES
        ):
            self._process_pending_tables()

    def current(self) -> Drift:
        """Return the online estimate, for correcting a live run. It is fast, and accurate to about 10 nm."""
        if self._frame_span is None:
            return Drift()
        first, last = self._frame_span
        if last >= self._next_fiducial_frame:
            self._next_fiducial_frame = last + max(BATCH_FRAMES, FIDUCIAL_UPDATE_FRACTION * (last - first))
            self._online_fiducial_drifts = self._fit_fiducials(self._find_fiducials(), self._frame_span, is_online=True)
        images = [self._confirm_online_drift(self._estimator.build_drift(first), last - first)]
        if self._estimator.axial_estimator:
            images.append(self._estimator.axial_estimator.build_drift(first))
        drifts = map(partial(select_drift, self._source), self._online_fiducial_drifts, images, strict=False)
        drift = _merge_axes(
            list(map(_zero_if_insignificant, drifts, (LATERAL_THRESHOLDS, AXIAL_THRESHOLDS), strict=False))
        )
        return drift if drift.applied else replace(drift, lost=())

    def refined(self) -> Drift:
        """Return the best estimate from all frames so far. `add` may be called again afterwards."""
        self._process_pending_tables()
        if self._frame_span is None:
            return Drift()
        open_blinks = to_blink_array(self._merger.unfinished())
        estimator = self._estimator.build_final_state(open_blinks)
        tracks = self._find_fiducials()
        blinks = self._collect_image_blinks(tracks, np.c_[open_blinks, open_blinks[:, 0]])
        with threadpool_limits(1):  # for matrices this small, additional BLAS threads only busy-wait
            fiducial_drifts = self._fit_fiducials(tracks, self._frame_span, is_online=False)
            initial = replace(estimator.build_drift(self._frame_span[0]), lost=tuple(estimator.lost))
            image = refine_lateral_drift(blinks, initial, self._frame_span) if estimator.knots else Drift()
            drifts = [select_drift(self._source, fiducial_drifts[0], image)]
            if estimator.axial_estimator:
                lateral = drifts[0] if image.error_nm is None else image
                initial = estimator.axial_estimator.build_drift(self._frame_span[0])
                image = refine_axial_drift(blinks, lateral, initial, self._frame_span)
                drifts.append(select_drift(self._source, fiducial_drifts[1], image))
        return _merge_axes(drifts)

    def find_bead_tracks(self) -> list[Floats]:
        """Return the blink array, in raw coordinates, of each bead that is steady enough to measure drift."""
        self._process_pending_tables()
        return self._find_fiducials() if self._frame_span else []

    def _collect_image_blinks(self, tracks: list[Floats], *extra_parts: Floats) -> Floats:
        """Return the sampled blinks and `extra_parts`, sorted by last frame, without the fiducials in `tracks`."""
        blinks = np.concatenate([*(part for sample in self._samples for part in sample.parts), *extra_parts])
        return exclude_tracks(blinks[np.argsort(blinks[:, LAST_FRAME], kind="stable")], tracks)

    def _confirm_online_drift(self, drift: Drift, frame_count: int) -> Drift:
        """Return the image's lateral `drift`, with zero shifts until it has once improved the blinks' overlap."""
        if drift.error_nm is None or sum(last - first for first, last in drift.lost) > np.ptp(drift.frames) / 2:
            return Drift()
        is_due = not self._is_motion_confirmed and frame_count >= self._next_confirmation_count
        if is_due and _zero_if_insignificant(drift, LATERAL_THRESHOLDS).applied:
            self._next_confirmation_count = (1 + CONFIRMATION_FRACTION) * frame_count
            blinks = self._collect_image_blinks(self._find_fiducials())
            self._is_motion_confirmed = compare_overlap(blinks, drift, Drift()) > MIN_SIGMAS
        return drift.select_axes([self._is_motion_confirmed] * 2)

    def _find_fiducials(self) -> list[Floats]:
        return select_steady_tracks(self._bead_tracker.find_fiducials())

    def _fit_fiducials(self, tracks: list[Floats], frame_span: tuple[int, int], is_online: bool) -> list[Drift]:
        """Return the lateral drift of `tracks` and, in 3D, their axial drift."""
        drifts = []
        for axes in [LATERAL, AXIAL] if self._estimator.axial_estimator else [LATERAL]:
            drift, agreeing_tracks = fit_fiducial_drift(tracks, frame_span, axes, is_online)
            gaps = self._bead_tracker.find_gaps(agreeing_tracks) if agreeing_tracks else []
            drifts.append(replace(drift, lost=tuple(gaps)))
        return drifts

    def _process_pending_tables(self) -> None:
        if self._pending_tables:
            table, self._pending_tables = Localizations.concatenate(self._pending_tables), []
            blinks = to_blink_array(self._merger.add(table))
            self._bead_tracker.add_frames(np.sort(table["frame"]))
            # A bead or a long binding event is one position, and would otherwise outweigh the rest of the image.
            is_continuation = self._bead_tracker.add_blinks(blinks)
            self._estimator.add(blinks[~is_continuation], self._merger.complete_frame)
            is_bead = blinks[:, WEIGHT] > 1
            self._samples[0].add(blinks[~is_bead])
            self._samples[1].add(blinks[is_bead])


def _merge_axes(drifts: list[Drift]) -> Drift:
    """Return the lateral drift `drifts[0]`, with the axial drift `drifts[1]` if there is one."""
    return reduce(Drift.merge_z_drift, drifts)


def _zero_if_insignificant(drift: Drift, thresholds: tuple[float, float]) -> Drift:
    """Return `drift` with zero shifts unless it has a jump, or 3 consecutive knots beyond `thresholds`."""
    # The step to the first measured knot has the error of the first, sparsest reference, and is no sign of motion.
    moved = np.linalg.norm(drift.shifts_nm - drift.shifts_nm[:2][-1], axis=1) > max(
        thresholds[0], thresholds[1] * (drift.error_nm or 0)
    )
    is_significant = bool(drift.jumps or (moved[2:] & moved[1:-1] & moved[:-2]).any())
    return drift.select_axes([is_significant] * drift.shifts_nm.shape[1])


class _BlinkSample:
    """A bounded subsample of blinks. It drops entire tiles as well as single blinks, to preserve neighbour pairs."""

    def __init__(self) -> None:
        self.parts: list[Floats] = []  # blink arrays, with the rank as an extra last column
        self._rank_limit, self._retained_count, self._total_count = 1.0, 0, 0

    def add(self, blinks: Floats) -> None:
        blink_hash = np.arange(self._total_count, self._total_count + len(blinks)) * 0.6180339887498949
        tile_hash = (
            np.floor(blinks[:, X] / TILE_NM) * 0.7548776662466927 + np.floor(blinks[:, Y] / TILE_NM) * 0.56984029099
        )
        rank = np.maximum(blink_hash - np.floor(blink_hash), (tile_hash - np.floor(tile_hash)) ** 2)
        retained = np.flatnonzero(rank < self._rank_limit)
        self.parts.append(np.column_stack([blinks[retained], rank[retained]]))
        self._total_count, self._retained_count = self._total_count + len(blinks), self._retained_count + len(retained)
        while self._retained_count > MAX_SAMPLED_BLINKS or len(self.parts) > 256:
            self._rank_limit *= 0.8 if self._retained_count > MAX_SAMPLED_BLINKS else 1
            combined = np.concatenate(self.parts)
            self.parts = [combined[combined[:, -1] < self._rank_limit]]
            self._retained_count = len(self.parts[0])


def estimate_drift(table: TableLike, source: DriftSource = "auto") -> Drift:
    """Estimate the drift of an uncorrected `table`. The result's `str` is a summary.

    `source` is "fiducials", "image", or "auto", which prefers beads that agree with each other.
    """
    tracker = DriftTracker(source)
    for chunk in iter_frame_chunks(table):
        tracker.add(chunk)
    return tracker.refined()


def correct_drift(table: TableLike, source: DriftSource = "auto") -> Localizations:
    """Return `table` with significant drift subtracted, relative to its first frame. See `estimate_drift`.

    Warn if the drift could not be measured along some axis or in some frames.
    """
    drift = estimate_drift(table, source)
    if not drift.is_complete:
        warnings.warn(f"drift: {drift}", stacklevel=2)
    return drift.apply(table)
