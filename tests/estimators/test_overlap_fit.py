import numpy as np
import pytest

import streamloc
from streamloc.simulation import EMCCD, SCMOS, simulate


def count_per_frame(table, trial):
    return np.bincount(table["frame"], minlength=trial.spot_count)


@pytest.mark.parametrize("method", ["mle", "least-squares"])
@pytest.mark.parametrize("camera", [SCMOS, EMCCD])
@pytest.mark.parametrize(("dx", "dy"), [(1.2, 0), (0.9, 0.9), (0, 2)])
def test_pairs_are_resolved_and_reported_precision_matches_error(make_trial, method, camera, dx, dy):
    trial = make_trial(3000, camera=camera, spot_count=1200)
    trial.photons = trial.rng.lognormal(8, 0.3, (trial.spot_count, 1, 1))
    first = trial.render_gaussian(dx, dy)
    trial.photons = trial.rng.permutation(trial.photons)
    images, mask = trial.mix_with_singles(first + trial.render_gaussian(-dx, -dy))
    table = trial.localize(images, method=method)
    assert np.mean(count_per_frame(table, trial)[mask] == 2) > 0.97
    assert np.mean(count_per_frame(table, trial)[~mask] == 1) > 0.99

    pairs = table[(mask & (count_per_frame(table, trial) == 2))[table["frame"]]]
    from_midpoint, half_separation = trial.compute_errors_nm(pairs), 100 * np.array([[dx], [dy]])
    errors = from_midpoint - half_separation * np.sign(half_separation.T @ from_midpoint)
    assert np.sqrt(np.mean(pairs["precision_nm"] ** 2)) == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.15)


def test_dim_neighbour_without_a_peak_is_found_in_the_residual(make_trial):
    trial = make_trial(3000, spot_count=400)
    images, mask = trial.mix_with_singles(trial.render_gaussian(dx=-1) + 0.3 * trial.render_gaussian(dx=2))
    assert np.mean(count_per_frame(trial.localize(images), trial)[mask] == 2) > 0.95
    assert count_per_frame(trial.localize(images, overlaps="keep"), trial).max() == 1


def test_three_emitters_with_one_peak_are_resolved(make_trial):
    trial = make_trial(4000, spot_count=400)
    triple = trial.render_gaussian(-2.3, 0.3) + trial.render_gaussian() + trial.render_gaussian(2.2, 0.6)
    images, mask = trial.mix_with_singles(triple)
    assert np.mean(count_per_frame(trial.localize(images), trial)[mask] == 3) > 0.85


@pytest.mark.parametrize("widening", [1.3, 1.7])
def test_defocused_emitter_is_not_split(make_trial, widening):
    trial, defocused = make_trial(4000, spot_count=800), make_trial(4000, sigma=1.3 * widening, spot_count=800)
    images, mask = trial.mix_with_singles(defocused.render_gaussian())
    counts = count_per_frame(trial.localize(images), trial)[mask]
    assert np.mean(counts > 1) < 0.02 and np.mean(counts == 1) > 0.9


@pytest.mark.parametrize("x_scale", [1.1, 1.4])
def test_spots_from_astigmatic_optics_are_not_split(make_trial, x_scale):
    trial = make_trial(5000, spot_count=400)
    assert np.mean(count_per_frame(trial.localize(trial.render_gaussian(x_scale=x_scale)), trial) == 1) > 0.97


def test_background_patches_are_not_split_in_a_one_frame_movie():
    movie, truth = simulate(1, shape=(256, 256), density_per_um2=0.1)
    y, x = np.mgrid[:256, :256]
    patches = sum(80 * np.exp(-((x - a) ** 2 + (y - b) ** 2) / 32) for a in (40, 128, 200) for b in (50, 130, 210))
    table = streamloc.localize(movie + (2 * np.random.default_rng(0).poisson(patches)).astype(np.uint16), SCMOS)
    assert 0.9 * len(truth) < len(table) <= len(truth) + 1
