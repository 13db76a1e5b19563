"""Score a table against the ground truth as in the SMLM challenge (Sage et al., Nat. Methods 16, 387, 2019)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, min_weight_full_bipartite_matching
from scipy.spatial import KDTree

from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations

RADIUS_NM = 250.0
AXIAL_WEIGHT = 0.5  # efficiency counts an error in z half as much as a lateral one
BATCH_ROWS = 2000  # assignment time is superlinear, so frames and then connected components are batched

RowIndices = NDArray[np.intp]
Box = tuple[float, float, float, float]  # left, top, right and bottom, in nm


@dataclass(frozen=True)
class Score:
    """Match counts and errors. Fractions are 0 to 1. Undefined values, such as the RMSE of no pairs, are NaN."""

    matched: int
    found: int
    true: int
    rmse_nm: float  # lateral distance
    bias_nm: tuple[float, float]  # mean of found − true, in x and in y
    rmse_z_nm: float | None = None  # None unless both tables have z
    bias_z_nm: float | None = None

    @property
    def recall(self) -> float:
        return _divide_or_nan(self.matched, self.true)

    @property
    def precision(self) -> float:
        return _divide_or_nan(self.matched, self.found)

    @property
    def jaccard(self) -> float:
        return _divide_or_nan(self.matched, self.found + self.true - self.matched)

    @property
    def efficiency(self) -> float:
        """100 − √((100 − Jaccard %)² + RMSE nm²); in 3D, the mean of that and the same for z."""
        errors = [self.rmse_nm] if self.rmse_z_nm is None else [self.rmse_nm, AXIAL_WEIGHT * self.rmse_z_nm]
        return sum(100 - math.hypot(100 - 100 * self.jaccard, error) for error in errors) / len(errors)


def _divide_or_nan(numerator: float, denominator: int) -> float:
    return numerator / denominator if denominator else math.nan


def compute_score(
    found: Localizations,
    truth: Localizations,
    radius_nm: float = RADIUS_NM,
    *,
    axial_nm: float | None = None,
    within: Box | None = None,
    min_photons: float = 0,
) -> Score:
    """Match `found` to `truth` and return the score. See `match_localizations` for `radius_nm` and `axial_nm`.

    Only rows inside the box `within` count. A pair has its true emitter's position, so the border splits no pair.
    True emitters with fewer than `min_photons` are excluded, together with their matches.
    """
    found_indices, truth_indices = match_localizations(found, truth, radius_nm, axial_nm)
    included = _is_inside_box(truth, within)
    if min_photons:
        included &= truth["photons"] >= min_photons
    false_positive_count = int(np.delete(_is_inside_box(found, within), found_indices).sum())
    found_indices, truth_indices = found_indices[included[truth_indices]], truth_indices[included[truth_indices]]
    axes = [name for name in ("x_nm", "y_nm", "z_nm") if name in found and name in truth]
    errors = [found[name][found_indices].astype(float) - truth[name][truth_indices] for name in axes]
    bias = [_divide_or_nan(float(error.sum()), len(error)) for error in errors]
    mse = [_divide_or_nan(float(np.square(error).sum()), len(error)) for error in errors]
    axial = (math.sqrt(mse[2]), bias[2]) if len(axes) == 3 else (None, None)
    return Score(
        len(found_indices),
        len(found_indices) + false_positive_count,
        int(included.sum()),
        math.sqrt(mse[0] + mse[1]),
        (bias[0], bias[1]),
        *axial,
    )


def _is_inside_box(table: Localizations, box: Box | None) -> NDArray[np.bool_]:
    if box is None:
        return np.ones(len(table), bool)
    x, y = table["x_nm"], table["y_nm"]
    return (box[0] <= x) & (x < box[2]) & (box[1] <= y) & (y < box[3])


def match_localizations(
    found: Localizations, truth: Localizations, radius_nm: float = RADIUS_NM, axial_nm: float | None = None
) -> tuple[RowIndices, RowIndices]:
    """Return the row indices of the pairs in `found` and in `truth`.

    Pairs are one to one, in the same frame, and laterally within `radius_nm`. They minimize the summed distance,
    where an unmatched true emitter costs the maximum distance. With `axial_nm`, a pair must also be within that
    distance in z, and the 3D distance is minimized.
    """
    if not 0 < radius_nm < math.inf:
        raise InputError(f"the matching radius must be a positive number of nm, not {radius_nm}")
    (found_rows, found_points), (truth_rows, truth_points) = (
        _build_search_points(table, radius_nm) for table in (found, truth)
    )
    boundaries = np.unique(np.concatenate([found_points[::BATCH_ROWS, 0], truth_points[::BATCH_ROWS, 0], [np.inf]]))
    found_bounds, truth_bounds = (np.searchsorted(points[:, 0], boundaries) for points in (found_points, truth_points))
    pairs = [np.empty((2, 0), np.intp)]
    for found_start, found_stop, truth_start, truth_stop in zip(
        found_bounds, found_bounds[1:], truth_bounds, truth_bounds[1:], strict=False
    ):
        candidates = KDTree(found_points[found_start:found_stop]).sparse_distance_matrix(
            KDTree(truth_points[truth_start:truth_stop]), 1, output_type="ndarray"
        )
        if axial_nm is not None:
            dz_nm = (
                found["z_nm"][found_rows[found_start + candidates["i"]]]
                - truth["z_nm"][truth_rows[truth_start + candidates["j"]]]
            )
            candidates["v"] = np.hypot(candidates["v"] * radius_nm, dz_nm) / math.hypot(radius_nm, axial_nm)
            candidates = candidates[abs(dz_nm) <= axial_nm]
        for i, j in map(
            _solve_assignment, _iter_component_batches(candidates, found_stop - found_start, truth_stop - truth_start)
        ):
            pairs.append(np.array([found_rows[found_start + i], truth_rows[truth_start + j]]))
    indices = np.concatenate(pairs, axis=1)
    return indices[0], indices[1]


def _build_search_points(table: Localizations, radius_nm: float) -> tuple[RowIndices, NDArray[np.float64]]:
    """Return the indices of the rows with a finite position, sorted by frame, and their (frame, x, y) points.

    The points are in units of `radius_nm`. Frames are 2 units apart, so that rows of different frames never match.
    """
    points = np.column_stack([table["frame"], table["x_nm"], table["y_nm"]]) * [2, 1 / radius_nm, 1 / radius_nm]
    rows = np.argsort(table["frame"], kind="stable")
    rows = rows[np.isfinite(points).all(axis=1)[rows]]
    return rows, points[rows]


def _iter_component_batches(
    candidates: NDArray[np.void], found_count: int, truth_count: int
) -> Iterator[NDArray[np.void]]:
    """Split `candidates` into batches of complete connected components, so that no two batches share a row.

    A candidate has a found index `i`, a truth index `j` and a normalized distance `v` of at most 1.
    """
    graph = csr_array(
        (np.ones(len(candidates)), (candidates["i"], found_count + candidates["j"])),
        shape=(found_count + truth_count,) * 2,
    )
    batch = connected_components(graph, directed=False)[1][candidates["i"]] // BATCH_ROWS
    order = np.argsort(batch, kind="stable")
    yield from np.split(candidates[order], np.flatnonzero(np.diff(batch[order])) + 1)


def _solve_assignment(candidates: NDArray[np.void]) -> tuple[RowIndices, RowIndices]:
    (found_indices, columns), (truth_indices, rows) = (
        np.unique(candidates[field], return_inverse=True) for field in "ij"
    )
    # Each true emitter gets a dummy match at the radius. Costs are offset by 1, since a zero would mean no edge.
    dummies = np.arange(len(truth_indices))
    costs = np.concatenate([candidates["v"], np.ones(len(dummies))]) + 1
    edges = np.concatenate([rows, dummies]), np.concatenate([columns, len(found_indices) + dummies])
    j, i = min_weight_full_bipartite_matching(
        csr_array((costs, edges), shape=(len(dummies), len(found_indices) + len(dummies)))
    )
    return found_indices[i[i < len(found_indices)]], truth_indices[j[i < len(found_indices)]]
