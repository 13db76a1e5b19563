"""Estimate precision from molecules localized in two consecutive frames: NeNA (Endesfelder et al. 2014)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy  # its submodules load on first use, and `localize` needs none
from numpy.typing import NDArray

from streamloc.analysis.fiducials import remove_fiducials
from streamloc.analysis.tables import (
    compute_variance,
    is_merged,
    select_position_columns,
    sort_by_frame,
    split_by_frame,
)
from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations, TableLike

MAX_NORMALIZED_DISTANCE, BIN_COUNT = 12.0, 240  # distances are in units of their stated standard deviation
MAX_PAIR_DISTANCE_NM = 400.0
ISOLATION_RADIUS_NM = 800.0  # an isolated pair has no other localization within this distance
MAX_PRECISION_NM = 100.0  # reported precisions are clipped to this in the RMS
MAX_Z_PRECISION_NM = 300.0
SAME_MOLECULE_SIGMAS = 3.0  # pairs within this lateral distance are one molecule, and give the precision in z
MEDIAN_SIGMAS = 0.6745  # median absolute value of a standard normal variable
MAX_PAIR_COUNT, PAIR_COUNT_STRIDE = 1 << 21, 32  # per table; the count is estimated from one row in each stride
MIN_PAIR_COUNT, MIN_ISOLATED_PAIR_COUNT = 50, 300
# The standard errors of the ratio and of the z ratio are these fractions divided by the square root of the pair count.
RATIO_ERROR, Z_RATIO_ERROR = 0.7, 1.4
MODEL_ERROR = 0.03  # relative, for the shape of the unrelated pairs' distribution
# An unresolved neighbour shifts both rows of a pair, which their distance does not show. The upper end of the range
# allows this relative error, times the square root of the fraction of pairs that are not isolated.
CROWDING_ERROR = 0.2
BIN_CENTRES = (np.arange(BIN_COUNT) + 0.5) * MAX_NORMALIZED_DISTANCE / BIN_COUNT
ROWS_PER_STRIDE = 1 << 17  # the stride between sampled frame pairs grows by 1 after each this many rows


@dataclass(frozen=True)
class Nena:
    precision_nm: float  # RMS error of x, and of y, over all localizations
    ratio: float  # true error / reported precision
    pairs: int  # estimated number of same-molecule pairs
    distance: NDArray[np.float64]  # bin centres of the fitted histogram, in reported standard deviations
    counts: NDArray[np.float64]
    fit: NDArray[np.float64]
    precision_range_nm: tuple[float, float]  # 95% interval
    z_precision_nm: float | None = None  # this and the next two are None for a 2D table
    z_ratio: float | None = None
    z_precision_range_nm: tuple[float, float] | None = None


class _RayleighFit(NamedTuple):
    ratio: float
    pair_count: float
    counts: NDArray[np.float64]  # of the fitted model, in each bin


def _to_search_points(rows: Localizations, frame_lag: int) -> NDArray[np.float64]:
    """Return points that can be within `ISOLATION_RADIUS_NM` only if their frames plus `frame_lag` are equal."""
    return np.column_stack([2 * ISOLATION_RADIUS_NM * (rows["frame"] + frame_lag), rows["x_nm"], rows["y_nm"]])


class NenaTracker:
    """Incremental NeNA. Call `add` with unmerged tables in frame order, drift-corrected or not.

    A single Rayleigh fit to distances in nm would be dominated by the bright molecules. So each distance is divided by
    its reported error, and the fitted parameter is the ratio of the true error to the reported one.
    """

    def __init__(self) -> None:
        self._counts, self._last_frame_rows = np.zeros(BIN_COUNT), select_position_columns(Localizations.empty())
        self._row_count = 0
        self._variance_sum = self._z_variance_sum = self._squared_variance_sum = 0.0
        self._z_counts, self._isolated_counts = np.zeros((2, BIN_COUNT))

    def add(self, table: Localizations) -> None:
        if is_merged(table):  # blinks in consecutive frames are different molecules
            return
        table = sort_by_frame(select_position_columns(table, "fiducial", "detections").select_molecules())
        if not len(table):
            return
        self._row_count += len(table)
        variances = compute_variance(table).clip(max=MAX_PRECISION_NM**2)
        self._variance_sum += variances.sum()
        self._squared_variance_sum += np.square(variances).sum()
        combined = Localizations.concatenate([self._last_frame_rows, table])
        stride = 1 + self._row_count // ROWS_PER_STRIDE
        earlier = combined[
            np.flatnonzero((combined["frame"] % stride == 0) & (combined["frame"] < combined["frame"][-1]))
        ]
        later = table[np.flatnonzero((table["frame"] - 1) % stride == 0)]
        self._last_frame_rows = table[np.flatnonzero(table["frame"] == table["frame"][-1])]
        later_tree = scipy.spatial.KDTree(_to_search_points(later, 0), balanced_tree=False)
        # Rows that coincide in a frame give a quadratic number of pairs, so estimate it first.
        sample_counts = later_tree.query_ball_point(
            _to_search_points(earlier[::PAIR_COUNT_STRIDE], 1), ISOLATION_RADIUS_NM, return_length=True
        )
        earlier = earlier[:: 1 + int(sample_counts.sum()) * PAIR_COUNT_STRIDE // MAX_PAIR_COUNT]
        earlier_tree = scipy.spatial.KDTree(_to_search_points(earlier, 1), balanced_tree=False)
        pairs = earlier_tree.sparse_distance_matrix(later_tree, ISOLATION_RADIUS_NM, output_type="ndarray")
        is_isolated = (np.bincount(pairs["i"])[pairs["i"]] == 1) & (np.bincount(pairs["j"])[pairs["j"]] == 1)
        is_close = pairs["v"] <= MAX_PAIR_DISTANCE_NM
        pairs, is_isolated = pairs[is_close], is_isolated[is_close]
        distances = pairs["v"] / np.sqrt(compute_variance(earlier)[pairs["i"]] + compute_variance(later)[pairs["j"]])
        self._counts += np.histogram(distances, BIN_COUNT, (0, MAX_NORMALIZED_DISTANCE))[0]
        self._isolated_counts += np.histogram(distances[is_isolated], BIN_COUNT, (0, MAX_NORMALIZED_DISTANCE))[0]
        if "z_nm" in table:
            self._z_variance_sum += compute_variance(table, "z_precision_nm").clip(max=MAX_Z_PRECISION_NM**2).sum()
            is_same = distances < SAME_MOLECULE_SIGMAS
            first, second = earlier[pairs["i"][is_same]], later[pairs["j"][is_same]]
            errors = np.sqrt(compute_variance(first, "z_precision_nm") + compute_variance(second, "z_precision_nm"))
            self._z_counts += np.histogram(
                abs(first["z_nm"] - second["z_nm"]) / errors, BIN_COUNT, (0, MAX_NORMALIZED_DISTANCE)
            )[0]

    @property
    def reported_precision_nm(self) -> float:
        """The RMS of the rows' own precisions, or 0 without rows."""
        return float(np.sqrt(self._variance_sum / max(self._row_count, 1)))

    def result(self) -> Nena | None:
        """Return the estimate, or None until enough molecules have been localized in two consecutive frames."""
        if not (fit := _fit_rayleigh(self._counts, MIN_PAIR_COUNT)):
            return None
        # The reported precision of a crowded row includes an error that persists between frames, and so lowers the
        # fitted ratio. Isolated pairs have no such error.
        isolated_fit = _fit_rayleigh(self._isolated_counts, MIN_ISOLATED_PAIR_COUNT)
        ratio, pair_count, _ = max(fit, isolated_fit or fit, key=lambda candidate: candidate.ratio)
        crowded_fraction = 1 - self._isolated_counts.sum() / self._counts.sum()
        precision_nm = ratio * self.reported_precision_nm
        z_precision_nm = z_ratio = z_range_nm = None
        if (z_pair_count := self._z_counts.sum()) >= MIN_PAIR_COUNT:
            z_ratio = self._estimate_z_ratio()
            z_precision_nm = z_ratio * float(np.sqrt(self._z_variance_sum / self._row_count))
            z_range_nm = self._compute_range(z_precision_nm, Z_RATIO_ERROR**2 / z_pair_count, crowded_fraction)
        return Nena(
            precision_nm,
            ratio,
            round(fit.pair_count),
            BIN_CENTRES,
            self._counts.copy(),
            fit.counts,
            self._compute_range(precision_nm, RATIO_ERROR**2 / pair_count, crowded_fraction),
            z_precision_nm,
            z_ratio,
            z_range_nm,
        )

    def _estimate_z_ratio(self) -> float:
        """Return the z ratio from the median z difference, which is robust to unrelated pairs."""
        cumulative, edges = np.r_[0, self._z_counts.cumsum()], np.linspace(0, MAX_NORMALIZED_DISTANCE, BIN_COUNT + 1)
        return float(np.interp(cumulative[-1] / 2, cumulative, edges)) / MEDIAN_SIGMAS

    def _compute_range(
        self, precision_nm: float, ratio_variance: float, crowded_fraction: float
    ) -> tuple[float, float]:
        """Return the 95% interval of `precision_nm`. `ratio_variance` is relative to the squared ratio."""
        # A few dim rows dominate an RMS, so it varies more than the ratio does.
        rms_variance = self._squared_variance_sum / self._variance_sum**2 / 4
        error = float(np.hypot(2 * np.sqrt(ratio_variance + rms_variance), MODEL_ERROR))
        return precision_nm / (1 + error), precision_nm * (1 + error + CROWDING_ERROR * float(crowded_fraction) ** 0.5)


def _fit_rayleigh(counts: NDArray[np.float64], min_pair_count: int) -> _RayleighFit | None:
    """Fit the histogram `counts` of normalized distances. Return None if it has too few same-molecule pairs."""
    if counts.sum() < min_pair_count:
        return None
    u = BIN_CENTRES
    # Unrelated pairs have two components: linear in distance on a surface, and constant along a filament.
    ratio, fractions, unrelated = 1.0, np.array([0.8, 0.1, 0.1]), (u / u.sum(), np.full(BIN_COUNT, 1 / BIN_COUNT))
    for _ in range(200):  # expectation-maximization
        rayleigh = u * np.exp(-0.5 * (u / ratio) ** 2) + 1e-300
        components = fractions[:, None] * np.array([rayleigh / rayleigh.sum(), *unrelated])
        assigned_counts = counts * components / components.sum(axis=0)
        fractions = assigned_counts.sum(axis=1) / counts.sum() + 1e-12
        ratio = float(np.sqrt(assigned_counts[0] @ u**2 / (2 * assigned_counts[0].sum() + 1e-12))) or 1.0
    pair_count, unrelated_count = assigned_counts[0].sum(), assigned_counts[1:, u < 2 * ratio].sum()
    if pair_count < max(min_pair_count, 2 * unrelated_count) or ratio > MAX_NORMALIZED_DISTANCE / 3:
        return None
    return _RayleighFit(ratio, pair_count, components.sum(axis=0) * counts.sum())


def nena(table: TableLike) -> Nena:
    """Estimate the true precision of the molecules in an unmerged `table`. Raise `InputError` for too few pairs."""
    tracker = NenaTracker()
    molecules = remove_fiducials(select_position_columns(table, "fiducial", "detections"))
    for chunk in split_by_frame(sort_by_frame(molecules), 1 << 16):
        tracker.add(chunk)
    if (result := tracker.result()) is None:
        raise InputError(
            f"NeNA needs {MIN_PAIR_COUNT} molecules localized in two consecutive frames, not counting fiducials: "
            "pass a longer, unmerged table"
        )
    return result
