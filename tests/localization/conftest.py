from typing import NamedTuple

import numpy as np
import pytest
from scipy.spatial import KDTree


class Score(NamedTuple):
    recall: float
    false_fraction: float
    rmse_nm: float


@pytest.fixture(scope="session")
def score_table():
    def compute_score(table, truth, radius_nm=200):
        """Score `table` against `truth`, matching mutual nearest neighbours within `radius_nm` in the same frame."""
        found_points, true_points = (np.c_[rows["frame"] * 1e6, rows["x_nm"], rows["y_nm"]] for rows in (table, truth))
        distances, nearest = KDTree(true_points).query(found_points)
        is_matched = (distances < radius_nm) & (
            KDTree(found_points).query(true_points)[1][nearest] == np.arange(len(found_points))
        )
        return Score(
            is_matched.sum() / len(true_points), 1 - is_matched.mean(), np.sqrt(np.mean(distances[is_matched] ** 2))
        )

    return compute_score
