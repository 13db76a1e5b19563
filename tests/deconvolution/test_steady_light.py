import numpy as np
import pytest

import streamloc
from streamloc.analysis.scoring import compute_score
from streamloc.deconvolution.forward_model import ForwardModel
from streamloc.deconvolution.methods import METHODS
from streamloc.deconvolution.steady_light import estimate_steady_light
from streamloc.noise.poisson import Poisson
from streamloc.simulation import SCMOS, simulate

CELL = {"autofluorescence": 60, "flicker": 0.1, "background_half_life": 100}


@pytest.mark.parametrize("method", METHODS)
def test_autofluorescence_gives_no_density(method, monkeypatch):
    monkeypatch.setitem(METHODS, method, METHODS[method]._replace(chain_count=1))
    frames, _ = simulate(32, shape=(28, 28), density_per_um2=0, **CELL)
    density = streamloc.deconvolve(frames, SCMOS, method=method, psf_sigma_nm=130)
    background_photons = (frames - np.float64(SCMOS.offset)).sum() * SCMOS.photons_per_adu
    assert density.image.sum() < 0.005 * background_photons
    # Shot noise gives up to 4 emitters in these frames on a flat background too.
    assert density.emitters is None or len(density.emitters) <= 4


@pytest.mark.parametrize(("structure", "min_recall"), [({}, 0.85), ({"structure": "filaments"}, 0.75)])
def test_crowded_emitters_on_autofluorescence_keep_their_photons(structure, min_recall):
    frames, truth = simulate(128, shape=(40, 40), density_per_um2=2, **structure, **CELL)
    density = streamloc.deconvolve(frames, SCMOS)
    score = compute_score(density.emitters, truth)
    assert score.precision > 0.97 and score.recall > min_recall
    assert density.image.sum() == pytest.approx(truth["photons"].sum(), rel=0.04)
    assert density.psf_sigma_nm == pytest.approx(130, rel=0.04)


def test_fiducials_remain_emitters():
    frames, _ = simulate(32, shape=(28, 28), density_per_um2=0, beads=1, bead_photons=8000)
    assert streamloc.deconvolve(frames, SCMOS).image.sum() == pytest.approx(32 * 8000, rel=0.05)


@pytest.mark.parametrize("photons", [300, 2000])
def test_filaments_that_are_lit_in_every_frame_are_not_steady_light(photons):
    frames, _ = simulate(200, shape=(40, 40), structure="filaments", density_per_um2=10, photons=photons)
    model = ForwardModel(1.3, 4, Poisson.from_camera(SCMOS), 0.05)
    assert estimate_steady_light((frames.astype(np.float32) - SCMOS.offset) * SCMOS.photons_per_adu, model) is None
