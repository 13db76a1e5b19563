import itertools

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.stats import truncnorm

from streamloc.deconvolution.blinking_hmm import (
    BLEACHED,
    DARK,
    ON,
    RELATIVE_PHOTON_STD,
    UNACTIVATED,
    Trace,
    compute_log_evidence,
    create_initial_dye,
)
from streamloc.deconvolution.fluctuations import measure_persistence, measure_width
from streamloc.deconvolution.forward_model import ForwardModel, SeparableOperator
from streamloc.noise.poisson import Poisson
from streamloc.simulation import SCMOS, simulate
from streamloc.simulation.optics import Gaussian, add_spots


def to_photons(frames):
    return (frames.astype(np.float32) - SCMOS.offset) * SCMOS.photons_per_adu


def test_forward_model_of_one_cell_matches_the_simulator():
    model = ForwardModel(1.3, 4, Poisson.from_camera(SCMOS), 0.5)
    y, x = model.compute_cell_centres(9), model.compute_cell_centres(14)
    cells, expected = np.zeros((len(y), len(x), 32), np.float32), np.zeros((9, 14))
    cells[13, 41, 5] = 1000
    add_spots(expected, Gaussian(1.3), x[[41]], y[[13]], np.array([1000.0]))
    projected = SeparableOperator.from_dense(model.build_blur_matrix(9), model.build_blur_matrix(14))(cells)
    np.testing.assert_allclose(projected[..., 5], expected, atol=0.1)
    assert projected.sum() == pytest.approx(projected[..., 5].sum())


@pytest.mark.parametrize("sigma_nm", [80, 130, 220])
def test_psf_width_is_measured_from_fluctuations_at_high_density(sigma_nm):
    frames, _ = simulate(100, shape=(40, 40), density_per_um2=10, psf_sigma_nm=sigma_nm, unevenness=0.3)
    assert measure_width([to_photons(frames)], (0.5, 6)) == pytest.approx(sigma_nm / 100, rel=0.04)
    assert measure_persistence([to_photons(frames)]) < 0.1


def test_long_blinks_give_high_persistence_and_pure_noise_gives_no_width():
    assert measure_persistence([to_photons(simulate(100, shape=(32, 32), density_per_um2=3, on_frames=8)[0])]) > 0.8
    assert measure_width([to_photons(simulate(50, shape=(32, 32), density_per_um2=0)[0])], (0.5, 6)) is None


def test_the_forward_algorithm_sums_all_histories():
    dye, trace = create_initial_dye(100.0, 0.4), Trace.allocate(4, 32)
    trace.slope[:4], trace.curvature[:4] = [-0.03, 0.09, 0.0, 0.06], 1e-3
    prior = truncnorm(-1 / RELATIVE_PHOTON_STD, np.inf, 100, RELATIVE_PHOTON_STD * 100).pdf
    ratios = [quad(lambda a, g=g: prior(a) * np.exp(g * a - 5e-4 * a * a), 0, 600)[0] for g in trace.slope[:4].tolist()]
    transitions = dye.transitions.copy()
    transitions[BLEACHED, BLEACHED], transitions[UNACTIVATED, UNACTIVATED], transitions[UNACTIVATED, ON] = 1, 1, 1 / 4
    total = sum(
        np.prod([transitions[step] for step in itertools.pairwise((UNACTIVATED, *states))])
        * np.prod([ratio for ratio, state in zip(ratios, states, strict=True) if state == ON])
        for states in itertools.product((ON, DARK, BLEACHED, UNACTIVATED), repeat=4)
        if ON in states
    )
    assert compute_log_evidence(dye, trace) == pytest.approx(np.log(total), abs=0.02)
