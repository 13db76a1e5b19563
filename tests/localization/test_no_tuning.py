"""The default settings work on a wide range of movies."""

import os
import subprocess
import sys

import numpy as np
import pytest

import streamloc
from streamloc.core.spots import SpotStatus
from streamloc.estimators import METHODS
from streamloc.execution.movie import analyze_movie
from streamloc.io.movies import open_movie
from streamloc.simulation import EMCCD, SCMOS, simulate


def compute_results(movie, camera=SCMOS, **settings):
    return list(analyze_movie(open_movie(movie), camera, streamloc.Settings(**settings)))


@pytest.mark.parametrize(("sigma_nm", "box_size"), [(70, 5), (125, 7), (200, 11), (330, 17)])
def test_psf_sigma_and_box_size_are_estimated_from_the_data(score_table, sigma_nm, box_size):
    density = 0.04 * (130 / sigma_nm) ** 2
    movie, truth = simulate(100, shape=(200, 200), psf_sigma_nm=sigma_nm, density_per_um2=density, photons=4000)
    results = compute_results(movie)
    assert results[-1].psf_sigma_nm == pytest.approx(sigma_nm, rel=0.03)
    assert results[-1].box_size == box_size
    score = score_table(streamloc.Localizations.concatenate(result.localizations for result in results), truth)
    assert score.recall > 0.85 and score.false_fraction < 0.01


def test_explicit_psf_sigma_and_box_size_are_used():
    result = compute_results(simulate(20)[0], psf_sigma_nm=150, box=11)[-1]
    assert (result.psf_sigma_nm, result.box_size) == (150, 11)
    with pytest.raises(streamloc.InputError, match="sigma in nm"):
        streamloc.localize(np.zeros((9, 9)), SCMOS, psf_sigma_nm=1.3)


@pytest.mark.parametrize("camera", [SCMOS, EMCCD])
@pytest.mark.parametrize("background", [0, 0.5, 20, 2000])
def test_pure_noise_gives_at_most_three_false_positives(camera, background):
    movie = simulate(120, camera=camera, density_per_um2=0, background=background)[0]
    assert len(streamloc.localize(movie, camera)) <= 3  # in 2 million pixels


def test_uneven_background_and_hot_pixels_preserve_recall_and_precision(score_table):
    scene = {"frames": 200, "photons": 1500, "background": 40, "psf": "airy"}
    flat, uneven = simulate(**scene), simulate(**scene, unevenness=0.5, background_half_life=400, hot_pixels=30)
    flat_score, uneven_score = (score_table(streamloc.localize(movie, SCMOS), truth) for movie, truth in (flat, uneven))
    assert (
        uneven_score.recall > flat_score.recall - 0.03
        and uneven_score.false_fraction < 0.005
        and uneven_score.rmse_nm < 1.15 * flat_score.rmse_nm
    )


def test_hot_pixels_are_rejected_in_a_single_frame():
    (result,) = compute_results(simulate(1, density_per_um2=0, hot_pixels=20)[0])
    assert len(result.localizations) == 0
    assert result.get_status_counts()[0, SpotStatus.NARROW] >= 15


@pytest.mark.parametrize("photons", [600, 8000, 200_000])
def test_static_beads_are_not_subtracted_as_background(score_table, photons):
    movie, truth = simulate(150, density_per_um2=0, beads=4, bead_photons=photons, unevenness=0.2)
    table = streamloc.localize(movie, SCMOS)
    assert score_table(table, truth).recall > 0.99
    for start in range(0, 150, 15):
        is_selected = (table["frame"] >= start) & (table["frame"] < start + 15)
        assert np.median(table["photons"][is_selected]) == pytest.approx(photons, rel=0.05)


def test_single_frame_is_localized(score_table):
    movie, truth = simulate(1, shape=(256, 300), psf_sigma_nm=190, density_per_um2=0.03, unevenness=0.3)
    assert score_table(streamloc.localize(movie[0], SCMOS), truth).recall > 0.8


def test_scene_is_estimated_after_initial_dark_frames(score_table):
    movie, truth = simulate(100, psf_sigma_nm=220, density_per_um2=0.03, background=100, photons=5000)
    movie[:40] = simulate(40, density_per_um2=0, background=0)[0]
    score = score_table(streamloc.localize(movie, SCMOS), truth[truth["frame"] >= 40])
    assert score.recall > 0.8 and score.false_fraction < 0.01


def test_background_subtracted_movie_has_few_false_positives(score_table):
    movie, truth = simulate(40, background=50)
    table = streamloc.localize(movie - np.float32(100), SCMOS)
    score = score_table(table, truth)
    assert score.recall > 0.85 and score.false_fraction < 0.01
    assert all(np.isfinite(column).all() for column in table.columns.values())


def test_positions_are_invariant_under_cropping(score_table):
    frame = simulate(1, shape=(150, 150))[0][0]
    full_table, crop_table = streamloc.localize(frame, SCMOS), streamloc.localize(frame[13:, 22:], SCMOS)
    crop_table.columns["x_nm"] += 2200
    crop_table.columns["y_nm"] += 1300
    crop_table = crop_table[(crop_table["x_nm"] > 2800) & (crop_table["y_nm"] > 1900)]
    score = score_table(crop_table, full_table)
    assert len(crop_table) > 10 and score.false_fraction == 0 and score.rmse_nm < 0.1


def test_every_detection_has_a_status():
    for result in compute_results(simulate(40, density_per_um2=0.6)[0], overlaps="reject"):
        counts = result.get_status_counts().sum(axis=0)
        assert counts.sum() == len(result.spots.frame)
        assert counts[SpotStatus.ACCEPTED] == len(result.localizations)
        assert counts[SpotStatus.OVERLAP] > 0 and counts[SpotStatus.EDGE] > 0


def iter_degenerate_movies():
    rng = np.random.default_rng(0)
    for shape in [(1, 1), (1, 40), (40, 2), (4, 9), (5, 5), (6, 31), (7, 33), (33, 15), (64, 64), (20, 65)]:
        yield np.zeros((20, *shape), np.uint16)
        yield np.full((20, *shape), 65535, np.uint16)
        yield rng.integers(65536, size=(20, *shape), dtype=np.uint16)
        yield (100 + 60_000 * (rng.random((20, *shape)) < 0.02)).astype(np.uint16)
        yield simulate(20, shape=shape, density_per_um2=3, beads=2, hot_pixels=1)[0]
    yield (rng.normal(size=(20, 30, 30)) * 1e30).astype(np.float32)


@pytest.mark.parametrize("min_p_value", [None, 1e-30])
@pytest.mark.parametrize("method", METHODS)
def test_degenerate_frames_give_finite_rows_inside_the_frame(method, min_p_value):
    for movie in iter_degenerate_movies():
        table = streamloc.localize(movie, SCMOS, method=method, min_p_value=min_p_value)
        assert all(np.isfinite(column).all() for column in table.columns.values())
        for name, length in zip(("y_nm", "x_nm"), movie.shape[1:], strict=True):
            assert ((table[name] > 0) & (table[name] < 100 * length)).all()


def test_degenerate_frames_pass_numba_bounds_checks():
    test_id = f"{__file__}::test_degenerate_frames_give_finite_rows_inside_the_frame"
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=line", test_id], env=environment, capture_output=True
    )
    assert process.returncode == 0, process.stdout.decode()


@pytest.mark.parametrize("period", [2, 4, 8, 10])
def test_periodic_activation_frames_do_not_bias_the_background(score_table, period):
    movie, truth = simulate(400, shape=(64, 64), density_per_um2=0.2)
    y, x = np.mgrid[:64, :64]
    pulses = movie[period - 1 :: period]
    pulses += np.uint16(
        2 * np.random.default_rng(0).poisson(150 * (1 + np.sin(x / 1.5) * np.sin(y / 1.7)), pulses.shape)
    )
    tables = streamloc.localize(movie, SCMOS), truth
    score = score_table(*(table[table["frame"] % period < period - 1] for table in tables))
    assert score.recall > 0.85 and score.false_fraction < 0.02
