"""Fit a smooth PSF to noisy planes at arbitrary z.

Noise in the model reduces precision and inflates the apparent information about z, but blurring would bias z. So only
two things are removed: axial variation shorter than any depth of focus, and components no stronger than the noise.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.interpolate import BSpline

from streamloc.calibration.psf.stack import Floats, Images
from streamloc.calibration.psf.subpixel_shift import compute_pixel_radii

KNOT_SPACING_NM = 100  # the intensity has no axial period below λ/n, and little power near it
NOISE_POWER_FACTOR = 1.5  # a principal component collects more than the average noise power


class BeadPlanes(NamedTuple):
    """One bead's data: `intensity` = `brightness` × PSF + noise, whose mean variance per pixel is `variance`."""

    z_nm: Floats
    intensity: Images  # (planes, channels, rows, columns)
    brightness: float
    variance: float


class SmoothPsf:
    """A cubic B-spline along z for each pixel, fitted to all `beads` by weighted least squares."""

    def __init__(self, beads: Sequence[BeadPlanes], step_nm: float) -> None:
        self.z_min_nm, self.z_max_nm = (float(np.median([bead.z_nm[end] for bead in beads])) for end in (0, -1))
        self._shape, self._step_nm = beads[0].intensity.shape[1:], step_nm
        basis_count = max(int((self.z_max_nm - self.z_min_nm) / max(KNOT_SPACING_NM, step_nm) + 1.001), 5)
        knots = np.r_[
            [self.z_min_nm] * 4, np.linspace(self.z_min_nm, self.z_max_nm, basis_count)[2:-2], [self.z_max_nm] * 4
        ]
        self._basis = BSpline(knots, np.eye(basis_count), 3)
        median_brightness = np.median([bead.brightness for bead in beads])
        normal, rhs_covariance, rhs = (
            np.zeros((basis_count, basis_count)),
            np.zeros((basis_count, basis_count)),
            np.zeros((basis_count, 1)),
        )
        for bead in beads:
            # The weight is capped, so that no bright bead's own aberrations dominate.
            weight = min(bead.brightness, median_brightness) / bead.brightness**2
            design = self._basis(bead.z_nm) * (bead.brightness * self.compute_coverage(bead.z_nm))[:, None]
            normal += weight * design.T @ design
            rhs_covariance += weight**2 * bead.variance * design.T @ design
            rhs = rhs + weight * design.T.astype(np.float32) @ bead.intensity.reshape(len(design), -1)
        inverse = np.linalg.pinv(normal, hermitian=True)
        self.coefficients = (inverse @ rhs).astype(np.float32).reshape(basis_count, *self._shape)
        self._denoise_coefficients(inverse @ rhs_covariance @ inverse)
        # Estimate the background from the box's corners, where the PSF's tails are faintest.
        corners = compute_pixel_radii(self._shape[-1]) > self._shape[-1] / 2
        self.coefficients -= self.coefficients[..., corners].mean(axis=-1)[..., None, None]

    def compute_coverage(self, z_nm: Floats) -> Floats:
        """Return 1 where `z_nm` is within half a step of the fitted range, and 0 elsewhere."""
        return np.asarray(
            (z_nm > self.z_min_nm - self._step_nm / 2) & (z_nm < self.z_max_nm + self._step_nm / 2), float
        )

    def evaluate(self, z_nm: Floats, derivative: int = 0) -> Images:
        """Return the PSF, or its `derivative` along z, as (planes, channels, rows, columns)."""
        clipped_nm = np.clip(z_nm, self.z_min_nm - self._step_nm / 2, self.z_max_nm + self._step_nm / 2)
        return np.tensordot(self._basis(clipped_nm, derivative).astype(np.float32), self.coefficients, 1)

    def _denoise_coefficients(self, covariance: Floats) -> None:
        """Wiener-filter each principal component along z by spatial frequency. `covariance` is that of the noise."""
        variances, eigenvectors = np.linalg.eigh(covariance)
        root = eigenvectors * np.sqrt(np.maximum(variances, 1e-9 * variances.max() + 1e-30))
        whitened = np.linalg.solve(root, self.coefficients.reshape(len(root), -1))
        mixing, singular_values, components = np.linalg.svd(whitened, full_matrices=False)
        size = self._shape[-1]
        spectra = np.fft.fft2((singular_values[:, None] * components).reshape(-1, size, size), norm="ortho")
        rings = np.rint(np.fft.ifftshift(compute_pixel_radii(size)) / 1.5).astype(int)
        for spectrum in spectra:
            power = np.bincount(rings.ravel(), abs(spectrum.ravel()) ** 2) / np.bincount(rings.ravel())
            spectrum *= (1 - NOISE_POWER_FACTOR / np.maximum(power, NOISE_POWER_FACTOR))[rings]
        filtered = np.fft.ifft2(spectra, norm="ortho").real.reshape(len(root), -1)
        self.coefficients = (root @ mixing @ filtered).astype(np.float32).reshape(self.coefficients.shape)
