from functools import cache
from itertools import product

import numpy as np
import pytest

# Photons, background, and empty frames after each spot. With no empty frames, a spot is in every frame, like a bead.
CASES = list(product([300, 1000, 3000, 10_000], [2, 20], [4, 0]))
PHOTON_BIAS = pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="at 300 photons on a background of 20, the estimated PSF width is up to 4% too large, and photons up to 8%",
)
for_each_case = pytest.mark.parametrize(
    ("photons", "background", "empty_frames"),
    [pytest.param(*case, marks=PHOTON_BIAS) if case == (300, 20, 4) else case for case in CASES],
)


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=float)))


@pytest.fixture(scope="module")
def get_result(make_trial):
    @cache
    def localize_case(photons, background, empty_frames):
        trial = make_trial(photons, background)
        return trial, trial.localize(movie=trial.make_movie(empty_frames=empty_frames)), trial.compute_crlb_nm()

    return localize_case


@for_each_case
def test_mle_is_unbiased_and_within_5_percent_of_crlb(get_result, photons, background, empty_frames):
    trial, table, crlb = get_result(photons, background, empty_frames)
    errors = trial.compute_errors_nm(table)
    assert len(table) > 0.995 * trial.spot_count
    assert 0.97 < compute_rms(errors) / crlb < 1.05
    assert abs(errors.mean(axis=1)).max() < 0.05 * crlb
    # The bias at a pixel's edge, towards or away from its centre.
    edge_bias = np.polyfit(trial.x[table["frame"]], errors[0], 1)[0] / 2
    assert abs(edge_bias) < 0.1 * crlb
    assert np.median(table["background"]) == pytest.approx(background, abs=0.5)
    assert np.median(table["sigma_nm"]) == pytest.approx(130, rel=0.02)


@for_each_case
def test_mle_photons_are_within_3_percent(get_result, photons, background, empty_frames):
    _, table, _ = get_result(photons, background, empty_frames)
    assert np.median(table["photons"]) == pytest.approx(photons, rel=0.03)


@PHOTON_BIAS
def test_mle_photons_of_dim_spots_are_within_3_percent_for_any_seed(make_trial):
    trial = make_trial(300, 20)
    for seed in range(6):
        trial.rng = np.random.default_rng(seed)
        assert np.median(trial.localize()["photons"]) == pytest.approx(300, rel=0.03)
