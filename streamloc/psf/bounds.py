"""Cramér-Rao lower bounds (CRLB) of a calibrated PSF."""

import numpy as np
import scipy  # its parts load on first use
from numpy.typing import NDArray

from streamloc.psf.calibration import PsfCalibration
from streamloc.psf.ellipses import Floats, crop_center

TYPICAL_PHOTONS, TYPICAL_BACKGROUND = 3000.0, 30.0


def compute_dipole_weights(direction: Floats) -> Floats:
    """Return the weights of the six dipole channels, for the unit vectors along the last axis of `direction`."""
    return direction[..., [0, 1, 2, 0, 0, 1]] * direction[..., [0, 1, 2, 1, 2, 2]]


def get_typical_images(calibration: PsfCalibration) -> NDArray[np.floating]:
    """Return the image stack of one emitter, with a polar angle and an azimuth of 45° if it is a dipole."""
    if calibration.header.model != "dipole":
        return calibration.images
    return np.tensordot(compute_dipole_weights(np.array([[0.5, 0.5, 0.5**0.5]])), calibration.images, 1)


def compute_crlb_by_box(calibration: PsfCalibration, box_sizes: list[int]) -> Floats:
    """Return the bounds for a typical molecule, with shape (box sizes, planes, 4).

    The last axis is x and y in pixels, z in planes, and log photons.
    """
    images = get_typical_images(calibration).astype(float)
    slopes = [
        np.gradient(scipy.ndimage.spline_filter1d(images, axis=axis, mode="nearest"), axis=axis) for axis in (3, 2, 1)
    ]
    jacobian = np.stack([*slopes, images, np.ones_like(images)]).transpose(2, 0, 1, 3, 4)
    weighted = jacobian / (np.maximum(jacobian[:, 3:4], 0) + TYPICAL_BACKGROUND / TYPICAL_PHOTONS)
    bounds = []
    for box_size in box_sizes:
        left, right = (crop_center(array, box_size).reshape(*jacobian.shape[:2], -1) for array in (weighted, jacobian))
        fisher = TYPICAL_PHOTONS * left @ right.transpose(0, 2, 1) + 1e-12 * np.eye(5)
        bounds.append(np.sqrt(abs(np.linalg.inv(fisher).diagonal(axis1=1, axis2=2)[:, :4])))
    return np.array(bounds)
