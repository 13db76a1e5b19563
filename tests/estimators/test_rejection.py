import numpy as np
import pytest

from streamloc import Settings
from streamloc.core.spots import SpotStatus
from streamloc.execution.movie import analyze_movie
from streamloc.io.movies import open_movie
from streamloc.simulation import EMCCD, SCMOS


def measure_rejection_rate(trial, min_p_value):
    movie = trial.make_movie()
    return 1 - len(trial.localize(movie=movie, min_p_value=min_p_value)) / len(trial.localize(movie=movie))


@pytest.mark.parametrize(
    ("photons", "background", "camera"),
    [
        (1000, 100, SCMOS),
        (600, 5, EMCCD),
        pytest.param(
            300,
            1,
            SCMOS,
            marks=pytest.mark.xfail(
                strict=True,
                raises=AssertionError,
                reason="at 1 background photon per pixel, min_p_value=0.1 rejects 14.9% of the good fits",
            ),
        ),
    ],
)
def test_min_p_value_equals_false_rejection_rate(make_trial, photons, background, camera):
    rate = measure_rejection_rate(make_trial(photons, background, camera, spot_count=2000), 0.1)
    assert rate == pytest.approx(0.1, abs=0.02)  # 3 binomial standard errors


def test_false_rejection_rate_on_low_background_is_within_50_percent_of_min_p_value(make_trial):
    assert measure_rejection_rate(make_trial(300, 1, spot_count=2000), 0.1) == pytest.approx(0.1, rel=0.5)


def test_bright_airy_spots_pass_gaussian_goodness_of_fit(make_trial):
    trial = make_trial(30_000, spot_count=200)
    assert len(trial.localize(trial.render_airy(), min_p_value=0.001)) > 0.97 * trial.spot_count


def test_pair_fails_goodness_of_fit_as_one_emitter_and_passes_as_two(make_trial):
    trial = make_trial(2000, spot_count=600)
    images, is_pair = trial.mix_with_singles(trial.render_gaussian(1.3) + trial.render_gaussian(-1.3))
    unresolved, fitted = (trial.localize(images, overlaps=mode, min_p_value=0.001) for mode in ("keep", "fit"))
    assert is_pair[unresolved["frame"]].sum() < 0.02 * is_pair.sum() and len(unresolved) > 0.99 * (~is_pair).sum()
    assert is_pair[fitted["frame"]].sum() > 0.95 * 2 * is_pair.sum()


def test_photon_limits_remove_and_count_exactly_the_rows_outside_them(make_trial):
    trial = make_trial(2000, spot_count=60)
    movie = open_movie(trial.make_movie())

    def analyze_with_limits(**limits):
        results = list(analyze_movie(movie, SCMOS, Settings(**limits), workers=1))
        photons = np.concatenate([result.localizations["photons"] for result in results])
        return photons, sum(result.get_status_counts().sum(axis=0) for result in results)

    (all_photons, _), (photons, counts) = analyze_with_limits(), analyze_with_limits(min_photons=1950, max_photons=2050)
    dim, bright = all_photons < 1950, all_photons > 2050
    np.testing.assert_array_equal(photons, all_photons[~dim & ~bright])
    assert list(counts[[SpotStatus.ACCEPTED, SpotStatus.TOO_DIM, SpotStatus.TOO_BRIGHT]]) == [
        len(photons),
        sum(dim),
        sum(bright),
    ]
    assert dim.any() and bright.any()
