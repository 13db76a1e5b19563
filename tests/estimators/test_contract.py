"""The contract of every estimator, tested with each PSF shape that can represent a round Gaussian spot."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from streamloc import Settings
from streamloc.backends.cpu.emitter_columns import PRECISION, STATUS
from streamloc.core.spots import SpotStatus
from streamloc.estimators import METHODS
from streamloc.localization.scene_estimation import estimate_initial_scene
from streamloc.localization.strategies.planar import PlanarStrategy
from streamloc.psf.model import PHOTONS, X, Y
from streamloc.simulation import EMCCD, SCMOS

NOISY_CAMERA = SCMOS.model_copy(update={"read_noise_e": 6.0})

# The maximum of RMS error ÷ Cramér-Rao bound in any of SCENES. A new estimator needs an entry.
MAX_ERROR_RATIOS = {
    "mle": 1.08,
    "separable-mle": 1.18,
    "least-squares": 1.21,
    "weighted-least-squares": 1.07,
    "gaussian-mask": 1.21,
    "radial": 1.28,
    "centroid": 1.18,
    "virtual-window": 1.34,
    "fluorobancroft": 1.42,
    "fourier-phase": 1.18,
}
SCENES = {  # photons, background, camera and sigma in pixels
    "dim": (300, 10, SCMOS, 1.3),
    "typical": (2000, 20, SCMOS, 1.3),
    "bright": (10_000, 50, SCMOS, 1.3),
    "emccd": (1000, 10, EMCCD, 1.3),
    "read noise": (1000, 2, NOISY_CAMERA, 1.3),
    "large pixels": (2000, 20, SCMOS, 0.9),
    "small pixels": (2000, 10, SCMOS, 2.0),
}
SHAPES = ("fixed-width", "free-width", "elliptical", "rotated-elliptical")
METHOD_SHAPE_PAIRS = [*((method, "gaussian") for method in METHODS), *(("mle", shape) for shape in SHAPES)]
DIM_SPOT_LOSSES = {"virtual-window": "1.9%", "fluorobancroft": "3.6%"}  # in the scene "dim"


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=float)))


@pytest.fixture(scope="module")
def get_scene_data(make_trial):
    @cache
    def simulate_scene(scene):
        trial = make_trial(*SCENES[scene], spot_count=3000)
        return trial, trial.make_movie(), trial.compute_crlb_nm()

    return simulate_scene


@pytest.mark.parametrize(("method", "shape"), METHOD_SHAPE_PAIRS)
@pytest.mark.parametrize("scene", SCENES)
def test_bias_scatter_and_reported_precision(get_scene_data, scene, method, shape):
    trial, movie, crlb = get_scene_data(scene)
    table = trial.localize(movie=movie, method=method, psf_shape=shape, overlaps="reject")
    errors = trial.compute_errors_nm(table)
    assert len(table) > (0.95 if scene == "dim" and method in DIM_SPOT_LOSSES else 0.995) * trial.spot_count
    assert 0.95 < compute_rms(errors) / crlb < MAX_ERROR_RATIOS[method]
    assert compute_rms(table["precision_nm"]) == pytest.approx(compute_rms(errors), rel=0.1)
    assert abs(errors.mean(axis=1)).max() < 0.1 * crlb
    # The bias at a pixel's edge, towards or away from its centre.
    edge_bias = np.polyfit(trial.x[table["frame"]], errors[0], 1)[0] / 2
    assert abs(edge_bias) < 2.5
    counts = np.histogram(np.r_[table["x_nm"], table["y_nm"]] % 100, 5, (0, 100))[0]
    assert counts.max() < 1.25 * counts.min()
    assert np.median(table["photons"]) == pytest.approx(trial.photons, rel=0.08 if scene == "dim" else 0.05)
    assert np.median(table["background"]) == pytest.approx(trial.background, rel=0.1, abs=1)
    assert np.median(table["sigma_nm"]) == pytest.approx(100 * trial.sigma, rel=0.05)


@pytest.mark.xfail(
    strict=True, raises=AssertionError, reason=f"spots of 300 photons are detected but then rejected: {DIM_SPOT_LOSSES}"
)
@pytest.mark.parametrize("method", DIM_SPOT_LOSSES)
def test_dim_spots_are_accepted_as_with_the_other_methods(get_scene_data, method):
    trial, movie, _ = get_scene_data("dim")
    assert len(trial.localize(movie=movie, method=method, overlaps="reject")) > 0.995 * trial.spot_count


@pytest.mark.parametrize(("method", "shape"), [*METHOD_SHAPE_PAIRS, ("mle", "airy")])
def test_degenerate_boxes_are_rejected_and_do_not_affect_other_lanes(make_trial, method, shape):
    trial = make_trial(3000, spot_count=8)
    pixels = trial.simulate_readout(trial.render_gaussian())
    settings = Settings(method=method, psf_shape=shape, overlaps="keep", psf_sigma_nm=130)
    scene, peaks = estimate_initial_scene(pixels[0], SCMOS, settings), np.int32([(frame, 7, 7) for frame in range(8)])
    scene = replace(scene, saturation_adu=65535.0)
    reference = PlanarStrategy(pixels, scene, settings).fit(peaks[:1])

    pixels[1], pixels[2], pixels[3], pixels[4] = 0, SCMOS.offset, 500, 65535  # below offset, dark, flat, saturated
    pixels[5] = trial.simulate_readout(np.zeros((15, 15)))  # noise
    pixels[6] = pixels[5]
    pixels[6, 7, 7] = 5000  # a hot pixel
    pixels[7, 7, 7] = 65535  # a spot with one saturated pixel
    emitters = PlanarStrategy(pixels, scene, settings).fit(peaks)
    assert (emitters[0, [X, Y, PHOTONS, PRECISION]] == reference[0, [X, Y, PHOTONS, PRECISION]]).all()
    assert emitters[0, STATUS] == SpotStatus.ACCEPTED and (emitters[1:7, STATUS] != SpotStatus.ACCEPTED).all()
    assert (abs(emitters[:, [X, Y]] - 7.5) < 2).all()
    if METHODS[method].criterion is None:
        assert emitters[7, STATUS] == SpotStatus.SATURATED


@pytest.mark.parametrize("method", METHODS)
def test_box_is_recentred_if_spot_is_over_one_pixel_off_centre(make_trial, method):
    trial = make_trial(5000, spot_count=200)
    trial.x[:], trial.y[:] = 7.2, 7.5
    pixels, settings = (
        trial.simulate_readout(trial.render_gaussian()),
        Settings(method=method, overlaps="keep", psf_sigma_nm=130),
    )
    scene = estimate_initial_scene(pixels[0], SCMOS, settings)
    centred, off_centre = (
        PlanarStrategy(pixels, scene, settings).fit(np.int32([(frame, 7, column) for frame in range(200)]))
        for column in (7, 8)
    )
    assert (off_centre[:, STATUS] == SpotStatus.ACCEPTED).all()
    assert np.mean(off_centre[:, X] == centred[:, X]) > 0.95
