"""A PSF's Cramér-Rao bound for a typical molecule at each z, and the pairs of planes that a fit cannot distinguish."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

from streamloc.calibration.psf.settings import PsfSettings
from streamloc.calibration.psf.stack import Floats, Images
from streamloc.calibration.psf.subpixel_shift import compute_gradients
from streamloc.core.camera import Camera

Z_PRECISION_LIMIT_NM = 80.0
MIN_DISTINCT_CHI_SQUARED = 16.0  # below this χ² between two images, noise swaps them in more than 2% of fits
AMBIGUITY_DISTANCE_FACTOR = 8.0  # × the z precision: an error smaller than this is scatter, not ambiguity


@dataclass(frozen=True)
class PrecisionByPlane:
    precision: Floats  # (planes, parameters): x, y and z in nm, then any extra parameters
    ambiguous: NDArray[np.bool_]  # (planes, planes)

    @classmethod
    def from_images(
        cls,
        images: Images,
        z_nm: Floats,
        camera: Camera,
        settings: PsfSettings,
        transforms: Sequence[Floats] = (np.eye(2),),
        extra_derivatives: Sequence[Images] = (),
    ) -> Self:
        """Compute the bound and the ambiguities of `images` (channels, planes, rows, columns).

        `transforms` has a 2 × 2 matrix per channel that maps a shift in the sample to a shift in that channel.
        `extra_derivatives` are the derivatives of `images` with respect to any further fit parameters.
        """
        lateral = np.einsum("cij,icpyx->jcpyx", transforms, compute_gradients(images)) / camera.pixel_size_nm
        axial = CubicSpline(z_nm, images, axis=1)(z_nm, 1)
        backgrounds = [np.broadcast_to(mask[:, None, None, None], images.shape) for mask in np.eye(len(images))]
        derivatives = np.stack([*lateral, axial, *extra_derivatives, images, *backgrounds]).transpose(2, 0, 1, 3, 4)
        jacobians = settings.photons * derivatives.reshape(*derivatives.shape[:2], -1)
        expected = jacobians[:, 3 + len(extra_derivatives)]
        photons = np.maximum(expected, 0) + settings.background / len(images)
        variances = photons * camera.excess_noise + camera.dark_variance
        fisher = jacobians / variances[:, None] @ jacobians.transpose(0, 2, 1)
        covariance = np.linalg.inv(fisher * (1 + 1e-9 * np.eye(fisher.shape[1])) + 1e-12 * np.eye(fisher.shape[1]))
        precision = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))[:, : 3 + len(extra_derivatives)]
        chi_squared = np.empty((len(z_nm),) * 2)
        for plane, (jacobian, variance) in enumerate(zip(jacobians, variances, strict=True)):
            nuisance_basis = np.linalg.qr((np.delete(jacobian, 2, axis=0) / np.sqrt(variance)).T)[0]
            whitened = expected / np.sqrt(variance)
            chi_squared[plane] = (whitened**2).sum(axis=1) - ((whitened @ nuisance_basis) ** 2).sum(axis=1)
        min_distance_nm = AMBIGUITY_DISTANCE_FACTOR * np.minimum(
            np.maximum.outer(precision[:, 2], precision[:, 2]), Z_PRECISION_LIMIT_NM
        )
        return cls(
            precision,
            (np.maximum(chi_squared, chi_squared.T) < MIN_DISTINCT_CHI_SQUARED)
            & (abs(z_nm - z_nm[:, None]) > min_distance_nm),
        )

    def combine_worst_case(self, other: PrecisionByPlane) -> PrecisionByPlane:
        return PrecisionByPlane(np.maximum(self.precision, other.precision), self.ambiguous | other.ambiguous)

    def find_usable_planes(self) -> slice:
        """Return the contiguous range of precise, mutually unambiguous planes with the largest sum of 1 ÷ precision."""
        precise = self.precision[:, 2] <= Z_PRECISION_LIMIT_NM
        precise[[0, -1]] = False  # leave a margin in which a fit can overshoot
        scores = np.linspace(1, 1.5, len(precise)) / self.precision[:, 2]  # the ramp breaks ties towards higher z
        best, start = slice(0, 0), 0
        for plane in range(len(precise)):
            conflicts = np.flatnonzero(self.ambiguous[plane, :plane])
            start = max(start, int(conflicts.max(initial=-1)) + 1) if precise[plane] else plane + 1
            best = max(best, slice(start, plane + 1), key=lambda candidate: scores[candidate].sum())
        return best
