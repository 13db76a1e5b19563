"""A dipole with the opposite tilt, shifted by about a pixel, has nearly the same image, so fits try both."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamloc.psf.bounds import compute_dipole_weights
from streamloc.psf.dipole import compute_dipole_angles
from streamloc.psf.ellipses import Floats
from streamloc.psf.model import EXTRA, SHAPE, X, Y

POLAR_STEP_DEG = 10


class MirrorDipoles(NamedTuple):
    shifts: Floats  # offset of the spot's core along the dipole's azimuth, in pixels, by plane and polar angle

    @classmethod
    def from_images(cls, images: NDArray[np.float32]) -> MirrorDipoles:
        polar = np.radians(np.arange(0, 91, POLAR_STEP_DEG))
        weights = compute_dipole_weights(np.column_stack([np.sin(polar), 0 * polar, np.cos(polar)]))
        cores = (np.einsum("tc,czyx->ztyx", weights, images) ** 2).sum(axis=2)
        return cls(cores @ (np.arange(images.shape[-1]) - images.shape[-1] // 2) / cores.sum(axis=2))

    def mirror_parameters(self, parameters: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return each row of `parameters` with the opposite tilt, shifted so that the spot's core does not move."""
        mirrored = np.nan_to_num(parameters)
        polar, azimuth = compute_dipole_angles(mirrored[:, EXTRA], mirrored[:, EXTRA + 1])
        planes = np.rint(mirrored[:, SHAPE]).astype(np.intp)
        shift = 2 * self.shifts[planes, np.rint(polar / POLAR_STEP_DEG).astype(np.intp)]
        mirrored[:, X] += shift * np.cos(np.radians(azimuth))
        mirrored[:, Y] += shift * np.sin(np.radians(azimuth))
        mirrored[:, EXTRA:] *= -1
        return mirrored
