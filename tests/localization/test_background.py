"""A real cell's background gives no rows, from the first frame on, and does not bias the molecules on it."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree
from scipy.special import j1

import streamloc
from streamloc.simulation import EMCCD, SCMOS, Scene, draw, expected, simulate

CELL = Scene(shape=(96, 96), density_per_um2=0.15, autofluorescence=80)


def add_camera_noise(photons, seed=0):
    rng = np.random.default_rng(seed)
    electrons = rng.normal(rng.poisson(photons), SCMOS.read_noise_e)
    return np.rint(SCMOS.offset + electrons / SCMOS.electrons_per_adu).clip(0, 65535).astype(np.uint16)


def render_molecules(frame_count, size=64):
    """Return the expected photons of three molecules per frame on no background, and their ground truth."""
    x_nm, y_nm = np.random.default_rng(1).uniform(500, 100 * size - 500, (2, frame_count, 3))
    scene, frame = Scene(shape=(size, size), background=0, photons=2000), np.arange(frame_count)[:, None]
    return expected(scene, x_nm, y_nm, frame=frame), draw(scene, x_nm, y_nm, frame=frame)[1]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"flicker": 0.15},
        {"background_half_life": 300},
        {"drift_nm": (0.4, -0.3, 0)},
        {"wander_nm": (2, 2, 0)},
        {"field_stop": 0.8},
        {"camera": EMCCD, "autofluorescence": 30},
        {"hot_pixels": 20, "psf_sigma_nm": 95},
    ],
    ids=lambda changes: "-".join(changes) or "still",
)
def test_autofluorescence_gives_no_rows_and_keeps_the_psf_width(score_table, changes):
    scene = CELL.replace_fields(**changes)
    movie, truth = simulate(300, scene)
    table = streamloc.localize(movie, scene.camera)
    score, first_score = score_table(table, truth), score_table(table[table["frame"] < 32], truth)
    assert score.recall > 0.9 and score.false_fraction < 0.01 and first_score.false_fraction < 0.02
    assert np.median(table["sigma_nm"]) == pytest.approx(scene.psf_sigma_nm, rel=0.03)


@pytest.mark.parametrize("method", ["least-squares", "radial", "centroid"])
def test_other_estimators_use_the_background_map(score_table, method):
    movie, truth = simulate(100, CELL, flicker=0.05)
    score = score_table(streamloc.localize(movie, SCMOS, method=method, overlaps="reject"), truth)
    assert score.recall > 0.7 and score.false_fraction < 0.01


@pytest.mark.parametrize(
    "frame_count",
    [
        pytest.param(
            3,
            marks=pytest.mark.xfail(
                raises=AssertionError, reason="a movie of under 6 frames has a flat background, so edges give rows"
            ),
        ),
        8,
        15,
    ],
)
def test_short_movie_of_a_cell_has_few_false_rows(score_table, frame_count):
    movie, truth = simulate(frame_count, CELL)
    assert score_table(streamloc.localize(movie, SCMOS), truth).false_fraction < 0.03


def test_structure_that_appears_during_a_run_is_learned_within_two_epochs(score_table):
    movie, truth = simulate(512, CELL)
    movie[:200] = simulate(200, CELL, autofluorescence=0)[0]
    table = streamloc.localize(movie, SCMOS)
    assert score_table(table[table["frame"] >= 384], truth).false_fraction < 0.01


def test_molecules_behind_a_field_stop_give_no_line_of_rows_along_it(score_table):
    photons, truth = render_molecules(300)
    transmission = gaussian_filter((np.arange(64) < 44).astype(float), 1.2)[:, None]
    table = streamloc.localize(add_camera_noise((photons + 120) * transmission), SCMOS)
    assert score_table(table, truth, radius_nm=150).false_fraction < 0.01
    assert score_table(table, truth[truth["y_nm"] < 4100]).recall > 0.97


def test_time_stamp_pixels_give_no_rows(score_table):
    photons, truth = render_molecules(300)
    movie = add_camera_noise(photons + 20)
    movie[:, 0, :14] = 0
    movie[:, 0, [3, 12, 13]] = np.random.default_rng(2).integers(154, size=(300, 3))
    score = score_table(streamloc.localize(movie, SCMOS), truth)
    assert score.recall > 0.98 and score.false_fraction < 0.004


def test_saturated_bead_gives_one_row_per_frame_and_none_on_its_rings(score_table):
    photons, truth = render_molecules(200)
    phase = 1.4 * np.hypot(*(np.indices((64, 64)) + 0.5 - np.reshape([30.3, 35.8], (2, 1, 1))))
    airy = (j1(phase) / phase) ** 2
    table = streamloc.localize(add_camera_noise(photons + 20 + 1.5e6 * airy / airy.sum()), SCMOS)
    is_bead = np.hypot(table["x_nm"] - 3580, table["y_nm"] - 3030) < 50
    assert np.mean(np.bincount(table["frame"][is_bead], minlength=200) == 1) > 0.97
    assert score_table(table[~is_bead], truth).false_fraction < 0.02


def test_spots_beside_a_busy_structure_are_not_pushed_away_from_it():
    """Two parallel lines are lit by long binding events. A spot's distance from their middle shows a bias."""
    rng, frame_count, event_count = np.random.default_rng(3), 1024, 300
    starts, y_nm = rng.integers(-20, frame_count, event_count), rng.uniform(1000, 2200, event_count)
    x_nm = 1600 + rng.choice([-300, 300], event_count)
    frames = np.arange(frame_count)[:, None]
    frame, event = np.nonzero((starts <= frames) & (frames < starts + rng.integers(8, 30, event_count)))
    scene = Scene(shape=(32, 32), background=80, photons=4000)
    table = streamloc.localize(draw(scene, x_nm[event], y_nm[event], frame=frame)[0], SCMOS)
    offsets = abs(table["x_nm"] - 1600) - 300
    assert len(table) > 0.7 * len(frame) and abs(np.median(offsets)) < 1.5


def test_smooth_background_that_fades_does_not_bias_positions():
    """A stale map of this ramp would leave a gradient in every box, and shift every spot along it."""
    photons, truth = render_molecules(1024)
    ramp = np.linspace(0, 400, 64) * np.where(np.arange(1024) < 300, 1, 0.1)[:, None, None]
    table = streamloc.localize(add_camera_noise(0.4 * photons + 10 + ramp), SCMOS)
    table = table[table["frame"] >= 512]
    found_points, true_points = (np.c_[rows["x_nm"], rows["y_nm"], rows["frame"] * 1e6] for rows in (table, truth))
    errors_nm = found_points - true_points[KDTree(true_points).query(found_points)[1]]
    assert len(table) > 1400 and abs(np.median(errors_nm[:, 0])) < 1.5


@pytest.mark.parametrize("seed", range(3))
def test_vesicles_smaller_than_the_psf_give_no_rows(score_table, seed):
    movie, truth = simulate(64, shape=(160, 160), density_per_um2=0.05, autofluorescence=20, photons=5000, seed=seed)
    assert score_table(streamloc.localize(movie, SCMOS), truth).false_fraction < 0.01
