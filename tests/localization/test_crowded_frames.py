import numpy as np
import pytest
from scipy.spatial import KDTree

import streamloc
from streamloc.core.spots import SpotStatus
from streamloc.execution.movie import analyze_movie
from streamloc.io.movies import open_movie
from streamloc.simulation import SCMOS, simulate

SCENE_OPTIONS = {"shape": (96, 96), "psf": "airy", "psf_sigma_nm": 120, "photon_spread": 0.4}


@pytest.mark.parametrize("method", ["mle", "least-squares"])
def test_fitting_overlaps_has_higher_recall_than_rejecting_them(score_table, method):
    movie, truth = simulate(60, density_per_um2=1.5, **SCENE_OPTIONS)
    table = streamloc.localize(movie, SCMOS, method=method)
    fit_score = score_table(table, truth)
    reject_score = score_table(streamloc.localize(movie, SCMOS, overlaps="reject"), truth)
    assert fit_score.recall > 0.88 > 0.6 > reject_score.recall
    assert fit_score.false_fraction < 0.02 and fit_score.rmse_nm < 20

    positions = np.c_[table["frame"] * 1e6, table["x_nm"], table["y_nm"]]
    assert KDTree(positions).query(positions, 2)[0][:, 1].min() > 50  # no duplicate emitters


@pytest.fixture(scope="module")
def dense_start():
    """The chunk results and the ground truth of a sparse movie whose first 16 frames are far too dense to fit."""
    movie, truth = simulate(100, density_per_um2=0.3, **SCENE_OPTIONS)
    movie[:16] = simulate(16, density_per_um2=100, **SCENE_OPTIONS)[0]
    return list(analyze_movie(open_movie(movie), SCMOS, streamloc.Settings(), workers=1)), truth


def test_dense_first_frames_are_flagged_and_do_not_bias_the_final_psf_sigma(dense_start):
    results, _ = dense_start
    counts = results[0].get_status_counts()[:16]
    assert len(counts) == 16 and (counts[:, SpotStatus.DENSE] > 0.7 * counts.sum(axis=1)).all()
    assert results[-1].psf_sigma_nm == pytest.approx(120, rel=0.1)


def test_localize_warns_of_spots_that_are_too_dense(recwarn):
    streamloc.localize(simulate(4, density_per_um2=1, **SCENE_OPTIONS)[0], SCMOS)
    assert not [warning for warning in recwarn if warning.category is UserWarning]
    with pytest.warns(UserWarning, match=r"\d of [\d,]+ spots lie in regions that are too dense to fit"):
        streamloc.localize(simulate(4, density_per_um2=100, **SCENE_OPTIONS)[0], SCMOS)


STALE_SCENE = pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="frames 16 to 31 use the scene estimated from the dense frames: recall is 44%, and 91% of rows are false",
)


@pytest.mark.parametrize(("start", "stop"), [pytest.param(16, 32, marks=STALE_SCENE), (32, 48), (48, 100)])
def test_sparse_frames_after_dense_frames_are_localized(dense_start, score_table, start, stop):
    results, truth = dense_start
    table = streamloc.Localizations.concatenate(result.localizations for result in results)
    score = score_table(*(rows[(rows["frame"] >= start) & (rows["frame"] < stop)] for rows in (table, truth)))
    assert score.recall > 0.9 and score.false_fraction < 0.02
