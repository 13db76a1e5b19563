import math

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from streamloc import InputError, Localizations
from streamloc.analysis.scoring import compute_score, match_localizations


def make_table(*rows):
    return Localizations(dict(zip(("frame", "x_nm", "y_nm", "z_nm"), np.array(rows).T, strict=False)))


def test_score_matches_a_worked_example():
    truth = make_table((0, 0, 0), (0, 1000, 0), (1, 0, 0), (1, 5000, 0))
    found = make_table((1, 30, 40), (0, 30, -40), (0, 60, 0), (0, 5000, 0), (0, 1251, 0))
    result = compute_score(found, truth)
    assert (result.recall, result.precision, result.jaccard) == (2 / 4, 2 / 5, 2 / 7)
    assert (result.rmse_nm, result.bias_nm, result.rmse_z_nm) == (50, (30, 0), None)
    assert result.efficiency == pytest.approx(100 - math.hypot(500 / 7, 50))


def test_efficiency_weights_z_error_by_half():
    result = compute_score(make_table((0, 10, 0, 60)), make_table((0, 0, 0, 0)))
    assert (result.rmse_z_nm, result.bias_z_nm, result.efficiency) == (60, 60, 80)


def test_region_border_does_not_split_pairs():
    truth = make_table((0, 990, 5), (1, 1010, 5), (2, 2000, 5))
    result = compute_score(make_table((0, 1010, 5), (1, 990, 5), (3, 2000, 5)), truth, within=(0, 0, 1000, 1000))
    assert (result.matched, result.found, result.true) == (1, 1, 1)


def test_batched_matching_equals_exact_assignment():
    rng = np.random.default_rng(0)
    found, truth = (make_table(*np.c_[rng.integers(90, size=n), rng.uniform(0, 2000, (n, 2))]) for n in (4500, 5200))
    expected = set()
    for frame in range(90):
        rows = [np.flatnonzero(part["frame"] == frame) for part in (found, truth)]
        distance = cdist(*(np.c_[part["x_nm"], part["y_nm"]][r] for part, r in zip((found, truth), rows, strict=True)))
        pairs = zip(*linear_sum_assignment(np.minimum(distance, 250)), strict=True)
        expected |= {(rows[0][i], rows[1][j]) for i, j in pairs if distance[i, j] < 250}
    assert set(zip(*match_localizations(found, truth), strict=True)) == expected


def test_large_frame_is_matched_by_connected_component():
    x = 1000.0 * np.arange(5000)
    found_indices, truth_indices = match_localizations(
        make_table(*np.c_[0 * x, x[::-1] + 20, 0 * x]), make_table(*np.c_[0 * x, x, 0 * x])
    )
    assert len(found_indices) == 5000 and (found_indices + truth_indices == 4999).all()


def test_score_handles_empty_tables_nan_positions_and_invalid_radius():
    single_row, empty = make_table((0, 0, 0)), Localizations.empty()
    assert (compute_score(empty, single_row).recall, compute_score(single_row, empty).precision) == (0, 0)
    assert math.isnan(compute_score(empty, empty).jaccard)
    assert compute_score(make_table((0, np.nan, 0), (0, 0, 0)), single_row).precision == 0.5
    with pytest.raises(InputError, match="radius"):
        compute_score(single_row, single_row, 0)


def test_axial_tolerance_matches_by_3d_distance():
    found, truth = (
        make_table((0, 0, 0, 300), (0, 20, 0, -300), (1, 0, 0, 600)),
        make_table((0, 0, 0, -200), (0, 20, 0, 200), (1, 0, 0, 0)),
    )
    assert sorted(zip(*match_localizations(found, truth, axial_nm=550), strict=True)) == [(0, 1), (1, 0)]
    assert sorted(zip(*match_localizations(found, truth), strict=True)) == [(0, 0), (1, 1), (2, 2)]
