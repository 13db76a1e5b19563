"""In 3D, each molecule gives one row with a true precision: at the border, in a crowd, and at any brightness."""

import numpy as np
import pytest

import streamloc
from streamloc.noise.emccd import Emccd
from streamloc.simulation import EMCCD, draw, simulate


def compute_robust_std(values):
    return 1.4826 * np.median(abs(values))


def localize_near_border(setup):
    """Return the table and the ground truth of molecules 170 to 250 nm from each border."""
    rng, frame = np.random.default_rng(1), np.arange(160)
    size_nm = setup.scene.size_nm[0]
    distances, offsets = rng.uniform(170, 250, len(frame)), rng.uniform(1000, size_nm - 1000, len(frame))
    x = np.choose(frame % 4, [distances, size_nm - distances, offsets, offsets])
    y = np.choose(frame % 4, [offsets, offsets, distances, size_nm - distances])
    frames, truth = draw(setup.scene, x, y, frame=frame, z_nm=rng.uniform(-400, 400, len(frame)))
    return setup.localize(frames), truth


@pytest.mark.parametrize("model", ["astigmatic", "spline"])
def test_molecules_near_the_border_are_kept(get_setup, match_to_truth, model):
    table, truth = localize_near_border(get_setup(model))
    assert len(match_to_truth(table, truth, 60)[0]) > 0.97 * len(truth) and len(table) < 1.02 * len(truth)


TRUNCATED_SPOT_XFAIL = pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="the width curves assume a whole spot, so z scatters by 1.3 times its precision at the border",
)


@pytest.mark.parametrize("model", [pytest.param("astigmatic", marks=TRUNCATED_SPOT_XFAIL), "spline"])
def test_z_precision_near_the_border_matches_scatter(get_setup, match_to_truth, model):
    found, matched = match_to_truth(*localize_near_border(get_setup(model)), 60)
    z_scores = (found["z_nm"] - matched["z_nm"]) / found["z_precision_nm"]
    assert compute_robust_std(z_scores) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("photons", [15_000, 60_000])
def test_bright_double_helix_gives_one_row(get_setup, match_to_truth, photons):
    setup, rng, frame = get_setup("double-helix"), np.random.default_rng(2), np.arange(120)
    x, y = rng.uniform(1500, setup.scene.size_nm[0] - 1500, (2, len(frame)))
    frames, truth = draw(setup.scene, x, y, frame=frame, z_nm=rng.uniform(-600, 600, len(frame)), photons=photons)
    found, _ = match_to_truth(table := setup.localize(frames), truth, 50)
    assert len(found) == len(truth) and len(table) <= 1.02 * len(truth)
    assert found["photons"].min() > 0.9 * np.median(found["photons"])


@pytest.mark.parametrize("model", ["astigmatic", "spline"])
def test_precision_of_crowded_rows_matches_scatter(get_setup, match_to_truth, model):
    setup = get_setup(model)
    options = {"shape": (64, 64), "density_per_um2": 0.5, "photon_spread": 0.4, "z_range_nm": (-400, 400)}
    frames, truth = simulate(100, setup.scene, **options)
    found, matched = match_to_truth(setup.localize(frames), truth)
    for column, precision_column in (("x_nm", "precision_nm"), ("z_nm", "z_precision_nm")):
        scores = (found[column] - matched[column]) / found[precision_column]
        assert compute_robust_std(scores) == pytest.approx(1, abs=0.2), column


def test_low_light_emccd_frames_use_exact_likelihood(get_setup, match_to_truth, monkeypatch):
    setup, camera = get_setup("spline"), EMCCD.model_copy(update={"em_gain": 500.0})
    options = {"shape": (64, 64), "photons": 150, "background": 0.1, "z_range_nm": (-300, 300)}
    frames, truth = simulate(400, setup.scene, camera=camera, density_per_um2=0.05, **options)
    found, matched = match_to_truth(table := streamloc.localize(frames, camera, psf=setup.psf), truth)
    z_scores = (found["z_nm"] - matched["z_nm"]) / found["z_precision_nm"]
    assert len(found) > 0.99 * len(table) and compute_robust_std(z_scores) == pytest.approx(1, abs=0.15)

    monkeypatch.setattr(Emccd, "supports_camera", lambda camera: False)
    control, _ = match_to_truth(streamloc.localize(frames, camera, psf=setup.psf), truth)
    assert len(found) > 1.08 * len(control)
    assert np.median(found["z_precision_nm"]) < 0.95 * np.median(control["z_precision_nm"])
