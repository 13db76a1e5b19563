"""Movies whose noise contradicts the camera's settings still give true rows with true precisions."""

import numpy as np
import pytest
from scipy.spatial import KDTree

import streamloc
from streamloc import Camera
from streamloc.detection.noise_floor import measure_noise
from streamloc.noise.poisson import Poisson
from streamloc.simulation import EMCCD, IDEAL, SCMOS, simulate

SCENE_OPTIONS = {"shape": (64, 64), "density_per_um2": 0.08, "photons": 2000, "photon_spread": 0.3}


def assert_rows_are_true(table, truth):
    found_points, true_points = (np.c_[rows["frame"] * 1e6, rows["x_nm"], rows["y_nm"]] for rows in (table, truth))
    distances, _ = KDTree(true_points).query(found_points)
    is_true = distances < 150
    assert is_true.sum() > 0.88 * len(truth) and is_true.mean() > 0.99
    median_of_rayleigh = np.sqrt(2 * np.log(2))
    assert np.median(distances / table["precision_nm"]) == pytest.approx(median_of_rayleigh, rel=0.15)


def test_em_gain_folded_into_conversion_factor_gives_true_rows():
    frames, truth = simulate(200, camera=EMCCD, background=30, **SCENE_OPTIONS)
    camera = Camera(pixel_size_nm=100, offset=EMCCD.offset, electrons_per_adu=EMCCD.photons_per_adu)
    assert_rows_are_true(streamloc.localize(frames, camera), truth)


@pytest.mark.parametrize("background", [20, 200])
@pytest.mark.parametrize("min_adu", [0, -np.inf], ids=["clipped", "signed"])
def test_subtracted_median_gives_true_rows(background, min_adu):
    frames, truth = simulate(200, background=background, **SCENE_OPTIONS)
    subtracted = np.maximum(frames - np.median(frames, axis=0), min_adu).astype(np.float32)
    assert_rows_are_true(streamloc.localize(subtracted, SCMOS.model_copy(update={"offset": 0})), truth)


@pytest.mark.parametrize("background", [0, 0.2, 0.7, 1.2])
def test_empty_pixels_of_a_photon_counter_are_not_mistaken_for_clipping(background):
    frames, _ = simulate(5, camera=IDEAL, background=background, **SCENE_OPTIONS)
    assert {measure_noise([frame], IDEAL) for frame in frames} == {Poisson.from_camera(IDEAL)}


def test_default_read_noise_depends_on_em_gain():
    fields = {"pixel_size_nm": 100, "offset": 100, "electrons_per_adu": 5}
    assert Camera(**fields).read_noise_e == 1.5
    assert Camera(**fields, em_gain=100).model_dump()["read_noise_e"] == 50
    assert Camera(**fields, em_gain=100, read_noise_e=1.5).read_noise_e == 1.5
