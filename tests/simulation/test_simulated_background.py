"""Autofluorescence, flicker and the field stop."""

import numpy as np
import pytest

from streamloc.simulation import IDEAL, Scene, expected, simulate

SCENE = Scene(shape=(64, 80), camera=IDEAL, background=0, density_per_um2=0, molecules=1000)


def render_background(scene, frame_count=1):
    return expected(scene, 0, 0, photons=0, frame=range(frame_count))


def test_autofluorescence_has_sharp_structure_and_dark_surroundings():
    image = render_background(SCENE.replace_fields(autofluorescence=40))[0]
    assert image[0, 0] < 1 and 35 < np.median(image[image > 20]) < 70 and image.max() > 80
    assert abs(np.diff(image)).max() > 15


def test_autofluorescence_bleaches():
    images = render_background(SCENE.replace_fields(autofluorescence=40, background_half_life=2), 3)
    np.testing.assert_allclose(images[2], images[0] / 2)


def test_autofluorescence_drifts_with_the_sample():
    movie = simulate(5, SCENE, autofluorescence=5000, drift_nm=(25, -50, 0))[0] - 100.0
    first, shifted = movie[0, 2:, :-1], movie[4, :-2, 1:]
    assert np.mean((shifted - first) ** 2 / (first + shifted + 1)) < 1.1  # shot noise only
    assert np.sum(movie[1] - movie[0]) == pytest.approx(0, abs=0.01 * movie[0].sum())


def test_flicker_scales_beads_and_background_together():
    movie, truth = simulate(300, SCENE, shape=(32, 32), background=100, beads=1, flicker=0.1)
    intensity = truth["photons"] / SCENE.bead_photons
    assert np.log(intensity).std() == pytest.approx(0.1, rel=0.15)
    np.testing.assert_allclose((movie - 100.0).sum((1, 2)), intensity * (100 * 32**2 + SCENE.bead_photons), rtol=0.02)


def test_field_stop_excludes_background_and_emitters():
    movie, truth = simulate(10, SCENE, background=50, density_per_um2=1, field_stop=0.5)
    assert len(truth) > 30 and np.hypot(truth["x_nm"] - 4000, truth["y_nm"] - 3200).max() < 1600
    assert (movie[:, :, :16] == 100).all() and movie[:, 24:40, 32:48].min() > 110
