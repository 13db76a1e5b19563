from itertools import islice

import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.special import j0, j1

from streamloc import InputError
from streamloc.simulation import CELL, EMCCD, SCMOS, Microscope, Scene, simulate
from streamloc.simulation.optics import Airy, Gaussian, add_spots
from streamloc.simulation.structures import PORE_RADIUS_NM, STRUCTURES

PSFS = {"gaussian": Gaussian, "airy": Airy}


def convert_to_photons(movie, camera=SCMOS):
    return (movie - camera.offset) * camera.photons_per_adu


def count_emitters(microscope, frame_count):
    return np.array([len(truth) for _, truth in islice(microscope, frame_count)])


def test_seed_determines_movie_and_camera_does_not_affect_truth():
    fields = {"shape": (40, 56), "molecules": 5000, "density_per_um2": 1}
    movie, truth = simulate(5, CELL, **fields)
    assert (movie.shape, movie.dtype) == ((5, 40, 56), np.uint16)
    np.testing.assert_array_equal(simulate(5, CELL, **fields)[0], movie)
    assert simulate(5, CELL, **fields, camera=EMCCD)[1] == truth
    assert simulate(5, CELL, **fields, seed=1)[1] != truth


@pytest.mark.parametrize("psf", PSFS)
def test_image_centroid_and_photons_match_truth(psf):
    movie, truth = simulate(50, shape=(90, 110), density_per_um2=0, beads=1, bead_photons=50000, background=0, psf=psf)
    image = convert_to_photons(movie).mean(axis=0)
    y_nm, x_nm = (np.indices(image.shape) + 0.5) * 100
    window = np.exp(-((x_nm - truth["x_nm"][0]) ** 2 + (y_nm - truth["y_nm"][0]) ** 2) / (2 * 300**2))
    assert np.average(x_nm, weights=image * window) == pytest.approx(truth["x_nm"][0], abs=0.5)
    assert np.average(y_nm, weights=image * window) == pytest.approx(truth["y_nm"][0], abs=0.5)
    assert image.sum() == pytest.approx(50000 * {"gaussian": 1, "airy": 0.95}[psf], rel=0.01)


def render_spot(psf, sigma):
    image = np.zeros((101, 101))
    add_spots(image, PSFS[psf](sigma), np.array([50.5]), np.array([50.5]), np.array([1.0]))
    return image, np.hypot(*(np.indices(image.shape) - 50))


def test_gaussian_spot_variance_includes_pixelation():
    image, radius = render_spot("gaussian", 1.3)
    assert (image * radius**2).sum() / 2 == pytest.approx(1.3**2 + 1 / 12, rel=1e-3)


def test_airy_spot_matches_rayleigh_encircled_energy():
    image, radius = render_spot("airy", 6)
    for v in (3.83, 7.02):
        assert image[radius * 2 * np.pi * 0.21 / 6 <= v].sum() == pytest.approx(1 - j0(v) ** 2 - j1(v) ** 2, abs=0.003)


def test_spot_at_border_does_not_wrap_around():
    image = np.zeros((20, 30))
    add_spots(image, PSFS["gaussian"](1), np.array([0.0]), np.array([10.0]), np.array([1.0]))
    assert image.sum() == image[:, :8].sum() == pytest.approx(0.5, abs=1e-4)


@pytest.mark.parametrize("camera", [SCMOS, EMCCD, EMCCD.model_copy(update={"em_gain": 3, "read_noise_e": 15})])
@pytest.mark.parametrize("level", [0, 2, 200])
def test_noise_matches_camera_model(camera, level):
    photons = convert_to_photons(simulate(8, camera=camera, density_per_um2=0, background=level)[0], camera)
    variance = camera.excess_noise * level + camera.dark_variance
    assert photons.mean() == pytest.approx(level, abs=5 * np.sqrt(variance / photons.size))
    assert photons.var() == pytest.approx(variance, rel=0.03)


def test_bright_pixel_saturates_without_overflow():
    assert simulate(1, shape=(8, 8), background=1e6)[0].min() == 65535


@pytest.mark.parametrize("on_frames", [None, 0.5, 4])
def test_density_matches_scene_and_scales_with_activation(on_frames):
    microscope = Microscope(Scene(shape=(10, 10), density_per_um2=100, on_frames=on_frames))
    counts = count_emitters(microscope, 300)
    assert counts[0] == pytest.approx(100, rel=0.3)
    assert counts.mean() == pytest.approx(100, rel=0.05)
    microscope.activation = 0.25
    assert count_emitters(microscope, 400)[30:].mean() == pytest.approx(25, rel=0.08)
    microscope.activation = 0
    assert count_emitters(microscope, 80)[-1] == 0


def test_all_molecules_bleach_after_expected_photon_count():
    scene = Scene(shape=(10, 10), molecules=3000, density_per_um2=600, on_frames=0.2, blinks=3, photon_spread=0.4)
    microscope = Microscope(scene)
    photons = sum(truth["photons"].sum() for _, truth in islice(microscope, 400))
    assert microscope.unbleached_count == 0
    assert photons == pytest.approx(3000 * 3 * 0.2 * scene.photons, rel=0.1)


def test_background_is_uneven_bleaches_and_has_hot_pixels():
    fields = {"density_per_um2": 0, "background": 1000, "shape": (300, 200)}
    photons = convert_to_photons(simulate(2, **fields, unevenness=0.3, background_half_life=1)[0])
    assert photons.mean(axis=(1, 2)) == pytest.approx([1000, 700], rel=0.01)
    assert np.log(photons[0]).std() == pytest.approx(0.3, rel=0.3)
    hot = convert_to_photons(simulate(3, density_per_um2=0, background=0, hot_pixels=5)[0]) > 20
    assert hot.all(axis=0).sum() == hot.any(axis=0).sum() == 5


@pytest.mark.parametrize("name", STRUCTURES)
@pytest.mark.parametrize("size", [(100, 100), (3000, 12000), (12000, 3000)])
def test_structure_sites_lie_inside_field(name, size):
    points = STRUCTURES[name](np.random.default_rng(0), 2000, size)["position"]
    assert len(points) == 2000
    assert ((points.real >= 0) & (points.real < size[0]) & (points.imag >= 0) & (points.imag < size[1])).all()


def test_pore_rings_have_expected_radius():
    points = STRUCTURES["pores"](np.random.default_rng(0), 2000, (3000, 3000))["position"]
    tree = KDTree(np.column_stack([points.real, points.imag]))
    pairs = tree.query_pairs(125, output_type="ndarray")
    distances = abs(points[pairs[:, 0]] - points[pairs[:, 1]])
    assert np.mean(distances**2) == pytest.approx(2 * PORE_RADIUS_NM**2, rel=0.1)


def test_invalid_parameters_are_named_in_errors():
    with pytest.raises(InputError, match="uniform, filaments"):
        simulate(1, structure="rings")
    with pytest.raises(InputError, match="densty"):
        simulate(1, densty=1)
    with pytest.raises(InputError, match="finite"):
        Microscope(Scene()).activation = float("nan")


def test_bars_fill_half_of_each_period():
    points = STRUCTURES["bars"](np.random.default_rng(0), 8000, (4800, 4000))["position"]
    for band, period in enumerate((100, 200, 300, 400)):
        phase = points.real[points.imag // 1000 == band] % period
        assert (phase.min(), phase.max()) == pytest.approx((0, period / 2), abs=2)
