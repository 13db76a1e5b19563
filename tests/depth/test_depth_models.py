"""Run the 3D PSF models as plain Python, where NumPy checks every index."""

import numpy as np
import pytest

from streamloc.localization.strategies.depth.optics import build_optics
from streamloc.psf.calibration import read_psf
from streamloc.psf.model import (
    TABLE_SLOTS,
)

BOX_SIZE = 7


def evaluate_box(psf, emitters):
    """Return each pixel's expected photons and Jacobian, with one of `emitters` per lane."""
    emitters = np.array(emitters, np.float32).T.copy()
    tables, jacobian = np.zeros((TABLE_SLOTS, emitters.shape[1]), np.float32), np.zeros_like(emitters)
    psf.prepare_box(emitters, BOX_SIZE, BOX_SIZE * psf.count_views(), tables)
    pixels = []
    for row in range(BOX_SIZE * psf.count_views()):
        psf.prepare_row(emitters, tables, BOX_SIZE, row)
        for column in range(BOX_SIZE):
            pixels.append([psf.evaluate_pixel(emitters, tables, column, row, jacobian), *jacobian.copy()])
    return np.array(pixels)


@pytest.mark.parametrize("model", ["astigmatic", "spline", "biplane", "dipole"])
def test_jacobian_matches_finite_differences_and_distant_emitters_stay_in_bounds(get_setup, model):
    setup = get_setup(model)
    optics = build_optics(read_psf(setup.psf), setup.scene.shape)
    psf = optics.get_psf(optics.box_sizes.single).bind_view_offset(np.float32(0.3), np.float32(-0.2))
    emitter, step = np.array([1, 3.2, optics.focus + 3.4, 3.9, 0.3, -0.2])[: psf.count_parameters()], 0.01
    perturbations = np.eye(len(emitter)) * step
    values = evaluate_box(psf, [emitter, *(emitter + perturbations), *(emitter - perturbations)])
    forward, backward = np.split(values[:, 0, 1:], 2, axis=1)
    differences = (forward - backward) / (2 * step)
    assert (abs(differences - values[:, 1:, 0]).max(axis=0) < 0.01 * abs(differences).max(axis=0)).all()

    distant_emitters = [np.r_[1, coordinate, coordinate, coordinate, emitter[4:]] for coordinate in (-1e6, 1e6)]
    assert evaluate_box(psf, distant_emitters)[:, 0].max() < 1e-3
