"""The stated precision of crowded rows matches their real error."""

import numpy as np
import pytest
from scipy.spatial import KDTree

import streamloc
from streamloc.simulation import SCMOS, simulate


@pytest.mark.parametrize("psf", ["gaussian", "airy"])
@pytest.mark.parametrize("density_per_um2", [0.3, 1.0, 2.0])
def test_precision_matches_scatter_and_predicts_large_errors(psf, density_per_um2):
    frames, truth = simulate(100, shape=(64, 64), psf=psf, density_per_um2=density_per_um2, photon_spread=0.4)
    table = streamloc.localize(frames, SCMOS)
    found_points, true_points = (np.c_[rows["x_nm"], rows["y_nm"], rows["frame"] * 1e6] for rows in (table, truth))
    errors = (found_points - true_points[KDTree(true_points).query(found_points)[1]])[:, :2]
    scores = abs(errors) / table["precision_nm"][:, None]
    assert 1.4826 * np.median(scores) == pytest.approx(1, abs=0.15)
    assert np.mean(scores > 4) < 0.02
